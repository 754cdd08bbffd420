"""Whether a fit's residuals follow each other along some column, as they do where groups drift in time."""

import numpy as np

from jgprior.data.encoding import Encoding
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.fitting.validation import losses_and_residuals
from jgprior.grouped.posterior.states import states_of_fits
from jgprior.inference.predictive import Predictive
from jgprior.models.predictors import LINEAR
from jgprior.models.table import Table
from jgprior.priors.populations import stacked

_MAX_ROWS = 4096
_BINS = 16
_LEAST_PAIRS = 30
_LARGE, _CLEAR = 0.1, 4.0
"""A correlation between neighbours, and the same in standard errors."""


def _residuals(solution: Solution, table: Table) -> np.ndarray:
    """Minus the derivative of each row's loss, at its group's mode."""
    chunks, population = solution.objective.chunks, solution.population
    rank = population.root.shape[-1]
    modes = np.zeros((chunks.num_groups, rank))
    for result in chunks.results(stacked([population])):
        modes[result.groups] = states_of_fits(result.fits).mode[:, 0, :rank]
    coefficients = population.mean + np.moveaxis(population.root @ modes.T, -1, 0)
    outputs = np.einsum("ni,ni...->n...", LINEAR.prepare(table).x, coefficients[table.groups])
    mixture = Predictive.of(chunks.likelihood, np.zeros(1), outputs[None], stacked([population.own]), table.column)
    residuals = mixture.ask(losses_and_residuals, table.y)[:, 1]
    return np.clip(residuals, -3 * residuals.std(), 3 * residuals.std())


def _neighbours(residuals: np.ndarray, values: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """The correlation of rows that are next to each other in their group, and the number of such pairs.

    A curve that all groups share, and each group's own line, are taken out first.
    """
    order, groups = np.lexsort((values, groups)), np.unique(groups, return_inverse=True)[1]
    is_pair = (np.diff(groups[order]) == 0) & (np.diff(values[order]) > 0)
    if is_pair.sum() < max(_LEAST_PAIRS, len(order) / 3):
        return 0.0, 0
    sizes = np.bincount(groups)
    centred = values - (np.bincount(groups, values) / sizes)[groups]
    unit = centred / np.sqrt(np.bincount(groups, centred**2) + 1e-12)[groups]

    def without_lines(column: np.ndarray) -> np.ndarray:
        return (
            column - (np.bincount(groups, column) / sizes)[groups] - unit * np.bincount(groups, unit * column)[groups]
        )

    knots = np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1)))
    hats = np.column_stack([without_lines(np.interp(values, knots, peak)) for peak in np.eye(len(knots))])
    residuals = without_lines(residuals)
    residuals = residuals - hats @ np.linalg.lstsq(hats, residuals, rcond=1e-8)[0]
    before, after = residuals[order[:-1]][is_pair], residuals[order[1:]][is_pair]
    correlation = before @ after / (np.linalg.norm(before) * np.linalg.norm(after) + 1e-300)
    # Taking out a line lowers the correlation of n independent rows by about 2/n. Half of that is given back.
    return correlation + len(sizes) / len(groups), len(before)


def on_serial_residuals(encoding: Encoding, solution: Solution, table: Table) -> list[str]:
    """It errs on the quiet side, above all where groups have few rows."""
    numbers = {column.name: span.start for column, span in encoding.spans() if column.levels is None and column.scale}
    if not numbers or len(table.y) < 2 * len(table.sizes):
        return []
    num_groups = np.searchsorted(np.cumsum(table.sizes), _MAX_ROWS) + 1
    some = np.flatnonzero(table.groups < num_groups)
    some = some[:: len(some) // (8 * _MAX_ROWS) + 1]
    sample = table.take(some)
    residuals = _residuals(solution, sample)
    by_name = {name: _neighbours(residuals, sample.x[:, index], sample.groups) for name, index in numbers.items()}
    name = max(by_name, key=lambda name: by_name[name][0] * by_name[name][1] ** 0.5)
    correlation, count = by_name[name]
    if not (correlation > _LARGE and correlation * count**0.5 > _CLEAR):
        return []
    return [
        f"Within a group, residuals follow each other along {name!r} (correlation {correlation:.2f}), so intervals and "
        f"forecasts are too sure. If that is a time, set time={name!r} (--time)."
    ]
