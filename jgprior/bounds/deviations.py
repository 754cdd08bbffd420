"""Bounds on L − L̂: for one θ, and for θ drawn from the prior."""

from typing import Any

import jax
import jax.numpy as jnp

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, checked_scalar
from jgprior._core.precision import precisely
from jgprior._core.types import Batch, Key, LossFn, Number, Theta
from jgprior.bounds.kinds import Bound, Kind, positive
from jgprior.bounds.kl import confidence_cost
from jgprior.bounds.overfitting import estimate_overfitting
from jgprior.inference.annealing import Annealing
from jgprior.inference.marginal import DEFAULT_EFFORT
from jgprior.models.simulators import Simulator, gap_under
from jgprior.priors import Prior
from jgprior.regularizers import JensenGap, inverse_rate


def _kind(is_true: bool, saw_data: bool) -> Kind:
    return "objective" if saw_data else "bound" if is_true else "estimate"


@precisely
def deviation_bound(
    loss_fn: LossFn,
    theta: Theta,
    reference: Batch | Simulator,
    n: int,
    lam: Number | None = None,
    *,
    delta: float = defaults.DELTA,
    choices: int = 1,
    saw_data: bool = False,
) -> Bound:
    """For one θ fixed without the data, with probability 1 − δ: L − L̂ ≤ J/λ + ln(1/δ)/(λn).

    With `lam=None` it takes its best λ. That is free, because the best λ does not depend on the data.

    Args:
        choices: How many θ this one was picked from.
        saw_data: Set it if θ was fitted to the data; the result is then only an `objective`.
    """
    check_counts(n=n)
    level, kind = confidence_cost(delta, choices) / n, _kind(isinstance(reference, Simulator), saw_data)
    terms: dict[str, Any]
    if lam is not None:
        lam = positive(checked_scalar("lam", lam, positive=True))
        terms = {"jensen_gap": gap_under(reference, loss_fn, lam)(theta) / lam, "confidence": level / lam}
        return Bound(terms, jnp.zeros(()), kind, delta, ())
    penalty = gap_under(reference, loss_fn, 1.0)
    gap = getattr(penalty, "gap", penalty)
    if isinstance(gap, JensenGap) and not gap.rows.is_stream:
        terms = {"inverse_rate": inverse_rate(gap.rows.losses(gap.loss_fn, theta), level, weights=gap.rows.weights)}
    else:  # any λ gives a true bound, so a fine grid errs only upward
        at = lambda lam: (gap_under(reference, loss_fn, lam)(theta) + level) / lam
        terms = {"inverse_rate": jax.vmap(at)(jnp.logspace(-6, 6, 2401)).min()}
    return Bound(terms, jnp.zeros(()), kind, delta, ())


@precisely
def prior_deviation_bound(
    key: Key,
    loss_fn: LossFn,
    prior: Prior,
    reference: Batch | Simulator,
    n: int,
    lam: Number = 1.0,
    *,
    delta: float = defaults.DELTA,
    choices: int = 1,
    saw_data: bool = False,
    effort: Annealing = DEFAULT_EFFORT,
) -> Bound:
    """With probability 1 − δ over θ ~ prior and the data together: L − L̂ ≤ (R + ln(1/δ))/(λn)."""
    check_counts(n=n)
    lam, cost = positive(checked_scalar("lam", lam, positive=True)), confidence_cost(delta, choices)
    term = estimate_overfitting(key, prior, gap_under(reference, loss_fn, lam), n, effort)
    terms = {"overfitting": term.value / (lam * n), "confidence": cost / (lam * n)}
    kind = _kind(isinstance(reference, Simulator) and term.exact, saw_data)
    return Bound(terms, term.stderr / (lam * n), kind, delta, (term,)).reported()
