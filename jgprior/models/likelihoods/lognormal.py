"""Positive amounts whose logarithm has normal noise."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import Labels, Likelihood, Outputs, distributions, is_positive, special


class LogNormal(Likelihood):
    """ln y ~ N(output, σ²), where σ = exp(θ["log_scale"]). So exp(output) is the median."""

    name: ClassVar[str] = "lognormal"
    wanted: ClassVar[str] = "amounts above 0"
    ratio: ClassVar[str | None] = "median_ratio"
    prior_scale: ClassVar[float] = 3.0

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(())}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"sd of the logarithm": np.exp(theta["log_scale"])}

    def link(self, y: Any, column: Any) -> Any:
        return np.log(y)

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_positive(y)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        z = (jnp.log(y) - outputs) * jnp.exp(-theta["log_scale"])
        return z**2 / 2 + theta["log_scale"] + jnp.log(y) + math.log(2 * math.pi) / 2

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().LogNormal(outputs, jnp.exp(theta["log_scale"]), validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        variance = jnp.exp(2 * theta["log_scale"])
        mean = jnp.exp(outputs + variance / 2)
        return mean, mean**2 * jnp.expm1(variance)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return special().ndtr((np.log(np.maximum(y, 0)) - outputs) * np.exp(-theta["log_scale"]))
