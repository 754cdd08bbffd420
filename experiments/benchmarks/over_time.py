"""What `time=` costs: learning with it and without, beside GPBoost's process; and one long series.

"Cold" is the first call, with nothing compiled.
"""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import signal

from experiments.grouped.experts import process
from experiments.grouped.tables import TABLES, split
from jgprior import estimators


def _seconds(job: Callable[[], Any]) -> float:
    began = perf_counter()
    job()
    return perf_counter() - began


def _cold_and_warm(job: Callable[[], Any]) -> tuple[float, float]:
    jax.clear_caches()
    return _seconds(job), _seconds(job)


def _learning(name: str, flexible: bool) -> dict[str, Any]:
    rows = split(name, 0)
    old = rows.x.iloc[rows.old], rows.y[rows.old], rows.groups[rows.old], TABLES[name].n, flexible
    (cold, warm), (cold_time, warm_time) = (
        _cold_and_warm(lambda time=time: estimators.learn_prior(*old, time=time)) for time in (None, rows.time)
    )
    return {
        "table": name,
        "flexible": flexible,
        "cold": cold,
        "with time": cold_time,
        "ratio": cold_time / cold,
        "warm": warm,
        "with time ": warm_time,
        "ratio ": warm_time / warm,
        "GPBoost": _seconds(lambda: process(rows)),
    }


def _series(count: int, size: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    wander = signal.lfilter([0.4], [1, -0.9], rng.normal(size=(count, size))).ravel()
    x = pd.DataFrame({"t": np.tile(np.linspace(0, size, size), count), "g": np.arange(count).repeat(size)})
    return x, rng.normal(size=count)[x.g] + wander + rng.normal(0, 0.3, len(x))


def _long_series(size: int) -> dict[str, Any]:
    (x, y), learn = _series(4, size), lambda: estimators.learn_prior(x, y, "g", varying=[], time="t")
    times, prior, first = _cold_and_warm(learn), learn(), x[["t"]][:size]
    predict = lambda: estimators.Regressor(prior).fit(first, y[:size]).predict(first)
    return {
        "rows a series": size,
        "learn from 4, cold": times[0],
        "warm": times[1],
        "fit and predict one, warm": _cold_and_warm(predict)[1],
    }


def run(quick: bool) -> list[pd.DataFrame]:
    names = [name for name, table in TABLES.items() if table.time]
    with warnings.catch_warnings(action="ignore"):
        learning = [
            _learning(name, flexible)
            for flexible in (False, True)[: 2 - quick]
            for name in names[: 1 if quick else None]
        ]
        return [pd.DataFrame(learning), pd.DataFrame(map(_long_series, [] if quick else [1000, 10_000, 100_000]))]
