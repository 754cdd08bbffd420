"""pandas and Polars frames, and arrays, as tables. The types that a frame declares are final."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jgprior.data import dates, meanings
from jgprior.data.cells import match_names, tidy
from jgprior.data.columns import too_large
from jgprior.data.dataset import Format, columns_of
from jgprior.data.encoding import Encoding
from jgprior.data.numbers import listed_numbers
from jgprior.data.spellings import as_text
from jgprior.errors import InputError, suggest


def category_name(value: Any) -> str:
    return tidy(as_text(value))


def as_categories(values: pd.Series) -> pd.Series:
    values = values if isinstance(values.dtype, pd.CategoricalDtype) else values.astype("category")
    names = [category_name(value) for value in values.cat.categories]
    if len(set(names)) == len(names):
        return values.cat.rename_categories(names)
    return pd.Series(np.array([*names, None], object)[values.cat.codes], values.index, "category", values.name)


def holds_numbers(values: pd.Series) -> bool:
    """Of any type, decimals among them. Truth values are categories."""
    if values.dtype == object:
        return pd.api.types.infer_dtype(values) in ("integer", "floating", "mixed-integer-float", "decimal", "empty")
    return pd.api.types.is_any_real_numeric_dtype(values.dtype)


def _typed(values: pd.Series) -> pd.Series:
    if holds_numbers(values):
        return pd.Series(values.to_numpy(float, na_value=np.nan), values.index, name=values.name)
    try:
        return as_categories(values)
    except TypeError as error:
        raise InputError(f"Column {values.name!r} holds neither numbers nor text ({error}). Drop it.") from None


def _days_of(values: pd.Series, known: Format | None) -> dates.Days | None:
    """A categorical stays one, unless the model knows it as days."""
    if values.dtype.kind in "fiub" or (known is None and isinstance(values.dtype, pd.CategoricalDtype)):
        return None
    values = values.astype(object) if isinstance(values.dtype, pd.CategoricalDtype) else values
    days = dates.of_series(values)
    if days is not None or pd.api.types.infer_dtype(values) != "string":
        return days
    text = pa.array(values.mask(values == "").to_numpy(object), pa.string(), from_pandas=True)
    known = known or Format(days=dates.kind_of(text))
    if known.days is None:
        return None
    naming = dates.Naming(
        lambda row: f"In column {values.name!r}, row {row} (from 0), {values.iloc[row]!r:.60}",
        "Correct it, or make the column categorical.",
        "Convert the column first, as in pd.to_datetime(column, dayfirst=True).",
    )
    return dates.of_text(text, known, None, naming)


def with_days(frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Format]]:
    """With its dates and durations as numbers of days, and those columns' formats."""
    formats = {}
    for index in [index for index, dtype in enumerate(frame.dtypes) if dtype.kind not in "fiub"]:
        days = _days_of(frame.iloc[:, index], None)
        if days is not None:
            frame = frame.copy(deep=False)
            frame.isetitem(index, days.values)
            formats[tidy(str(frame.columns[index]))] = days.format
    return frame, formats


def _as_known_days(values: pd.Series, known: Format) -> np.ndarray:
    if values.isna().all() or (known.days == "duration" and holds_numbers(values)):
        return np.full(len(values), np.nan) if values.isna().all() else values.to_numpy(float, na_value=np.nan)
    days = _days_of(values, known)
    if days is None or days.format.days != known.days:
        raise InputError(
            f"Column {values.name!r} held {known.days}s when the model was fitted, but has "
            f"{values.dropna().iloc[0]!r:.60}. Give it {known.days}s."
        )
    return dates.in_known_zone(days, known, f"Column {values.name!r}").values


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Every column as floats or as categories of text."""
    frame = frame.set_axis([tidy(str(name)) for name in frame.columns], axis=1).reset_index(drop=True)
    if frame.columns.has_duplicates:
        raise InputError(f"X has two columns called {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in frame.dtypes):
        return frame.astype(float)
    return pd.DataFrame({name: _typed(values) for name, values in frame.items()}, index=frame.index)


def to_pandas(given: Any) -> Any:
    """A frame or a series of any library as pandas'; None for anything else."""
    if isinstance(given, pd.DataFrame | pd.Series):
        return given
    if isinstance(given, np.ndarray | list | tuple):
        return None
    import narwhals

    wrapped = narwhals.from_native(given, eager_only=True, allow_series=True, pass_through=True)
    return None if wrapped is given else wrapped.to_pandas()


def check_finite(features: pd.DataFrame) -> None:
    for name, values in columns_of(features).items():
        if isinstance(values, np.ndarray) and (row := too_large(values)) is not None:
            raise InputError(f"Column {name!r} is infinite or too large in row {row}. Correct it, or use NaN.")


def usable(frame: pd.DataFrame, declared: set[str], judges: Any) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The features, the identifiers, and a note on each of those."""
    arrays = columns_of(frame)
    reasons = {
        name: meanings.why_useless(name, values[judges]) for name, values in arrays.items() if name not in declared
    }
    useless = [name for name, reason in reasons.items() if reason]
    notes = [f"Column {name!r} is ignored, because {reasons[name]}." for name in useless]
    return (frame.drop(columns=useless), frame[useless], notes) if useless else (frame, frame.iloc[:, :0], notes)


def declared_formats(frame: pd.DataFrame) -> dict[str, Format]:
    return {str(name): Format(exact=True) for name, dtype in frame.dtypes.items() if dtype.kind not in "fiu"}


def _without_codes(frame: pd.DataFrame, codes: Sequence[str]) -> pd.DataFrame:
    """With NaN for each of the codes for a missing value."""
    frame, texts, numbers = frame.copy(deep=False), {code.lower() for code in codes}, listed_numbers(codes)
    for index in range(frame.shape[1]):
        values = frame.iloc[:, index]
        is_code = values.isin(numbers) if holds_numbers(values) else values.astype(str).str.lower().isin(texts)
        frame.isetitem(index, values.mask(is_code))
    return frame


def as_known(frame: pd.DataFrame, encoding: Encoding) -> pd.DataFrame:
    """The frame's columns as a model knows them, matched by name."""
    columns = encoding.by_name
    names = [tidy(str(name)) for name in frame.columns]
    matched = match_names(list(columns), names)
    absent = [name for name, match in matched.items() if match is None]
    if absent:
        raise InputError(
            f"X lacks columns that the model or prior uses: {', '.join(map(repr, absent[:20]))}. "
            f"{suggest(absent[0], names)}"
        )
    used = set(matched.values())
    frame = frame.iloc[:, [index for index, name in enumerate(names) if name in used]]
    frame = _without_codes(frame, encoding.reading.missing) if encoding.reading.missing else frame
    formats = {matched[name]: column.format for name, column in columns.items() if column.format.days}
    for index, name in enumerate(name for name in names if name in used):
        if name in formats:
            frame = frame.copy(deep=False)
            frame.isetitem(index, _as_known_days(frame.iloc[:, index], formats[name]))
    frame = typed(frame)
    frame = frame.rename(columns={match: name for name, match in matched.items()})
    for name, dtype in frame.dtypes.items():
        if columns[name].levels is not None and dtype.kind == "f":
            frame[name] = as_categories(frame[name])
        elif columns[name].levels is None and dtype.kind != "f":
            values = frame[name].astype(object)
            numbers = pd.to_numeric(values.map(lambda text: {"True": 1, "False": 0}.get(text, text)), errors="coerce")
            bad = numbers.isna() & values.notna()
            if bad.any():
                raise InputError(
                    f"Column {name!r} held numbers when the model was fitted, but row {bad.argmax()} has "
                    f"{values[bad].iloc[0]!r}. Convert it to numbers."
                )
            frame[name] = numbers.astype(float)
    return frame
