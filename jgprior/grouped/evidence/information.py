"""The information matrices of a population's mean, from the groups' modes.

With W the Hessians of the rows' losses and B = XᵀWX·root for each group, Woodbury's identity gives the curvature of
−ln evidence in the mean as Σ XᵀWX − B·(I + rootᵀB)⁻¹·Bᵀ.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jgprior.grouped.evidence.fits import GroupFits
from jgprior.priors.populations import Population


class Result(NamedTuple):
    """Some pairs of a group and a population, with no padding."""

    groups: Int[Any, "entries"]
    populations: Int[Any, "entries"]
    gradient: Population
    fits: GroupFits
    design: Float[Any, "tiles tile inputs"]
    hessians: Float[Any, "tiles tile outputs outputs"]
    entries: Int[Any, "tiles"]
    """The pair that each tile belongs to."""

    def weighted_design(self) -> tuple[np.ndarray, np.ndarray]:
        """X and W·X, as [tiles, rows × outputs, coefficients]."""
        (num_tiles, tile, num_inputs), num_outputs = self.design.shape, self.hessians.shape[-1]
        x, shape = self.design[:, :, None, :, None], (num_tiles, tile * num_outputs, num_inputs * num_outputs)
        return (x * np.eye(num_outputs)[:, None]).reshape(shape), (x * self.hessians[..., None, :]).reshape(shape)

    def total(self, by_tile: np.ndarray) -> np.ndarray:
        """By entry. A group of no weight has no tiles."""
        entries, starts = np.unique(self.entries, return_index=True)
        sums = np.zeros((len(self.groups), *by_tile.shape[1:]))
        sums[entries] = np.add.reduceat(by_tile, starts)
        return sums


class Information(NamedTuple):
    """Coefficients are flattened."""

    log_evidence: Float[Any, "groups"]
    converged: Bool[Any, "groups"]
    about_intercepts: tuple[np.ndarray, ...]
    """For each factor, each group's information about its own."""
    of_rows: Float[Any, "coefficients coefficients"]
    """Σ XᵀWX."""
    about_mean: Float[Any, "coefficients coefficients"]
    """That, less what the groups' random effects take up."""
    scores: Float[Any, "groups coefficients"]
    """The gradient of ln evidence in the mean, by the groups of the first factor."""

    @classmethod
    def of(cls, results: Iterable[Result], population: Population, num_groups: int) -> "Information":
        """Of one factor. `population` is a batch of one."""
        root = population.root.reshape(-1, population.root.shape[-1])
        log_evidence, about_intercepts = np.zeros((2, num_groups))
        converged = np.zeros(num_groups, bool)
        of_rows, taken_up = np.zeros((2, len(root), len(root)))
        scores = np.zeros((num_groups, len(root)))
        for result in results:
            scores[result.groups] = result.gradient.mean.reshape(len(result.groups), -1)
            log_evidence[result.groups] = result.fits.log_evidence
            converged[result.groups] = result.fits.converged
            design, weighted = result.weighted_design()
            of_rows += np.tensordot(design, weighted, ((0, 1), (0, 1)))
            about_intercepts[result.groups] = result.total(np.sum(design[..., 0] * weighted[..., 0], axis=1))
            cross = result.total(weighted.mT @ (design @ root))
            values, vectors = np.linalg.eigh(root.T @ cross)
            cross = cross @ vectors / np.sqrt(1 + np.abs(values))[:, None]
            taken_up += np.tensordot(cross, cross, ((0, 2), (0, 2)))
        converged &= np.isfinite(log_evidence)
        return cls(log_evidence, converged, (about_intercepts,), of_rows, of_rows - taken_up, scores)

    @property
    def errors(self) -> Float[Any, "factors"]:
        """Of a typical group's own estimate of its intercept."""
        return np.array([np.median(np.abs(each)) ** -0.5 for each in self.about_intercepts])
