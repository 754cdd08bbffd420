"""`RunningGap` across groups, beside plain and balanced training, V-REx and GroupDRO.

Coloured Fashion-MNIST follows ColoredMNIST (Arjovsky et al. 2019): two classes, a quarter of the labels flipped, and a
colour that disagrees with the label 10% and 20% of the time in training and 90% in the test. Adult's groups are sex ×
label. Every method trains one network for the same steps, and has four settings. The rivals are written from their
papers (Krueger et al. 2021; Sagawa et al. 2020), and so draw equally from each group; ours takes rows as they come.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display

STEPS, WARM_UP, DECAY = 1000, 200, 1e-3
SETTINGS = {
    "plain": [(0, 0, decay) for decay in (1e-4, 1e-3, 1e-2, 3e-2)],
    "balanced": [(0, 0, decay) for decay in (1e-4, 1e-3, 1e-2, 3e-2)],
    "V-REx": [(0, beta, DECAY) for beta in (1, 1e2, 1e3, 1e4)],
    "GroupDRO": [(0, rate, DECAY) for rate in (1e-3, 1e-2, 1e-1, 1)],
    "RunningGap": [(-1, 1, DECAY), (-10, 0.1, DECAY), (-0.1, 2e5, DECAY), (-0.1, 2e6, DECAY)],
}
"""λ, a weight or a step size, and the weight decay. Our last two stand for V-REx's last two."""


class Rows(NamedTuple):
    x: Any
    y: Any
    groups: Any


class Task(NamedTuple):
    train: Rows
    validations: dict[str, Rows]
    test: Rows
    batch_size: int


def coloured(seed: int) -> Task:
    data, rng = jg.data.load("fashion_mnist"), np.random.default_rng(seed)
    order = rng.permutation(len(data))

    def environments(rows: np.ndarray, *flips: float) -> Rows:
        groups, images = np.arange(len(rows)) % len(flips), data.features[rows].reshape(-1, 28, 28)[:, ::2, ::2]
        y = (data.target[rows] < 5) ^ (rng.random(len(rows)) < 0.25)
        colours = np.eye(2, dtype=np.float32)[1 * (y ^ (rng.random(len(rows)) < np.take(flips, groups)))]
        return Rows((images[..., None] * colours[:, None, None]).reshape(len(rows), -1), 1 * y, groups)

    train, held, oracle, test = np.split(order, [44_000, 48_000, 50_000])
    validations = {"training environments": environments(held, 0.1, 0.2), "test environment": environments(oracle, 0.9)}
    return Task(environments(train, 0.1, 0.2), validations, environments(test, 0.9), 1000)


def adult(seed: int) -> Task:
    data, testing = jg.data.load("adult"), jg.data.load("adult_test")
    train, held = (data.take(rows) for rows in np.split(np.random.default_rng(seed).permutation(len(data)), [26_000]))
    encoding = jg.data.Encoding.fit(train)

    def rows_of(part: Any) -> Rows:
        x, y = encoding.batch(part, np.float32)
        return Rows(x, y, 2 * y + (part.features.sex == "Male").to_numpy())

    return Task(rows_of(train), {"worst group": rows_of(held)}, rows_of(testing), 128)


@eqx.filter_jit
def _train(key: Any, model: Any, rows: Rows, count: int, batch_size: int, method: str, setting: Any) -> Any:
    lam, weight, decay = setting
    first, rest = eqx.partition(model.init(key), eqx.is_inexact_array)
    optimizer, sizes = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS)), jnp.bincount(rows.groups, length=count)
    # As in V-REx, a large penalty starts late, and the objective is divided by it.
    of_variance = weight * lam**2 / 2 if method == "RunningGap" else weight * (method == "V-REx")
    lateness = lambda step: jnp.where(step < WARM_UP, 1 / jnp.maximum(of_variance, 1), 1)
    penalty = jg.RunningGap(lam, lambda step: weight * lateness(step), count)
    by_group, starts = jnp.argsort(rows.groups), jnp.cumsum(sizes) - sizes

    def objective(parameters: Any, state: Any, step: Any) -> tuple[Any, Any]:
        step_key = jax.random.fold_in(key, step)
        if method in ("plain", "RunningGap"):
            batch = jax.random.randint(step_key, (batch_size,), 0, len(rows.y))
        else:
            batch = by_group[starts + jax.random.randint(step_key, (batch_size // count, count), 0, sizes)].ravel()
        losses = model.loss(eqx.combine(parameters, rest), (rows.x[batch], rows.y[batch]))
        risks, value = losses.reshape(-1, count).mean(0), losses.mean()
        if method == "V-REx":
            value += weight * lateness(step) * risks.var()
        elif method == "GroupDRO":
            state = jax.nn.log_softmax(state + weight * jax.lax.stop_gradient(risks))
            value = jnp.exp(state) @ risks
        elif method == "RunningGap":
            losses, state = penalty(losses, state, groups=rows.groups[batch])
            value, state = losses.mean(), penalty.update(state)[0]
        value += decay / 2 * optax.tree.norm(parameters, squared=True)
        return value / jnp.maximum(of_variance * lateness(step), 1), state

    def one_step(step: Any, carry: Any) -> Any:
        gradient, state = jax.grad(objective, has_aux=True)(carry[0], carry[2], step)
        update, following = optimizer.update(gradient, carry[1])
        return optax.apply_updates(carry[0], update), following, state

    state = penalty.init() if method == "RunningGap" else jnp.zeros(count)
    return eqx.combine(jax.lax.fori_loop(0, STEPS, one_step, (first, optimizer.init(first), state))[0], rest)


def _worst_accuracy(model: Any, theta: Any, rows: Rows) -> float:
    is_right = np.asarray(model.outputs(theta, rows.x)).argmax(1) == rows.y
    return float(np.min(np.bincount(rows.groups, is_right) / np.bincount(rows.groups)))


def run(quick: bool = False) -> Iterator[display.Row]:
    for name, make in {"Adult": adult, **({} if quick else {"coloured": coloured})}.items():
        for seed in range(1 if quick else 5):
            task = make(seed)
            model, train = (
                jg.models.MLP(task.train.x.shape[1], 2, width=64, activation="relu"),
                jax.device_put(task.train),
            )
            arguments = jax.random.key(seed), model, train, int(task.train.groups.max()) + 1, task.batch_size
            for method in ("plain", "RunningGap") if quick else SETTINGS:
                thetas = {each: _train(*arguments, method, jnp.asarray(each, float)) for each in SETTINGS[method]}
                for tuning, rows in task.validations.items():
                    best = max(thetas, key=lambda each: _worst_accuracy(model, thetas[each], rows))
                    accuracy = _worst_accuracy(model, thetas[best], task.test)
                    labels = {"task": f"{name}, tuned on the {tuning}", "method": method, "seed": seed}
                    yield {**labels, "setting": str(best), "accuracy": accuracy}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    results = results.assign(lead=display.paired(results, ["task", "seed"], "method", "RunningGap", "accuracy"))
    return display.table(results, ["task", "method"], ["accuracy", "lead"])


def draw(results: pd.DataFrame) -> Figure:
    figure, (row,) = display.panels(1, results.task.nunique(), 1.8, sharey=True, squeeze=False)
    for axes, (name, group) in zip(row, results.groupby("task", sort=False), strict=True):
        display.dots(axes, group, "accuracy", "method")
        axes.set(title=name)
    return figure
