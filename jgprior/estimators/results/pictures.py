"""A model as curves: along each input, and along one group's time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Column
from jgprior.errors import InputError
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import with_mass
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows

Ask = Callable[[LinearRows, Any, Any], np.ndarray]
"""From encoded rows, a question and its values."""

_STEPS, _TIMES = 25, 60
_AHEAD = 0.25
"""How far a forecast is drawn, as a share of the group's span."""
_MAX_DOTS, _MAX_INPUTS = 150, 4


def typical_rows(fitted: Fitted, count: int) -> Dataset:
    """With every number at its mean and every category at its commonest."""
    encoding, column = fitted.encoding, None

    def typical(each: Column) -> Any:
        if each.levels is None:
            return np.full(count, each.mean)
        return pd.Categorical([each.levels[np.argmax(each.shares)] if each.levels else None] * count)

    if encoding.extra is not None and encoding.role != "event":
        size = encoding.extra.mean if encoding.role == "stderr" else max(round(encoding.extra.mean), 1)
        column = pd.Series(np.full(count, float(size)))
    features = pd.DataFrame({name: typical(each) for name, each in encoding.by_name.items()}, index=range(count))
    return Dataset(features, None, column=column, role=encoding.role, is_counted=True)


def profile(fitted: Fitted, mass: float = MASS) -> pd.DataFrame:
    """See `CarriedPrior.profile`."""
    check_range("mass", mass, 0, 1, open_ends=True)
    columns = [each for each in fitted.encoding.by_name.values() if each.levels is None and each.scale]
    if not columns:
        raise InputError("A profile runs along numeric inputs, and this model has none. Read its summary instead.")
    tables, typical = [], typical_rows(fitted, _STEPS)
    for column in columns:
        values = np.linspace(*column.range, _STEPS)
        rows = dataclasses.replace(typical, features=typical.features.assign(**{column.name: values}))
        if fitted.encoding.classes:
            mean, ends = fitted.probabilities(rows)[:, -1], np.full((_STEPS, 2), np.nan)
        else:
            mean, ends = fitted.mean(rows), fitted.interval(rows, mass)
        shown = [column.shown(value) for value in values] if column.is_date else values
        tables.append(
            pd.DataFrame({"input": column.name, "value": shown, "mean": mean, "lower": ends[:, 0], "upper": ends[:, 1]})
        )
    return with_mass(pd.concat(tables, ignore_index=True), mass)


def _axis(fitted: Fitted, column: Column) -> dict[str, Any]:
    classes, name = fitted.encoding.classes, fitted.encoding.target.name
    unit = ", days" * bool(column.format.days and not column.is_date) + " since the first row" * column.is_relative
    outcome = f"chance that {name} is {classes[-1]}" if classes else name
    return {"input": column.name + unit, "is_date": column.is_date, "outcome": outcome}


def input_pictures(fitted: Fitted) -> list[dict[str, Any]]:
    """The profile of each numeric input, as plain JSON. Those that move the prediction most come first."""
    known = fitted.encoding.by_name
    if not any(each.levels is None and each.scale for each in known.values()):
        return []
    by_input = sorted(profile(fitted).groupby("input"), key=lambda pair: -np.ptp(pair[1]["mean"]))
    return [
        _axis(fitted, known[str(name)])
        | {"name": name, "x": np.linspace(*known[str(name)].range, _STEPS)}
        | {key: table[key].to_numpy() for key in ("mean", "lower", "upper")}
        for name, table in by_input
    ]


def profile_pictures(fitted: Fitted) -> list[dict[str, Any]]:
    """Of a flexible model's main inputs."""
    return input_pictures(fitted)[:_MAX_INPUTS] if fitted.is_flexible else []


@in_float64()
def series_picture(
    fitted: Fitted, ask: Ask, label: str, rows: LinearRows, num_seen: int | None = None
) -> dict[str, Any]:
    """One group's rows, the fit to the first `num_seen` of them, and its forecast. By default it has seen all.

    `rows` are in the order of time. Between them, the other inputs stay as they last were.
    """
    encoding, likelihood = fitted.encoding, fitted.likelihood
    column, feature = encoding.by_name[str(fitted.about.time)], fitted.time_feature
    times, target = rows.x[:, feature], encoding.target
    ahead = _AHEAD * (np.ptp(times) or 1) * (num_seen is None)
    last = times[:num_seen][-1]
    grid = np.unique(np.r_[np.linspace(times[0], times[-1] + ahead, _TIMES), last])
    new = rows.take(np.searchsorted(times, grid, "right") - 1)
    new.x[:, feature] = grid
    new = LinearRows.of(new.x, np.zeros(len(grid)), np.ones(len(grid)) if likelihood.is_censored else new.column)
    if likelihood.has_classes:
        lines = {"mean": ask(new, predictive.probabilities, None)[:, -1]}
        seen = (rows.y == len(encoding.classes or ()) - 1).astype(float)
    else:
        levels = {"lower": (1 - MASS) / 2, "upper": (1 + MASS) / 2}
        lines = {name: ask(new, predictive.quantile, np.full(len(grid), level)) for name, level in levels.items()}
        lines["mean"] = ask(new, predictive.mean_and_sd, None)[:, 0]
        lines = {name: values * target.scale + target.mean for name, values in lines.items()}
        seen = rows.y * target.scale + target.mean
    in_units = lambda values: values * column.scale + column.mean
    some = slice(None, None, len(times) // _MAX_DOTS + 1)
    dots = {"rows": [in_units(times[some]), seen[some]], "last": in_units(last)}
    return _axis(fitted, column) | lines | dots | {"label": label, "x": in_units(grid)}


def in_time_order(fitted: Fitted, rows: LinearRows) -> LinearRows:
    return rows.take(np.argsort(rows.x[:, fitted.time_feature], kind="stable"))


def own_series_pictures(fitted: Fitted) -> list[dict[str, Any]]:
    """Of a single group's fit."""
    if fitted.about.time is None or fitted.series is None or not len(fitted.series.y):
        return []
    return [series_picture(fitted, fitted.ask_encoded, "These rows", in_time_order(fitted, fitted.series))]
