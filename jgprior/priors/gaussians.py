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

_MAX_COMPONENTS = 32


def lower_root(roots: Any) -> np.ndarray:
    """The Cholesky factor of spreads·spreadsᵀ. By QR, which keeps narrow directions beside wide ones."""
    lower = np.asarray(np.linalg.qr(np.swapaxes(roots, -1, -2), mode="r")).mT
    return lower * np.where(np.einsum("...ii->...i", lower) < 0, -1, 1)[..., None, :]


def mixture_quantiles(
    weights: Float[Any, "components"], means: Float[Any, "*shape components"], sds: Any, levels: np.ndarray
) -> np.ndarray:
    """Of mixtures of normals. `levels` broadcasts against the other axes."""
    from scipy.optimize.elementwise import find_root
    from scipy.special import ndtr

    shape = means.shape[:-1]
    means, sds = means.reshape(-1, len(weights)), sds.reshape(-1, len(weights))
    sds = sds + 1e-12 * np.abs(means) + 1e-150

    def excess(value: np.ndarray, level: np.ndarray, index: np.ndarray) -> np.ndarray:
        index = index.astype(int)
        return ndtr((value[..., None] - means[index]) / sds[index]) @ weights - level

    bracket = (means - 9 * sds).min(1).reshape(shape), (means + 9 * sds).max(1).reshape(shape)
    return find_root(excess, bracket, args=(levels, np.arange(len(means)).reshape(shape))).x


def _most_skewed(draws: np.ndarray) -> np.ndarray:
    """The draws along E[‖z‖²·z], where z is whitened."""
    whitened = np.linalg.qr(draws - draws.mean(0))[0]
    return whitened @ (np.sum(whitened**2, axis=1) @ whitened)


class Gaussians(eqx.Module):
    """Σₖ weightₖ·N(meanₖ, rootₖ·rootₖᵀ) over the flattened θ, which is shaped as `like`.

    >>> both = Gaussians(np.log([0.5, 0.5]), np.array([[-1.0], [1.0]]), np.ones((2, 1, 1)), np.zeros(1))
    >>> (both.merged().roots ** 2).round(6).tolist()
    [[[2.0]]]
    """

    log_weights: Float[Any, "components"]
    means: Float[Any, "components d"]
    roots: Float[Any, "components d rank"]
    """Square, except where a sample's deviations stand in for a covariance."""
    like: Theta

    @classmethod
    def of(cls, prior: Any, like: Theta) -> "Gaussians | None":
        """Any Gaussian prior, or listed mixture of them, in this form."""
        if isinstance(prior, Gaussians):
            return prior
        if hasattr(prior, "flat_gaussian"):
            flat = prior.flat_gaussian(like)
            root = np.asarray(flat.root, float)
            return cls(
                np.zeros(1),
                np.asarray(flat.centre, float)[None],
                (root if root.ndim == 2 else np.diag(root))[None],
                like,
            )
        components = (
            [cls.of(each, like) for each in prior.components]
            if isinstance(getattr(prior, "components", None), tuple)
            else [None]
        )
        if any(component is None for component in components):
            return None
        return cls.joined(
            [
                component.weighted(w)
                for component, w in zip(components, jax.nn.softmax(prior.logits), strict=True)
                if component
            ]
        )

    @classmethod
    def independent(cls, mean: np.ndarray, scales: np.ndarray, like: Theta, log_weights: Any = (0.0,)) -> "Gaussians":
        """With a row of `scales` for each component."""
        roots = np.atleast_2d(scales)[..., None] * np.eye(len(mean))
        return cls(np.asarray(log_weights, float), np.tile(mean, (len(roots), 1)), roots, like)

    @classmethod
    def of_draws(cls, draws: np.ndarray, like: Theta, reference: np.ndarray) -> "Gaussians":
        """A mixture with the draws' mean and skew. Clusters are halved along their most skewed direction.

        `reference` is a root of a rough covariance, which fills in where draws are too few for their dimensions.
        """
        size, clusters = draws.shape[1], [draws]
        while len(clusters) < _MAX_COMPONENTS and len(clusters[0]) >= 2 * max(64, 8 * size):
            clusters = [
                half for cluster in clusters for half in np.array_split(cluster[np.argsort(_most_skewed(cluster))], 2)
            ]
        borrowed = 0.0 if len(clusters) > 1 else size / (size + len(draws) / 4)
        deviations = lambda cluster: (cluster - cluster.mean(0)).T * ((1 - borrowed) / len(cluster)) ** 0.5
        roots = [
            lower_root(np.hstack([deviations(cluster), (borrowed + 1e-10) ** 0.5 * reference])) for cluster in clusters
        ]
        log_weights = np.log([len(cluster) / len(draws) for cluster in clusters])
        return cls(log_weights, np.stack([cluster.mean(0) for cluster in clusters]), np.stack(roots), like)

    def weighted(self, total: Any) -> "Gaussians":
        """With weights that sum to `total`."""
        return Gaussians(np.log(float(total) * self.weights + 1e-300), self.means, self.roots, self.like)

    @property
    def weights(self) -> np.ndarray:
        weights = np.exp(self.log_weights - np.max(self.log_weights))
        return weights / weights.sum()

    @property
    def mean(self) -> np.ndarray:
        return self.weights @ np.asarray(self.means, float)

    @property
    def covariance_root(self) -> np.ndarray:
        """A root of the whole mixture's covariance, with many columns."""
        roots = np.concatenate([self.roots, (self.means - self.mean)[..., None]], -1)
        return np.hstack(roots * self.weights[:, None, None] ** 0.5)

    @property
    def sds(self) -> np.ndarray:
        return np.linalg.norm(self.covariance_root, axis=1)

    def merged(self) -> "Gaussians":
        """The one Gaussian with the same moments."""
        return Gaussians(np.zeros(1), self.mean[None], lower_root(self.covariance_root)[None], self.like)

    @property
    def loc(self) -> Theta:
        return ravel(self.like)[1](jax.nn.softmax(self.log_weights) @ self.means)

    def flat_gaussian(self, like: Theta | None = None) -> Gaussian:
        """Merged. Any prior is valid in a certificate, so this can back one."""
        return Gaussian(jnp.asarray(self.mean), jnp.asarray(lower_root(self.covariance_root)))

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
        offsets = jnp.einsum("kij,sj->ksi", self.roots, noise)[chosen, jnp.arange(num_samples)]
        return unflatten_samples(jnp.asarray(self.means)[chosen] + offsets, self.like)

    def draws(self, count: int, seed: Any = 0) -> np.ndarray:
        """Flattened θ, drawn on the host."""
        rng = np.random.default_rng(seed)
        chosen, noise = (
            rng.choice(len(self.means), count, p=self.weights),
            rng.normal(size=(count, self.roots.shape[2])),
        )
        draws = np.array(self.means[chosen], float)
        for index in np.unique(chosen):
            draws[chosen == index] += noise[chosen == index] @ self.roots[index].T
        return draws

    def quantiles(self, directions: np.ndarray, levels: Any) -> np.ndarray:
        """Of each row of `directions` times θ, as [levels, directions]."""
        sds = np.linalg.norm(directions @ self.roots, axis=-1)
        return mixture_quantiles(self.weights, (self.means @ directions.T).T, sds.T, np.array(levels)[:, None])

    def take(self, kept: Any) -> "Gaussians":
        return Gaussians(self.log_weights[kept], self.means[kept], self.roots[kept], self.like)

    @staticmethod
    def joined(mixtures: "list[Gaussians]") -> "Gaussians":
        fields = zip(*((each.log_weights, each.means, each.roots) for each in mixtures), strict=True)
        log_weights, means, roots = map(np.concatenate, fields)
        return Gaussians(log_weights, means, roots, mixtures[0].like)
