"""From a table to the optimum of its objective."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jgprior.errors import FitError, InputError
from jgprior.grouped import optimum
from jgprior.grouped.basis import Moments, class_contrasts, rough_spreads
from jgprior.grouped.chunks import Chunks
from jgprior.grouped.convergence import Convergence
from jgprior.grouped.coordinates import MAX_DIAGONAL, MAX_FULL, Coordinates
from jgprior.grouped.crossed import Crossed
from jgprior.grouped.curvature import Curvature
from jgprior.grouped.hyperprior import Density, Hyperprior
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.objective import Objective
from jgprior.grouped.rows import Table, ranks
from jgprior.grouped.survey import Survey
from jgprior.inference.linear import count_own
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process

_START_SDS = 0.5, 0.2
"""Of an intercept and of a slope."""
_START_LEVEL_SPREAD = 0.15
_LEAST_SPARE_ROWS = 3
"""Beyond those that the coefficients could fit exactly."""
_ZERO = 0.02
"""An sd below this share of a typical group's own error is reported as zero."""
_BIAS_PROBE = 0.1
MAX_LANES = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """An objective at its optimum."""

    objective: Objective
    vector: np.ndarray
    curvature: Curvature
    survey: Survey
    convergence: Convergence

    @property
    def population(self) -> Population:
        return self.objective.population(self.vector)

    @property
    def log_evidence(self) -> float:
        return float(self.survey.log_evidence.sum())

    @property
    def mean_root(self) -> Float[Any, "coefficients parameters"]:
        """A root of the covariance of the flattened mean, from the curvature in all the parameters."""
        coordinates = self.objective.coordinates
        return coordinates.mean_basis @ self.curvature.dense[coordinates.places.mean]


class OtherFactor(NamedTuple):
    """Beside the table's own groups."""

    codes: Int[Any, "rows"]
    varying: Bool[Any, "inputs"]


def _first_process(likelihood: Likelihood, table: Table, time: int) -> Process:
    """Its lengths lie between a typical gap and a typical group's span."""
    order = np.lexsort((table.x[:, time], table.groups))
    gaps = np.diff(table.x[order, time]) * (np.diff(table.groups[order]) == 0)
    spans = np.bincount(table.groups[order][1:], gaps)
    length = math.sqrt(np.median(gaps[gaps > 0]) * np.median(spans[spans > 0]))
    amplitude = 1.0 if likelihood.is_normal and has_noise(likelihood) else 0.3
    return Process(np.log([amplitude, amplitude]), np.log([length, 2 * length]), np.asarray(1.0 + time))


@dataclasses.dataclass(frozen=True)
class Model:
    """Which coefficients there are, which of them vary, and where a search starts."""

    coordinates: Coordinates
    mean: np.ndarray
    own: np.ndarray
    sds: np.ndarray
    density: Callable[[Coordinates], Density] | None
    intercept: bool = True
    """The table's x lacks its column of ones."""
    others: Sequence[OtherFactor] = ()
    curve: Curve | None = None

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        table: Table,
        varying: Bool[Any, "inputs"] | None,
        hyperprior: Hyperprior | None,
        noise_levels: bool,
        is_pool: bool = False,
        others: Sequence[OtherFactor] = (),
        time: int | None = None,
    ) -> "Model":
        """In a pool nothing varies, so its groups only divide the work. Several factors have one level of noise.

        `time` is the place of the input along which each group wanders.
        """
        moments, (num_outputs, num_own) = Moments.of(likelihood, table), count_own(likelihood)
        contrasts, whitening = class_contrasts(num_outputs), moments.whitening()
        effects = moments.whitening(moments.varies_within if varying is None else varying)[:, : 0 if is_pool else None]
        has_levels = noise_levels and has_noise(likelihood) and not (is_pool or others)
        has_levels = has_levels and (time is None or likelihood.is_normal)
        by_factor = [effects, *(moments.whitening(other.varying) for other in others)]
        blocks = tuple(basis.shape[1] * contrasts.shape[1] for basis in by_factor) if others else ()
        if max(blocks, default=0) > MAX_FULL or sum(blocks) > MAX_DIAGONAL:
            raise InputError(
                f"With several factors, at most {MAX_FULL} coefficients may vary in each and {MAX_DIAGONAL} in all, "
                f"but these have {' and '.join(map(str, blocks))}. Let fewer slopes vary, or drop a factor."
            )
        bases = np.kron(whitening, contrasts), np.kron(np.hstack(by_factor), contrasts)
        coordinates = Coordinates(likelihood, *bases, len(table.sizes), has_levels, blocks=blocks)
        coordinates = coordinates.with_bounded_evidence(table.sizes)
        if time is not None:
            process = _first_process(likelihood, table, time)
            coordinates = dataclasses.replace(coordinates, process=process, is_process_free=True)
        mean, noise = moments.rough_fit(whitening)
        unit = (math.sqrt(moments.total[-1, -1]) or 1.0) if likelihood.is_location else 1.0
        own = np.zeros(num_own)
        is_noise_open = False
        if likelihood.is_location and has_noise(likelihood):
            within = np.maximum(np.bincount(table.groups, table.weights) - effects.shape[1], 0).sum()
            is_noise_open = within - (whitening.shape[1] - effects.shape[1]) < _LEAST_SPARE_ROWS
            own[0] = math.log(max(noise, is_noise_open * unit / 4) or unit) - (time is not None) * math.log(2)
        num_intercepts = contrasts.shape[1]
        sds = unit * np.where(ranks(coordinates.factor_of_effect) < num_intercepts, *_START_SDS)
        if (
            others and likelihood.is_normal and has_noise(likelihood)
        ):  # a step of theirs is costly, so start near the end
            residuals = table.y - table.x @ (whitening[1:] @ mean) - whitening[0] @ mean
            factors = [table.groups, *(other.codes for other in others)]
            sds[ranks(coordinates.factor_of_effect) == 0], noise = rough_spreads(residuals, table.weights, factors)
            own[0] = math.log(noise)
        density = hyperprior and functools.partial(
            Density.of, hyperprior, num_intercepts=num_intercepts, is_noise_open=is_noise_open
        )
        return cls(coordinates, mean.repeat(num_intercepts), own, sds, density, others=others)

    def first_vector(self, coordinates: Coordinates) -> np.ndarray:
        return coordinates.vector(self.mean, self.own, self.sds, _START_LEVEL_SPREAD)

    @property
    def start(self) -> Population:
        """With one lane."""
        return self.coordinates.populations(self.first_vector(self.coordinates)[None])

    def evidence(self, table: Table, like: Population) -> Chunks | Crossed:
        likelihood = self.coordinates.likelihood
        if not self.others:
            return Chunks(likelihood, table, like, max_lanes=MAX_LANES, intercept=self.intercept, curve=self.curve)
        codes = np.column_stack([table.groups, *(other.codes for other in self.others)])
        return Crossed(likelihood, table, codes, self.coordinates.blocks)


def _laplace_bias(objective: Objective, state: optimum.State) -> float:
    """With several factors: how far quadrature would move a factor's first sd, in its standard errors."""
    evidence, coordinates, root = objective.evidence, objective.coordinates, state.curvature.dense
    if not isinstance(evidence, Crossed) or evidence.likelihood.is_normal:
        return 0.0
    error = lambda vector: evidence.laplace_error(coordinates.populations(vector[None]))
    sds = root[coordinates.places.diagonal][ranks(coordinates.factor_of_effect) == 0]
    steps = _BIAS_PROBE * state.curvature.colour(sds / np.linalg.norm(sds, axis=1, keepdims=True))
    return float(np.abs(np.array([*map(error, state.vector + steps)]) - error(state.vector)).max() / _BIAS_PROBE)


def given_the_process(model: Model, solution: Solution) -> Solution:
    """A prior has one process, and σ may be known only together with it. So the doubt is that given the process."""
    if not solution.objective.coordinates.is_process_free:
        return solution
    coordinates, left = solution.objective.coordinates.with_process_of(solution.vector)
    density = model.density and model.density(coordinates)
    objective = dataclasses.replace(solution.objective, coordinates=coordinates, density=density)
    whitening = np.linalg.inv(solution.curvature.dense)[:, left[left < len(solution.curvature.dense)]]
    curvature = Curvature(np.linalg.inv(np.linalg.qr(whitening, mode="r")), solution.curvature.diagonal)
    return dataclasses.replace(solution, objective=objective, vector=solution.vector[left], curvature=curvature)


def solve(model: Model, table: Table, num_nodes: int | None, max_steps: int, tick: Callable[[], Any]) -> Solution:
    coordinates, first = model.coordinates, model.start
    evidence = model.evidence(table, first)
    at_start = evidence.survey(first)
    if not np.isfinite(at_start.log_evidence).all():
        raise FitError("The evidence is NaN or infinite where the search starts. Look for wild values in the rows.")
    resolution = np.minimum(at_start.errors, 2 * model.sds.max(initial=1))[coordinates.factor_of_effect]
    if model.density is not None and len(model.sds) <= MAX_DIAGONAL:
        coordinates = dataclasses.replace(coordinates, resolution=resolution)
    density = model.density and model.density(coordinates)
    objective = Objective(evidence, coordinates, density, num_nodes or evidence.first_rule, tick=tick)
    start = model.first_vector(coordinates)
    curvature, name = objective.guessed_curvature(start, at_start), "mean" if coordinates.has_levels else "optimum"
    state = optimum.minimise(objective, start, curvature, max_steps, not num_nodes, name)

    objective = objective.with_nodes(int(state.num_nodes))
    at_end = ((not num_nodes and optimum.finer(objective)) or objective).survey(state.vector)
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
