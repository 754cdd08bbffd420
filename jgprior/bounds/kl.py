"""The PAC-Bayes-kl bound and its parts. Each rounds upward."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import as_float, check_counts, check_range
from jgprior._core.trees import flatten
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.priors import MultivariateNormal, Normal
from jgprior.priors.independent import check_like
from jgprior.regularizers.statistics import exp_remainder

Values = Float[Array, "..."]


def _log_ratios(q: Values, p: Values) -> tuple[Values, Values]:
    """ln(p/q) and ln((1 − p)/(1 − q)), for 0 < q ≤ p < 1."""
    gap = p - q
    rest = jnp.where(2 * gap < 1 - q, jnp.log1p(-gap / (1 - q)), jnp.log((1 - p) / (1 - q)))
    return jnp.log1p(gap / q), rest


def _binary_kl(q: Values, p: Values) -> Values:
    """kl(q ‖ p) as a sum of two non-negative terms, so that nothing cancels when p is near q."""
    up, down = _log_ratios(q, p)
    return jnp.where(up < 1, q * exp_remainder(up), p - q - q * up) + (1 - q) * exp_remainder(down)


def _floored(q: Values) -> Values:
    return jnp.maximum(q, jnp.finfo(q.dtype).tiny ** 0.8)


@jax.custom_jvp
def _kl_inverse(q: Values, budget: Values) -> Values:
    info = jnp.finfo(q.dtype)
    integers, low = jnp.dtype(f"int{info.bits}"), _floored(q)
    as_number = lambda bits: jax.lax.bitcast_convert_type(bits, q.dtype)

    # Positive floats are ordered as their bits are, so bisecting the bits ends on two neighbouring floats.
    def bisect(_: Any, ends: tuple[Any, Any]) -> tuple[Any, Any]:
        middle = ends[0] + (ends[1] - ends[0]) // 2
        beyond = _binary_kl(low, as_number(middle)) > budget * (1 + 64 * info.eps)
        return jnp.where(beyond, ends[0], middle), jnp.where(beyond, middle, ends[1])

    ends = tuple(jax.lax.bitcast_convert_type(end, integers) for end in (low, jnp.ones_like(q)))
    p = jnp.minimum(as_number(jax.lax.fori_loop(0, info.bits, bisect, ends)[1]) * (1 + info.eps), 1)
    return jnp.where((q >= 0) & (q <= 1) & (budget >= 0), jnp.where(q + budget == 0, 0, p), jnp.nan)


@_kl_inverse.defjvp
def _kl_inverse_jvp(primals: Any, tangents: Any) -> tuple[Values, Values]:
    p, q = _kl_inverse(*primals), _floored(primals[0])
    inside = (p < 1) & (p > q)
    safe_q, safe_p = jnp.where(inside, q, 0.25), jnp.where(inside, p, 0.5)
    up, down = _log_ratios(safe_q, safe_p)
    derivative = jnp.where(inside, safe_p * (1 - safe_p) / (safe_p - safe_q), 0)
    return p, derivative * ((up - down) * tangents[0] + tangents[1])


_compiled_kl_inverse = jax.jit(_kl_inverse)


def kl_inverse(q: ArrayLike, budget: ArrayLike) -> Values:
    """The largest p with kl(q ‖ p) ≤ budget, rounded up. It is differentiable, with finite derivatives at the edges.

    >>> round(float(kl_inverse(0.0, 1.0)), 4)  # 1 − 1/e
    0.6321
    """
    check_range("q", q, 0, 1)
    check_range("budget", jnp.minimum(budget, 1))
    q, budget = as_float(q), as_float(budget)
    dtype = jnp.promote_types(jnp.result_type(q, budget), jnp.float32)
    return _compiled_kl_inverse(*jnp.broadcast_arrays(q.astype(dtype), budget.astype(dtype)))


def confidence_cost(delta: ArrayLike, choices: int) -> Values:
    """ln(choices/δ): the price of failing with probability δ at most, whichever of the choices is made."""
    check_range("delta", delta, 0, 1, open_ends=True)
    check_counts(choices=choices)
    return jnp.log(float(choices)) - jnp.log(as_float(delta))


def pac_bayes_kl(
    empirical_risk: ArrayLike, kl: ArrayLike, m: ArrayLike, delta: ArrayLike, *, choices: int = 1
) -> Values:
    """With probability 1 − δ, E_q risk ≤ kl⁻¹(E_q empirical risk, (KL(q‖prior) + ln(2√m/δ))/m).

    Seeger (2002) and Maurer (2004). The loss must lie in [0, 1], and the prior must not have seen the m rows.
    `choices` counts the priors that were tried.

    >>> round(float(pac_bayes_kl(0.1, 5.0, 1000, 0.05)), 4)
    0.1531
    """
    check_range("empirical_risk", empirical_risk, 0, 1)
    check_range("kl", jnp.minimum(kl, 1))
    check_range("m", m, 1)
    m, kl = as_float(m), as_float(kl)
    return kl_inverse(
        empirical_risk,
        (jnp.where(kl < 0, jnp.nan, kl) + jnp.log(2 * jnp.sqrt(m)) + confidence_cost(delta, choices)) / m,
    )


def catoni(
    empirical_risk: ArrayLike, kl: ArrayLike, m: ArrayLike, delta: ArrayLike, rate: ArrayLike, *, choices: int = 1
) -> Values:
    """With probability 1 − δ, E_q risk ≤ (1 − exp(−C·r̂ − (KL + ln(1/δ))/m)) / (1 − exp(−C)), where C is `rate`.

    Catoni (2007). C = λ/m must be fixed without the m rows. At its best value, this is `pac_bayes_kl` without
    the ln 2√m.

    >>> round(float(catoni(0.1, 5.0, 1000, 0.05, 0.4)), 4)
    0.1421
    """
    check_range("empirical_risk", empirical_risk, 0, 1)
    check_range("rate", rate, open_ends=True)
    exponent = as_float(rate) * empirical_risk + (kl + confidence_cost(delta, choices)) / m
    rounded_up = 1 + 16 * jnp.finfo(exponent.dtype).eps
    return jnp.minimum(jnp.expm1(-exponent) / jnp.expm1(-as_float(rate)) * rounded_up, 1)


def holdout_bound(num_errors: int, m: int, delta: float) -> float:
    """The exact binomial (Clopper–Pearson) bound on the error of a classifier that never saw the m rows.

    >>> round(holdout_bound(0, 100, 0.05), 4)  # 1 − δ^(1/m)
    0.0295
    """
    from scipy.special import betainccinv

    check_range("num_errors", num_errors, 0, m)
    check_range("delta", delta, 0, 1, open_ends=True)
    return 1.0 if num_errors == m else min(1.0, float(betainccinv(num_errors + 1, m - num_errors, delta)) * (1 + 1e-12))


def gaussian_kl(q: Normal | MultivariateNormal, p: Normal | MultivariateNormal) -> Scalar:
    """KL(q ‖ p), exactly.

    >>> float(gaussian_kl(Normal(jnp.ones(1), 1.0), Normal(jnp.zeros(1), 1.0)))
    0.5
    """
    if not all(isinstance(each, Normal | MultivariateNormal) for each in (q, p)):
        raise InputError("An exact KL needs two Gaussians: priors.Normal or priors.MultivariateNormal.")
    if isinstance(q, Normal) and isinstance(p, Normal):
        (q_loc, q_scale), (p_loc, p_scale) = q.flat_parameters(), p.flat_parameters(q.loc)
        return jnp.sum(((q_loc - p_loc) / p_scale) ** 2 + exp_remainder(2 * jnp.log(q_scale / p_scale))) / 2
    check_like(q.loc, p.loc)
    q_root, p_root = (
        each.root if isinstance(each, MultivariateNormal) else jnp.diag(1 / each.flat_parameters()[1])
        for each in (q, p)
    )
    ratio = jax.scipy.linalg.solve_triangular(q_root.T, p_root.T, lower=True)
    shift = p_root @ (flatten(q.loc) - flatten(p.loc))
    return (shift @ shift + jnp.sum(jnp.tril(ratio, -1) ** 2) + exp_remainder(jnp.log(jnp.diag(ratio) ** 2)).sum()) / 2
