"""The doubt about a flexible model's curve beyond the range of the rows that it was learned from.

A network says nothing true out there. So suppose that the curve may go on bending, up or down, as much as it did within
the range. On [−1, 1], the parabola c·u² strays from its best line by c·√(4/45) in root mean square, which gives c. At a
distance d past the end, it has left the line's course by c·(2d + d²). That is taken as one standard deviation.
"""

import math
from collections.abc import Sequence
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
        return (x[:, self.features] - self.middles) / self.halves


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


def doubt_beyond(
    likelihood: Likelihood, members: Sequence[Member], encoding: Encoding, x: np.ndarray, followed: np.ndarray | None
) -> np.ndarray:
    """The variance to add to each row's outputs.

    Args:
        followed: The inputs of any rows that a process in time has followed. The time's range takes them in.
    """
    flexible = [member for member in members if member.warp is not None]
    if not flexible:
        return np.zeros(len(x))
    ranges = Ranges.of(encoding)
    places, ends = ranges.places(x), np.outer([-1, 1], np.ones(len(ranges.features)))
    if (
        followed is not None
        and len(followed)
        and (process := next((each.process for each in members if each.process), None))
    ):
        known, is_time = ranges.places(followed), ranges.features == process.feature
        ends = np.where(is_time, [np.minimum(known.min(0), -1), np.maximum(known.max(0), 1)], ends)
    distances = np.abs(places - np.clip(places, *ends))
    if not (distances > 1e-9).any():
        return np.zeros(len(x))
    squares = [_squared_bends(likelihood, member, ranges, x.shape[1]) for member in flexible]
    shares = [np.exp(member.gaussians.log_weights).sum() for member in flexible]
    variances = (2 * distances + distances**2) ** 2 @ np.average(squares, axis=0, weights=shares)
    return variances if likelihood.is_location else np.minimum(variances, _MOST_ON_A_LINK**2)
