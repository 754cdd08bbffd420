"""Rows in groups of any sizes, cut into tiles of one size. No tile holds rows of two groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jgprior.errors import InputError

TILE = 8


class Table(NamedTuple):
    """Rows as they are given. `groups` numbers them from 0, and every number occurs."""

    x: Float[Any, "rows inputs"]
    y: Float[Any, "rows"]
    column: Float[Any, "rows"]
    weights: Float[Any, "rows"]
    groups: Int[Any, "rows"]

    @classmethod
    def of(cls, x: Any, y: Any, groups: Any, column: Any = None, weights: Any = None) -> "Table":
        """With any labels as groups. Rows of no weight are left out."""
        x, ones = np.asarray(x), np.ones(len(y))
        by_row = {
            "y": np.asarray(y, float),
            "column": ones if column is None else np.asarray(column, float),
            "weights": ones if weights is None else np.asarray(weights, float),
            "groups": np.asarray(groups),
        }
        if x.ndim != 2:
            raise InputError(f"`x` must have the axes [rows, inputs], but has shape {x.shape}.")
        for name, values in by_row.items():
            if values.shape != x.shape[:1]:
                raise InputError(f"`{name}` needs one entry for each of {len(x)} rows, but has shape {values.shape}.")
        weights = by_row["weights"]
        if not (np.isfinite(weights).all() and weights.min(initial=0) >= 0 and weights.any()):
            raise InputError("`weights` must be finite and at least 0, and some row must have weight.")
        if not np.isfinite(x).all():
            raise InputError(f"`x` is NaN or infinite in row {np.isfinite(x).all(1).argmin()}. Fill it in.")
        table = cls(x if x.dtype.kind == "f" else x.astype(float), **by_row)
        return table.take(slice(None) if weights.all() else weights > 0)

    @classmethod
    def to_predict(cls, x: Any, groups: Any) -> "Table":
        """Rows whose targets are not known. 1 is a valid one, and a valid column, for every likelihood."""
        return cls(x, np.ones(len(x)), np.ones(len(x)), np.ones(len(x)), groups)

    def take(self, rows: Any) -> "Table":
        """Its groups are numbered again, in the same order."""
        *parts, groups = (leaf[rows] for leaf in self)
        return Table._make([*parts, np.unique(groups, return_inverse=True)[1]])

    @property
    def sizes(self) -> Int[Any, "groups"]:
        return np.bincount(self.groups)


class Rows(NamedTuple):
    """Grouped rows as `log_evidence` takes them. Padding has no weight."""

    x: Float[Any, "tiles tile inputs"]
    y: Float[Any, "tiles tile"]
    column: Float[Any, "tiles tile"]
    weights: Float[Any, "tiles tile"]
    group: Int[Any, "tiles"] | None
    """In ascending order. None if each tile is a group."""
    counts: Float[Any, "groups"]
    """The total weight of the rows that each group's tiles stand for."""
    log_columns: Float[Any, "groups"]
    """Σ weight·ln column over those rows, for normal noise."""

    @classmethod
    def of(cls, x: Any, y: Any, groups: Any, *, column: Any = None, weights: Any = None) -> "Rows":
        """From one entry for each row. This runs on the host, so call it outside `jit`.

        Args:
            x: [rows, inputs]. For an intercept, include a column of ones.
            groups: Any labels. Results by group come in the order of `np.unique(groups)`.
            column: The likelihood's exposure, trials, event or standard error.
            weights: A row of weight k counts as k rows.
        """
        return tiled(Table.of(x, y, groups, column, weights))

    @classmethod
    def of_tiles(cls, x: Any, y: Any, column: Any, weights: Any) -> "Rows":
        """Where each tile is a group. This may be traced."""
        log_columns = jnp.sum(weights * jnp.log(jnp.where(column > 0, column, 1)), axis=1)
        return cls(x, y, column, weights, None, weights.sum(1), log_columns)

    def total(self, by_tile: Any) -> Any:
        """Sums over each group's tiles."""
        if self.group is None:
            return by_tile
        return jax.ops.segment_sum(
            by_tile, self.group, len(self.counts), indices_are_sorted=True, mode="promise_in_bounds"
        )

    def spread(self, by_group: Any) -> Any:
        """Each tile's own group's entry."""
        if self.group is None:
            return by_group
        options: Any = {"indices_are_sorted": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}
        return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[self.group].get(**options), by_group)


def ranks(groups: np.ndarray) -> np.ndarray:
    """The place of each row within its group."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    places = np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return places


def _totals(table: Table) -> tuple[np.ndarray, np.ndarray]:
    log_columns = np.log(np.where(table.column > 0, table.column, 1))  # an event's column may be 0
    return np.bincount(table.groups, table.weights), np.bincount(table.groups, table.weights * log_columns)


def tiled(table: Table, tile: int = TILE) -> Rows:
    num_tiles = -(-table.sizes // tile)
    places = (np.cumsum(num_tiles) - num_tiles)[table.groups] * tile + ranks(table.groups)

    def laid_out(values: np.ndarray, padding: float) -> np.ndarray:
        padded = np.full((num_tiles.sum() * tile, *values.shape[1:]), padding, values.dtype)
        padded[places] = values
        return padded.reshape(-1, tile, *values.shape[1:])

    return Rows(
        laid_out(table.x, 0),
        laid_out(table.y, 1),  # 1 is a valid target, and a valid column, for every likelihood
        laid_out(table.column, 1),
        laid_out(table.weights, 0),
        np.repeat(np.arange(len(num_tiles), dtype=np.int32), num_tiles),
        *_totals(table),
    )


def with_intercept(table: Table) -> Table:
    return table._replace(x=np.column_stack([np.ones(len(table.x), table.x.dtype), table.x]))


def compressed(table: Table, tile: int = TILE) -> Rows:
    """For normal noise: each group as the triangle R of its weighted [x, y] = QR, however many rows it has.

    Residuals from R have the lengths of those from the rows. Unlike sums of squares, they do not cancel when groups
    differ by far more than the noise.
    """
    sizes, width = table.sizes, table.x.shape[1] + 1
    order, starts = np.argsort(table.groups, kind="stable"), np.cumsum(sizes) - sizes
    scales = np.sqrt(table.weights) / table.column
    size_classes = np.ceil(np.log2(sizes))
    triangles, owners = [], []
    for size_class in np.unique(size_classes):  # groups of like size are factored together
        alike = np.flatnonzero(size_classes == size_class)
        is_real = np.arange(sizes[alike].max()) < sizes[alike, None]
        places = order[starts[alike, None] + np.arange(is_real.shape[1]) * is_real]
        blocks = np.concatenate([table.x[places], table.y[places, None]], axis=-1)
        blocks *= (scales[places] * is_real)[..., None]
        is_kept = is_real[:, :width]
        triangles.append(np.linalg.qr(blocks, mode="r")[is_kept])
        owners.append(np.repeat(alike, is_kept.sum(1)))
    short, groups = np.concatenate(triangles), np.concatenate(owners)
    ones = np.ones(len(groups))
    counts, log_columns = _totals(table)
    rows = tiled(Table(short[:, :-1], short[:, -1], ones, ones, groups), tile)
    return rows._replace(counts=counts, log_columns=log_columns)
