"""From a table to a matrix: standardised numbers and centred one-hot categories."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data.dataset import Dataset
from jgprior.errors import InputError, suggest

MAX_FEATURES = 5000
MAX_ENTRIES = 250_000_000
MAX_LEVELS = 200
"""Per column. Rarer categories than these are treated as unseen."""


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    levels: tuple[str, ...] | None = None
    """None for a number."""
    shares: tuple[float, ...] = ()
    """Of each level among the fitted rows."""
    mean: float = 0.0
    scale: float = 1.0
    missing_share: float = 0.0
    """If positive, being missing is a feature of its own."""

    @classmethod
    def fit(cls, values: pd.Series, declared: bool) -> "Column":
        name, missing = str(values.name), float(values.isna().mean())
        if not isinstance(values.dtype, pd.CategoricalDtype):
            if missing == 1:
                return cls(name, scale=0.0)
            # A constant column gets scale 0 and encodes as 0: nothing can be learned about its other values.
            return cls(
                name, None, (), float(values.mean()), float(values.std(ddof=0) * (values.nunique() > 1)), missing
            )
        shares = values.value_counts(sort=False).sort_index(key=lambda index: index.astype(str)) / len(values)
        if not declared:
            shares = shares[(shares > 0) & (shares.rank(ascending=False, method="first") <= MAX_LEVELS)]
        return cls(name, tuple(map(str, shares.index)), tuple(map(float, shares)), missing_share=missing)

    @property
    def feature_names(self) -> list[str]:
        names = [self.name] if self.levels is None else [f"{self.name} = {level}" for level in self.levels]
        return names + [f"{self.name} is missing"] * (self.missing_share > 0)

    def codes(self, values: pd.Series) -> np.ndarray:
        """The index of each value among the levels; −1 if it is missing or unseen."""
        values = values.astype("category")
        positions = pd.Index(self.levels, dtype=object).get_indexer(values.cat.categories.astype(str).astype(object))
        return np.append(positions, -1)[values.cat.codes.to_numpy()]

    def fill(self, values: pd.Series, out: np.ndarray) -> None:
        """Missing and unseen values encode as zeros: the average row."""
        missing = values.isna().to_numpy()
        if self.levels is None:
            out[:, 0] = np.where(missing, 0, values.to_numpy(float) - self.mean) / (self.scale or np.inf)
        else:
            codes = self.codes(values)[:, None]
            out[:, : len(self.levels)] = ((codes == np.arange(len(self.levels))) - np.array(self.shares)) * (codes >= 0)
        if self.missing_share > 0:
            out[:, -1] = missing - self.missing_share


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Fitted once, on rows that the model may learn from, and stored with the model or prior."""

    columns: tuple[Column, ...]
    target: Column

    @classmethod
    def fit(cls, data: Dataset, *, inputs: pd.DataFrame | None = None, scale_target: bool = True) -> "Encoding":
        """`inputs` replaces the data's own features, for when unlabelled rows are at hand too."""
        features = data.features if inputs is None else inputs
        # In order of name, so that the order of a file's columns changes nothing.
        columns = tuple(Column.fit(features[name], data.declared) for name in sorted(features.columns))
        target = Column.fit(data.target, declared=True)
        if target.levels is None:
            target = dataclasses.replace(target, scale=target.scale or 1.0) if scale_target else Column(target.name)
        encoding = cls(columns, target)
        if encoding.num_features > MAX_FEATURES:
            widest = max(columns, key=lambda column: len(column.feature_names))
            raise InputError(
                f"The table encodes to {encoding.num_features} features; the limit is {MAX_FEATURES}. Drop "
                f"columns with many categories, such as {widest.name!r}."
            )
        return encoding

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    @property
    def num_features(self) -> int:
        return len(self.feature_names)

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.target.levels

    def inputs(self, features: pd.DataFrame, dtype: Any = np.float64) -> np.ndarray:
        """Columns are matched by name; extra ones are ignored."""
        if absent := [column.name for column in self.columns if column.name not in features]:
            raise InputError(
                f"The table lacks columns that the model uses: {', '.join(map(repr, absent[:20]))}. "
                f"{suggest(absent[0], map(str, features.columns))}"
            )
        if len(features) * self.num_features > MAX_ENTRIES:
            raise InputError(
                f"{len(features):,} rows of {self.num_features} features exceed the limit of {MAX_ENTRIES:,} "
                "entries. Use fewer rows or columns."
            )
        matrix, start = np.empty((len(features), self.num_features), dtype), 0
        for column in self.columns:
            width = len(column.feature_names)
            column.fill(features[column.name], matrix[:, start : start + width])
            start += width
        return matrix

    def labels(self, target: pd.Series, dtype: Any = np.float64) -> np.ndarray:
        if self.classes is None:
            return ((target.to_numpy(float) - self.target.mean) / self.target.scale).astype(dtype)
        codes = self.target.codes(target)
        if (codes < 0).any():
            raise InputError(
                f"The target has the class {target[codes < 0].iloc[0]!r}, but only {list(self.classes)} are known. "
                "Spell the classes as they were when the model or prior was made."
            )
        return codes.astype(np.int32)

    def batch(self, data: Dataset, dtype: Any = np.float64) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs(data.features, dtype), self.labels(data.target, dtype)

    def surprises(self, features: pd.DataFrame) -> list[str]:
        """A count of the missing values and unseen categories in each column."""
        found = []
        for column in self.columns:
            values = features[column.name]
            if missing := int(values.isna().sum()):
                treatment = "as in training" if column.missing_share else "as the column's average"
                found.append(f"Column {column.name!r} has {missing} missing value(s), treated {treatment}.")
            if column.levels is not None and len(unseen := values[(column.codes(values) < 0) & values.notna()]):
                examples = ", ".join(map(repr, unseen.unique()[:5]))
                found.append(
                    f"Column {column.name!r} has {len(unseen)} value(s) in unseen categories ({examples}), "
                    "treated as the column's average."
                )
        return found

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        def column(fields: dict[str, Any]) -> Column:
            levels = None if fields["levels"] is None else tuple(fields["levels"])
            return dataclasses.replace(Column(**fields), levels=levels, shares=tuple(fields["shares"]))

        return cls(tuple(map(column, stored["columns"])), column(stored["target"]))
