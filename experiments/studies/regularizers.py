"""Regularizers of an MLP on little data, each tuned over six candidates on the same validation rows."""

import itertools
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

import jgprior as jg
from experiments.studies import display
from experiments.studies.training import Recipe, compare

METRICS = ["error", "log-loss", "scaled log-loss", "calibration error"]
DATA = {
    "Fashion-MNIST": ("fashion_mnist", 0.0),
    "Fashion-MNIST, 25% noisy labels": ("fashion_mnist", 0.25),
    "digits": ("digits", 0.0),
}


def methods() -> dict[str, dict]:
    pairs = itertools.product((0.003, 0.03, 0.1), (0.5, 3.0))
    return {
        "none": {0: Recipe()},
        "weight decay": {w: Recipe(weight_decay=w) for w in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)},
        "label smoothing": {w: Recipe(smoothing=w) for w in (0.003, 0.01, 0.03, 0.1, 0.3, 0.6)},
        "input gradient": {w: Recipe(input_gradient=w) for w in (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)},
        "variance": {w: Recipe(penalty=jg.RunningVariance(w)) for w in (0.3, 1, 3, 10, 30, 100)},
        "J": {w: Recipe(penalty=jg.RunningGap(1.0, w)) for w in (0.5, 1.5, 5, 15, 50, 150)},
        "J and weight decay": {(d, w): Recipe(weight_decay=d, penalty=jg.RunningGap(1.0, w)) for d, w in pairs},
        "self-scaling J, untuned": {1: Recipe(penalty=jg.RunningGap(self_scaling=True))},
    }


def run(quick: bool = False) -> Iterator[display.Row]:
    chosen = {name: each for name, each in methods().items() if not quick or name in ("weight decay", "J")}
    for label in ["digits"] if quick else DATA:
        yield from ({"data": label, **row} for row in compare(*DATA[label], chosen, quick))


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    differences = {
        f"{name} − weight decay's": display.paired(results, ["data", "seed"], "method", "weight decay", name)
        for name in ("error", "scaled log-loss")
    }
    found = display.table(results.assign(**differences), ["data", "method"], [*METRICS, "worst error", *differences])
    return found.assign(chosen=results.groupby(["data", "method"], sort=False).setting.agg(lambda s: s.mode()[0]))


def draw(results: pd.DataFrame) -> Figure:
    figure, grid = display.panels(results.data.nunique(), len(METRICS), 2.2, sharey=True, squeeze=False)
    for row, (label, group) in zip(grid, results.groupby("data", sort=False), strict=True):
        for axes, metric in zip(row, METRICS, strict=True):
            display.dots(axes, group, metric, "method")
        row[0].set_title(label, loc="left")
    return figure
