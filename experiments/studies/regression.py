"""Bayesian networks with one hidden layer of 50 units, on the 20 standard splits of three regression sets.

Nothing is tuned on these splits: the priors and the sampler's settings are fixed here.
"""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display, networks

MC_DROPOUT = {"concrete": -2.93, "energy": -1.21, "yacht": -1.25}
"""Published test log-likelihoods on these splits."""
STRENGTH_PER_ROW = 0.3


def standard_splits(num_rows: int, count: int = 20) -> list[list[np.ndarray]]:
    generator = np.random.RandomState(1)
    return [np.split(generator.permutation(num_rows), [round(0.9 * num_rows)]) for _ in range(count)]


def isotropic(init: Any) -> jg.priors.Normal:
    """N(0, 1) in the hidden layer, N(0, 0.3²) on the output weights, and N(0, 3²) on ln σ."""
    scales = {**jax.tree.map(lambda _: 1.0, eqx.filter(init, eqx.is_array)), "log_scale": 3.0}
    scales = eqx.tree_at(lambda tree: tree["network"].layers[1].weight, scales, 0.3)
    return jg.priors.Normal(networks.zeros_like(init), scales)


def run(quick: bool = False) -> Iterator[display.Row]:
    for name in ["yacht"] if quick else MC_DROPOUT:
        data = jg.data.load(name)
        for seed, parts in enumerate(standard_splits(len(data), 1 if quick else 20)):
            encoding, key = jg.data.Encoding.fit(data.take(parts[0])), jax.random.key(seed)
            train, test = (encoding.batch(data.take(rows), np.float32) for rows in parts)
            model = jg.models.MLP(encoding.num_features, width=50, activation="relu")
            base, strength = isotropic(init := model.init(key)), STRENGTH_PER_ROW * len(parts[0])
            posteriors = {"Jensen gap": jg.Posterior.with_jensen_gap(model.loss, base, train, train, strength=strength)}
            posteriors |= {} if quick else {"isotropic": jg.Posterior(model.loss, base, train)}
            for prior, posterior in posteriors.items():
                thetas, diagnostics = networks.sample(key, posterior, init, quick, depth=7)
                found, unit = jg.evaluate(model, thetas, test), encoding.target.scale
                scores = {"log-likelihood": -float(found.loss) - np.log(unit), "RMSE": float(found.rmse) * unit}
                yield {"data": name, "prior": prior, "seed": seed, **scores, **diagnostics}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    results = results.assign(gain=display.paired(results, ["data", "seed"], "prior", "isotropic", "log-likelihood"))
    return display.table(results, ["data", "prior"], ["log-likelihood", "gain", "RMSE", "r_hat", "divergences"])


def draw(results: pd.DataFrame) -> Figure:
    figure, (row,) = display.panels(1, results.data.nunique(), 1.6, sharey=True, squeeze=False)
    for axes, (name, group) in zip(row, results.groupby("data"), strict=True):
        display.dots(axes, group, "log-likelihood", "prior")
        axes.axvline(MC_DROPOUT[name], color="0.5", linestyle="--", label="MC dropout, published")
        axes.set(title=name, xlabel="test log-likelihood")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure
