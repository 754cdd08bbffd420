"""A population as one flat vector, for optimizers and samplers. Only this file knows its layout.

    coefficients of a group = mean_basis·m + effect_basis·L·u

By maximum likelihood the free entries of the triangle L are coordinates as they stand, so a variance of zero needs no
constraint. Under a hyperprior, row i of L is τᵢ·vᵢ/‖vᵢ‖: an sd, times a row of a correlation matrix's root. Then
τᵢ = c·sinh(xᵢ), and vᵢ has sinh(x) before a 1 on the diagonal. With c the error of a typical group's separate estimate,
that is linear where the rows cannot tell τ from zero and logarithmic beyond, which keeps the posterior near a Gaussian.
With several factors, L has a triangle for each on its diagonal.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from jgprior.models.layout import dispersion_by_name, flat_dispersion, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.priors.populations import NoiseLevels, Population, stacked

MAX_FULL = 12
"""Varying coefficients that may all correlate freely. More have an sd each and share a few factors."""
MAX_DIAGONAL = 24
"""Past this many, they have the factors alone."""
NUM_FACTORS = 4


class Blocks(NamedTuple):
    """A vector's blocks, or their slices of it."""

    mean: Any
    dispersion: Any
    levels: Any
    """ln of the levels' sd, and any tie."""
    process: Any
    """ln of its amplitudes and of its lengths."""
    diagonal: Any
    lower: Any


def rank_of(size: int, num_groups: int) -> int:
    """The columns of L. Where factors stand alone, more of them than the groups can show would only fit noise."""
    return size if size <= MAX_DIAGONAL else int(np.clip(1 + num_groups // size, 2, NUM_FACTORS))


def free_entries(size: int, rank: int) -> Bool[Any, "size rank"]:
    """Of L, below its diagonal."""
    is_lower = np.tri(size, rank, -1, bool)
    return is_lower if size <= MAX_FULL else is_lower & (np.arange(is_lower.shape[1]) < NUM_FACTORS)


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Every method takes vectors with a leading batch axis."""

    likelihood: Likelihood
    mean_basis: Float[Any, "coefficients means"]
    effect_basis: Float[Any, "coefficients effects"]
    """With no columns, nothing varies."""
    num_groups: int
    has_levels: bool = False
    resolution: Float[Any, "effects"] | None = None
    """c, if the coordinates are sds and correlations."""
    added_freedom: float = 0.0
    """To that of the noise levels, which caps their sd."""
    factors: tuple[int, ...] = ()
    """The effects of each factor, if there are several."""
    process: Process | None = None
    is_process_free: bool = False
    """If so, `process` is where a search starts. Otherwise it is fixed."""
    is_linear: bool = True
    """The predictor is."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The effects of each factor."""
        return self.factors or (self.effect_basis.shape[1],)

    @property
    def factor_of_effect(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def columns_of(self, factor: int) -> slice:
        """Of L, and of a population's root."""
        return slice(sum(self.factors[:factor]), sum(self.factors[: factor + 1]) or None)

    def with_bounded_evidence(self, sizes: np.ndarray) -> "Coordinates":
        """For groups of these sizes.

        With many coefficients, some groups can be fitted exactly. Each of their rows then gains a nat whenever ln σ
        falls by 1, and each other group loses only its level's `freedom`. So that is kept high enough to outweigh them.
        """
        is_low_rank = len(self.is_free) > MAX_DIAGONAL
        num_free = self.mean_basis.shape[1] + is_low_rank * int(self.is_free.sum())
        exact_rows = min(num_free, sizes[sizes <= num_free].sum())
        return dataclasses.replace(self, added_freedom=max(2 * float(exact_rows) / len(sizes) - 2, 0))

    @functools.cached_property
    def is_free(self) -> Bool[Any, "effects rank"]:
        size, factors = self.effect_basis.shape[1], self.factor_of_effect
        if self.factors:
            return np.tri(size, k=-1, dtype=bool) & (factors[:, None] == factors)
        return free_entries(size, rank_of(size, self.num_groups))

    @functools.cached_property
    def slices(self) -> Blocks:
        # A free tie costs a solve at every level. Many effects are tied in full, which has a closed form.
        has_tie = self.likelihood.is_normal and self.is_linear and len(self.is_free) <= MAX_FULL
        num_levels = 1 + has_tie if self.has_levels else 0
        counts = (
            self.mean_basis.shape[1],
            layout_of(self.likelihood).dispersions,
            num_levels,
            4 if self.is_process_free else 0,
            self.is_free.shape[1],
            self.is_free.sum(),
        )
        ends = np.cumsum(counts)
        return Blocks._make(slice(int(end - count), int(end)) for end, count in zip(ends, counts, strict=True))

    @property
    def size(self) -> int:
        return self.slices.lower.stop

    def split(self, vectors: np.ndarray) -> Blocks:
        return Blocks._make(vectors[..., span] for span in self.slices)

    def _triangle(self, diagonal: Any, lower: Any) -> np.ndarray:
        triangle = np.zeros((len(lower), *self.is_free.shape))
        triangle[:, self.is_free] = lower
        np.einsum("lii->li", triangle[:, : triangle.shape[-1]])[:] = diagonal
        return triangle

    def _sds_and_directions(self, blocks: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """τ, the unit rows, and ‖v‖."""
        rows = self._triangle(1, np.sinh(blocks.lower))
        lengths = np.linalg.norm(rows, axis=-1)
        return self.resolution * np.sinh(blocks.diagonal), rows / lengths[..., None], lengths

    def triangles(self, vectors: np.ndarray) -> Float[Any, "batch effects rank"]:
        """L."""
        blocks = self.split(vectors)
        if self.resolution is None:
            return self._triangle(blocks.diagonal, blocks.lower)
        sds, directions, _ = self._sds_and_directions(blocks)
        return sds[..., None] * directions

    def _level_sds(self, blocks: Blocks) -> np.ndarray:
        return (np.exp(-2 * blocks.levels[:, 0]) + 2 * self.added_freedom) ** -0.5

    def _processes(self, blocks: Blocks) -> Process | None:
        if self.process is None:
            return None
        if self.is_process_free:
            return Process(blocks.process[:, :2], blocks.process[:, 2:])
        return stacked([self.process] * len(blocks.mean))

    def with_process_of(self, vector: np.ndarray) -> tuple["Coordinates", np.ndarray]:
        """With that vector's process held fixed; and the indices of the coordinates that are left."""
        process = Process(*self.split(vector).process.reshape(2, 2))
        left = np.delete(np.arange(self.size), self.slices.process)
        return dataclasses.replace(self, process=process, is_process_free=False), left

    def populations(self, vectors: np.ndarray) -> Population:
        blocks, shape = self.split(vectors), (len(vectors), -1, *self.likelihood.output_shape)
        root = self.effect_basis @ self.triangles(vectors)
        root = root if root.size else np.zeros((*root.shape[:2], 1))
        tie = blocks.levels[:, 1] if blocks.levels.shape[1] > 1 else None
        return Population(
            (blocks.mean @ self.mean_basis.T).reshape(shape),
            root.reshape(*shape, root.shape[-1]),
            dispersion_by_name(self.likelihood, blocks.dispersion),
            NoiseLevels(self._level_sds(blocks), tie) if self.has_levels else None,
            self._processes(blocks),
        )

    def chain_rule(self, vectors: np.ndarray, gradient: Population) -> np.ndarray:
        """The gradient in the vectors, from that in their populations."""
        blocks, count = self.split(vectors), len(vectors)
        result = np.zeros_like(vectors)
        entries = self.split(result)
        entries.mean[:] = gradient.mean.reshape(count, -1) @ self.mean_basis
        entries.dispersion[:] = flat_dispersion(gradient.own, count)
        if isinstance(gradient.levels, NoiseLevels):
            entries.levels[:, 0] = (
                gradient.levels.spread * self._level_sds(blocks) ** 3 * np.exp(-2 * blocks.levels[:, 0])
            )
            entries.levels[:, 1:] = 0 if gradient.levels.tie is None else gradient.levels.tie[:, None]
        if self.is_process_free and gradient.process is not None:
            entries.process[:] = np.hstack([gradient.process.log_amplitudes, gradient.process.log_lengths])
        rank = self.is_free.shape[1]
        in_triangle = self.effect_basis.T @ gradient.root.reshape(count, len(self.effect_basis), -1)[..., :rank]
        if self.resolution is None:
            entries.diagonal[:] = np.einsum("lii->li", in_triangle[:, :rank])
            entries.lower[:] = in_triangle[:, self.is_free]
            return result
        sds, directions, lengths = self._sds_and_directions(blocks)
        along = np.sum(in_triangle * directions, axis=-1)
        across = (in_triangle - along[..., None] * directions) * (sds / lengths)[..., None]
        entries.diagonal[:] = along * self.resolution * np.cosh(blocks.diagonal)
        entries.lower[:] = across[:, self.is_free] * np.cosh(blocks.lower)
        return result

    def vector(self, mean: ArrayLike, dispersion: ArrayLike, sds: np.ndarray, level_sd: float) -> np.ndarray:
        """Of a population whose effects are independent, and half tied to the noise."""
        vector = np.zeros(self.size)
        blocks = self.split(vector)
        blocks.mean[:], blocks.dispersion[:] = mean, dispersion
        blocks.levels[:] = [np.log(level_sd), 0.5][: len(blocks.levels)]
        if self.is_process_free and self.process is not None:
            blocks.process[:] = np.r_[self.process.log_amplitudes, self.process.log_lengths]
        sds = sds[: len(blocks.diagonal)]
        blocks.diagonal[:] = sds if self.resolution is None else np.arcsinh(sds / self.resolution)
        return vector

    def rough_curvature(self, vector: np.ndarray, by_effect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the diagonal's coordinates and the lower ones, if an entry of L is as well known as its row's mean."""
        blocks, rows = self.split(vector[None]), np.nonzero(self.is_free)[0]
        if self.resolution is None:
            return by_effect[: self.is_free.shape[1]], by_effect[rows]
        sds = self._sds_and_directions(blocks)[0][0]
        return by_effect * (self.resolution**2 + sds**2), (by_effect * sds**2)[rows]
