"""Encoded rows: the one form in which every linear and grouped model takes its data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jgprior.errors import InputError

Selection = slice | np.ndarray
"""Of rows: a slice, indices or a mask."""


class Table(NamedTuple):
    x: Float[Any, "rows inputs"]
    y: Float[Any, "rows"]
    column: Float[Any, "rows"]
    """The likelihood's exposure, trials, event or standard error; or else 1."""
    weights: Float[Any, "rows"]
    codes: Int[Any, "rows factors"]
    """Each row's group in each factor. A negative code is a group that the model has not seen."""
    time: Float[Any, "rows"] | None = None
    offset: Float[Any, "rows outputs"] | None = None
    """Added to the outputs."""
    log_noise: Float[Any, "rows"] | None = None
    """Added to the likelihood's `log_scale`."""
    log_amplitudes: Float[Any, "rows 2"] | None = None
    """Added to those of a process in time."""

    @classmethod
    def of(
        cls,
        x: np.ndarray,
        y: ArrayLike | None = None,
        column: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        codes: np.ndarray | None = None,
    ) -> "Table":
        """By default the rows are one group. What is left out is 1, which every likelihood accepts."""
        by_row = [np.ones(len(x)) if values is None else np.asarray(values, float) for values in (y, column, weights)]
        codes = np.zeros(len(x), int) if codes is None else codes
        return cls._make([x, *by_row, codes[:, None] if codes.ndim == 1 else codes, None, None, None, None])

    @classmethod
    def checked(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike,
        column: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> "Table":
        """From a user's arrays, with any labels as groups. Rows of no weight are left out."""
        x = np.asarray(x)
        if x.ndim != 2:
            raise InputError(f"`x` must have the axes [rows, inputs], but has shape {x.shape}.")
        for name, values in {"y": y, "column": column, "weights": weights, "groups": groups, "time": time}.items():
            if values is not None and np.shape(values) != x.shape[:1]:
                raise InputError(
                    f"`{name}` needs one entry for each of {len(x)} rows, but has shape {np.shape(values)}."
                )
        if not np.isfinite(x).all():
            raise InputError(f"`x` is NaN or infinite in row {np.isfinite(x).all(1).argmin()}. Fill it in.")
        table = cls.of(x if x.dtype.kind == "f" else x.astype(float), y, column, weights, np.asarray(groups))
        if not (np.isfinite(table.weights).all() and table.weights.min(initial=0) >= 0 and table.weights.any()):
            raise InputError("`weights` must be finite and at least 0, and some row must have weight.")
        if time is not None:
            times = np.asarray(time, float)
            if not np.isfinite(times).all():
                raise InputError(f"`time` is NaN or infinite in row {np.isfinite(times).argmin()}. Fill it in.")
            table = table._replace(time=times)
        return table.with_weight().renumbered()

    @staticmethod
    def joined(*tables: "Table") -> "Table":
        return tables[0] if len(tables) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *tables)

    @property
    def num_rows(self) -> int:
        return len(self.y)

    @property
    def groups(self) -> Int[Any, "rows"]:
        """Of the first factor."""
        return self.codes[:, 0]

    @property
    def sizes(self) -> Int[Any, "groups"]:
        return np.bincount(self.groups)

    def take(self, rows: Selection) -> "Table":
        return Table._make(None if leaf is None else leaf[rows] for leaf in self)

    def with_weight(self) -> "Table":
        return self if self.weights.all() else self.take(self.weights > 0)

    def with_groups(self, groups: ArrayLike) -> "Table":
        return self._replace(codes=np.broadcast_to(groups, self.num_rows)[:, None])

    def renumbered(self) -> "Table":
        """With one factor, whose groups count from 0 in their old order and skip no number."""
        return self.with_groups(np.unique(self.groups, return_inverse=True)[1])

    def every_nth_group(self, stride: int) -> "Table":
        return self if stride <= 1 else self.take(self.groups % stride == 0).renumbered()

    def plus(self, name: str, values: np.ndarray) -> "Table":
        """With these values added to `offset`, `log_noise` or `log_amplitudes`."""
        old = getattr(self, name)
        return self._replace(**{name: values if old is None else old + values})

    def for_normal_noise(self) -> "Table":
        """The same rows, with the offset taken from the target and the noise put in the column."""
        y = self.y if self.offset is None else self.y - self.offset[:, 0]
        column = self.column if self.log_noise is None else self.column * np.exp(self.log_noise)
        return self._replace(y=y, column=column, offset=None, log_noise=None)


def or_zero(values: Any) -> Any:
    """An optional field of a table, as a term of a sum."""
    return 0.0 if values is None else values


def ranks(groups: np.ndarray) -> np.ndarray:
    """Each row's position within its group."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    positions = np.empty(len(groups), int)
    positions[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return positions


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """start, start + 1, …, start + length − 1 for each start in turn."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
