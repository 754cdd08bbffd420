"""`predict` and `summary`, on a run folder, a saved model or a prior file."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jgprior.cli.request import Request
from jgprior.data.cells import Layout
from jgprior.data.tables import read_new_rows
from jgprior.errors import InputError
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.opening import opened
from jgprior.estimators.results.terms import readable_parameters
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import devices
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.report.console import say, show_table
from jgprior.runner.report.results import to_csv


def open_fitted(path: Path, trial: str | None = None, allow_code: bool = False) -> Fitted:
    """For a prior file, the model of a new group of which nothing has been seen."""
    devices.configure(Run())
    if isinstance(found := opened(path, trial=trial, allow_code=allow_code), CarriedPrior):
        prior = found
        worth = f" It is worth about {prior.worth:.3g} rows, trials or units of exposure." * bool(
            np.isfinite(prior.worth)
        )
        say(f"This is {prior.description}.{worth}")
        for problem in prior.convergence.problems() if prior.convergence else ():
            say(f"Warning: {problem}", "yellow")
        return prior.without_rows()
    for warning in found.warnings:
        say(f"Warning: the fit of {path} was flagged: {warning}", "yellow")
    return found


def _write(frame: pd.DataFrame) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(to_csv(frame, index=False).encode())


def _layout(path: Path, overrides: list[str]) -> Layout:
    if wrong := [override for override in overrides if not override.startswith("data.read.")]:
        raise InputError(f"predict takes only data.read.KEY=VALUE, not {wrong[0]!r}.")
    options: dict[str, Any] = {"data.target": "unused"}
    if path.is_dir():  # the new file may be laid out differently, but its codes for a missing value mean the same
        trained = RunFolder(path).config.trials[0].settings.data.read
        options |= {
            "data.read.missing": trained.missing,
            "data.read.header_row": 0 if trained.header_row == 0 else None,
        }
    return Layout(**Request("table", ["t.csv"], options, overrides).config().trials[0].settings.data.read.model_dump())


def predict(
    path: Path,
    table: Path,
    overrides: list[str],
    trial: str | None,
    allow_code: bool,
    *,
    interval: float | None,
    survival: list[float],
    randomised: bool,
    seed: int | None,
) -> None:
    """One row for each row of the table, in the target's own labels and units."""
    fitted = open_fitted(path, trial, allow_code)
    data, classes = read_new_rows(table, fitted.encoding, _layout(path, overrides)), fitted.encoding.classes
    surprises, far = fitted.cautions(data)
    if classes or randomised:
        chances = fitted.randomised_probabilities(data, seed) if randomised else fitted.probabilities(data)
        columns = {"prediction": np.array(classes, object)[chances.argmax(1)]}
        columns |= {f"p_{label}": each for label, each in zip(classes or (), chances.T, strict=True)}
    else:
        columns = dict(zip(("prediction", "sd"), fitted.mean_and_sd(data), strict=True))
    if interval is not None:
        ends = fitted.interval(data, interval)
        columns |= dict(zip(("lower", "upper"), (np.array(classes, object)[ends] if classes else ends).T, strict=True))
    frame = pd.DataFrame(columns | {f"survival_{time:g}": fitted.survival(data, time) for time in survival})
    if not np.isfinite(frame.select_dtypes("number")).all(axis=None):
        far.append("Some predictions are NaN or infinite: their inputs lie far outside the training rows.")
    for note in (*data.notes, *surprises, *far):
        say(f"Warning: {note.removeprefix('Warning: ')}", "yellow")
    if certificate := fitted.about.certificate:
        is_other = certificate.predictor == "randomised" and not randomised
        pointer = ["The certificate itself covers `predict --randomised`."] * is_other
        say("\n".join([*certificate.claims(is_randomised=randomised), *pointer]))
    elif fitted.randomised is not None and not randomised:
        say("This model's certificate covers `predict --randomised`, not these averaged predictions.")
    _write(frame)


def summary(path: Path, mass: float, trial: str | None) -> None:
    fitted = open_fitted(path, trial)
    frame = fitted.summary(mass).reset_index()
    if frame.sd.isna().any():
        say("This fit kept only its mode, so there are no intervals. Fit it again to get them.")
    for name, value in readable_parameters(fitted.encoding, fitted.likelihood, fitted.coefficients().mean).items():
        say(f"{name.capitalize()}: {value:.4g}")
    if not sys.stdout.isatty():
        _write(frame)
        return
    cell = lambda value: value if isinstance(value, str) else "" if np.isnan(value) else f"{value:.4g}"
    show_table(list(frame), [list(map(cell, row)) for row in frame.itertuples(index=False)])
