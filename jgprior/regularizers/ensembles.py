"""The diversity of an ensemble: a variance over θ, where the Jensen gap is one over data."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior.errors import InputError
from jgprior.regularizers._weighting import at_least_float32

_SERIES_RADIUS = 0.25


def _tight_factor(ratio: Float[Array, "..."]) -> Float[Array, "..."]:
    """h(r) = ln r/(1 − r)² + 1/(r(1 − r)). With u = 1 − r that is Σ uᵏ·(k + 1)/(k + 2), which does not cancel."""
    near = 1 - ratio < _SERIES_RADIUS
    series: Any = 0
    for power in reversed(range(28 if ratio.dtype == jnp.float64 else 13)):
        series = series * (1 - ratio) + (power + 1) / (power + 2)
    far = jnp.where(near, 0.5, ratio)
    return jnp.where(near, series, jnp.log(far) / (1 - far) ** 2 + 1 / (far * (1 - far)))


def diversity(losses: ArrayLike, *, axis: int = 0, tight: bool = False) -> Float[Array, "..."]:
    """Var p / (2·max p²) for each example, where p = exp(−ℓ) varies over the members along `axis`.

    The loss of the model average is at most the members' mean loss minus this term (PAC²; Masegosa 2020).
    No gradient flows through the maximum.

    Args:
        tight: Use PAC²_T, which replaces the factor ½ by a larger one that also has no gradient.

    >>> round(float(diversity(jnp.array([0.0, jnp.inf]))), 4)  # likelihoods 1 and 0
    0.125
    """
    losses = at_least_float32(losses)
    if losses.ndim == 0 or losses.size == 0:
        raise InputError(f"`losses` needs one loss per member, but has shape {losses.shape}. Do not average it.")
    # p/max p − 1, which stays accurate when the members nearly agree.
    shortfall = jnp.expm1(jax.lax.stop_gradient(losses.min(axis, keepdims=True)) - losses)
    factor = _tight_factor(jax.lax.stop_gradient(1 + shortfall.mean(axis))) if tight else 0.5
    return factor * shortfall.var(axis)
