"""From a table to the posterior of its population, which is the prior of the next group.

The steps are the optimum, any noise levels, and draws about the optimum. Held-out groups then score a linear mean of
one factor, and say how far to mix it with networks.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgprior import _defaults
from jgprior._core.precision import in_float64
from jgprior._core.resuming import resumable
from jgprior._core.types import Progress
from jgprior.errors import FitError
from jgprior.grouped.fitting import baselines, features, levels, optimum, sandwich, validation
from jgprior.grouped.fitting.components import learned_submodel
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.fitting.curve_start import curve_setups
from jgprior.grouped.fitting.descent import Descent
from jgprior.grouped.fitting.features import Candidate, Iterate
from jgprior.grouped.fitting.hyperposterior import (
    Hyperposterior,
    about_the_mean,
    sample_hyperposterior,
    without_open_directions,
)
from jgprior.grouped.fitting.new_group import prior_for_a_new_group
from jgprior.grouped.fitting.setup import Setup, Varying
from jgprior.grouped.fitting.solution import Solution, given_the_process, solve
from jgprior.grouped.fitting.validation import Forecast
from jgprior.grouped.fitting.warp import best_warp, warped
from jgprior.grouped.fitting.windows import HeldOut, Shuffled
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.grouped.model.parameters import Coordinates
from jgprior.grouped.posterior.smoothing import krige
from jgprior.grouped.structure.workers import threads
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.curves import Curve
from jgprior.models.features import FeatureNetwork
from jgprior.models.layout import has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel


@dataclasses.dataclass(frozen=True)
class Model:
    """A latent Gaussian model of encoded rows: its observations, its predictor, and its structure."""

    likelihood: Likelihood
    varying: Sequence[Varying | None] = (None,)
    """For each factor: the inputs, or a curve's parameters, that differ between its groups."""
    curve: Curve | None = None
    network: Any = None
    """None for no feature network, `"default"`, or the user's own."""
    time_index: int | None = None
    """The input along which each group has a Gaussian process."""
    amounts: Amounts | None = None
    """Of a positive target that may be warped. Under a network, held-out groups decide unless it `must_warp`."""
    must_warp: bool = False
    is_pool: bool = False
    terms: np.ndarray | None = None
    """The combinations of the flattened mean whose intervals should hold even if the model is wrong."""

    def with_time(self, table: Table) -> Table:
        return table if self.time_index is None else table._replace(time=table.x[:, self.time_index].astype(float))

    def setups(self, table: Table, hyperprior: Hyperprior | None, noise_levels: bool) -> Iterable[Setup]:
        """In the order in which to try them."""
        if self.curve is not None:
            return curve_setups(self.likelihood, self.curve, table, self.varying[0], hyperprior, noise_levels)
        return [
            Setup.linear(
                self.likelihood, table, self.varying, hyperprior, noise_levels=noise_levels, is_pool=self.is_pool
            )
        ]


class Meter:
    """Progress in hundredths. The length of a search is not known, so each tick takes a share of its stage's rest."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress, self.done, self.end = progress, 0.0, 0.0

    def stage(self, end: float) -> None:
        self.done, self.end = self.end, end
        self.tick(0)

    def tick(self, share: float = 0.03) -> None:
        self.done += share * (self.end - self.done)
        if self.progress:
            self.progress(int(self.done), 100)


class Stage(NamedTuple):
    solution: Solution
    draws: Hyperposterior


class Validation(NamedTuple):
    """Held-out groups made the choices too, so their scores are a little optimistic."""

    held: HeldOut
    forecast: Forecast
    """Under the chosen mixture."""
    scores: dict[str, float]
    """The mean loss under each candidate."""


class PopulationFit(NamedTuple):
    prior: tuple[Submodel, ...]
    """For a new group of the first factor: the linear or curved submodel, then any with networks."""
    fitted: Stage
    """Of the first submodel."""
    reported: Stage
    """The same without noise levels. Its variation is that over all groups, quiet or noisy."""
    table: Table
    """As the first submodel's evidence took it."""
    log_evidence: float
    validation: Validation | None = None
    tilt_weight: float = 0.0
    overflowed: bool = False

    @property
    def convergence(self) -> Convergence:
        searched = self.fitted.solution.convergence
        return searched.with_later_steps(has_mixed=self.fitted.draws.converged, overflowed=self.overflowed)

    def for_its_groups(self) -> Submodel:
        first = self.prior[0]
        return learned_submodel(*self.fitted)._replace(box_cox=first.box_cox, time_index=first.time_index)


def _first_converged(setups: Iterable[Setup], search: Callable[[Setup], Solution]) -> tuple[Setup, Solution]:
    """Or else the best."""
    attempts, failure = list[tuple[Setup, Solution]](), None
    for setup in setups:
        try:
            attempts.append((setup, search(setup)))
        except FitError as error:
            failure = error
            continue
        if attempts[-1][1].convergence.converged:
            break
    if failure and not attempts:
        raise failure
    return max(attempts, key=lambda attempt: attempt[1].log_evidence)


@dataclasses.dataclass(frozen=True)
class _Networks:
    """The flexible priors that start from a linear fit."""

    model: Model
    held: HeldOut
    num_steps: int | None
    seed: int

    def descent(
        self, coordinates: Coordinates, vectors: np.ndarray, one_level: np.ndarray, learns_power: bool
    ) -> Descent:
        model, (num_rows, num_inputs) = self.model, self.held.shuffled.table.x.shape
        first = self.held.shuffled.num_folds if learns_power else 0  # networks that start apart make a better mixture
        networks = [model.network] * len(vectors)
        if isinstance(model.network, str):
            networks = [FeatureNetwork(num_inputs, seed=[self.seed, first + fold]) for fold in range(len(vectors))]
        num_steps = self.num_steps or int(np.clip(num_rows // 25_000 * 500, 500, 4000))
        options: Any = {"time_index": model.time_index, "amounts": model.amounts, "learns_power": learns_power}
        return Descent.of(coordinates, vectors, one_level, networks, self.held, num_steps, self.seed, **options)

    def compile(self, coordinates: Coordinates) -> None:
        zeros = np.zeros((1, coordinates.size))
        self.descent(coordinates, zeros, zeros, False).compile()

    def candidates(
        self,
        coordinates: Coordinates,
        vectors: np.ndarray,
        one_level: np.ndarray,
        iterate: Iterate | None,
        meter: Meter,
    ) -> dict[str, Candidate]:
        model, candidates = self.model, {}
        # A power and noise levels each add parameters, so such a descent must not meet the checkpoint of one without.
        name = "flexible" if model.amounts is None else "warped"
        name += "-levels" if has_noise(model.likelihood) else ""
        kinds = ["flexible"] if model.amounts is None else ["warped"] if model.must_warp else ["flexible", "warped"]
        for count, kind in enumerate(kinds, start=1):
            meter.stage(50 + 49 * count / len(kinds))
            descent = self.descent(coordinates, vectors, one_level, kind == "warped")
            candidates[kind] = Candidate.of(descent, iterate or functools.partial(resumable, name, ()), meter.tick)
        return candidates


def _compile_smoother(likelihood: Likelihood, submodel: Submodel, held: HeldOut) -> None:
    seen, scored = map(submodel.prepare, held.rows(0))
    krige(likelihood, submodel.likeliest, seen, scored)


@in_float64()
def fit_populations(
    model: Model,
    table: Table,
    hyperprior: Hyperprior | None,
    *,
    n: int = _defaults.Learn.task_rows,
    tilt_weights: Sequence[float] = (0.0,),
    num_steps: int | None = None,
    num_draws: int | None = None,
    seed: int = 0,
    compare: bool = False,
    progress: Progress | None = None,
    iterate: Iterate | None = None,
) -> PopulationFit:
    """`table.x` is on a scale of about 1, as is a target that has units. With no `hyperprior`, by maximum likelihood.

    Args:
        n: The rows that a held-out group shows.
        compare: Score no pooling and complete pooling too.
    """
    likelihood, meter, max_steps = model.likelihood, Meter(progress), num_steps or optimum.MAX_STEPS
    fold_rng, draw_rng = np.random.default_rng(seed).spawn(2)
    table, is_flexible, has_levels = model.with_time(table), model.network is not None, hyperprior is not None
    meter.stage(30 if is_flexible else 60)
    box_cox: BoxCox | None = None
    if model.amounts is not None and not is_flexible:
        box_cox = best_warp(
            lambda rows: next(iter(model.setups(rows, hyperprior, False))), table, model.amounts, meter.tick
        )
    rows, log_jacobian = warped(table, box_cox)
    setups = model.setups(rows, hyperprior, has_levels)

    def as_submodel(coordinates: Coordinates, vector: np.ndarray) -> Submodel:
        submodel = Submodel.of_prior(np.zeros(1), coordinates.populations(vector[None]))
        return submodel._replace(box_cox=box_cox, time_index=model.time_index)

    held = compiling = None
    if hyperprior is not None and model.curve is None and len(model.varying) == 1:
        shuffled, (setup,) = Shuffled.of(table, fold_rng), setups
        held = shuffled.held_out(n, 128 if is_flexible and len(shuffled.sizes) > 128 else 32, fold_rng)
        networks = _Networks(model, held, num_steps, seed)
        if is_flexible:  # these compile on an idle core
            compiling = threads().submit(networks.compile, setup.coordinates)
        elif model.time_index is not None:
            start = as_submodel(setup.coordinates, setup.first_vector(setup.coordinates))
            compiling = threads().submit(_compile_smoother, likelihood, start, held)

    search = lambda setup: solve(setup.with_one_level(), rows, 1 if model.is_pool else None, max_steps, meter.tick)
    setup, one_level = _first_converged(setups, search)
    solution = given_the_process(setup, levels.with_levels(setup, one_level, max_steps))
    one_level, coordinates = given_the_process(setup, one_level), solution.objective.coordinates
    meter.stage(50 if is_flexible else 99)
    if hyperprior is None:
        reported = draws = about_the_mean(solution, draw_rng)
        draws = without_open_directions(solution, draws, rows.x) if model.curve is None else draws
    else:
        reported = sample_hyperposterior(one_level, draw_rng, num_draws)
        reported = reported if model.terms is None else sandwich.widened(one_level, reported, model.terms)
        draws = reported._replace(vectors=levels.moved(reported.vectors, one_level, solution))
    first = prior_for_a_new_group(solution, draws).with_process(coordinates.process, model.time_index)
    stages = Stage(solution, draws), Stage(one_level, reported)
    fit = PopulationFit((first._replace(box_cox=box_cox),), *stages, rows, solution.log_evidence + log_jacobian)

    if held is not None:
        by_fold = validation.without_each_fold(one_level, held.shuffled.folds)
        vectors = levels.moved(by_fold, one_level, solution)
        if compiling is not None:
            compiling.result()
        candidates = networks.candidates(coordinates, vectors, by_fold, iterate, meter) if is_flexible else {}
        linear = [as_submodel(coordinates, vector) for vector in vectors]
        fit = _validated(fit, model, held, linear, candidates, tilt_weights)
        fit = _compared(fit, likelihood) if compare else fit
    meter.stage(100)
    meter.tick(1)
    return fit


def _validated(
    fit: PopulationFit,
    model: Model,
    held: HeldOut,
    linear: Sequence[Submodel],
    candidates: dict[str, Candidate],
    tilt_weights: Sequence[float],
) -> PopulationFit:
    """With the mixture and the tilt that held-out groups favour. `linear` was learned without each fold."""
    likelihood, shape = model.likelihood, fit.fitted.solution.objective.chunks.shape
    forecasts = {"linear": validation.forecast(held, validation.under(likelihood, linear, shape))}
    forecasts |= {kind: candidate.forecast for kind, candidate in candidates.items()}
    chosen, prior, without_each_fold = forecasts["linear"], fit.prior, linear
    if candidates:
        shares = features.best_shares(held, list(forecasts.values()), is_flexible=model.must_warp)
        chosen = Forecast.mixed(list(forecasts.values()), shares)
        kept = [(each, share) for each, share in zip(candidates.values(), shares[1:], strict=True) if share]
        flexible = [submodel for each, share in kept for submodel in each.priors(share, *fit.fitted, fit.table)]
        prior = features.mixture(prior[0].weighted(shares[0]), flexible, model.amounts)
        without_each_fold = next(iter(candidates.values())).without_each_fold if shares[0] < 0.5 else linear
    scores = {name: validation.score(held, each) for name, each in ({"chosen": chosen} | forecasts).items()}
    tilt_weight = float(tilt_weights[0])
    if len(tilt_weights) > 1:
        tilt_weight, gains = baselines.best_tilt(likelihood, held, without_each_fold, tilt_weights)
        scores |= {
            f"tilt {weight:g}": scores["chosen"] - gain for weight, gain in zip(tilt_weights, gains, strict=True)
        }
        scores["chosen"] = scores[f"tilt {tilt_weight:g}"]
    overflowed = any(candidate.overflowed for candidate in candidates.values())
    return fit._replace(
        prior=prior, validation=Validation(held, chosen, scores), tilt_weight=tilt_weight, overflowed=overflowed
    )


def _compared(fit: PopulationFit, likelihood: Likelihood) -> PopulationFit:
    assert fit.validation is not None
    held, forecast, scores = fit.validation
    separate, pooled = validation.score(held, forecast) + np.array(baselines.pooling(likelihood, held, forecast.losses))
    return fit._replace(
        validation=Validation(held, forecast, scores | {"no pooling": separate, "complete pooling": pooled})
    )
