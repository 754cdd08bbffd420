"""`predict` and `summary`, on a run folder, a saved model or a prior file."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior.cli.request import Request
from jgprior.data.cells import Layout
from jgprior.data.tables import read_new_rows
from jgprior.errors import FitNote, InputError
from jgprior.estimators.records import on_widened
from jgprior.estimators.results import groups
from jgprior.estimators.results.cautions import cautions
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.io import opened
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.profiles import profile
from jgprior.estimators.results.stored_curves import WITHOUT_CODE
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import devices
from jgprior.runner.report.console import say, show_table
from jgprior.runner.report.results import to_csv


class Code(NamedTuple):
    """What the user lets be imported."""

    is_allowed: bool = False
    """Whatever the saved model names."""
    curve: str | None = None


_NO_CODE = Code()


def open_saved(
    path: Path, trial: str | None = None, code: Code = _NO_CODE, *, needs_curve: bool = True
) -> Fitted | CarriedPrior:
    devices.configure(Run(), for_tables=True)
    like = catalog.resolve(code.curve) if code.curve else None if needs_curve or code.is_allowed else WITHOUT_CODE
    saved = opened(path, like=like, trial=trial, allow_code=code.is_allowed)
    if code.curve and saved.curve is None:
        raise InputError(f"{path} was not learned with a curve. Leave out --curve.")
    if isinstance(saved, CarriedPrior):
        worth = f" It is worth about {saved.worth:.3g} rows, trials or units of exposure."
        say(f"This is {saved.description}.{worth if np.isfinite(saved.worth) else ''}")
        for problem in saved.convergence.problems() if saved.convergence else ():
            say(f"Warning: {problem}", "yellow")
        return saved
    for warning in saved.warnings:
        say(f"Warning: the fit of {path} was flagged: {warning}", "yellow")
    return saved


def open_fitted(path: Path, trial: str | None = None, code: Code = _NO_CODE) -> Fitted:
    """For a prior file, the model of a new group of which nothing has been seen."""
    saved = open_saved(path, trial, code)
    return saved.without_rows() if isinstance(saved, CarriedPrior) else saved


def _on_mass(mass: float) -> str:
    return f"lower and upper are the ends of a central {100 * mass:g}% interval."


def write(frame: pd.DataFrame) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(to_csv(frame, index=False).encode())


def layout_of(overrides: list[str], command: str) -> Layout:
    wrong = [override for override in overrides if not override.startswith("data.read.")]
    if wrong:
        raise InputError(f"{command} takes only data.read.KEY=VALUE, not {wrong[0]!r}.")
    config = Request("table", ["t.csv"], {"data.target": "unused"}, overrides).config()
    return Layout(**config.trials[0].settings.data.read.model_dump())


def predict(
    path: Path,
    table: Path,
    overrides: list[str],
    trial: str | None,
    code: Code,
    *,
    interval: float | None,
    survival: list[float],
    randomised: bool,
    seed: int | None,
) -> None:
    """One row for each row of the table, in the target's own labels and units."""
    fitted = open_fitted(path, trial, code)
    data = read_new_rows(table, fitted.encoding, layout_of(overrides, "predict"), fitted.label_columns)
    classes = fitted.encoding.classes
    surprises, far = cautions(fitted, data)
    if classes or randomised:
        chances = fitted.randomised_probabilities(data, seed) if randomised else fitted.probabilities(data)
        columns = {"prediction": np.array(classes, object)[chances.argmax(1)]}
        columns |= {f"p_{label}": each for label, each in zip(classes or (), chances.T, strict=True)}
    else:
        columns = dict(zip(("prediction", "sd"), fitted.mean_and_sd(data), strict=True))
    if interval is not None:
        ends = fitted.interval(data, interval)
        say(_on_mass(interval))
        columns |= dict(zip(("lower", "upper"), (np.array(classes, object)[ends] if classes else ends).T, strict=True))
    frame = pd.DataFrame(columns | {f"survival_{time:g}": fitted.survival(data, time) for time in survival})
    if not np.isfinite(frame.select_dtypes("number")).all(axis=None):
        far.append("Some predictions are NaN or infinite: their inputs lie far outside the training rows.")
    for note in (*data.notes, *surprises, *far):
        say(f"Warning: {note.removeprefix('Warning: ')}", "yellow")
    certificate = fitted.about.certificate
    if certificate:
        is_other = certificate.predictor == "randomised" and not randomised
        pointer = ["The certificate itself covers `predict --randomised`."] if is_other else []
        say("\n".join([*certificate.claims(is_randomised=randomised), *pointer]))
    elif fitted.randomised is not None and not randomised:
        say("This model's certificate covers `predict --randomised`, not these averaged predictions.")
    write(frame)


def _of_prior(prior: CarriedPrior, mass: float, of: str) -> pd.DataFrame:
    with warnings.catch_warnings(record=True, action="always", category=FitNote) as notes:
        frame = prior.summary(mass, of=of.replace("-", " "))
    pointer = " For the population's effects, add --of population." if of == "new-group" else ""
    say(" ".join([frame.attrs["shows"] + pointer, *(str(note.message) for note in notes or ())]))
    return frame.reset_index()


def _summaries(saved: Fitted | CarriedPrior, mass: float) -> dict[str, Callable[[], pd.DataFrame]]:
    """By what they are of. The first is the default."""
    if isinstance(saved, CarriedPrior):
        return {of: functools.partial(_of_prior, saved, mass, of) for of in ("new-group", "population")}
    if saved.prior is None:
        return {"coefficients": lambda: saved.summary(mass).reset_index()}
    prior = saved.prior
    return {
        "population": lambda: _of_prior(prior, mass, "population"),
        "spread": lambda: groups.spread(saved, mass),
        "correlations": lambda: groups.correlations(saved).reset_index(allow_duplicates=True),
        "groups": lambda: groups.group_summary(saved, mass),
        "new-group": lambda: _of_prior(prior, mass, "new-group"),
    }


def summary(path: Path, mass: float, trial: str | None, of: str | None = None, code: Code = _NO_CODE) -> None:
    saved = open_saved(path, trial, code, needs_curve=of in ("groups", "profile"))
    shown = saved.without_rows() if isinstance(saved, CarriedPrior) else saved.of_one_group
    summaries = _summaries(saved, mass) | {"profile": lambda: profile(shown, mass)}
    if of is not None and of not in summaries:
        raise InputError(f"{path} has no summary of {of!r}. Choose --of from: {', '.join(summaries)}.")
    frame = summaries[of or next(iter(summaries))]()
    if of != "profile" and "coefficients" in summaries and frame.sd.isna().any():
        say("This fit kept only its mode, so there are no intervals. Fit it again to get them.")
    if shown.is_flexible and of != "profile":
        say("This model is not linear, so slopes do not describe it. --of profile gives its curve along each input.")
    if "groups" in summaries and of is None:
        say("--of spread gives the variation between groups, and --of groups each group's own coefficients.")
    for name, value in saved.parameters.items():
        say(f"{name.capitalize()}: {value:.4g}")
    for line in on_widened(frame.attrs.get("widened")):
        say(line)
    if frame.columns.name:
        say(f"{_on_mass(mass)} --mass sets another.")
    if not sys.stdout.isatty():
        write(frame)
        return
    cell = lambda value: str(value) if not isinstance(value, float) else "" if np.isnan(value) else f"{value:.4g}"
    show_table(list(frame), [list(map(cell, row)) for row in frame.itertuples(index=False)])
