"""Test loss over λ and over the temperature, for an MLP on 100 digits under five priors.

The Jensen-gap and learned priors read 400 more labelled rows, so the last arm trains on those too.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display, networks

NUM_ROWS, NUM_POOL = 100, 400
POINTS = [(1.0, 1.0), (1.0, 0.03), (1.0, 0.1), (1.0, 0.3), (1.0, 3.0), (0.3, 1.0), (3.0, 1.0), (10.0, 1.0), (30.0, 1.0)]
"""λ and the temperature."""


def arms(key: Any, model: Any, train: Any, pool: Any, quick: bool) -> Iterator[tuple[str, Any, Any, Any]]:
    """A label, a prior, the training rows, and where the chains start."""
    init = model.init(key)
    base = jg.priors.Normal(zero := networks.zeros_like(init), 1.0)
    yield "isotropic, narrow", jg.priors.Normal(zero, 0.3), train, init
    if not quick:
        yield "isotropic", base, train, init
        yield "Jensen gap", jg.priors.Tilted(base, jg.JensenGap(model.loss, pool), NUM_ROWS), train, init
        family = jg.priors.LayerwiseGaussian(init)
        learned = jg.learn_prior(key, model, family, pool, NUM_ROWS, tilt_weight=0, num_tasks=8, num_steps=400)
        yield "learned", learned.base.as_gaussian(), train, learned.base.loc
        yield "isotropic, same labels", base, jax.tree.map(lambda *parts: np.concatenate(parts), train, pool), init


def run(quick: bool = False) -> Iterator[display.Row]:
    data, model = jg.data.load("digits"), jg.models.MLP(64, 10, width=16)
    x, y = np.asarray(data.features, np.float32) / 8 - 0.6, np.asarray(data.target, np.int32)
    for seed in range(1 if quick else 5):
        parts = np.split(np.random.default_rng(seed).permutation(len(y)), [NUM_ROWS, NUM_ROWS + NUM_POOL])
        (train, pool, test), key = ((x[rows], y[rows]) for rows in parts), jax.random.key(seed)
        for label, prior, rows, init in arms(key, model, train, pool, quick):
            for lam, temperature in POINTS[:: 3 if quick else 1]:
                posterior = jg.Posterior(model.loss, prior, rows, lam, temperature=temperature)
                thetas, diagnostics = networks.sample(key, posterior, init, quick, depth=5)
                point = {"prior": label, "seed": seed, "λ": lam, "temperature": temperature}
                yield {**point, "test loss": float(jg.model_average_loss(model.loss, thetas, test)), **diagnostics}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["λ", "temperature", "prior"], ["test loss"]).unstack("prior")


def draw(results: pd.DataFrame) -> Figure:
    figure, (left, right) = display.panels(1, 2, sharey=True)
    display.lines(left, results[results.temperature == 1], "λ", "test loss", "prior")
    display.lines(right, results[results["λ"] == 1], "temperature", "test loss", "prior")
    left.legend(frameon=False)
    return figure
