"""Times to an event, some of them cut short."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Likelihood,
    Outputs,
    distributions,
    is_positive,
)


class Weibull(Likelihood):
    """ln time = output + σ·(minimum Gumbel noise), where σ = exp(θ["log_scale"]) is one over the shape.

    With `has_column=True`, the last column of x is 1 if the event was seen, and 0 if the time is censored.
    """

    name: ClassVar[str] = "weibull"
    wanted: ClassVar[str] = (
        "times above 0, with an event of 1 (seen) or 0 (censored); recode a status of 1/2 as status − 1"
    )
    role: ClassVar[str | None] = "event"
    ratio: ClassVar[str | None] = "time_ratio"
    is_censored: ClassVar[bool] = True
    levels_off: ClassVar[bool] = True

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(())}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"shape": np.exp(-theta["log_scale"])}

    def link(self, y: Any, column: Any) -> Any:
        return np.log(y)

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_positive(y) & ((column == 0) | (column == 1))

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        z = (jnp.log(y) - outputs) * jnp.exp(-theta["log_scale"])
        return jnp.exp(z) + column * (theta["log_scale"] + jnp.log(y) - z)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().Weibull(jnp.exp(outputs), jnp.exp(-theta["log_scale"]), validate_args=False)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        return -np.expm1(-((np.maximum(y, 0) * np.exp(-outputs)) ** np.exp(-theta["log_scale"])))
