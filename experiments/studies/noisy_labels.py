"""The signed gap and learned weights under wrong labels. Every tuned method has six candidates, and all stop early."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display
from experiments.studies.training import BATCH_SIZE, Splits, splits

ROUND = 50
"""Steps between looks at the validation error."""
STEPS_PER_UPDATE = 5
CANDIDATES = {  # weight decay, and λ or q; each grid was placed around its best on seeds 10 to 14
    "weight decay": [(decay, 1.0) for decay in (0.003, 0.01, 0.03, 0.06, 0.1, 0.15)],
    "signed gap": list(itertools.product((0.01, 0.03, 0.06), (0.5, 0.75))),
    "generalized cross-entropy": list(itertools.product((0.003, 0.01, 0.03), (0.5, 0.8))),
    "learned weights": [(0.0, 1.0)],
}


@eqx.filter_jit
def _train(key: Any, model: Any, data: Splits, method: str, setting: Any, num_rounds: int) -> tuple[Any, Any]:
    """The least validation error, and the test error there."""
    (parameters, rest), (decay, lam) = eqx.partition(model.init(key), eqx.is_inexact_array), setting
    loss = lambda parameters, batch: model.loss(eqx.combine(parameters, rest), batch)
    error = lambda each, rows: jnp.mean(model.outputs(eqx.combine(each, rest), rows[0]).argmax(1) != rows[1])
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, num_rounds * ROUND))
    gap, tuner = jg.RunningGap(lam, -1 / lam), jg.LearnedWeights(loss)

    def draw(key: Any, rows: Any, size: int = BATCH_SIZE) -> Any:
        chosen = jax.random.randint(key, (size,), 0, len(rows[1]))
        return rows[0][chosen], rows[1][chosen]

    def objective(parameters: Any, batch: Any, state: Any) -> tuple[Any, Any]:
        if method == "learned weights":
            return tuner.objective(parameters, batch, state), state
        losses = loss(parameters, batch)
        if method == "signed gap":
            losses, state = gap(losses, state)
            state = gap.update(state)[0]
        elif method == "generalized cross-entropy":
            losses = -jnp.expm1(-lam * losses) / lam
        return losses.mean() + decay / 2 * optax.tree.norm(parameters, squared=True), state

    def step(carry: Any, key: Any) -> Any:
        gradient, state = jax.grad(objective, has_aux=True)(carry[0], draw(key, data.train), carry[2])
        update, optimizer_state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], update), optimizer_state, state), None

    def steps(carry: Any, key: Any) -> Any:
        first, second, *keys = jax.random.split(key, STEPS_PER_UPDATE + 2)
        parameters, optimizer_state, state = jax.lax.scan(step, carry, jnp.stack(keys))[0]
        if method == "learned weights":
            state = tuner.update(state, parameters, draw(first, data.train), draw(second, data.validation, 200))
        return (parameters, optimizer_state, state), None

    def one_round(index: Any, carry: Any) -> Any:
        keys = jax.random.split(jax.random.fold_in(key, index), ROUND // STEPS_PER_UPDATE)
        now = jax.lax.scan(steps, carry[0], keys)[0]
        score = error(now[0], data.validation)
        return now, jnp.minimum(score, carry[1]), optax.tree.where(score < carry[1], now[0], carry[2])

    first = parameters, optimizer.init(parameters), tuner.init(parameters) if "learned" in method else gap.init()
    _, score, best = jax.lax.fori_loop(0, num_rounds, one_round, (first, jnp.asarray(jnp.inf), parameters))
    return score, error(best, data.test)


def run(quick: bool = False, seeds: Any = range(5)) -> Iterator[display.Row]:
    for wrong, seed in [(0.2, 0)] if quick else itertools.product((0.0, 0.2, 0.4), seeds):
        data = splits("digits" if quick else "fashion_mnist", seed, wrong / 0.9)  # a redrawn label may be right
        model = jg.models.MLP(data.train[0].shape[1], 10, width=64, activation="relu")
        for method, candidates in CANDIDATES.items():
            fit = lambda setting: jax.device_get(
                _train(jax.random.key(seed), model, data, method, jnp.array(setting), 2 if quick else 30)  # noqa: B023
            )
            if (wrong, seed) == (0.0, seeds[0]):
                fit(candidates[0])  # compiles
            began = time.perf_counter()
            error, setting = min(((*fit(each), each) for each in candidates), key=lambda found: found[0])[1:]
            found = {"error, %": 100 * float(error), "seconds": time.perf_counter() - began, "setting": str(setting)}
            yield {"wrong labels": wrong, "method": method, "seed": seed, **found}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    difference = display.paired(results, ["wrong labels", "seed"], "method", "weight decay", "error, %")
    columns = ["error, %", "− weight decay's", "seconds"]
    return display.table(results.assign(**{columns[1]: difference}), ["wrong labels", "method"], columns)


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 3, 2.0, sharey=True)
    for axes, (wrong, group) in zip(grid, results.groupby("wrong labels"), strict=False):
        display.dots(axes, group, "error, %", "method")
        axes.set_title(f"{wrong:.0%} wrong labels", loc="left")
    return figure
