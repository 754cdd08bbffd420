"""The simulators that a config can name. The true weights are equal, with norm `signal`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgprior.models import FiniteSimulator, LinearGaussianSimulator, logistic_simulator


def _design(num_features: int, signal: float, correlation: float) -> tuple[Array, Array]:
    return jnp.full(num_features, signal / num_features**0.5), correlation + (1 - correlation) * jnp.eye(num_features)


def linear(
    num_features: int = 2, signal: float = 1.0, correlation: float = 0.0, noise_scale: float = 1.0
) -> LinearGaussianSimulator:
    return LinearGaussianSimulator(*_design(num_features, signal, correlation), jnp.asarray(noise_scale))


def logistic(
    num_features: int = 2, signal: float = 2.0, correlation: float = 0.0, support: int = 512
) -> FiniteSimulator:
    return logistic_simulator(jax.random.key(0), *_design(num_features, signal, correlation), support=support)
