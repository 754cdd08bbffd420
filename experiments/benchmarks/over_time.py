"""Learning with `time=` and without, beside GPBoost's process; and long series.

Each pair is first run with nothing compiled, and then again.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

from experiments.benchmarks.common import timed
from experiments.grouped.experts import process
from experiments.grouped.tables import TABLES, split
from jgprior import estimators


def _seconds(job: Callable[[], Any], *, cold: bool) -> float:
    with timed(cold=cold) as timing:
        job()
    return timing.seconds


def _cold_and_warm(job: Callable[[], Any]) -> np.ndarray:
    return np.array([_seconds(job, cold=True), _seconds(job, cold=False)])


def _learning(name: str, flexible: bool) -> str:
    rows = split(name, 0)
    old = rows.x.iloc[rows.old], rows.y[rows.old], rows.groups[rows.old], TABLES[name].n, flexible
    plain = _cold_and_warm(lambda: estimators.learn_prior(*old))
    over_time = _cold_and_warm(lambda: estimators.learn_prior(*old, time=rows.time))
    return (
        f"{name:12} flexible={flexible!s:5} cold and warm: {plain.round(1)} s, with time= {over_time.round(1)} s, "
        f"ratios {(over_time / plain).round(2)}; GPBoost {_seconds(lambda: process(rows), cold=False):.2f} s"
    )


def _series(count: int, size: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    wander = signal.lfilter([0.4], [1, -0.9], rng.normal(size=(count, size))).ravel()
    x = pd.DataFrame({"t": np.tile(np.linspace(0, size, size), count), "g": np.arange(count).repeat(size)})
    return x, rng.normal(size=count)[x.g] + wander + rng.normal(0, 0.3, len(x))


def _long_series(size: int) -> str:
    x, y = _series(4, size)
    first, priors = x[["t"]][:size], []
    learning = _cold_and_warm(lambda: priors.append(estimators.learn_prior(x, y, "g", varying=[], time="t")))
    fitting = _cold_and_warm(lambda: estimators.Regressor(priors[0]).fit(first, y[:size]).predict(first))
    return (
        f"{size:7,} rows a series: learn from 4 in {learning.round(1)} s; fit and predict one in {fitting.round(2)} s"
    )


def main(quick: bool = False) -> None:
    warnings.simplefilter("ignore")
    for flexible in [False] if quick else [False, True]:
        for name in ["milk"] if quick else [name for name, table in TABLES.items() if table.time]:
            print(_learning(name, flexible), flush=True)
    for size in [] if quick else [2500, 10_000, 40_000]:
        print(_long_series(size), flush=True)
