"""Short runs of a group's rows: minibatches to train on, and held-out groups to score."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jgprior.models.table import Table
from jgprior.priors.populations import taken

NUM_FOLDS = 4
MAX_SEEN = 32
_MAX_SCORED = 32


class Windows(NamedTuple):
    """Runs of a group's rows, which wrap around at its end."""

    group: Int[Any, "*windows"]
    offset: Int[Any, "*windows"]
    count: Int[Any, "*windows"]
    stride: Int[Any, "*windows"]
    """Through the rows in the order of time. 0 takes them one by one in their shuffled order."""


class Shuffled(NamedTuple):
    """A table whose groups are dealt into folds."""

    table: Table
    order: Int[Any, "rows"]
    """Group after group."""
    starts: Int[Any, "groups"]
    sizes: Int[Any, "groups"]
    folds: Int[Any, "groups"]
    by_time: Int[Any, "rows"] | None = None
    """Group after group too."""

    @classmethod
    def of(cls, table: Table, rng: np.random.Generator) -> "Shuffled":
        # Sorted by their values first, so that the order in which the rows came changes nothing.
        keys = np.round(table.x @ rng.normal(size=table.x.shape[1]).astype(table.x.dtype), 4), table.column, table.y
        by_value, sizes = np.lexsort((*keys, table.groups)), table.sizes
        order = by_value[np.argsort(table.groups[by_value] + rng.random(len(by_value)) / 2)]
        folds = rng.permutation(len(sizes)) % min(NUM_FOLDS, len(sizes))
        by_time = None if table.time is None else order[np.lexsort((table.time[order], table.groups[order]))]
        return cls(table, order, np.cumsum(sizes) - sizes, sizes, folds, by_time)

    @property
    def num_folds(self) -> int:
        return int(self.folds.max()) + 1

    def _whole(self, groups: np.ndarray, rng: np.random.Generator) -> Windows:
        return Windows(groups, rng.integers(self.sizes[groups]), self.sizes[groups], np.zeros_like(groups))

    def training(self, groups: np.ndarray, shape: tuple[int, int], length: int, rng: np.random.Generator) -> Windows:
        """[steps, groups]. Each of `groups` comes as often as any other, whatever its size.

        Over time, the strides are spread evenly in their logarithm, so that a long series shows every length scale.
        """
        passes = rng.permuted(np.tile(groups, (shape[0] * shape[1] // len(groups) + 1, 1)), axis=1)
        whole = self._whole(passes.ravel()[: shape[0] * shape[1]].reshape(shape), rng)
        if self.by_time is None:
            return whole
        return whole._replace(stride=((1 + np.maximum(whole.count // length, 1)) ** rng.random(shape)).astype(int))

    def held_out(self, n: int, count: int, rng: np.random.Generator) -> "HeldOut":
        """`count` groups from each fold. Each shows n rows, or half if it has no more than n.

        Over time, half of them show their first rows, and are scored on rows from all the rest.
        """
        chosen = []
        for fold in range(self.num_folds):
            groups = np.flatnonzero(self.folds == fold)
            is_large = self.sizes[groups] >= min(n + 1, np.median(self.sizes[groups]))
            chosen.append(np.resize(rng.permutation(groups[is_large]), count))
        whole = self._whole(np.array(chosen), rng)
        shown = np.minimum(np.where(whole.count > n, n, whole.count // 2), MAX_SEEN)
        if self.by_time is not None:
            is_forecast = np.broadcast_to(np.arange(count) >= count // 2, shown.shape)
            whole = whole._replace(offset=whole.offset * ~is_forecast, stride=is_forecast.astype(int))
        stride = whole.stride * np.maximum((whole.count - shown) // _MAX_SCORED, 1)
        scored = Windows(whole.group, whole.offset + shown, np.minimum(whole.count - shown, _MAX_SCORED), stride)
        return HeldOut(self, whole._replace(count=shown), scored)

    def indices(self, windows: Windows, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Of each window's first `length` rows in the table, and which of those are within its count."""
        group, offset, count, stride = (leaf[..., None] for leaf in windows)
        steps = np.arange(length)
        ranks = self.starts[group] + (offset + steps * np.maximum(stride, 1)) % self.sizes[group]
        indices = (
            self.order[ranks] if self.by_time is None else np.where(stride, self.by_time[ranks], self.order[ranks])
        )
        return indices, steps < count

    def tiles(self, windows: Windows, length: int) -> Table:
        """With a window's rows along a last axis, in the order of any time. Padding has no weight."""
        indices, is_real = self.indices(windows, length)
        if self.table.time is not None:
            order = np.argsort(self.table.time[indices], axis=-1, kind="stable")
            indices, is_real = (np.take_along_axis(leaf, order, -1) for leaf in (indices, is_real))
        tiles = self.table.take(indices)
        return tiles._replace(weights=tiles.weights * is_real)


class HeldOut(NamedTuple):
    """Groups that stand for new ones, with the axes [folds, groups]. A group may come several times."""

    shuffled: Shuffled
    seen: Windows
    scored: Windows

    def _rows(self, windows: Windows, fold: int, length: int) -> Table:
        indices, is_real = self.shuffled.indices(taken(windows, fold), length)
        return self.shuffled.table.take(indices[is_real]).with_groups(np.nonzero(is_real)[0])

    def rows(self, fold: int) -> tuple[Table, Table]:
        """Those that are shown and those that are scored. Each of the fold's windows is a group."""
        return self._rows(self.seen, fold, MAX_SEEN), self._rows(self.scored, fold, _MAX_SCORED)

    def first(self, count: int) -> "HeldOut":
        """With that many windows of each fold."""
        return HeldOut(self.shuffled, *taken((self.seen, self.scored), np.s_[:, :count]))

    @property
    def indices(self) -> np.ndarray:
        """Of all the scored rows, fold after fold."""
        indices, is_real = self.shuffled.indices(self.scored, _MAX_SCORED)
        return indices[is_real]

    def by_group(self, losses: np.ndarray) -> np.ndarray:
        """Each group's mean loss, once, however often it came."""
        table, indices = self.shuffled.table, self.indices
        groups = np.unique(table.groups[indices], return_inverse=True)[1]
        return np.bincount(groups, losses * table.weights[indices]) / np.bincount(groups, table.weights[indices])
