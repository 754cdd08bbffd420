"""A flexible prior: a converged linear one, to which a small network adds a mean, features and a noise level.

Adam descends the evidence of minibatches of groups. A group comes as often as any other, with a run of its rows, so a
step costs the same however many groups there are and however unequal. Member k leaves out fold k, whose groups say
which round was best and when to stop. From that round, each member takes a few last steps on all the groups.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.types import Scalar
from jgprior.grouped.basis import class_contrasts
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.forecast import Forecast, NewRows, predictions, scored
from jgprior.grouped.model import Posteriors, has_noise
from jgprior.grouped.rows import Table
from jgprior.grouped.trained import Frame, OneLevel, Trained, as_feature_prior, penalties
from jgprior.grouped.windows import MAX_SEEN, HeldOut, Windows
from jgprior.grouped.workers import devices, threads
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.process import Process
from jgprior.priors.features import NUM_FEATURES, FeaturePrior, Warp

NUM_ROUNDS = 10
_PATIENCE = 4
"""Rounds without a better held-out loss."""
_MAX_LINEAR_EFFECTS = 6
_ROWS_A_STEP = 256
_STEPS_A_CALL = 50
_LEARNING_RATE = 0.03
_WARM_UP = 0.125
"""The share of the rounds' steps over which the rate rises, so that Adam's first steps do not undo the linear fit."""
_FREE_START = 0.3
"""The share over which the network's penalty rises. At full weight from the start, it would keep the head at zero."""
_NETWORK_PENALTY = 2.0
_LAST_SHARE, _LAST_RATE = 0.2, 0.01
"""Of the steps on all the groups."""
_ADAM = optax.scale_by_adam(0.9, 0.99, 1e-6)


class Finished(NamedTuple):
    prior: FeaturePrior
    process: Process | None
    box_cox: BoxCox | None


class Member(NamedTuple):
    position: Any
    adam: Any
    average: Any
    """Of the recent positions, which takes out the noise of the steps."""


class _Schedule(NamedTuple):
    count: Any
    rates: Any
    averaging: Any
    shares: Any
    """Of the two penalties, beside one group's energy."""
    is_free: Any
    """For each entry of the position."""


def _descend(
    frame: Frame, member: Member, start: Any, batches: Table, schedule: _Schedule
) -> tuple[Member, Posteriors]:
    """The member after the first `count` batches, and those batches' posteriors."""

    def objective(position: Any, tiles: Table, shares: Any) -> tuple[Scalar, Posteriors]:
        trained = frame.unravel(position)
        groups = frame.posteriors(trained, tiles)
        penalty = shares @ jnp.stack(penalties(frame, trained, frame.unravel(start)))
        return penalty - groups.log_evidence.mean(), groups

    slope_of = jax.jit(jax.grad(objective, has_aux=True), inline=True)  # traced once, for its shapes and for the loop

    def step(index: Any, state: tuple[Member, Posteriors]) -> tuple[Member, Posteriors]:
        old, logs = state
        slope, groups = slope_of(old.position, jax.tree.map(lambda leaf: leaf[index], batches), schedule.shares[index])
        direction, adam = _ADAM.update(slope, old.adam)
        position = old.position - schedule.rates[index] * schedule.is_free * direction
        logs = jax.tree.map(lambda log, new: jax.lax.dynamic_update_index_in_dim(log, new, index, 0), logs, groups)
        return Member(position, adam, old.average + schedule.averaging * (position - old.average)), logs

    shapes = jax.eval_shape(slope_of, member.position, jax.tree.map(lambda leaf: leaf[0], batches), schedule.shares[0])[
        1
    ]
    blank = jax.tree.map(lambda each: jnp.zeros((_STEPS_A_CALL, *each.shape), each.dtype), shapes)
    return jax.lax.fori_loop(0, schedule.count, step, (member, blank))


_compiled = quick_jit(_descend, options=SHORT_AXES)


class State(NamedTuple):
    """Between two rounds. A batch job stores it."""

    members: tuple[Member, ...]
    best: Any
    """Each member's average after the best round."""
    scores: Any
    """The held-out loss after each round that has run, and otherwise NaN."""


def _with_learned_inputs(basis: np.ndarray, contrasts: np.ndarray, is_used: bool) -> np.ndarray:
    learned = np.kron(np.eye(NUM_FEATURES), contrasts) * is_used
    return np.block(
        [[basis, np.zeros((len(basis), learned.shape[1]))], [np.zeros((len(learned), basis.shape[1])), learned]]
    )


def _first_root(triangle: np.ndarray, num_intercepts: int, rng: np.random.Generator) -> np.ndarray:
    """The linear fit's main effects, and one for each learned input."""
    directions, sds, _ = np.linalg.svd(triangle, full_matrices=False)
    linear = (directions * sds * np.sign(directions.sum(0)))[:, :_MAX_LINEAR_EFFECTS]
    num_effects, rank = linear.shape
    root = rng.normal(0, 0.05, (num_effects + NUM_FEATURES * num_intercepts, rank + NUM_FEATURES))
    root[:num_effects, :rank] += linear
    root[num_effects:, rank:] += 0.5 * np.eye(NUM_FEATURES).repeat(num_intercepts, axis=0)
    return root


@dataclasses.dataclass(frozen=True)
class Descent:
    frame: Frame
    starts: tuple[np.ndarray, ...]
    held: HeldOut
    num_steps: int
    seed: int
    is_free: np.ndarray
    """For each entry of a position. Descents that differ only in this share one compiled program."""

    @classmethod
    def of(
        cls,
        coordinates: Coordinates,
        vectors: np.ndarray,
        one_level: np.ndarray,
        networks: Any,
        held: HeldOut,
        num_steps: int,
        seed: int,
        amounts: Amounts | None = None,
        *,
        learns_power: bool = False,
    ) -> "Descent":
        """`vectors` are the linear optima without each fold, and `one_level` the same with one level of noise.

        `networks` has one for each fold.
        With `amounts` the target is warped, by a power of 1 unless that is learned.
        """
        likelihood, parts = coordinates.likelihood, coordinates.split(vectors)
        populations, num_inputs = coordinates.populations(vectors), held.shuffled.table.x.shape[1]
        contrasts = class_contrasts(math.prod(likelihood.output_shape))
        num_intercepts, num_effects = contrasts.shape[1], coordinates.effect_basis.shape[1]
        members, process = [], coordinates.process
        for fold, network in enumerate(networks):
            rng = np.random.default_rng([seed, fold])
            root = _first_root(coordinates.triangles(vectors)[fold], num_intercepts, rng)
            pooled = OneLevel(
                _first_root(coordinates.triangles(one_level)[fold], num_intercepts, rng),
                {name: np.asarray(value[fold]) for name, value in coordinates.populations(one_level).own.items()},
            )
            log_spread, tie = (*parts.levels[fold], -2.0, 0.5)[0], (*parts.levels[fold][1:], 0.5)[0]
            members.append(
                Trained(
                    np.pad(parts.mean[fold], (0, NUM_FEATURES * num_intercepts)),
                    root,
                    {name: np.asarray(value[fold]) for name, value in populations.own.items()},
                    np.asarray(log_spread),
                    np.asarray(tie) if likelihood.is_normal and has_noise(likelihood) else None,
                    Warp.start(network, num_inputs, len(contrasts), wanders=process is not None),
                    process and np.array([process.log_amplitudes, process.log_lengths]),
                    pooled if has_noise(likelihood) else None,
                    None if amounts is None else np.asarray(0.5 if learns_power else 1.0),
                )
            )
        mean_basis = _with_learned_inputs(coordinates.mean_basis, contrasts, True)
        effect_basis = _with_learned_inputs(coordinates.effect_basis, contrasts, num_effects > num_intercepts)
        frame = Frame(
            likelihood, mean_basis, effect_basis, members[0], num_intercepts, process and process.clock, amounts
        )
        is_free = np.ones(len(members[0].ravel()))
        is_free[-1] = amounts is None or learns_power  # any power comes last
        return cls(frame, tuple(member.ravel() for member in members), held, num_steps, seed, is_free)

    @property
    def _length(self) -> int:
        """Of a group's run of rows in a batch."""
        wanted = max(np.quantile(self.held.shuffled.sizes, 0.75), self.held.seen.count.max())
        return int(np.clip(2 ** np.ceil(np.log2(wanted)), 8, MAX_SEEN))

    def start(self) -> State:
        adam = lambda position: optax.ScaleByAdamState(np.zeros((), np.int32), 0 * position, 0 * position)
        members = tuple(Member(position, adam(position), position) for position in self.starts)
        return State(members, np.array(self.starts), np.full(NUM_ROUNDS, np.nan))

    @property
    def _steps_in_rounds(self) -> int:
        return self.num_steps - int(_LAST_SHARE * self.num_steps)

    def _call(self, fold: int, member: Member, windows: Windows, rates: np.ndarray) -> tuple[Member, Posteriors]:
        """For at most `_STEPS_A_CALL` steps."""
        shuffled = self.held.shuffled
        padded = Windows._make(np.resize(leaf, (_STEPS_A_CALL, leaf.shape[1])) for leaf in windows)
        time = None if self.frame.clock is None else round(float(self.frame.clock)) - 1
        batches = shuffled.tiles(padded, self._length, time)._replace(groups=None)
        risen = np.minimum((member.adam.count + np.arange(_STEPS_A_CALL)) / (_FREE_START * self._steps_in_rounds), 1)
        # The network's share is by the rows of typical groups, of which a batch sees only a run.
        of_network = _NETWORK_PENALTY * risen * min(self._length / np.median(shuffled.sizes), 1)
        shares = np.column_stack([np.ones(_STEPS_A_CALL), of_network]) / np.sum(shuffled.folds != fold)
        averaging = np.clip(3 * NUM_ROUNDS / self._steps_in_rounds, 0.05, 1)
        count, rates = np.asarray(len(rates)), np.resize(rates, _STEPS_A_CALL)
        schedule = _Schedule(count, rates, np.asarray(averaging), shares, self.is_free)
        batches = jax.device_put(batches, (available := devices())[fold % len(available)])
        return jax.tree.map(np.asarray, _compiled(self.frame, member, self.starts[fold], batches, schedule))

    def compile(self) -> None:
        """It needs only the shapes, so it can be done while the linear prior is still being fitted."""
        self._stepped(0, self.start().members[0], np.zeros(1), np.zeros(1, int), 0)

    def _stepped(self, fold: int, member: Member, rates: np.ndarray, groups: np.ndarray, index: int) -> Member:
        """Its batches depend on the seed and the round alone, so a resumed run repeats an unbroken one."""
        rng = np.random.default_rng([self.seed, fold, index])
        for first in range(0, len(rates), _STEPS_A_CALL):
            some = rates[first : first + _STEPS_A_CALL]
            windows = self.held.shuffled.training(groups, (len(some), _ROWS_A_STEP // self._length), self._length, rng)
            member = self._call(fold, member, windows, some)[0]
        return member

    def _trained(self, fold: int, member: Member, index: int) -> Member:
        total = self._steps_in_rounds
        steps = np.arange(index * total // NUM_ROUNDS, (index + 1) * total // NUM_ROUNDS)
        warmth = np.minimum((1 + steps) / (_WARM_UP * total), 1)
        rates = _LEARNING_RATE * warmth * (1 + np.cos(np.pi * steps / total)) / 2
        return self._stepped(fold, member, rates, np.flatnonzero(self.held.shuffled.folds != fold), index)

    def finished(self, state: State) -> np.ndarray:
        """Each member's position after the last steps. A quarter more groups is worth much where they are few."""
        rates = np.linspace(_LAST_RATE, 0, self.num_steps - self._steps_in_rounds, endpoint=False)
        everyone = np.arange(len(self.held.shuffled.sizes))

        def finish(fold: int, member: Member, best: np.ndarray) -> np.ndarray:
            return self._stepped(fold, Member(best, member.adam, best), rates, everyone, NUM_ROUNDS).average

        return np.array(list(threads().map(finish, range(len(state.best)), state.members, state.best)))

    def _forecast(self, fold: int, position: np.ndarray) -> Forecast:
        # Steps of no length give the posteriors, with no second program to compile.
        windows = Windows._make(leaf[fold].reshape(-1, _ROWS_A_STEP // self._length) for leaf in self.held.seen)
        still = self.start().members[fold]._replace(position=position)
        groups = self._call(fold, still, windows, np.zeros(len(windows.group)))[1]
        (places, owners), table = self.held.scored_rows(fold), self.held.shuffled.table
        groups = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[owners], groups)
        trained = self.frame.unravel(position)
        likelihood, population, box_cox = (
            self.frame.likelihood,
            self.frame.population(trained),
            self.frame.box_cox(trained),
        )
        rows = NewRows.held_out(likelihood, population, self.held, fold, trained.warp, box_cox)
        mixture = predictions(likelihood, population.own, population.levels, rows, groups).unwarped(box_cox)
        return scored(mixture, table.y[places], groups.log_evidence)

    @np.errstate(all="ignore")
    def forecast(self, positions: Any) -> Forecast:
        return Forecast.joined(list(threads().map(self._forecast, range(len(positions)), positions)))

    def round(self, state: State, index: int) -> State:
        state = jax.tree.map(np.array, state)
        so_far = state.scores[:index]
        if index and (not np.isfinite(so_far[-1]) or index - 1 - so_far.argmin() >= _PATIENCE):
            return state
        folds = range(len(state.members))
        members = tuple(threads().map(self._trained, folds, state.members, [index] * len(folds)))
        averages = np.array([member.average for member in members])
        is_finite = np.isfinite(averages).all()
        state.scores[index] = self.held.by_group(self.forecast(averages).losses).mean() if is_finite else np.inf
        state.scores[index] = np.nan_to_num(state.scores[index], nan=np.inf, posinf=np.inf)
        is_best = state.scores[index] < so_far.min(initial=np.inf)
        return State(members, averages if is_best else state.best, state.scores)

    def result(self, position: np.ndarray) -> Finished:
        trained = self.frame.unravel(np.asarray(position))
        population = self.frame.population(trained)
        prior = as_feature_prior(self.frame.likelihood, population, trained.warp)
        return Finished(prior, population.process, self.frame.box_cox(trained))
