"""A model as curves: along each input, and along one group's time."""

from typing import Any

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.data.encoding import Column
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.profiles import STEPS, profile
from jgprior.inference import predictive
from jgprior.models.table import Table

_TIMES = 60
_AHEAD = 0.25
"""How far a forecast is drawn, as a share of the group's span."""
_MAX_DOTS, _MAX_INPUTS = 150, 4


def _axis(fitted: Fitted, column: Column) -> dict[str, Any]:
    classes, name = fitted.encoding.classes, fitted.encoding.target.name
    unit = ", days" if column.format.days and not column.is_date else ""
    unit += " since the first row" if column.is_relative else ""
    outcome = f"chance that {name} is {classes[-1]}" if classes else name
    return {"input": column.name + unit, "is_date": column.is_date, "outcome": outcome}


def of_inputs(fitted: Fitted) -> list[dict[str, Any]]:
    """The profile of each numeric input, as plain JSON. Those that move the prediction most come first."""
    known = fitted.encoding.by_name
    if not any(each.levels is None and each.scale for each in known.values()):
        return []
    by_input = sorted(profile(fitted).groupby("input"), key=lambda pair: -np.ptp(pair[1]["mean"]))
    return [
        _axis(fitted, known[str(name)])
        | {"name": name, "x": np.linspace(*known[str(name)].range, STEPS)}
        | {key: table[key].to_numpy() for key in ("mean", "lower", "upper")}
        for name, table in by_input
    ]


def of_network(fitted: Fitted) -> list[dict[str, Any]]:
    """Of a flexible model's main inputs."""
    return of_inputs(fitted)[:_MAX_INPUTS] if fitted.is_flexible else []


@in_float64()
def of_series(fitted: Fitted, label: str, rows: Table, num_seen: int | None = None) -> dict[str, Any]:
    """One group's rows, the fit to the first `num_seen` of them, and its forecast. By default it has seen all.

    `rows` are in the order of time. Between them, the other inputs stay as they last were.
    """
    encoding, likelihood = fitted.encoding, fitted.likelihood
    column, feature = encoding.by_name[str(fitted.about.time)], fitted.time_index
    times, target = rows.x[:, feature], encoding.target
    ahead = _AHEAD * (np.ptp(times) or 1) * (num_seen is None)
    last = times[:num_seen][-1]
    grid = np.unique(np.r_[np.linspace(times[0], times[-1] + ahead, _TIMES), last])
    new = rows.take(np.searchsorted(times, grid, "right") - 1)
    new.x[:, feature] = grid
    new = Table.of(new.x, column=None if likelihood.is_censored else new.column, codes=new.codes)
    ask = fitted.ask_encoded
    if likelihood.has_classes:
        lines = {"mean": ask(new, predictive.probabilities, None)[:, -1]}
        seen = (rows.y == len(encoding.classes or ()) - 1).astype(float)
    else:
        levels = {"lower": (1 - MASS) / 2, "upper": (1 + MASS) / 2}
        lines = {name: ask(new, predictive.quantile, np.full(len(grid), level)) for name, level in levels.items()}
        lines["mean"] = ask(new, predictive.mean_and_sd, None)[:, 0]
        lines = {name: values * target.scale + target.mean for name, values in lines.items()}
        seen = rows.y * target.scale + target.mean
    in_units = lambda values: values if encoding.is_raw else values * column.scale + column.mean
    some = slice(None, None, len(times) // _MAX_DOTS + 1)
    dots = {"rows": [in_units(times[some]), seen[some]], "last": in_units(last)}
    return _axis(fitted, column) | lines | dots | {"label": label, "x": in_units(grid)}


def in_time_order(fitted: Fitted, rows: Table) -> Table:
    return rows.take(np.argsort(rows.x[:, fitted.time_index], kind="stable"))


def of_one_series(fitted: Fitted) -> list[dict[str, Any]]:
    """Of a single group's fit."""
    if not (has_series(fitted) and fitted.groups and fitted.groups.history.num_rows):
        return []
    return [of_series(fitted, "These rows", in_time_order(fitted, fitted.groups.history.rows))]


def has_series(fitted: Fitted) -> bool:
    """Made-up times would be a made-up history for a curve that reads one."""
    return fitted.about.time is not None and not (fitted.curve and fitted.curve.reads_history)
