"""A linear prior at the limits of size: many groups of 250 rows, and many columns. Every slope varies."""

import warnings

import numpy as np

from experiments.benchmarks.common import timed
from jgprior import FitNote
from jgprior.estimators import learn_prior

_SIZES = (2000, 250, 3), (20_000, 250, 3), (40, 100, 200)


def main(quick: bool = False) -> None:
    rng = np.random.default_rng(0)
    for count, rows, columns in [(100, 10, 1)] if quick else _SIZES:
        x, groups = rng.normal(size=(count * rows, columns)), np.arange(count).repeat(rows)
        slopes = rng.normal(rng.normal(size=columns), 0.3, (count, columns)) / np.sqrt(columns)
        y = rng.normal(size=count)[groups] + np.sum(x * slopes[groups], axis=1) + rng.normal(size=len(x))
        with warnings.catch_warnings(action="ignore", category=FitNote), timed() as timing:
            prior = learn_prior(x, y, groups)
        print(f"{count:6,} groups of {rows} × {columns:3}: {timing}; converged: {prior.converged}", flush=True)
