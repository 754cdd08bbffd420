"""A prior for the next group, from earlier ones: linear, or mixed with flexible ones as held-out groups advise."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from jgprior import _defaults
from jgprior._core.precision import in_float64
from jgprior._core.resuming import resumable
from jgprior._core.types import Progress
from jgprior.grouped import flexible, levels, optimum
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.doubt import Doubt, doubt_about
from jgprior.grouped.forecast import Forecast, NewRows, linear_forecast, without_each_fold
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.model import has_noise
from jgprior.grouped.new_group import prior_for_a_new_group
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, Solution, given_the_process, solve
from jgprior.grouped.trained import as_feature_prior
from jgprior.grouped.windows import HeldOut, Shuffled
from jgprior.grouped.workers import threads
from jgprior.learning import candidates, refits
from jgprior.learning.candidates import Candidate, Iterate
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import FeatureNetwork, Member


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
    time: int | None = None
    """The place of the input along which each group wanders."""
    amounts: Amounts | None = None
    """Of a positive target, which a flexible prior may then warp."""
    must_warp: bool = False


class Scores(NamedTuple):
    """Mean losses of held-out groups. They made the choices too, so these are a little optimistic."""

    chosen: float
    linear: float
    flexible: float | None = None
    tilts: tuple[tuple[float, float], ...] = ()
    """Each weight that was tried, with its loss."""
    no_pooling: float | None = None
    complete_pooling: float | None = None
    warped: float | None = None
    """The flexible prior's, with a warp of the target."""

    def by_name(self, shift: float = 0.0) -> dict[str, float]:
        named = {name.replace("_", " "): value for name, value in self._asdict().items() if name != "tilts"}
        named |= {f"tilt {weight:g}": loss for weight, loss in self.tilts}
        return {name: float(loss + shift) for name, loss in named.items() if loss is not None}


class GroupsPrior(NamedTuple):
    members: tuple[Member, ...]
    """The linear one, then any flexible ones. Their weights sum to 1."""
    candidates: tuple[Candidate, ...]
    solution: Solution
    doubt: Doubt
    one_level: tuple[Solution, Doubt]
    """The same without noise levels. Its spread is that over all groups, quiet or noisy."""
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


def _descent(
    coordinates: Coordinates,
    vectors: np.ndarray,
    one_level: np.ndarray,
    held: HeldOut,
    options: Options,
    learns_power: bool = False,
) -> flexible.Descent:
    num_rows, num_inputs = held.shuffled.table.x.shape
    is_default = isinstance(options.network, str)
    first = held.shuffled.num_folds * learns_power  # networks that start apart make a better mixture
    networks = [
        FeatureNetwork(num_inputs, seed=[options.seed, first + fold]) if is_default else options.network
        for fold in range(len(vectors))
    ]
    num_steps = options.num_steps or int(np.clip(num_rows // 25_000 * 500, 500, 4000))
    return flexible.Descent.of(
        coordinates,
        vectors,
        one_level,
        networks,
        held,
        num_steps,
        options.seed,
        options.amounts,
        learns_power=learns_power,
    )


def _mixture(linear: Member, flexible: Sequence[Member], amounts: Amounts | None) -> tuple[Member, ...]:
    """If any member is warped, all are kept above zero. If none is, the target is left as it was."""
    is_warped = any(member.box_cox is not None and member.box_cox.power != 1 for member in flexible)
    if is_warped and amounts is not None:
        return dataclasses.replace(linear, box_cox=BoxCox(np.ones(()), amounts)), *flexible
    return linear, *(dataclasses.replace(member, box_cox=None) for member in flexible)


@in_float64()
def learn_from_groups(likelihood: Likelihood, table: Table, hyperprior: Hyperprior, options: Options) -> GroupsPrior:
    """`table.x` is on a scale of about 1, as is a target that has units."""
    fold_rng, doubt_rng = np.random.default_rng(options.seed).spawn(2)
    meter, is_flexible = Meter(options.progress), options.network is not None
    model = Model.of(likelihood, table, options.varying, hyperprior, True, options.is_pool, time=options.time)
    shuffled = Shuffled.of(table, fold_rng, options.time)
    held = shuffled.held_out(options.n, 128 if is_flexible and len(shuffled.sizes) > 128 else 32, fold_rng)
    compiling: Future[Any] | None = None
    if is_flexible:
        zeros = np.zeros((1, model.coordinates.size))
        blank = _descent(model.coordinates, zeros, zeros, held, options)
        compiling = threads().submit(blank.compile)
    elif options.time is not None:  # the smoother compiles on an idle core
        compiling = threads().submit(
            NewRows.held_out, likelihood, jax.tree.map(lambda leaf: leaf[0], model.start), held, 0
        )

    meter.stage(30 if is_flexible else 60)
    max_steps = options.num_steps or optimum.MAX_STEPS
    one_level = solve(levels.with_one_level(model), table, 1 if options.is_pool else None, max_steps, meter.tick)
    solution = given_the_process(model, levels.with_levels(model, one_level, max_steps))
    one_level = given_the_process(model, one_level)
    meter.stage(50 if is_flexible else 99)
    draws, coordinates = doubt_about(one_level, doubt_rng, options.num_draws), solution.objective.coordinates
    doubt = draws._replace(vectors=levels.moved(draws.vectors, one_level, solution))
    by_fold = without_each_fold(one_level, shuffled.folds)
    vectors = levels.moved(by_fold, one_level, solution)
    if compiling is not None:
        compiling.result()
    forecast = linear_forecast(solution, held, coordinates.populations(vectors))
    score = lambda forecast: float(np.nan_to_num(held.by_group(forecast.losses).mean(), nan=math.inf, posinf=math.inf))
    scores, learned, shares = Scores(score(forecast), score(forecast)), list[Candidate](), np.ones(1)

    if is_flexible:
        # A power and noise levels each add parameters, so such a descent must not meet the checkpoint of one without.
        name = ("flexible" if options.amounts is None else "warped") + "-levels" * has_noise(likelihood)
        iterate = options.iterate or (lambda *loop: resumable(name, (), *loop))
        kinds = ["flexible"] * (not options.must_warp) + ["warped"] * (options.amounts is not None)
        for count, kind in enumerate(kinds, start=1):
            meter.stage(50 + 49 * count / len(kinds))
            descent = _descent(coordinates, vectors, by_fold, held, options, learns_power=kind == "warped")
            learned.append(Candidate.of(descent, iterate, meter.tick))
            scores = scores._replace(**{kind: score(learned[-1].forecast)})  # type: ignore[arg-type]
        forecasts = [forecast, *(each.forecast for each in learned)]
        shares = candidates.best_shares(forecasts, len(shuffled.sizes), score, is_flexible=options.must_warp)
        forecast = Forecast.mixed(forecasts, shares) if shares[0] < 1 else forecast
        scores = scores._replace(chosen=score(forecast))
    linear = Member(prior_for_a_new_group(solution, doubt).weighted(shares[0]), process=coordinates.process)
    chosen = [(each, share) for each, share in zip(learned, shares[1:], strict=True) if share]
    others = [member for each, share in chosen for member in each.members(share, solution, doubt, table)]
    members = _mixture(linear, others, options.amounts)

    tilt_weight = float(options.tilt_weights[0])
    if len(options.tilt_weights) > 1:
        priors = [as_feature_prior(likelihood, solution.objective.population(vector)) for vector in vectors]
        priors = [each.prior for each in learned[0].without_each_fold] if shares[0] < 0.5 else priors
        tilt_weight, gains = refits.best_tilt(held, priors, options.tilt_weights)
        tilts = tuple((weight, scores.chosen - gain) for weight, gain in zip(options.tilt_weights, gains, strict=True))
        scores = scores._replace(tilts=tilts, chosen=dict(tilts)[tilt_weight])
    if options.compare:
        alone, pooled = refits.baselines(likelihood, held, forecast.losses)
        scores = scores._replace(no_pooling=score(forecast) + alone, complete_pooling=score(forecast) + pooled)
    meter.stage(100)
    meter.tick(1)
    return GroupsPrior(
        members, tuple(learned), solution, doubt, (one_level, draws), tilt_weight, scores, held, forecast
    )
