"""`fine_tune` beside three rivals. Each gets the same rows, steps, four folds and six candidates."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure
from scipy import ndimage

import jgprior as jg
from experiments.studies import display
from experiments.studies.training import Recipe, images, train

SHIFTS = {
    "same": lambda x: x,
    "turned 15°": lambda x: ndimage.rotate(x, 15, axes=(1, 2), reshape=False, order=1, mode="nearest"),
    "moved 2 pixels": lambda x: ndimage.shift(x, (0, 2, 2), order=0, mode="nearest"),
}
PULLS = (0.001, 0.003, 0.01, 0.03, 0.1, 1.0)
RIVALS = {  # whether it starts from the source, and its candidates: a learning rate and a pull to its centre
    "from scratch": (False, [(3e-3, pull) for pull in (0.0003, *PULLS[:-1])]),
    "plain fine-tuning": (True, [(rate, 0.0) for rate in (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3)]),
    "pull to the source": (True, [(3e-3, 10 * pull) for pull in PULLS]),
}
FOLDS = 4


@eqx.filter_jit
def _descend(model: Any, start: Any, centre: Any, data: Any, kept: Any, setting: Any, num_steps: int) -> Any:
    (parameters, rest), size = eqx.partition(start, eqx.is_inexact_array), min(64, len(kept))
    optimizer = optax.adam(optax.cosine_decay_schedule(setting[0], num_steps))

    def objective(parameters: Any, rows: Any) -> Any:
        losses = model.loss(eqx.combine(parameters, rest), (data[0][rows], data[1][rows]))
        distance = optax.tree.norm(optax.tree.sub(parameters, centre), squared=True)
        return losses.mean(where=kept[rows]) + setting[1] / 2 * distance

    def step(index: Any, carry: Any) -> Any:
        gradient = jax.grad(objective)(carry[0], (index * size + jnp.arange(size)) % len(kept))
        update, state = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], update), state

    theta = eqx.combine(jax.lax.fori_loop(0, num_steps, step, (parameters, optimizer.init(parameters)))[0], rest)
    return theta, jnp.sum(model.loss(theta, data), where=~kept)


def tuned(name: str, model: Any, source: Any, fresh: Any, data: Any, num_steps: int) -> Any:
    (from_source, candidates), folds = RIVALS[name], np.arange(len(data[1])) % FOLDS
    centre = jax.tree.map(lambda leaf: leaf * from_source, eqx.filter(source, eqx.is_inexact_array))
    start = source if from_source else fresh
    fit = lambda setting, fold: _descend(model, start, centre, data, folds != fold, jnp.array(setting), num_steps)
    best = min(candidates, key=lambda setting: sum(float(fit(setting, fold)[1]) for fold in range(FOLDS)))
    return jax.tree.map(lambda leaf: leaf[None] if eqx.is_array(leaf) else leaf, fit(best, FOLDS)[0])


@functools.cache
def _shifted(name: str, shift: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = (each[-5000:] for each in images(name))
    side = int(x.shape[1] ** 0.5)
    return SHIFTS[shift](x.reshape(-1, side, side)).reshape(x.shape), y


def run(quick: bool = False, seeds: Any = range(5)) -> Iterator[display.Row]:
    name, test_name, steps = ("digits", "digits", 20) if quick else ("fashion_mnist", "fashion_mnist_test", 300)
    earlier = tuple(jnp.asarray(each[:20_000]) for each in images(name))
    network = jg.models.MLP(earlier[0].shape[1], 10, width=32, activation="relu")
    for seed in seeds[: 1 if quick else None]:
        key, fresh_key = jax.random.split(jax.random.key(seed))
        source = train(key, network, earlier, Recipe(), 10 * steps)
        model = jg.models.wrap(network.outputs, source)
        for shift, n in [("same", 40)] if quick else [(shift, n) for shift in SHIFTS for n in (40, 400)]:
            (x, y), test = _shifted(name, shift), _shifted(test_name, shift)
            rows = np.random.default_rng(seed).choice(len(y), n, replace=False)
            data = jnp.asarray(x[rows]), jnp.asarray(y[rows])
            fits = {rival: tuned(rival, network, source, network.init(fresh_key), data, steps) for rival in RIVALS}
            fits["fine_tune"] = jg.fine_tune(key, model, data, earlier, num_steps=steps).thetas
            for method, thetas in fits.items():
                found = jg.evaluate(network, thetas, test)
                scores = {"log-loss": float(found.loss), "error": float(found.error)}
                yield {"case": f"{shift}, {n} rows", "method": method, "seed": seed, **scores}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["case", "method"], ["log-loss", "error"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(2, 3, 2.0, sharey=True)
    for axes, (case, group) in zip(grid.T.flat, results.groupby("case", sort=False), strict=False):
        display.dots(axes, group, "log-loss", "method")
        axes.set_title(case, loc="left")
    return figure
