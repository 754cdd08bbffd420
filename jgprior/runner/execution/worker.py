"""Running a config's trials into a folder."""

import contextlib
import errno
import importlib
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jgprior import _catalog as catalog
from jgprior.errors import FitError, FitWarning, InputError
from jgprior.runner.config.building import Config, Trial, digest
from jgprior.runner.execution import code, devices, planning
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.execution.planning import Chunk
from jgprior.runner.execution.stopping import Stop
from jgprior.runner.report.console import Monitor, say
from jgprior.runner.tasks import Outcome

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


_OF_TABLES = "mixed", "table", "learn_table"


def _task_name(trial: Trial) -> str:
    settings = trial.settings
    if settings.uses_estimators:
        return "mixed" if settings.data.by else "table"
    return "learn_table" if settings.task == "learn" and settings.learn.uses_estimators else settings.task


def _task(trial: Trial) -> Any:
    return importlib.import_module(f"jgprior.runner.tasks.{_task_name(trial)}")


def _is_for_tables(trial: Trial) -> bool:
    return _task_name(trial) in _OF_TABLES and trial.settings.model.name != "mlp"


def shard_trials(config: Config, shard: tuple[int, int]) -> list[Trial]:
    """A run of neighbouring trials, so that those which share a compilation stay together."""
    (index, count), ordered = shard, [trial for family in planning.families(config.trials) for trial in family]
    return ordered[index * len(ordered) // count : (index + 1) * len(ordered) // count]


def prepare(
    config: Config, folder: RunFolder, shard: tuple[int, int] = (0, 1), *, check_only: bool = False
) -> list[Chunk]:
    """Check everything that can be checked without fitting, open the folder, and plan this shard's work."""
    folder.check(config)
    folder.check_code(config, is_shard=shard != (0, 1))
    run = config.study.run.model_copy(update={"device": "cpu"} if check_only else {})
    device = devices.configure(run, for_tables=all(map(_is_for_tables, config.trials)))
    from jgprior._core.hardware import local_devices
    from jgprior.runner.recipes import sources

    for named in [*config.study.callbacks, *(metric for trial in config.trials for metric in trial.settings.metrics)]:
        catalog.resolve(named.name)
    checksums: dict[str, str] = {}
    plan: list[Chunk] = []
    for family in planning.families(shard_trials(config, shard)):
        first, task, widths = family[0].settings, _task(family[0]), planning.Widths()
        try:
            current = sources.checksums(first)
            if current.keys() - checksums.keys():
                checksums |= current
                for note in sources.notes(first):
                    say(note)
            if all(folder.is_done(trial.id) for trial in family):
                continue
            sizes = task.check(first)
            if sizes:
                widths = planning.widths(config.study.run, sizes[0], sizes[1], local_devices())
        except Exception as error:
            if isinstance(error, InputError) or not code.named_by(first):
                raise
            # It may be one trial's fault alone, so each meets it again, and records it.
            say(f"Warning: checking {family[0].label} raised {error!r}. Its trials will run one at a time.", "yellow")
        plan += planning.chunks(family, widths, len(local_devices()))
    folder.open(config, checksums, device)
    return plan


class _Worker:
    def __init__(self, config: Config, folder: RunFolder, stop: Stop, monitor: Monitor) -> None:
        self.config, self.folder, self.stop, self.monitor = config, folder, stop, monitor
        self._rows_noted: dict[str, int] = {}

    def _checkpoint(self, trials: Sequence[Trial]) -> Path:
        return self.folder.checkpoint_path(digest([trial.id for trial in trials]))

    def _has_checkpoint(self, trials: Sequence[Trial]) -> bool:
        path = self._checkpoint(trials)
        return any(path.parent.glob(f"{path.stem}.*npz"))

    def run(self, chunk: Chunk) -> None:
        from jgprior.runner.execution.job import Job

        pending = [trial for trial in chunk.trials if not self.folder.is_done(trial.id)]
        if not pending:
            return
        self.stop.check()
        devices.release_compiled_programs()
        self.monitor.begin(pending[0].label + (f" and {len(pending) - 1} more" if pending[1:] else ""))
        # Trials keep their indices, so that rounding is the same whichever of them are still to do.
        padded = [*chunk.trials, *[chunk.trials[-1]] * (chunk.width - len(chunk.trials))]
        if not self._has_checkpoint(padded):
            padded = [trial if trial in pending else pending[0] for trial in padded]
        checkpoint = self._checkpoint(padded)
        was_split = len(padded) > 1 and any(self._has_checkpoint([trial]) for trial in pending)
        job = Job(checkpoint, self.config.study.run.checkpoint_seconds, self.stop, self.monitor.step)
        job.note_history = lambda index, rows: self._note_history(padded[index], rows)
        began = time.monotonic()
        outcomes = None if was_split else self._attempt(padded, job, chunk.same_rows)
        if outcomes is None:  # find out which trials are at fault, and spare the others
            for trial in pending:
                self.run(Chunk((trial,)))
        else:
            for trial in pending:
                self._record(
                    trial, outcomes[padded.index(trial)], (time.monotonic() - began) / len(pending), job.resumed_at
                )
        job.discard_checkpoint()

    def _attempt(self, trials: Sequence[Trial], job: Any, same_rows: bool) -> list[Outcome] | None:
        task = _task(trials[0])
        with warnings.catch_warnings(record=True) as caught, job.driving():
            warnings.simplefilter("always", FitWarning)
            try:
                if len(trials) > 1:
                    outcomes = task.run_together([trial.settings for trial in trials], job, same_rows=same_rows)
                else:
                    outcomes = [task.run(trials[0].settings, job)]
            except Exception as error:
                if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                    raise
                known = isinstance(error, InputError | FitError)
                failed = Outcome(error=str(error) if known else f"{type(error).__name__}: {error}")
                failed.details["traceback"] = None if known else traceback.format_exc()
                return None if len(trials) > 1 else [failed]
        raised = [str(warning.message) for warning in caught if issubclass(warning.category, FitWarning)]
        for outcome in outcomes:
            shared = (
                raised if len(trials) == 1 else [f"In this trial or one that ran with it: {line}" for line in raised]
            )
            outcome.warnings = list(dict.fromkeys(outcome.warnings + shared))
        return outcomes

    def _call_back(self, record: dict[str, Any]) -> None:
        for callback in self.config.study.callbacks:
            try:
                if callback.live or record["status"] != "running":
                    catalog.resolve(callback.name)(record, **callback.args)
            except Exception as error:
                say(f"Warning: the callback {callback.name} raised {error!r}. The trial is not affected.", "yellow")

    def _note_history(self, trial: Trial, rows: list[dict[str, float]]) -> None:
        if trial.id not in self._rows_noted:
            self._rows_noted[trial.id] = len(self.folder.history(trial.id))
        new = rows[self._rows_noted[trial.id] :]
        if new:  # after a kill, the file is ahead of the checkpoint
            self.folder.save_history(trial.id, rows)
            self._rows_noted[trial.id] = len(rows)
            identity = {"id": trial.id, "arm": trial.arm, "point": trial.point}
            self._call_back({**identity, "status": "running", "metrics": {}, "history": new})

    def _record(self, trial: Trial, outcome: Outcome, seconds: float, resumed_at: int | None) -> None:
        record = {
            "id": trial.id,
            "arm": trial.arm,
            "point": trial.point,
            "status": "failed" if outcome.error else "done",
            "error": outcome.error,
            "warnings": outcome.warnings,
            "metrics": outcome.metrics,
            "seconds": round(seconds, 3),
            "resumed_at_step": resumed_at,
            "details": outcome.details,
        }
        if outcome.history:
            self.folder.save_history(trial.id, outcome.history)
        if outcome.save_prior:
            outcome.save_prior(self.folder.prior_path(trial.id))
        self.folder.save(record, outcome.arrays)
        self.monitor.finish(trial.label, f"failed: {outcome.error}" if outcome.error else "done")
        if self.config.study.callbacks:
            self._call_back((self.folder.record(trial.id) or record) | {"history": self.folder.history(trial.id)})


def execute(
    config: Config, folder: RunFolder, shard: tuple[int, int] = (0, 1), stop: Stop | None = None
) -> list[Trial]:
    """Run this shard's unfinished trials, and return those that failed. A given `stop` is already entered."""
    with contextlib.nullcontext(stop) if stop else Stop() as stop:
        plan = prepare(config, folder, shard)
        trials = [trial for chunk in plan for trial in chunk.trials if not folder.is_done(trial.id)]
        with folder.claimed(f"shard-{shard[0]}-of-{shard[1]}"), Monitor(len(trials), 0) as monitor:
            worker = _Worker(config, folder, stop, monitor)
            for chunk in plan:
                worker.run(chunk)
    return [trial for trial in trials if not folder.is_done(trial.id)]
