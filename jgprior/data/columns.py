"""From a column of cells to numbers or categories. What could be read two ways is refused, by row."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data import dates, spellings
from jgprior.data.cells import Cells, Layout, is_numbers, matches, tidy
from jgprior.data.dataset import Format
from jgprior.data.numbers import MISSING, MISSING_NUMBERS, NumberScan, listed_numbers, plain_numbers
from jgprior.errors import InputError

MAX_NUMBER = 1e150
_MARKS = {"point": ".", "comma": ","}
_UNKNOWN = Format()


def too_large(values: np.ndarray) -> int | None:
    """The first row whose number is infinite or would overflow, if there is one."""
    if max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)) <= MAX_NUMBER:
        return None
    return int((np.abs(values) > MAX_NUMBER).argmax())


class ColumnReader:
    """`formats` collects how each column was read."""

    def __init__(self, cells: Cells, layout: Layout) -> None:
        self.cells, self.layout = cells, layout
        self.formats: dict[str, Format] = {}
        # One column at a time, because each holds a copy of its cells.
        self.scan = functools.lru_cache(1)(lambda name: NumberScan.of(self._text(name), self._missing(MISSING_NUMBERS)))
        self._plain = functools.lru_cache(1)(self._read_plainly)

    def _missing(self, defaults: Sequence[str]) -> list[str]:
        return list(defaults) if self.layout.missing is None else ["", *(text.lower() for text in self.layout.missing)]

    def _text(self, name: str) -> Any:
        column = self.cells.column(name)
        if dates.is_temporal(column):  # as a frame's own labels are spelled
            texts = column.to_pandas().map(str, na_action="ignore").astype(object)
            return pa.chunked_array([pa.array(texts, pa.string(), from_pandas=True)])
        try:
            return self.cells.as_written(name).cast(pa.string())
        except pa.ArrowException:
            kind = self.cells.column(name).type
            raise InputError(
                f"Column {name!r} of {self.cells.path} holds {kind}, not numbers or text. Set data.types.{name}=ignore."
            ) from None

    def _read_plainly(self, name: str) -> np.ndarray | None:
        column = self.cells.column(name)
        if dates.is_temporal(column):
            return None
        if is_numbers(column):
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        # Arrow would take 1.234 for a decimal, so it serves only where some cell shows that it is one.
        text = self._text(name)
        if _MARKS.get(self.layout.decimal or "", self.layout.decimal) == "," or (parsed := plain_numbers(text)) is None:
            return None
        is_clear = matches(text[:1000], r"\.(\d{0,2}|\d{4,})$|^-?0\.").any() or not matches(text, r"\.").any()
        return parsed if is_clear else None

    def _filled(self, name: str, rows: Any = slice(None)) -> Any:
        """As text, with nulls for what is missing."""
        text = self._text(name).combine_chunks()
        text = text[rows] if isinstance(rows, slice) else text.take(rows)
        missing = pa.array(self._missing(MISSING_NUMBERS))
        return pc.if_else(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), missing), None, text)

    def kind_of_days(self, name: str, rows: Any = slice(None)) -> Any:
        """ "date", "duration" or None, judged by these rows alone."""
        column = self.cells.column(name)
        if self.layout.dates == "text" or self.is_declared(name) or self._plain(name) is not None:
            return None
        typed = dates.of_arrow(column[:1])
        if typed is not None:
            return typed.format.days
        return dates.kind_of(self._filled(name, rows))

    def days(self, name: str, known: Format) -> pd.Series:
        """`known` says whether they are dates or durations."""
        naming = dates.Naming(
            lambda row: self.cells.where(name, row),
            f"Correct it, list it in data.read.missing=[...], or set data.types.{name}=category or =ignore.",
            "Say which, with data.read.dates=dmy, mdy or ymd.",
        )
        days = dates.of_arrow(self.cells.column(name))
        if days is None or days.format.days != known.days:
            days = dates.of_text(self._filled(name), known, self.layout.dates, naming)
        days = dates.in_known_zone(days, known, f"Column {name!r} of {self.cells.path}")
        self.formats[name] = days.format
        return pd.Series(days.values, name=name)

    def amounts(self, name: str) -> pd.Series:
        """Numbers, or durations in days."""
        return self.days(name, Format(days="duration")) if self.kind_of_days(name) == "duration" else self.numbers(name)

    def is_declared(self, name: str) -> bool:
        return pa.types.is_dictionary(self.cells.column(name).type)

    def is_missing(self, name: str) -> np.ndarray:
        if self.looks_numeric(name):
            plain = self._plain(name)
            if plain is not None:
                return np.isnan(plain) | np.isin(plain, listed_numbers(self.layout.missing))
            scan = self.scan(name)
            return ~scan.present[scan.codes] | np.isin(scan.values("."), listed_numbers(self.layout.missing))
        return self.categories(name, exact=True).isna().to_numpy()

    def looks_numeric(self, name: str, rows: Any = slice(None)) -> bool:
        """Judged by these rows alone."""
        is_read = is_numbers(self.cells.column(name))
        if is_read or self.cells.is_typed:
            return is_read
        plain = self._plain(name)
        if plain is None:
            return self._is_mostly_numbers(name, rows) and not self._has_codes(name, rows)
        may_be_whole = (np.trunc(plain[:100]) == plain[:100]).all() or np.isnan(plain[:100]).any()
        return not (may_be_whole and self._has_codes(name, rows))

    def _has_codes(self, name: str, rows: Any) -> bool:
        """Such as the postcode 02134."""
        cells = self._text(name)
        return bool(matches(cells, r"^\s*0\d+\s*$")[rows].any()) and not matches(cells, r"\d[.,]\d")[rows].any()

    def _is_mostly_numbers(self, name: str, rows: Any) -> bool:
        scan = self.scan(name)
        codes = scan.codes[rows]
        is_list = self.cells.delimiter != ";" and scan.may_be_lists and "," not in self._marks_elsewhere
        return 2 * scan.numeric[codes].sum() >= scan.present[codes].sum() and (bool(self.layout.decimal) or not is_list)

    @functools.cached_property
    def _marks_elsewhere(self) -> set[str]:
        columns = [] if self.cells.is_typed else self.cells.arrays
        marks = {"." for column in columns if is_numbers(column)}
        for column in itertools.filterfalse(is_numbers, columns):
            scan = NumberScan.of(column[:10_000], self._missing(MISSING_NUMBERS))
            if (scan.numeric | ~scan.present).mean() >= 0.5 and not scan.may_be_lists:
                marks |= scan.evidence
        return marks

    def _decimal_mark(self, name: str, scan: NumberScan, known: Format) -> str | None:
        """None if no cell depends on it."""
        if self.layout.decimal:
            return _MARKS.get(self.layout.decimal, self.layout.decimal)
        if scan.evidence:
            return max(scan.fits, key=lambda mark: scan.count(scan.fits[mark]))
        if not scan.ambiguous.any():
            return None
        has_commas = bool(matches(scan.text, ",")[scan.ambiguous].any())
        usual = {"."} if self.cells.delimiter != ";" and not has_commas else set()
        votes = self._marks_elsewhere | (usual if self.cells.delimiter == "," else set())
        votes = (votes | {known.decimal or ""}) - {""} or usual
        if len(votes) == 1:
            return votes.pop()
        raise InputError(
            f"{self.cells.where(name, scan.first_row(scan.ambiguous))} could have a decimal mark or a thousands mark. "
            "Say which is the decimal mark: data.read.decimal=point or data.read.decimal=comma."
        )

    def _unit(self, name: str, scan: NumberScan) -> str:
        units = set(scan.units[scan.present])
        if "%" in units and len(units) > 1:
            where = self.cells.where(name, scan.first_row(scan.present & (scan.units != "%")))
            raise InputError(f"{where} has no %, but other cells do. Write them all one way.")
        signs = sorted(units - {""})
        if len(signs) > 1:
            raise InputError(
                f"{self.cells.where(name, scan.first_row(scan.units == signs[1]))} is in {signs[1]}, but other "
                f"cells are in {signs[0]}. Convert them to one currency, or set data.types.{name}=category or =ignore."
            )
        return str(signs[0]) if signs else ""

    def _parsed(self, name: str, known: Format) -> tuple[np.ndarray, Format]:
        plain = self._plain(name)
        if plain is not None:
            has_point = not self.cells.is_typed and bool((np.modf(plain[:1000])[0] != 0).any())
            return plain, Format("." if has_point else None, None if self.cells.is_typed else "")
        scan = self.scan(name)
        mark = self._decimal_mark(name, scan, known)
        values, bad = scan.values(mark or "."), scan.present & ~scan.fits[mark or "."]
        if bad.any():
            truths = pc.utf8_lower(scan.text).filter(scan.present).to_pylist()
            if set(truths) <= {"true", "false"}:
                values = np.full(len(scan.present), np.nan)
                values[scan.present] = np.equal(truths, "true")
                return values[scan.codes], _UNKNOWN
            other = " with this column's decimal mark" if scan.numeric[scan.codes[scan.first_row(bad)]] else ""
            raise InputError(
                f"{self.cells.where(name, scan.first_row(bad))} is not a number{other} ({scan.count(bad)} such "
                f"cell(s)). Correct it, list it in data.read.missing=[...], or set data.types.{name}=category or "
                "=ignore."
            )
        return values, Format(mark, self._unit(name, scan))

    def numbers(self, name: str, known: Format = _UNKNOWN) -> pd.Series:
        """`known` is how the model's own table had them."""
        if known.days:
            return self.days(name, known)
        values, parsed_format = self._parsed(name, known)
        units = {known.unit, parsed_format.unit}
        if None not in units and len(units) > 1 and ("%" in units or "" not in units) and not np.isnan(values).all():
            raise InputError(
                f"{self.cells.where(name, np.isnan(values).argmin())} has {parsed_format.unit or 'no unit'}, but the "
                f"model's own table had {known.unit or 'none'} there. Write them as that table did."
            )
        row = too_large(values)
        if row is not None:
            where = self.cells.where(name, row)
            raise InputError(f"{where} is infinite or too large. Correct it, or leave it empty.")
        self.formats[name] = parsed_format
        codes = listed_numbers(self.layout.missing)
        return pd.Series(np.where(np.isin(values, codes), np.nan, values) if codes else values, name=name, copy=False)

    def categories(self, name: str, known: Sequence[str] = (), *, exact: bool = False) -> pd.Series:
        """Unless `exact` or typed, words that differ only in case are one category."""
        column, exact = self.cells.column(name), exact or self.cells.is_typed
        is_ordered = self.is_declared(name) and pa.types.is_string(column.type.value_type)
        if is_ordered:
            encoded = column.unify_dictionaries().combine_chunks()
        else:
            encoded = self._text(name).combine_chunks().dictionary_encode()
        indices = pc.fill_null(encoded.indices, -1).to_numpy().astype(int)
        missing = self._missing([""] if self.cells.is_typed else MISSING)
        texts = [tidy(text) for text in encoded.dictionary.to_pylist()]
        texts = [text if text in known else spellings.whole(_without_exponent(text)) for text in texts]
        counts: Counter[str] = Counter()
        for text, count in zip(texts, np.bincount(indices + 1, minlength=len(texts) + 1)[1:], strict=True):
            counts[text] += count
        spelling = {text: text for text in counts} if exact or known else spellings.merged(counts)
        strays = [f"{text!r} as {chosen!r}" for text, chosen in spelling.items() if text != chosen]
        if strays:
            self.cells.notes.append(
                f"In {name!r}, read {', '.join(strays[:5])}. To keep them apart, set data.types.{name}=category."
            )
        labels = [None if text.lower() in missing and text not in known else spelling[text] for text in texts]
        present = [label for label in dict.fromkeys(labels) if label is not None]
        levels = pd.Index(present if is_ordered else sorted(present), dtype=object)
        codes = np.append(levels.get_indexer(pd.Index(labels, dtype=object)), -1)[indices]
        self.formats[name] = dataclasses.replace(_UNKNOWN, exact=exact)
        return pd.Series(pd.Categorical.from_codes(codes, levels, is_ordered and column.type.ordered), name=name)


def _without_exponent(text: str) -> str:
    """Excel's true numbers carry the mark e0."""
    return (
        text[:-2]
        if text.endswith("e0") and text[:-2].lstrip("-").replace(".", "", 1).isdigit() and "." in text
        else text
    )
