"""A family's parameters at the optimum of related tasks' evidence, by the engine of `grouped`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.trees import count_parameters
from jgprior._core.types import Key, Progress
from jgprior.errors import InputError
from jgprior.grouped.fitting import optimum
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.fitting.populations import Meter
from jgprior.learning.comparison import BASELINE_SCALES, Comparison
from jgprior.learning.hyper import Hyper
from jgprior.learning.learned import LearnedPrior
from jgprior.learning.learner import Learner
from jgprior.learning.setting import Setting
from jgprior.learning.task_evidence import Problem, TaskEvidence, TaskObjective
from jgprior.learning.tasks import HeldOut, Tasks, count_held_out

MAX_EFFECTS, MAX_PARAMETERS = 12, 200
_BOX, _MAX_BOXES, _STEPS_A_BOX = 0.5, 20, 60


class Optimum(NamedTuple):
    vector: np.ndarray
    root: np.ndarray
    log_evidence: float
    convergence: Convergence


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf, tree)


def _as_vector(hyper: Hyper) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(hyper)], dtype=float)


def _as_hyper(vector: np.ndarray, like: Hyper) -> Hyper:
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
    shaped = [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, jax.device_put(shaped))


def _minimum(function: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray) -> np.ndarray:
    """Of a pooled loss. It is sought in a series of boxes, so that no step leaps to a flat region."""
    from scipy.optimize import minimize

    def scaled(point: np.ndarray, scales: np.ndarray, z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(point + scales * z)
        return value, scales * gradient

    point, box = start, {"bounds": [(-_BOX, _BOX)] * len(start), "options": {"maxiter": _STEPS_A_BOX}}
    for _ in range(_MAX_BOXES):
        scales = np.abs(point) + 0.5
        walled = optimum.Walled(functools.partial(scaled, point, scales), len(start))
        minimize(walled, 0 * start, jac=True, method="L-BFGS-B", **box)
        point = point + scales * walled.best
        if np.abs(walled.best).max() < _BOX and not (walled.has_met_wall and walled.best.any()):
            break
    return point


@dataclasses.dataclass(frozen=True)
class Solver:
    setting: Setting
    tasks: Tasks
    n: int
    validation: float
    tilt_weights: np.ndarray
    key: Key
    max_steps: int
    learn_noise: bool
    descent: Callable[[], Learner]
    may_descend: bool
    """If the model turns out not to be smooth enough."""

    @property
    def _start(self) -> Hyper:
        return Hyper.of(self.setting, learn_lam=False, learn_noise=self.learn_noise)

    def _evidence(self, tasks: Tasks, tilt_weight: float = 0.0, alone: float = 0.0) -> TaskEvidence:
        setting = _widened(self.setting)
        setting = eqx.tree_at(lambda each: each.lam, setting, np.asarray(1.0)) if alone else setting
        problem = Problem(setting, _widened(self._start), np.asarray(float(tilt_weight)), np.asarray(float(alone)))
        return TaskEvidence(problem, _widened(tasks), len(self.tasks))

    def _optimum(self, evidence: TaskEvidence, start: np.ndarray, meter: Meter) -> Optimum:
        objective = TaskObjective(evidence, len(start), tick=meter.tick)
        state = optimum.minimise(objective, start, objective.guessed_curvature(start), self.max_steps, True)
        objective = objective.with_nodes(int(state.num_nodes))
        at_end = evidence.integrals(state.vector, (optimum.finer(objective) or objective).num_nodes)
        failed = np.flatnonzero(~(at_end.converged & np.isfinite(at_end.log_evidence)))
        convergence = Convergence(
            converged=bool(state.shortfall <= optimum.TOLERANCE and not len(failed)),
            num_steps=int(state.num_steps),
            gradient=math.sqrt(2 * state.shortfall),
            curvature=float(state.least_curvature),
            zero_variances=0,
            failed_groups=tuple(failed.tolist()),
            num_nodes=objective.num_nodes,
            bias=float(state.bias) if state.bias > optimum.allowed_bias(objective) else 0.0,
        )
        return Optimum(
            state.vector,
            state.dense,
            float(np.nan_to_num(at_end.log_evidence.sum(), nan=-np.inf, neginf=-np.inf)),
            convergence,
        )

    def _first_optimum(self, evidence: TaskEvidence, meter: Meter) -> Optimum:
        """From one fit to all the rows, lest a poor start be taken for a wide spread; or from the start itself."""
        start, size = _as_vector(self._start), evidence.num_effects

        def pooled(vector: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = evidence.pooled(np.pad(vector, (0, size)), is_centred=True)
            return value, gradient[:-size]

        if not np.isfinite(pooled(start)[0]):
            raise InputError(
                "The loss is NaN or infinite at the centre of the family, where learning starts. Start its parameters "
                "where the model is defined, and check the rows for missing values."
            )
        attempts = []
        for vector in (_minimum(pooled, start), start):
            evidence.forget_modes()
            attempts.append(self._optimum(evidence, vector, meter))
            if attempts[-1].convergence.converged:
                return attempts[-1]
        return max(attempts, key=lambda attempt: attempt.log_evidence)

    def _split(self) -> tuple[Tasks, HeldOut]:
        rng, tasks = np.random.default_rng(np.asarray(jax.random.key_data(self.key))), jax.device_get(self.tasks)
        held, kept = np.split(rng.permutation(len(tasks)), [count_held_out(len(tasks), self.validation)])
        take = lambda chosen: jax.tree.map(lambda leaf: leaf[chosen], tasks)
        mask = take(held).mask
        ranks, sizes = np.argsort(np.argsort(np.where(mask, rng.random(mask.shape), 2))), mask.sum(1, keepdims=True)
        is_shown = ranks < np.where(sizes > self.n, self.n, sizes // 2)
        return take(kept), HeldOut(Tasks(take(held).rows, is_shown), Tasks(take(held).rows, mask & ~is_shown))

    def _score(self, held_out: HeldOut, vector: np.ndarray, tilt_weight: float = 0.0, alone: float = 0.0) -> float:
        query = jax.device_get(held_out.query)
        is_shown = np.pad(held_out.support.mask, ((0, 0), (0, query.mask.shape[1] - held_out.support.mask.shape[1])))
        score = self._evidence(Tasks(query.rows, is_shown), tilt_weight, alone).score(vector, query.mask)
        return score if np.isfinite(score) else np.inf

    def _compare(self, earlier: Tasks, held_out: HeldOut, vector: np.ndarray, tilt_weight: float) -> Comparison:
        """Complete pooling learns the likelihood's shared parameters anew, since its noise must take in the spread."""
        evidence, queries = self._evidence(earlier), self._evidence(jax.device_get(held_out.query))
        point, pooled_losses = np.r_[vector, self._centre(evidence, vector)], []
        for scale in BASELINE_SCALES[::-1]:
            precisions = (np.arange(len(point)) >= len(vector)) / scale**2

            def energy(point: np.ndarray, precisions: np.ndarray = precisions) -> tuple[float, np.ndarray]:
                value, gradient = evidence.pooled(point, is_centred=False)
                return value + precisions @ point**2 / 2, gradient + precisions * point

            point = _minimum(energy, point)
            pooled_losses.append(queries.pooled(point, is_centred=False)[0] / held_out.query.mask.sum())
        alone = min(self._score(held_out, vector, alone=scale) for scale in BASELINE_SCALES)
        return Comparison._make([self._score(held_out, vector, tilt_weight), alone, np.nanmin(pooled_losses)])

    @staticmethod
    def _centre(evidence: TaskEvidence, vector: np.ndarray) -> np.ndarray:
        """A typical task's θ."""
        if evidence.problem.is_gaussian:
            return np.concatenate(
                [np.ravel(leaf) for leaf in jax.tree.leaves(_as_hyper(vector, evidence.problem.hyper).family.loc)]
            )
        return np.median(evidence.integrals(vector, 1).mode, axis=0)

    def solve(
        self, progress: Progress | None = None, test: HeldOut | None = None
    ) -> tuple[LearnedPrior, Comparison | None] | None:
        """The prior, and how it does on any `test` tasks. None if a descent should take over."""
        meter, weights, held_out, on_test = Meter(progress), self.tilt_weights, None, None
        with in_float64():
            meter.stage(50)
            best = self._first_optimum(self._evidence(self.tasks, weights[0]), meter)
            if self.may_descend and (best.convergence.failed_groups or not np.isfinite(best.log_evidence)):
                return None
            meter.stage(99)
            objectives, scores, chosen = (
                [-best.log_evidence / np.sum(self.tasks.mask)] * len(weights),
                [np.nan] * len(weights),
                0,
            )
            if self.validation:
                kept, held = self._split()
                fits = [self._optimum(self._evidence(kept, weight), best.vector, meter) for weight in weights]
                objectives = [-fit.log_evidence / kept.mask.sum() for fit in fits]
                scores = [self._score(held, fit.vector, weight) for fit, weight in zip(fits, weights, strict=True)]
                chosen = int(np.argmin(np.where([fit.convergence.converged for fit in fits], scores, np.inf)))
                held_out = self._compare(kept, held, fits[chosen].vector, weights[chosen])
            if chosen:
                best = self._optimum(self._evidence(self.tasks, weights[chosen]), fits[chosen].vector, meter)
            if test is not None:
                on_test = self._compare(jax.device_get(self.tasks), test, best.vector, weights[chosen])
        meter.stage(100)
        meter.tick(1)
        lam = self.setting.lam
        on_device = lambda values: jax.device_put(np.asarray(values, lam.dtype))
        at = _as_hyper(best.vector, self._start).into(self.setting, None)
        learned = LearnedPrior(
            base=at.family,
            tilt_weight=on_device(weights[chosen]),
            lam=lam,
            model=at.model,
            reference=None,
            objective=on_device(np.c_[objectives] / float(lam)),
            validation_loss=on_device(np.c_[scores]),
            held_out=held_out and Comparison._make(map(on_device, held_out)),
            convergence=best.convergence,
            log_evidence=best.log_evidence,
            has_learned_noise=self.learn_noise,
            covariance_root=best.root,
        )
        return learned, on_test


def serves(setting: Setting, learn_noise: bool) -> bool:
    """Few parameters, and a prior with one mode. A network has too many for a Gaussian at its mode to mean much."""
    size = sum(leaf.size for leaf in jax.tree.leaves(Hyper.of(setting, learn_lam=False, learn_noise=learn_noise)))
    return (
        count_parameters(setting.like) <= MAX_EFFECTS
        and size <= MAX_PARAMETERS
        and not hasattr(setting.family, "logits")
    )
