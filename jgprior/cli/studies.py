"""The commands for studies. Heavy libraries load only when a command needs them."""

import contextlib
import math
import re
from collections import Counter
from pathlib import Path

from jgprior._files import write_whole
from jgprior.errors import InputError, suggest
from jgprior.runner.config import building as configs
from jgprior.runner.config.building import Config
from jgprior.runner.config.schema import Slurm
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.execution.queue import job_states
from jgprior.runner.execution.stopping import Interrupted
from jgprior.runner.report.console import say, show_table
from jgprior.runner.report.escaping import printable


def parse_shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard must be I/N with I from 0 to N − 1, as in 0/4, but got {text!r}.")
    return int(match[1]), int(match[2])


def dry_run(config: Config, folder: RunFolder, *, accepts_code: bool) -> None:
    folder.check(config)
    if not accepts_code:
        folder.check_code(config)
    for inference in {
        trial.settings.inference.model_dump_json(): trial.settings.inference for trial in config.trials
    }.values():
        if getattr(inference, "optimizer", None) or getattr(inference, "schedule", None):
            from jgprior.runner.recipes.optimizers import check_without_data

            check_without_data(inference)
    print("\n".join(f"{trial.id}  {printable(trial.label)}" for trial in config.trials))
    say(f"The config is valid: {len(config.trials)} trial(s) would run into {folder.path}.")


def run(config: Config, folder: RunFolder, shard: tuple[int, int] = (0, 1)) -> int:
    """The exit status."""
    from jgprior.runner.execution.worker import execute

    slurm = config.study.slurm
    if slurm and shard == (0, 1):
        return _submit(config, slurm, folder)
    try:
        failed = execute(config, folder, shard)
    except Interrupted:
        from jgprior.runner.report.results import load_run, write_results

        with contextlib.suppress(OSError), folder.lock():
            write_results(load_run(folder.path))
        raise
    if shard[1] == 1:
        report(folder, exports=False)
    else:
        say(f"Shard {shard[0]} of {shard[1]} has ended. When all have, run: jgprior report {folder.path}")
    return 1 if failed else 0


def _submit(config: Config, slurm: Slurm, folder: RunFolder) -> int:
    from jgprior.runner.execution.cluster import submit

    if submit(config, slurm, folder):
        return 0
    report(folder, exports=False)
    return 0 if all(folder.is_done(trial.id) for trial in config.trials) else 1


def report(folder: RunFolder, *, exports: bool) -> None:
    from jgprior.runner.report import tables
    from jgprior.runner.report.page import write_report
    from jgprior.runner.report.results import load_run, write_results

    folder.manifest  # noqa: B018 - refuses anything but a run folder before a lock is made in it
    with folder.lock():
        loaded = load_run(folder.path)
        write_results(loaded)
    if len(loaded.done):
        show_table(*tables.summary(loaded, tables.headline(loaded)))
    for line in tables.statements(loaded):
        say(line)
    for line in tables.advice(loaded):
        say(line, "cyan")
    for line in tables.notices(loaded):
        say(line, "yellow")
    say(f"Report: {write_report(loaded, exports=exports)}")


def _latest(history: list[dict[str, float]]) -> str:
    if not history:
        return ""
    figures = (f"{name} {value:.4g}" for name, value in history[-1].items() if name != "step" and not math.isnan(value))
    return f"At step {history[-1]['step']}: {', '.join(figures)}."


def status(folder: RunFolder) -> None:
    rows, jobs = [], job_states(folder)
    for trial in folder.config.trials:
        record = folder.record(trial.id) or {"status": "pending", "error": None, "warnings": []}
        if record["status"] == "done" and (lost := folder.lost_file(record)):
            record |= {"status": "failed", "error": f"{lost} is missing or damaged. Run the same command again."}
        if record["status"] == "pending" and trial.id in jobs:
            job, state = jobs[trial.id]
            stopped = f"Job {job} ended first; its log is in {folder.path / 'slurm'}. Run the same command to continue."
            record |= {"status": state or "stopped", "error": f"Job {job}." if state else stopped}
        message = [_latest(folder.history(trial.id)), record["error"] or " ".join(record["warnings"])]
        rows.append([trial.id, record["status"], trial.label, " ".join(message).strip()])
    show_table(["trial", "status", "settings", "message"], rows)
    tally = Counter(done=0, failed=0, pending=0)
    tally.update(row[1] for row in rows)
    counts = ", ".join(f"{count} {state}" for state, count in tally.items())
    print(f"{counts}; {len(list(folder.checkpoint_path('any').parent.glob('*.npz')))} checkpoint(s)")


def init(name: str) -> None:
    shipped = configs.shipped()
    if name not in shipped:
        raise InputError(f"There is no shipped config {name!r}. {suggest(name, shipped)}")
    target = Path(shipped[name].name)
    if target.exists():
        raise InputError(f"{target} already exists, and is left as it is. Rename it first.")
    write_whole(target, shipped[name].read_bytes())
    say(f"Wrote {target}. Edit it, then: jgprior run {target}")
