"""The objective's Hessian, as a change of coordinates under which it is the identity.

A first guess is exact for the mean of a normal model, and rough for the rest. Differences of the gradient along the
guess's axes then give the true Hessian. A model of very many parameters keeps the guess for its factors' loadings and,
past that, for its mean.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.objective import Objective
from jgprior.grouped.survey import Survey

MAX_PROBED = 200
_PROBE = 0.01
"""In standard errors."""
_FLAT = 1e-4
"""Relative to the guess."""


def _inverse_root(matrix: np.ndarray, floor: float) -> tuple[np.ndarray, float, np.ndarray]:
    """The symmetric |H|^(−½), and H's least eigenvalue with its vector."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(np.maximum(np.abs(values), floor)) @ vectors.T, values[0], vectors[:, 0]


class Curvature(NamedTuple):
    """W with WWᵀ = H⁻¹: a matrix for the first coordinates, and a diagonal for any others."""

    dense: Float[Any, "head head"]
    diagonal: Float[Any, "tail"]
    least: float = np.nan
    """H's least eigenvalue, as a multiple of the guess. It is NaN until it is measured."""
    least_direction: Any = None

    @classmethod
    def guessed(cls, objective: Objective, vector: np.ndarray, survey: Survey) -> "Curvature":
        coordinates, places = objective.coordinates, objective.coordinates.places
        basis, effects = coordinates.mean_basis, coordinates.effect_basis
        diagonal = np.zeros(len(vector)) if objective.density is None else objective.density(vector[None])[2][0]
        by_effect = np.abs(np.sum(effects * (survey.mean_curvature @ effects), axis=0))
        if coordinates.blocks:  # the mean is known only as well as the smallest factor allows, but each sd by its own
            sds = np.linalg.norm(coordinates.triangles(vector[None])[0], axis=1)
            weights = [np.abs(survey.weights[factor]) for factor in coordinates.factor_of_effect]
            precisions = [each / (1 + each * sd**2) for each, sd in zip(weights, sds, strict=True)]
            # Fisher's information about an sd, which vanishes at zero, and so is given a floor.
            by_effect = np.array([p @ np.maximum(2 * p * sd**2, 0.2) for p, sd in zip(precisions, sds, strict=True)])
            diagonal[places.own] += objective.evidence.total_weight
        diagonal[places.diagonal.start :] += np.concatenate(coordinates.rough_curvature(vector, by_effect))
        diagonal[places.own] += objective.evidence.total_weight
        diagonal[places.levels] += objective.evidence.num_groups / 4
        mean_block = basis.T @ survey.mean_curvature @ basis + np.diag(diagonal[places.mean])
        scales = np.sqrt(np.abs(np.diag(mean_block)) + 1e-300)
        head = len(vector) if len(vector) - len(scales) <= MAX_PROBED else places.lower.start
        sds = (diagonal + 1e-12) ** -0.5
        dense = np.diag(sds[:head])
        dense[places.mean, places.mean] = (
            _inverse_root(mean_block / np.outer(scales, scales), 1e-13)[0] / scales[:, None]
        )
        return cls(dense, sds[head:])

    def measured(self, objective: Objective, vector: np.ndarray) -> "Curvature":
        head = len(self.dense)
        first = 0 if head <= MAX_PROBED else objective.coordinates.places.mean.stop
        steps = np.eye(head - first + 1, len(vector), first - 1) * _PROBE
        steps[0] = 0
        gradients = self.whiten(objective(vector + self.colour(steps))[1])[:, :head]
        columns, hessian = (gradients[1:] - gradients[0]) / _PROBE, np.eye(head)
        if not np.isfinite(columns).all():
            return self
        hessian[first:], hessian[:first, first:] = columns, columns[:, :first].T
        root, least, direction = _inverse_root((hessian + hessian.T) / 2, _FLAT)
        return Curvature(
            self.dense @ root, self.diagonal, least, self.colour(np.pad(direction, (0, len(self.diagonal))))
        )

    @property
    def standard_errors(self) -> np.ndarray:
        return np.r_[np.linalg.norm(self.dense, axis=1), self.diagonal]

    def colour(self, z: np.ndarray) -> np.ndarray:
        """W·z."""
        head = len(self.dense)
        return np.concatenate([z[..., :head] @ self.dense.T, z[..., head:] * self.diagonal], axis=-1)

    def whiten(self, gradients: np.ndarray) -> np.ndarray:
        """Wᵀ·g."""
        head = len(self.dense)
        return np.concatenate([gradients[..., :head] @ self.dense, gradients[..., head:] * self.diagonal], axis=-1)
