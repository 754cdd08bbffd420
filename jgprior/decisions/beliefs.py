"""An arm's prior, whatever it was given as, on the link scale."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from jgprior.decisions.outcomes import Outcome, outcome_named
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import announce
from jgprior.estimators.results.marginal import FAMILIES, Marginal, marginal, subject_sd
from jgprior.estimators.results.prior import CarriedPrior

_LANDMARKS = special.ndtr(np.linspace(-7, 7, 43))


class Belief(NamedTuple):
    log_density: Callable[[np.ndarray], np.ndarray]
    """But for a constant."""
    quantiles: Callable[[np.ndarray], np.ndarray] | None = None
    """None if it is improper."""
    landmarks: np.ndarray = np.zeros(0)
    """Links that trace where its mass is."""


def _of_scipy(distribution: Any, outcome: Outcome) -> Belief:
    (low, high), (least, most) = distribution.support(), outcome.values
    if not least <= low < high <= most:
        raise InputError(
            f"The prior {distribution.dist.name} covers [{low:g}, {high:g}], but a {outcome.name} outcome's values "
            f"lie within [{least:g}, {most:g}]. Give a prior on the rate or mean itself, such as a beta or a gamma."
        )
    within = lambda links: distribution.logpdf(outcome.value(links)) + outcome.log_derivative(links)

    @np.errstate(all="ignore")
    def log_density(links: np.ndarray) -> np.ndarray:
        """Where rates round to 0 or 1 it goes on as a line, as a beta's or a gamma's does."""
        inner, ends = np.clip(links, *outcome.links), np.array(outcome.links)
        gradients = np.nan_to_num(within(ends) - within(ends - np.sign(ends)), nan=-1.0, neginf=-1.0)
        return within(inner) + np.abs(links - inner) * np.where(links < inner, *gradients)

    @np.errstate(divide="ignore")
    def quantiles(levels: np.ndarray) -> np.ndarray:
        return np.clip(outcome.link(distribution.ppf(levels)), *outcome.links)

    return Belief(log_density, quantiles, quantiles(_LANDMARKS))


def _belief(prior: Any, outcome: Outcome) -> Belief:
    if prior is None:
        return _of_scipy(stats.uniform(), outcome) if outcome.values[1] == 1 else Belief(outcome.log_derivative)
    if isinstance(prior, Marginal):
        return Belief(prior.log_density, prior.quantiles, prior.quantiles(_LANDMARKS))
    return _of_scipy(prior, outcome)


def _opened(prior: Any, at: Mapping[str, Any] | None) -> Any:
    """A learned one as its marginal."""
    prior = CarriedPrior.load(prior) if isinstance(prior, str | os.PathLike) else prior
    if prior is None or isinstance(getattr(prior, "dist", None), stats.rv_continuous):
        return prior
    if not isinstance(prior, CarriedPrior):
        raise InputError(
            "A prior must be what learn_prior returns, its file, or a frozen continuous SciPy distribution such as "
            f"scipy.stats.beta(4, 16), not a {type(prior).__name__}."
        )
    if prior.lam != 1 or prior.tilt_weight:
        raise InputError("A trial needs a prior with λ = 1 and no tilt, as learn_prior gives by default. Learn one.")
    announce(
        (["This prior did not converge when it was learned. Learn it again."] if prior.converged is False else []), []
    )
    return marginal(prior.without_rows(), at)


def _family(priors: list[Any], likelihood: str, sigma: float | None) -> str:
    """The one that was named or learned; else the one that a SciPy prior's range implies."""
    if likelihood not in ("auto", *FAMILIES):
        raise InputError(f"`likelihood` must be 'auto' or one of {', '.join(FAMILIES)}, but got {likelihood!r:.60}.")
    stated = {prior.family for prior in priors if isinstance(prior, Marginal)} | {likelihood} - {"auto"}
    if len(stated) > 1:
        raise InputError(f"The priors and `likelihood` must be for one outcome, but are for {sorted(stated)}.")
    if stated or sigma is not None:
        return stated.pop() if stated else "normal"
    ranges = [prior.support() for prior in priors if prior is not None]
    if not ranges:
        raise InputError("With no prior, say what the outcome is: likelihood='binomial' or 'poisson', or give `sigma`.")
    return "normal" if ranges[0][0] < 0 else "binomial" if ranges[0][1] <= 1 else "poisson"


def beliefs_of(
    control: Any, treated: Any, likelihood: str, sigma: float | None, at: Mapping[str, Any] | None
) -> tuple[Outcome, Belief, Belief]:
    priors = list(map(functools.partial(_opened, at=at), (control, treated)))
    learned = [prior for prior in priors if isinstance(prior, Marginal)]
    if at and not learned:
        raise InputError("`at` is for a learned prior's covariates, and there is no learned prior. Leave it out.")
    family = _family(priors, likelihood, sigma)
    outcome = outcome_named(family, subject_sd(family, sigma, learned[0].noise if learned else None))
    return outcome, _belief(priors[0], outcome), _belief(priors[1], outcome)
