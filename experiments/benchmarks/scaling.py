"""How time and memory grow with ten times the rows, the θ samples and the trials."""

import tempfile
from typing import Any

import jax
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import interleaved, run_sweep, working_memory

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


def sweep(count: int) -> Any:
    settings = {"data": {"name": "breast_cancer", "n": 100}, "prior": "l2", "grid": {"seed": f"1..{count}"}}
    with tempfile.TemporaryDirectory() as folder:
        return run_sweep(settings, folder)


def main(quick: bool = False) -> None:
    n, count = (500, 128) if quick else (200_000, 128)
    for label, function, axis, sizes in [
        ("J and gradient", gaps, "rows", (10 * n, count)),
        ("J and gradient", gaps, "θ samples", (n, 10 * count)),
        ("model average", average, "θ samples", (n, 10 * count)),
        ("MAP under π_J", mode, "rows", (10 * n, count)),
    ]:
        inputs = {"small": arguments(n, count), "large": arguments(*sizes)}
        compiled = {name: function.lower(*each).compile() for name, each in inputs.items()}
        times = interleaved({name: lambda f=f, a=inputs[name]: f(*a) for name, f in compiled.items()}, 7)
        memory = working_memory(compiled["large"]) / working_memory(compiled["small"])
        seconds = np.median(times["large"] / times["small"])
        steps = [int(compiled[name](*each).num_steps) for name, each in inputs.items() if function is mode]
        note = f"; {steps[1]} steps against {steps[0]}" if steps else ""
        print(f"{label}, 10× the {axis}: {seconds:.1f}× the time, {memory:.1f}× the memory{note}")
    few, many = (sweep(size) for size in ((2, 20) if quick else (32, 320)))
    print(f"a sweep, 10× the trials: {many.running / few.running:.1f}× the time; {few} against {many}")
