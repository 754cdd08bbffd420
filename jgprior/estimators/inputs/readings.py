"""Weights and repeated rows under a process in time.

A process can pass through every reading. If a row counted as k equal rows, it would then show that there is no noise,
and the evidence would grow without bound. So a reading counts once, and its weight makes it more precise:

    its noise variance = σ² · typical weight / its weight

Where the noise is being learned, copies add no weight. Continuous likelihoods other than the normal have no such
scale, so there a weight is capped at the typical one. Classes and counts can repeat by chance, and are left alone.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.models.layout import has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_MOSTLY = 0.8
"""Of a group's rows at repeated times. If fewer are equal, they are replicates that tie by rounding."""


def applies(likelihood: Likelihood) -> bool:
    return has_noise(likelihood) and not likelihood.is_discrete


def typical_weight(encoding: Encoding, later: Dataset) -> float:
    """Later rows without weights are typical ones."""
    return 1.0 if later.weights is None else encoding.typical_weight or 1.0


class Readings(NamedTuple):
    codes: np.ndarray
    """For each row, a number that only its copies share."""

    @classmethod
    def of(cls, rows: Table, time: int, groups: np.ndarray) -> "Readings":
        """`time` is the index of its feature."""
        keys = pd.DataFrame({"group": groups, "time": rows.x[:, time], "y": rows.y})
        repeats = np.bincount(groups, keys[["group", "time"]].duplicated())
        copies = np.bincount(groups, keys.duplicated())
        keys["row"] = np.where((copies > _MOSTLY * repeats)[groups], 0, np.arange(len(groups)))
        return cls(keys.groupby(list(keys), sort=False).ngroup().to_numpy())

    def without_copies(self, rows: Table) -> tuple[Table, float]:
        """With each reading's weight that of one of its copies; and the typical one."""
        sizes = np.bincount(self.codes)
        weights = rows.weights / sizes[self.codes]
        return rows._replace(weights=weights), float(weights.sum() / len(sizes))

    def counted_once(self, likelihood: Likelihood, rows: Table, typical_weight: float) -> Table:
        totals = np.bincount(self.codes, rows.weights)[self.codes]
        totals = np.where(totals > 0, totals, typical_weight)
        shares, precisions = rows.weights / totals, totals / typical_weight
        if likelihood.is_normal:
            return rows._replace(weights=shares).plus("log_noise", -np.log(precisions) / 2)
        return rows._replace(weights=shares * np.minimum(precisions, 1))

    def on_copies(self, data: Dataset) -> list[str]:
        is_copy = pd.Series(self.codes).duplicated().to_numpy()
        if not is_copy.any():
            return []
        copy = int(is_copy.argmax())
        original = int(np.argmax(self.codes == self.codes[copy]))
        return [
            f"{is_copy.sum():,} row(s) are copies: they repeat the group, the time and the target of another, as "
            f"{data.locate(copy)} does those of {data.locate(original)}. Copies count as one reading. If they are "
            "duplicates, drop them."
        ]
