"""`update`: more rows for a model of all groups. The new model appears whole or not at all."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

from jgprior.cli import studies
from jgprior.cli.models import Code, layout_of, open_fitted
from jgprior.data.tables import read_table
from jgprior.errors import InputError
from jgprior.estimators.mixed.updating import updated
from jgprior.estimators.results.mixed import MixedFit
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.console import say
from jgprior.runner.tasks.mixed import outcome_of, with_table
from jgprior.store.models import finished_record, write_model


def _updated(
    path: Path, table: Path, overrides: list[str], code: Code, trial: str | None, weight: str | None, again: bool
) -> MixedFit:
    if not isinstance(fit := open_fitted(path, trial, code), MixedFit):
        raise InputError(f"{path} is not a model of all groups, so it takes no updates. Fit one with --by COL.")
    encoding = fit.encoding
    weight = weight or (RunFolder(path).config.trials[0].settings.data.weight if path.is_dir() else None)
    roles = {encoding.role: encoding.extra.name} if encoding.role and encoding.extra else {}
    roles |= {"weight": weight} if weight else {}
    layout = layout_of(path, overrides, "update")
    data = read_table(table, encoding.target.name, layout=layout, encoding=encoding, roles=roles, by=fit.label_columns)
    data = dataclasses.replace(
        data, factors=data.factors.set_axis(fit.label_columns, axis=1)
    )  # as the model spells them
    if data.checksum in fit.grouping.checksums and not again:
        raise InputError(
            f"{path} already has the rows of {table}, and is left as it is. If they are new rows that happen to be the "
            "same, add --again."
        )
    for note in data.notes:
        say(note)
    new = with_table(updated(fit, data), data)
    counts = [len(each.factors[0].labels) for each in (fit, new)]
    say(f"Added {(new.about.rows or 0) - (fit.about.rows or 0):,} row(s) and {counts[1] - counts[0]:,} new group(s).")
    return new


def _revise(folder: RunFolder, trial: str | None, fit: MixedFit) -> None:
    outcome = outcome_of(fit)
    changes = {"metrics": outcome.metrics, "warnings": outcome.warnings, "details": outcome.details}
    folder.revise(finished_record(folder, trial) | changes, outcome.arrays)


def _into_a_copy(path: Path, out: Path, trial: str | None, fit: MixedFit) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", out.parent) as scratch:
        copy = shutil.copytree(
            path, Path(scratch, "copy"), ignore=shutil.ignore_patterns(".*", "report.html", "results.*")
        )
        _revise(RunFolder(copy), trial, fit)
        copy.replace(out)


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
    if not is_in_place and out.exists() and not (path.is_dir() and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists, and is left as it is. Choose another --out.")
    if is_folder := path.is_dir():
        RunFolder(path).manifest  # noqa: B018 - refuses anything but a run folder before a lock is made in it
    with RunFolder(path).claimed("update") if is_folder and is_in_place else contextlib.nullcontext():
        fit = _updated(path, table, overrides, code, trial, weight, again)
        if not is_folder:
            write_model(out, fit.stored())
        elif is_in_place:
            _revise(RunFolder(path), trial, fit)
        else:
            _into_a_copy(path, out, trial, fit)
    if is_folder:
        studies.report(RunFolder(out), exports=False)
        return
    for line in (*(f"Warning: {each}" for each in fit.warnings), *(f"Note: {each}" for each in fit.about.advice)):
        say(line, "yellow")
    say(f"Model: {out}")
