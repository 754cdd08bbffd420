"""What a prior is for, along one input: the old groups, and a new one as its rows arrive."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset
from jgprior.estimators.fits.fitting import fit_table
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.runner.report.data import profiles

_MAX_GROUPS, _MAX_ROWS = 6, 40
_MAX_INPUTS = 10
"""With more, no one input shows much."""


def _of_group(data: Dataset, label: Any) -> Dataset:
    return dataclasses.replace(data.take(np.flatnonzero(data.groups == label)[:_MAX_ROWS]), groups=None)


def _points(rows: Dataset, name: str) -> list[np.ndarray]:
    return [rows.arrays[name], rows.target.to_numpy(float)]


def _along(fitted: Fitted, name: str) -> dict[str, Any]:
    return next(each for each in profiles.of_inputs(fitted) if each["name"] == name)


def example(prior: CarriedPrior, old: Dataset, new: Dataset, n: int) -> dict[str, Any]:
    """As plain JSON. It is empty unless amounts follow a numeric input; a time has figures of its own."""
    before = prior.without_rows()
    encoding = before.encoding
    if old.groups is None or encoding.classes or encoding.role or before.about.time or before.curve:
        return {}
    learned = next(iter(profiles.of_inputs(before)), None) if len(encoding.by_name) <= _MAX_INPUTS else None
    if not learned:
        return {}
    name = learned["name"]
    shown = {
        "learned": learned,
        "old": [_points(_of_group(old, label), name) for label in pd.unique(old.groups)[:_MAX_GROUPS]],
    }
    if not len(new):
        return shown
    rows, stages = _of_group(new, pd.Series(new.groups).value_counts().index[0]), []
    for count in dict.fromkeys([0, min(2, n, len(rows)), min(n, len(rows))]):
        curve = _along(fit_table(rows.take(slice(count)), prior=prior).fitted, name) if count else learned
        stages.append(curve | {"count": count})
    return shown | {"new": _points(rows, name), "stages": stages}


def rivals(losses: pd.DataFrame, n: int) -> dict[str, Any]:
    """Each method's mean loss over the new groups, with an interval for the mean."""
    if len(losses) < 2:
        return {}
    reach = special.stdtrit(len(losses) - 1, (1 + MASS) / 2) * losses.sem()
    table = pd.DataFrame({"mean": losses.mean(), "lower": losses.mean() - reach, "upper": losses.mean() + reach})
    return {"count": len(losses), "n": n, "losses": table.to_dict("index")}
