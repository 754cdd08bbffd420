"""A population as one flat vector, for optimizers and samplers. Only this file knows the places in it.

    coefficients of a group = mean_basis·m + effect_basis·L·u

By maximum likelihood the free entries of the triangle L are coordinates as they stand, so a variance of zero needs no
constraint. Under a hyperprior, row i of L is τᵢ·vᵢ/‖vᵢ‖: an sd, times a row of a correlation matrix's root. Then
τᵢ = c·sinh(xᵢ), and vᵢ has sinh(x) before a 1 on the diagonal. With c the error of a typical group's own estimate,
that is linear where the rows cannot tell τ from zero and logarithmic beyond, which keeps the posterior near a Gaussian.
With several factors, L has a triangle for each on its diagonal.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.model import NoiseLevels, Population
from jgprior.inference.linear import count_own, own_parameters
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process

MAX_FULL = 12
"""Varying coefficients that may all correlate freely. More have an sd each and share a few factors."""
MAX_DIAGONAL = 24
"""Past this many, they have the factors alone."""
NUM_FACTORS = 4


class Parts(NamedTuple):
    """A vector's parts, or their places in it."""

    mean: Any
    own: Any
    levels: Any
    """ln of the levels' spread, and any tie."""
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
    """Every method takes vectors with a leading axis of lanes."""

    likelihood: Likelihood
    mean_basis: Float[Any, "coefficients means"]
    effect_basis: Float[Any, "coefficients effects"]
    """With no columns, nothing varies."""
    num_groups: int
    has_levels: bool = False
    resolution: Float[Any, "effects"] | None = None
    """c, if the coordinates are sds and correlations."""
    added_freedom: float = 0.0
    """To that of the noise levels, which caps their spread."""
    blocks: tuple[int, ...] = ()
    """The effects of each factor, if there are several."""
    process: Process | None = None
    is_process_free: bool = False
    """If so, `process` is where a search starts. Otherwise it is fixed."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The effects of each factor."""
        return self.blocks or (self.effect_basis.shape[1],)

    @property
    def factor_of_effect(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def columns_of(self, factor: int) -> slice:
        """Of L, and of a population's root."""
        return slice(sum(self.blocks[:factor]), sum(self.blocks[: factor + 1]) or None)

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
        if self.blocks:
            return np.tri(size, k=-1, dtype=bool) & (factors[:, None] == factors)
        return free_entries(size, rank_of(size, self.num_groups))

    @functools.cached_property
    def places(self) -> Parts:
        # A tie of its own costs a solve at every level. Many effects are tied in full, which has a closed form.
        has_tie = self.likelihood.is_normal and len(self.is_free) <= MAX_FULL
        num_levels = self.has_levels * (1 + has_tie)
        counts = (
            self.mean_basis.shape[1],
            count_own(self.likelihood)[1],
            num_levels,
            4 * self.is_process_free,
            self.is_free.shape[1],
            self.is_free.sum(),
        )
        ends = np.cumsum(counts)
        return Parts._make(slice(int(end - count), int(end)) for end, count in zip(ends, counts, strict=True))

    @property
    def size(self) -> int:
        return self.places.lower.stop

    def split(self, vectors: np.ndarray) -> Parts:
        return Parts._make(vectors[..., place] for place in self.places)

    def _triangle(self, diagonal: Any, lower: Any) -> np.ndarray:
        triangle = np.zeros((len(lower), *self.is_free.shape))
        triangle[:, self.is_free] = lower
        np.einsum("lii->li", triangle[:, : triangle.shape[-1]])[:] = diagonal
        return triangle

    def _sds_and_directions(self, parts: Parts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """τ, the unit rows, and ‖v‖."""
        rows = self._triangle(1, np.sinh(parts.lower))
        lengths = np.linalg.norm(rows, axis=-1)
        return self.resolution * np.sinh(parts.diagonal), rows / lengths[..., None], lengths

    def triangles(self, vectors: np.ndarray) -> Float[Any, "lanes effects rank"]:
        """L."""
        parts = self.split(vectors)
        if self.resolution is None:
            return self._triangle(parts.diagonal, parts.lower)
        sds, directions, _ = self._sds_and_directions(parts)
        return sds[..., None] * directions

    def _level_spreads(self, parts: Parts) -> np.ndarray:
        return (np.exp(-2 * parts.levels[:, 0]) + 2 * self.added_freedom) ** -0.5

    def _processes(self, parts: Parts) -> Process | None:
        if self.process is None:
            return None
        fixed = Process._make(
            None if leaf is None else np.broadcast_to(leaf, (len(parts.mean), *np.shape(leaf))) for leaf in self.process
        )
        if not self.is_process_free:
            return fixed
        return fixed._replace(log_amplitudes=parts.process[:, :2], log_lengths=parts.process[:, 2:])

    def with_process_of(self, vector: np.ndarray) -> tuple["Coordinates", np.ndarray]:
        """With that vector's process held fixed; and the places of the coordinates that are left."""
        assert self.process is not None
        log_amplitudes, log_lengths = self.split(vector).process.reshape(2, 2)
        process = self.process._replace(log_amplitudes=log_amplitudes, log_lengths=log_lengths)
        left = np.delete(np.arange(self.size), self.places.process)
        return dataclasses.replace(self, process=process, is_process_free=False), left

    def populations(self, vectors: np.ndarray) -> Population:
        parts, shape = self.split(vectors), (len(vectors), -1, *self.likelihood.output_shape)
        root = self.effect_basis @ self.triangles(vectors)
        root = root if root.size else np.zeros((*root.shape[:2], 1))
        tie = parts.levels[:, 1] if parts.levels.shape[1] > 1 else None
        return Population(
            (parts.mean @ self.mean_basis.T).reshape(shape),
            root.reshape(*shape, root.shape[-1]),
            own_parameters(self.likelihood, parts.own),
            NoiseLevels(self._level_spreads(parts), tie) if self.has_levels else None,
            self._processes(parts),
        )

    def pull_back(self, vectors: np.ndarray, gradient: Population) -> np.ndarray:
        """The gradient in the vectors, from that in their populations."""
        parts, count = self.split(vectors), len(vectors)
        result = np.zeros_like(vectors)
        slopes = self.split(result)
        slopes.mean[:] = gradient.mean.reshape(count, -1) @ self.mean_basis
        if gradient.own:
            slopes.own[:] = np.hstack([gradient.own[name].reshape(count, -1) for name in sorted(gradient.own)])
        if gradient.levels is not None:
            slopes.levels[:, 0] = (
                gradient.levels.spread * self._level_spreads(parts) ** 3 * np.exp(-2 * parts.levels[:, 0])
            )
            slopes.levels[:, 1:] = 0 if gradient.levels.tie is None else gradient.levels.tie[:, None]
        if self.is_process_free and gradient.process is not None:
            slopes.process[:] = np.hstack([gradient.process.log_amplitudes, gradient.process.log_lengths])
        rank = self.is_free.shape[1]
        in_triangle = self.effect_basis.T @ gradient.root.reshape(count, len(self.effect_basis), -1)[..., :rank]
        if self.resolution is None:
            slopes.diagonal[:] = np.einsum("lii->li", in_triangle[:, :rank])
            slopes.lower[:] = in_triangle[:, self.is_free]
            return result
        sds, directions, lengths = self._sds_and_directions(parts)
        along = np.sum(in_triangle * directions, axis=-1)
        across = (in_triangle - along[..., None] * directions) * (sds / lengths)[..., None]
        slopes.diagonal[:] = along * self.resolution * np.cosh(parts.diagonal)
        slopes.lower[:] = across[:, self.is_free] * np.cosh(parts.lower)
        return result

    def vector(self, mean: Any, own: Any, sds: np.ndarray, level_spread: float) -> np.ndarray:
        """Of a population whose effects are independent, and half tied to the noise."""
        vector = np.zeros(self.size)
        parts = self.split(vector)
        parts.mean[:], parts.own[:] = mean, own
        parts.levels[:] = [np.log(level_spread), 0.5][: len(parts.levels)]
        if self.is_process_free and self.process is not None:
            parts.process[:] = np.r_[self.process.log_amplitudes, self.process.log_lengths]
        sds = sds[: len(parts.diagonal)]
        parts.diagonal[:] = sds if self.resolution is None else np.arcsinh(sds / self.resolution)
        return vector

    def rough_curvature(self, vector: np.ndarray, by_effect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the diagonal's coordinates and the lower ones, if an entry of L is as well known as its row's mean."""
        parts, rows = self.split(vector[None]), np.nonzero(self.is_free)[0]
        if self.resolution is None:
            return by_effect[: self.is_free.shape[1]], by_effect[rows]
        sds = self._sds_and_directions(parts)[0][0]
        return by_effect * (self.resolution**2 + sds**2), (by_effect * sds**2)[rows]
