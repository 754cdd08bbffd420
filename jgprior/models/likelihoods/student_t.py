"""Noise with heavy tails."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Likelihood,
    Outputs,
    distributions,
    log_rising,
    special,
)


class StudentT(Likelihood):
    """y = output + σ·t, where σ = exp(θ["log_scale"]) and t has 2 + 4·exp(θ["log_tail"]) degrees of freedom."""

    name: ClassVar[str] = "student_t"
    wanted: ClassVar[str] = "finite numbers"
    is_location: ClassVar[bool] = True

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(()), "log_tail": np.zeros(())}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"noise scale": np.exp(theta["log_scale"]), "degrees of freedom": 2 + 4 * np.exp(theta["log_tail"])}

    def _freedom(self, theta: Theta) -> Any:
        return 2 + 4 * jnp.exp(theta["log_tail"])  # above 2, so that predictions have a standard deviation

    def link(self, y: Any, column: Any) -> Any:
        return y

    def is_valid(self, y: Any, column: Any) -> Any:
        return abs(y) < np.inf

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        freedom, z = self._freedom(theta), (y - outputs) * jnp.exp(-theta["log_scale"])
        constant = theta["log_scale"] + 0.5 * math.log(2 * math.pi) - log_rising(0.5, freedom / 2)
        return (freedom + 1) / 2 * jnp.log1p(z**2 / freedom) + constant

    def steady_curvature(self, theta: Theta) -> Any:
        """That of a normal with the same peak. With any less, Laplace's approximation would reward narrow noise."""
        return jnp.exp(2 * (log_rising(0.5, self._freedom(theta) / 2) - theta["log_scale"]))

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().StudentT(self._freedom(theta), outputs, jnp.exp(theta["log_scale"]), validate_args=False)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        freedom = np.asarray(self._freedom(theta))
        return special().stdtr(freedom, (y - outputs) * np.exp(-theta["log_scale"]))
