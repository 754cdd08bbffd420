"""What the groups' modes say about one population, and how its mean pulls on them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.model import Population, Posteriors


class Result(NamedTuple):
    """Some of a table's groups, with no padding groups or tiles."""

    groups: np.ndarray
    """Their numbers in the table."""
    x: Float[Any, "tiles tile inputs"]
    owners: np.ndarray
    """For each tile, the place of its group among these."""
    gradient: Population
    posteriors: Posteriors

    def bent_design(self) -> tuple[np.ndarray, np.ndarray]:
        """X and W·X, as [tiles, rows × outputs, coefficients]."""
        x, bends = self.x[:, :, None, :, None], np.asarray(self.posteriors.bends)
        shape = len(x), x.shape[1] * bends.shape[-1], x.shape[-2] * bends.shape[-1]
        return (x * np.eye(bends.shape[-1])[:, None]).reshape(shape), (x * bends[..., None, :]).reshape(shape)

    def total(self, by_tile: np.ndarray) -> np.ndarray:
        """By group. One of no weight has no tiles."""
        owners, starts = np.unique(self.owners, return_index=True)
        sums = np.zeros((len(self.groups), *by_tile.shape[1:]))
        sums[owners] = np.add.reduceat(by_tile, starts)
        return sums


class Survey(NamedTuple):
    """Coefficients are flattened."""

    log_evidence: Float[Any, "groups"]
    converged: Bool[Any, "groups"]
    weights: tuple[np.ndarray, ...]
    """For each factor, each group's information about its intercept."""
    information: Float[Any, "coefficients coefficients"]
    """Σ XᵀWX, with W the second derivatives of the rows' losses."""
    mean_curvature: Float[Any, "coefficients coefficients"]
    """Of −ln evidence in the population's mean: the information, less what the groups' own effects take up."""

    @classmethod
    def of(cls, results: Iterable[Result], population: Population, num_groups: int) -> "Survey":
        """Of one factor. `population` has one lane."""
        root = population.root.reshape(-1, population.root.shape[-1])
        log_evidence, converged, weight = (np.zeros(num_groups, kind) for kind in (float, bool, float))
        information, taken = np.zeros((2, len(root), len(root)))
        for result in results:
            groups = result.groups
            log_evidence[groups], converged[groups] = result.posteriors.log_evidence, result.posteriors.converged
            design, bent = result.bent_design()
            information += np.tensordot(design, bent, ((0, 1), (0, 1)))
            weight[groups] = result.total(np.sum(design[..., 0] * bent[..., 0], axis=1))
            # By Woodbury's identity, a group takes up B·(I + rootᵀB)⁻¹·Bᵀ, where B = XᵀWX·root.
            cross = result.total(bent.mT @ (design @ root))
            values, vectors = np.linalg.eigh(root.T @ cross)
            cross = cross @ vectors / np.sqrt(1 + np.abs(values))[:, None]
            taken += np.tensordot(cross, cross, ((0, 2), (0, 2)))
        return cls(log_evidence, converged & np.isfinite(log_evidence), (weight,), information, information - taken)

    @property
    def errors(self) -> Float[Any, "factors"]:
        """Of a typical group's own estimate of its intercept."""
        return np.array([np.median(np.abs(weights)) ** -0.5 for weights in self.weights])
