"""Counts that vary more than a Poisson's."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Outputs,
    distributions,
    log_rising,
    softplus,
    special,
)
from jgprior.models.likelihoods.poisson import Poisson


class NegativeBinomial(Poisson):
    """Counts of mean μ = exposure·exp(output) and variance μ + (σμ)², where σ = exp(θ["log_scale"])."""

    name: ClassVar[str] = "negative_binomial"
    is_convex: ClassVar[bool] = False
    prior_scale: ClassVar[float] = 1.5

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(())}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"dispersion": np.exp(2 * theta["log_scale"])}

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        log_mean, log_size = outputs + jnp.log(column), -2 * theta["log_scale"]
        size = jnp.exp(log_size)
        return (size + y) * softplus(log_mean - log_size) - y * log_mean + gammaln(y + 1.0) - log_rising(y, size)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        size = jnp.exp(-2 * theta["log_scale"])
        return distributions().NegativeBinomial2(column * jnp.exp(outputs), size, validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        mean = column * jnp.exp(outputs)
        return mean, mean + (jnp.exp(theta["log_scale"]) * mean) ** 2

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        size = np.exp(-2 * theta["log_scale"])
        chance = size / (size + column * np.exp(outputs))
        return np.where(y < 0, 0, special().betainc(size, np.maximum(np.floor(y), 0) + 1, chance))
