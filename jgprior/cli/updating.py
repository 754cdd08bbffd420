"""`update`: more rows for a model of all groups. The new model appears whole or not at all."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

from jgprior.cli import studies
from jgprior.cli.models import Code, layout_of, open_fitted
from jgprior.data.dataset import Dataset
from jgprior.data.tables import read_table
from jgprior.errors import FitError, InputError
from jgprior.estimators.groups.updating import updated
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.estimators.results.io import stored
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.console import say
from jgprior.runner.tasks.mixed import outcome_of, with_table
from jgprior.store.models import claimed, finished_record, write_model

_REPORT = "report.html"


def _opened(path: Path, trial: str | None, code: Code) -> Fitted:
    fit = open_fitted(path, trial, code)
    if not fit.factors:
        raise InputError(f"{path} is not a model of all groups, so it takes no updates. Fit one with --by COL.")
    return fit


def _rows_for(fit: Fitted, table: Path, overrides: list[str], weight: str | None) -> Dataset:
    encoding = fit.encoding
    roles = {encoding.role: encoding.extra.name} if encoding.role and encoding.extra else {}
    weight = weight or encoding.reading.weight
    if weight:
        roles["weight"] = weight
    layout = layout_of(overrides, "update")
    data = read_table(table, encoding.target.name, layout=layout, encoding=encoding, roles=roles, by=fit.label_columns)
    factors = data.factors.set_axis(fit.label_columns, axis=1)  # as the model spells them
    return dataclasses.replace(data, factors=factors)


def _updated(fit: Fitted, data: Dataset, again: bool) -> Fitted:
    new = with_table(updated(fit, data, again=again), data)
    for note in data.notes:
        say(note)
    return new


def _revise(folder: RunFolder, trial: str | None, fit: Fitted) -> None:
    outcome = outcome_of(fit)
    changes = {"metrics": outcome.metrics, "warnings": outcome.warnings, "details": outcome.details}
    folder.revise(finished_record(folder, trial) | changes, outcome.arrays)


def _into_a_copy(path: Path, out: Path, trial: str | None, fit: Fitted) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", out.parent) as scratch:
        derived = shutil.ignore_patterns(".*", _REPORT, "results.*")
        copy = shutil.copytree(path, Path(scratch, "copy"), ignore=derived, copy_function=shutil.copyfile)
        for folder in (copy, *copy.glob("**/")):  # copytree gives each the mode of its source, which may be read-only
            folder.chmod(folder.stat().st_mode | 0o700)
        _revise(RunFolder(copy), trial, fit)
        copy.replace(out)


def _report(out: Path) -> None:
    try:
        (out / _REPORT).unlink(missing_ok=True)  # its absence is how a rerun knows
        studies.report(RunFolder(out), exports=False)
    except Exception as error:
        raise FitError(
            f"The rows were added to {out}, but its report could not be written: {error}. Run the same command again "
            "to write it. That adds no rows."
        ) from error


def _lacks_only_its_report(out: Path, trial: str | None, data: Dataset) -> bool:
    if not (out / "run.json").is_file() or (out / _REPORT).is_file():
        return False
    record = finished_record(RunFolder(out), trial)
    latest = record["details"].get("grouping", {}).get("checksums", [])[-1:]
    return "revision" in record and latest == [data.checksum]


def _lock(path: Path, out: Path) -> contextlib.AbstractContextManager[None]:
    if not path.is_dir():
        return claimed(out)
    RunFolder(path).manifest  # noqa: B018 - refuses anything but a run folder before a lock is made in it
    # A copy appears by one rename, which fails if another got there first.
    return RunFolder(path).claimed("update") if out == path else contextlib.nullcontext()


def update(
    path: Path,
    table: Path,
    out: Path,
    overrides: list[str],
    *,
    code: Code,
    trial: str | None,
    weight: str | None,
    again: bool,
) -> None:
    """`out` may be `path` itself."""
    is_in_place = out.resolve() == path.resolve()
    if is_in_place:
        path = out = path.resolve() if path.is_symlink() else path
    with _lock(path, out):
        old = _opened(path, trial, code)
        data = _rows_for(old, table, overrides, weight)
        if _lacks_only_its_report(out, trial, data):
            say(f"{out} has the rows of {table} already, so only its report is written.")
            _report(out)
            return
        if not is_in_place and out.exists() and not (path.is_dir() and out.is_dir() and not any(out.iterdir())):
            raise InputError(f"{out} already exists, and is left as it is. Choose another --out.")
        if data.checksum in all_groups(old).grouping.checksums and not again:
            raise InputError(
                f"{path} already has the rows of {table}, and is left as it is. If they are new rows that happen to be "
                "the same, add --again."
            )
        fit = _updated(old, data, again)
        if not path.is_dir():
            write_model(out, stored(fit))
        elif is_in_place:
            _revise(RunFolder(path), trial, fit)
        else:
            _into_a_copy(path, out, trial, fit)
    num_groups = len(fit.factors[0].labels) - len(old.factors[0].labels)
    say(f"Added {(fit.about.rows or 0) - (old.about.rows or 0):,} row(s) and {num_groups:,} new group(s).")
    if path.is_dir():
        _report(out)
        return
    for line in (*(f"Warning: {each}" for each in fit.warnings), *(f"Note: {each}" for each in fit.about.advice)):
        say(line, "yellow")
    say(f"Model: {out}")
