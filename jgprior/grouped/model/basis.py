"""Whitened columns, and a first guess, from one pass over a table.

The columns x are replaced by C^(−½)·x, with C their correlation matrix once those that repeat others are left out.
Of all whitenings, this one keeps each new column closest to an old one. A hyperprior that treats the new columns
alike does not crush the large, opposite slopes of correlated ones, such as an age and its square.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_NEGLIGIBLE = 1e-11
"""A share of a column's variance that is taken for rounding."""
_BACKFITS = 20
_LEAST_START = 0.05
"""Of an sd, beside the residuals' own. An sd of zero is stationary, so a search must not start there."""
_ENTRIES_AT_ONCE = 2**20


class ColumnMoments(NamedTuple):
    """Weighted, of the columns and, last, of the target on the link scale."""

    mean: Float[Any, "columns"]
    total: Float[Any, "columns columns"]
    within: Float[Any, "columns columns"]
    """The covariance about each group's own mean."""

    @classmethod
    def of(cls, likelihood: Likelihood, table: Table) -> "ColumnMoments":
        target, width = likelihood.link(table.y, table.column), table.x.shape[1] + 1
        counts = np.bincount(table.groups, table.weights)
        step = _ENTRIES_AT_ONCE // width + 1
        blocks = [slice(start, start + step) for start in range(0, len(target), step)]
        values = lambda rows: np.column_stack([table.x[rows], target[rows]])
        means, within = np.zeros((len(counts), width)), np.zeros((width, width))
        for rows in blocks:
            np.add.at(
                means, table.groups[rows], values(rows) * (table.weights[rows] / counts[table.groups[rows]])[:, None]
            )
        for rows in blocks:
            centred = values(rows) - means[table.groups[rows]]
            within += centred.T * table.weights[rows] @ centred
        mean = counts @ means / counts.sum()
        between = (means - mean).T * counts @ (means - mean)
        return cls(mean, (within + between) / counts.sum(), within / counts.sum())

    @property
    def is_constant(self) -> Bool[Any, "inputs"]:
        return (np.diag(self.total) <= 1e-26 * self.mean**2)[:-1]

    @property
    def varies_within(self) -> Bool[Any, "inputs"]:
        return (np.diag(self.within) > _NEGLIGIBLE * np.diag(self.total))[:-1] & ~self.is_constant

    def whitening(self, chosen: Bool[Any, "inputs"] | None = None) -> Float[Any, "coefficients whitened"]:
        """From an intercept at the mean row and slopes of the chosen columns, whitened, to coefficients of [1, x]."""
        size = len(self.mean) - 1
        indices = np.flatnonzero(~self.is_constant if chosen is None else chosen & ~self.is_constant)
        sds = np.sqrt(np.diag(self.total)[indices])
        correlation = self.total[np.ix_(indices, indices)] / np.outer(sds, sds)
        kept = independent_columns(correlation)
        values, vectors = np.linalg.eigh(correlation[np.ix_(kept, kept)])
        slopes = np.zeros((size, len(kept)))
        slopes[indices[kept]] = vectors / np.sqrt(values) @ vectors.T / sds[kept, None]
        if len(kept) < len(indices):  # the shortest such slopes, which leave out just what no row can show
            seen = np.linalg.qr(self.total[np.ix_(indices, indices[kept])])[0]
            slopes[indices] = seen @ (seen.T @ slopes[indices])
        return np.block([[np.ones((1, 1)), -self.mean[None, :-1] @ slopes], [np.zeros((size, 1)), slopes]])

    def rough_fit(self, whitening: np.ndarray) -> tuple[np.ndarray, float]:
        """The whitened coefficients of a least-squares fit, mostly within groups, and its residual sd there."""
        slopes, both = whitening[1:, 1:], self.within + 1e-3 * self.total
        fit = np.linalg.solve(slopes.T @ both[:-1, :-1] @ slopes, slopes.T @ both[:-1, -1])
        error = np.append(slopes @ fit, -1)
        variance = max(error @ self.within @ error, 1e-12 * self.total[-1, -1])
        return np.r_[self.mean[-1], fit], math.sqrt(variance)


def rough_sds(residuals: np.ndarray, weights: np.ndarray, factors: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """Each factor's sd and the noise's, by backfitting shrunken means. It ignores how the factors' errors covary."""
    effects = [np.zeros(codes.max() + 1) for codes in factors]
    noise = np.average(residuals**2, weights=weights)
    variances = np.full(len(factors), noise)
    least = _LEAST_START**2 * noise
    for _ in range(_BACKFITS):
        used = 0.0
        for index, codes in enumerate(factors):
            residuals, counts = residuals + effects[index][codes], np.bincount(codes, weights)
            shares = counts / (counts + noise / variances[index])
            effects[index] = shares * np.bincount(codes, weights * residuals) / counts
            variances[index] = max(effects[index] @ effects[index] / shares.sum(), least)
            residuals, used = residuals - effects[index][codes], used + shares.sum()
        noise = max(weights @ residuals**2 / max(weights.sum() - used, 1), least / 1e6)
    return np.sqrt(variances), math.sqrt(noise)


def independent_columns(correlation: np.ndarray) -> np.ndarray:
    """The columns that those before them do not determine, by a Cholesky factorisation that skips the others."""
    root, kept = np.zeros_like(correlation), list[int]()
    for index in range(len(correlation)):
        left = correlation[index] - root[:, : len(kept)] @ root[index, : len(kept)]
        if left[index] > _NEGLIGIBLE:
            root[:, len(kept)] = left / math.sqrt(left[index])
            kept.append(index)
    return np.array(kept, int)


def class_contrasts(num_outputs: int) -> Float[Any, "outputs contrasts"]:
    """Orthonormal differences between the classes' logits, whose common level has no effect."""
    if num_outputs == 1:
        return np.ones((1, 1))
    helmert = np.triu(np.ones((num_outputs, num_outputs - 1)))
    helmert -= np.eye(num_outputs, num_outputs - 1, -1) * np.arange(1, num_outputs)
    return helmert / np.linalg.norm(helmert, axis=0)
