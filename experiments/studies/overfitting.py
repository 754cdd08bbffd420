"""J and the rate function, taken on held-out rows, against the real gap between test and training loss."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display
from experiments.studies.training import Recipe, Splits, classifier, splits, train

LEVELS = (0.02, 0.05, 0.1, 0.2, 0.4)
PREDICTORS = ["J", "inverse rate"]


@eqx.filter_jit
def measure(model: Any, theta: Any, data: Splits) -> dict[str, Any]:
    training, held_out, test = (model.loss(theta, rows) for rows in data)
    rates = jax.vmap(lambda a: jg.rate_function(held_out, a))(jnp.array(LEVELS))
    return {
        "gap": test.mean() - training.mean(),
        "test loss": test.mean(),
        "J": jg.jensen_gap(held_out),
        "inverse rate": jg.inverse_rate(held_out, math.log(20) / len(training)),
        **{f"rate {a}": rate for a, rate in zip(LEVELS, rates, strict=True)},
    }


def run(quick: bool = False) -> Iterator[display.Row]:
    settings = itertools.product([False] if quick else [False, True], (0.0, 0.001, 0.003, 0.01, 0.03))
    for (augment, decay), seed in itertools.product(settings, range(1 if quick else 3)):
        data = splits("digits" if quick else "fashion_mnist", seed)
        recipe, model = Recipe(decay, augment=augment), classifier(data)
        theta = train(jax.random.key(seed), model, data.train, recipe, 100 if quick else 1500)
        yield {"augmented": augment, "decay": decay, "seed": seed, **jax.tree.map(float, measure(model, theta, data))}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    found = display.table(results, ["augmented", "decay"], ["gap", "test loss", *PREDICTORS])
    correlations = results[PREDICTORS].corrwith(results.gap, method="spearman").round(3)
    return pd.concat([found, correlations.to_frame("rank correlation with the gap").T]).fillna("")


def draw(results: pd.DataFrame) -> Figure:
    figure, (*scatters, curves) = display.panels(1, 3)
    for (axes, predictor), (augmented, group) in itertools.product(
        zip(scatters, PREDICTORS, strict=True), results.groupby("augmented")
    ):
        axes.plot(group[predictor], group.gap, "o", markersize=4, label="augmented" if augmented else "not augmented")
        axes.set(xlabel=predictor, ylabel="test loss − training loss")
    scatters[0].legend(frameon=False)
    rates = results.groupby(["decay", "augmented"])[[f"rate {a}" for a in LEVELS]].mean()
    for (decay, augmented), row in rates[rates.index.isin([0, 0.01], level="decay")].iterrows():
        curves.loglog(LEVELS, row, label=f"decay {decay:g}{', augmented' * augmented}")
    curves.set(xlabel="deviation a", ylabel="rate I(a)")
    curves.set_xticks(LEVELS, map(str, LEVELS))
    curves.minorticks_off()
    curves.legend(frameon=False)
    return figure
