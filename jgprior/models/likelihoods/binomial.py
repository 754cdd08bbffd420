"""Events out of a number of trials."""

from typing import Any, ClassVar

import jax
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
    softplus,
    special,
)


class Binomial(Likelihood):
    """y ~ Binomial(trials, sigmoid(output)). With `has_column=True`, the last column of x is the trials."""

    name: ClassVar[str] = "binomial"
    wanted: ClassVar[str] = "counts of events, from 0 up to the trials (1 if no column gives them)"
    role: ClassVar[str | None] = "trials"
    ratio: ClassVar[str | None] = "odds_ratio"
    is_discrete: ClassVar[bool] = True
    levels_off: ClassVar[bool] = True
    is_convex: ClassVar[bool] = True

    def link(self, y: Any, column: Any) -> Any:
        return np.log((y + 0.5) / (column - y + 0.5))

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_count(y) & is_count(column) & (y <= column)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        ways = gammaln(column + 1.0) - gammaln(y + 1.0) - gammaln(column - y + 1.0)
        return y * softplus(-outputs) + (column - y) * softplus(outputs) - ways

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().BinomialLogits(outputs, jnp.asarray(column).astype(int), validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        mean = column * jax.nn.sigmoid(outputs)
        return mean, mean * jax.nn.sigmoid(-outputs)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        events = np.maximum(np.floor(y), 0)
        inside = special().betainc(np.maximum(column - events, 1), events + 1, special().expit(-outputs))
        return np.where(y < 0, 0, np.where(y >= column, 1, inside))
