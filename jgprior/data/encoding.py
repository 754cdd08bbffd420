"""From a table to a matrix: standardised numbers and centred one-hot categories."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data import dates, imputation, spellings
from jgprior.data.dataset import Dataset, Format, Reading, as_array, columns_of
from jgprior.data.imputation import Imputation
from jgprior.errors import InputError, suggest

MAX_FEATURES = 5000
MAX_ENTRIES = 250_000_000
_OPTIONAL = "is_raw", "is_relative", "days", "order", "zone", "imputation", "noisy_gaps", "typical_weight"
"""Fields that are stored only when set, so that a file keeps the lowest version that can hold it."""
MAX_LEVELS = 200
"""Per column. Rarer categories than these are treated as unseen."""


def _is_constant(values: np.ndarray, low: float, high: float) -> bool:
    """Up to the rounding of float64, or, among a few values that are not whole, of float32."""
    size = max(abs(low), abs(high))
    return high - low <= 1e-13 * size or (high - low <= 3e-7 * size and high % 1 != 0 and len(np.unique(values)) <= 3)


def _typical_error(data: Dataset) -> float:
    """The median, which one estimate that is all but unknown does not rule. A bad error is refused later."""
    errors = data.column.to_numpy(float)
    is_valid = np.isfinite(errors) & (errors > 0)
    weights = None if data.weights is None else data.weights[is_valid]
    return float(np.quantile(errors[is_valid], 0.5, weights=weights, method="inverted_cdf")) if is_valid.any() else 1.0


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    levels: tuple[str, ...] | None = None
    """None for a number."""
    shares: tuple[float, ...] = ()
    """Of each level among the fitted rows."""
    mean: float = 0.0
    scale: float = 1.0
    """0 for a constant column, which encodes as 0: nothing can be learned about its other values."""
    missing_share: float = 0.0
    """If positive, being missing is a feature of its own."""
    low: float | None = None
    high: float | None = None
    first: str | None = None
    """The level that the others are compared with."""
    num_rare: int = 0
    """The levels that were left out."""
    format: Format = dataclasses.field(default_factory=Format)
    is_raw: bool = False
    """A number stays in its own units, and a category's indicators are not centred."""
    is_relative: bool = False
    """A time that counts from each group's first row."""

    @classmethod
    def fit(cls, name: str, values: Any, declared: bool, weights: Any = None) -> "Column":
        is_missing = pd.isna(values)
        missing = float(np.average(is_missing, weights=weights)) if is_missing.any() else 0.0
        if not isinstance(values, pd.Categorical):
            if missing:
                values, weights = values[~is_missing], None if weights is None else weights[~is_missing]
            if not len(values):
                return cls(name, scale=0.0)
            mean, low, high = float(np.average(values, weights=weights)), float(values.min()), float(values.max())
            scale = 0.0 if _is_constant(values, low, high) else np.average((values - mean) ** 2, weights=weights) ** 0.5
            return cls(name, None, (), mean, float(scale), missing, low, high)
        names = np.array(list(map(str, values.categories)), object)
        totals = np.bincount(values.codes.astype(int) + 1, weights, len(names) + 1)
        shares, order = totals[1:] / totals.sum(), np.arange(len(names)) if values.ordered else np.argsort(names)
        seen = order if declared else order[shares[order] > 0]
        commonest = seen if declared else seen[np.argsort(-shares[seen], kind="stable")[:MAX_LEVELS]]
        kept = seen[np.isin(seen, commonest)]
        column = cls(name, tuple(names[kept]), tuple(shares[kept].tolist()), missing_share=missing)
        return dataclasses.replace(
            column, first=names[kept.min()] if len(kept) else None, num_rare=len(seen) - len(kept)
        )

    @property
    def feature_names(self) -> list[str]:
        names = [self.name] if self.levels is None else [f"{self.name} = {level}" for level in self.levels]
        return names + ([f"{self.name} is missing"] if self.missing_share > 0 else [])

    @property
    def num_values(self) -> int:
        """Its features, but for that of being missing."""
        return 1 if self.levels is None else len(self.levels)

    @property
    def range(self) -> tuple[float, float]:
        """An encoding of format 1 does not have it, so there two standard deviations stand in."""
        if self.low is None or self.high is None:
            return self.mean - 2 * self.scale, self.mean + 2 * self.scale
        return self.low, self.high

    @property
    def is_date(self) -> bool:
        return self.format.days == "date" and not self.is_relative

    def shown(self, value: float) -> str:
        return dates.as_text(value) if self.is_date else f"{value:g}"

    def codes(self, values: Any) -> np.ndarray:
        """The index of each value among the levels; −1 if it is missing or unseen."""
        values = pd.Categorical(values)
        texts = list(map(spellings.as_text, values.categories))
        return np.array([*spellings.recognised(texts, self.levels or (), exact=self.format.exact), -1])[values.codes]

    def fill(self, values: Any, out: np.ndarray) -> None:
        """Missing and unseen values encode as zeros: the average row."""
        missing = pd.isna(values)
        if self.levels is None and self.is_raw:
            out[:, 0] = np.where(missing, self.mean, values)
        elif self.levels is None:
            out[:, 0] = np.where(missing, 0, np.asarray(values, float) - self.mean) / (self.scale or np.inf)
        else:  # by look-up, with a last row of zeros
            table = np.vstack([np.eye(len(self.levels)) - np.array(self.shares), np.zeros(len(self.levels))])
            raw = np.vstack([np.eye(len(self.levels)), self.shares])
            out[:, : len(self.levels)] = (raw if self.is_raw else table)[self.codes(values)]
        if self.missing_share > 0:
            out[:, -1] = missing - self.missing_share


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Fitted once, on rows that the model may learn from, and stored with the model or prior."""

    columns: tuple[Column, ...]
    """A name comes twice where a table added categories, or variation, to a prior's column."""
    target: Column
    _: dataclasses.KW_ONLY
    role: str | None = None
    extra: Column | None = None
    """The column in that role. It is no input, and ends each encoded row as it is."""
    units: tuple[str, ...] = ()
    reading: Reading = dataclasses.field(default_factory=Reading)
    imputation: Imputation | None = None
    """If the fitted rows had missing inputs."""
    noisy_gaps: tuple[str, ...] = ()
    """The columns whose gaps the fit gave noise of their own. Its noise includes that of any others which it met."""
    typical_weight: float | None = None
    """Of the fitted rows, if they had weights and follow a process in time."""

    @classmethod
    def fit(
        cls, data: Dataset, *, inputs: pd.DataFrame | None = None, scale_target: bool = True, is_raw: bool = False
    ) -> "Encoding":
        """`inputs` replaces the data's own features, for when unlabelled rows are at hand too.

        With `is_raw`, the columns and the target keep their own units, and the columns their order.
        """
        if not isinstance(data, Dataset) or not data.is_table:
            raise InputError(
                "Encoding.fit takes a table from jg.data.read_table or jg.data.load. For a DataFrame or an array, use "
                "jgprior.estimators: Classifier().fit(X, y) encodes it by itself."
            )

        def column(name: str, values: Any, declared: bool, weights: Any = data.weights) -> Column:
            fitted = Column.fit(name, values, declared, weights)
            return dataclasses.replace(fitted, format=data.formats[name]) if name in data.formats else fitted

        features, weights = (data.arrays, data.weights) if inputs is None else (columns_of(inputs), None)
        # In order of name, so that the order of a file's columns changes nothing.
        columns = tuple(column(name, features[name], data.declared, weights) for name in sorted(features))
        if is_raw:
            by_name, scale_target = {each.name: dataclasses.replace(each, is_raw=True) for each in columns}, False
            columns = tuple(map(by_name.__getitem__, features))
        target = column(str(data.target.name), as_array(data.target), True)
        if target.levels is None:
            centre, scale = (target.mean, target.scale or 1.0) if scale_target else (0.0, 1.0)
            if scale_target and data.role == "stderr":  # estimates can agree by chance, far within their errors
                scale = float(np.hypot(target.scale, _typical_error(data)))
            target = dataclasses.replace(target, mean=centre, scale=scale)
        extra = None if data.column is None else column(str(data.column.name), as_array(data.column), True)
        encoding = cls(columns, target, role=data.role, extra=extra, units=data.units, reading=data.reading)
        if encoding.num_features > MAX_FEATURES:
            widest = max(columns, key=lambda column: len(column.feature_names))
            raise InputError(
                f"The table encodes to {encoding.num_features} features; the limit is {MAX_FEATURES}. Drop "
                f"columns with many categories, such as {widest.name!r}."
            )
        return encoding

    def with_imputation(self, data: Dataset, inputs: pd.DataFrame | None = None) -> "Encoding":
        """One that fills a missing input from the row's others, if the rows that it was fitted to lack any."""
        if self.is_raw or not data.imputes or not any(each.missing_share for each in self.columns):
            return self
        features, weights = (data.features, data.weights) if inputs is None else (inputs, None)
        # Chosen by their values, so that the order of the rows changes nothing.
        some = np.argsort(Dataset(features, None).row_hashes, kind="stable")[: imputation.MAX_ROWS]
        features, columns = features.iloc[some], np.full(self.num_features, -1)
        for index, (column, span) in enumerate(self.spans()):
            columns[span][: column.num_values] = index
        weights = np.ones(len(some)) if weights is None else weights[some]
        fitted = Imputation.fit(self.inputs(features), self.missing(columns_of(features)), weights, columns)
        return dataclasses.replace(self, imputation=fitted)

    @functools.cached_property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    @property
    def num_features(self) -> int:
        return len(self.feature_names)

    @property
    def is_raw(self) -> bool:
        return any(column.is_raw for column in self.columns)

    @property
    def has_days(self) -> bool:
        return any(column is not None and column.format.days for column in (*self.columns, self.target, self.extra))

    @property
    def has_settings(self) -> bool:
        """It holds something that only files from version 5 on can."""
        has_zone = any(column.format.zone for column in self.columns)
        return bool(has_zone or self.imputation or self.noisy_gaps or self.typical_weight or self.reading != Reading())

    @property
    def relative(self) -> str | None:
        """The name of the time, if that counts from each group's first row."""
        return next((column.name for column in self.columns if column.is_relative), None)

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.target.levels

    @functools.cached_property
    def by_name(self) -> dict[str, Column]:
        """Each column once, with all that is known of it."""
        known: dict[str, Column] = {}
        for column in self.columns:
            old = known.get(column.name)
            if old is not None and old.levels is not None:
                levels, shares = old.levels + (column.levels or ()), old.shares + column.shares
                column = dataclasses.replace(old, levels=levels, shares=shares)
            known[column.name] = column
        return known

    def features_of(self, names: Collection[str]) -> np.ndarray:
        """True for each feature that comes from one of these columns."""
        return np.array([column.name in names for column in self.columns for _ in column.feature_names], bool)

    def spans(self) -> Iterator[tuple[Column, slice]]:
        start = 0
        for column in self.columns:
            end = start + len(column.feature_names)
            yield column, slice(start, end)
            start = end

    def inputs(self, features: pd.DataFrame, dtype: Any = np.float64) -> np.ndarray:
        """Columns are matched by name; extra ones are ignored."""
        absent = [name for name in self.by_name if name not in features]
        if absent:
            raise InputError(
                f"The table lacks columns that the model uses: {', '.join(map(repr, absent[:20]))}. "
                f"{suggest(absent[0], map(str, features.columns))}"
            )
        if len(features) * self.num_features > MAX_ENTRIES:
            raise InputError(
                f"{len(features):,} rows of {self.num_features} features exceed the limit of {MAX_ENTRIES:,} "
                "entries. Use fewer rows or columns."
            )
        matrix, arrays = np.empty((len(features), self.num_features), dtype), columns_of(features)
        for start in range(0, len(matrix), 2**14):  # a block of rows stays in the cache while its columns fill
            rows = slice(start, start + 2**14)
            for column, span in self.spans():
                column.fill(arrays[column.name][rows], matrix[rows, span])
            if self.imputation is not None:
                self.imputation.fill(matrix[rows], self.missing(arrays, rows))
        return matrix

    @functools.cached_property
    def imputed(self) -> frozenset[str]:
        """The columns whose missing values are filled from the other inputs."""
        features = set(self.imputation.features if self.imputation else ())
        return frozenset(each.name for each, span in self.spans() if features & set(range(span.start, span.stop)))

    @property
    def has_noisy_fills(self) -> bool:
        return not self.imputed.isdisjoint(self.noisy_gaps)

    def adds_noise(self, column: Column) -> bool:
        """Whether a missing value of it does."""
        return column.name in self.noisy_gaps or not column.missing_share

    def with_noisy_gaps(self) -> "Encoding":
        names = [column.name for column in self.columns if column.missing_share and self.imputation]
        return dataclasses.replace(self, noisy_gaps=tuple(dict.fromkeys(names)))

    def with_structural_gaps(self, names: Collection[str]) -> "Encoding":
        """In which a gap in these columns hides no value, so that it is neither filled nor noisy."""
        assert self.imputation is not None
        noisy_gaps = tuple(name for name in self.noisy_gaps if name not in names)
        return dataclasses.replace(
            self, imputation=self.imputation.without(self.features_of(names)), noisy_gaps=noisy_gaps
        )

    def within_groups(self, data: Dataset, groups: np.ndarray) -> "Encoding":
        """For a model with an effect for each group, which takes up whatever error a group's fills have in common."""
        if not self.imputation or not self.imputation.features:
            return self
        rows = np.flatnonzero(groups % (len(groups) // imputation.MAX_ROWS + 1) == 0)[: 4 * imputation.MAX_ROWS]
        some = data.take(rows)
        within = self.imputation.within_groups(self.inputs(some.features), self.missing(some.arrays), groups[rows])
        return dataclasses.replace(self, imputation=within)

    def missing(self, arrays: Mapping[str, Any], rows: slice = slice(None)) -> np.ndarray:
        """True for the features whose values are missing, as [rows, features]."""
        by_column = [pd.isna(arrays[column.name][rows]) for column in self.columns]
        is_missing = np.zeros((len(by_column[0]), self.num_features), bool)
        for (column, span), of_column in zip(self.spans(), by_column, strict=True):
            is_missing[:, span.start : span.start + column.num_values] = of_column[:, None]
        return is_missing

    @functools.cached_property
    def average(self) -> np.ndarray:
        """The features of the average row, which are zeros unless they are raw."""
        average = np.zeros(self.num_features)
        for column, span in self.spans():
            average[span][: len(column.shares) or 1] = np.multiply(column.shares or column.mean, column.is_raw)
        return average

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """Features as they would be if they were not raw."""
        scales = np.ones(self.num_features)
        for column, span in self.spans():
            scales[span][:1] = (column.scale or np.inf) if column.is_raw else 1
        return (x - self.average) / scales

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

    def extras(self, data: Dataset) -> np.ndarray:
        """The likelihood's column, or ones. A standard error is scaled as the target is."""
        if data.column is None:
            return np.ones(len(data))
        return data.column.to_numpy(float) / (self.target.scale if self.role == "stderr" else 1)

    def rows(self, data: Dataset, dtype: Any = np.float64) -> np.ndarray:
        """A model's x."""
        x = self.inputs(data.features, dtype)
        return x if self.role is None else np.column_stack([x, self.extras(data).astype(dtype)])

    def batch(self, data: Dataset, dtype: Any = np.float64) -> tuple[np.ndarray, np.ndarray]:
        return self.rows(data, dtype), self.labels(data.target, dtype)

    def surprises(self, features: pd.DataFrame) -> list[str]:
        """A count of the missing values and unseen categories in each column."""
        notes, arrays = [], columns_of(features)
        for name, column in self.by_name.items():
            values = arrays[name]
            missing = pd.isna(values)
            count = int(missing.sum())
            if count:
                treatment = "as in training" if column.missing_share else "as the column's average"
                treatment = "filled from the other inputs" if name in self.imputed else f"treated {treatment}"
                notes.append(f"Column {name!r} has {count} missing value(s), {treatment}.")
            if column.levels is not None and len(unseen := values[(column.codes(values) < 0) & ~missing]):
                examples = ", ".join(map(repr, pd.unique(unseen)[:5]))
                notes.append(
                    f"Column {name!r} has {len(unseen)} value(s) in unseen categories ({examples}), "
                    "treated as the column's average."
                )
        return notes

    def to_json(self) -> dict[str, Any]:
        without_default = lambda pairs: {key: value for key, value in pairs if key not in _OPTIONAL or value}
        stored = dataclasses.asdict(self, dict_factory=without_default)
        return {key: value for key, value in stored.items() if key != "reading" or self.reading != Reading()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        def column(fields: dict[str, Any]) -> Column:
            levels = None if fields["levels"] is None else tuple(fields["levels"])
            typed: dict[str, Any] = {"levels": levels, "shares": tuple(fields["shares"])}
            typed["format"] = Format(**fields.get("format", {}))
            return Column(**fields | typed)

        extra = column(stored["extra"]) if stored.get("extra") else None
        parts = tuple(map(column, stored["columns"])), column(stored["target"])
        reading = Reading(**stored.get("reading", {}))
        return cls(
            *parts,
            role=stored.get("role"),
            extra=extra,
            units=tuple(stored.get("units", ())),
            reading=dataclasses.replace(reading, missing=None if reading.missing is None else tuple(reading.missing)),
            imputation=Imputation.from_json(stored["imputation"]) if "imputation" in stored else None,
            noisy_gaps=tuple(stored.get("noisy_gaps", ())),
            typical_weight=stored.get("typical_weight"),
        )
