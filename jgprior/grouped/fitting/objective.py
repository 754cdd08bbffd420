"""What is minimised: −ln evidence, plus the energy of any hyperprior, as a function of flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.evidence.crossed import Crossed
from jgprior.grouped.evidence.information import Information
from jgprior.grouped.fitting.curvature import MAX_PROBED, Curvature, inverse_root
from jgprior.grouped.model.hyperprior import Density
from jgprior.grouped.model.parameters import Coordinates
from jgprior.priors.populations import Population, taken


@dataclasses.dataclass(frozen=True)
class Objective:
    evidence: Chunks | Crossed
    coordinates: Coordinates
    density: Density | None
    """None for maximum likelihood."""
    num_nodes: int = 1
    is_counted: Bool[Any, "groups"] | None = None
    """False leaves a group out."""
    tick: Callable[[], Any] = lambda: None
    """Called at every evaluation."""

    @np.errstate(all="ignore")
    def __call__(self, vectors: Float[Any, "batch size"]) -> tuple[Float[Any, "batch"], Float[Any, "batch size"]]:
        """The energies and their gradients. Where either is not finite, the energy is infinite."""
        self.tick()
        log_evidence, in_populations = self.evidence.totals(
            self.coordinates.populations(vectors), self.num_nodes, self.is_counted
        )
        energy, gradient = -log_evidence, -self.coordinates.chain_rule(vectors, in_populations)
        if self.density is not None:
            prior_energy, prior_gradient, _ = self.density(vectors)
            energy, gradient = energy + prior_energy, gradient + prior_gradient
        return np.where(np.isfinite(energy + gradient.sum(1)), energy, np.inf), gradient

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def chunks(self) -> Chunks:
        """For what only one factor allows, such as holding groups out."""
        assert isinstance(self.evidence, Chunks)
        return self.evidence

    def with_nodes(self, num_nodes: int) -> "Objective":
        return dataclasses.replace(self, num_nodes=num_nodes)

    def information(self, vector: np.ndarray) -> Information:
        return self.evidence.information(self.coordinates.populations(vector[None]), self.num_nodes)

    def guessed_curvature(self, vector: np.ndarray, information: Information | None = None) -> Curvature:
        information = information or self.information(vector)
        coordinates, slices = self.coordinates, self.coordinates.slices
        basis, effects = coordinates.mean_basis, coordinates.effect_basis
        diagonal = np.zeros(len(vector)) if self.density is None else self.density(vector[None])[2][0]
        by_effect = np.abs(np.sum(effects * (information.about_mean @ effects), axis=0))
        if coordinates.factors:  # the mean is known only as well as the smallest factor allows, but each sd by its own
            sds = np.linalg.norm(coordinates.triangles(vector[None])[0], axis=1)
            weights = [np.abs(information.about_intercepts[factor]) for factor in coordinates.factor_of_effect]
            precisions = [each / (1 + each * sd**2) for each, sd in zip(weights, sds, strict=True)]
            # Fisher's information about an sd, which vanishes at zero, and so is given a floor.
            by_effect = np.array([p @ np.maximum(2 * p * sd**2, 0.2) for p, sd in zip(precisions, sds, strict=True)])
            diagonal[slices.dispersion] += self.evidence.total_weight
        diagonal[slices.diagonal.start :] += np.concatenate(coordinates.rough_curvature(vector, by_effect))
        diagonal[slices.dispersion] += self.evidence.total_weight
        diagonal[slices.levels] += self.evidence.num_groups / 4
        diagonal[slices.process] += self.evidence.total_weight / 20
        mean_block = basis.T @ information.about_mean @ basis + np.diag(diagonal[slices.mean])
        scales = np.sqrt(np.abs(np.diag(mean_block)) + 1e-300)
        head = len(vector) if len(vector) - len(scales) <= MAX_PROBED else slices.lower.start
        sds = (diagonal + 1e-12) ** -0.5
        dense = np.diag(sds[:head])
        dense[slices.mean, slices.mean] = (
            inverse_root(mean_block / np.outer(scales, scales), 1e-13)[0] / scales[:, None]
        )
        return Curvature(dense, sds[head:], num_means=slices.mean.stop)

    def population(self, vector: np.ndarray) -> Population:
        return taken(self.coordinates.populations(vector[None]), 0)
