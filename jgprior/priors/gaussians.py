"""A mixture of Gaussians over θ, held as plain arrays: what a table's priors and posteriors are."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.gaussian import Gaussian
from jgprior._core.trees import flatten, ravel, unflatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.priors.independent import check_like
from jgprior.priors.multivariate import MultivariateNormal


def matrix_root(covariance: Any) -> np.ndarray:
    """The lower Cholesky factor. The jitter is relative, so it only mends rounding."""
    diagonal = np.einsum("...ii->...i", covariance)[..., None] * np.eye(covariance.shape[-1])
    return np.linalg.cholesky(covariance + 1e-11 * diagonal)


class Gaussians(eqx.Module):
    """Σₖ weightₖ·N(meanₖ, rootₖ·rootₖᵀ) over the flattened θ, which is shaped as `like`.

    >>> both = Gaussians(np.log([0.5, 0.5]), np.array([[-1.0], [1.0]]), np.ones((2, 1, 1)), np.zeros(1))
    >>> both.moments()[1].round(6).tolist()
    [[2.0]]
    """

    log_weights: Float[Any, "components"]
    means: Float[Any, "components d"]
    roots: Float[Any, "components d d"]
    like: Theta

    @property
    def weights(self) -> np.ndarray:
        weights = np.exp(self.log_weights - np.max(self.log_weights))
        return weights / weights.sum()

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance."""
        weights, means, roots = self.weights, np.asarray(self.means, float), np.asarray(self.roots, float)
        spreads = np.concatenate([roots, (means - weights @ means)[..., None]], -1) * weights[:, None, None] ** 0.5
        return weights @ means, np.tensordot(spreads, spreads, ((0, 2), (0, 2)))

    @property
    def loc(self) -> Theta:
        return ravel(self.like)[1](jax.nn.softmax(self.log_weights) @ self.means)

    def flat_gaussian(self, like: Theta | None = None) -> Gaussian:
        """The one Gaussian with the same moments. Any prior is valid in a certificate, so this can back one."""
        mean, covariance = self.moments()
        return Gaussian(jnp.asarray(mean), jnp.asarray(matrix_root(covariance)))

    def as_gaussian(self) -> MultivariateNormal:
        return MultivariateNormal.from_scale(self.loc, self.flat_gaussian().root)

    def log_prob(self, theta: Theta) -> Scalar:
        check_like(theta, self.like)
        noise = jnp.einsum("kij,kj->ki", jnp.linalg.inv(self.roots), flatten(theta) - self.means)
        terms = -(noise**2).sum(1) / 2 - jnp.linalg.slogdet(self.roots)[1] + jax.nn.log_softmax(self.log_weights)
        return jax.nn.logsumexp(terms) - noise.shape[1] * math.log(2 * math.pi) / 2

    def sample(self, key: Key, num_samples: int) -> Thetas:
        choice_key, noise_key = jax.random.split(key)
        chosen = jax.random.categorical(choice_key, jnp.asarray(self.log_weights), shape=(num_samples,))
        noise = jax.random.normal(noise_key, (num_samples, self.means.shape[1]))
        spreads = jnp.einsum("kij,sj->ksi", self.roots, noise)[chosen, jnp.arange(num_samples)]
        return unflatten_samples(jnp.asarray(self.means)[chosen] + spreads, self.like)

    def quantiles(self, directions: np.ndarray, levels: Any) -> np.ndarray:
        """Of each row of `directions` times θ, as [levels, directions]."""
        from scipy.special import ndtr

        centres, sds = self.means @ directions.T, np.linalg.norm(directions @ self.roots, axis=-1) + 1e-300
        low, high = (np.tile(end, (len(levels), 1)) for end in ((centres - 9 * sds).min(0), (centres + 9 * sds).max(0)))
        for _ in range(50):
            middle = (low + high) / 2
            is_above = self.weights @ ndtr((middle[:, None] - centres) / sds) > np.array(levels)[:, None]
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        return (low + high) / 2

    def take(self, kept: Any) -> "Gaussians":
        return Gaussians(self.log_weights[kept], self.means[kept], self.roots[kept], self.like)

    @staticmethod
    def joined(parts: "list[Gaussians]") -> "Gaussians":
        fields = zip(*((part.log_weights, part.means, part.roots) for part in parts), strict=True)
        return Gaussians(*(np.concatenate(arrays) for arrays in fields), like=parts[0].like)
