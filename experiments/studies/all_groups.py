"""How often a grouped model's 90% intervals hold, under its defaults: for the population, and for known groups.

Groups have 4 to 30 rows, and their own intercept and slope. The population is drawn from the default hyperprior on a
scale of 1, or else has sds of 0.7 and 0.3 and one level of noise. A crossed set adds an effect for each of 10 items.
"""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.studies import display
from jgprior.estimators import GroupedClassifier, GroupedRegressor

_SETS = {"normal": ([8, 50], 500), "binary": ([8], 200), "crossed": ([8], 200)}
_COVERED = ["population", "groups", "converged"]


def _coefficients(rng: np.random.Generator, count: int, is_drawn: bool) -> tuple[np.ndarray, np.ndarray]:
    """The population's, and each group's deviation from them."""
    mean = np.array([rng.normal(0, 2), rng.standard_t(4)]) if is_drawn else np.array([0.5, 0.8])
    sds = np.abs([rng.normal(), 0.5 * rng.standard_t(4)]) if is_drawn else np.array([0.7, 0.3])
    correlation = rng.uniform(-1, 1) if is_drawn else 0.3
    return mean, sds * rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], count)


def one_set(design: str, count: int, truth: str, seed: int) -> display.Row:
    rng, is_drawn = np.random.default_rng([list(_SETS).index(design), count, truth == "drawn", seed]), truth == "drawn"
    (mean, deviations), noise = _coefficients(rng, count, is_drawn), np.ones(count)
    if design == "normal" and is_drawn:
        freedom = 2 + 0.5 / np.exp(rng.normal(-2, 1)) ** 2
        noise = np.sqrt(freedom / rng.chisquare(freedom, count))
        deviations *= noise[:, None] ** rng.normal(0.5, 0.5)
    groups = np.arange(count).repeat(rng.integers(4, 31, count))
    table, own = pd.DataFrame({"group": groups, "x": rng.normal(size=len(groups))}), mean + deviations
    outputs = own[groups, 0] + own[groups, 1] * table.x
    if design == "crossed":
        table["item"] = rng.integers(10, size=len(table))
        outputs += rng.normal(0, abs(rng.normal()) if is_drawn else 0.5, 10)[table.item]
    y = outputs > rng.logistic(size=len(table)) if design == "binary" else rng.normal(outputs, noise[groups])
    if len(np.unique(y)) < 2:
        return one_set(design, count, truth, seed + 10**6)
    kind = GroupedClassifier if design == "binary" else GroupedRegressor
    with warnings.catch_warnings(action="ignore"):  # a set counts whether or not it was flagged
        model = kind([name for name in table if name != "x"], ["x"], random_state=seed).fit(table, y)
    holds = lambda intervals, values: float(np.mean((intervals.lower < values) & (values < intervals.upper)))
    known = model.group_summary().query("factor == 'group'")
    figures = holds(model.summary(), mean), holds(known, own.ravel()), float(model.converged_)
    return {"design": design, "count": count, "truth": truth, **dict(zip(_COVERED, figures, strict=True))}


def run(quick: bool = False) -> Iterator[display.Row]:
    for design, (counts, num_sets) in ({"normal": ([8], 4)} if quick else _SETS).items():
        yield from itertools.starmap(one_set, itertools.product([design], counts, ["drawn", "fixed"], range(num_sets)))


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["design", "count", "truth"], _COVERED)


def draw(results: pd.DataFrame) -> Figure:
    figure, axes = display.panels(1, 2)
    for each, name in zip(axes.ravel(), _COVERED, strict=False):
        display.lines(each, results.query("design == 'normal'"), "count", name, "truth")
        each.legend(title="truth")
    return figure
