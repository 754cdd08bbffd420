"""A linear prior over time beside GPBoost's process, a flexible one beside itself without time, and long series.

Learning starts with nothing compiled.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import signal

from experiments.benchmarks.common import Row, timed
from experiments.grouped.experts import process
from experiments.grouped.tables import TABLES, split
from jgprior import estimators


def _learning(name: str, flexible: bool) -> Row:
    rows = split(name, 0)
    old = rows.x.iloc[rows.old], rows.y[rows.old], rows.groups[rows.old], TABLES[name].n, flexible
    with timed() as over_time:
        estimators.learn_prior(*old, time=rows.time)
    if flexible:
        with timed() as plain:
            estimators.learn_prior(*old)
        return Row(f"`{name}`, flexible", over_time, "without `time=`", plain)
    with timed(cold=False) as peer:
        process(rows)
    return Row(f"`{name}`, linear", over_time, "GPBoost", peer)


def _series(count: int, size: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    drift = signal.lfilter([0.4], [1, -0.9], rng.normal(size=(count, size))).ravel()
    x = pd.DataFrame({"t": np.tile(np.linspace(0, size, size), count), "g": np.arange(count).repeat(size)})
    return x, rng.normal(size=count)[x.g] + drift + rng.normal(0, 0.3, len(x))


def _long_series(size: int) -> Row:
    x, y = _series(4, size)
    first = x[["t"]][:size]
    with timed() as learning:
        prior = estimators.learn_prior(x, y, "g", varying=[], time="t")
    with timed(cold=False) as fitting:
        estimators.Regressor(prior).fit(first, y[:size]).predict(first)
    return Row(f"four series of {size:,} rows", learning, note=f"{fitting.running:.2f} s a new one")


def measure(quick: bool) -> Iterator[Row]:
    for flexible in [False] if quick else [False, True]:
        for name in ["milk"] if quick else [name for name, table in TABLES.items() if table.time]:
            yield _learning(name, flexible)
    for size in [] if quick else [4000, 40_000]:
        yield _long_series(size)
