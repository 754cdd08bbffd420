"""A model's prediction along each numeric input."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Column
from jgprior.errors import InputError
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import with_mass

STEPS = 25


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
    tables, typical = [], typical_rows(fitted, STEPS)
    for column in columns:
        values = np.linspace(*column.range, STEPS)
        rows = dataclasses.replace(typical, features=typical.features.assign(**{column.name: values}))
        if fitted.encoding.classes:
            mean, ends = fitted.probabilities(rows)[:, -1], np.full((STEPS, 2), np.nan)
        else:
            mean, ends = fitted.mean(rows), fitted.interval(rows, mass)
        shown = [column.shown(value) for value in values] if column.is_date else values
        tables.append(
            pd.DataFrame({"input": column.name, "value": shown, "mean": mean, "lower": ends[:, 0], "upper": ends[:, 1]})
        )
    return with_mass(pd.concat(tables, ignore_index=True), mass)
