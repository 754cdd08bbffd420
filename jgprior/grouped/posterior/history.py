"""The rows that a model has seen, kept so that an update is exact and finds a group's rows without a search."""

from typing import NamedTuple

import numpy as np

from jgprior.models.table import Table, concatenated_ranges


def _by_group(rows: Table) -> Table:
    """In the order of the first factor's groups, whose codes are then contiguous in memory."""
    ordered = Table(*rows[:5]).take(np.argsort(rows.groups, kind="stable"))
    return ordered._replace(codes=np.asfortranarray(ordered.codes))


def _of_groups(ordered: Table, groups: np.ndarray) -> Table:
    starts, ends = (np.searchsorted(ordered.groups, groups, side) for side in ("left", "right"))
    return ordered.take(concatenated_ranges(starts, ends - starts))


class History(NamedTuple):
    """Every batch is in the order of its groups."""

    first: Table
    """Those that the populations were learned from, if any."""
    later: tuple[Table, ...] = ()
    """Each is under half the size of the one before, so they are few, and a row is seldom copied."""

    @classmethod
    def of(cls, first: Table) -> "History":
        return cls(_by_group(first))

    @classmethod
    def empty(cls, num_inputs: int) -> "History":
        return cls(Table.of(np.zeros((0, num_inputs))))

    @property
    def rows(self) -> Table:
        return Table.joined(self.first, *self.later)

    @property
    def num_later(self) -> int:
        return sum(batch.num_rows for batch in self.later)

    @property
    def num_rows(self) -> int:
        return self.first.num_rows + self.num_later

    def of_groups(self, groups: np.ndarray) -> Table:
        return Table.joined(*(_of_groups(batch, groups) for batch in (self.first, *self.later)))

    def extended(self, batch: Table) -> "History":
        later, batch = list(self.later), Table(*batch[:5])
        if not batch.num_rows:
            return self
        while later and later[-1].num_rows <= 2 * batch.num_rows:
            batch = Table.joined(later.pop(), batch)
        return History(self.first, (*later, _by_group(batch)))
