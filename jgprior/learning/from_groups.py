"""A prior for the next group, from earlier ones: linear, or mixed with flexible ones as held-out groups advise."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from jgprior import _defaults
from jgprior._core.precision import in_float64
from jgprior._core.resuming import resumable
from jgprior._core.types import Progress
from jgprior.grouped import flexible, optimum
from jgprior.grouped.doubt import Doubt, doubt_about
from jgprior.grouped.forecast import Forecast, linear_forecast, without_each_fold
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.new_group import prior_for_a_new_group, with_doubt
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, Solution, solve
from jgprior.grouped.windows import HeldOut, Shuffled
from jgprior.grouped.workers import threads
from jgprior.inference.linear import LinearRows, linear_like
from jgprior.inference.updating import with_projection
from jgprior.learning import refits
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import NUM_FEATURES, FeatureNetwork, FeaturePrior, Member

Iterate = Callable[[Callable[[], Any], Callable[[Any, Any, Any], Any], int], Any]
"""Runs `advance(state, begin, end)` from `start()` for a number of steps."""

_LINEAR_SHARES = (0.1, 0.5, 0.9, 1.0)
_SAMPLED_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class Options:
    n: int = _defaults.Learn.task_rows
    """The rows that a new group is expected to have."""
    network: Any = None
    """None for a linear prior, `"default"`, or the user's own."""
    varying: Bool[Any, "inputs"] | None = None
    is_pool: bool = False
    tilt_weights: Sequence[float] = (0.0,)
    num_steps: int | None = None
    num_draws: int | None = None
    seed: int = 0
    compare: bool = False
    """Score no pooling and complete pooling too."""
    progress: Progress | None = None
    iterate: Iterate | None = None


class Scores(NamedTuple):
    """Mean losses of held-out groups. They made the choices too, so these are a little optimistic."""

    chosen: float
    linear: float
    flexible: float | None = None
    tilts: tuple[tuple[float, float], ...] = ()
    """Each weight that was tried, with its loss."""
    no_pooling: float | None = None
    complete_pooling: float | None = None

    def by_name(self, shift: float = 0.0) -> dict[str, float]:
        named = {name.replace("_", " "): value for name, value in self._asdict().items() if name != "tilts"}
        named |= {f"tilt {weight:g}": loss for weight, loss in self.tilts}
        return {name: float(loss + shift) for name, loss in named.items() if loss is not None}


class Flexible(NamedTuple):
    priors: tuple[FeaturePrior, ...]
    without_each_fold: tuple[FeaturePrior, ...]
    """The same, before their last steps. These are what held-out groups score."""
    forecast: Forecast
    overflowed: bool


class GroupsPrior(NamedTuple):
    members: tuple[Member, ...]
    """The linear one, then any flexible ones. Their weights sum to 1."""
    flexible: Flexible | None
    solution: Solution
    doubt: Doubt
    tilt_weight: float
    scores: Scores
    held: HeldOut
    forecast: Forecast
    """Of the held-out groups, under the chosen mixture."""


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


def _descent(model: Model, coordinates: Any, vectors: np.ndarray, held: HeldOut, options: Options) -> flexible.Descent:
    num_rows, num_inputs = held.shuffled.table.x.shape
    is_default = isinstance(options.network, str)
    networks = [
        FeatureNetwork(num_inputs, seed=[options.seed, fold]) if is_default else options.network
        for fold in range(len(vectors))
    ]
    num_steps = options.num_steps or int(np.clip(num_rows // 25_000 * 500, 500, 4000))
    return flexible.Descent.of(coordinates, vectors, networks, held, num_steps, options.seed)


def _flexible(descent: flexible.Descent, options: Options, meter: Meter) -> Flexible:
    def advance(state: flexible.State, begin: Any, end: Any) -> flexible.State:
        for index in range(int(begin), int(end)):
            state = descent.round(state, index)
            meter.tick(1 / (flexible.NUM_ROUNDS - index + 1))
        return state

    iterate = options.iterate or (lambda *loop: resumable("flexible", (), *loop))
    state = jax.tree.map(np.asarray, iterate(descent.start, advance, flexible.NUM_ROUNDS))
    finished = descent.finished(state)
    is_finite = np.isfinite(finished).all()
    priors = tuple(map(descent.prior, finished if is_finite else state.best))
    overflowed = bool(np.isinf(state.scores).any() or not is_finite)
    return Flexible(priors, tuple(map(descent.prior, state.best)), descent.forecast(state.best), overflowed)


def _flexible_members(priors: Sequence[FeaturePrior], solution: Solution, doubt: Doubt, table: Table) -> list[Member]:
    some = slice(None, None, len(table.x) // _SAMPLED_ROWS + 1)
    rows = LinearRows.of(table.x[some], table.y[some], table.column[some])
    like = linear_like(priors[0].likelihood, table.x.shape[1] + NUM_FEATURES)
    return [with_projection(with_doubt(prior, solution, doubt).member(like), rows) for prior in priors]


@in_float64()
def learn_from_groups(likelihood: Likelihood, table: Table, hyperprior: Hyperprior, options: Options) -> GroupsPrior:
    """`table.x` is on a scale of about 1, as is a target that has units."""
    fold_rng, doubt_rng = np.random.default_rng(options.seed).spawn(2)
    meter, is_flexible = Meter(options.progress), options.network is not None
    model = Model.of(likelihood, table, options.varying, hyperprior, True, options.is_pool)
    shuffled = Shuffled.of(table, fold_rng)
    held = shuffled.held_out(options.n, 128 if is_flexible and len(shuffled.sizes) > 128 else 32, fold_rng)
    if is_flexible:
        blank = _descent(model, model.coordinates, np.zeros((1, model.coordinates.size)), held, options)
        compiling = threads().submit(blank.compile)

    meter.stage(30 if is_flexible else 60)
    solution = solve(model, table, 1 if options.is_pool else None, options.num_steps or optimum.MAX_STEPS, meter.tick)
    meter.stage(50 if is_flexible else 99)
    doubt, coordinates = doubt_about(solution, doubt_rng, options.num_draws), solution.objective.coordinates
    vectors = without_each_fold(solution, shuffled.folds)
    forecast = linear_forecast(solution, held, coordinates.populations(vectors))
    score = lambda forecast: float(np.nan_to_num(held.by_group(forecast.losses).mean(), nan=math.inf, posinf=math.inf))
    members, scores = [Member(prior_for_a_new_group(solution, doubt))], Scores(score(forecast), score(forecast))

    learned, share = None, 1.0
    if is_flexible:
        compiling.result()
        meter.stage(99)
        learned = _flexible(_descent(model, coordinates, vectors, held, options), options, meter)
        # If no old group is linear, the rule of succession gives the chance that the next one is.
        shares = min(1 / (len(shuffled.sizes) + 2), _LINEAR_SHARES[0]), *_LINEAR_SHARES
        mixtures = {share: Forecast.mixed([forecast, learned.forecast], [share, 1 - share]) for share in shares}
        share = min(mixtures, key=lambda share: score(mixtures[share]))
        if share < 1:
            forecast = mixtures[share]
            members += _flexible_members(learned.priors, solution, doubt, table)
        scores = scores._replace(chosen=score(forecast), flexible=score(learned.forecast))
    weights = [share, *[(1 - share) / shuffled.num_folds] * (len(members) - 1)]
    members = [
        dataclasses.replace(each, gaussians=each.gaussians.weighted(w))
        for each, w in zip(members, weights, strict=True)
    ]

    tilt_weight = float(options.tilt_weights[0])
    if len(options.tilt_weights) > 1:
        linear = [flexible.as_feature_prior(likelihood, solution.objective.population(vector)) for vector in vectors]
        tilt_weight, gains = refits.best_tilt(
            held, learned.without_each_fold if learned and share < 0.5 else linear, options.tilt_weights
        )
        tilts = tuple((weight, scores.chosen - gain) for weight, gain in zip(options.tilt_weights, gains, strict=True))
        scores = scores._replace(tilts=tilts, chosen=dict(tilts)[tilt_weight])
    if options.compare:
        alone, pooled = refits.baselines(likelihood, held, forecast.losses)
        scores = scores._replace(no_pooling=score(forecast) + alone, complete_pooling=score(forecast) + pooled)
    meter.stage(100)
    meter.tick(1)
    return GroupsPrior(tuple(members), learned, solution, doubt, tilt_weight, scores, held, forecast)
