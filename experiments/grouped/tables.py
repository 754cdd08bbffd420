"""Splits of the tables into old and new groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import jgprior as jg
from jgprior.data.grouped import TABLES

MAX_SCORED_ROWS = 50


class Split(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    """Numbers, or 0 and 1 as integers."""
    groups: np.ndarray
    old: np.ndarray
    new: list[tuple[np.ndarray, np.ndarray]]
    """For each new group, the rows that are seen and the rows that are scored."""
    time: str | None = None

    @property
    def is_binary(self) -> bool:
        return self.y.dtype.kind == "i"


def split(name: str, seed: int, *, forecast: bool = False) -> Split:
    """A quarter of the groups with at least n + 3 rows are new. A forecast sees their first n rows, not random ones."""
    data, table, rng = jg.data.load(name), TABLES[name], np.random.default_rng(seed)
    x, groups = data.features, pd.factorize(data.groups)[0]
    y = data.target.to_numpy() if data.target.dtype.kind == "f" else data.target.cat.codes.to_numpy(int)
    large = np.flatnonzero(np.bincount(groups) >= table.n + 3)
    chosen, new = rng.choice(large, len(large) // 4, replace=False), []
    for group in chosen:
        rows = rng.permutation(np.flatnonzero(groups == group))
        rows = rows[np.argsort(x[table.time].to_numpy()[rows], kind="stable")] if forecast else rows
        new.append((rows[: table.n], rows[table.n :][:MAX_SCORED_ROWS]))
    return Split(x, y, groups, np.flatnonzero(~np.isin(groups, chosen)), new, table.time)
