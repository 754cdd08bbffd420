"""From a table to the optimum of its objective."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.errors import FitError
from jgprior.grouped.evidence.crossed import Crossed
from jgprior.grouped.evidence.information import Information
from jgprior.grouped.fitting import optimum
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.fitting.curvature import Curvature
from jgprior.grouped.fitting.objective import Objective
from jgprior.grouped.fitting.setup import Setup
from jgprior.grouped.model.parameters import MAX_DIAGONAL
from jgprior.models.table import Table, ranks
from jgprior.priors.populations import Population

_ZERO = 0.02
"""An sd below this share of a typical group's own error is reported as zero."""
_BIAS_PROBE = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """An objective at its optimum."""

    objective: Objective
    vector: np.ndarray
    curvature: Curvature
    information: Information
    convergence: Convergence

    @property
    def population(self) -> Population:
        return self.objective.population(self.vector)

    @property
    def log_evidence(self) -> float:
        return float(self.information.log_evidence.sum())

    @property
    def mean_root(self) -> Float[Any, "coefficients parameters"]:
        """A root of the covariance of the flattened mean, from the curvature in all the parameters."""
        coordinates = self.objective.coordinates
        return coordinates.mean_basis @ self.curvature.dense[coordinates.slices.mean]


def _laplace_bias(objective: Objective, state: optimum.SearchState) -> float:
    """With several factors: how far quadrature would move a factor's first sd, in its standard errors."""
    evidence, coordinates, root = objective.evidence, objective.coordinates, state.curvature.dense
    if not isinstance(evidence, Crossed) or evidence.likelihood.is_normal:
        return 0.0
    error = lambda vector: evidence.laplace_error(coordinates.populations(vector[None]))
    sds = root[coordinates.slices.diagonal][ranks(coordinates.factor_of_effect) == 0]
    steps = _BIAS_PROBE * state.curvature.colour(sds / np.linalg.norm(sds, axis=1, keepdims=True))
    return float(np.abs(np.array([*map(error, state.vector + steps)]) - error(state.vector)).max() / _BIAS_PROBE)


def given_the_process(setup: Setup, solution: Solution) -> Solution:
    """A prior has one process, and σ may be known only together with it. So the uncertainty is conditional on it."""
    if not solution.objective.coordinates.is_process_free:
        return solution
    coordinates, left = solution.objective.coordinates.with_process_of(solution.vector)
    density = setup.density and setup.density(coordinates)
    objective = dataclasses.replace(solution.objective, coordinates=coordinates, density=density)
    whitening = np.linalg.inv(solution.curvature.dense)[:, left[left < len(solution.curvature.dense)]]
    curvature = Curvature(np.linalg.inv(np.linalg.qr(whitening, mode="r")), solution.curvature.diagonal)
    return dataclasses.replace(solution, objective=objective, vector=solution.vector[left], curvature=curvature)


def solve(
    setup: Setup,
    table: Table,
    num_nodes: int | None = None,
    max_steps: int = optimum.MAX_STEPS,
    tick: Callable[[], None] = lambda: None,
) -> Solution:
    """Without `num_nodes`, the quadrature is refined until that changes nothing."""
    coordinates, evidence = setup.coordinates, setup.evidence(table)
    at_start = evidence.information(setup.start)
    if not np.isfinite(at_start.log_evidence).all():
        raise FitError("The evidence is NaN or infinite where the search starts. Look for wild values in the rows.")
    if setup.density is not None and len(setup.sds) <= MAX_DIAGONAL:
        resolution = np.minimum(at_start.errors, 2 * setup.sds.max(initial=1))[coordinates.factor_of_effect]
        coordinates = dataclasses.replace(coordinates, resolution=resolution)
    density = setup.density and setup.density(coordinates)
    objective = Objective(evidence, coordinates, density, num_nodes or evidence.first_rule, tick=tick)
    start = setup.first_vector(coordinates)
    curvature = objective.guessed_curvature(start, at_start)
    checkpoint = "mean" if coordinates.has_levels else "optimum"
    state = optimum.minimise(objective, start, curvature, max_steps, not num_nodes, checkpoint)

    objective = objective.with_nodes(int(state.num_nodes))
    finest = objective if num_nodes else optimum.finer(objective) or objective
    at_end = finest.information(state.vector)
    if not np.isfinite(at_end.log_evidence).all():
        raise FitError("The evidence became NaN or infinite. Look for wild values, and check the likelihood.")
    sds = np.linalg.svd(coordinates.triangles(state.vector[None])[0], compute_uv=False)
    bias = max(float(state.bias), _laplace_bias(objective, state))
    convergence = Convergence(
        converged=bool(state.shortfall <= optimum.TOLERANCE and at_end.converged.all()),
        num_steps=int(state.num_steps),
        gradient=math.sqrt(2 * state.shortfall),
        curvature=float(state.least_curvature),
        zero_variances=int(np.sum(sds < _ZERO * at_end.errors.min())),
        failed_groups=tuple(np.flatnonzero(~at_end.converged).tolist()),
        num_nodes=objective.num_nodes,
        bias=bias if bias > optimum.allowed_bias(objective) else 0.0,
    )
    return Solution(objective, state.vector, state.curvature, at_end, convergence)
