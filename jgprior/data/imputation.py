"""Missing inputs, filled from a row's other inputs.

The features are taken as jointly normal, with mean μ and precision P, which EM estimates from the incomplete rows.
For a row's missing features m and observed ones o,

    fill = μₘ − Pₘₘ⁻¹·Pₘₒ·(xₒ − μₒ),        covariance of its error = Pₘₘ⁻¹

That is the best linear predictor whatever their true distribution, so its error is uncorrelated with the other inputs
and does not bias their coefficients (regression calibration). The target plays no part.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_FEATURES = 500
"""Past this many, the incomplete ones and those that correlate most with them are used."""
MAX_ROWS = 20_000
"""That EM reads."""
_MAX_STEPS, _TOLERANCE = 50, 1e-3
_ENTRIES_AT_ONCE = 2**22


class _Block(NamedTuple):
    """Rows that each lack k features."""

    rows: np.ndarray
    """[n, 1]."""
    features: np.ndarray
    """[n, k]."""
    covariances: np.ndarray
    """[n, k, k]."""


def _blocks(precision: np.ndarray, is_missing: np.ndarray) -> Iterator[_Block]:
    counts = is_missing.sum(1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        step = _ENTRIES_AT_ONCE // (count**2 + len(precision)) + 1
        for rows in np.split(alike, np.arange(step, len(alike), step)):
            features = np.nonzero(is_missing[rows])[1].reshape(len(rows), count)
            patterns, pattern_of_row = np.unique(features, axis=0, return_inverse=True)
            inverses = np.linalg.inv(precision[patterns[:, :, None], patterns[:, None]])
            yield _Block(rows[:, None], features, inverses[pattern_of_row.ravel()])


def _fills(block: _Block, precision: np.ndarray, centred: np.ndarray) -> np.ndarray:
    """`centred` is zero where it is missing."""
    scores = np.take_along_axis(centred[block.rows[:, 0]] @ precision, block.features, axis=1)
    return -np.einsum("nij,nj->ni", block.covariances, scores)


def _most_related(x: np.ndarray, is_missing: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if x.shape[1] <= MAX_FEATURES:
        return np.arange(x.shape[1])
    is_incomplete, unit = is_missing.any(0), x / np.linalg.norm(x, axis=0)
    correlations = np.abs(unit[:, is_incomplete].T @ unit) * (columns[is_incomplete, None] != columns)
    relevance = correlations.max(0)
    relevance[is_incomplete] = np.maximum(relevance[is_incomplete], correlations.max(1))
    return np.sort(np.argsort(-relevance, kind="stable")[:MAX_FEATURES])


def _stored(values: np.ndarray) -> tuple[Any, ...]:
    return tuple(values.ravel().tolist())


@dataclasses.dataclass(frozen=True)
class Imputation:
    """With no features, every missing value takes its column's average."""

    features: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    precision: tuple[float, ...] = ()
    """Flattened."""
    row_shares: tuple[float, ...] = ()
    """The share of each feature's error that differs between a group's rows. With none, all of it does."""

    @classmethod
    def fit(cls, x: np.ndarray, is_missing: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> "Imputation":
        """`x` is centred, and zero where it is missing. `columns` numbers each feature's column; −1 leaves it out."""
        features = np.flatnonzero((columns >= 0) & x.any(0))
        if not is_missing[:, features].any():
            return cls()
        features = features[_most_related(x[:, features], is_missing[:, features], columns[features])]
        x, is_missing, shares = x[:, features], is_missing[:, features], weights / weights.sum()
        variances = shares @ x**2 / (shares @ ~is_missing)
        # One row's worth of independence for each feature keeps indicators, and wide tables, invertible.
        shrinkage = len(features) / (len(features) + weights.sum())
        mean, covariance = np.zeros(len(features)), np.diag(variances)
        for _ in range(_MAX_STEPS):
            precision, errors = np.linalg.inv(covariance), np.zeros_like(covariance)
            centred = np.where(is_missing, 0, x - mean)
            for block in _blocks(precision, is_missing):
                centred[block.rows, block.features] = _fills(block, precision, centred)
                pairs = block.features[:, :, None] * len(features) + block.features[:, None]
                weighted = shares[block.rows, None] * block.covariances
                errors += np.bincount(pairs.ravel(), weighted.ravel(), errors.size).reshape(errors.shape)
            shift = shares @ centred
            moments = centred.T * shares @ centred - np.outer(shift, shift) + errors
            previous, covariance = covariance, (1 - shrinkage) * moments + shrinkage * np.diag(variances)
            mean = mean + shift
            if np.abs((covariance - previous) / np.sqrt(np.outer(variances, variances))).max() < _TOLERANCE:
                break
        return cls(_stored(features), _stored(mean), _stored(np.linalg.inv(covariance)))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Imputation":
        return cls(**{name: tuple(values) for name, values in stored.items()})

    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = len(self.features)
        return np.array(self.features, int), np.array(self.mean), np.reshape(self.precision, (count, count))

    def without(self, is_dropped: np.ndarray) -> "Imputation":
        """The marginal of the other features. `is_dropped` runs over all of an encoding's."""
        features, mean, precision = self._arrays
        kept = ~is_dropped[features]
        precision = np.linalg.inv(np.linalg.inv(precision)[np.ix_(kept, kept)])
        shares = tuple(itertools.compress(self.row_shares, kept))
        return Imputation(_stored(features[kept]), _stored(mean[kept]), _stored(precision), shares)

    def fill(self, x: np.ndarray, is_missing: np.ndarray) -> None:
        features, mean, precision = self._arrays
        rows, is_missing = np.flatnonzero(is_missing.any(1)), is_missing[:, features]
        centred = np.where(is_missing[rows], 0, x[np.ix_(rows, features)] - mean)
        for block in _blocks(precision, is_missing[rows]):
            x[rows[block.rows], features[block.features]] = mean[block.features] + _fills(block, precision, centred)

    def within_groups(self, x: np.ndarray, is_missing: np.ndarray, groups: np.ndarray) -> "Imputation":
        """With the shares that a feature shows where it is known: in what the others leave of it unexplained."""
        features, mean, precision = self._arrays
        errors = pd.DataFrame((x[:, features] - mean) @ precision).mask(is_missing[:, features])
        by_group = errors.groupby(groups)
        squares = ((errors - by_group.transform("mean")) ** 2).sum()
        freedom = (by_group.count() - 1).clip(lower=0).sum()
        shares = (squares / freedom / errors.var()).fillna(0).clip(upper=1)
        return dataclasses.replace(self, row_shares=tuple(shares.tolist()))

    def variances(self, is_missing: np.ndarray, second_moments: np.ndarray) -> np.ndarray:
        """Of each row's output, from the errors of its fills. `second_moments` is E ββᵀ of the features' slopes."""
        features, _, precision = self._arrays
        variances, roots = np.zeros(len(is_missing)), np.sqrt(self.row_shares or 1)
        second_moments = second_moments * np.outer(roots, roots)
        for block in _blocks(precision, is_missing[:, features]):
            slopes = second_moments[block.features[:, :, None], block.features[:, None]]
            variances[block.rows[:, 0]] = np.sum(block.covariances * slopes, axis=(1, 2))
        return variances
