"""UTF-8 with a known separator, split into a grid by PyArrow, which also reads the plainly numeric columns."""

import csv
import dataclasses
import functools
import io
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jgprior.data.cells import SAMPLE_ROWS, Grid, Spelling, count_filled, matches
from jgprior.data.numbers import plain_numbers

_CACHED_BLOCK = 2**20  # fits the processor's cache, but no record may be longer
_LARGE_BLOCK = 2**24
_TOP = re.compile(rb"(?:[^\n]*\n){0,%d}" % (2 * SAMPLE_ROWS))
_NAME = r"^[^\r\n]*\pL[^\r\n]*$"
_CLEAR_FRACTION = r"\d\.(\d{1,2}|\d{4,})$|^-?0\.\d+$"  # 1.234 could be a thousand and more


def split(text: str, delimiter: str, has_quotes: bool) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, quoting=quoting)


def _with_odd_records(columns: list[Any], odd: dict[int, list[str]], delimiter: str) -> Grid:
    """The grid, with each record of another width back in its place."""
    width, total = len(columns), len(columns[0]) + len(odd)
    widths = np.full(total, width)
    if odd:
        widths[list(odd)] = list(map(len, odd.values()))
        is_odd = np.isin(np.arange(total), list(odd))
        order = np.where(is_odd, len(columns[0]) + np.cumsum(is_odd), np.cumsum(~is_odd)) - 1
        for index in range(width):
            replacement = pa.array([cells[index] if index < len(cells) else "" for cells in odd.values()], pa.string())
            columns[index] = pa.chunked_array([*columns[index].chunks, replacement]).take(order)
    overflow = {index: cells[width:] for index, cells in odd.items() if count_filled(cells[width:])}
    return Grid(columns, np.arange(total) + 1, widths, overflow, delimiter)


@dataclasses.dataclass(frozen=True)
class Records:
    content: bytes
    delimiter: str
    width: int
    has_quotes: bool

    def _columns(self, numeric: Collection[int] = (), skipped: int = 0, on_odd_record: Any = None) -> list[Any]:
        types = {str(index): pa.float64() if index in numeric else pa.string() for index in range(self.width)}
        body = self.content.find(b"\n") if skipped else 0
        return pyarrow.csv.read_csv(
            pa.BufferReader(self.content),
            # Threads are faster, but only a single one knows the number of an odd record.
            pyarrow.csv.ReadOptions(
                column_names=list(types),
                skip_rows=skipped,
                use_threads=not on_odd_record,
                block_size=_LARGE_BLOCK if on_odd_record else _CACHED_BLOCK,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.has_quotes and '"',
                newlines_in_values=self.content.find(b'"', body) >= 0,
                ignore_empty_lines=False,
                invalid_row_handler=on_odd_record,
            ),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
        ).columns

    def as_text(self) -> Grid:
        odd: dict[int, str] = {}
        try:
            columns = self._columns()
        except pa.ArrowInvalid:
            columns = self._columns(on_odd_record=lambda row: odd.update({row.number - 1: row.text}) or "skip")
        cells = {index: next(split(text, self.delimiter, self.has_quotes), [""]) for index, text in odd.items()}
        return _with_odd_records(columns, cells, self.delimiter)

    def with_numbers(self) -> Grid:
        """A column that starts with a name and clear decimals is read as numbers. One surprise makes all of it text."""
        first_lines = _TOP.match(self.content)
        if not first_lines or first_lines.end() in (0, len(self.content)):
            return self.as_text()
        try:
            # The last of these records may have been cut short.
            top = [column[:-1] for column in dataclasses.replace(self, content=first_lines[0])._columns()]
            numeric = {index for index, column in enumerate(top) if _starts_plainly(column)}
            if not numeric or any(matches(column[:1], r"[\r\n]").any() for column in top):
                return self.as_text()
            body = self._columns(numeric, skipped=1)
        except pa.ArrowInvalid:
            return self.as_text()
        # NaN stands for a name, which is filled but no number.
        names = [[pa.array([np.nan])] if index in numeric else column[:1].chunks for index, column in enumerate(top)]
        columns = [pa.chunked_array([*name, *column.chunks]) for name, column in zip(names, body, strict=True)]
        spelling = Spelling(top, functools.cache(lambda: self.as_text().columns))
        return _with_odd_records(columns, {}, self.delimiter)._replace(spelling=spelling)


def _starts_plainly(column: Any) -> bool:
    name, below = column[:1], column[1:]
    return (
        bool(matches(name, _NAME).any() and matches(below, _CLEAR_FRACTION).any()) and plain_numbers(below) is not None
    )
