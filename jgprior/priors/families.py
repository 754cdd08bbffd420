"""Gaussian priors whose parameters are unconstrained, so that gradient descent can learn them."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts, checked_scalar
from jgprior._core.gaussian import Gaussian
from jgprior._core.trees import flatten, ravel, split_parameters, take_sample, unflatten_samples
from jgprior._core.types import Key, Number, Scalar, Theta, Thetas, Vector
from jgprior.priors.independent import Normal, as_location, check_like
from jgprior.priors.mixture import Mixture
from jgprior.priors.multivariate import MultivariateNormal


class GaussianFamily(eqx.Module):
    """θ = loc + exp(log_scale)·mix(noise). It starts as N(loc, scale²)."""

    loc: Theta
    log_scale: Vector
    is_log_concave: ClassVar[bool] = True

    def __init__(self, loc: Theta, scale: Number = 1.0) -> None:
        self.loc = as_location(loc)
        self.log_scale = jnp.full_like(flatten(self.loc), jnp.log(checked_scalar("scale", scale, positive=True)))

    def _scales(self) -> Vector:
        return jnp.exp(self.log_scale)

    def _mix(self, noise: Vector) -> Vector:
        return noise

    def _unmix(self, mixed: Vector) -> tuple[Vector, Any]:
        """The noise, and the log determinant of `_mix`."""
        return mixed, 0

    def colour(self, noise: Vector) -> Vector:
        """The flattened θ that standard noise stands for."""
        return flatten(self.loc) + self._scales() * self._mix(noise)

    def whiten(self, flat: Vector) -> Vector:
        """The inverse of `colour`."""
        return self._unmix((flat - flatten(self.loc)) / self._scales())[0]

    def sds(self) -> Vector:
        """Of each entry of the flattened θ."""
        if type(self)._mix is GaussianFamily._mix:
            return self._scales()
        return self._scales() * jnp.linalg.norm(jax.vmap(self._mix)(jnp.diag(jnp.ones_like(self._scales()))), axis=0)

    def log_prob(self, theta: Theta) -> Scalar:
        check_like(theta, self.loc)
        noise, log_determinant = self._unmix((flatten(theta) - flatten(self.loc)) / self._scales())
        return (
            -(noise @ noise + len(noise) * math.log(2 * math.pi)) / 2 - jnp.log(self._scales()).sum() - log_determinant
        )

    def sample(self, key: Key, num_samples: int) -> Thetas:
        flat = flatten(self.loc)
        return unflatten_samples(
            jax.vmap(self.colour)(jax.random.normal(key, (num_samples, len(flat)), flat.dtype)), self.loc
        )

    def flat_gaussian(self, like: Theta | None = None) -> Gaussian:
        return self.as_gaussian().flat_gaussian(like)

    def as_gaussian(self) -> Normal | MultivariateNormal:
        """The same distribution as one of the two plain Gaussians, whose KL is exact."""
        if type(self)._mix is GaussianFamily._mix:
            return Normal(self.loc, ravel(self.loc)[1](self._scales()))
        mixing = jax.vmap(self._mix, out_axes=1)(jnp.diag(jnp.ones_like(self._scales())))
        return MultivariateNormal.from_scale(self.loc, self._scales()[:, None] * mixing)


class DiagonalGaussian(GaussianFamily):
    """A mean and a scale for every parameter."""

    def __init__(self, loc: Theta, scale: Number = 1.0) -> None:
        super().__init__(loc, scale)


class LayerwiseGaussian(GaussianFamily):
    """A mean for every parameter, and one scale for each array of θ: for networks."""

    def __init__(self, loc: Theta, scale: Number = 0.1) -> None:
        super().__init__(loc, scale)
        self.log_scale = self.log_scale[: len(jax.tree.leaves(split_parameters(self.loc)[0]))]

    def _scales(self) -> Vector:
        leaves = jax.tree.leaves(split_parameters(self.loc)[0])
        return jnp.concatenate([jnp.full(leaf.size, jnp.exp(self.log_scale[i])) for i, leaf in enumerate(leaves)])


class FullGaussian(GaussianFamily):
    """Any covariance."""

    mixing: Float[Array, "d d"]

    def __init__(self, loc: Theta, scale: Number = 1.0) -> None:
        super().__init__(loc, scale)
        self.mixing = jnp.diag(jnp.zeros_like(self.log_scale))

    def _mix(self, noise: Vector) -> Vector:
        return noise + jnp.tril(self.mixing, -1) @ noise

    def _unmix(self, mixed: Vector) -> tuple[Vector, Any]:
        return jax.scipy.linalg.solve_triangular(self.mixing, mixed, lower=True, unit_diagonal=True), 0


class LowRankGaussian(GaussianFamily):
    """A diagonal covariance plus one of rank `rank`: the noise is mixed by I + UUᵀ."""

    factor: Float[Array, "d rank"]

    def __init__(self, loc: Theta, scale: Number = 1.0, *, rank: int = 4, key: Key) -> None:
        check_counts(rank=rank)
        super().__init__(loc, scale)
        size = len(self.log_scale)
        self.factor = 0.3 / size**0.5 * jax.random.normal(key, (size, rank), self.log_scale.dtype)

    def _mix(self, noise: Vector) -> Vector:
        return noise + self.factor @ (noise @ self.factor)

    def _unmix(self, mixed: Vector) -> tuple[Vector, Any]:
        inner = jnp.eye(self.factor.shape[1], dtype=mixed.dtype) + self.factor.T @ self.factor
        return mixed - self.factor @ jnp.linalg.solve(inner, mixed @ self.factor), jnp.linalg.slogdet(inner)[1]


def gaussian_mixture(loc: Theta, scale: Number = 1.0, *, num_components: int = 3, key: Key) -> Mixture:
    """A family for tasks that fall into clusters: diagonal Gaussians that start at random means."""
    check_counts(num_components=num_components)
    centres = DiagonalGaussian(loc, scale).sample(key, num_components)
    return Mixture([DiagonalGaussian(take_sample(centres, index), scale) for index in range(num_components)])
