"""A new group's rows that lack an input which its prior has always seen. They count for what they still tell.

Such a row is encoded at the column's average, so its output is off by an unknown amount, of variance d. Let that add
r times the row's own variance. The group's rows may share a part s of d, because its inputs need not centre on the
average. Each of m such rows then keeps this share of its information:

    1 / (1 + r·(1 + m·s))

Where the noise is added to the output, the row's noise is also taken to be √(1 + r) times as large.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Column
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import doubts
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows

_SHARED = 0.25
"""The least s. It also covers what a curved link does to the mean of a row with an unknown input."""
_MOST_INFORMATION = 0.25
"""That a class holds about its log-odds."""


class Discount(NamedTuple):
    """For each row."""

    kept: np.ndarray
    added_variance: np.ndarray
    """r, or 0 where the likelihood has no noise to widen."""

    def applied(self, rows: LinearRows) -> LinearRows:
        widening = 1 + self.added_variance
        return rows._replace(weights=rows.weights * self.kept * widening, log_noise=np.log(widening) / 2)


def gaps(data: Dataset, blank: Fitted) -> dict[str, np.ndarray]:
    """True where a value is missing, for each column that has any and no coefficient for being so."""
    columns = [column for column in blank.encoding.by_name.values() if column.scale and not column.missing_share]
    missing = {column.name: np.asarray(pd.isna(data.arrays[column.name])) for column in columns}
    return {name: rows for name, rows in missing.items() if rows.any()}


def described(missing: dict[str, np.ndarray]) -> str:
    counts = ", ".join(f"{name!r} in {rows.sum():,}" for name, rows in missing.items())
    return f"Some of the fitted rows lack an input that the prior's data always had: {counts}."


def _shared_part(column: Column, values: np.ndarray) -> float:
    if column.levels is not None:
        return _SHARED
    seen = (values[~np.isnan(values)] - column.mean) / column.scale
    return _SHARED + float(seen.sum() / (len(seen) + 1)) ** 2


def _added_variance(fitted: Fitted, theta: np.ndarray, rows: LinearRows, doubt: np.ndarray) -> np.ndarray:
    if fitted.likelihood.has_classes:
        return _MOST_INFORMATION * doubt
    at_theta = [(None, predictive.Atoms.of_draws(fitted.likelihood, theta[None]))]
    known, unknown = (fitted.predictive(rows, each, at_theta).ask(predictive.mean_and_sd)[:, 1] for each in (0, doubt))
    return np.clip(np.nan_to_num((unknown / known) ** 2 - 1, nan=np.inf), 0, 1e12)


def discount(fitted: Fitted, data: Dataset, rows: LinearRows, missing: dict[str, np.ndarray]) -> Discount:
    """`fitted` is the best guess so far at the group's coefficients and noise."""
    encoding, likelihood, coefficients = fitted.encoding, fitted.likelihood, fitted.coefficients()
    variances = doubts(encoding, likelihood, coefficients)
    doubt, shared_doubt = np.zeros(len(data)), np.zeros(len(data))
    for name, is_missing in missing.items():
        doubt += is_missing * variances[name]
        part = _shared_part(encoding.by_name[name], data.arrays[name])
        shared_doubt += is_missing * variances[name] * part * (rows.weights @ is_missing)
    added, is_incomplete = np.zeros(len(data)), doubt > 0
    if is_incomplete.any():
        added[is_incomplete] = _added_variance(
            fitted, coefficients.mean, rows.take(is_incomplete), doubt[is_incomplete]
        )
    kept = 1 / (1 + added * (1 + shared_doubt / np.where(is_incomplete, doubt, 1)))
    has_noise = likelihood.is_location and "log_scale" in likelihood.parameters()
    return Discount(kept, added * has_noise)
