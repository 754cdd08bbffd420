"""Normal noise, of an unknown size or of a known one."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import checked_scalar
from jgprior._core.types import Number, Scalar, Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Likelihood,
    Outputs,
    distributions,
    is_positive,
    special,
)


class Normal(Likelihood):
    """y ~ N(output, σ²). σ is `noise_scale`, or exp(θ["log_scale"]) if that is None."""

    noise_scale: Scalar | None

    name: ClassVar[str] = "normal"
    wanted: ClassVar[str] = "finite numbers"
    role: ClassVar[str | None] = "stderr"
    is_location: ClassVar[bool] = True
    is_normal: ClassVar[bool] = True
    prior_scale: ClassVar[float] = 10.0

    def __init__(self, noise_scale: Number | None = None) -> None:
        self.noise_scale = None if noise_scale is None else checked_scalar("noise_scale", noise_scale, positive=True)

    @classmethod
    def of_table(cls, num_classes: int | None, has_column: bool) -> Likelihood:
        return KnownError() if has_column else cls()

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return self.noise_scale is not None

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": np.zeros(())} if self.noise_scale is None else {}

    def readable(self, theta: Theta) -> dict[str, Any]:
        return {"noise sd": np.exp(theta["log_scale"])} if self.noise_scale is None else {}

    def log_scale(self, theta: Theta) -> Any:
        return theta["log_scale"] if self.noise_scale is None else jnp.log(self.noise_scale)

    def link(self, y: Any, column: Any) -> Any:
        return y

    def is_valid(self, y: Any, column: Any) -> Any:
        return (abs(y) < np.inf) & is_positive(column)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        log_scale = self.log_scale(theta) + jnp.log(column)
        return 0.5 * ((y - outputs) * jnp.exp(-log_scale)) ** 2 + log_scale + 0.5 * math.log(2 * math.pi)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return distributions().Normal(outputs, column * jnp.exp(self.log_scale(theta)), validate_args=False)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        return outputs, jnp.zeros_like(outputs) + (column * jnp.exp(self.log_scale(theta))) ** 2

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        scale = np.exp(theta["log_scale"]) if self.noise_scale is None else np.asarray(self.noise_scale)
        return special().ndtr((y - outputs) / (scale * column))


class KnownError(Normal):
    """y ~ N(output, stderr²), for rows that are estimates. The last column of x holds the standard errors."""

    wanted: ClassVar[str] = "finite numbers, with a standard error above 0"

    def __init__(self) -> None:
        super().__init__(1.0)
        self.has_column = True


class VaryingNormal(Likelihood):
    """y ~ N(first output, σ²), where ln σ is θ["log_scale"] plus the second output."""

    name: ClassVar[str] = "normal"
    wanted: ClassVar[str] = Normal.wanted
    is_location: ClassVar[bool] = True
    prior_scale: ClassVar[float] = Normal.prior_scale

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (2,)

    def parameters(self) -> dict[str, Any]:
        return Normal().parameters()

    def is_valid(self, y: Any, column: Any) -> Any:
        return Normal().is_valid(y, column)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        return Normal().loss(*_mean_and_noise(theta, outputs), y, column)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        return Normal().distribution(*_mean_and_noise(theta, outputs), column)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        return Normal().cdf(*_mean_and_noise(theta, outputs), y, column)


def _mean_and_noise(theta: Theta, outputs: Any) -> tuple[Theta, Any]:
    return {"log_scale": theta["log_scale"] + outputs[..., 1]}, outputs[..., 0]
