"""Rows that lack an input. They count for what they still tell.

The fill's error puts such a row's output off by an unknown amount, of variance d. Let that add r times the row's own
variance. Where the fill is only a prior's average, the group's rows may share a fraction s of d, since its inputs need
not centre on that average. Each of m such rows then keeps this share of its information:

    1 / (1 + r·(1 + m·s))

Where the noise is added to the output, the row's noise is also taken to be √(1 + r) times as large.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Column
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import input_variances, missing_variances
from jgprior.inference import predictive
from jgprior.models.layout import has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_SHARED = 0.25
"""The least s. It also covers what a curved link does to the mean of a row with an unknown input."""
_MOST_INFORMATION = 0.25
"""That a class holds about its log-odds."""


class Discount(NamedTuple):
    """For each row."""

    kept: np.ndarray
    added_variance: np.ndarray
    """r, or 0 where the likelihood has no noise to widen."""

    def widened(self, rows: Table) -> Table:
        return rows.plus("log_noise", np.log1p(self.added_variance) / 2)

    def applied(self, rows: Table) -> Table:
        return self.widened(rows)._replace(weights=rows.weights * self.kept * (1 + self.added_variance))


def without_log_noise(likelihood: Likelihood, rows: Table) -> Table:
    """For the grouped engine, whose rows have none. Normal noise scales with the column, and any other counts less."""
    if rows.log_noise is None:
        return rows
    widening, rows = np.exp(rows.log_noise), rows._replace(log_noise=None)
    if likelihood.is_normal:
        return rows._replace(column=rows.column * widening)
    return rows._replace(weights=rows.weights / widening**2)


def gaps(data: Dataset, unfitted: Fitted) -> dict[str, np.ndarray]:
    """True where a value is missing, for each column that has any and whose noise does not already include it."""
    encoding = unfitted.encoding
    columns = [column for column in encoding.by_name.values() if column.scale and encoding.adds_noise(column)]
    missing = {column.name: np.asarray(pd.isna(data.arrays[column.name])) for column in columns}
    return {name: rows for name, rows in missing.items() if rows.any()}


def described(missing: dict[str, np.ndarray]) -> str:
    counts = ", ".join(f"{name!r} in {rows.sum():,}" for name, rows in missing.items())
    return f"Some of the fitted rows lack an input that the prior's data always had: {counts}."


def _shared_fraction(column: Column, values: np.ndarray) -> float:
    if column.levels is not None:
        return _SHARED
    seen = (values[~np.isnan(values)] - column.mean) / column.scale
    return _SHARED + float(seen.sum() / (len(seen) + 1)) ** 2


def _added_variance(fitted: Fitted, theta: np.ndarray, rows: Table, variance: np.ndarray) -> np.ndarray:
    if fitted.likelihood.has_classes:
        return _MOST_INFORMATION * variance
    at_theta = predictive.Atoms.of_draws(fitted.likelihood, theta[None])
    sds = lambda some, added: at_theta.predictive(fitted.likelihood, rows.take(some), added).ask(
        predictive.mean_and_sd
    )[:, 1]
    blocks = (slice(start, start + predictive.MANY_ROWS) for start in range(0, len(variance), predictive.MANY_ROWS))
    ratios = np.concatenate([sds(some, variance[some]) / sds(some, 0) for some in blocks])
    return np.clip(np.nan_to_num(ratios**2 - 1, nan=np.inf), 0, 1e12)


def discount(fitted: Fitted, data: Dataset, rows: Table, *, is_one_group: bool = False) -> Discount:
    """`fitted` is the best guess so far at the coefficients and the noise. Only one group's rows share any error."""
    encoding, likelihood, coefficients = fitted.encoding, fitted.likelihood, fitted.coefficients
    variance, shared = missing_variances(encoding, likelihood, coefficients, data.arrays), np.zeros(len(data))
    by_column = input_variances(encoding, likelihood, coefficients)
    for name, is_missing in gaps(data, fitted).items() if is_one_group else ():
        if name not in encoding.imputed:
            share = _shared_fraction(encoding.by_name[name], data.arrays[name])
            shared += is_missing * by_column[name] * share * (rows.weights @ is_missing)
    added, is_incomplete = np.zeros(len(data)), variance > 0
    if is_incomplete.any():
        incomplete = rows.take(is_incomplete)
        added[is_incomplete] = _added_variance(fitted, coefficients.mean, incomplete, variance[is_incomplete])
    kept = 1 / (1 + added * (1 + shared / np.where(is_incomplete, variance, 1)))
    return Discount(kept, added * (likelihood.is_location and has_noise(likelihood)))
