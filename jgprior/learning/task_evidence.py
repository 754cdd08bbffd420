"""The evidence of related tasks under any smooth model and family, for the engine of `grouped`.

    −ln evidence of a task = −ln ∫ exp(−λ·Σℓ(θ) − w·n·J(θ))·base(θ) dθ

Under a Gaussian family the integral is over its standard noise, and otherwise over θ itself.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.trees import count_parameters, flatten, flatten_samples, ravel
from jgprior.grouped.evidence.batching import compiled_nodes
from jgprior.grouped.evidence.differences import Integrals, integrals
from jgprior.grouped.evidence.laplace import LEAST_PIVOT, Nodes, random_signs
from jgprior.grouped.fitting.curvature import Curvature
from jgprior.grouped.structure.workers import threads
from jgprior.inference.predictive import even_normals
from jgprior.learning.hyper import Hyper
from jgprior.learning.inner import NUM_SCORING_DRAWS, average_loss
from jgprior.learning.setting import Setting, given
from jgprior.learning.tasks import Tasks

_ROWS_A_CALL = 2048


class Problem(NamedTuple):
    """Its numbers are traced, so one program serves every tilt, and no pooling too."""

    setting: Setting
    hyper: Hyper
    """It gives the shapes."""
    tilt_weight: Any
    alone: Any
    """If above 0, the family is replaced by a centred normal of this sd."""

    @property
    def is_gaussian(self) -> bool:
        return hasattr(self.setting.family, "colour")

    def at(self, vector: Any) -> Setting:
        return ravel_pytree(self.hyper)[1](vector).into(self.setting, self.tilt_weight)

    def theta(self, setting: Setting, u: Any) -> Any:
        return jnp.where(self.alone > 0, self.alone * u, setting.family.colour(u) if self.is_gaussian else u)

    def centre(self, setting: Setting, task: Tasks) -> Any:
        """The u at the middle of a task's prior."""
        family = given(setting.family, task.rows)
        if self.is_gaussian:
            return jnp.zeros_like(flatten(setting.like))
        if hasattr(family, "median"):
            return flatten(family.median())
        return flatten_samples(family.sample(jax.random.key(0), 64)).mean(0)

    def energy(self, vector: Any, u: Any, task: Tasks) -> Any:
        setting, prior = self.at(vector), jnp.sum(u**2) / 2
        if not self.is_gaussian:
            log_prior = given(setting.family, task.rows).log_prob(ravel(setting.like)[1](u))
            prior = jnp.where(self.alone > 0, prior, -log_prior - len(u) * math.log(2 * math.pi) / 2)
        return setting.energy(self.theta(setting, u), task) + prior


def _integrate(problem: Problem, vector: Any, tasks: Tasks, start: Any, nodes: Nodes) -> Integrals:
    """Where `start` is NaN, the search begins at the prior's centre."""
    setting = problem.at(vector)

    def cold(task: Tasks) -> Any:
        centre = problem.centre(setting, task)
        theta = problem._replace(alone=0.0).theta(setting, centre)
        return jnp.where(problem.alone > 0, theta / jnp.where(problem.alone > 0, problem.alone, 1), centre)

    start = jnp.where(jnp.isnan(start), jax.vmap(cold)(tasks), start)
    vectors = jnp.broadcast_to(vector, (len(start), len(vector)))
    return integrals(problem.energy, vectors, tasks, start, nodes, LEAST_PIVOT if problem.is_gaussian else 1e-10)


def _score(problem: Problem, vector: Any, support: Tasks, is_scored: Any, mode: Any, root: Any) -> Any:
    """Each task's total loss on its scored rows, by importance sampling from its Laplace fit."""
    setting, z = problem.at(vector), even_normals(NUM_SCORING_DRAWS, mode.shape[1])

    def of_task(task: Tasks, is_scored: Any, mode: Any, root: Any) -> Any:
        def of_draw(z: Any) -> Any:
            u = mode + jnp.sum(root * z, axis=-1)
            theta = problem.theta(setting, u)
            log_weight = jnp.sum(z**2) / 2 - problem.energy(vector, u, task)
            is_defined = jnp.isfinite(log_weight + setting.losses(theta, query).sum())
            return theta, jnp.where(is_defined, log_weight, -jnp.inf)

        query = Tasks(task.rows, is_scored)
        draws, log_weights = jax.vmap(of_draw)(z)
        return average_loss(setting, draws, query, jax.nn.log_softmax(log_weights))

    return jax.vmap(of_task)(support, is_scored, mode, root)


def _pooled(problem: Problem, point: Any, tasks: Tasks, is_centred: Any) -> Any:
    """The total loss of one θ for all tasks, and its gradient in ψ and θ. `is_centred` takes the prior's centre."""
    size = len(flatten(problem.setting.like))

    def total(point: Any) -> Any:
        setting, theta = problem.at(point[:-size]), point[-size:]

        def of_task(task: Tasks) -> Any:
            centre = problem.theta(setting, problem.centre(setting, task))
            return setting.losses(jnp.where(is_centred, centre, theta), task).sum()

        return jax.vmap(of_task)(tasks).sum()

    return jax.value_and_grad(total)(point)


_compiled_integrate, _compiled_score, _compiled_pooled = (
    quick_jit(function, eqx.filter_jit, SHORT_AXES) for function in (_integrate, _score, _pooled)
)


class TaskEvidence:
    """Tasks in blocks of one size. It has the methods of `Chunks` that a search needs."""

    has_quadrature = True

    def __init__(self, problem: Problem, tasks: Tasks, most: int) -> None:
        """`most` is the number of tasks that the program's blocks are sized for."""
        self.problem, self.tasks, self.counts = problem, tasks, (len(tasks),)
        self.num_effects = count_parameters(problem.setting.like)
        size = min(max(_ROWS_A_CALL // tasks.mask.shape[1], 1), most)
        self._blocks = [np.arange(first, first + size) for first in range(0, len(tasks), size)]
        self._padded = [jax.device_put(self._block_of(tasks, block)) for block in self._blocks]
        self._signs = random_signs(self._blocks[-1][-1] + 1, self.num_effects)
        self.forget_modes()

    def _block_of(self, tasks: Tasks, block: np.ndarray) -> Tasks:
        """Padding repeats the last task, with none of its rows."""
        taken = jax.tree.map(lambda leaf: leaf[np.minimum(block, len(self.tasks) - 1)], tasks)
        return Tasks(taken.rows, taken.mask & (block < len(self.tasks))[:, None])

    def forget_modes(self) -> None:
        self._modes = np.full(self._signs.shape, np.nan)

    def milliseconds(self, num_nodes: int) -> float:
        return self.tasks.mask.size * (4 * self.num_effects + num_nodes / 4) / 1e4

    def _over_blocks(self, call: Callable[[np.ndarray, Tasks], Any]) -> list[Any]:
        first = call(self._blocks[0], self._padded[0])  # alone, since only one thread may trace a NumPyro model
        return [first, *threads().map(call, self._blocks[1:], self._padded[1:])]

    def integrals(self, vector: np.ndarray, num_nodes: int) -> Integrals:
        nodes = compiled_nodes(num_nodes, self.num_effects)

        def call(block: np.ndarray, tasks: Tasks) -> Any:
            mirrored = nodes._replace(signs=self._signs[block])
            return jax.device_get(_compiled_integrate(self.problem, vector, tasks, self._modes[block], mirrored))

        whole = Integrals._make(map(np.concatenate, zip(*self._over_blocks(call), strict=True)))
        self._modes = np.where(whole.converged[:, None], whole.mode, np.nan)
        return Integrals._make(leaf[: len(self.tasks)] for leaf in whole)

    def score(self, vector: np.ndarray, is_scored: np.ndarray) -> float:
        """The mean loss of those rows, given each task's others."""
        fits, scored = self.integrals(vector, 1), Tasks(self.tasks.rows, is_scored)

        def call(block: np.ndarray, tasks: Tasks) -> Any:
            mode, root = (leaf[np.minimum(block, len(leaf) - 1)] for leaf in (fits.mode, fits.root))
            return np.sum(_compiled_score(self.problem, vector, tasks, self._block_of(scored, block).mask, mode, root))

        return float(sum(self._over_blocks(call)) / is_scored.sum())

    def pooled(self, point: np.ndarray, *, is_centred: bool) -> tuple[float, np.ndarray]:
        call = lambda _, tasks: jax.device_get(_compiled_pooled(self.problem, point, tasks, np.asarray(is_centred)))
        values, gradients = zip(*self._over_blocks(call), strict=True)
        return float(sum(values)), np.sum(gradients, axis=0)


@dataclasses.dataclass(frozen=True)
class TaskObjective:
    """As `grouped.objective.Objective`."""

    evidence: TaskEvidence
    size: int
    num_nodes: int = 1
    tick: Callable[[], Any] = lambda: None

    @np.errstate(all="ignore")
    def __call__(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.tick()
        batch = list(map(functools.partial(self.evidence.integrals, num_nodes=self.num_nodes), vectors))
        energy, gradient = (
            -np.array([getattr(each, name).sum(0) for each in batch]) for name in ("log_evidence", "gradient")
        )
        return np.where(np.isfinite(energy + gradient.sum(1)), energy, np.inf), gradient

    def with_nodes(self, num_nodes: int) -> "TaskObjective":
        return dataclasses.replace(self, num_nodes=num_nodes)

    def guessed_curvature(self, vector: np.ndarray) -> Curvature:
        """From the spread of the tasks' own gradients. No standard error is taken to be beyond its parameter's size."""
        gradients = np.nan_to_num(self.evidence.integrals(vector, self.num_nodes).gradient)
        information = np.sum((gradients - gradients.mean(0)) ** 2, axis=0) + np.abs(gradients.sum(0)) / (
            np.abs(vector) + 1
        )
        return Curvature(np.diag((information + (np.abs(vector) + 1) ** -2) ** -0.5), np.zeros(0))
