"""Ordered classes, such as ratings."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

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


class Ordinal(Likelihood):
    """The cumulative logit: P(y ≤ k) = sigmoid(cₖ − output), for y in 0 … K − 1.

    c₀ is 0, because the model's intercept stands for it, and θ["log_gaps"] holds ln(cₖ − cₖ₋₁).
    """

    num_classes: int = eqx.field(static=True)

    name: ClassVar[str] = "ordinal"
    ratio: ClassVar[str | None] = "odds_ratio"
    has_classes: ClassVar[bool] = True
    is_ordered: ClassVar[bool] = True
    is_discrete: ClassVar[bool] = True
    levels_off: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_counts(2, num_classes=self.num_classes)

    @classmethod
    def of_table(cls, num_classes: int | None, has_column: bool) -> Likelihood:
        return cls(num_classes or 0)

    @property
    def wanted(self) -> str:  # type: ignore[override]
        return f"whole numbers from 0 to {self.num_classes - 1}"

    def parameters(self) -> dict[str, Any]:
        return {"log_gaps": np.zeros(self.num_classes - 2)} if self.num_classes > 2 else {}

    def is_valid(self, y: Any, column: Any) -> Any:
        return is_count(y) & (y < self.num_classes)

    def _log_probabilities(self, theta: Theta, outputs: Outputs, y: Labels) -> Outputs:
        """σ(a) − σ(b) = σ(a)·σ(−b)·(1 − exp(b − a)), which does not cancel in the tails."""
        gaps = jnp.exp(theta["log_gaps"]) if self.num_classes > 2 else jnp.zeros(0, outputs.dtype)
        inner = jnp.arange(1, self.num_classes - 1)
        lower, width = (jnp.where(chosen, gaps, 0).sum(-1) for chosen in (inner < y[..., None], inner == y[..., None]))
        has_lower, has_upper = y > 0, y < self.num_classes - 1
        between = jnp.log(-jnp.expm1(-jnp.where(has_lower & has_upper, width, 1)))
        return (
            jnp.where(has_lower & has_upper, between, 0)
            - jnp.where(has_upper, softplus(outputs - lower - width), 0)
            - jnp.where(has_lower, softplus(lower - outputs), 0)
        )

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        return -self._log_probabilities(theta, outputs, y)

    def probabilities(self, theta: Theta, outputs: Outputs) -> Outputs:
        return jnp.exp(self._log_probabilities(theta, outputs[..., None], jnp.arange(self.num_classes)))

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        logits = self._log_probabilities(theta, outputs[..., None], jnp.arange(self.num_classes))
        return distributions().CategoricalLogits(logits, validate_args=False)
