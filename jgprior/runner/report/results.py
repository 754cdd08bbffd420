"""Reading a run folder. Nothing here runs code that a config names, or loads JAX."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import pandas as pd

from jgprior._files import read_arrays, write_whole
from jgprior.errors import InputError, suggest
from jgprior.runner.config.building import Config
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.escaping import for_spreadsheet
from jgprior.store.folder import Record, to_json


@dataclasses.dataclass(frozen=True)
class Run:
    folder: RunFolder
    config: Config
    records: dict[str, Record]
    """By trial id, for the trials that have ended."""
    results: pd.DataFrame
    """One row per trial, indexed by its id: arm, grid values, status, metrics, warnings."""

    def arrays(self, trial: str | int = 0) -> dict[str, np.ndarray]:
        trial = self.results.index[trial] if isinstance(trial, int) else trial
        if trial not in self.results.index:
            raise InputError(f"There is no trial {trial!r}. {suggest(str(trial), self.results.index)}")
        path = self.folder.arrays_path(str(trial), self.records.get(str(trial), {}).get("revision", 0))
        if not path.is_file():
            raise InputError(f"Trial {trial} has no stored θ: it is {self.results.status[trial]}, or fits none.")
        return read_arrays(path)

    def thetas(self, trial: str | int = 0, *, like: Any = None) -> Any:
        """A trial's θ by its id or row number, with a leading axis of draws (one draw for MAP).

        The result is a dict by dotted name, or has the structure of `like`, such as `model.init(key)`.
        """
        named = {name.removeprefix("theta/"): a for name, a in self.arrays(trial).items() if name.startswith("theta/")}
        if like is None:
            return named
        from jgprior._core.trees import from_named

        return from_named(named, like, leading_axes=1)

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """A row for each evaluation of each training loop so far.

        `train_loss` and `jensen_gap` are means over the batches since the row before.
        """
        rows = [{"trial": trial.id, **row} for trial in self.config.trials for row in self.folder.history(trial.id)]
        return pd.DataFrame(rows, columns=["trial", "step", "train_loss", "validation_loss", "jensen_gap"])

    @property
    def axes(self) -> list[str]:
        """The columns that tell trials apart, other than the seed."""
        keys = dict.fromkeys(key for trial in self.config.trials for key in trial.point if key != "seed")
        return [*keys, *(["arm"] if "arm" in self.results else [])]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records.values() for name in record["metrics"]))

    @property
    def done(self) -> pd.DataFrame:
        return self.results[self.results.status == "done"]


def load_run(path: str | os.PathLike[str]) -> Run:
    """A run folder: `.results` is a DataFrame with one row per trial, and `.thetas(trial)` a trial's θ."""
    folder = RunFolder(path)
    config = folder.config
    records = {trial.id: record for trial in config.trials if (record := folder.record(trial.id))}
    rows = []
    for trial in config.trials:
        record = records.get(trial.id, {})
        point = {
            key: value if isinstance(value, int | float | str) else str(value) for key, value in trial.point.items()
        }
        rows.append(
            {"trial": trial.id, **({"arm": trial.arm} if trial.arm else {}), "seed": trial.settings.seed, **point}
            | {"status": record.get("status", "missing"), **record.get("metrics", {})}
            | {
                "seconds": record.get("seconds"),
                "warnings": " ".join(record.get("warnings", ())),
                "error": record.get("error"),
            }
        )
    return Run(folder, config, records, pd.DataFrame(rows).set_index("trial"))


def to_csv(frame: pd.DataFrame, *, index: bool) -> str:
    safe = frame.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(for_spreadsheet))
    return safe.rename(columns=for_spreadsheet).to_csv(index=index, lineterminator="\n")


def write_results(run: Run) -> None:
    summary = {key: value for key, value in run.folder.manifest.items() if key != "config"}
    summary["trials"] = [{key: value for key, value in r.items() if key != "details"} for r in run.records.values()]
    summary["missing"] = [trial.id for trial in run.config.trials if trial.id not in run.records]
    certificates = [
        record["details"]["certificate"] for record in run.records.values() if "certificate" in record["details"]
    ]
    if len(certificates) == 1:  # of several, the best would be a choice that none of them has paid for
        summary["certificate"] = certificates[0]
    write_whole(run.folder.path / "results.json", to_json(summary, indent=2))
    write_whole(run.folder.path / "results.csv", to_csv(run.results, index=True))
