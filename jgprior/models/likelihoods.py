"""How a model's outputs become a distribution of the label."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jgprior._core.checks import is_concrete
from jgprior._core.types import Scalar, Theta
from jgprior.errors import InputError

Outputs = Float[Array, "..."]
Labels = Shaped[Array, "_"]


def distributions() -> Any:
    """NumPyro's distributions, imported on first use: fitting alone does not need them."""
    import numpyro.distributions

    return numpyro.distributions


@jax.custom_jvp
def _softplus(z: Outputs) -> Outputs:
    """ln(1 + eᶻ). It is most of the cost of logistic regression, and XLA's `log1p` is slow on a CPU."""
    tail = jnp.exp(-jnp.abs(z))
    if z.dtype != jnp.float32:
        return jnp.maximum(z, 0) + jnp.log1p(tail)
    ratio = tail / (2 + tail)  # at most 1/3, and ln(1 + tail) = 2·artanh(ratio)
    series: Any = 0
    for power in (13, 11, 9, 7, 5, 3, 1):
        series = series * ratio**2 + 2 / power
    return jnp.maximum(z, 0) + series * ratio


_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


class Gaussian(eqx.Module):
    """y ~ N(output, σ²). σ is `noise_scale`, or exp(θ["log_scale"]) if that is None."""

    noise_scale: Scalar | None

    def parameters(self) -> dict[str, Any]:
        return {"log_scale": jnp.zeros(())} if self.noise_scale is None else {}

    def log_scale(self, theta: Theta) -> Scalar:
        return theta["log_scale"] if self.noise_scale is None else jnp.log(self.noise_scale)

    def check_labels(self, y: Any) -> None:
        if is_concrete(y) and not np.isfinite(np.asarray(y)).all():
            row = np.flatnonzero(~np.isfinite(np.asarray(y)))[0]
            raise InputError(f"y is {y[row]} in row {row}. Drop the row, or mask it with `where`.")

    def loss(self, theta: Theta, mean: Outputs, y: Labels) -> Outputs:
        log_scale = self.log_scale(theta)
        return 0.5 * ((y - mean) * jnp.exp(-log_scale)) ** 2 + log_scale + 0.5 * math.log(2 * math.pi)

    def distribution(self, theta: Theta, mean: Outputs) -> Any:
        return distributions().Normal(mean, jnp.exp(self.log_scale(theta)), validate_args=False)


class Classes(eqx.Module):
    """y in 0 … K − 1, from K logits, or from the log-odds of class 1 alone."""

    num_classes: int = eqx.field(static=True)

    def parameters(self) -> dict[str, Any]:
        return {}

    def _is_valid(self, y: Any) -> Any:
        return (y >= 0) & (y < self.num_classes) & (y == y.round())

    def check_labels(self, y: Any) -> None:
        if is_concrete(y) and not (valid := self._is_valid(np.asarray(y, float))).all():
            row = np.flatnonzero(~valid)[0]
            raise InputError(
                f"Labels must be whole numbers from 0 to {self.num_classes - 1}, but row {row} has {y[row]}. "
                "Recode them; for labels of ±1, use (y + 1) // 2."
            )

    def loss(self, theta: Theta, logits: Outputs, y: Labels) -> Outputs:
        label = y.astype(jnp.promote_types(logits.dtype, jnp.float32))
        # A traced label cannot raise. NaN keeps it from being quietly clamped.
        label = jnp.where(self._is_valid(label), label, jnp.nan)
        if logits.ndim == 1:
            return _softplus((1 - 2 * label) * logits)
        chosen = jnp.where(label[:, None] == jnp.arange(self.num_classes), jax.nn.log_softmax(logits), 0)
        return 0 * label - chosen.sum(-1)

    def distribution(self, theta: Theta, logits: Outputs) -> Any:
        family = distributions().BernoulliLogits if logits.ndim == 1 else distributions().CategoricalLogits
        return family(logits, validate_args=False)
