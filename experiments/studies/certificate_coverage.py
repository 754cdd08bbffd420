"""Every bound that a table's certificate prints, against the error of the predictions that it names, at δ = 0.05.

Independent rows come 200 to a table. Grouped rows are 40 subjects measured 5 times, whose labels are a subject's own.
With a carried prior, the sizes are those of a new site, and the hold-out baselines are scored on the same rows.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from experiments.studies import display
from jgprior.estimators import Classifier, learn_prior

WEIGHTS = np.array([3.0, -2.0, 1.0, 0.0, 0.0])


def table(rng: np.random.Generator, subjects: int, repeats: int = 1, weights: Any = WEIGHTS) -> tuple[Any, Any, Any]:
    x = rng.normal(size=(subjects, len(weights)))
    y, groups = rng.random(subjects) < special.expit(x @ weights), np.arange(subjects).repeat(repeats)
    return x[groups] + rng.normal(0, 0.1, (len(groups), len(weights))), y[groups], groups if repeats > 1 else None


def statements(model: Classifier, x: Any, y: Any) -> Iterator[tuple[str, float, float]]:
    """Each one's name, its bound, and its predictor's error on these new rows."""
    found, plain = model.certificate_, np.mean(model.predict(x) != y)
    if found.method == "hold_out":
        yield "hold-out", found.risk_bound, plain
        return
    yield "PAC-Bayes", found.risk_bound, np.mean(model.predict_randomised(x, 0) != y)
    yield "PAC-Bayes, plain predict", found.plain_bound, plain
    centre = {name: np.asarray(leaf)[None] for name, leaf in found.prior.loc.items()}
    at_centre = Classifier()._adopt(dataclasses.replace(model.fitted_, thetas=centre))
    yield "hold-out of the prior's mean", found.holdout_bound, np.mean(at_centre.predict(x) != y)


def run(quick: bool = False) -> Iterator[display.Row]:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)

    def rows(case: str, seed: int, data: Any, test: Any, prior: Any = None) -> Iterator[display.Row]:
        for method in ("pac_bayes", "hold_out"):
            model = Classifier(prior, random_state=seed, certify=method).fit(*data[:2], groups=data[2])
            for name, bound, error in statements(model, *test[:2]):
                yield {"case": case, "statement": name, "bound": float(bound), "error": error, "failed": error > bound}

    for case, shape in {"independent rows": (200, 1), "grouped rows": (40, 5)}.items():
        for seed in range(10 if quick else 1000):
            yield from rows(case, seed, table(rng, *shape), table(rng, 2048))
    for spread in [] if quick else [0.3, 1.5]:
        site = lambda: rng.normal(WEIGHTS, spread)  # noqa: B023
        x, y = (np.concatenate(part) for part in zip(*(table(rng, 100, 1, site())[:2] for _ in range(60)), strict=True))
        prior = learn_prior(x, y, np.arange(60).repeat(100), 50)
        for n, seed in np.ndindex(3, 100):
            weights, n = site(), (50, 150, 500)[n]
            data, test = (table(rng, size, 1, weights) for size in (n, 4096))
            yield from rows(f"sites differ by {spread}, {n} rows", seed, data, test, prior)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["case", "statement"], ["bound", "error", "failed"])


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(4, 2, 1.5, sharey=True)
    for axes, (case, group) in zip(grid.flat, results.groupby("case", sort=False), strict=False):
        display.dots(axes, group, "bound", "statement")
        axes.set_title(case, loc="left")
    return figure
