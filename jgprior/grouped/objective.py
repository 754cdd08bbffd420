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
    def chunks(self) -> Chunks:
        """For what only one factor allows, such as holding groups out."""
        assert isinstance(self.evidence, Chunks)
        return self.evidence

    def with_nodes(self, num_nodes: int) -> "Objective":
        return dataclasses.replace(self, num_nodes=num_nodes)

    def survey(self, vector: np.ndarray) -> Survey:
        return self.evidence.survey(self.coordinates.populations(vector[None]), self.num_nodes)

    def population(self, vector: np.ndarray) -> Population:
        return jax.tree.map(lambda leaf: leaf[0], self.coordinates.populations(vector[None]))
