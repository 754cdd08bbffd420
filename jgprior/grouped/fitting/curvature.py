"""The objective's Hessian, as a change of coordinates under which it is the identity.

A first guess is exact for the mean of a normal model, and rough for the rest. Differences of the gradient along the
guess's axes then give the true Hessian. A model of very many parameters keeps the guess for its factors' loadings and,
past that, for its mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

MAX_PROBED = 200
_PROBE = 0.01
"""In standard errors."""
_FLAT = 1e-4
"""Relative to the guess."""


def inverse_root(matrix: np.ndarray, floor: float) -> tuple[np.ndarray, float, np.ndarray]:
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
    num_means: int = 0
    """Of a guess: the first coordinates, for which it is nearly exact."""

    def measured(self, objective: Callable[[np.ndarray], Any], vector: np.ndarray) -> "Curvature":
        head = len(self.dense)
        first = 0 if head <= MAX_PROBED else self.num_means
        steps = np.eye(head - first + 1, len(vector), first - 1) * _PROBE
        steps[0] = 0
        gradients = self.whiten(objective(vector + self.colour(steps))[1])[:, :head]
        columns, hessian = (gradients[1:] - gradients[0]) / _PROBE, np.eye(head)
        if not np.isfinite(columns).all():
            return self
        hessian[first:], hessian[:first, first:] = columns, columns[:, :first].T
        root, least, direction = inverse_root((hessian + hessian.T) / 2, _FLAT)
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
