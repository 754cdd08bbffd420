"""A config that trains 16 seeds of an MLP on Fashion-MNIST, beside the same loop written with Optax and vmapped.

Both train 64 tanh units for 15 epochs on 10,240 images, with the Jensen gap of each batch of 128, and score 2,000
validation images after each epoch. Both times include reading and splitting the images, and the config's includes
writing its run folder.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jgprior as jg
from experiments.benchmarks.common import Row, Timing, run_sweep, timed, with_memory
from jgprior.runner import config
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import make_batches

MODEL, BATCH = jg.models.MLP(784, 10, width=64), 128


def study(quick: bool) -> dict[str, Any]:
    return {
        "name": "training",
        "data": {"name": "fashion_mnist", "n": 256 if quick else 10_240, "test": 2000, "validation": 2000},
        "model": {"name": "mlp", "args": {"width": 64}},
        "prior": {"name": "jensen_gap", "strength": 0.5},
        "inference": {"name": "map", "learning_rate": 0.003, "batch_size": BATCH, "epochs": 1 if quick else 15},
        "grid": {"seed": "0..1" if quick else "0..15"},
        "run": {"x64": False, "compilation_cache": False},
    }


@eqx.filter_jit
@eqx.filter_vmap
def _train(init_key: Any, key: Any, train: Any, validation: Any, test: Any, epochs: int) -> Any:
    (first, rest), steps = eqx.partition(MODEL.init(init_key), eqx.is_array), len(train[1]) // BATCH
    optimizer = optax.adam(optax.cosine_decay_schedule(0.003, epochs * steps))
    losses_of = lambda theta, rows: MODEL.loss(eqx.combine(theta, rest), rows)

    def objective(theta: Any, rows: Any) -> Any:
        losses = losses_of(theta, (train[0][rows], train[1][rows]))
        decay = optax.tree.norm(theta, squared=True) / (2 * 10**2 * len(train[1]))
        return losses.mean() + 0.5 * jnp.log(jnp.mean(jnp.exp(losses.mean() - losses))) + decay

    def step(state: Any, rows: Any) -> Any:
        update, following = optimizer.update(jax.grad(objective)(state[0], rows), state[1])
        return (optax.apply_updates(state[0], update), following), None

    def epoch(state: Any, index: Any) -> Any:
        order = jax.random.permutation(jax.random.fold_in(key, index), len(train[1]))
        state = jax.lax.scan(step, state, order.reshape(steps, BATCH))[0]
        return state, losses_of(state[0], validation).mean()

    (theta, _), history = jax.lax.scan(epoch, (first, optimizer.init(first)), jnp.arange(epochs))
    return losses_of(theta, test).mean(), history


def by_hand(document: dict[str, Any]) -> float:
    def inputs(settings: Any) -> Any:
        batches, key = make_batches(settings), jax.random.split(trial_key(settings, "fit"))[0]
        return trial_key(settings, "init"), key, batches.train, batches.validation.batch, batches.test

    each = [inputs(trial.settings) for trial in config.build(document).trials]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    return float(np.mean(_train(*stacked, document["inference"]["epochs"])[0]))


def _ours(document: dict[str, Any]) -> tuple[Timing, float]:
    with tempfile.TemporaryDirectory() as folder:
        return run_sweep(document, folder), jg.load_run(folder).results.test_loss.mean()


def _theirs(document: dict[str, Any]) -> tuple[Timing, float]:
    with timed() as timing:
        loss = by_hand(document)
    return timing, loss


def measure(quick: bool) -> Iterator[Row]:
    (ours, our_loss), (theirs, loss) = (with_memory(side, study(quick), quick=quick) for side in (_ours, _theirs))
    note = f"loss {our_loss:.4f} against {loss:.4f}; {ours.memory} against {theirs.memory}"
    yield Row("16 seeds of an MLP on Fashion-MNIST", ours, "a vmapped Optax loop", theirs, note)
