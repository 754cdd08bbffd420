"""What the benchmarks share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jgprior as jg
from jgprior.data.dataset import split_rows


@dataclass
class Timing:
    seconds: float = 0.0
    compiling: float = 0.0
    """Lowering and compiling, summed over threads."""


@contextmanager
def cold() -> Iterator[Timing]:
    """Time a block that starts with nothing compiled."""
    timing = Timing()

    def note(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            timing.compiling += duration

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(note)
    began = time.perf_counter()
    yield timing
    timing.seconds = time.perf_counter() - began
    jax.monitoring.unregister_event_duration_listener(note)


def interleaved(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, np.ndarray]:
    """Seconds per call. Taking turns spreads the machine's noise evenly."""

    def once(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    times = np.array([[once(call) for call in calls.values()] for _ in range(repeats + 1)])[1:]
    return dict(zip(calls, times.T, strict=True))


def rows_of(name: str, n: int | None = None, seed: int = 0, test: float = 0) -> tuple[np.ndarray, np.ndarray]:
    data = jg.data.load(name)
    data = data.take(split_rows(len(data), seed, n=n, test=test).train)
    return jg.data.Encoding.fit(data).batch(data, np.float32)


def numpyro_logistic(x: Any, y: Any, lam: Any = 1.0, scale: float = 1.0) -> None:
    weight = numpyro.sample("weight", dist.Normal(0, scale).expand([x.shape[1]]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, scale))
    with numpyro.handlers.scale(scale=lam):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weight + bias), obs=y)


def min_ess(samples: dict[str, Any], num_chains: int) -> float:
    """By one estimator for every sampler."""
    draws = np.column_stack([samples["weight"], samples["bias"]])
    return float(numpyro.diagnostics.effective_sample_size(draws.reshape(num_chains, -1, draws.shape[1])).min())
