"""A linear prior at the limits of size: many groups of 250 rows, and many columns. Every slope varies."""

from collections.abc import Iterator

import numpy as np

from experiments.benchmarks.common import Row, timed, with_memory
from jgprior.estimators import learn_prior

_SIZES = (2000, 250, 3), (20_000, 250, 3), (40, 100, 200)


def _learning(count: int, rows: int, columns: int) -> Row:
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(count * rows, columns)), np.arange(count).repeat(rows)
    slopes = rng.normal(rng.normal(size=columns), 0.3, (count, columns)) / np.sqrt(columns)
    y = rng.normal(size=count)[groups] + np.sum(x * slopes[groups], axis=1) + rng.normal(size=len(x))
    with timed() as timing:
        prior = learn_prior(x, y, groups)
    note = timing.memory if prior.converged else f"{timing.memory}; it did not converge"
    return Row(f"a linear prior from {count:,} groups of {rows} × {columns}", timing, note=note)


def measure(quick: bool) -> Iterator[Row]:
    for size in [(100, 10, 1)] if quick else _SIZES:
        yield with_memory(_learning, *size, quick=quick)
