"""The doubt about a flexible model's curve beyond the range of the rows that it was learned from.

A network says nothing true out there. So suppose that the curve may go on bending, up or down, as much as it did
within the range. On [−1, 1], the parabola c·u² strays from its best line by c·√(4/45) in root mean square, which gives
c. At a u past the end, it has risen by c·(u² − 1) more. That is taken as one standard deviation. A group with rows of
its own out there has shown where it stands, so for it the rise counts from the nearest of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jgprior.data.encoding import Encoding
from jgprior.inference.linear import LinearRows, coefficient_places
from jgprior.inference.updating import seen_by
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Member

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

    def places(self, x: np.ndarray) -> np.ndarray:
        """u."""
        return (x[..., self.features] - self.middles) / self.halves


def _squared_bends(likelihood: Likelihood, member: Member, ranges: Ranges, num_features: int) -> np.ndarray:
    """The mean of c² along each feature, through the average row."""
    lines = np.zeros((len(ranges.features), len(_GRID), num_features))
    lines[np.arange(len(lines)), :, ranges.features] = ranges.middles[:, None] + ranges.halves[:, None] * _GRID
    x = lines.reshape(-1, num_features)
    seen, gaussians = seen_by(member, LinearRows.of(x, np.zeros(len(x)), np.ones(len(x)))), member.gaussians.merged()
    coefficients = np.column_stack([gaussians.mean, gaussians.roots[0]])[
        coefficient_places(likelihood, len(gaussians.mean))
    ]
    curves = np.tensordot(seen.x, coefficients[1:], 1)
    curves[..., 0] += seen.offset
    curves = curves.reshape(len(ranges.features), len(_GRID), -1)
    line = np.linalg.qr(np.vander(_GRID, 2))[0]
    strays = curves - line @ (line.T @ curves)
    return np.sum(strays**2, axis=(1, 2)) / (len(_GRID) * coefficients.shape[1] * _PARABOLA_RMS**2)


def _rise(places: np.ndarray) -> np.ndarray:
    return np.maximum(places**2 - 1, 0) * np.sign(places)


def doubt_beyond(
    likelihood: Likelihood,
    members: Sequence[Member],
    encoding: Encoding,
    x: np.ndarray,
    reach_of: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The variance to add to each row's outputs, with a column for each numeric feature.

    Args:
        reach_of: For the places of some rows, the least and the greatest inputs of their groups' own rows, with the
            axes [2, rows, features]. They are NaN where a group has none.
    """
    if not (flexible := [member for member in members if member.warp is not None]):
        return np.zeros((len(x), 0))
    ranges = Ranges.of(encoding)
    rises = _rise(ranges.places(x))
    variances = np.zeros(rises.shape)
    if not len(beyond := np.flatnonzero((np.abs(rises) > 1e-9).any(1))):
        return variances
    rises, (low, high) = rises[beyond], _rise(ranges.places(reach_of(beyond)))
    unseen = np.fmin(np.abs(rises), np.abs(rises - np.clip(rises, low, high)))
    squares = [_squared_bends(likelihood, member, ranges, x.shape[1]) for member in flexible]
    shares = [np.exp(member.gaussians.log_weights).sum() for member in flexible]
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
