"""What integrating out each group's random effects leaves."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Bool, Float


class GroupFits(NamedTuple):
    """Each group's evidence, and its effects as a mixture of Gaussians over its level of noise.

    Only a conjugate model has more than one level. In any other, the dispersion's effects are the last ones.
    """

    log_evidence: Float[Any, "groups"]
    log_weights: Float[Any, "groups levels"]
    level: Float[Any, "groups levels"]
    mode: Float[Any, "groups levels effects"]
    root: Float[Any, "groups levels effects effects"]
    """Of the effects' covariance."""
    converged: Bool[Any, "groups"]
    hessians: Float[Any, "tiles tile outputs outputs"] | None = None
    """Of each row's weighted loss in its outputs, at the mode."""
    design: Float[Any, "tiles tile coefficients"] | None = None
    """Where it is not x: a curve's Jacobian at the mode, and over time whitened."""

    @classmethod
    def of_one_level(
        cls, log_evidence: Float[Any, "groups"], mode: Float[Any, "groups effects"], root: Any
    ) -> "GroupFits":
        zeros = jnp.zeros_like(log_evidence)[:, None]
        return cls(log_evidence, zeros, zeros, mode[:, None], root[:, None], jnp.isfinite(log_evidence))

    def by_group(self) -> "GroupFits":
        """Without what is by tile."""
        return self._replace(hessians=None, design=None)
