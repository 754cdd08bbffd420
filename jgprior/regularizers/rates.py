"""The rate function of the losses, and its inverse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import check_range
from jgprior._core.types import Scalar, Vector
from jgprior.regularizers._weighting import Axis, prepare, smallest
from jgprior.regularizers.statistics import LARGE_EXPONENT, gap_of

_LOG_LAM_RANGE = 30.0


def rate_function(
    losses: ArrayLike,
    a: ArrayLike,
    *,
    axis: Axis = -1,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """I(a) = sup over λ > 0 of λa − J(λ), so that P(L − L̂ ≥ a) ≤ exp(−n·I(a)) (Chernoff's bound).

    It is 0 for a ≤ 0 and infinite for a > L − min ℓ. `a` broadcasts against the result; the other
    arguments are as in `jensen_gap`.

    >>> round(float(rate_function(jnp.array([0.0, 1.0]), 0.25)), 4)  # kl(1/4 ‖ 1/2)
    0.1308
    """
    return _over_slices(_rate, *prepare(losses, axis, weights, where), jnp.asarray(a))


def inverse_rate(
    losses: ArrayLike,
    s: ArrayLike,
    *,
    axis: Axis = -1,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """I⁻¹(s) = inf over λ > 0 of (J(λ) + s)/λ: at s = ln(1/δ)/n, a bound on L − L̂ for one fixed θ.

    It never exceeds L − min ℓ. `s` broadcasts against the result; the rest is as in `jensen_gap`.

    >>> round(float(inverse_rate(jnp.array([0.0, 1.0]), 0.1308)), 3)
    0.25
    """
    check_range("s", jnp.minimum(s, 1))
    return _over_slices(_inverse_rate, *prepare(losses, axis, weights, where), jnp.asarray(s))


@jax.jit(static_argnums=0)
def _over_slices(fn: Callable[..., Scalar], losses: Any, shares: Any, level: Any) -> Float[Array, "..."]:
    excess = losses - smallest(losses, shares)
    shares = jnp.full(losses.shape[-1], 1 / losses.shape[-1], losses.dtype) if shares is None else shares
    excess = jnp.where((shares == 0) & (excess < 0), 0, excess)
    result = jnp.vectorize(fn, signature="(n),(n),()->()")(excess, shares, level.astype(losses.dtype))
    return jnp.where(jnp.isnan(losses).any(-1) | jnp.isnan(level), jnp.nan, result)


def _legendre(scaled: Vector, shares: Vector, level: Scalar, lam: Scalar) -> Scalar:
    """λ·level − J(λ) for losses with minimum 0 and mean 1, in whichever form does not cancel."""
    far = lam * (level - 1) - jnp.log(jnp.sum(shares * jnp.exp(-lam * scaled)))
    return jnp.where(lam > LARGE_EXPONENT, far, lam * level - gap_of(scaled, lam, shares)[0])


def _maximise(objective: Callable[..., Scalar], *arguments: Any) -> Scalar:
    """The maximum over λ of a unimodal objective, with the right first and second derivatives."""
    frozen = jax.lax.stop_gradient(arguments)

    def derivative(log_lam: Scalar, arguments: Any) -> Scalar:
        return jax.jvp(lambda t: objective(*arguments, jnp.exp(t)), (log_lam,), (jnp.ones_like(log_lam),))[1]

    def bisect(_: Any, state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        middle, step = state
        return middle + jnp.where(derivative(middle, frozen) > 0, step, -step), step / 2

    zero = jnp.zeros((), frozen[0].dtype)
    best, _ = jax.lax.fori_loop(0, jnp.finfo(zero.dtype).nmant + 4, bisect, (zero, zero + _LOG_LAM_RANGE / 2))
    # A Newton step of length zero carries the derivative of the maximiser, which Hessians need.
    residual = derivative(best, arguments)
    curvature = jax.grad(derivative)(best, frozen)
    inverse = jnp.where(curvature < -1e-25, 1 / curvature, 0)
    return objective(*arguments, jnp.exp(best - (residual - jax.lax.stop_gradient(residual)) * inverse))


def _normalised(excess: Vector, shares: Vector) -> tuple[Scalar, Scalar, Vector, Scalar]:
    top = jnp.sum(shares * excess)
    unit = jnp.where(top > 0, top, 1)
    return top, unit, excess / unit, -jnp.log(jnp.sum(jnp.where(excess == 0, shares, 0)))


def _rate(excess: Vector, shares: Vector, a: Scalar) -> Scalar:
    top, unit, scaled, ceiling = _normalised(excess, shares)
    inside = (a > 0) & (a < top)
    rate = _maximise(_legendre, scaled, shares, jnp.where(inside, a, unit / 2) / unit)
    outside = jnp.where(a > top * (1 + 4 * jnp.finfo(top.dtype).eps), jnp.inf, jnp.where(a > 0, ceiling, 0))
    return jnp.where(inside, rate, outside)


def _negated_bound(scaled: Vector, shares: Vector, s: Scalar, lam: Scalar, *, origin: Any) -> Scalar:
    return (_legendre(scaled, shares, origin, lam) - s) / lam


def _inverse_rate(excess: Vector, shares: Vector, s: Scalar) -> Scalar:
    top, _, scaled, ceiling = _normalised(excess, shares)
    inside = (s > 0) & (s < ceiling) & (top > 0)
    # The objective is measured from the nearer end of [0, 1], so that its derivative keeps its digits.
    origin = (s > ceiling / 2).astype(s.dtype)
    best = _maximise(partial(_negated_bound, origin=origin), scaled, shares, jnp.where(inside, s, 0.1))
    return jnp.where(inside, top * (origin - best), jnp.where(s > 0, top, jnp.where(s < 0, jnp.nan, 0)))
