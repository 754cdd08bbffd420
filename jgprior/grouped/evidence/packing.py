"""Whole groups, packed into stacks of chunks of a fixed shape, so that one compiled program serves any table."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jgprior.errors import InputError
from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.model.observation import MAX_FUSED_EFFECTS
from jgprior.grouped.model.rows import TILE, Rows
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table, concatenated_ranges

GROUPS, TILES, CHUNKS = 64, 256, 4
MAX_BYTES = 2 * 10**9
"""Of the packed rows, together with the working memory of two calls."""
_ROWS_OVER_TIME = 1024
"""In a chunk."""
_MAX_PADDING = 6
_FEW_GROUPS = 8


class Shape(NamedTuple):
    """Of a stack. There are few, so that one table's program serves the next."""

    chunks: int
    groups: int
    """In a chunk."""
    tiles: int
    tile: int

    @classmethod
    def of(cls, sizes: np.ndarray, rank: int, most_rows: int | None = None) -> "Shape":
        """`most_rows` is set if rows compress."""
        if rank > MAX_FUSED_EFFECTS:  # each tile and each group then costs rank² numbers, so there are fewer
            count = max(GROUPS // 4 ** math.ceil(math.log2(rank / MAX_FUSED_EFFECTS)), 2)
            return cls(CHUNKS, count, 2 * count, nonlinear.tile_for(-(-int(sizes.max()) // (2 * count))))
        if sizes.max() == 1:
            return cls(CHUNKS, TILES, TILES, 1)
        tiles = TILES if most_rows is None else min(GROUPS * -(-most_rows // TILE), TILES)
        growth = 1
        while tiles * growth**2 * TILE < sizes.max():
            growth *= 2
        return cls(CHUNKS if growth == 1 else 1, GROUPS * growth, tiles * growth**2, TILE)

    @classmethod
    def over_time(cls, sizes: np.ndarray, rank: int) -> "Shape":
        """Each group is one tile, unless their sizes are so unequal that most would be padding."""
        tile = 2 * math.ceil(2 ** (math.ceil(2 * math.log2(max(sizes.max(), 4))) / 2 - 1))
        if tile > max(_MAX_PADDING * sizes.mean(), 2 * TILE) or rank > MAX_FUSED_EFFECTS:
            return cls.of(sizes, rank)
        count = max(_ROWS_OVER_TIME // tile, min(len(sizes), 4))
        return cls(CHUNKS if count > 4 else 1, count, count, tile)

    @classmethod
    def of_curves(cls, sizes: np.ndarray, num_columns: int) -> "Shape":
        """Each group is one tile."""
        tile = nonlinear.tile_for(int(sizes.max()))
        needed = 8 * len(sizes) * tile * (num_columns + 3)
        if needed > MAX_BYTES / 2:
            raise InputError(
                f"A curve's groups are padded to one size, and {len(sizes):,} of {tile:,} rows would take "
                f"{needed / 1e9:.1f} GB; the limit is {MAX_BYTES / 2e9:g} GB. Use fewer rows of the largest groups."
            )
        count = max(nonlinear.ROWS_A_CHUNK // tile, 1)
        return cls(CHUNKS, count, count, tile)

    def for_one_group(self, sizes: np.ndarray, num_copies: int) -> "Shape":
        """One chunk. A series, which is one tile, gets no more copies than it needs."""
        num_tiles = 2 ** math.ceil(math.log2(self.count_tiles(sizes)[0]))
        count = min(_FEW_GROUPS, num_copies) if self.tile > _ROWS_OVER_TIME else _FEW_GROUPS
        return Shape(1, count, count * num_tiles, self.tile)

    def count_tiles(self, sizes: np.ndarray) -> np.ndarray:
        return -(-sizes // self.tile)

    def cuts(self, num_tiles: np.ndarray) -> np.ndarray:
        """The first group of each chunk, and last the number of groups."""
        ends, cuts = np.cumsum(num_tiles), [0]
        while cuts[-1] < len(ends):
            first = cuts[-1]
            room = ends[first] - num_tiles[first] + self.tiles
            cuts.append(min(first + self.groups, int(np.searchsorted(ends, room, "right"))))
        return np.array(cuts)


def linear_layout(
    likelihood: Likelihood, sizes: np.ndarray, num_inputs: int, rank: int, itemsize: int
) -> tuple[Shape, np.ndarray]:
    """The shape of a stack, and the groups' packed sizes. Normal rows compress to one more than the inputs.

    It refuses what would not fit in memory. It needs no rows, so it can do so before a table is encoded.
    """
    most_rows = num_inputs + 1 if likelihood.is_normal else None
    sizes = np.minimum(sizes, most_rows or sizes)
    shape = Shape.of(sizes, rank, most_rows)
    num_chunks = len(shape.cuts(shape.count_tiles(sizes))) - 1
    num_rows = shape.tiles * shape.tile
    stored = num_chunks * num_rows * (num_inputs * (8 if likelihood.is_normal else itemsize) + 24)
    num_loadings = rank * math.prod(likelihood.output_shape)
    working = 8 * (num_rows * (8 * num_loadings + 40) + 4 * shape.tiles * (num_inputs * num_loadings + rank**2))
    needed = stored + min(num_chunks, 2) * working
    if needed > MAX_BYTES:
        raise InputError(
            f"These groups would take {needed / 1e9:.1f} GB, with {num_inputs:,} coefficients each, and the "
            f"limit is {MAX_BYTES / 1e9:g} GB. Drop columns with many categories, or use fewer rows of each group."
        )
    return shape, sizes


class Stack(NamedTuple):
    rows: Rows
    """With a leading axis of chunks."""
    chunk: Int[Any, "entries"]
    slot: Int[Any, "entries"]
    """Where each real group is: in which chunk, and where in it."""
    copy: Int[Any, "entries"]
    group: Int[Any, "entries"]
    """Which copy of the table it is from, and its number there."""


def stacks(table: Table, cuts: np.ndarray, shape: Shape, as_tiles: Callable[[Table], Rows]) -> Iterator[Stack]:
    """`cuts` counts through the groups of as many copies of the table as are wanted."""
    sizes = table.sizes
    order, starts = np.argsort(table.groups, kind="stable"), np.cumsum(sizes) - sizes
    for first in range(0, len(cuts) - 1, shape.chunks):
        edges = cuts[first : first + shape.chunks + 1]
        copy, group = np.divmod(np.arange(edges[0], edges[-1]), len(sizes))
        entries = np.arange(len(group))
        rows = table.take(order[concatenated_ranges(starts[group], sizes[group])])
        tiles = as_tiles(rows.with_groups(entries.repeat(sizes[group])))
        chunk = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        slot = entries - (edges - edges[0])[chunk]
        yield Stack(_stacked(tiles, chunk, slot, shape), chunk, slot, copy, group)


def _stacked(rows: Rows, chunk: np.ndarray, slot: np.ndarray, shape: Shape) -> Rows:
    tile_chunk = chunk[rows.group]
    tile_slot = np.arange(len(tile_chunk)) - np.searchsorted(tile_chunk, tile_chunk)
    paddings = {"y": 1, "column": 1, "group": shape.groups - 1}
    stacked = {}
    for name, values in rows._replace(group=slot[rows.group].astype(np.int32))._asdict().items():
        if values is not None:
            is_by_group = name in ("counts", "log_columns")
            count = shape.groups if is_by_group else shape.tiles
            stacked[name] = np.full((shape.chunks, count, *values.shape[1:]), paddings.get(name, 0), values.dtype)
            stacked[name][(chunk, slot) if is_by_group else (tile_chunk, tile_slot)] = values
    return Rows(**stacked)
