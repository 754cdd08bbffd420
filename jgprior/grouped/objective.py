"""What is minimised: −ln evidence, plus the energy of any hyperprior, as a function of flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.chunks import Chunks
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.crossed import Crossed
from jgprior.grouped.curvature import MAX_PROBED, Curvature, inverse_root
from jgprior.grouped.hyperprior import Density
from jgprior.grouped.model import Population
from jgprior.grouped.survey import Survey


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
    def __call__(self, vectors: Float[Any, "lanes size"]) -> tuple[Float[Any, "lanes"], Float[Any, "lanes size"]]:
        """The energies and their gradients. Where either is not finite, the energy is infinite."""
        self.tick()
        log_evidence, slopes = self.evidence.totals(
            self.coordinates.populations(vectors), self.num_nodes, self.is_counted
        )
        energy, gradient = -log_evidence, -self.coordinates.pull_back(vectors, slopes)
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

    def survey(self, vector: np.ndarray) -> Survey:
        return self.evidence.survey(self.coordinates.populations(vector[None]), self.num_nodes)

    def guessed_curvature(self, vector: np.ndarray, survey: Survey | None = None) -> Curvature:
        survey = survey or self.survey(vector)
        coordinates, places = self.coordinates, self.coordinates.places
        basis, effects = coordinates.mean_basis, coordinates.effect_basis
        diagonal = np.zeros(len(vector)) if self.density is None else self.density(vector[None])[2][0]
        by_effect = np.abs(np.sum(effects * (survey.mean_curvature @ effects), axis=0))
        if coordinates.blocks:  # the mean is known only as well as the smallest factor allows, but each sd by its own
            sds = np.linalg.norm(coordinates.triangles(vector[None])[0], axis=1)
            weights = [np.abs(survey.weights[factor]) for factor in coordinates.factor_of_effect]
            precisions = [each / (1 + each * sd**2) for each, sd in zip(weights, sds, strict=True)]
            # Fisher's information about an sd, which vanishes at zero, and so is given a floor.
            by_effect = np.array([p @ np.maximum(2 * p * sd**2, 0.2) for p, sd in zip(precisions, sds, strict=True)])
            diagonal[places.own] += self.evidence.total_weight
        diagonal[places.diagonal.start :] += np.concatenate(coordinates.rough_curvature(vector, by_effect))
        diagonal[places.own] += self.evidence.total_weight
        diagonal[places.levels] += self.evidence.num_groups / 4
        diagonal[places.process] += self.evidence.total_weight / 20
        mean_block = basis.T @ survey.mean_curvature @ basis + np.diag(diagonal[places.mean])
        scales = np.sqrt(np.abs(np.diag(mean_block)) + 1e-300)
        head = len(vector) if len(vector) - len(scales) <= MAX_PROBED else places.lower.start
        sds = (diagonal + 1e-12) ** -0.5
        dense = np.diag(sds[:head])
        dense[places.mean, places.mean] = (
            inverse_root(mean_block / np.outer(scales, scales), 1e-13)[0] / scales[:, None]
        )
        return Curvature(dense, sds[head:], num_means=places.mean.stop)

    def population(self, vector: np.ndarray) -> Population:
        return jax.tree.map(lambda leaf: leaf[0], self.coordinates.populations(vector[None]))
