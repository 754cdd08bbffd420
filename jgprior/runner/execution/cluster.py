"""A sweep as a SLURM job array."""

import importlib.util
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from jgprior.errors import InputError
from jgprior.runner.config.building import Config
from jgprior.runner.config.schema import Slurm
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.execution.stopping import Interrupted, Stop
from jgprior.runner.execution.worker import execute, prepare, shard_trials
from jgprior.runner.report.console import say

_WARNING_SECONDS = 120
_GRACE_SECONDS = 20


class ShardJob:
    """What each job runs. It carries only paths, so the job reads the config, and the user's code, from disk."""

    def __init__(self, folder: Path, shard: tuple[int, int], working_directory: Path) -> None:
        self.folder, self.shard, self.working_directory = folder, shard, working_directory

    def __call__(self) -> int:
        os.chdir(self.working_directory)
        sys.path.append(str(self.working_directory))
        folder = RunFolder(self.folder)
        stop = Stop(extra=[signal.SIGUSR2])
        try:
            failed = execute(folder.config, folder, self.shard, stop)
        except Interrupted:
            # The work is saved. SIGUSR2 makes submitit requeue; a cancelled job gets SIGTERM alone, and must end.
            if signal.SIGUSR2 in stop.seen:
                signal.raise_signal(signal.SIGUSR2)
            time.sleep(_GRACE_SECONDS)  # on pre-emption, SIGUSR2 can follow SIGTERM
            raise
        if failed:
            raise RuntimeError(f"{len(failed)} trial(s) failed; see `jgprior status {self.folder}`.")
        return 0

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _check_tools(slurm: Slurm) -> None:
    if importlib.util.find_spec("submitit") is None:
        raise InputError("A `slurm:` block needs submitit. Run: pip install submitit")
    if slurm.executor == "slurm" and shutil.which("sbatch") is None:
        raise InputError("There is no sbatch here. Submit from the cluster, or set slurm.executor=local or slurm=null.")


def _make_executor(slurm: Slurm, folder: RunFolder, name: str) -> Any:
    import submitit

    logs = folder.path.resolve() / "slurm"
    executor: Any
    if slurm.executor == "local":
        executor = submitit.LocalExecutor(logs, max_num_timeout=slurm.max_requeues)
        executor.update_parameters(
            timeout_min=slurm.minutes, setup=slurm.setup, signal_delay_s=min(_WARNING_SECONDS, 15 * slurm.minutes)
        )
        return executor
    executor = submitit.SlurmExecutor(logs, max_num_timeout=slurm.max_requeues)
    options = {
        "partition": slurm.partition,
        "account": slurm.account,
        "gpus_per_node": slurm.gpus or None,
        "mem": slurm.memory_gb and f"{round(1024 * slurm.memory_gb)}M",
        "setup": slurm.setup or None,
    }
    executor.update_parameters(
        job_name=re.sub(r"[^\w.-]", "_", name),
        time=slurm.minutes,
        cpus_per_task=slurm.cpus,
        signal_delay_s=min(_WARNING_SECONDS, 15 * slurm.minutes),
        **{key: value for key, value in options.items() if value is not None},
    )
    return executor


def submit(config: Config, slurm: Slurm, folder: RunFolder) -> list[Any]:
    """Check the config here, on the CPU, then submit the shards that have unfinished trials."""
    _check_tools(slurm)
    prepare(config, folder, check_only=True)
    executor = _make_executor(slurm, folder, config.study.name)
    count = -(-len(config.trials) // slurm.trials_per_job)
    unfinished = [
        i for i in range(count) if not all(folder.is_done(trial.id) for trial in shard_trials(config, (i, count)))
    ]
    with executor.batch():
        jobs = [executor.submit(ShardJob(folder.path.resolve(), (index, count), Path.cwd())) for index in unfinished]
    say(
        f"Submitted {len(jobs)} job(s). Follow them with `jgprior status {folder.path}`; their logs are in "
        f"{folder.path / 'slurm'}."
    )
    return jobs
