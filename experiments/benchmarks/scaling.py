"""How time and memory grow with ten times the rows, the θ samples and the trials."""

import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, Timing, compile_and_time, run_sweep, with_memory

MODEL = jg.models.Logistic(50)


@jax.jit
def gaps(rows: Any, thetas: Any) -> Any:
    return jax.value_and_grad(lambda thetas: jg.map_samples(jg.JensenGap(MODEL.loss, rows), thetas).sum())(thetas)


@jax.jit
def mode(rows: Any, thetas: Any) -> Any:
    return jg.fit_map(jg.Posterior.with_jensen_gap(MODEL.loss, jg.priors.Normal(0.0, 1.0), rows, rows), MODEL.init())


@jax.jit
def average(rows: Any, thetas: Any) -> Any:
    return jg.model_average_loss(MODEL.loss, thetas, rows)


def arguments(num_rows: int, num_samples: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((num_rows, 50), np.float32)
    thetas = jg.priors.Normal(MODEL.init(), 0.3).sample(jax.random.key(0), num_samples)
    return jax.device_put((x, x[:, :3].sum(1) > rng.logistic(size=num_rows))), thetas


def sweep(count: int) -> Timing:
    settings = {"data": {"name": "breast_cancer", "n": 100}, "prior": "l2", "grid": {"seed": f"1..{count}"}}
    with tempfile.TemporaryDirectory() as folder:
        return run_sweep(settings, folder)


def measure(quick: bool) -> Iterator[Row]:
    n, count = (500, 128) if quick else (200_000, 128)
    for label, function, axis, sizes in [
        ("J and gradient", gaps, "rows", (10 * n, count)),
        ("J and gradient", gaps, "θ samples", (n, 10 * count)),
        ("model average", average, "θ samples", (n, 10 * count)),
        ("MAP under π_J", mode, "rows", (10 * n, count)),
    ]:
        programs = {"small": (function, arguments(n, count)), "large": (function, arguments(*sizes))}
        small, large = compile_and_time(programs, 1 if quick else 7).values()
        note = f"{large.megabytes / small.megabytes:.1f} times the memory"
        yield Row(f"{label}, ten times the {axis}", large, "before", small, note)
    few, many = (with_memory(sweep, count, quick=quick) for count in ((1, 10) if quick else (32, 320)))
    yield Row("a sweep, ten times the trials", many, "before", few, f"{many.memory} against {few.memory}")
