"""What the benchmarks share."""

import gc
import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil

import jgprior as jg
from jgprior.data.dataset import split_rows
from jgprior.runner import config
from jgprior.runner.execution import execute
from jgprior.runner.execution.folder import RunFolder


@dataclass
class Timing:
    seconds: float = 0.0
    compiling: float = 0.0
    """The part of `seconds` in which something was being traced, lowered or compiled."""
    megabytes: float = 0.0
    """How far the process's memory rose, the compiler's included. Memory freed earlier can hide some."""

    @property
    def running(self) -> float:
        return self.seconds - self.compiling

    def __str__(self) -> str:
        return f"{self.running:6.2f} s + {self.compiling:5.1f} s compiling, {self.megabytes:4.0f} MB"


def _union(spans: list[tuple[float, float]]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


@contextmanager
def timed(*, cold: bool = True) -> Iterator[Timing]:
    """Time a block, which starts with nothing compiled if `cold`."""
    timing, spans, process, done = Timing(), [], psutil.Process(), threading.Event()

    def note(event: str, duration: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append(((now := time.perf_counter()) - duration, now))

    def watch(before: int) -> None:
        while not done.wait(0.02):
            timing.megabytes = max(timing.megabytes, (process.memory_info().rss - before) / 1e6)

    if cold:
        jax.clear_caches()
        gc.collect()
    jax.monitoring.register_event_duration_secs_listener(note)
    threading.Thread(target=watch, args=[process.memory_info().rss], daemon=True).start()
    began = time.perf_counter()
    yield timing
    timing.seconds, timing.compiling = time.perf_counter() - began, _union(spans)
    done.set()
    jax.monitoring.unregister_event_duration_listener(note)


def compile_all(functions: dict[str, Any], *arguments: Any) -> dict[str, Any]:
    """Compile each jitted function, and print what that cost and what memory its calls need."""
    compiled = {}
    for name, function in functions.items():
        began = time.perf_counter()
        compiled[name] = function.lower(*arguments).compile()
        print(f"  {name:28} {working_memory(compiled[name]):6.1f} MB, {time.perf_counter() - began:4.1f} s compiling")
    return compiled


def working_memory(compiled: Any) -> float:
    """Megabytes of temporaries, as XLA plans them."""
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> str:
    low, median, high = np.percentile(numerator / denominator, [25, 50, 75])
    return f"{median:.2f}× (quartiles {low:.2f} to {high:.2f})"


def interleaved(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, np.ndarray]:
    """Seconds per call. Taking turns in random order spreads noise, and what one call leaves behind, evenly."""

    def once(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    rng = np.random.default_rng(0)
    rounds = [{name: once(calls[name]) for name in rng.permutation(list(calls))} for _ in range(repeats + 1)]
    return {name: np.array([times[name] for times in rounds[1:]]) for name in calls}


def rows_of(name: str, n: int | None = None, seed: int = 0, test: float = 0) -> tuple[np.ndarray, np.ndarray]:
    data = jg.data.load(name)
    data = data.take(split_rows(len(data), seed, n=n, test=test).train)
    return jg.data.Encoding.fit(data).batch(data, np.float32)


def run_sweep(settings: dict[str, Any], folder: str) -> Timing:
    """Time a config in float32, with no compilation cache and no log."""
    sweep = config.build({"name": "benchmark", "run": {"x64": False, "compilation_cache": False}, **settings})
    with redirect_stderr(io.StringIO()), timed() as timing:
        execute(sweep, RunFolder(folder))
    return timing


def numpyro_logistic(x: Any, y: Any, lam: Any = 1.0, scale: float = 1.0) -> None:
    weight = numpyro.sample("weight", dist.Normal(0, scale).expand([x.shape[1]]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, scale))
    with numpyro.handlers.scale(scale=lam):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weight + bias), obs=y)


def min_ess(samples: dict[str, Any], num_chains: int) -> float:
    """By one estimator for every sampler."""
    draws = np.column_stack([samples["weight"], samples["bias"]])
    return float(numpyro.diagnostics.effective_sample_size(draws.reshape(num_chains, -1, draws.shape[1])).min())
