"""What is minimised: −ln evidence, plus the energy of any hyperprior, as a function of flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.chunks import Chunks, Result
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.hyperprior import Density
from jgprior.grouped.model import Population


class Survey(NamedTuple):
    """What the groups' modes say about one population. Coefficients are flattened."""

    log_evidence: Float[Any, "groups"]
    converged: Bool[Any, "groups"]
    weight: Float[Any, "groups"]
    """Each group's information about its intercept."""
    information: Float[Any, "coefficients coefficients"]
    """Σ XᵀWX, with W the second derivatives of the rows' losses."""
    mean_curvature: Float[Any, "coefficients coefficients"]
    """Of −ln evidence in the population's mean: the information, less what the groups' own effects take up."""


def bent_design(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """X and W·X, as [tiles, rows × outputs, coefficients]."""
    x, bends = result.x[:, :, None, :, None], np.asarray(result.posteriors.bends)
    shape = len(x), -1, x.shape[-2] * bends.shape[-1]
    return (x * np.eye(bends.shape[-1])[:, None]).reshape(shape), (x * bends[..., None, :]).reshape(shape)


def survey(chunks: Chunks, population: Population, num_nodes: int) -> Survey:
    """`population` has one lane."""
    root = population.root.reshape(-1, population.root.shape[-1])
    log_evidence, converged, weight = (np.zeros(chunks.num_groups, kind) for kind in (float, bool, float))
    information, taken = np.zeros((2, len(root), len(root)))
    for result in chunks.results(population, num_nodes):
        groups = result.groups
        log_evidence[groups], converged[groups] = result.posteriors.log_evidence, result.posteriors.converged
        design, bent = bent_design(result)
        information += np.tensordot(design, bent, ((0, 1), (0, 1)))
        starts = np.searchsorted(result.owners, np.arange(len(groups)))
        weight[groups] = np.add.reduceat(np.sum(design[..., 0] * bent[..., 0], axis=1), starts)
        # By Woodbury's identity, a group takes up B·(I + rootᵀB)⁻¹·Bᵀ, where B = XᵀWX·root.
        cross = np.add.reduceat(bent.mT @ (design @ root), starts)
        values, vectors = np.linalg.eigh(root.T @ cross)
        cross = cross @ vectors / np.sqrt(1 + np.abs(values))[:, None]
        taken += np.tensordot(cross, cross, ((0, 2), (0, 2)))
    return Survey(log_evidence, converged & np.isfinite(log_evidence), weight, information, information - taken)


@dataclasses.dataclass(frozen=True)
class Objective:
    chunks: Chunks
    coordinates: Coordinates
    density: Density | None
    """None for maximum likelihood."""
    num_nodes: int = 1
    is_counted: Bool[Any, "groups"] | None = None
    """False leaves a group out."""
    tick: Callable[[], Any] = lambda: None
    """Called at every evaluation."""

    @np.errstate(all="ignore")
    def __call__(self, vectors: Float[Any, "lanes size"]) -> tuple[Float[Any, "lanes"], Float[Any, "lanes size"]]:
        """The energies and their gradients. Where either is not finite, the energy is infinite."""
        self.tick()
        log_evidence, slopes = self.chunks.totals(
            self.coordinates.populations(vectors), self.num_nodes, self.is_counted
        )
        energy, gradient = -log_evidence, -self.coordinates.pull_back(vectors, slopes)
        if self.density is not None:
            prior_energy, prior_gradient, _ = self.density(vectors)
            energy, gradient = energy + prior_energy, gradient + prior_gradient
        return np.where(np.isfinite(energy + gradient.sum(1)), energy, np.inf), gradient

    def with_nodes(self, num_nodes: int) -> "Objective":
        return dataclasses.replace(self, num_nodes=num_nodes)

    def survey(self, vector: np.ndarray) -> Survey:
        return survey(self.chunks, self.coordinates.populations(vector[None]), self.num_nodes)

    def population(self, vector: np.ndarray) -> Population:
        return jax.tree.map(lambda leaf: leaf[0], self.coordinates.populations(vector[None]))
