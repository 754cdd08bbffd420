"""Means over seeds with one standard error, as tables and figures."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

Row = dict[str, Any]


def panels(rows: int, columns: int, height: float = 2.8, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(min(3.6 * columns + 0.6, 11), height * rows + 0.3), layout="constrained")
    return figure, np.asarray(figure.subplots(rows, columns, **options))


def table(results: pd.DataFrame, by: list[str], columns: list[str]) -> pd.DataFrame:
    return results.groupby(by, sort=False)[columns].agg(lambda values: f"{values.mean():.4f} ± {values.sem():.4f}")


def paired(results: pd.DataFrame, within: list[str], by: str, baseline: str, column: str) -> pd.Series:
    """Each row's `column`, minus the baseline's for the same `within`."""
    reference = results[results[by] == baseline].set_index(within)[column].rename("baseline")
    return results[column] - results.join(reference, on=within)["baseline"]


def lines(axes: Any, results: pd.DataFrame, x: str, y: str, by: str) -> None:
    for label, group in results.groupby(by, sort=False):
        stats = group.groupby(x)[y].agg(["mean", "sem"]).fillna(0)
        axes.errorbar(stats.index, stats["mean"], stats["sem"], marker="o", markersize=3, capsize=2, label=label)
    axes.set(xlabel=x, ylabel=y, xscale="log")


def dots(axes: Any, results: pd.DataFrame, x: str, by: str) -> None:
    stats = results.groupby(by, sort=False)[x].agg(["mean", "sem"]).fillna(0)
    axes.errorbar(stats["mean"], range(len(stats)), xerr=stats["sem"], fmt="o", markersize=4)
    axes.set_yticks(range(len(stats)), stats.index)
    axes.locator_params("x", nbins=4)
    axes.set(xlabel=x, ylim=(len(stats) - 0.5, -0.5))
