"""Rows in groups of any sizes, and episodes drawn from them. Nothing is padded beyond one episode."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jgprior.learning.episode import Episode

_MAX_SCORED_GROUPS = 128
_MIN_SCORED_GROUPS = 32


class Windows(NamedTuple):
    """Runs of a group's shuffled rows, which wrap around at its end."""

    start: Any
    size: Any
    offset: Any
    count: Any

    def of(self, rows: Episode, length: int) -> Episode:
        places = jnp.arange(length, dtype=jnp.int32)
        found = Episode(*(leaf[self.start + (self.offset + places) % self.size] for leaf in rows))
        return found._replace(weights=found.weights * (places < self.count))


class Groups(NamedTuple):
    rows: Episode
    """Group after group."""
    order: np.ndarray
    """Where each of them was among the rows given."""
    starts: np.ndarray
    sizes: np.ndarray
    folds: np.ndarray

    @classmethod
    def of(cls, rows: Episode, labels: Any, num_folds: int, rng: np.random.Generator) -> "Groups":
        _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        order = np.lexsort((rng.random(len(codes)), codes))
        # Repeating rows up to a power of two lets tables of about one size share what is compiled.
        padded = np.resize(order, max(1024, 1 << (len(order) - 1).bit_length()))
        shuffled = Episode(*(np.asarray(leaf, np.float32)[padded] for leaf in rows))
        return cls(shuffled, order, np.cumsum(sizes) - sizes, sizes, rng.permutation(len(sizes)) % num_folds)

    def _windows(self, chosen: np.ndarray, rng: np.random.Generator) -> Windows:
        sizes = self.sizes[chosen]
        return Windows(*(np.int32(each) for each in (self.starts[chosen], sizes, rng.integers(sizes), sizes)))

    def training(self, fold: int, shape: tuple[int, ...], length: int, rng: np.random.Generator) -> Windows:
        """From the groups outside a fold, each about as often as it has episodes' worth of rows."""
        shares = np.cumsum(np.maximum(self.sizes / length, 1) ** 0.75 * (self.folds != fold))
        # Evenly spaced draws use the groups more equally than independent ones.
        points = (rng.random((*shape[:-1], 1)) + np.arange(shape[-1])) / shape[-1]
        return self._windows(np.searchsorted(shares, points * shares[-1], side="right").clip(max=len(shares) - 1), rng)

    def held_out(self, fold: int, n: int, rng: np.random.Generator) -> tuple[Windows, Windows, np.ndarray]:
        """For groups of a fold: n rows to see (half, if there are no more than n), the rest, and the group."""
        own = np.flatnonzero(self.folds == fold)
        own = rng.permutation(own[self.sizes[own] >= min(n + 1, np.median(self.sizes[own]))])
        many = len(self.sizes) > 4 * _MIN_SCORED_GROUPS
        chosen = np.resize(own, _MAX_SCORED_GROUPS if many else _MIN_SCORED_GROUPS)
        whole = self._windows(chosen, rng)
        count = np.int32(np.where(whole.size > n, n, whole.size // 2))
        return (
            whole._replace(count=count),
            whole._replace(offset=whole.offset + count, count=whole.size - count),
            chosen,
        )
