"""Noise levels for each group, learned with the population's mean held at the average over groups.

A fit with levels weighs quiet groups more. Where noise goes with the outcome, its mean is then no average, and no
standard error mends that. So there are two stages:

1. With one level of noise, the groups' weights do not depend on their targets. That gives the mean, and the posterior.
2. With that mean held, everything else is fitted again with levels. The first stage's draws move as the optimum does.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped.fitting import optimum
from jgprior.grouped.fitting.curvature import Curvature
from jgprior.grouped.fitting.objective import Objective
from jgprior.grouped.fitting.setup import Setup
from jgprior.grouped.fitting.solution import Solution


@dataclasses.dataclass(frozen=True)
class _GivenMean:
    """An objective in the coordinates that follow those of the mean."""

    objective: Objective
    mean: Float[Any, "means"]

    @property
    def evidence(self) -> Any:
        return self.objective.evidence

    @property
    def num_nodes(self) -> int:
        return self.objective.num_nodes

    @property
    def size(self) -> int:
        return self.objective.size - len(self.mean)

    def __call__(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = np.tile(self.mean, (len(vectors), 1))
        energies, gradients = self.objective(np.hstack([means, vectors]))
        return energies, gradients[:, len(self.mean) :]

    def with_nodes(self, num_nodes: int) -> "_GivenMean":
        return _GivenMean(self.objective.with_nodes(num_nodes), self.mean)

    def guessed_curvature(self, vector: np.ndarray) -> Curvature:
        whole, first = self.objective.guessed_curvature(np.r_[self.mean, vector]), len(self.mean)
        return Curvature(whole.dense[first:, first:], whole.diagonal)


def with_levels(setup: Setup, one_level: Solution, max_steps: int) -> Solution:
    """The second stage. Its curvature stays that of the first, from which the uncertainty comes."""
    if not setup.coordinates.has_levels:
        return one_level
    coordinates = dataclasses.replace(one_level.objective.coordinates, added_freedom=setup.coordinates.added_freedom)
    objective = dataclasses.replace(one_level.objective, coordinates=coordinates)
    mean, start = np.split(one_level.vector, [coordinates.slices.mean.stop])
    given_mean = _GivenMean(objective, mean)
    state = optimum.minimise(given_mean, start, given_mean.guessed_curvature(start), max_steps, True, "levels")

    objective, vector = objective.with_nodes(int(state.num_nodes)), np.r_[mean, state.vector]
    information = objective.information(vector)
    first = one_level.convergence
    convergence = dataclasses.replace(
        first,
        converged=bool(first.converged and state.shortfall <= optimum.TOLERANCE and information.converged.all()),
        num_steps=min(first.num_steps + int(state.num_steps), max_steps),
        gradient=max(first.gradient, float(np.sqrt(2 * state.shortfall))),
        failed_groups=tuple(sorted({*first.failed_groups, *np.flatnonzero(~information.converged).tolist()})),
    )
    return Solution(objective, vector, one_level.curvature, information, convergence)


def moved(vectors: Float[Any, "draws size"], one_level: Solution, levelled: Solution) -> Float[Any, "draws size"]:
    """Vectors about the first stage's optimum, carried to the second's. The levels are taken as known."""
    coordinates = levelled.objective.coordinates
    if not coordinates.has_levels:
        return vectors
    slices, result = coordinates.slices, vectors + levelled.vector - one_level.vector
    result[:, slices.levels] = levelled.vector[slices.levels]
    if coordinates.resolution is not None:
        # An sd near zero is drawn with either sign, and both must grow or shrink alike.
        sds = slices.diagonal
        is_mirrored = vectors[:, sds] * one_level.vector[sds] < 0
        result[:, sds] -= 2 * is_mirrored * (levelled.vector - one_level.vector)[sds]
    return result
