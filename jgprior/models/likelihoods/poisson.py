"""Counts."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Likelihood,
    Outputs,
    distributions,
    is_count,
    is_positive,
    special,
)


class Poisson(Likelihood):
    """y ~ Poisson(exposure·exp(output)). With `has_column=True`, the last column of x is the exposure."""

    name: ClassVar[str] = "poisson"
    wanted: ClassVar[str] = "counts (0, 1, 2, …), with an exposure above 0"
    role: ClassVar[str | None] = "exposure"
    ratio: ClassVar[str | None] = "rate_ratio"
    is_discrete: ClassVar[bool] = True
    levels_off: ClassVar[bool] = True
    is_convex: ClassVar[bool] = True

    def link(self, y: Any, column: Any) -> Any:
        return np.log((y + 0.5) / column)

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_count(y) & is_positive(column)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        log_mean = outputs + jnp.log(column)
        return jnp.exp(log_mean) - y * log_mean + gammaln(y + 1.0)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().Poisson(column * jnp.exp(outputs), validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        return column * jnp.exp(outputs), column * jnp.exp(outputs)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        return np.where(y < 0, 0, special().gammaincc(np.maximum(np.floor(y), 0) + 1, column * np.exp(outputs)))
