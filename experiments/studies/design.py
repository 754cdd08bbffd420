"""The figure of the manual's example of planning a trial: the curves that `jgprior design` draws."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from experiments.studies import display
from jgprior.decisions import TwoArmTrial
from jgprior.decisions.borrowing import compare
from jgprior.estimators import learn_prior


def run(quick: bool = False) -> Iterator[display.Row]:
    patients, events = pd.DataFrame({"n": [107, 44, 51, 39, 139, 20, 78, 35]}), [23, 12, 19, 9, 39, 6, 9, 10]
    prior = learn_prior(patients, events, trials="n", center_scale=2, spread_scale=1)
    yield from compare(TwoArmTrial(prior, (6, 24)), 0.35).curves.to_dict("records")


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return results.groupby("prior", sort=False).type_1_error.max().to_frame()


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(1, 2, 2.4, sharey=True)
    for axes, (column, title) in zip(grid, {"type_1_error": "Type I error", "power": "Power"}.items(), strict=True):
        for (name, curve), style in zip(results.groupby("prior", sort=False), ("-", "--", ":"), strict=True):
            axes.plot(curve.control, curve[column], style, label=name)
        axes.set_title(title, loc="left")
        axes.set_xlabel("true placebo rate")
    grid[0].set_ylabel("chance of success")
    grid[0].legend()
    return figure
