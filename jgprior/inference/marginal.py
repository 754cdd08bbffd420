"""The log-marginal LM = ln E_prior exp(−λ·Σ losses)."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import is_concrete, known_equal
from jgprior._core.compiling import is_outermost
from jgprior._core.precision import precisely
from jgprior._core.trees import count_parameters, ravel, take_sample
from jgprior._core.types import Key, Scalar, Theta
from jgprior.errors import InputError
from jgprior.inference.annealing import Annealing, AnnealingRun, anneal, check_annealable
from jgprior.inference.energy import Energy
from jgprior.inference.geometry import MAX_DENSE
from jgprior.inference.laplace import Laplace
from jgprior.inference.method import Checked
from jgprior.inference.posterior import Posterior
from jgprior.inference.vi import VI
from jgprior.priors import Prior, Tilted
from jgprior.priors.tilted import total_penalty, untilted

DEFAULT_EFFORT = Annealing()


class LogMarginal(Checked):
    value: Scalar
    stderr: Scalar
    diagnostics: AnnealingRun
    normaliser: AnnealingRun | None
    """For a tilted prior, the run for its ln Z, which `value` has had subtracted."""
    elbo: Scalar | None = None
    laplace: Scalar | None = None

    def problems(self) -> list[str]:
        return self.diagnostics.problems() + (self.normaliser.problems() if self.normaliser else [])


def log_tilt(prior: Prior, theta: Theta) -> Any:
    return -total_penalty(prior, theta)


def scaled(weight: Scalar, value: Any) -> Scalar:
    """weight·value, where zero times infinity is zero. The derivative in the weight holds at zero too."""
    return weight * jnp.where((weight != 0) | jnp.isfinite(value), value, 0)


def _log_factor(posterior: Posterior, theta: Theta) -> Scalar:
    return log_tilt(posterior.prior, theta) - scaled(posterior.lam, posterior.total_loss(theta))


def unnormalised_marginal(key: Key, posterior: Posterior, effort: Annealing, start: Any = None) -> AnnealingRun:
    """ln E_base exp(−λ·Σ losses − penalties): LM plus the ln Z of a tilted prior."""
    base = untilted(posterior.prior)
    check_annealable(base, "The log-marginal")
    Energy(posterior, None)  # refuses a stream
    if known_equal(posterior.temperature, 1) is False:
        raise InputError("The log-marginal is defined at temperature 1. Build the posterior without one.")
    if start is None:
        return anneal(key, base, eqx.Partial(_log_factor, posterior), effort)
    check_annealable(start, "`start`")
    return anneal(key, start, eqx.Partial(_log_ratio, posterior, start), effort)


def _log_ratio(posterior: Posterior, start: Any, theta: Theta) -> Scalar:
    return untilted(posterior.prior).log_prob(theta) + _log_factor(posterior, theta) - start.log_prob(theta)


def log_normaliser(key: Key, prior: Prior, effort: Annealing) -> AnnealingRun | None:
    return anneal(key, untilted(prior), eqx.Partial(log_tilt, prior), effort) if isinstance(prior, Tilted) else None


def divide(run: AnnealingRun, normaliser: AnnealingRun | None) -> tuple[Scalar, Scalar]:
    if normaliser is None:
        return run.value, run.stderr
    return run.value - normaliser.value, jnp.hypot(run.stderr, normaliser.stderr)


def _near(key: Key, posterior: Posterior) -> Any:
    """Laplace's fit, where there is one mode for it to find. Annealing from there takes a stage or two."""
    prior: Any = posterior.prior
    if not (posterior.has_one_mode and hasattr(prior, "flat_gaussian") and is_outermost()):
        return None
    init = take_sample(prior.sample(key, 1), 0)
    if count_parameters(init) > MAX_DENSE or not posterior.lam:
        return None
    Energy(posterior, None)  # refuses a stream
    fit = Laplace().fit(key, posterior, ravel(init)[1](prior.flat_gaussian(init).centre))
    return fit.distribution if fit.converged and fit.positive_definite else None


@precisely
def log_marginal(
    key: Key,
    posterior: Posterior,
    *,
    effort: Annealing = DEFAULT_EFFORT,
    start: Any = None,
    approximations: bool = False,
) -> LogMarginal:
    """LM = ln E_prior exp(−λ·Σ losses) by annealing, with `.stderr` and `.diagnostics`.

    A tilted prior takes one more run, for its normaliser; an improper one is refused. Values at different λ
    must not be compared: exp(−λℓ) is not a density, and LM simply tends to 0 as λ does.

    `.value` has a true derivative, within Monte Carlo error. It is NaN if the diagnostics are bad.

    Args:
        start: A normalised distribution to anneal from. One near the posterior is far cheaper than the prior, but
            will miss any mode that it does not cover. The default is Laplace's fit if the model and the prior
            declare one mode, and otherwise the prior.
        approximations: Also fill in `.elbo` (a lower bound) and `.laplace` (NaN where that fit fails).
    """
    run_key, normaliser_key, fit_key = jax.random.split(key, 3)
    start = _near(fit_key, posterior) if start is None else start
    run = unnormalised_marginal(run_key, posterior, effort, start)
    normaliser = log_normaliser(normaliser_key, posterior.prior, effort)
    if not approximations:
        return LogMarginal(*divide(run, normaliser), run, normaliser).reported()
    init = ravel(take_sample(untilted(posterior.prior).sample(key, 1), 0))[1](run.particles[0])
    fit = lambda method: method.fit(fit_key, posterior, init)
    dense, log_z = run.particles.shape[1] <= MAX_DENSE, normaliser.value if normaliser else 0
    gaussian, elbo = fit(Laplace(diagonal=not dense)), fit(VI(full_rank=dense)).elbo
    laplace = jnp.where(gaussian.converged & gaussian.positive_definite, gaussian.log_marginal, jnp.nan)
    return LogMarginal(*divide(run, normaliser), run, normaliser, elbo - log_z, laplace - log_z).reported()


class MarginalChoice(eqx.Module):
    strengths: Float[Array, "strengths"]
    values: Float[Array, "strengths"]
    stderr: Float[Array, "strengths"]

    @property
    def strength(self) -> Scalar:
        return self.strengths[jnp.nanargmax(self.values)]


def select_by_marginal(
    key: Key,
    make_posterior: Callable[[float], Posterior],
    strengths: Sequence[float],
    *,
    effort: Annealing = DEFAULT_EFFORT,
) -> MarginalChoice:
    """The strength whose `make_posterior(strength)` has the largest log-marginal. λ must not change."""
    posteriors = [make_posterior(float(strength)) for strength in strengths]
    lams = [posterior.lam for posterior in posteriors]
    if is_concrete(lams) and len(np.unique(lams)) != 1:
        raise InputError("Log-marginals cannot be compared across λ. Fix λ, or choose it with cross_validate.")
    results = [log_marginal(key, posterior, effort=effort) for posterior in posteriors]
    values, stderr = jnp.array([(result.value, result.stderr) for result in results]).T
    return MarginalChoice(jnp.asarray(strengths, float), values, stderr)
