"""An Adam step on 256 images of 28 × 28 with J or the variance of its losses, over the same step without."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

import jgprior as jg
from experiments.benchmarks.common import compile_all, interleaved, ratio

MODELS = {"MLP": jg.models.MLP(784, 10, width=256, activation="relu"), "CNN": jg.models.CNN(784, 10)}
OPTIMIZER, RUNNING = optax.adam(1e-3), jg.RunningGap(self_scaling=True)


def with_running_gap(losses: Any, state: Any) -> tuple[Any, Any]:
    losses, state = RUNNING(losses, state)
    return losses.mean(), RUNNING.update(state)


OBJECTIVES = {
    "plain": lambda losses, state: (losses.mean(), None),
    "jensen_gap": lambda losses, state: (losses.mean() + jg.jensen_gap(losses), None),
    "loss_variance": lambda losses, state: (losses.mean() + jg.loss_variance(losses), None),
    "RunningGap": with_running_gap,
}


def step(model: Any, rest: Any, objective: Any, parameters: Any, optimizer_state: Any, state: Any, batch: Any) -> Any:
    of_parameters = lambda parameters: objective(model.loss(eqx.combine(parameters, rest), batch), state)
    gradient, following = jax.grad(of_parameters, has_aux=True)(parameters)
    updates, optimizer_state = OPTIMIZER.update(gradient, optimizer_state)
    return optax.apply_updates(parameters, updates), optimizer_state, following


def main(quick: bool = False) -> None:
    rng = np.random.default_rng(0)
    batch = jax.device_put((rng.random((256, 784), np.float32), rng.integers(10, size=256)))
    for label, model in MODELS.items():
        parameters, rest = eqx.partition(model.init(jax.random.key(0)), eqx.is_array)
        arguments = parameters, OPTIMIZER.init(parameters), RUNNING.init(), batch
        steps = {name: jax.jit(functools.partial(step, model, rest, each)) for name, each in OBJECTIVES.items()}
        calls = {name: functools.partial(each, *arguments) for name, each in compile_all(steps, *arguments).items()}
        times = interleaved(calls, 5 if quick else 500)
        plain = times.pop("plain")
        for name, each in times.items():
            print(f"{label} ({1e3 * np.median(plain):.1f} ms) with {name}: {ratio(each, plain)}", flush=True)
