"""Values that would mislead a fit or a prediction. Each finding names the cell or the column, and the way out."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from jgprior.data import meanings, spellings
from jgprior.data.dataset import Dataset, as_array
from jgprior.data.encoding import MAX_LEVELS, Column, Encoding

_WILD = 10
"""Times as far from the median as any other value."""
_FAR = 5
"""Standard deviations beyond the range."""
_EDGE = 0.02
"""A share of the range. New rows like the old ones often pass its end by a hair."""


def _wild_row(values: np.ndarray, column: Column) -> int | None:
    # Only a value that makes up much of its column's variance can be wild, and that is cheap to rule out.
    if (
        column.low is None
        or column.high is None
        or max(column.high - column.mean, column.mean - column.low) < 2 * column.scale
    ):
        return None
    present = values[~np.isnan(values)]
    if not len(present):
        return None
    some = np.sort(present[:: len(present) // 1000 + 1])
    distances = np.abs(values - some[len(some) // 2])
    others = distances < np.fmax.reduce(distances) / _WILD
    if np.count_nonzero(others) <= 0.7 * len(present):
        return None
    # At most two such values, as with −999 and 999, beside a column that varies without them.
    if len(np.unique(values[~others & (distances > 0)])) > 2 or len(np.unique(values[others])) < 5:
        return None
    is_apart = np.abs(distances[others]).max() * _WILD < distances[~others & (distances > 0)].min()
    return int(np.nanargmax(distances)) if is_apart else None


def _wild_row_under_a_prior(values: np.ndarray, known: Column) -> int | None:
    """Only a value well outside the range of the prior's data can be."""
    row = _wild_row(values, Column.fit(known.name, values, True))
    low, high = known.range
    return None if row is None or abs(values[row] - (low + high) / 2) <= high - low else row


def in_groups(data: Dataset) -> Iterator[str]:
    return among_labels({} if data.groups is None else pd.Series(data.groups).value_counts().rename(str).to_dict())


def among_labels(counts: Mapping[str, int]) -> Iterator[str]:
    """`counts` has each group's rows."""
    pairs = spellings.look_alikes(counts)
    if pairs:
        listed = "; ".join(f"{a!r} ({counts[a]:,} rows) and {b!r} ({counts[b]:,})" for a, b in pairs[:5])
        yield (
            f"These groups are kept apart, though their labels differ only by case, spaces or a full stop: {listed}. "
            "If they are one group, spell them alike."
        )


def in_training(
    data: Dataset, encoding: Encoding, with_target: bool, known: Encoding | None = None, time: str | None = None
) -> Iterator[str]:
    """`known` is the encoding of any carried prior, whose own data say what is usual."""
    yield from in_groups(data)
    target = {encoding.target.name: as_array(data.target)} if with_target else {}
    encoding, wild_row = (encoding, _wild_row) if known is None else (known, _wild_row_under_a_prior)
    for name, values in (data.arrays | target).items():
        column = encoding.target if name in target else encoding.by_name.get(name)
        if column is None:
            continue
        if column.num_rare and known is None:
            yield (
                f"Column {name!r} has {MAX_LEVELS + column.num_rare} categories. Only the {MAX_LEVELS} commonest are "
                "kept; the others count as unseen. If they are groups, learn a prior across them instead."
            )
        if column.levels is None and (row := wild_row(values, column)) is not None:
            mark = f"set data.read.missing=[{values[row]:g}]" if data.lines is not None else "make it NaN"
            yield (
                f"In {data.locate(row)}, column {name!r} has {values[row]:g}, far beyond all its other values, and "
                f"that cell rules the fit. If it means missing, {mark}; else correct it, or transform the column."
            )
        if (
            name not in target
            and known is None
            and name != time
            and not column.format.days
            and meanings.counts_rows(values)
        ):
            way = f"set data.types.{name}=ignore" if data.lines is not None else "drop it"
            yield f"Column {name!r} counts up by one from row to row, and is used. If it is a serial number, {way}."


def far_values(data: Dataset, encoding: Encoding, *, is_flexible: bool = False) -> Iterator[str]:
    """A line may be followed a good way past the training rows, but a flexible curve may not."""
    for name, column in encoding.by_name.items():
        if column.levels is None and (column.scale or column.low is not None):
            (low, high), values = column.range, data.arrays[name]
            margin = _EDGE * (high - low) if is_flexible else _FAR * column.scale
            margin = margin or 1e-6 * abs(column.mean)
            far = (values < low - margin) | (values > high + margin)
            if not far.any():
                continue
            if not (column.scale or column.is_raw):
                advice = "It was constant there, so is not used."
            elif is_flexible:
                advice = "The flexible curve is unknown there, so those predictions are guesses, with wider intervals."
            else:
                advice = "Do not trust those predictions."
            yield (
                f"Column {name!r} has {far.sum()} value(s) {'far ' * (not is_flexible)}outside the training rows' "
                f"{column.shown(low)} to {column.shown(high)}, such as {column.shown(values[far.argmax()])} in "
                f"{data.locate(far.argmax())}. {advice}"
            )


def shifts(data: Dataset, encoding: Encoding) -> Iterator[str]:
    """Of a new group's columns, against the rows that its prior was learned from."""
    for name, column in encoding.by_name.items():
        if column.levels is None and column.scale and not pd.isna(values := data.arrays[name]).all():
            (low, high), middle = column.range, float(np.nanmedian(values))
            # Smaller units crowd the values against zero, which may be little more than one deviation away.
            is_shrunk = low > 0 and np.nanmax(values) < low / 3 and low > column.scale / 2
            if is_shrunk or not low - 2 * column.scale <= middle <= high + 2 * column.scale:
                yield (
                    f"Column {name!r} has shifted: its values are around {column.shown(middle)}, but the prior's data "
                    f"ran from {column.shown(low)} to {column.shown(high)}. Check that its units are the same, and "
                    "convert it if not; otherwise the prior is being extrapolated, so fit without it too."
                )
