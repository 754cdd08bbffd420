"""The Jensen gap and the variance of per-example losses."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import check_range
from jgprior.errors import InputError
from jgprior.regularizers._grouping import Groups
from jgprior.regularizers._weighting import (
    Axis,
    Losses,
    Shares,
    aligned,
    average,
    deviations,
    prepare,
    rough_mean,
    smallest,
)

LARGE_EXPONENT = 20.0
"""Past this λ(L − min ℓ), exponents are measured from the smallest loss so that none overflows."""
_SERIES_RADIUS = 0.35
_TINY_LAM = 1e-12


def exp_remainder(u: Float[Array, "..."]) -> Float[Array, "..."]:
    """exp(u) − 1 − u, accurate near zero."""
    near = jnp.abs(u) < _SERIES_RADIUS
    small = jnp.clip(u, -2 * _SERIES_RADIUS, 2 * _SERIES_RADIUS)  # a `where` would store an array of zeros
    order = 14 if u.dtype == jnp.float64 else 7
    series: Any = 1 / math.factorial(order)
    for power in range(order - 1, 1, -1):
        series = series * small + 1 / math.factorial(power)
    return jnp.where(near, series * small * small, jnp.exp(u) - 1 - u)


class _Terms(NamedTuple):
    gap: Losses
    distance: Losses  # from each loss to the pivot: L, or min ℓ where `large`
    terms: Losses
    mean: Losses
    large: Array


def _terms(losses: Losses, lam: Losses, shares: Shares) -> _Terms:
    lowest = jax.lax.stop_gradient(smallest(losses, shares))
    centre = rough_mean(losses, shares, lowest)
    residue = jnp.where(jnp.isinf(centre), 0, average(losses - centre, shares))
    top = lam * (centre - lowest + residue)
    large = top > LARGE_EXPONENT
    distance = (jnp.where(large, lowest, centre) - losses) + jnp.where(large, 0, residue)
    u = lam * distance
    if shares is not None:
        u = jnp.minimum(u, 2 * LARGE_EXPONENT)  # only an example of weight zero can lie beyond
    terms = jnp.where(large, jnp.exp(u), exp_remainder(u))
    mean = average(terms, shares)
    gap = jnp.where(large, top + jnp.log(jnp.where(large, mean, 1)), jnp.log1p(mean))
    return _Terms(gap, distance, terms, mean, large)


@jax.custom_jvp
def gap_of(losses: Losses, lam: Losses, shares: Shares) -> Losses:
    """J along the last axis, which is kept, for λ ≥ 0."""
    return _terms(losses, lam, shares).gap


def _gap_jvp(primals: Any, tangents: Any) -> tuple[Losses, Losses]:
    losses, lam, shares = primals
    d_losses, d_lam, d_shares = tangents
    gap, distance, terms, mean, large = _terms(losses, lam, shares)
    u = lam * distance
    inverse = 1 / jnp.where(large, mean, 1 + mean)
    excess = (jnp.where(large, terms, terms + u) - mean) * inverse  # expm1(λ(L − ℓ) − J)
    d_gap = jnp.zeros_like(gap)
    if not isinstance(d_losses, SymbolicZero):
        d_gap -= lam * average(excess * d_losses, shares)
    if not isinstance(d_lam, SymbolicZero):
        d_gap += d_lam * average(excess * distance, shares)
    if shares is not None and not isinstance(d_shares, SymbolicZero):
        d_gap += average(jnp.where(large, excess - u, (terms - mean - u * mean) * inverse), d_shares)
    return gap, d_gap


gap_of.defjvp(_gap_jvp, symbolic_zeros=True)


def _units(
    losses: Any, groups: Any, num_groups: int | None, axis: Axis, weights: Any, where: Any
) -> tuple[Any, Shares]:
    """The losses whose variation is measured: the examples', or the groups' means."""
    values, shares = prepare(losses, axis, weights, where)
    if groups is None:
        if num_groups is not None:
            raise InputError("`num_groups` needs `groups`, each example's id. Give both, or neither.")
        return values, shares
    return _group_means(
        Groups.checked(aligned("groups", groups, jnp.shape(losses), axis), num_groups, shares), values, shares
    )


_group_means = jax.jit(Groups.means)


def jensen_gap(
    losses: ArrayLike,
    lam: ArrayLike = 1.0,
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
    *,
    axis: Axis = -1,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    per_lam: bool = False,
) -> Float[Array, "..."]:
    """The Jensen gap J = ln mean exp(λ·(L − ℓ)), where L = mean ℓ. It is never negative.

    J of a minibatch is biased low; `JensenGap.minibatch` is the unbiased form.

    Args:
        losses: Per-example negative log-likelihoods. Half precision is accumulated in float32.
        lam: λ. It may be traced, and broadcasts against the result. A negative one looks at the highest losses:
            L + J/|λ| tends to their maximum.
        groups: Each example's group, from 0. J is then across the groups' mean losses, each group with rows counting
            once. Fewer than two, or an id out of range, is an error; or under `jit`, NaN.
        num_groups: The ids lie below it. It saves a sort.
        axis: The axis or axes of the examples. On losses of shape (batch, time), the default gives each sequence a J
            of its own tokens. None makes every token an example, as `RunningGap` does. For the sequence as the
            example, sum over time first.
        weights: Non-negative, shaped like `losses` or one per example. They need not sum to one.
        where: Which entries count. The others may hold NaN. With none left, J is 0.
        per_lam: Return J/λ, the term of the training objective L + J/λ, continued to λ = 0.

    >>> round(float(jensen_gap(jnp.array([0.0, 2.0]))), 5)  # ln cosh 1
    0.43378
    >>> round(float(jensen_gap(jnp.array([0.0, 1.0, 3.0]), -1.0, groups=jnp.array([0, 1, 1]))), 5)
    0.43378
    """
    check_range("lam", lam, -math.inf)
    values, shares = _units(losses, groups, num_groups, axis, weights, where)
    return _jensen_gap(values, jnp.asarray(lam, values.dtype)[..., None], shares, per_lam)


@jax.jit(static_argnums=3)
def _jensen_gap(losses: Losses, lam: Losses, shares: Shares, per_lam: bool) -> Losses:
    sign = jnp.where(lam < 0, -1, 1).astype(lam.dtype)  # J(ℓ, λ) = J(−ℓ, −λ)
    gap = gap_of(sign * losses, sign * lam, shares)
    if per_lam:
        tiny = jnp.abs(lam) < _TINY_LAM
        limit = jnp.where(tiny, lam * average(deviations(losses, shares) ** 2, shares) / 2, 0)
        gap = jnp.where(tiny, limit, gap / jnp.where(tiny, 1, lam))
    return gap[..., 0]


def loss_variance(
    losses: ArrayLike,
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
    *,
    axis: Axis = -1,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """Var ℓ = mean (ℓ − L)², dividing by N. To second order, J = λ²/2 · Var ℓ. Arguments as in `jensen_gap`.

    Across `groups` it is the penalty of V-REx (Krueger et al. 2021).

    >>> float(loss_variance(jnp.array([0.0, 2.0])))
    1.0
    """
    values, shares = _units(losses, groups, num_groups, axis, weights, where)
    return average(deviations(values, shares) ** 2, shares)[..., 0]
