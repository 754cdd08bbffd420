"""The rows that a model has seen, kept so that an update is exact and finds a group's rows without a search."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jgprior.grouped.rows import Table


class Batch(NamedTuple):
    """Encoded rows, with each one's group in every factor."""

    x: Float[Any, "rows inputs"]
    y: Float[Any, "rows"]
    column: Float[Any, "rows"]
    weights: Float[Any, "rows"]
    codes: Int[Any, "rows factors"]

    @staticmethod
    def joined(*batches: "Batch") -> "Batch":
        return batches[0] if len(batches) == 1 else Batch._make(map(np.concatenate, zip(*batches, strict=True)))

    def take(self, rows: Any) -> "Batch":
        return Batch._make(leaf[rows] for leaf in self)

    def by_group(self) -> "Batch":
        """In the order of the first factor's groups, whose codes are then contiguous in memory."""
        ordered = self.take(np.argsort(self.codes[:, 0], kind="stable"))
        return ordered._replace(codes=np.asfortranarray(ordered.codes))

    def of_groups(self, groups: np.ndarray) -> "Batch":
        """This one must be `by_group`."""
        starts, ends = (np.searchsorted(self.codes[:, 0], groups, side) for side in ("left", "right"))
        sizes = ends - starts
        return self.take(np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes))

    @property
    def table(self) -> Table:
        """With the first factor's groups, numbered again."""
        return Table(*self[:-1], np.unique(self.codes[:, 0], return_inverse=True)[1])


class History(NamedTuple):
    """Every batch is `by_group`."""

    first: Batch
    later: tuple[Batch, ...] = ()
    """Each is under half the size of the one before, so they are few, and a row is seldom copied."""

    @property
    def rows(self) -> Batch:
        return Batch.joined(self.first, *self.later)

    def of_groups(self, groups: np.ndarray) -> Batch:
        return Batch.joined(*(batch.of_groups(groups) for batch in (self.first, *self.later)))

    def extended(self, batch: Batch) -> "History":
        later = list(self.later)
        while later and len(later[-1].y) <= 2 * len(batch.y):
            batch = Batch.joined(later.pop(), batch)
        return History(self.first, (*later, batch.by_group()))
