"""The prior on a population, on the link scale and for whitened columns.

    intercept ~ N(centre, center_scale²)          its sd between groups ~ HalfNormal(spread_scale)
    slopes ~ N(0, slope_scale²·I)                 their sds ~ HalfNormal(slope_spread_scale)
    correlations ~ LKJ(1)                         the dispersion parameters ~ N(0, its prior_scale²)
    ln of the noise levels' sd ~ N(−2, 1)     the tie of the effects to the noise ~ N(½, ½²)

With a finite `freedom` ν, the slopes share an unknown scale, which is integrated out. That gives a multivariate
Student t, whose energy for k entries is (ν + k)/2·ln(1 + ‖z‖²/ν). So do the slopes' sds.
Every factor's sds and correlations have these same priors. The logarithms of a process's amplitudes and lengths are
normal about where their search starts.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.model.parameters import MAX_FULL, NUM_FACTORS, Coordinates
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import ranks

_LKJ_SHAPE = 1.0
_OPEN_NOISE = -0.7, 0.5
"""The centre and scale of ln σ where no row is left over to show it. A wide prior would then have its mode at σ = 0."""
_LEVEL_CENTRES, _LEVEL_SCALES = np.array([-2.0, 0.5]), np.array([1.0, 0.5])
PROCESS_SCALE = 1.5
_CONFLICT_SDS = 3.0
_CONFLICT_SHIFT = 0.5
"""How far the hyperprior must move an answer to matter, in the answer's own sds."""


class Hyperprior(NamedTuple):
    """The defaults suit log-odds. See the module's formulas."""

    centre: float = 0.0
    center_scale: float = 2.0
    spread_scale: float = 1.0
    slope_scale: float = 1.0
    slope_spread_scale: float = 0.5
    slope_freedom: float = 4.0
    slope_spread_freedom: float = 4.0

    @classmethod
    def default(cls, likelihood: Likelihood, intercept: float) -> "Hyperprior":
        """For a standardised target. Unless it is in log-odds, the intercept is loosely centred on the rows' own."""
        return cls() if likelihood.ratio == "odds_ratio" else cls(intercept, 5.0)


class Conflict(NamedTuple):
    """A setting that the rows put far out in the hyperprior, which moves it back by enough to matter."""

    is_sd: bool
    is_slope: bool
    sds: float
    scale: float
    """One under which it would be ordinary."""


def _student(z: np.ndarray, freedom: float) -> tuple[np.ndarray, np.ndarray]:
    """The energy of each vector's entries, and the precision by which its gradient is z·precision."""
    squares = np.sum(z**2, axis=1)
    if math.isinf(freedom):
        return squares / 2, np.ones(len(z))
    return (freedom + z.shape[1]) / 2 * np.log1p(squares / freedom), (freedom + z.shape[1]) / (freedom + squares)


class _Block(NamedTuple):
    """Entries that share one Student t or normal."""

    indices: np.ndarray
    centre: Any
    scale: Any
    freedom: float = math.inf
    is_sd: bool = False
    is_slope: bool = False


@dataclasses.dataclass(frozen=True)
class Density:
    """A hyperprior as a density on some coordinates."""

    coordinates: Coordinates
    settings: tuple[_Block, ...]
    """The means and the sds."""
    others: tuple[_Block, ...]

    @classmethod
    def of(
        cls,
        hyperprior: Hyperprior,
        coordinates: Coordinates,
        num_intercepts: int,
        extra: Sequence[float] = (),
        extra_sds: Sequence[float] = (),
        is_noise_open: bool = False,
    ) -> "Density":
        """The bases begin with the intercepts. They may end with entries that are no slopes, of these normal scales."""
        index = coordinates.split(np.arange(coordinates.size))
        last_mean, last_sd = len(index.mean) - len(extra), len(index.diagonal) - len(extra_sds)
        is_intercept = (ranks(coordinates.factor_of_effect) < num_intercepts)[:last_sd]
        intercept_sds, slope_sds = index.diagonal[:last_sd][is_intercept], index.diagonal[:last_sd][~is_intercept]
        if coordinates.resolution is None:  # the factors' loadings stand in for the sds
            slope_sds = np.r_[slope_sds, index.lower]
        settings = (
            _Block(index.mean[:num_intercepts], hyperprior.centre, hyperprior.center_scale),
            _Block(
                index.mean[num_intercepts:last_mean], 0, hyperprior.slope_scale, hyperprior.slope_freedom, is_slope=True
            ),
            _Block(intercept_sds, 0, hyperprior.spread_scale, is_sd=True),
            _Block(slope_sds, 0, hyperprior.slope_spread_scale, hyperprior.slope_spread_freedom, True, True),
        )
        others = (
            _Block(index.mean[last_mean:], 0, np.asarray(extra)),
            _Block(index.diagonal[last_sd:], 0, np.asarray(extra_sds)),
            _Block(index.dispersion[: int(is_noise_open)], *_OPEN_NOISE),
            _Block(index.dispersion[int(is_noise_open) :], 0, coordinates.likelihood.prior_scale),
            _Block(index.levels, _LEVEL_CENTRES[: len(index.levels)], _LEVEL_SCALES[: len(index.levels)]),
            _Block(
                index.process, coordinates.split(coordinates.vector(0, 0, 0 * index.diagonal, 1)).process, PROCESS_SCALE
            ),
        )
        nonempty = lambda blocks: tuple(block for block in blocks if len(block.indices))
        return cls(coordinates, nonempty(settings), nonempty(others))

    def _values(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the sds in place of their coordinates; and the derivative of that."""
        values, stretch = vectors.copy(), np.ones_like(vectors)
        resolution = self.coordinates.resolution
        if resolution is not None:
            span = self.coordinates.slices.diagonal
            values[:, span] = resolution * np.sinh(vectors[:, span])
            stretch[:, span] = resolution * np.cosh(vectors[:, span])
        return values, stretch

    def __call__(self, vectors: np.ndarray) -> tuple[Float[Any, "batch"], np.ndarray, np.ndarray]:
        """−ln of the density up to a constant, its gradient, and a rough diagonal of its Hessian."""
        values, stretch = self._values(vectors)
        energy, gradient, curvature = np.zeros(len(vectors)), np.zeros_like(vectors), np.zeros_like(vectors)
        for block in (*self.settings, *self.others):
            z = (values[:, block.indices] - block.centre) / block.scale
            term, precision = _student(z, block.freedom)
            steepness = stretch[:, block.indices] / block.scale
            energy += term
            gradient[:, block.indices] = precision[:, None] * z * steepness
            curvature[:, block.indices] = precision[:, None] * steepness**2
        if self.coordinates.resolution is None:
            return energy, gradient, curvature

        # Under LKJ, the free entries of each row v have a density ∝ ‖v‖^(−power).
        is_free, slices = self.coordinates.is_free, self.coordinates.slices
        sizes = np.array(self.coordinates.sizes)[self.coordinates.factor_of_effect]
        power = np.where(sizes <= MAX_FULL, sizes, NUM_FACTORS + 1) + 2 * _LKJ_SHAPE - 1
        rows, lower = np.nonzero(is_free)[0], vectors[:, slices.lower]
        squares = 1 + np.sinh(lower) ** 2 @ np.eye(len(is_free))[rows]
        energy += np.log(squares) @ power / 2
        gradient[:, slices.lower] = power[rows] * np.sinh(lower) * np.cosh(lower) / squares[:, rows]
        curvature[:, slices.lower] = power[rows] - 1

        stretched = slice(slices.diagonal.start, slices.lower.stop)
        energy -= np.log(np.cosh(vectors[:, stretched])).sum(1)
        gradient[:, stretched] -= np.tanh(vectors[:, stretched])
        return energy, gradient, curvature

    def conflicts(self, vectors: np.ndarray) -> list[Conflict]:
        """From draws of the posterior. A Student t adapts, so it never conflicts."""
        values, conflicts = self._values(vectors)[0], []
        for block in self.settings:
            z = (values[:, block.indices] - block.centre) / block.scale
            z = np.abs(z) if block.is_sd else z
            mean, sd = z.mean(0), z.std(0)
            # The hyperprior has moved the mean by about mean·sd², which is mean·sd of the posterior's sds.
            is_off = (np.abs(mean) > _CONFLICT_SDS) & (np.abs(mean) * sd > _CONFLICT_SHIFT)
            if is_off.any() and math.isinf(block.freedom):
                sds = float(np.abs(mean[is_off]).max())
                conflicts.append(Conflict(block.is_sd, block.is_slope, sds, 1.5 * sds * block.scale))
        return conflicts
