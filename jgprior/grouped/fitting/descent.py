"""A flexible prior: a converged linear one, to which a small network adds a mean, features and a noise level.

Adam descends the evidence of minibatches of groups. A group comes as often as any other, with a run of its rows, so a
step costs the same however many groups there are and however unequal. Run k leaves out fold k, whose groups say
which round was best and when to stop. From that round, each run takes a few last steps on all the groups.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.hardware import local_devices
from jgprior._core.loops import counted_loop
from jgprior._core.types import Scalar
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.fitting import validation
from jgprior.grouped.fitting.trainable import Frame, OneLevel, Trainable, penalties, ravel
from jgprior.grouped.fitting.validation import Forecast
from jgprior.grouped.fitting.warp import POWER_CENTRE
from jgprior.grouped.fitting.windows import MAX_SEEN, HeldOut, Windows
from jgprior.grouped.model.basis import class_contrasts
from jgprior.grouped.model.parameters import Coordinates
from jgprior.grouped.posterior.states import states_of_fits
from jgprior.grouped.structure.workers import threads
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.features import NUM_FEATURES, FeatureMap, FeaturePredictor
from jgprior.models.layout import has_noise, has_normal_noise, layout_of
from jgprior.models.table import Table
from jgprior.priors.populations import Population, Submodel, stacked, taken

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
_START_LEVELS = -2.0, 0.5
"""ln of their sd, and their tie, where the linear fit has none."""
_ADAM = optax.scale_by_adam(0.9, 0.99, 1e-6)


class Run(NamedTuple):
    """Of Adam."""

    position: Float[Any, "size"]
    adam: optax.ScaleByAdamState
    average: Float[Any, "size"]
    """Of the recent positions, which takes out the noise of the steps."""


class _Schedule(NamedTuple):
    count: Int[Any, ""]
    rates: Float[Any, "steps"]
    averaging: Float[Any, ""]
    shares: Float[Any, "steps 2"]
    """Of the two penalties, beside one group's energy."""
    is_free: Float[Any, "size"]
    """For each entry of the position."""


def _descend(frame: Frame, run: Run, start: Any, batches: Table, schedule: _Schedule) -> tuple[Run, GroupFits]:
    """The run after the first `count` batches, and those batches' fits."""

    def objective(position: Any, tiles: Table, shares: Any) -> tuple[Scalar, GroupFits]:
        trainable = frame.unravel(position)
        groups = frame.fits(trainable, tiles)
        penalty = shares @ jnp.stack(penalties(frame, trainable, frame.unravel(start)))
        return penalty - groups.log_evidence.mean(), groups

    gradient_of = jax.jit(
        jax.grad(objective, has_aux=True), inline=True
    )  # traced once, for its shapes and for the loop

    def step(index: Any, state: tuple[Run, GroupFits]) -> tuple[Run, GroupFits]:
        old, logs = state
        gradient, groups = gradient_of(old.position, taken(batches, index), schedule.shares[index])
        direction, adam = _ADAM.update(gradient, old.adam)
        position = old.position - schedule.rates[index] * schedule.is_free * direction
        logs = jax.tree.map(lambda log, new: jax.lax.dynamic_update_index_in_dim(log, new, index, 0), logs, groups)
        return Run(position, adam, old.average + schedule.averaging * (position - old.average)), logs

    shapes = jax.eval_shape(gradient_of, run.position, taken(batches, 0), schedule.shares[0])[1]
    zeros = jax.tree.map(lambda each: jnp.zeros((_STEPS_A_CALL, *each.shape), each.dtype), shapes)
    return counted_loop(0, schedule.count, step, (run, zeros), _STEPS_A_CALL)


@quick_jit
def _unravelled(frame: Frame, position: Any) -> tuple[Population, FeatureMap, BoxCox | None]:
    trainable = frame.unravel(position)
    return frame.population(trainable), trainable.feature_map, frame.box_cox(trainable)


_compiled = quick_jit(_descend, options=SHORT_AXES)


class DescentState(NamedTuple):
    """Between two rounds. A batch job stores it."""

    runs: tuple[Run, ...]
    best: Float[Any, "folds size"]
    """Each run's average after the best round."""
    scores: Float[Any, "rounds"]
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
    time_index: int | None

    @classmethod
    def of(
        cls,
        coordinates: Coordinates,
        vectors: np.ndarray,
        one_level: np.ndarray,
        networks: Sequence[Any],
        held: HeldOut,
        num_steps: int,
        seed: int,
        *,
        time_index: int | None,
        amounts: Amounts | None,
        learns_power: bool = False,
    ) -> "Descent":
        """`vectors` are the linear optima without each fold, and `one_level` the same with one level of noise.

        `networks` has one for each fold.
        With `amounts` the target is warped, by a power of 1 unless that is learned.
        """
        likelihood, process = coordinates.likelihood, coordinates.process
        contrasts = class_contrasts(layout_of(likelihood).outputs)
        num_intercepts, num_inputs = contrasts.shape[1], held.shuffled.table.x.shape[1]

        def start(fold: int) -> Trainable:
            rng, both = np.random.default_rng([seed, fold]), np.array([vectors[fold], one_level[fold]])
            root, pooled_root = (_first_root(triangle, num_intercepts, rng) for triangle in coordinates.triangles(both))
            dispersions, blocks = coordinates.populations(both).own, coordinates.split(vectors[fold])
            levels = np.array(_START_LEVELS)
            levels[: len(blocks.levels)] = blocks.levels
            trainable = Trainable(
                mean=np.pad(blocks.mean, (0, NUM_FEATURES * num_intercepts)),
                root=root,
                dispersion=taken(dispersions, 0),
                log_level_sd=levels[0],
                tie=levels[1] if has_normal_noise(likelihood) else None,
                feature_map=FeatureMap.start(
                    networks[fold], num_inputs, len(contrasts), has_process=process is not None
                ),
                process=process and np.array(process),
                one_level=OneLevel(pooled_root, taken(dispersions, 1)) if has_noise(likelihood) else None,
                power=None if amounts is None else np.float64(POWER_CENTRE if learns_power else 1),
            )
            return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.floating) else leaf, trainable)

        starts = [start(fold) for fold in range(len(networks))]
        has_slopes = coordinates.effect_basis.shape[1] > num_intercepts
        mean_basis = _with_learned_inputs(coordinates.mean_basis, contrasts, True)
        effect_basis = _with_learned_inputs(coordinates.effect_basis, contrasts, has_slopes)
        frame = Frame(likelihood, mean_basis, effect_basis, starts[0], num_intercepts, amounts)
        positions = tuple(map(ravel, starts))
        is_free = np.ones(len(positions[0]))
        is_free[-1] = amounts is None or learns_power  # any power comes last
        return cls(frame, positions, held, num_steps, seed, is_free, time_index)

    @property
    def _length(self) -> int:
        """Of a group's run of rows in a batch."""
        wanted = max(np.quantile(self.held.shuffled.sizes, 0.75), self.held.seen.count.max())
        return int(np.clip(2 ** np.ceil(np.log2(wanted)), 8, MAX_SEEN))

    def start(self) -> DescentState:
        adam = lambda position: optax.ScaleByAdamState(np.zeros((), np.int32), 0 * position, 0 * position)
        runs = tuple(Run(position, adam(position), position) for position in self.starts)
        return DescentState(runs, np.array(self.starts), np.full(NUM_ROUNDS, np.nan))

    @property
    def _steps_in_rounds(self) -> int:
        return self.num_steps - int(_LAST_SHARE * self.num_steps)

    def _call(self, fold: int, run: Run, windows: Windows, rates: np.ndarray) -> tuple[Run, GroupFits]:
        """For at most `_STEPS_A_CALL` steps."""
        shuffled = self.held.shuffled
        padded = Windows._make(np.resize(leaf, (_STEPS_A_CALL, leaf.shape[1])) for leaf in windows)
        batches = shuffled.tiles(padded, self._length)._replace(codes=None)
        risen = np.minimum((run.adam.count + np.arange(_STEPS_A_CALL)) / (_FREE_START * self._steps_in_rounds), 1)
        # The network's share is by the rows of typical groups, of which a batch sees only a run.
        of_network = _NETWORK_PENALTY * risen * min(self._length / np.median(shuffled.sizes), 1)
        shares = np.column_stack([np.ones(_STEPS_A_CALL), of_network]) / np.sum(shuffled.folds != fold)
        averaging = np.clip(3 * NUM_ROUNDS / self._steps_in_rounds, 0.05, 1)
        count, rates = np.asarray(len(rates)), np.resize(rates, _STEPS_A_CALL)
        schedule = _Schedule(count, rates, np.asarray(averaging), shares, self.is_free)
        available = local_devices()
        batches = jax.device_put(batches, available[fold % len(available)])
        return jax.tree.map(np.asarray, _compiled(self.frame, run, self.starts[fold], batches, schedule))

    def compile(self) -> None:
        """It needs only the shapes, so it can be done while the linear prior is still being fitted."""
        self._stepped(0, self.start().runs[0], np.zeros(1), np.zeros(1, int), 0)

    def _stepped(self, fold: int, run: Run, rates: np.ndarray, groups: np.ndarray, index: int) -> Run:
        """Its batches depend on the seed and the round alone, so a resumed run repeats an unbroken one."""
        rng = np.random.default_rng([self.seed, fold, index])
        for first in range(0, len(rates), _STEPS_A_CALL):
            some = rates[first : first + _STEPS_A_CALL]
            windows = self.held.shuffled.training(groups, (len(some), _ROWS_A_STEP // self._length), self._length, rng)
            run = self._call(fold, run, windows, some)[0]
        return run

    def _trained(self, fold: int, run: Run, index: int) -> Run:
        total = self._steps_in_rounds
        steps = np.arange(index * total // NUM_ROUNDS, (index + 1) * total // NUM_ROUNDS)
        warmth = np.minimum((1 + steps) / (_WARM_UP * total), 1)
        rates = _LEARNING_RATE * warmth * (1 + np.cos(np.pi * steps / total)) / 2
        return self._stepped(fold, run, rates, np.flatnonzero(self.held.shuffled.folds != fold), index)

    def finished(self, state: DescentState) -> np.ndarray:
        """Each run's position after the last steps. A quarter more groups is worth much where they are few."""
        rates = np.linspace(_LAST_RATE, 0, self.num_steps - self._steps_in_rounds, endpoint=False)
        everyone = np.arange(len(self.held.shuffled.sizes))

        def finish(fold: int, run: Run, best: np.ndarray) -> np.ndarray:
            return self._stepped(fold, Run(best, run.adam, best), rates, everyone, NUM_ROUNDS).average

        return np.array(list(threads().map(finish, range(len(state.best)), state.runs, state.best)))

    @np.errstate(all="ignore")
    def forecast(self, positions: np.ndarray) -> Forecast:
        def forecaster(fold: int, seen: Table, scored: Table) -> Forecast:
            # Steps of no length give the groups' fits, with no second program to compile.
            windows = Windows._make(leaf[fold].reshape(-1, _ROWS_A_STEP // self._length) for leaf in self.held.seen)
            still = self.start().runs[fold]._replace(position=positions[fold])
            fits = self._call(fold, still, windows, np.zeros(len(windows.group)))[1]
            shown, seen, scored = validation.renumbered(seen, scored)
            states = states_of_fits(jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[shown], fits))
            return validation.of_states(self.frame.likelihood, self.submodel(positions[fold]), states, seen, scored)

        return validation.forecast(self.held, forecaster, threads().map)

    def round(self, state: DescentState, index: int) -> DescentState:
        state = jax.tree.map(np.array, state)
        so_far = state.scores[:index]
        if index and (not np.isfinite(so_far[-1]) or index - 1 - so_far.argmin() >= _PATIENCE):
            return state
        folds = range(len(state.runs))
        runs = tuple(threads().map(self._trained, folds, state.runs, [index] * len(folds)))
        averages = np.array([run.average for run in runs])
        is_finite = np.isfinite(averages).all()
        state.scores[index] = validation.score(self.held, self.forecast(averages)) if is_finite else np.inf
        is_best = state.scores[index] < so_far.min(initial=np.inf)
        return DescentState(runs, averages if is_best else state.best, state.scores)

    def submodel(self, position: np.ndarray) -> Submodel:
        """With one population, and no projection of its features."""
        population, feature_map, box_cox = jax.device_get(_unravelled(self.frame, position))
        predictor = FeaturePredictor.unprojected(feature_map, self.held.shuffled.table.x.shape[1])
        submodel = Submodel.of_prior(np.zeros(1), stacked([population]))
        return submodel._replace(predictor=predictor, box_cox=box_cox, time_index=self.time_index)
