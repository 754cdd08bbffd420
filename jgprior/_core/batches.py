"""Batches of rows, with their weights, in memory or as a stream."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts, check_range, checked_mask, is_concrete
from jgprior._core.types import Batch, Key, LossFn, Theta
from jgprior.errors import InputError


class Stream:
    """Data that need not fit in memory: a re-iterable of batches that hold `n` rows in all.

    Minibatch methods read the batches in the order given, so shuffle the rows.

    >>> stream = Stream([np.zeros(3), np.zeros(2)], n=5)
    >>> [len(batch) for batch in stream]
    [3, 2]
    """

    def __init__(self, batches: Iterable[Batch], n: int) -> None:
        if isinstance(batches, Iterator):
            raise InputError(
                "A stream is read many times, but a generator or iterator runs out after one pass. "
                "Pass a list, a data loader, or an object whose __iter__ starts again."
            )
        check_counts(n=n)
        self.batches, self.n = batches, n

    def __iter__(self) -> Iterator[Batch]:
        seen = 0
        for batch in self.batches:
            seen += count_rows(batch)
            yield batch
        if seen != self.n:
            raise InputError(f"The stream was given n={self.n}, but one pass held {seen} rows. Correct n.")


def count_rows(batch: Batch, name: str = "batch") -> int:
    if isinstance(batch, Stream):
        return batch.n
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(
            f"The arrays of `{name}` must share their leading axis, one entry per row, but have shapes "
            f"{shapes[:8]}. For an iterable of batches, use jg.Stream(batches, n)."
        )
    if shapes[0][0] == 0:
        raise InputError(f"`{name}` has no rows. Give at least one.")
    return int(shapes[0][0])


def take_rows(batch: Batch, rows: Any) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def join_rows(*batches: Batch) -> Batch:
    # On the host where possible: XLA would compile once for each new list of shapes.
    concatenate: Any = np.concatenate if is_concrete(batches) else jnp.concatenate
    leaves = [concatenate(parts) for parts in zip(*map(jax.tree.leaves, batches), strict=True)]
    return jax.tree.unflatten(jax.tree.structure(batches[0]), leaves)


def _whole_rows(batch: Batch) -> np.ndarray:
    n = count_rows(batch)
    table = np.hstack([np.asarray(leaf, np.float32).reshape(n, np.size(leaf) // n) for leaf in jax.tree.leaves(batch)])
    return np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0]


def row_bytes(batch: Batch) -> list[bytes]:
    """Each row's identity, for finding the rows that two batches share."""
    return _whole_rows(batch).tolist()


def checksum(batch: Batch) -> str:
    """Of the rows, in any order."""
    return hashlib.sha256(np.sort(_whole_rows(batch)).tobytes()).hexdigest()


class Rows(eqx.Module):
    """A checked batch, and one weight per loss in which a masked entry is zero."""

    batch: Batch
    weights: Float[Array, "..."] | None = None

    @classmethod
    def checked(cls, name: str, loss_fn: LossFn, batch: Batch, weights: Any = None, where: Any = None) -> "Rows":
        if isinstance(batch, Stream):
            if weights is not None or where is not None:
                raise InputError("A stream takes no `weights` or `where`. Leave masked rows out of its batches.")
            return cls(batch)
        n = count_rows(batch, name)
        batch = jax.tree.map(jnp.asarray, batch)
        for label, given in (("weights", weights), ("where", where)):
            if given is not None and np.shape(given)[:1] != (n,):
                raise InputError(f"`{label}` has shape {np.shape(given)}, but `{name}` has {n} rows.")
        if weights is not None and where is not None and np.shape(weights) != np.shape(where):
            raise InputError(f"`weights` {np.shape(weights)} and `where` {np.shape(where)} must have one shape.")
        if where is not None:
            where = checked_mask("where", where)
            weights = where if weights is None else jnp.where(where, jnp.asarray(weights), 0)
            # A masked row may hold NaN, which a zero weight would not keep out of the gradient.
            kept = where.reshape(n, -1).any(axis=1)
            batch = take_rows(batch, jnp.where(kept, jnp.arange(n), jnp.argmax(kept)))
        if weights is not None:
            check_range("weights", weights)
            weights = jnp.asarray(weights)
            weights = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
        # Built-in models can name a bad label now; under jit they could only return NaN.
        check_batch = getattr(getattr(loss_fn, "__self__", None), "check_batch", None)
        if check_batch is not None and is_concrete(batch):
            check_batch(batch)
        return cls(batch, weights)

    @property
    def count(self) -> int:
        return count_rows(self.batch)

    @property
    def total_weight(self) -> Any:
        return self.count if self.weights is None else self.weights.sum()

    @property
    def is_stream(self) -> bool:
        return isinstance(self.batch, Stream)

    def parts(self) -> Iterator["Rows"]:
        """One pass over the rows."""
        return (Rows(jax.tree.map(jnp.asarray, batch)) for batch in self.batch) if self.is_stream else iter([self])

    def draw(self, key: Key, size: int) -> "Rows":
        """A minibatch, drawn with replacement; all rows if there are no more than `size`."""
        return self if size >= self.count else take_rows(self, jax.random.randint(key, (size,), 0, self.count))

    def losses(self, loss_fn: LossFn, theta: Theta) -> Float[Array, "..."]:
        """Per-example losses in at least float32, zero where masked, and finite wherever the weight is zero."""
        losses = jnp.asarray(loss_fn(theta, self.batch))
        wanted = (self.count,) if self.weights is None else self.weights.shape
        if losses.shape != wanted:
            raise InputError(
                f"`loss_fn` must return one loss per row, shape {wanted} (that of `weights` or `where`, if "
                f"given), but returned {losses.shape}. Do not average, and check for (n, 1) against (n,)."
            )
        losses = losses.astype(jnp.promote_types(losses.dtype, jnp.float32))
        if self.weights is None:
            return losses
        # A loss of weight zero is kept if it can be, since the derivative in that weight needs it.
        is_kept = self.weights if self.weights.dtype == bool else (self.weights != 0) | jnp.isfinite(losses)
        return jnp.where(is_kept, losses, 0)

    def total(self, values: Float[Array, "..."]) -> Float[Array, ""]:
        return jnp.sum(values if self.weights is None else values * self.weights.astype(values.dtype))


def with_numbers_repeated(batch: Batch) -> Batch:
    """A single number among its arrays becomes an entry for each row."""
    count = next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), None)
    if count is None:
        return batch
    repeated = lambda leaf: jnp.broadcast_to(leaf, count) if isinstance(leaf, jax.Array) else np.full(count, leaf)
    return jax.tree.map(lambda leaf: leaf if np.ndim(leaf) else repeated(leaf), batch)
