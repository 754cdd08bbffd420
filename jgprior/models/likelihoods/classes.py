"""Unordered classes."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.checks import check_counts
from jgprior._core.types import Theta
from jgprior.models.likelihoods.base import (
    Labels,
    Likelihood,
    Outputs,
    distributions,
    is_count,
    softplus,
)


class Classes(Likelihood):
    """y in 0 … K − 1, from K logits; or, with `log_odds`, y in 0 and 1 from the log-odds of class 1 alone."""

    num_classes: int = eqx.field(static=True)
    log_odds: bool = eqx.field(static=True, default=False, kw_only=True)

    name: ClassVar[str] = "classes"
    ratio: ClassVar[str | None] = "odds_ratio"
    has_classes: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = True
    levels_off: ClassVar[bool] = True
    is_convex: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_counts(2, num_classes=self.num_classes)

    @classmethod
    def of_table(cls, num_classes: int | None, has_column: bool) -> Likelihood:
        return cls(num_classes or 0, log_odds=num_classes == 2)

    @property
    def wanted(self) -> str:  # type: ignore[override]
        return f"whole numbers from 0 to {self.num_classes - 1} (for labels of ±1, use (y + 1) // 2)"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return () if self.log_odds else (self.num_classes,)

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_count(y) & (y < self.num_classes)

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        if outputs.ndim == y.ndim:
            return softplus((1 - 2 * y) * outputs)
        return -jnp.where(y[..., None] == jnp.arange(self.num_classes), jax.nn.log_softmax(outputs), 0).sum(-1)

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        family = distributions().BernoulliLogits if outputs.ndim == 1 else distributions().CategoricalLogits
        return family(outputs, validate_args=False)

    def probabilities(self, theta: Theta, outputs: Outputs) -> Outputs:
        return jax.nn.sigmoid(jnp.stack([-outputs, outputs], -1)) if self.log_odds else jax.nn.softmax(outputs)
