"""The Gaussian over a flattened θ that fits, preconditioners and certificates all share."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.types import Key, Scalar, Vector


class Gaussian(eqx.Module):
    """centre + root·noise. `root` is a matrix, or the vector of a diagonal one."""

    centre: Vector
    root: Float[Array, "..."]

    def offset(self, noise: Any) -> Any:
        """The deviation from the centre that standard noise, along the last axis, stands for."""
        return noise @ self.root.T if self.root.ndim == 2 else noise * self.root

    def colour(self, noise: Any) -> Any:
        return self.centre + self.offset(noise)

    def pull_back(self, gradient: Any) -> Any:
        """A gradient in θ, as a gradient in the noise."""
        return gradient @ self.root if self.root.ndim == 2 else gradient * self.root

    def in_pairs(self, key: Key, num_samples: int) -> Float[Array, "draws d"]:
        """Draws, each followed by its mirror image, so that their mean is the centre."""
        noise = jax.random.normal(key, (-(-num_samples // 2), len(self.centre)), self.root.dtype)
        return self.colour(jnp.stack([noise, -noise], axis=1).reshape(-1, len(self.centre))[:num_samples])

    def sample(self, key: Key, num_samples: int) -> Float[Array, "samples d"]:
        return self.colour(jax.random.normal(key, (num_samples, len(self.root)), self.root.dtype))

    @property
    def covariance(self) -> Float[Array, "d d"]:
        return self.root @ self.root.T if self.root.ndim == 2 else jnp.diag(self.root**2)

    @property
    def log_volume(self) -> Scalar:
        """ln ∫ exp(−|noise|²/2) dθ."""
        log_determinant = jnp.linalg.slogdet(self.root)[1] if self.root.ndim == 2 else jnp.log(self.root).sum()
        return log_determinant + len(self.root) * math.log(2 * math.pi) / 2
