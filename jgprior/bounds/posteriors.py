"""Bounds on CE, the true loss of a generalized posterior's model average."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior import _defaults as defaults
from jgprior._core.batches import Rows
from jgprior._core.checks import check_counts, check_range, checked_scalar, is_concrete, known_equal
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import ravel, take_sample
from jgprior._core.types import Batch, Key, LossFn, Number, Scalar
from jgprior.bounds.kinds import Bound, Kind, positive, reuses_rows
from jgprior.bounds.kl import confidence_cost, gaussian_kl
from jgprior.bounds.overfitting import OverfittingTerm, estimate_overfitting, is_same
from jgprior.errors import InputError
from jgprior.inference import Annealing, Posterior
from jgprior.inference.annealing import AnnealingRun
from jgprior.inference.marginal import (
    DEFAULT_EFFORT,
    LogMarginal,
    divide,
    log_normaliser,
    unnormalised_marginal,
)
from jgprior.inference.method import Checked
from jgprior.models.simulators import SimulatedGap, Simulator, draw_rows, gap_under
from jgprior.priors import Discrete, MultivariateNormal, Normal, Prior, Tilted
from jgprior.priors.tilted import tilts, untilted
from jgprior.regularizers import JensenGap, Regularizer, map_samples

_DRAWS_FOR_TRUE_LOSS = 128


def _check_plain(posterior: Posterior) -> None:
    check_range("lam", posterior.lam, open_ends=True)
    if posterior.rows.weights is not None or known_equal(posterior.temperature, 1) is False:
        raise InputError(
            "These bounds are for n independent rows at temperature 1. Remove weights, where and temperature."
        )


def _allows_one_run(prior: Prior, gap: Any, n: int) -> bool:
    """A normalised base, tilted by this very J at strength exactly n."""
    return (
        isinstance(prior, Tilted)
        and hasattr(prior.base, "sample")
        and not prior.spare
        and known_equal(prior.strength, n) is True
        and is_same(prior.regularizer, gap)
    )


def _gap_of(posterior: Posterior, reference: Batch | Simulator | None) -> Any:
    """J at the posterior's own loss and λ. Without a reference, the one that tilts its prior."""
    if reference is not None:
        return gap_under(reference, posterior.loss_fn, posterior.lam)
    gap = getattr(posterior.prior, "regularizer", None)
    if isinstance(gap, SimulatedGap) or (isinstance(gap, JensenGap) and not gap.is_across_groups):
        given, wanted = (gap.loss_fn, gap.lam), (posterior.loss_fn, posterior.lam)
        if not is_concrete(given, wanted) or is_same(given, wanted):
            return gap
    raise InputError(
        "Pass a `reference`: this prior is not tilted by the Jensen gap of the posterior's own loss and λ."
    )


def _kind(posterior: Posterior, gap: Any, safe_r: bool, saw_data: bool) -> Kind:
    used = [gap, *(tilt.regularizer for tilt in tilts(posterior.prior))]
    if saw_data or any(isinstance(each, Regularizer) and reuses_rows(posterior.data, each.reference) for each in used):
        return "objective"
    same_source = isinstance(gap, SimulatedGap) and gap.source == getattr(posterior.data, "source", None)
    return "bound" if same_source and safe_r else "estimate"


@precisely
def high_probability_bound(
    key: Key,
    posterior: Posterior,
    reference: Batch | Simulator | None = None,
    *,
    delta: float = defaults.DELTA,
    choices: int = 1,
    saw_data: bool = False,
    effort: Annealing = DEFAULT_EFFORT,
) -> Bound:
    """With probability 1 − δ over the data: CE ≤ (−LM + R + ln(1/δ))/(λn).

    If the prior is a normalised base tilted by this J at strength exactly n, −LM + R comes from one annealing
    run, whose error pushes the bound up on average; `terms` then has `one_run` in place of the two.

    Args:
        reference: What J is taken under. The default is the reference of the prior's own tilt.
        choices: How many priors and λ this one was picked from, with the data in view.
        saw_data: Set it if the base was fitted to the data; the result is then only an `objective`.
    """
    _check_plain(posterior)
    gap, n, prior = _gap_of(posterior, reference), posterior.rows.count, posterior.prior
    run_key, normaliser_key, term_key = jax.random.split(key, 3)
    scale, cost, run = (
        positive(posterior.lam) * n,
        confidence_cost(delta, choices),
        unnormalised_marginal(run_key, posterior, effort),
    )
    if _allows_one_run(prior, gap, n):
        terms = {"one_run": -run.value / scale, "confidence": cost / scale}
        checks: Any = (LogMarginal(run.value, run.stderr, run, None),)
        return Bound(terms, run.stderr / scale, _kind(posterior, gap, True, saw_data), delta, checks).reported()
    normaliser = log_normaliser(normaliser_key, prior, effort)
    marginal, term = (
        LogMarginal(*divide(run, normaliser), run, normaliser),
        estimate_overfitting(term_key, prior, gap, n, effort),
    )
    terms = {"neg_log_marginal": -marginal.value / scale, "overfitting": term.value / scale, "confidence": cost / scale}
    stderr = jnp.hypot(marginal.stderr, term.stderr) / scale
    return Bound(terms, stderr, _kind(posterior, gap, term.exact, saw_data), delta, (marginal, term)).reported()


class _ManyRuns(Checked):
    runs: AnnealingRun

    def problems(self) -> list[str]:
        sd = jnp.where(jnp.isnan(self.runs.value), jnp.inf, self.runs.spread)
        worst = int(jnp.argsort(sd)[-1 if jnp.isinf(sd).any() else int(0.9 * len(sd))])
        return jax.tree.map(lambda leaf: leaf[worst], self.runs).problems()


class ExpectationBound(Bound):
    per_dataset: Float[Array, "datasets"]
    """(−LM + R)/(λn) of each data set. Adding ln(1/δ)/(λn) gives its high-probability bound."""
    true_losses: Float[Array, "datasets"]
    """The CE of each data set's posterior, under the source."""


@precise_jit
def _simulate(keys: Key, loss_fn: LossFn, prior: Prior, source: Any, n: int, lam: Scalar, effort: Annealing) -> Any:
    base = untilted(prior)
    unravel = ravel(take_sample(base.sample(keys[0], 1), 0))[1]
    population = Rows(*source.population()) if isinstance(source, Simulator) else Rows(source)

    def one(key: Key) -> Any:
        data_key, run_key = jax.random.split(key)
        run = unnormalised_marginal(run_key, Posterior(loss_fn, prior, draw_rows(data_key, source, n), lam), effort)
        kept = slice(
            None, None, 1 if isinstance(base, Discrete) else max(1, len(run.particles) // _DRAWS_FOR_TRUE_LOSS)
        )
        losses = jax.vmap(lambda z: population.losses(loss_fn, unravel(z)))(run.particles[kept])
        averaged = -jax.nn.logsumexp(jax.nn.log_softmax(run.log_weights[kept])[:, None] - losses, axis=0)
        return eqx.tree_at(lambda run: (run.particles, run.log_weights), run, (None, None)), population.total(
            averaged
        ) / population.total_weight

    return jax.lax.map(one, keys)


@precisely
def expectation_bound(
    key: Key,
    loss_fn: LossFn,
    prior: Prior,
    source: Batch | Simulator,
    n: int,
    lam: Number = 1.0,
    *,
    num_datasets: int = 32,
    effort: Annealing = DEFAULT_EFFORT,
) -> ExpectationBound:
    """On average over data sets of n rows from a simulator or a pool: E CE ≤ (−E LM + R)/(λn).

    The prior and λ must be fixed before any such data set is seen. For π_J at strength n, the total is the
    one-run form; its split into the two terms takes the prior's normaliser, whose error cancels in the sum.
    """
    check_counts(2, num_datasets=num_datasets)
    check_counts(n=n)
    lam, source = (
        checked_scalar("lam", lam, positive=True),
        source if isinstance(source, Simulator) else jax.tree.map(jnp.asarray, source),
    )
    gap, scale = gap_under(source, loss_fn, lam), positive(lam) * n
    data_key, normaliser_key, term_key = jax.random.split(key, 3)
    term, one_run = estimate_overfitting(term_key, prior, gap, n, effort), _allows_one_run(prior, gap, n)
    runs, true_losses = _simulate(jax.random.split(data_key, num_datasets), loss_fn, prior, source, n, lam, effort)
    normaliser = None if one_run else log_normaliser(normaliser_key, prior, effort)
    log_z = -term.value if one_run else normaliser.value if normaliser else 0
    error = 0 if one_run else jnp.hypot(term.stderr, normaliser.stderr if normaliser else 0)
    terms = {"neg_log_marginal": (log_z - runs.value.mean()) / scale, "overfitting": term.value / scale}
    stderr = jnp.hypot(runs.value.std(ddof=1) / num_datasets**0.5, error) / scale
    kind: Kind = "bound" if isinstance(source, Simulator) and (one_run or term.exact) else "estimate"
    checks = _ManyRuns(runs), term
    return ExpectationBound(
        terms, stderr, kind, None, checks, (log_z - runs.value + term.value) / scale, true_losses
    ).reported()


@precisely
def variational_bound(
    key: Key,
    q: Normal | MultivariateNormal,
    posterior: Posterior,
    overfitting: OverfittingTerm | None = None,
    *,
    delta: float = defaults.DELTA,
    choices: int = 1,
    num_samples: int = 64,
    saw_data: bool = False,
) -> Bound:
    """CE(q) ≤ E_q L̂ + (KL(q‖prior) + R + ln(1/δ))/(λn), differentiable in the Gaussian q.

    For π_J at strength n, KL(q‖prior) + R becomes KL(q‖base) + n·E_q J and no R is needed. For an untilted
    prior, pass its `overfitting_term` at this n and λ. The form of the tilt is checked on concrete values, so
    under `jit` close over the posterior. Quote a value only from a key that q was not trained on.
    """
    _check_plain(posterior)
    prior, n = posterior.prior, posterior.rows.count
    scale, base, thetas = positive(posterior.lam) * n, untilted(prior), q.sample(key, num_samples)
    per_draw = {"empirical_loss": map_samples(posterior.total_loss, thetas) / n}
    terms: dict[str, Any] = {"confidence": confidence_cost(delta, choices) / scale}
    gap = _gap_of(posterior, None) if isinstance(prior, Tilted) else None
    if not (_allows_one_run(prior, gap, n) if gap else overfitting is not None and hasattr(prior, "sample")):
        raise InputError(
            "The variational form needs π_J at strength exactly n (not traced), or a normalised prior with "
            "its `overfitting` term. For any other tilt, use high_probability_bound."
        )
    kind = _kind(posterior, gap, gap is not None, saw_data)
    error: Any = 0.0
    if gap:
        per_draw["jensen_gap"] = map_samples(gap, thetas) / posterior.lam
    elif overfitting is not None:
        terms["overfitting"], error = overfitting.value / scale, overfitting.stderr / scale
    if isinstance(base, Normal | MultivariateNormal):
        terms["kl"] = gaussian_kl(q, base) / scale
    else:
        per_draw["kl"] = (map_samples(q.log_prob, thetas) - map_samples(base.log_prob, thetas)) / scale
    stderr = jnp.hypot(jax.lax.stop_gradient(jnp.asarray(sum(per_draw.values()))).std() / num_samples**0.5, error)
    terms |= {name: values.mean() for name, values in per_draw.items()}
    return Bound(terms, stderr, kind, delta, () if gap or overfitting is None else (overfitting,))
