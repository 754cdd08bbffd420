"""λ and the strength of a Jensen-gap prior, by the gradient of a held-out loss beside a 10 × 10 grid.

A logistic regression on 100 rows has its reference in 500 more. The loss is that of Laplace's model average on 500
others. L-BFGS-B starts at the grid's centre and stays in its box. A third set of rows scores both choices.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import optimize

import jgprior as jg
from experiments.benchmarks.common import rows_of
from experiments.studies import display

BOX = np.log([[0.1, 10], [1, 1000]])


@jax.jit
def _loss(logs: Any, data: Any, reference: Any, held_out: Any) -> Any:
    model, (lam, strength) = jg.models.Logistic(data[0].shape[1]), jnp.exp(logs)
    base = jg.priors.Normal(model.init(), 1.0)
    posterior = jg.Posterior.with_jensen_gap(model.loss, base, data, reference, lam, strength=strength)
    thetas = jg.fit_laplace(posterior, model.init()).sample(jax.random.key(0), 200)
    return jg.model_average_loss(model.loss, thetas, held_out)


_loss_and_gradient = jax.jit(jax.value_and_grad(_loss))


def run(quick: bool = False) -> Iterator[display.Row]:
    for name, seed in itertools.product(["spambase"] if quick else ["spambase", "adult"], range(1 if quick else 5)):
        x, y = rows_of(name)
        chosen = np.random.default_rng(seed).permutation(len(y))[:4000]
        *parts, test = [(x[rows].astype(float), y[rows]) for rows in np.split(chosen, [100, 600, 1100])]
        with jax.enable_x64(True):
            grid = np.array(list(itertools.product(*np.linspace(*BOX.T, 10).T)))
            best = grid[np.nanargmin([_loss(logs, *parts) for logs in grid])]
            options = {"jac": True, "bounds": BOX, "options": {"ftol": 1e-6}}
            found = optimize.minimize(_loss_and_gradient, BOX.mean(1), tuple(parts), **options)
            for method, logs, fits in (("grid", best, len(grid)), ("gradient", found.x, found.nfev)):
                losses = {
                    "held-out loss": float(_loss(logs, *parts)),
                    "test loss": float(_loss(logs, *parts[:2], test)),
                }
                yield {"data": name, "seed": seed, "method": method, "fits": fits, **losses}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    results = results.assign(excess=display.paired(results, ["data", "seed"], "method", "grid", "held-out loss"))
    return display.table(results, ["data", "method"], ["fits", "held-out loss", "excess", "test loss"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 2, 1.4, sharey=True)
    for axes, column in zip(grid, ("fits", "held-out loss"), strict=True):
        display.dots(axes, results, column, "method")
    return figure
