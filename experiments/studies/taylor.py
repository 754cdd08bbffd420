"""Exact J against its variance and Cov(yx) forms, for logistic regression on the breast-cancer data."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display

AXES = ("θ as a multiple of the MAP fit; λ = 1", "λ; θ is the MAP fit")


def run(quick: bool = False) -> Iterator[display.Row]:
    data = jg.data.load("breast_cancer")
    rows, model = jg.data.Encoding.fit(data).batch(data, np.float32), jg.models.Logistic(30, intercept=False)
    fitted = jg.fit_map(jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), rows), model.init()).theta["weight"]
    quadratic = float(fitted @ jg.priors.cov_yx_matrix(rows) @ fitted)
    for position in np.geomspace(0.001, 10, 5 if quick else 17):
        for axis, (scale, lam) in zip(AXES, [(position, 1.0), (1.0, position)], strict=True):
            losses = model.loss({"weight": scale * fitted}, rows)
            forms = {"variance": lam**2 / 2 * jg.loss_variance(losses), "Cov(yx)": (lam * scale) ** 2 / 8 * quadratic}
            for form, value in forms.items():
                ratio = float(value / jg.jensen_gap(losses, lam))
                yield {"axis": axis, "position": position, "form": form, "ratio": ratio}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return results.pivot_table("ratio", ["axis", "position"], "form").round(3)


def draw(results: pd.DataFrame) -> Figure:
    figure, row = display.panels(1, 2, sharey=True)
    for axes, name in zip(row, AXES, strict=True):
        display.lines(axes, results[results.axis == name], "position", "ratio", "form")
        axes.axhline(1, color="0.7", linewidth=1)
        axes.set(xlabel=name, ylabel="form / exact J", yscale="log")
    row[0].legend(frameon=False)
    return figure
