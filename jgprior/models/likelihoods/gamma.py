"""Positive amounts whose sd is in proportion to their mean."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import Labels, Likelihood, Outputs, distributions, is_positive, special, stirling


class Gamma(Likelihood):
    """y is gamma with the mean exp(output) and the shape k = 1/σ², where σ = exp(θ["log_scale"]) is sd over mean.

    With r = ln y − output, the loss is k·(eʳ − 1 − r) + ln y + ½·ln(2π/k) + the remainder of Stirling's formula at k.
    """

    name: ClassVar[str] = "gamma"
    wanted: ClassVar[str] = "amounts above 0"
    ratio: ClassVar[str | None] = "mean_ratio"
    prior_scale: ClassVar[float] = 3.0

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(())}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"shape": np.exp(-2 * theta["log_scale"])}

    def link(self, y: Any, column: Any) -> Any:
        return np.log(y)

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_positive(y)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        shape, residual = jnp.exp(-2 * theta["log_scale"]), jnp.log(y) - outputs
        constant = theta["log_scale"] + math.log(2 * math.pi) / 2 + _remainder(shape)
        return shape * (jnp.expm1(residual) - residual) + jnp.log(y) + constant

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        shape = jnp.exp(-2 * theta["log_scale"])
        return distributions().Gamma(shape, shape * jnp.exp(-outputs), validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        return jnp.exp(outputs), jnp.exp(2 * (outputs + theta["log_scale"]))

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        shape = np.exp(-2 * theta["log_scale"])
        return special().gammainc(shape, shape * np.maximum(y, 0) * np.exp(-outputs))


def _remainder(x: Any) -> Any:
    """ln Γ(x) − (x − ½)·ln x + x − ½·ln 2π, by way of x + 10, without the cancellation of those terms."""
    steps = jnp.log1p(np.arange(1, 10, dtype=np.float32) / jnp.expand_dims(x, -1)).sum(-1)
    return stirling(x + 10) + (x + 9.5) * jnp.log1p(10 / x) - 10 - steps
