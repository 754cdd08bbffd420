"""A table with a target, and its random splits."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jgprior.errors import InputError


@dataclasses.dataclass(frozen=True)
class Format:
    """How a column was written, so that new rows are read the same way. None is unknown."""

    decimal: str | None = None
    unit: str | None = None
    """%, a currency sign, or empty."""
    exact: bool = False
    """Its categories were declared, so another spelling is another category."""
    days: Literal["date", "duration"] | None = None
    """Its numbers are days: for a date, since 1970."""
    order: str | None = None
    """Of a date's day, month and year, such as `dmy`, if its spelling leaves a choice."""
    zone: str | None = None
    """Of its dates: a time zone's name, `offsets` if they had only those, or `local` if they had neither."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a user said about a table that holds for its later rows too."""

    missing: tuple[str, ...] | None = None
    """The codes for a missing value."""
    has_header: bool = True
    weight: str | None = None
    """The column of weights."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Features, a target and perhaps a group for each row.

    In a DataFrame or Series, floats are numbers and categoricals are categories; NaN is missing. Plain arrays
    reach the model as they are, without encoding.
    """

    features: Any
    target: Any
    groups: np.ndarray | None = None
    declared: bool = False
    """The category lists are part of the data set's published description, not findings from its rows."""
    notes: tuple[str, ...] = ()
    """What a user should be told about how it was read."""
    _: dataclasses.KW_ONLY
    column: Any = None
    """Each row's exposure, trials, event or standard error, as a Series; `role` says which."""
    role: str | None = None
    weights: np.ndarray | None = None
    lines: np.ndarray | None = None
    """Of each row in its file."""
    formats: Mapping[str, Format] = dataclasses.field(default_factory=dict)
    units: tuple[str, ...] = ()
    """The cells of a second header row."""
    ignored: Any = None
    """The identifiers that are no features, as a DataFrame."""
    factors: Any = None
    """The columns that name each row's groups, for a model of all of them, as a DataFrame of categoricals."""
    is_counted: bool = False
    """Its time already counts from each group's first row."""
    left_out: int = 0
    """The rows of its groups that it lacks: those with no target or no weight, and those held out at random."""
    reading: Reading = dataclasses.field(default_factory=Reading)
    imputes: bool = True
    """An encoding that is fitted to it fills a missing input from the others, and not with its column's average."""

    def locate(self, index: Any) -> str:
        return f"row {index} (from 0)" if self.lines is None else f"row {self.lines[index]}"

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    @functools.cached_property
    def arrays(self) -> dict[str, Any]:
        """The features by name, as NumPy arrays of numbers or as categoricals. Reading a DataFrame's is slow."""
        return columns_of(self.features)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def is_table(self) -> bool:
        return isinstance(self.features, pd.DataFrame)

    def take(self, rows: Any) -> "Dataset":

        def pick(part: Any) -> Any:
            return None if part is None else getattr(part, "iloc", part)[rows]

        by_row = "features", "target", "groups", "column", "weights", "lines", "ignored", "factors"
        return dataclasses.replace(self, **{name: pick(getattr(self, name)) for name in by_row})

    def with_weight(self) -> "Dataset":
        """Without the rows of no weight."""
        if self.weights is None or self.weights.all():
            return self
        return self.part(self.weights > 0)

    def part(self, rows: Any) -> "Dataset":
        """`take`, where that cuts groups."""
        taken = self.take(rows)
        return dataclasses.replace(taken, left_out=self.left_out + len(self) - len(taken))

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        columns = [self.features[name] for name in sorted(self.features.columns)] if self.is_table else [self.features]
        hashes = np.zeros(len(self), np.uint64)
        for part in (*columns, self.target, self.groups, self.column, self.weights, self.factors):
            if part is not None:
                part = pd.DataFrame(part.reshape(len(part), -1)) if isinstance(part, np.ndarray) else part
                hashes = hashes * np.uint64(1_000_003) + pd.util.hash_pandas_object(part, index=False).to_numpy()
        return hashes

    @property
    def checksum(self) -> str:
        """Of the values, so that neither the file's format nor the order of rows or columns changes it."""
        return hashlib.sha256(np.sort(self.row_hashes).tobytes()).hexdigest()

    @property
    def ordered_checksum(self) -> str:
        """This one changes with the order of the rows, as every split does."""
        return hashlib.sha256(self.row_hashes.tobytes()).hexdigest()


def columns_of(frame: pd.DataFrame) -> dict[str, Any]:
    if frame.size < 1_000_000 and set(frame.dtypes.tolist()) <= {np.dtype(float)}:
        return dict(zip(frame.columns.tolist(), frame.to_numpy().T, strict=True))
    return {str(name): as_array(values) for name, values in frame.items()}


def as_array(values: pd.Series) -> Any:
    return values.array if isinstance(values.dtype, pd.CategoricalDtype) else values.to_numpy()


class Split(NamedTuple):
    train: np.ndarray
    pool: np.ndarray
    test: np.ndarray


def split_rows(
    num_rows: int, seed: int, *, n: int | None = None, pool: int = 0, test: float = 0.2, groups: Any = None
) -> Split:
    """Disjoint random rows. With one seed, every n has the same test rows and pool, and nested training rows.

    `test` is a count, or a share if below 1. With `groups`, no group has rows both in and out of the test set.
    """
    rng = np.random.default_rng(seed)
    order, num_test = rng.permutation(num_rows), int(test if test >= 1 else np.ceil(test * num_rows))
    if groups is not None and 0 < num_test < num_rows:
        labels = pd.factorize(groups)[0]
        ranks = rng.permutation(labels.max() + 1)[labels]
        held = ranks[order] <= np.sort(ranks)[num_test - 1]
        order, num_test = np.concatenate([order[held], order[~held]]), int(held.sum())
    available = num_rows - num_test - pool
    if available < (n or 1):
        raise InputError(
            f"The data has {num_rows} rows: too few for {num_test} test rows, a pool of {pool} and "
            f"{n or 'any'} training rows. Lower data.n, data.pool or data.test."
        )
    return Split(order[num_test + pool :][: n or available], order[num_test : num_test + pool], order[:num_test])
