"""What the benchmarks share."""

import functools
import gc
import io
import multiprocessing
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any, NamedTuple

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

HAS_R = shutil.which("Rscript") is not None


@dataclass
class Timing:
    seconds: float = 0.0
    compiling: float = 0.0
    """The part of `seconds` in which something was being traced, lowered or compiled."""
    megabytes: float = 0.0
    """How far memory rose, the compiler's included. What was freed earlier hides that, so it needs a new process."""
    turns: np.ndarray | None = None
    """The seconds of each call, where calls took turns with a rival's."""

    @property
    def running(self) -> float:
        return self.seconds - self.compiling

    @property
    def memory(self) -> str:
        return f"{self.megabytes / 1000:.2f} GB"


class Row(NamedTuple):
    """A line of the page. Each benchmark's `measure(quick)` yields them."""

    work: str
    ours: Timing
    rival: str = ""
    theirs: Timing | None = None
    note: str = ""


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


def interleaved(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    """Each call's median. Taking turns in random order spreads noise, and what one call leaves behind, evenly."""

    def once(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    rng = np.random.default_rng(0)
    rounds = [{name: once(calls[name]) for name in rng.permutation(list(calls))} for _ in range(repeats + 1)]
    turns = {name: np.array([times[name] for times in rounds[1:]]) for name in calls}
    return {name: Timing(float(np.median(each)), turns=each) for name, each in turns.items()}


def median_time(call: Callable[[], Any], repeats: int) -> Timing:
    """Of a call that has no rival."""
    return interleaved({"call": call}, repeats)["call"]


def compile_and_time(programs: dict[str, tuple[Any, tuple[Any, ...]]], repeats: int) -> dict[str, Timing]:
    """Compile each jitted function for its arguments, and let them take turns. Memory is that of XLA's temporaries."""
    jax.clear_caches()  # an earlier call may have compiled one of them
    calls, compiling, megabytes = {}, {}, {}
    for name, (function, arguments) in programs.items():
        began = time.perf_counter()
        compiled = function.lower(*arguments).compile()
        compiling[name] = time.perf_counter() - began
        megabytes[name] = compiled.memory_analysis().temp_size_in_bytes / 1e6
        calls[name] = functools.partial(compiled, *arguments)
    return {
        name: Timing(timing.seconds + compiling[name], compiling[name], megabytes[name], timing.turns)
        for name, timing in interleaved(calls, repeats).items()
    }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def with_memory(function: Callable[..., Any], *arguments: Any, quick: bool) -> Any:
    """A call whose `Timing` gives its memory. A quick one stays in this process, since its figures mean nothing."""
    return function(*arguments) if quick else in_new_process(function, *arguments)


def median_fit(fit: Callable[..., tuple[Timing, float]], *arguments: Any, quick: bool) -> tuple[Timing, float]:
    """The time and ln evidence of the median of three fits, each in a new process."""
    if quick:
        return fit(*arguments)
    return sorted((in_new_process(fit, *arguments) for _ in range(3)), key=lambda run: run[0].seconds)[1]


def rscript(*arguments: object, timeout: float | None = None) -> str:
    command = ["Rscript", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=timeout).stdout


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
