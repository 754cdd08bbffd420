"""A prior for the next group: its outputs are m(x) + φ(x)ᵀθ, with θ ~ N(0, I) and both m and φ learned."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior.models.features import FeatureMap
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods import Likelihood


class FeaturePrior(eqx.Module):
    """What `learn_features` returns, as a function of the rows.

    The coefficients of [1, x, learned inputs] are `mean`, plus an independent effect each, plus a few shared
    factors. Each group also has its own level of noise. Without a network it is a linear mixed model.
    """

    likelihood: Likelihood = eqx.field(static=True)
    mean: Float[Any, "coefficients outputs"]
    log_spread: Float[Any, "coefficients outputs"]
    """ln of the independent effects' sds."""
    factor: Float[Any, "coefficients outputs rank"]
    own: Dispersion
    """The likelihood's parameters."""
    log_level: Float[Any, ""]
    """ln of the standard deviation, between groups, of the log noise scale."""
    warp: FeatureMap | None
    """The feature network."""
    tie: Float[Any, ""] | None = None
    """For normal noise: a group's effects scale with this power of its noise. None is 1."""

    def __call__(
        self, x: Float[Array, "n inputs"]
    ) -> tuple[Float[Array, "n outputs"], Float[Array, "n outputs effects"], Dispersion]:
        """m(x), φ(x), and the likelihood's parameters at each row."""
        design = jnp.column_stack([jnp.ones(len(x), x.dtype), x])
        offset, log_noise = 0.0, jnp.zeros(len(x), x.dtype)
        if self.warp is not None:
            inputs, offset, log_noise, _ = self.warp(x)
            design = jnp.hstack([design, inputs])
        num_outputs = self.mean.shape[1]
        by_output = np.eye(num_outputs, dtype=np.float32)[:, None]
        independent = (design[:, None, :, None] * jnp.exp(self.log_spread) * by_output).reshape(len(x), num_outputs, -1)
        loadings = jnp.concatenate([independent, jnp.tensordot(design, self.factor, 1)], -1)
        noise = {"log_scale": self.own["log_scale"] + log_noise} if "log_scale" in self.own else {}
        return design @ self.mean + offset, loadings, self.own | noise
