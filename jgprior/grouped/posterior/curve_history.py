"""A curve that reads other rows, as a running sum of doses does, must see each group's whole history, in order."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jgprior.models.curves import Curve
from jgprior.models.predictors import Predictor
from jgprior.models.table import Table, ranks


def _numbered(*columns: np.ndarray) -> Int[Any, "rows"]:
    """A number for each distinct row."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def _indices_among(seen: np.ndarray, asked: np.ndarray) -> Int[Any, "asked"]:
    """Of the k-th seen row of each number, for the k-th asked one; or −1."""
    return pd.MultiIndex.from_arrays([seen, ranks(seen)]).get_indexer(pd.MultiIndex.from_arrays([asked, ranks(asked)]))


def _rounded(x: np.ndarray) -> np.ndarray:
    """To twelve digits, so that two parsers of one file agree."""
    mantissas, exponents = np.frexp(x)
    return np.ldexp(np.round(mantissas, 12), exponents) + 0.0


def starts_as_seen(seen: Table, asked: Table) -> Bool[Any, "asked"]:
    """For each asked row, whether its group's rows begin as those that were seen do, as far as both go."""
    groups = _numbered(np.r_[seen.groups, asked.groups])
    asked_groups = groups[len(seen.x) :]
    indices = _indices_among(groups[: len(seen.x)], asked_groups)
    differs = (indices >= 0) & (_rounded(seen.x[indices]) != _rounded(asked.x)).any(1)
    return np.bincount(asked_groups, differs)[asked_groups] == 0


def completed(curve: Predictor, seen: Table, asked: Table) -> tuple[Table, Int[Any, "asked"]]:
    """The asked rows among their groups' seen ones, and their indices there.

    With a clock, a row that was seen is itself, and any other goes in by its time and replaces what was seen then.
    Without one, rows that do not begin as the seen ones do follow them.
    """
    count = len(seen.x)
    if not (isinstance(curve, Curve) and curve.reads_history and count):
        return asked, np.arange(len(asked.x))
    x, groups = np.vstack([seen.x, asked.x]), np.r_[seen.groups, asked.groups]
    indices = count + np.arange(len(asked.x))
    if curve.clock is None:
        is_kept = np.r_[~np.isin(seen.groups, asked.groups[starts_as_seen(seen, asked)]), np.ones(len(indices), bool)]
        times = np.zeros(len(x))
    else:
        rows, times = _numbered(groups, _rounded(x)), _rounded(x[:, curve.clock])
        same, moments = _indices_among(rows[:count], rows[count:]), _numbered(groups, times)
        indices = np.where(same < 0, indices, same)
        is_kept = np.r_[~np.isin(moments[:count], moments[count:][same < 0]), np.zeros(len(indices), bool)]
        is_kept[indices] = True
    kept = np.flatnonzero(is_kept)
    kept = kept[np.lexsort((times[kept], groups[kept]))]
    new_indices = np.zeros(len(x), int)
    new_indices[kept] = np.arange(len(kept))
    return Table.of(x[kept], codes=groups[kept]), new_indices[indices]


def steps(values: np.ndarray, groups: np.ndarray) -> Float[Any, "rows"]:
    """From the row before in the same group. It is NaN in a group's first."""
    return pd.Series(values).groupby(groups).diff().to_numpy()
