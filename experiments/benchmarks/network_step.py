"""An Adam step with J or the variance of its losses, over the same step without.

A batch is 256 images of 28 × 28, or 32 sequences of 64 tokens, each of which is an example.
"""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

import jgprior as jg
from experiments.benchmarks.common import Row, compile_and_time
from experiments.transformer import Transformer

OPTIMIZER, RUNNING = optax.adam(1e-3), jg.RunningGap(self_scaling=True)


def with_running_gap(losses: Any, state: Any) -> tuple[Any, Any]:
    losses, state = RUNNING(losses, state[0])
    return losses.mean(), RUNNING.update(state)


OBJECTIVES = {
    "plain": lambda losses, state: (losses.mean(), None),
    "J": lambda losses, state: (losses.mean() + jg.jensen_gap(losses, axis=None), None),
    "the variance": lambda losses, state: (losses.mean() + jg.loss_variance(losses, axis=None), None),
    "`RunningGap`": with_running_gap,
}


def across(count: int) -> tuple[Any, Any]:
    """Two objectives across that many groups; and their state, under `count`, and ids, under `-count`."""
    ids, running = np.random.default_rng(0).integers(count, size=256), jg.RunningGap(-1.0, 1.0, count)

    def with_running(losses: Any, state: Any) -> tuple[Any, Any]:
        losses, following = running(losses, state[count], groups=state[-count])
        return losses.mean(), running.update(following)

    def one_line(losses: Any, state: Any) -> tuple[Any, Any]:
        return losses.mean() + jg.jensen_gap(losses, -1.0, state[-count], count), None

    objectives = {f"J, {count:,} groups": one_line, f"`RunningGap`, {count:,} groups": with_running}
    return objectives, {count: running.init(), -count: jax.device_put(ids)}


def step(loss: Any, rest: Any, objective: Any, parameters: Any, optimizer_state: Any, state: Any, batch: Any) -> Any:
    of_parameters = lambda parameters: objective(loss(eqx.combine(parameters, rest), batch), state)
    gradient, following = jax.grad(of_parameters, has_aux=True)(parameters)
    updates, optimizer_state = OPTIMIZER.update(gradient, optimizer_state)
    return optax.apply_updates(parameters, updates), optimizer_state, following


def token_losses(network: Transformer, batch: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(network)(batch[0]), batch[1])


def cases() -> dict[str, tuple[Any, Any, Any]]:
    """Each one's loss, θ and batch."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    images = rng.random((256, 784), np.float32), rng.integers(10, size=256)
    mlp, cnn = jg.models.MLP(784, 10, width=256, activation="relu"), jg.models.CNN(784, 10)
    return {
        "transformer": (token_losses, Transformer(key, 64, 64), tuple(rng.integers(64, size=(2, 32, 64)))),
        "MLP": (mlp.loss, mlp.init(key), images),
        "CNN": (cnn.loss, cnn.init(key), images),
    }


def measure(quick: bool) -> Iterator[Row]:
    for label, (loss, theta, batch) in list(cases().items())[: 1 if quick else None]:
        (parameters, rest), batch = eqx.partition(theta, eqx.is_array), jax.device_put(batch)
        objectives, states = dict(OBJECTIVES), {0: RUNNING.init()}
        for more, their_states in map(across, (2, 10_000) if label == "MLP" else ()):
            objectives, states = objectives | more, states | their_states
        arguments = parameters, OPTIMIZER.init(parameters), states, batch
        steps = {name: jax.jit(functools.partial(step, loss, rest, each)) for name, each in objectives.items()}
        times = compile_and_time({name: (each, arguments) for name, each in steps.items()}, 2 if quick else 500)
        plain = times.pop("plain")
        for name, timing in times.items():
            yield Row(f"{label} with {name}", timing, "without", plain)
