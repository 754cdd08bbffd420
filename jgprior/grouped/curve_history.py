"""A curve that reads other rows, as a running sum of doses does, must see each group's whole history, in order."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jgprior.grouped.rows import ranks
from jgprior.models.curves import Curve


class Inputs(NamedTuple):
    x: Float[Any, "rows features"]
    groups: Int[Any, "rows"]

    @classmethod
    def of_one_group(cls, x: Float[Any, "rows features"]) -> "Inputs":
        return cls(x, np.zeros(len(x), int))


def _numbered(*columns: np.ndarray) -> Int[Any, "rows"]:
    """A number for each distinct row."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def _places_among(seen: np.ndarray, asked: np.ndarray) -> Int[Any, "asked"]:
    """Of the k-th seen row of each number, for the k-th asked one; or −1."""
    return pd.MultiIndex.from_arrays([seen, ranks(seen)]).get_indexer(pd.MultiIndex.from_arrays([asked, ranks(asked)]))


def _rounded(x: np.ndarray) -> np.ndarray:
    """To twelve digits, so that two parsers of one file agree."""
    mantissas, exponents = np.frexp(x)
    return np.ldexp(np.round(mantissas, 12), exponents) + 0.0


def starts_as_seen(seen: Inputs, asked: Inputs) -> Bool[Any, "asked"]:
    """For each asked row, whether its group's rows begin as those that were seen do, as far as both go."""
    groups = _numbered(np.r_[seen.groups, asked.groups])
    own = groups[len(seen.x) :]
    places = _places_among(groups[: len(seen.x)], own)
    differs = (places >= 0) & (_rounded(seen.x[places]) != _rounded(asked.x)).any(1)
    return np.bincount(own, differs)[own] == 0


def completed(curve: Curve, seen: Inputs, asked: Inputs) -> tuple[Inputs, Int[Any, "asked"]]:
    """The asked rows among their groups' seen ones, and their places there.

    With a clock, a row that was seen is itself, and any other goes in by its time and replaces what was seen then.
    Without one, rows that do not begin as the seen ones do follow them.
    """
    count = len(seen.x)
    if not (curve.reads_history and count):
        return asked, np.arange(len(asked.x))
    x, groups = np.vstack([seen.x, asked.x]), np.r_[seen.groups, asked.groups]
    places = count + np.arange(len(asked.x))
    if curve.clock is None:
        is_kept = np.r_[~np.isin(seen.groups, asked.groups[starts_as_seen(seen, asked)]), np.ones(len(places), bool)]
        times = np.zeros(len(x))
    else:
        rows, times = _numbered(groups, _rounded(x)), _rounded(x[:, curve.clock])
        same, moments = _places_among(rows[:count], rows[count:]), _numbered(groups, times)
        places = np.where(same < 0, places, same)
        is_kept = np.r_[~np.isin(moments[:count], moments[count:][same < 0]), np.zeros(len(places), bool)]
        is_kept[places] = True
    kept = np.flatnonzero(is_kept)
    kept = kept[np.lexsort((times[kept], groups[kept]))]
    new_places = np.zeros(len(x), int)
    new_places[kept] = np.arange(len(kept))
    return Inputs(x[kept], groups[kept]), new_places[places]


def steps(values: np.ndarray, groups: np.ndarray) -> Float[Any, "rows"]:
    """From the row before in the same group. It is NaN in a group's first."""
    return pd.Series(values).groupby(groups).diff().to_numpy()
