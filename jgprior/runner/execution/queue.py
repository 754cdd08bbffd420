"""Which SLURM job has each trial, and whether that job is still in the queue."""

import json
import shutil
import subprocess
from collections.abc import Mapping

from jgprior._files import write_whole
from jgprior.errors import InputError
from jgprior.store.folder import Folder


def _submitted(folder: Folder) -> dict[str, str]:
    path = folder.path / "slurm" / "jobs.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Delete it; it only says which job has which trial.") from None


def record_jobs(folder: Folder, jobs: Mapping[str, str]) -> None:
    write_whole(folder.path / "slurm" / "jobs.json", json.dumps({**_submitted(folder), **jobs}))


def job_states(folder: Folder) -> dict[str, tuple[str, str | None]]:
    """By trial: its job, and `running`, `queued`, or None once it has left the queue. Empty if SLURM cannot say."""
    jobs = _submitted(folder)
    if not jobs or not shutil.which("squeue"):
        return {}
    listed = subprocess.run(
        ["squeue", "--noheader", "--array", "--format=%i %T"], capture_output=True, text=True, check=False
    )
    if listed.returncode:
        return {}
    states = {line.split()[0]: "running" if "RUNNING" in line else "queued" for line in listed.stdout.splitlines()}
    return {trial: (job, states.get(job)) for trial, job in jobs.items()}
