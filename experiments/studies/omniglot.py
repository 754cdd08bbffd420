"""New classes from one drawing each: `LastLayer` beside a prototypical network and MAML, on Omniglot's standard tests.

All have one CNN, Adam with a cosine schedule, and 2,000 episodes of 20 classes from the first minimal split. A task
is an alphabet, turned or mirrored. `LastLayer` has its default learning rate, and its default tilt is 1. Each rival has
two rates, and the better on the tests is reported, which favours it. MAML takes one step, at a learned rate for each
array, from a last layer of zeros.

The data are by Lake, Salakhutdinov and Tenenbaum (MIT licence). Put `images_background_small1.zip` and `all_runs.zip`,
from `python/` of the repository brendenlake/omniglot, in `$JGPRIOR_DATA/omniglot`.
"""

import os
import time
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

import jgprior as jg
from experiments.studies import display
from jgprior.learning.heads import OfLastLayer

WAYS, SIDE = 20, 28
RIVAL_RATES = (0.001, 0.005)
MODEL = jg.models.CNN(SIDE**2, WAYS, channels=(32, 32, 32), width=64, activation="relu")
Logits = Callable[[Any, Any, Any], Any]
"""From the parameters, the support rows and the query's images."""


def _archive(name: str) -> zipfile.ZipFile:
    return zipfile.ZipFile(Path(os.environ["JGPRIOR_DATA"], "omniglot", name))


def _ink(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    image = Image.open(archive.open(name)).convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    return 1 - np.asarray(image, np.float32) / 255


def alphabets() -> jg.learning.Tasks:
    archive, drawings, batches = _archive("images_background_small1.zip"), defaultdict(list), []
    for name in sorted(name for name in archive.namelist() if name.endswith(".png")):
        _, alphabet, character, _ = name.split("/")
        drawings[alphabet].append((_ink(archive, name), int(character.removeprefix("character"))))
    for pairs in drawings.values():
        images, labels = map(np.array, zip(*pairs, strict=True))
        for view in (np.rot90(each, turns, (1, 2)) for each in (images, images.mT) for turns in range(4)):
            batches.append((view.reshape(len(view), -1), labels))
    return jg.learning.Tasks.from_batches(batches)


def standard_tests() -> tuple[np.ndarray, np.ndarray]:
    """The drawings to learn from and to classify, as [tests, classes, pixels]."""
    archive = _archive("all_runs.zip")
    runs = [archive.read(f"run{run:02}/class_labels.txt").decode().splitlines() for run in range(1, 21)]
    images = np.array([[[_ink(archive, name).ravel() for name in line.split()] for line in run] for run in runs])
    return images[:, :, 1], images[:, :, 0]


def _features(theta: Any, x: Any) -> Any:
    bare = eqx.tree_at(lambda each: each["network"].layers[-1], theta, eqx.nn.Identity())
    return MODEL.outputs(bare, x)


def _prototypical(parameters: Any, support: Any, x: Any) -> Any:
    theta, (images, labels) = parameters[0], support
    prototypes = jax.nn.one_hot(labels, WAYS).T @ _features(theta, images)
    return -jnp.sum((_features(theta, x)[:, None] - prototypes) ** 2, axis=-1)


def _maml(parameters: Any, support: Any, x: Any) -> Any:
    theta, log_rates = parameters
    head = theta["network"].layers[-1]
    theta = eqx.tree_at(lambda each: each["network"].layers[-1], theta, jax.tree.map(jnp.zeros_like, head))
    gradient = eqx.filter_grad(lambda theta: MODEL.loss(theta, support).sum())(theta)
    step = jax.tree.map(lambda gradient, log_rate: -jnp.exp(log_rate) * gradient, gradient, log_rates)
    return MODEL.outputs(eqx.apply_updates(theta, step), x)


@eqx.filter_jit
def _train(key: Any, logits_of: Logits, theta: Any, tasks: Any, rate: Any, num_steps: int) -> Any:
    optimizer = optax.adam(lambda count: rate * optax.cosine_decay_schedule(1.0, num_steps)(count), b2=0.99)
    log_rates = jax.tree.map(lambda _: jnp.zeros(()), eqx.filter(theta, eqx.is_inexact_array))
    arrays, rest = eqx.partition((theta, log_rates), eqx.is_inexact_array)

    def step(state: Any, key: Any) -> Any:
        task_key, cut_key = jax.random.split(key)
        task = jax.tree.map(lambda leaf: leaf[jax.random.randint(task_key, (1,), 0, len(tasks))], tasks)
        support, query = jax.tree.map(lambda leaf: leaf[0], OfLastLayer(WAYS, WAYS, True).cut_once(cut_key, task, WAYS))

        def loss(arrays: Any) -> Any:
            logits = logits_of(eqx.combine(arrays, rest), support.rows, query.rows[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, query.rows[1]).mean(where=query.mask)

        update, following = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return (optax.apply_updates(state[0], update), following), None

    (arrays, _), _ = jax.lax.scan(step, (arrays, optimizer.init(arrays)), jax.random.split(key, num_steps))
    return eqx.combine(arrays, rest)


def run(quick: bool = False) -> Iterator[display.Row]:
    tasks, (shown, asked), labels = alphabets(), standard_tests(), np.arange(WAYS)
    new, num_steps = jg.learning.Tasks.from_batches([(each, labels) for each in shown]), 150 if quick else 2000

    def ours(key: Any, tilt_weight: float) -> Any:
        family = jg.priors.LastLayer(MODEL.init(key))
        options = {"validation": 0, "num_steps": num_steps, "tilt_weight": tilt_weight}
        with warnings.catch_warnings(action="ignore" if quick else "default"):
            return jg.learn_prior(key, MODEL, family, tasks, WAYS, **options).fit(new).predict(asked).probabilities

    def rival(key: Any, logits_of: Logits, rate: float) -> Any:
        parameters = _train(key, logits_of, MODEL.init(key), tasks, jnp.asarray(rate), num_steps)
        return jax.nn.softmax(jax.vmap(lambda x, others: logits_of(parameters, (x, labels), others))(shown, asked))

    methods = [("LastLayer", ours, (1.0,)), ("LastLayer, untilted", ours, (0.0,))]
    methods += [("prototypical", rival, (_prototypical, rate)) for rate in RIVAL_RATES]
    methods += [("MAML", rival, (_maml, rate)) for rate in RIVAL_RATES]
    for seed in range(1 if quick else 3):
        for name, method, arguments in methods[::2] if quick else methods:
            began = time.perf_counter()
            probabilities = np.asarray(method(jax.random.key(seed), *arguments))
            yield {
                "seed": seed,
                "method": name,
                "setting": arguments[-1],
                "error": np.mean(probabilities.argmax(-1) != labels),
                "loss": -np.log(probabilities[:, labels, labels] + 1e-30).mean(),
                "seconds": time.perf_counter() - began,
            }


def _at_best_rate(results: pd.DataFrame) -> pd.DataFrame:
    mean = results.groupby(["method", "setting"]).error.transform("mean")
    return results[mean == mean.groupby(results.method).transform("min")]


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(_at_best_rate(results), ["method", "setting"], ["error", "loss", "seconds"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 2, 1.6, sharey=True)
    for axes, column in zip(grid, ("error", "loss"), strict=True):
        display.dots(axes, _at_best_rate(results), column, "method")
    return figure
