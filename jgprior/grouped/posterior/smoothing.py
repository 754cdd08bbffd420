"""What a group's rows tell of its process at other times.

The rows are observations z = X·θ + f + noise, exactly under normal noise and otherwise about their mode. Let S be the
smoother that takes such observations to the mean of f at a new row. Then, given the coefficients θ,

    the new row's outputs ~ N((x − S·X)·θ + S·z, the smoother's variance)

so a new row keeps its linear form. For joint draws, the smoother's error f − S·(f + noise) on a simulated process has
just the covariance that is wanted (Durbin and Koopman's method). Every table here has been through its predictor's
`prepare`, and may be in any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.grouped.evidence.temporal import Series, observed_design
from jgprior.grouped.model.observation import Outputs
from jgprior.grouped.model.rows import Rows
from jgprior.grouped.structure.kalman import Filter, Kernel, simulated
from jgprior.inference.predictive import Draws
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table, or_zero
from jgprior.priors.populations import Population

_ROWS_AT_ONCE = 6000
_COLUMNS_AT_ONCE = 16
_DRAWS_AT_ONCE = 64


class Smoothed(NamedTuple):
    """The columns are the flattened coefficients and, last, the observations. Normal rows have σ = 1."""

    whitened: Float[Any, "rows outputs columns"]
    means: Float[Any, "rows outputs columns"]
    variances: Float[Any, "rows"]
    errors: Float[Any, "rows outputs draws"]
    observations: Float[Any, "rows"]
    precisions: Float[Any, "rows"]
    """These two are of each row as an observation of its first output."""


class Common(NamedTuple):
    """The share of a draw that all groups have in common."""

    left: Float[Any, "3"]
    """The factors that leaves on a group's own rough process, smooth one and noise."""
    values: Float[Any, "rows draws"]


class Kriging(NamedTuple):
    """What new rows learn from their groups' processes."""

    design: Float[Any, "rows outputs coefficients"]
    """S·X."""
    offset: Float[Any, "rows outputs"]
    """S·z."""
    variance: Float[Any, "rows"]
    """Under normal noise, as a multiple of σ²."""
    errors: Float[Any, "rows outputs draws"]
    """Joint draws of the process about its mean, if any were asked for. Under normal noise, as multiples of σ."""

    def take(self, indices: Any) -> "Kriging":
        return Kriging._make(leaf[indices] for leaf in self)

    def applied(self, likelihood: Likelihood, rows: Table) -> tuple[Table, Any]:
        """The rows with all but S·X, and the variance that is still to be added to their outputs."""
        rows = rows.plus("offset", self.offset)
        if not likelihood.is_normal:
            return rows, self.variance
        return rows._replace(column=np.sqrt(rows.column**2 + self.variance * np.exp(-2 * or_zero(rows.log_noise)))), 0.0

    def scaled_errors(self, likelihood: Likelihood, log_scale: Any) -> Float[Any, "draws rows outputs"]:
        """In the outputs' units. `log_scale` is the ln σ of each draw and group, before any row's own."""
        return np.moveaxis(self.errors, -1, 0) * np.exp(np.expand_dims(log_scale, -1) * likelihood.is_normal)


def _smooth(kernel: Kernel, directions: Any, columns: Any, rows: Rows) -> Any:
    kalman = Filter.of(kernel, directions, rows)
    return kalman.whiten(columns), *kalman.smooth(columns)


def _errors(kernel: Kernel, directions: Any, normals: Float[Any, "tiles tile 5 outputs draws"], rows: Rows) -> Any:
    """The normals are for the process's three states and the noise. Last comes what is added to the process."""
    process = simulated(kernel, rows, normals[:, :, :3]) + normals[:, :, 4]
    return process - Filter.of(kernel, directions, rows).smooth(directions @ process + normals[:, :, 3])[0]


_compiled_errors = quick_jit(_errors, jax.jit, SHORT_AXES)
_compiled_smooth = quick_jit(_smooth, jax.jit, SHORT_AXES)
_compiled_observations = quick_jit(Series.observed_at_the_mean, jax.jit, SHORT_AXES)


def _capacity(count: int, least: int) -> int:
    """There are few, so that few programs are compiled."""
    while least < count:
        least *= 4 if least < 8192 else 2
    return least


def _laid_out(values: np.ndarray, fill: float = 0, *, widen: bool = False) -> np.ndarray:
    """As tiles of one row."""
    padding = [(0, _capacity(len(values), 128) - len(values)), *[(0, 0)] * (values.ndim - 1)]
    if widen:
        padding[-1] = 0, -values.shape[-1] % _COLUMNS_AT_ONCE
    return np.pad(values, padding, constant_values=fill)[:, None]


def _as_tiles(table: Table, num_groups: int) -> Rows:
    """The table's groups count from 0, in its order."""
    groups = _laid_out(table.groups.astype(np.int32), table.groups[-1])[:, 0]
    targets = _laid_out(table.y, 1), _laid_out(table.column, 1), _laid_out(table.weights)
    return Rows(np.zeros((len(groups), 1, 0)), *targets, groups, np.zeros(num_groups), np.zeros(num_groups))


def _drawn_errors(
    kernel: Kernel, directions: np.ndarray, rows: Rows, draws: Draws | None, common: Common | None = None
) -> np.ndarray:
    count, num_outputs = directions.shape[:2]
    errors = np.zeros((count, num_outputs, draws.size if draws else 0))
    for start in range(0, errors.shape[-1], _DRAWS_AT_ONCE):
        assert draws is not None
        block, normals = slice(start, start + _DRAWS_AT_ONCE), np.zeros((count, 5, num_outputs, _DRAWS_AT_ONCE))
        normals[:, :4] = draws.rng.standard_normal(normals[:, :4].shape)
        if common is not None:
            normals[:, :4] *= common.left[[0, 1, 1, 2], None, None]
            normals[:, 4, 0, : draws.size - start] = common.values[:, block]
        drawn = np.asarray(_compiled_errors(kernel, _laid_out(directions), _laid_out(normals), rows))
        errors[..., block] = drawn[:count, 0, :, : draws.size - start]
    return errors


def paths(times: np.ndarray, term: int, log_length: float, draws: Draws) -> Float[Any, "times draws"]:
    """Of the rough term (0) or the smooth one (1) at an sd of 1: the errors of a smoother that has seen nothing."""
    rows = _as_tiles(Table.of(times[:, None]), 1)
    log_amplitudes = np.tile(np.where(np.arange(2) == term, 0, -np.inf), (len(times), 1))
    kernel = Kernel(_laid_out(times), _laid_out(log_amplitudes), np.full((len(rows.y), 2), log_length))
    return _drawn_errors(kernel, np.zeros((len(times), 1, 1)), rows, draws)[:, 0]


def _about_the_mean(likelihood: Likelihood, population: Population, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Each row's directions and observations, where the noise is not normal."""
    count, mean = table.num_rows, population.mean.reshape(table.x.shape[1], -1)
    num_groups = _capacity(table.groups[-1] + 1, 32)
    rows = _as_tiles(table, num_groups)._replace(
        time=_laid_out(np.asarray(table.time)),
        log_noise=_laid_out(np.zeros(count) + or_zero(table.log_noise)),
        log_amplitudes=_laid_out(np.zeros((count, 2)) + or_zero(table.log_amplitudes)),
    )
    loadings = np.tensordot(table.x, population.root.reshape(*mean.shape, population.root.shape[-1]), 1)
    for_each = lambda leaf: np.broadcast_to(leaf, (num_groups, *np.shape(leaf)))
    dispersion, process = jax.tree.map(for_each, (population.own, population.process))
    base = _laid_out(table.x @ mean + or_zero(table.offset))
    outputs = Outputs(base, _laid_out(loadings, widen=True), dispersion, None, process)
    observed = _compiled_observations(Series(likelihood, outputs, rows))[0]
    directions, deviations = (np.asarray(leaf)[:count, 0] for leaf in (observed.directions, observed.targets))
    return directions, deviations + np.einsum("nab,nb->na", directions, table.x @ mean)


def _of_ordered(
    likelihood: Likelihood, population: Population, table: Table, draws: Draws | None, common: Common | None
) -> Smoothed:
    """The rows are group after group, and in the order of time."""
    assert population.process is not None
    table, count = table.renumbered(), table.num_rows
    if likelihood.is_normal:
        plain = table.for_normal_noise()
        directions = (np.sqrt(plain.weights) / plain.column)[:, None, None]
        observed = directions[:, 0] * plain.y[:, None]
    else:
        directions, observed = _about_the_mean(likelihood, population, table)
    rows = _as_tiles(table, 1)
    log_amplitudes = np.zeros((count, 2)) + population.process.log_amplitudes + or_zero(table.log_amplitudes)
    log_lengths = np.tile(population.process.log_lengths, (len(rows.y), 1))
    kernel = Kernel(_laid_out(np.asarray(table.time)), _laid_out(log_amplitudes), log_lengths)
    columns = np.concatenate([observed_design(directions, table.x), observed[..., None]], axis=-1)
    results = _compiled_smooth(kernel, _laid_out(directions), _laid_out(columns, widen=True), rows)
    whitened, means, variances = (np.asarray(leaf)[:count, 0] for leaf in results)
    first = directions[:, 0, 0]
    return Smoothed(
        whitened=whitened[..., : columns.shape[-1]],
        means=means[..., : columns.shape[-1]],
        variances=np.maximum(variances.mean(1), 0),
        errors=_drawn_errors(kernel, directions, rows, draws, common),
        observations=observed[:, 0] / np.where(first == 0, 1, first),
        precisions=first**2,
    )


def _bundles(table: Table) -> list[np.ndarray]:
    """The indices of a few whole groups at a time, in order."""
    order = np.lexsort((np.asarray(table.time), table.groups))
    starts = np.flatnonzero(np.diff(table.groups[order])) + 1
    is_cut = np.diff(starts // _ROWS_AT_ONCE, prepend=0) > 0
    return np.split(order, starts[is_cut])


def smoothed(
    likelihood: Likelihood,
    population: Population,
    table: Table,
    draws: Draws | None = None,
    common: Common | None = None,
) -> Smoothed:
    """In the rows' order. Unless the noise is normal, they are expanded about their mode under the `population`."""
    bundles, results = _bundles(table), []
    for indices in bundles:
        shared = common and common._replace(values=common.values[indices])
        results.append(_of_ordered(likelihood, population, table.take(indices), draws, shared))
    back = np.argsort(np.concatenate(bundles))
    return Smoothed._make(np.concatenate(leaves)[back] for leaves in zip(*results, strict=True))


def krige(
    likelihood: Likelihood,
    population: Population,
    seen: Table,
    new: Table,
    draws: Draws | None = None,
    common_at: Callable[[Table], Common] | None = None,
) -> Kriging:
    """The new rows join the seen ones with no weight."""
    ones = np.ones(new.num_rows)
    new = new._replace(y=ones, column=ones, weights=0 * ones)
    if new.log_noise is not None and seen.log_noise is None:
        seen = seen.plus("log_noise", np.zeros(seen.num_rows))
    both = Table.joined(new, seen)
    whole = smoothed(likelihood, population, both, draws, common_at(both) if common_at else None)
    means, variances, errors = (leaf[: len(ones)] for leaf in (whole.means, whole.variances, whole.errors))
    return Kriging(means[..., :-1], means[..., -1], variances, errors)
