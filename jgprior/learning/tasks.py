"""Many small data sets, padded to one size so that they can be vmapped."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jgprior._core.batches import count_rows, take_rows, with_numbers_repeated
from jgprior._core.checks import check_counts
from jgprior._core.types import Batch, Key
from jgprior.errors import InputError
from jgprior.models.simulators import Simulator, draw_rows

_QUERY_ROWS = 200
_MAX_PADDED_ROWS = 20_000_000


class Tasks(eqx.Module):
    """Related data sets of any sizes. Make them with `from_batches` or `from_groups`."""

    rows: Batch
    """With leading axes (tasks, rows)."""
    mask: Bool[Any, "..."]

    @classmethod
    def from_batches(cls, batches: Sequence[Batch]) -> "Tasks":
        """A single number among a batch's arrays describes the whole task, and is repeated for each of its rows."""
        batches = [with_numbers_repeated(batch) for batch in batches]
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
        return cls.from_groups(joined, np.repeat(np.arange(len(batches)), [count_rows(batch) for batch in batches]))

    @classmethod
    def from_groups(cls, data: Batch, groups: Any) -> "Tasks":
        """One task for each label in `groups`, which has an entry for each row."""
        if np.shape(groups) != (count_rows(data, "data"),):
            raise InputError(f"`groups` needs one label for each of {count_rows(data)} rows, not {np.shape(groups)}.")
        _, labels, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
        if len(sizes) * sizes.max() > _MAX_PADDED_ROWS:
            raise InputError(
                f"{len(sizes)} tasks padded to {sizes.max()} rows exceed {_MAX_PADDED_ROWS:,} rows. Subsample the "
                "largest."
            )
        indices, starts = np.arange(sizes.max()), np.cumsum(sizes) - sizes
        index = np.argsort(labels, kind="stable")[starts[:, None] + np.minimum(indices, sizes[:, None] - 1)]
        return cls(
            jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)[index]), data), jnp.asarray(indices < sizes[:, None])
        )

    @classmethod
    def drawn(cls, key: Key, source: Batch | Simulator, n: int, count: int) -> "Tasks":
        check_counts(n=n, num_tasks=count)
        rows = jax.tree.map(lambda leaf: leaf.reshape(count, n, *leaf.shape[1:]), draw_rows(key, source, count * n))
        return cls(rows, jnp.ones((count, n), bool))

    def __len__(self) -> int:
        return len(self.mask)

    def pooled(self) -> tuple[Batch, Any]:
        """All rows as one batch, and their mask."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self.rows), self.mask.ravel()

    def cut(self, key: Key, n: int) -> "HeldOut":
        """n random rows of each task to learn from (half, if it has no more than n), and the rest to score."""
        order = jnp.argsort(jnp.where(self.mask, jax.random.uniform(key, self.mask.shape), 2), axis=1)
        shuffled, sizes = take_rows(self, (jnp.arange(len(self))[:, None], order)), self.mask.sum(1, keepdims=True)
        first = jnp.arange(self.mask.shape[1]) < jnp.where(sizes > n, n, sizes // 2)
        return HeldOut(
            take_rows(Tasks(shuffled.rows, first), np.s_[:, :n]), Tasks(shuffled.rows, shuffled.mask & ~first)
        )


class HeldOut(NamedTuple):
    """New tasks, as a user would meet them."""

    support: Tasks
    query: Tasks

    @classmethod
    def drawn(cls, key: Key, source: Batch | Simulator, n: int, count: int) -> "HeldOut":
        support_key, query_key, key = jax.random.split(key, 3)
        if isinstance(source, Simulator):
            return cls(Tasks.drawn(support_key, source, n, count), Tasks.drawn(query_key, source, _QUERY_ROWS, count))
        # From a pool without replacement, so that no row is both learned from and scored.
        total = count_rows(source)
        size = min(total, n + _QUERY_ROWS)
        index = jax.vmap(lambda key: jax.random.choice(key, total, (size,), replace=False))(
            jax.random.split(key, count)
        )
        return Tasks(take_rows(jax.tree.map(jnp.asarray, source), index), jnp.ones((count, size), bool)).cut(
            support_key, n
        )


class Curriculum(NamedTuple):
    tasks: Tasks
    training: Bool[Array, "tasks"]
    """False for related tasks that are held out until the final fit."""
    held_out: HeldOut | None
    reference: Any
    """What J is taken under; None for each task's own rows."""


def hold_out_rows(key: Key, pool: Batch, share: float) -> tuple[Batch, Batch | None]:
    total, pool = count_rows(pool, "source"), jax.tree.map(jnp.asarray, pool)
    if share == 0:
        return pool, None
    count = round(share * total)
    if not 2 <= count < total:
        raise InputError(f"A pool of {total} rows is too small to hold out a share of {share}. Use more rows.")
    order = jax.random.permutation(key, total)
    return take_rows(pool, order[count:]), take_rows(pool, order[:count])


def count_held_out(num_tasks: int, share: float) -> int:
    if num_tasks < 2:
        raise InputError("One task cannot be held out from itself. Pass its batch as a pool instead.")
    return min(max(1, round(share * num_tasks)), num_tasks - 1)


def arrange(
    key: Key,
    source: Tasks | Simulator | Batch,
    n: int,
    num_tasks: int,
    validation: float,
    cut: Callable[[Key, Tasks, int], HeldOut],
) -> Curriculum:
    split_key, task_key, held_key = jax.random.split(key, 3)
    if isinstance(source, Tasks):
        if validation == 0:
            return Curriculum(source, jnp.ones(len(source), bool), None, None)
        chosen = jax.random.permutation(split_key, len(source))[: count_held_out(len(source), validation)]
        return Curriculum(
            source, jnp.ones(len(source), bool).at[chosen].set(False), cut(held_key, take_rows(source, chosen), n), None
        )
    kept, held = (
        (source, source if validation else None)
        if isinstance(source, Simulator)
        else hold_out_rows(split_key, source, validation)
    )
    held_out = None if held is None else HeldOut.drawn(held_key, held, n, max(8, round(validation * num_tasks)))
    return Curriculum(Tasks.drawn(task_key, kept, n, num_tasks), jnp.ones(num_tasks, bool), held_out, kept)
