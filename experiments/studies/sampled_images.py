"""Sampling against tuning, on 1,000 Fashion-MNIST images at 14 × 14 and a network of 64 tanh units.

All methods read the same 1,000 labels. Five-fold cross-validation chooses the rival's weight decay and temperature, and
it is then fitted to all of them. MCLMC runs one chain under `LayerScales`, with its defaults otherwise.
"""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display, training

MODEL = jg.models.MLP(14 * 14, 10, width=64)
PRECISIONS, FOLDS, STRENGTH_PER_ROW = (0.1, 0.3, 1.0, 3.0, 10.0), 5, 0.3


def small_images(name: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = training.images(name)
    return x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(len(x), -1), y


@eqx.filter_jit
def _mode(init: Any, train: Any, weights: Any, precision: Any) -> Any:
    posterior = jg.Posterior(MODEL.loss, jg.priors.Normal(0.0, precision**-0.5), train, weights=weights)
    return jg.fit_map(posterior, init, optimizer=_ADAM, max_steps=800).theta


_ADAM = optax.adam(optax.cosine_decay_schedule(0.01, 800))


def tuned(init: Any, train: Any, test: Any) -> tuple[float, float]:
    folds, factors, best = np.arange(len(train[1])) % FOLDS, np.geomspace(0.2, 5, 57), []
    loss = lambda logits, y: float(optax.softmax_cross_entropy_with_integer_labels(logits, y).mean())
    for precision in map(jnp.asarray, PRECISIONS):
        held = np.zeros((len(folds), 10), np.float32)
        for fold in range(FOLDS):
            theta = _mode(init, train, 1.0 * (folds != fold), precision * (1 - 1 / FOLDS))
            held[folds == fold] = MODEL.outputs(theta, train[0][folds == fold])
        best += [(loss(factor * held, train[1]), float(precision), factor) for factor in factors]
    _, precision, factor = min(best)
    logits = factor * MODEL.outputs(_mode(init, train, np.ones(len(folds)), jnp.asarray(precision)), test[0])
    return loss(logits, test[1]), float(np.mean(logits.argmax(1) != test[1]))


def sampled(key: Any, posterior: jg.Posterior, init: Any, test: Any, quick: bool) -> tuple[float, float]:
    with warnings.catch_warnings(action="ignore" if quick else "default"):
        samples = jg.sample_mclmc(key, posterior, init, num_chains=1, thinning=4 if quick else 32)
    scores = jg.evaluate(MODEL, samples.thetas, test)
    return float(scores.loss), float(scores.error)


def run(quick: bool = False) -> Iterator[display.Row]:
    (x, y), test = small_images("fashion_mnist"), small_images("fashion_mnist_test")
    for seed in range(1 if quick else 5):
        rows, key = np.random.default_rng(seed).permutation(len(y))[:1000], jax.random.key(seed)
        train, init = (x[rows], y[rows]), MODEL.init(key)
        prior = jg.priors.LayerScales(init)
        tilted = jg.Posterior.with_jensen_gap(MODEL.loss, prior, train, train, strength=STRENGTH_PER_ROW * len(rows))
        methods = {
            "MCLMC": (sampled, key, jg.Posterior(MODEL.loss, prior, train), init, test, quick),
            "MCLMC, Jensen gap": (sampled, key, tilted, init, test, quick),
            "weight decay and temperature": (tuned, init, train, test),
        }
        for name, (method, *arguments) in list(methods.items())[: 1 if quick else None]:
            began = time.perf_counter()
            loss, error = method(*arguments)
            yield {"method": name, "seed": seed, "loss": loss, "error": error, "seconds": time.perf_counter() - began}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    results = results.assign(excess=display.paired(results, ["seed"], "method", "MCLMC", "loss"))
    return display.table(results, ["method"], ["loss", "excess", "error", "seconds"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 2, 1.4, sharey=True)
    for axes, column in zip(grid, ("loss", "error"), strict=True):
        display.dots(axes, results, column, "method")
    return figure
