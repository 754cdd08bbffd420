"""The objective's minimum, by rounds of SciPy's L-BFGS-B, and a record of whether it was reached.

A round searches in coordinates that the last Hessian whitens, and then measures the Hessian H again. The point is a
minimum if Newton's step could gain next to nothing, gᵀH⁻¹g/2, and no direction of negative curvature descends. The
second test matters because a column of zeros in the covariance's root is always stationary. Last, a finer rule of
quadrature must leave the minimum where it is; if it does not, the rounds go on under that rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from jgprior._core.resuming import resumable
from jgprior.grouped.evidence.batching import MAX_NODES
from jgprior.grouped.fitting.curvature import MAX_PROBED, Curvature

MAX_STEPS = 2000
TOLERANCE = 0.005
"""In nats: a tenth of a standard error."""
_MAX_ROUNDS = 16
_STEPS_A_ROUND = 150
_SEARCH_TOLERANCE = 1e-5
_NEGATIVE = -0.01


class Objective(Protocol):
    """Energies and their gradients, for a batch of vectors."""

    @property
    def evidence(self) -> Any: ...

    @property
    def num_nodes(self) -> int: ...

    @property
    def size(self) -> int: ...

    def __call__(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def with_nodes(self, num_nodes: int) -> Self: ...

    def guessed_curvature(self, vector: np.ndarray) -> Curvature: ...


Same = TypeVar("Same", bound=Objective)


class SearchState(NamedTuple):
    """Between two rounds. A batch job stores it."""

    vector: Any
    dense: Any
    diagonal: Any
    """These two are those of the `Curvature`."""
    num_nodes: Any
    num_steps: Any = 0
    least_curvature: Any = np.nan
    shortfall: Any = np.inf
    """The nats that are still to gain."""
    bias: Any = 0.0
    """The most that a finer rule would move a parameter, in its standard errors."""
    is_done: Any = False

    @property
    def curvature(self) -> Curvature:
        return Curvature(self.dense, self.diagonal, float(self.least_curvature))


class Walled:
    """A function for L-BFGS-B, which keeps the best point. Where it is undefined, a line search meets a gentle wall.

    A huge value there would make the search shrink its step to nothing, and report success.
    """

    def __init__(self, function: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> None:
        self._function, self.has_met_wall = function, False
        self.best, self._energy, self._gradient = np.zeros(size), np.inf, np.zeros(size)

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        energy, gradient = self._function(z)
        if not np.isfinite(energy + gradient.sum()):
            self.has_met_wall = True
            return self._energy + 1 + abs(self._gradient @ (z - self.best)), -self._gradient
        if energy < self._energy:
            self.best, self._energy, self._gradient = z.copy(), energy, gradient
        return energy, gradient


def search(
    objective: Objective, vector: np.ndarray, curvature: Curvature, max_steps: int, tolerance: float
) -> tuple[np.ndarray, int]:
    """The best point that L-BFGS-B saw, and its steps."""
    from scipy.optimize import minimize

    def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
        (energy,), (gradient,) = objective((vector + curvature.colour(z))[None])
        return energy, curvature.whiten(gradient) if np.isfinite(energy) else gradient

    walled = Walled(whitened, len(vector))
    options = {"maxiter": max_steps, "maxcor": 30, "ftol": 1e-15, "gtol": np.sqrt(2 * tolerance / len(vector))}
    result = minimize(walled, np.zeros(len(vector)), jac=True, method="L-BFGS-B", options=options)
    return vector + curvature.colour(walled.best), max(result.nit, 1)


def finer(objective: Same) -> Same | None:
    """With the next rule of quadrature, if there is one."""
    if not objective.evidence.has_quadrature or objective.num_nodes >= MAX_NODES:
        return None
    return objective.with_nodes(4 * max(objective.num_nodes, 16))


def allowed_bias(objective: Objective) -> float:
    """In standard errors. Among thousands of groups a bias may be measurable, and yet move an sd by a hundredth."""
    return max(0.1, 0.014 * max(objective.evidence.counts) ** 0.5)


def coarser(objective: Same) -> list[Same]:
    """With each rule of quadrature up to the objective's, from Laplace's."""
    counts = [count for count in (1, 16, 64) if count < objective.num_nodes]
    return [*map(objective.with_nodes, counts), objective]


def for_curvature(objective: Same) -> Same:
    """The finest rule under which a Hessian takes about a second. A coarser one's curvature is near enough."""
    first, *others = coarser(objective)
    cost = lambda each: each.evidence.milliseconds(each.num_nodes) * min(each.size, MAX_PROBED)
    return [first, *(each for each in others if cost(each) < 1000)][-1]


def _round(objective: Objective, state: SearchState, max_steps: int, refine: bool) -> SearchState:
    objective.evidence.forget_modes()  # so that a resumed run repeats an unbroken one
    objective = objective.with_nodes(int(state.num_nodes))
    steps_left = max_steps - int(state.num_steps)
    vector, steps = search(objective, state.vector, state.curvature, min(steps_left, _STEPS_A_ROUND), _SEARCH_TOLERANCE)
    is_last = steps >= steps_left

    rough = for_curvature(objective)
    curvature = rough.guessed_curvature(vector).measured(rough, vector)
    (energy,), (gradient,) = objective(vector[None])
    whitened = curvature.whiten(gradient)
    shortfall = whitened @ whitened / 2 if np.isfinite(energy) else np.inf
    if curvature.least < _NEGATIVE:
        tried = vector + np.outer([0.1, 0.5, 2, -0.1, -0.5, -2], curvature.least_direction)
        gains = energy - objective(tried)[0]
        if gains.max() > TOLERANCE:
            shortfall = max(shortfall, gains.max())
            vector = vector if is_last else tried[gains.argmax()]
    state = SearchState(vector, *curvature[:2], state.num_nodes, state.num_steps + steps, curvature.least, shortfall)
    check = finer(objective)
    if shortfall > TOLERANCE or not refine or check is None:
        return state._replace(is_done=is_last or shortfall <= TOLERANCE)

    shift = curvature.colour(curvature.whiten(check(vector[None])[1][0] - gradient))
    bias = np.nan_to_num(np.abs(shift / curvature.standard_errors).max(), nan=np.inf)
    is_done = is_last or bias <= allowed_bias(objective) or finer(check) is None
    return state._replace(bias=bias, is_done=is_done, num_nodes=state.num_nodes if is_done else check.num_nodes)


def minimise(
    objective: Objective, start: np.ndarray, curvature: Curvature, max_steps: int, refine: bool, name: str = "optimum"
) -> SearchState:
    """With `refine`, the number of nodes rises from the objective's own until a finer rule changes nothing.

    `name` is that of its checkpoint, which a search of another objective must not share.
    """

    def advance(state: SearchState, begin: Any, end: Any) -> SearchState:
        state = SearchState._make(map(np.asarray, state))
        for _ in range(int(begin), int(end)):
            state = state if state.is_done else _round(objective, state, max_steps, refine)
        return SearchState._make(map(np.asarray, state))

    first = SearchState._make(map(np.asarray, SearchState(start, *curvature[:2], objective.num_nodes)))
    return SearchState._make(map(np.asarray, resumable(name, (), lambda: first, advance, _MAX_ROUNDS)))
