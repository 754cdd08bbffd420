"""Posterior expectations that can be differentiated: d E f = E df − Cov(f, dU), where U is the energy."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.derivatives import stop_gradient, with_derivative
from jgprior._core.precision import precisely
from jgprior._core.trees import count_samples, flatten_samples, ravel, split_parameters, take_sample
from jgprior._core.types import Scalar, Theta, Thetas, Vector
from jgprior.errors import InputError
from jgprior.inference import implicit
from jgprior.inference.posterior import Posterior

_DRAWS_AT_ONCE = 128


def _energy(posterior: Posterior, like: Theta, z: Vector) -> Scalar:
    return -posterior.log_density(ravel(like)[1](z))


@precisely
def expectation(posterior: Posterior, thetas: Thetas, f: Callable[[Theta], Any]) -> Any:
    """The mean of `f(theta)` over draws from the posterior, with the derivative of the true expectation.

    That derivative is in anything that the posterior holds or `f` closes over. It is a covariance over the draws,
    so it has their Monte Carlo error, and the prior's support must not move.

    Args:
        thetas: Draws from this very posterior, by any sampler. They are held fixed.
        f: It may return any pytree of arrays. A boolean gives a probability.

    >>> from jgprior.priors import Normal
    >>> thetas = jnp.array([0.5 - 0.5**0.5, 0.5 + 0.5**0.5])  # the posterior's mean, ± its sd
    >>> make = lambda loc: Posterior(lambda theta, x: (theta - x) ** 2 / 2, Normal(loc, 1.0), jnp.ones(1))
    >>> round(float(jax.grad(lambda loc: expectation(make(loc), thetas, lambda theta: theta))(0.0)), 4)
    0.5
    """
    if count_samples(thetas) < 2:
        raise InputError("`thetas` must be at least two draws from the posterior. For a mode, differentiate fit_map.")
    thetas = stop_gradient(thetas)
    parameters, rest = split_parameters(thetas)
    of_draw = jax.checkpoint(lambda each: f(eqx.combine(each, rest)))
    values = jax.lax.map(of_draw, parameters, batch_size=_DRAWS_AT_ONCE)

    points = flatten_samples(thetas)
    energy = eqx.Partial(_energy, posterior, take_sample(thetas, 0))
    weights = jax.nn.softmax(with_derivative(0 * points[:, 0], implicit.log_weights, energy, points[0], points))

    def mean(values: Any) -> Any:
        values = values.astype(jnp.promote_types(values.dtype, weights.dtype))
        centre = jax.lax.stop_gradient(values.mean(0))  # so that the covariance does not cancel
        return jnp.where(jnp.isinf(centre), centre, centre + jnp.tensordot(weights, values - centre, 1))

    return jax.tree.map(mean, values)
