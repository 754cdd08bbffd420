"""A table as compiled code takes it: cut into tiles of one size. No tile holds rows of two groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jgprior.models.table import Table, ranks

TILE = 8


class Rows(NamedTuple):
    """Grouped rows as `log_evidence` takes them. Padding has no weight."""

    x: Float[Any, "tiles tile inputs"]
    y: Float[Any, "tiles tile"]
    column: Float[Any, "tiles tile"]
    weights: Float[Any, "tiles tile"]
    group: Int[Any, "tiles"] | None
    counts: Float[Any, "groups"]
    log_columns: Float[Any, "groups"]
    time: Float[Any, "tiles tile"] | None = None
    offset: Float[Any, "tiles tile outputs"] | None = None
    log_noise: Float[Any, "tiles tile"] | None = None
    log_amplitudes: Float[Any, "tiles tile 2"] | None = None
    # `group` ascends, and is None if each tile is a group. `counts` and `log_columns` are Σ weight and
    # Σ weight·ln column over the rows that a group's tiles stand for. The others are as in a `Table`.

    @classmethod
    def of(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike,
        *,
        column: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> "Rows":
        """From one entry for each row. This runs on the host, so call it outside `jit`.

        Args:
            x: [rows, inputs]. For an intercept, include a column of ones.
            groups: Any labels. Results by group come in the order of `np.unique(groups)`.
            column: The likelihood's exposure, trials, event or standard error.
            weights: A row of weight k counts as k rows.
            time: For a population with a `process`. Each group's rows are put in its order.
        """
        return tiled(in_time_order(Table.checked(x, y, groups, column, weights, time)))


def one_tile_a_group(tiles: Table) -> Rows:
    """From a table whose arrays have the axes [groups, rows]. This may be traced."""
    log_columns = jnp.sum(tiles.weights * jnp.log(jnp.where(tiles.column > 0, tiles.column, 1)), axis=1)
    return Rows(*tiles[:4], None, tiles.weights.sum(1), log_columns, *tiles[5:])


def sum_by_group(rows: Rows, by_tile: Any) -> Any:
    if rows.group is None:
        return by_tile
    return jax.ops.segment_sum(by_tile, rows.group, len(rows.counts), indices_are_sorted=True, mode="promise_in_bounds")


def by_tile(rows: Rows, by_group: Any) -> Any:
    """Each tile's group's entry, in every leaf."""
    if rows.group is None:
        return by_group
    options: Any = {"indices_are_sorted": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[rows.group].get(**options), by_group)


def in_time_order(table: Table) -> Table:
    return table if table.time is None else table.take(np.argsort(table.time, kind="stable"))


def _totals(table: Table) -> tuple[np.ndarray, np.ndarray]:
    log_columns = np.log(np.where(table.column > 0, table.column, 1))  # an event's column may be 0
    return np.bincount(table.groups, table.weights), np.bincount(table.groups, table.weights * log_columns)


def tiled(table: Table, tile: int = TILE) -> Rows:
    num_tiles = -(-table.sizes // tile)
    first_tiles = np.cumsum(num_tiles) - num_tiles
    indices = first_tiles[table.groups] * tile + ranks(table.groups)

    def laid_out(values: np.ndarray, padding: float = 0) -> np.ndarray:
        padded = np.full((num_tiles.sum() * tile, *values.shape[1:]), padding, values.dtype)
        padded[indices] = values
        return padded.reshape(num_tiles.sum(), tile, *values.shape[1:])

    return Rows(
        laid_out(table.x),
        laid_out(table.y, 1),  # 1 is a valid target, and a valid column, for every likelihood
        laid_out(table.column, 1),
        laid_out(table.weights),
        np.repeat(np.arange(len(num_tiles), dtype=np.int32), num_tiles),
        *_totals(table),
        *jax.tree.map(laid_out, table[5:]),
    )


def untiled(rows: Rows) -> Table:
    is_real = rows.weights > 0
    assert rows.group is not None
    codes = rows.group[np.nonzero(is_real)[0], None]
    required, optional = jax.tree.map(lambda leaf: leaf[is_real], (rows[:4], rows[7:]))
    return Table._make([*required, codes, *optional])


def compressed(table: Table, tile: int = TILE) -> Rows:
    """For normal noise: each group as the triangle R of its weighted [x, y] = QR, however many rows it has.

    Residuals from R have the lengths of those from the rows. Unlike sums of squares, they do not cancel when groups
    differ by far more than the noise.
    """
    sizes, width = table.sizes, table.x.shape[1] + 1
    order = np.argsort(table.groups, kind="stable")
    starts = np.cumsum(sizes) - sizes
    scales = np.sqrt(table.weights) / table.column
    size_classes = np.ceil(np.log2(sizes))
    triangles, groups = [], []
    for size_class in np.unique(size_classes):  # groups of like size are factored together
        alike = np.flatnonzero(size_classes == size_class)
        is_real = np.arange(sizes[alike].max()) < sizes[alike, None]
        indices = order[starts[alike, None] + np.arange(is_real.shape[1]) * is_real]
        blocks = np.concatenate([table.x[indices], table.y[indices, None]], axis=-1)
        blocks *= (scales[indices] * is_real)[..., None]
        is_kept = is_real[:, :width]
        triangles.append(np.linalg.qr(blocks, mode="r")[is_kept])
        groups.append(np.repeat(alike, is_kept.sum(1)))
    short = np.concatenate(triangles)
    counts, log_columns = _totals(table)
    rows = tiled(Table.of(short[:, :-1], short[:, -1], codes=np.concatenate(groups)), tile)
    return rows._replace(counts=counts, log_columns=log_columns)
