"""One chick's growth, predicted from its first weighings under a flexible prior from the other 49 chicks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display


def run(quick: bool = False) -> Iterator[display.Row]:
    data = jg.data.load("chick_weight")
    x, y, is_new = data.features, data.target, data.groups == data.groups[0]
    prior = jg.estimators.learn_prior(x[~is_new], y[~is_new], data.groups[~is_new], 4, not quick, likelihood="normal")
    x, y = x[is_new], y[is_new]
    for count in (0, 5, 9):
        lower, upper = jg.estimators.Regressor(prior).fit(x[:count], y[:count]).predict_interval(x).T
        found = {"rows": count, "day": x.Time, "grams": y, "lower": lower, "upper": upper}
        yield from pd.DataFrame(found).assign(seen=np.arange(len(x)) < count).to_dict("records")


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return results.groupby("rows").last()


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 3, 2.4, sharey=True)
    for axes, (count, part) in zip(grid, results.groupby("rows"), strict=True):
        axes.fill_between(part.day, part.lower, part.upper, alpha=0.25, label="90% interval", linewidth=0)
        for is_seen, label, face in ((True, "seen", "black"), (False, "not yet seen", "white")):
            rows = part[part.seen == is_seen]
            axes.plot(rows.day, rows.grams, "o", color="black", markerfacecolor=face, markersize=4, label=label)
        axes.set_title(f"After {count} weighings" if count else "From the prior alone", loc="left")
        axes.set_xlabel("day")
    grid[0].set_ylabel("grams")
    grid[-1].legend(loc="upper left")
    return figure
