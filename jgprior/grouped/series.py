"""What a group's rows tell of its process at other times, and of its coefficients θ.

The rows are observations z = X·θ + f + noise, exactly under normal noise and otherwise about their mode. Let S be the
smoother that takes such observations to the mean of f at a new row. Then, given θ,

    the new row's outputs ~ N((x − S·X)·θ + S·z, the smoother's variance)

so a new row keeps its linear form. The whitened X and z are all that θ needs. For joint draws, the smoother's error
f − S·(f + noise) on a simulated process has just the covariance that is wanted (Durbin and Koopman's method).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.grouped.kalman import Filter, Wander, simulated
from jgprior.grouped.model import Outputs, Population, has_noise
from jgprior.grouped.rows import Rows
from jgprior.grouped.serial import Problem, observed_design
from jgprior.inference.linear import LinearRows
from jgprior.inference.predictive import Draws
from jgprior.inference.updating import through
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.priors.features import Warp

_ROWS_AT_ONCE = 6000
_COLUMNS_AT_ONCE = 16
_DRAWS_AT_ONCE = 64


class Series(NamedTuple):
    """Rows as one member of a prior sees them, in any order."""

    rows: LinearRows
    log_amplitudes: Float[Any, "rows 2"]
    """What the member's network adds to the process's own."""
    groups: Int[Any, "rows"]

    @classmethod
    def of(cls, rows: LinearRows, groups: Any, warp: Warp | None, num_known: int) -> "Series":
        """The network reads the first `num_known` inputs."""
        return cls(*through(warp, num_known, rows), np.broadcast_to(groups, len(rows.y)))

    def take(self, places: Any) -> "Series":
        return Series(self.rows.take(places), self.log_amplitudes[places], self.groups[places])

    @property
    def design(self) -> Float[Any, "rows inputs"]:
        return np.column_stack([np.ones(len(self.groups)), self.rows.x])


class Smoothed(NamedTuple):
    """The columns are the flattened coefficients and, last, the observations."""

    whitened: Float[Any, "rows outputs columns"]
    log_constants: Float[Any, "rows"]
    """ln p(rows | θ) is their sum less half the squares of the whitened residuals. Normal rows have σ = 1."""
    means: Float[Any, "rows outputs columns"]
    variances: Float[Any, "rows"]
    converged: Any
    errors: Float[Any, "rows outputs draws"]
    observations: Float[Any, "rows"]
    precisions: Float[Any, "rows"]
    """These two are of each row as an observation of its first output."""


class Common(NamedTuple):
    """The part of a draw that all groups share."""

    left: Float[Any, "3"]
    """The factors that leaves on a group's own rough process, smooth one and noise."""
    values: Float[Any, "rows draws"]


class Borrowed(NamedTuple):
    """What new rows learn from their groups' processes."""

    taken: Float[Any, "rows outputs coefficients"]
    """S·X."""
    offset: Float[Any, "rows outputs"]
    variance: Float[Any, "rows"]
    """Under normal noise, as a multiple of σ²."""
    errors: Float[Any, "rows outputs draws"]
    """Joint draws of the process about its mean, if any were asked for. Under normal noise, as multiples of σ."""

    def take(self, places: Any) -> "Borrowed":
        return Borrowed._make(leaf[places] for leaf in self)

    def applied(self, likelihood: Likelihood, rows: LinearRows) -> tuple[LinearRows, Any]:
        """The rows with all but `taken`, and the variance that is still to be added to their outputs."""
        rows = rows._replace(offset=rows.offset + self.offset)
        if not likelihood.is_normal:
            return rows, self.variance
        return rows._replace(column=np.sqrt(rows.column**2 + self.variance * np.exp(-2 * rows.log_noise))), 0.0

    def wandering(self, likelihood: Likelihood, log_scale: Any) -> Float[Any, "draws rows outputs"]:
        """The `errors` in the outputs' units. `log_scale` is the ln σ of each draw and group, before any row's own."""
        return np.moveaxis(self.errors, -1, 0) * np.exp(np.expand_dims(log_scale, -1) * likelihood.is_normal)


def _smooth(wander: Wander, directions: Any, columns: Any, rows: Rows) -> Any:
    kalman = Filter.of(wander, directions, rows)
    return kalman.whiten(columns), kalman.log_determinants, *kalman.smooth(columns)


def _errors(wander: Wander, directions: Any, normals: Float[Any, "tiles tile 5 outputs draws"], rows: Rows) -> Any:
    """The normals are for the process's three states and the noise. Last comes what is added to the process."""
    process = simulated(wander, rows, normals[:, :, :3]) + normals[:, :, 4]
    return process - Filter.of(wander, directions, rows).smooth(directions @ process + normals[:, :, 3])[0]


_compiled_errors = quick_jit(_errors, jax.jit, SHORT_AXES)
_compiled_smooth = quick_jit(_smooth, jax.jit, SHORT_AXES)
_compiled_sites = quick_jit(Problem.sites_for_the_mean, jax.jit, SHORT_AXES)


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


def _drawn_errors(
    wander: Wander, directions: np.ndarray, rows: Rows, draws: Draws | None, common: Common | None = None
) -> np.ndarray:
    count, num_outputs = directions.shape[:2]
    errors = np.zeros((count, num_outputs, draws.size if draws else 0))
    for start in range(0, errors.shape[-1], _DRAWS_AT_ONCE):
        assert draws is not None
        normals = np.zeros((count, 5, num_outputs, _DRAWS_AT_ONCE))
        normals[:, :4] = draws.rng.standard_normal(normals[:, :4].shape)
        if common is not None:
            normals[:, :4] *= common.left[[0, 1, 1, 2], None, None]
            normals[:, 4, 0, : draws.size - start] = common.values[:, start : start + _DRAWS_AT_ONCE]
        block = np.asarray(_compiled_errors(wander, _laid_out(directions), _laid_out(normals), rows))
        errors[..., start : start + _DRAWS_AT_ONCE] = block[:count, 0, :, : draws.size - start]
    return errors


def paths(times: np.ndarray, term: int, log_length: float, draws: Draws) -> Float[Any, "times draws"]:
    """Of the rough term (0) or the smooth one (1) at an sd of 1: the errors of a smoother that has seen nothing."""
    zeros = _laid_out(np.zeros(len(times)))
    rows = Rows(np.zeros((len(zeros), 1, 0)), zeros, zeros, zeros, np.zeros(len(zeros), np.int32), *np.zeros((2, 1)))
    log_amplitudes = _laid_out(np.tile(np.where(np.arange(2) == term, 0, -np.inf), (len(times), 1)))
    wander = Wander(_laid_out(times), log_amplitudes, np.full((len(zeros), 2), log_length))
    return _drawn_errors(wander, np.zeros((len(times), 1, 1)), rows, draws)[:, 0]


def _of_ordered(
    likelihood: Likelihood,
    population: Population,
    process: Process,
    series: Series,
    draws: Draws | None,
    common: Common | None,
) -> Smoothed:
    """The rows are group after group, and in the order of time."""
    own, design, count = series.rows, series.design, len(series.groups)
    groups = np.cumsum(np.diff(series.groups, prepend=series.groups[0]) != 0)
    by_group = np.zeros(_capacity(groups[-1] + 1, 32 if groups[-1] else 1))
    targets = _laid_out(own.y, 1), _laid_out(own.column, 1), _laid_out(own.weights)
    owners = _laid_out(groups.astype(np.int32), groups[-1])[:, 0]
    rows = Rows(np.zeros((len(owners), 1, 0)), *targets, owners, by_group, by_group)
    wander = Wander(
        _laid_out(own.x[:, process.feature].astype(float)),
        _laid_out(process.log_amplitudes + series.log_amplitudes),
        np.tile(process.log_lengths, (len(owners), 1)),
    )
    if likelihood.is_normal:
        directions = (np.sqrt(own.weights) * np.exp(-own.log_noise) / own.column)[:, None, None]
        observed = directions[:, 0] * (own.y[:, None] - own.offset)
        constants = -own.weights * (own.log_noise + np.log(own.column) + np.log(2 * np.pi) / 2)
        converged = np.ones(count, bool)
    else:
        mean = population.mean.reshape(design.shape[1], -1)
        loadings = np.tensordot(design, population.root.reshape(*mean.shape, -1), 1)
        outputs = Outputs(
            _laid_out(design @ mean + own.offset),
            _laid_out(loadings, widen=True),
            {name: np.broadcast_to(value, (len(by_group), *np.shape(value))) for name, value in population.own.items()},
            None,
            _laid_out(own.log_noise) if has_noise(likelihood) else None,
            wander,
        )
        sites, found = _compiled_sites(Problem(likelihood, outputs, rows))
        directions, _, deviations, constants = (np.asarray(leaf)[:count, 0] for leaf in sites)
        observed, converged = deviations + np.einsum("nab,nb->na", directions, design @ mean), np.asarray(found)[groups]
    columns = np.concatenate([observed_design(directions, design), observed[..., None]], axis=-1)
    rows = rows._replace(counts=by_group[:1], log_columns=by_group[:1])
    results = _compiled_smooth(wander, _laid_out(directions), _laid_out(columns, widen=True), rows)
    whitened, log_determinants, means, variances = (np.asarray(leaf)[:count] for leaf in results)
    whitened, means = (leaf[:, 0, :, : columns.shape[-1]] for leaf in (whitened, means))
    variances, errors = np.maximum(variances.mean((1, 2)), 0), _drawn_errors(wander, directions, rows, draws, common)
    first = directions[:, 0, 0]
    as_observed = observed[:, 0] / np.where(first == 0, 1, first), first**2
    return Smoothed(whitened, constants - log_determinants / 2, means, variances, converged, errors, *as_observed)


def _bundles(series: Series, process: Process) -> Iterator[np.ndarray]:
    """The places of a few whole groups at a time, in order."""
    order = np.lexsort((series.rows.x[:, process.feature], series.groups))
    starts = np.flatnonzero(np.diff(series.groups[order])) + 1
    is_cut = np.diff(starts // _ROWS_AT_ONCE, prepend=0) > 0
    yield from np.split(order, starts[is_cut])


def smoothed(
    likelihood: Likelihood,
    population: Population,
    series: Series,
    draws: Draws | None = None,
    common: Common | None = None,
) -> Smoothed:
    """In the rows' own order. Unless the noise is normal, they are expanded about their mode under the `population`."""
    assert population.process is not None
    bundles = list(_bundles(series, population.process))
    parts = []
    for places in bundles:
        own = common and common._replace(values=common.values[places])
        parts.append(_of_ordered(likelihood, population, population.process, series.take(places), draws, own))
    back = np.argsort(np.concatenate(bundles))
    return Smoothed._make(np.concatenate(leaves)[back] for leaves in zip(*parts, strict=True))


def borrowed(
    likelihood: Likelihood,
    population: Population,
    seen: Series,
    new: Series,
    draws: Draws | None = None,
    common_at: Callable[[Series], Common] | None = None,
) -> Borrowed:
    """The new rows join the seen ones with no weight."""
    ones = np.ones(len(new.groups))
    new = new._replace(rows=new.rows._replace(y=ones, column=ones, weights=0 * ones))
    both = jax.tree.map(lambda *leaves: np.concatenate(leaves), new, seen)
    whole = smoothed(likelihood, population, both, draws, common_at(both) if common_at else None)
    result = Smoothed._make(leaf[: len(ones)] for leaf in whole)
    return Borrowed(result.means[..., :-1], result.means[..., -1], result.variances, result.errors)
