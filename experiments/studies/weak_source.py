"""`fine_tune` on 60 rows where the source is of little use, beside a cross-validated logistic regression."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import jgprior as jg
from experiments.studies import display

Tasks = tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""The source's rows, and the new task's."""


def _digits(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(y))
    return x[order] / 16, y[order]


def other_digits(rng: np.random.Generator) -> Tasks:
    x, y = _digits(rng)
    return (x[y < 5], y[y < 5]), (x[y >= 5], y[y >= 5] - 5)


def shuffled_pixels(rng: np.random.Generator) -> Tasks:
    x, y = _digits(rng)
    return (x[:, rng.permutation(64)], y), (x, y)


def unrelated(features: int, classes: int, signal: float) -> Callable[[np.random.Generator], Tasks]:
    """Two softmax regressions, so the rival has the true model."""

    def task(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        x, weights = rng.normal(size=(2000, features)), rng.normal(0, signal / features**0.5, (features, classes))
        return x, (x @ weights + rng.gumbel(size=(2000, classes))).argmax(1)

    return lambda rng: (task(rng), task(rng))


CASES = {  # each with the network's hidden layers
    "digits 0 to 4, then 5 to 9": (other_digits, 1),
    "digits with shuffled pixels": (shuffled_pixels, 1),
    "unrelated, noisy and linear": (unrelated(20, 3, 2), 1),
    "unrelated, sharp and linear": (unrelated(10, 2, 6), 2),
}


def run(quick: bool = False) -> Iterator[display.Row]:
    for name, (tasks, depth) in list(CASES.items())[: 1 if quick else None]:
        for seed in range(1 if quick else 10):
            (source, (x, y)), key = tasks(np.random.default_rng(seed)), jax.random.key(seed)
            source = jnp.asarray(source[0], "f"), jnp.asarray(source[1])
            x, test_x, y, test_y = train_test_split(x.astype("f"), y, train_size=60, stratify=y, random_state=seed)
            model = jg.models.wrap(_trained(eqx.nn.MLP(x.shape[1], int(y.max()) + 1, 32, depth, key=key), *source))
            thetas = jg.fine_tune(key, model, (x, y), source).thetas
            with warnings.catch_warnings(action="ignore"):
                rival = LogisticRegressionCV(cv=4, scoring="neg_log_loss", max_iter=500).fit(x, y)
            ours, theirs = (
                jg.evaluate(model, thetas, (test_x, test_y)).loss,
                log_loss(test_y, rival.predict_proba(test_x)),
            )
            yield {"case": name, "seed": seed, "fine_tune": float(ours), "logistic": theirs}


@eqx.filter_jit
def _trained(network: Any, x: Any, y: Any) -> Any:
    (parameters, rest), optimizer = eqx.partition(network, eqx.is_inexact_array), optax.adam(3e-3)

    def loss(parameters: Any, rows: Any) -> Any:
        logits = jax.vmap(eqx.combine(parameters, rest))(x[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def step(index: Any, carry: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], (64 * index + jnp.arange(64)) % len(y)), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return eqx.combine(jax.lax.fori_loop(0, 1000, step, (parameters, optimizer.init(parameters)))[0], rest)


def _with_excess(results: pd.DataFrame) -> pd.DataFrame:
    """Paired by seed, as a share of the rival's mean loss."""
    return results.assign(
        excess=(results.fine_tune - results.logistic) / results.groupby("case").logistic.transform("mean")
    )


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(_with_excess(results), ["case"], ["logistic", "fine_tune", "excess"])


def draw(results: pd.DataFrame) -> Figure:
    figure, axes = display.panels(1, 1, 2.0)
    display.dots(axes.item(), _with_excess(results), "excess", "case")
    return figure
