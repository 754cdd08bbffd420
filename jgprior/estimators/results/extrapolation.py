"""The uncertainty about a flexible model's curve beyond the range of the rows that it was learned from.

A network says nothing true out there. So suppose that the curve may go on curving, up or down, as much as it did
within the range. On [−1, 1], the parabola c·u² strays from its best line by c·√(4/45) in root mean square, which gives
c. At a u past the end, it has risen by c·(u² − 1) more. That is taken as one standard deviation. A group with rows of
its own out there has shown where it stands, so for it the rise counts from the nearest of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jgprior.data.encoding import Encoding
from jgprior.models.layout import coefficient_indices
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.population_gaussians import gaussians_of
from jgprior.priors.populations import Submodel

_GRID = np.linspace(-1, 1, 33)[1::2]
_PARABOLA_RMS = math.sqrt(4 / 45)
_MOST_ON_A_LINK = 3.0
"""An sd in logarithms or log-odds, past which a prediction says nothing anyway."""


class Ranges(NamedTuple):
    """Of the numeric features, as they are encoded."""

    features: np.ndarray
    middles: np.ndarray
    halves: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding) -> "Ranges":
        ends = {
            span.start: (np.array(column.range) - column.mean) / column.scale
            for column, span in encoding.spans()
            if column.levels is None and column.scale
        }
        low, high = np.reshape(list(ends.values()), (-1, 2)).T
        return cls(np.array(list(ends), int), (low + high) / 2, (high - low) / 2)

    def positions(self, x: np.ndarray) -> np.ndarray:
        """u."""
        return (x[..., self.features] - self.middles) / self.halves


def _squared_curvatures(likelihood: Likelihood, submodel: Submodel, ranges: Ranges, num_features: int) -> np.ndarray:
    """The mean of c² along each feature, through the average row. It depends on the population alone."""
    lines = np.zeros((len(ranges.features), len(_GRID), num_features))
    lines[np.arange(len(lines)), :, ranges.features] = ranges.middles[:, None] + ranges.halves[:, None] * _GRID
    rows, gaussian = submodel.predictor.prepare(Table.of(np.concatenate(lines))), gaussians_of(submodel).merged()
    indices = coefficient_indices(likelihood, len(gaussian.mean))
    curves = np.tensordot(rows.x, np.column_stack([gaussian.mean, gaussian.roots[0]])[indices], 1)
    curves[..., 0] += rows.offset
    curves = curves.reshape(len(ranges.features), len(_GRID), -1)
    line = np.linalg.qr(np.vander(_GRID, 2))[0]
    strays = curves - line @ (line.T @ curves)
    return np.sum(strays**2, axis=(1, 2)) / (len(_GRID) * indices.shape[1] * _PARABOLA_RMS**2)


def _rise(positions: np.ndarray) -> np.ndarray:
    return np.maximum(positions**2 - 1, 0) * np.sign(positions)


def extrapolation_variances(
    likelihood: Likelihood,
    submodels: Sequence[Submodel],
    encoding: Encoding,
    x: np.ndarray,
    reach_of: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The variance to add to each row's outputs, with a column for each numeric feature.

    Args:
        reach_of: For the indices of some rows, the least and the greatest inputs of their groups' own rows, with the
            axes [2, rows, features]. They are NaN where a group has none.
    """
    flexible = [submodel for submodel in submodels if submodel.has_network]
    if not flexible:
        return np.zeros((len(x), 0))
    ranges = Ranges.of(encoding)
    rises = _rise(ranges.positions(x))
    variances = np.zeros(rises.shape)
    beyond = np.flatnonzero((np.abs(rises) > 1e-9).any(1))
    if not len(beyond):
        return variances
    rises = rises[beyond]
    low, high = _rise(ranges.positions(reach_of(beyond)))
    unseen = np.fmin(np.abs(rises), np.abs(rises - np.clip(rises, low, high)))
    squares = [_squared_curvatures(likelihood, submodel, ranges, x.shape[1]) for submodel in flexible]
    shares = [submodel.weight for submodel in flexible]
    variances[beyond] = unseen**2 * np.average(squares, axis=0, weights=shares)
    if likelihood.is_location:
        return variances
    return variances / np.maximum(variances.sum(1, keepdims=True) / _MOST_ON_A_LINK**2, 1)


def reach_by_group(x: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """The least and the greatest of each group's inputs, as [2, groups, features]."""
    reach = np.full((2, count, x.shape[1]), np.nan)
    np.fmin.at(reach[0], groups, x)
    np.fmax.at(reach[1], groups, x)
    return reach
