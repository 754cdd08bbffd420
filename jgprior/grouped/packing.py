"""Whole groups, packed into stacks of chunks of a fixed shape, so that one compiled program serves any table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jgprior.grouped.rows import TILE, Rows, Table, compressed, tiled, with_intercept

GROUPS, TILES, CHUNKS = 64, 256, 4
_PADDING = Rows(x=0, y=1, column=1, weights=0, group=-1, counts=0, log_columns=0)


class Shape(NamedTuple):
    """Of a stack."""

    chunks: int
    groups: int
    """In a chunk."""
    tiles: int
    tile: int

    @classmethod
    def of(cls, sizes: np.ndarray, most_rows: int | None) -> "Shape":
        """There are few shapes, so that one table's program serves the next. `most_rows` is set if rows compress."""
        if sizes.max() == 1:
            return cls(CHUNKS, TILES, TILES, 1)
        tiles = TILES if most_rows is None else min(GROUPS * -(-most_rows // TILE), TILES)
        growth = 1
        while tiles * growth**2 * TILE < sizes.max():
            growth *= 2
        return cls(CHUNKS if growth == 1 else 1, GROUPS * growth, tiles * growth**2, TILE)

    def cuts(self, num_tiles: np.ndarray) -> np.ndarray:
        """The first group of each chunk, and last the number of groups."""
        ends, cuts = np.cumsum(num_tiles), [0]
        while (first := cuts[-1]) < len(ends):
            room = ends[first] - num_tiles[first] + self.tiles
            cuts.append(min(first + self.groups, int(np.searchsorted(ends, room, "right"))))
        return np.array(cuts)


class Stack(NamedTuple):
    rows: Rows
    """With a leading axis of chunks."""
    chunk: Int[Any, "members"]
    slot: Int[Any, "members"]
    """Where each real group is: in which chunk, and where in it."""
    copy: Int[Any, "members"]
    group: Int[Any, "members"]
    """Which copy of the table it is from, and its number there."""


def stacks(table: Table, cuts: np.ndarray, shape: Shape, *, compress: bool, intercept: bool) -> Iterator[Stack]:
    """`cuts` counts through the groups of as many copies of the table as are wanted."""
    sizes, order = table.sizes, np.argsort(table.groups, kind="stable")
    starts = np.cumsum(sizes) - sizes
    for first in range(0, len(cuts) - 1, shape.chunks):
        own_cuts = cuts[first : first + shape.chunks + 1]
        copy, group = np.divmod(np.arange(own_cuts[0], own_cuts[-1]), len(sizes))
        owners = np.repeat(np.arange(len(group)), sizes[group])
        shifts = starts[group] - np.cumsum(sizes[group]) + sizes[group]
        places = order[np.arange(len(owners)) + shifts[owners]]
        part = Table._make([*(leaf[places] for leaf in table[:-1]), owners])
        part = with_intercept(part) if intercept else part
        rows = (compressed if compress else tiled)(part, shape.tile)
        chunk = np.repeat(np.arange(len(own_cuts) - 1), np.diff(own_cuts))
        slot = np.arange(len(group)) - (own_cuts - own_cuts[0])[chunk]
        yield Stack(_stacked(rows, chunk, slot, shape), chunk, slot, copy, group)


def _stacked(rows: Rows, chunk: np.ndarray, slot: np.ndarray, shape: Shape) -> Rows:
    tile_chunk = chunk[rows.group]
    tile_slot = np.arange(len(tile_chunk)) - np.searchsorted(tile_chunk, tile_chunk)
    renumbered: Any = rows._replace(group=slot[rows.group].astype(np.int32))
    stacked = []
    for name, values, padding in zip(Rows._fields, renumbered, _PADDING._replace(group=shape.groups - 1), strict=True):
        is_by_group = name in ("counts", "log_columns")
        leaf = np.full(
            (shape.chunks, shape.groups if is_by_group else shape.tiles, *values.shape[1:]), padding, values.dtype
        )
        leaf[(chunk, slot) if is_by_group else (tile_chunk, tile_slot)] = values
        stacked.append(leaf)
    return Rows._make(stacked)
