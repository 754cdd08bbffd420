"""What a search for a population needs: its coordinates, their hyperprior, and where it starts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jgprior.errors import InputError
from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.evidence.crossed import Crossed
from jgprior.grouped.model.basis import ColumnMoments, class_contrasts, rough_sds
from jgprior.grouped.model.hyperprior import Density, Hyperprior
from jgprior.grouped.model.parameters import MAX_DIAGONAL, MAX_FULL, Coordinates
from jgprior.models.layout import has_noise, has_normal_noise, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import LINEAR, Predictor
from jgprior.models.process import Process
from jgprior.models.table import Table, ranks
from jgprior.priors.populations import Population

MAX_BATCH = 256
_START_SDS = 0.5, 0.2
"""Of an intercept and of a slope."""
_START_CURVE_SD = 0.25
_START_LEVEL_SD = 0.15
_LEAST_SPARE_ROWS = 3
"""Beyond those that the coefficients could fit exactly."""
_ONE_LEVEL_FREEDOM = 1e6
Varying = Bool[Any, "inputs"]


def _first_process(likelihood: Likelihood, table: Table) -> Process:
    """Its lengths lie between a typical gap and a typical group's span."""
    assert table.time is not None
    order = np.lexsort((table.time, table.groups))
    gaps = np.diff(table.time[order]) * (np.diff(table.groups[order]) == 0)
    if not gaps.any():
        raise InputError("The time is the same in all the rows of each group. Give one that orders them.")
    spans = np.bincount(table.groups[order][1:], gaps)
    length = math.sqrt(np.median(gaps[gaps > 0]) * np.median(spans[spans > 0]))
    amplitude = 1.0 if has_normal_noise(likelihood) else 0.3
    return Process(np.log([amplitude, amplitude]), np.log([length, 2 * length]))


def _for_table(coordinates: Coordinates, table: Table) -> Coordinates:
    coordinates = coordinates.with_bounded_evidence(table.sizes)
    if table.time is None:
        return coordinates
    return dataclasses.replace(coordinates, process=_first_process(coordinates.likelihood, table), is_process_free=True)


def _first_dispersion(likelihood: Likelihood, table: Table, noise: float) -> np.ndarray:
    dispersion = np.zeros(layout_of(likelihood).dispersions)
    if likelihood.is_location and has_noise(likelihood):
        dispersion[0] = math.log(noise if table.time is None else noise / 2)  # a process takes the rest
    return dispersion


def _check_factors(effects: Sequence[int]) -> None:
    if max(effects, default=0) > MAX_FULL or sum(effects) > MAX_DIAGONAL:
        raise InputError(
            f"With several factors, at most {MAX_FULL} coefficients may vary in each and {MAX_DIAGONAL} in all, "
            f"but these have {' and '.join(map(str, effects))}. Let fewer slopes vary, or drop a factor."
        )


@dataclasses.dataclass(frozen=True)
class Setup:
    predictor: Predictor
    coordinates: Coordinates
    density: Callable[[Coordinates], Density] | None
    """None for maximum likelihood."""
    mean: np.ndarray
    dispersion: np.ndarray
    sds: np.ndarray

    @classmethod
    def linear(
        cls,
        likelihood: Likelihood,
        table: Table,
        varying: Sequence[Varying | None],
        hyperprior: Hyperprior | None,
        *,
        noise_levels: bool = False,
        is_pool: bool = False,
    ) -> "Setup":
        """`varying` has an entry for each factor, and None is every input that varies within a group.

        In a pool nothing varies, so its groups only divide the work. Several factors have one level of noise.
        """
        moments, contrasts = ColumnMoments.of(likelihood, table), class_contrasts(layout_of(likelihood).outputs)
        whitening, num_intercepts = moments.whitening(), contrasts.shape[1]
        by_factor = [moments.whitening(moments.varies_within if each is None else each) for each in varying]
        by_factor = [by_factor[0][:, :0]] if is_pool else by_factor
        factors = tuple(basis.shape[1] * num_intercepts for basis in by_factor) if len(varying) > 1 else ()
        _check_factors(factors)
        has_levels = noise_levels and has_noise(likelihood) and not (is_pool or factors)
        has_levels &= table.time is None or likelihood.is_normal
        bases = np.kron(whitening, contrasts), np.kron(np.hstack(by_factor), contrasts)
        coordinates = _for_table(Coordinates(likelihood, *bases, len(table.sizes), has_levels, factors=factors), table)

        mean, noise = moments.rough_fit(whitening)
        unit = (math.sqrt(moments.total[-1, -1]) or 1.0) if likelihood.is_location else 1.0
        num_effects = by_factor[0].shape[1]
        rows_within = np.maximum(np.bincount(table.groups, table.weights) - num_effects, 0).sum()
        has_few_rows = rows_within - (whitening.shape[1] - num_effects) < _LEAST_SPARE_ROWS
        is_noise_open = bool(likelihood.is_location and has_noise(likelihood) and has_few_rows)
        noise = (max(noise, unit / 4) if is_noise_open else noise) or unit
        positions = ranks(coordinates.factor_of_effect)
        sds = unit * np.where(positions < num_intercepts, *_START_SDS)
        if factors and has_normal_noise(likelihood):  # a step of theirs is costly, so start near the end
            residuals = table.y - table.x @ (whitening[1:] @ mean) - whitening[0] @ mean
            sds[positions == 0], noise = rough_sds(residuals, table.weights, list(table.codes.T))
        density = hyperprior and functools.partial(
            Density.of, hyperprior, num_intercepts=num_intercepts, is_noise_open=is_noise_open
        )
        return cls(
            LINEAR, coordinates, density, mean.repeat(num_intercepts), _first_dispersion(likelihood, table, noise), sds
        )

    @classmethod
    def nonlinear(
        cls,
        likelihood: Likelihood,
        predictor: Predictor,
        table: Table,
        varying: Varying,
        hyperprior: Hyperprior | None,
        *,
        noise_levels: bool,
        start: np.ndarray,
        units: np.ndarray,
        noise: float,
    ) -> "Setup":
        """A coefficient's unit is the change in it that moves a typical row's output by 1."""
        basis, has_levels = np.diag(units), noise_levels and has_noise(likelihood)
        coordinates = Coordinates(likelihood, basis, basis[:, varying], len(table.sizes), has_levels, is_linear=False)
        density = hyperprior and functools.partial(Density.of, hyperprior, num_intercepts=len(start))
        is_noisy = likelihood.is_location and has_noise(likelihood)
        sds = np.full(varying.sum(), _START_CURVE_SD * (min(noise, 1) if is_noisy else 1))
        return cls(
            predictor,
            _for_table(coordinates, table),
            density,
            start / units,
            _first_dispersion(likelihood, table, noise),
            sds,
        )

    def with_one_level(self) -> "Setup":
        """Its levels differ by a thousandth. It keeps the same shapes, and so shares a compiled program with this."""
        return dataclasses.replace(
            self, coordinates=dataclasses.replace(self.coordinates, added_freedom=_ONE_LEVEL_FREEDOM)
        )

    def first_vector(self, coordinates: Coordinates) -> np.ndarray:
        return coordinates.vector(self.mean, self.dispersion, self.sds, _START_LEVEL_SD)

    @property
    def start(self) -> Population:
        """As a batch of one."""
        return self.coordinates.populations(self.first_vector(self.coordinates)[None])

    def evidence(self, table: Table) -> Chunks | Crossed:
        likelihood = self.coordinates.likelihood
        if self.coordinates.factors:
            return Crossed(likelihood, table, self.coordinates.factors)
        return Chunks(likelihood, self.predictor, table, self.start, max_batch=MAX_BATCH)
