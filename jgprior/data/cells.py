"""A file's cells, before and after the table among them has been found."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.errors import InputError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 100_000_000
SAMPLE_ROWS = 200


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a user may say about a file. Whatever is None is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None
    quotes: str | None = None
    """`text`: a quotation mark is an ordinary character. `enclose`: quotes hold one cell, whatever is in them."""
    dates: str | None = None
    """The order of day, month and year, such as `dmy`. With `text`, dates and durations are words like any others."""


class Spelling(NamedTuple):
    """The text of a grid in which some columns were read as numbers."""

    top: list[Any]
    """Every column's first cells."""
    whole: Callable[[], list[Any]]
    """Every column, at the price of parsing once more."""


class Grid(NamedTuple):
    """Every record of a text file or a sheet."""

    columns: list[Any]
    """Text. With a `spelling`, some are numbers instead, which are null where the cell is empty."""
    lines: np.ndarray
    """Where each record starts in the file, from 1."""
    widths: np.ndarray
    """The cells that each record really had."""
    overflow: dict[int, list[str]]
    """Filled cells beyond the last column, by record."""
    delimiter: str | None = None
    spelling: Spelling | None = None

    def as_text(self) -> "Grid":
        return self._replace(columns=self.spelling.whole(), spelling=None) if self.spelling else self

    def _text(self, records: int) -> list[Any]:
        return self.spelling.top if self.spelling and records <= len(self.spelling.top[0]) else self.as_text().columns

    def row(self, index: int) -> list[str]:
        cells = [column[index].as_py() for column in self._text(index + 1)[: self.widths[index]]]
        return cells + self.overflow.get(index, [])

    def head(self, indices: np.ndarray) -> list[list[str]]:
        first = int(indices.max(initial=0)) + 1
        rows = list(zip(*(column[:first].to_pylist() for column in self._text(first)), strict=True))
        return [list(rows[i][: self.widths[i]]) + self.overflow.get(i, []) for i in indices]


class Cells(NamedTuple):
    """The table: its named columns, and the line of each row."""

    path: Path
    names: list[str]
    arrays: list[Any]
    """Text or plain numbers; or, where `is_typed`, whatever the format declares."""
    rows: np.ndarray
    notes: list[str]
    delimiter: str | None = None
    is_typed: bool = False
    units: tuple[str, ...] = ()
    """The cells of a second header row."""
    spell: Callable[[int, np.ndarray], Any] | None = None
    """From the index of a column of plain numbers and some lines, the cells as they were written."""

    def _index(self, name: str) -> int:
        first, *others = (index for index, each in enumerate(self.names) if each == name)
        if others:
            raise InputError(
                f"{self.path} has two columns called {name!r}; the second is column {others[0] + 1}. Rename one."
            )
        return first

    def column(self, name: str) -> Any:
        return self.arrays[self._index(name)]

    def as_written(self, name: str) -> Any:
        """1.10 and 1.1 are one number, but two labels."""
        column = self.column(name)
        return self.spell(self._index(name), self.rows) if self.spell and is_numbers(column) else column

    def where(self, name: str, index: Any) -> str:
        text = str(self.as_written(name)[int(index)].as_py())
        return f"{self.path}, row {self.rows[index]}, column {name!r}: {text[:60]!r}"

    def without(self, dropped: np.ndarray, reason: str) -> "Cells":
        if not dropped.any():
            return self
        self.notes.append(left_out(self.path, self.rows[dropped], reason))
        return self._replace(arrays=[kept_rows(array, ~dropped) for array in self.arrays], rows=self.rows[~dropped])


def left_out(path: Path, lines: Any, reason: str) -> str:
    runs = np.split(lines, np.flatnonzero(np.diff(lines) != 1) + 1)
    listed = [", ".join(map(str, run)) if len(run) < 4 else f"{run[0]}–{run[-1]}" for run in runs[:100]]
    more = f", and {sum(map(len, runs[100:])):,} more" if len(runs) > 100 else ""
    return f"Warning: {path.name}: left out {len(lines):,} row(s) {reason}: line(s) {', '.join(listed)}{more}."


def kept_rows(array: Any, kept: np.ndarray) -> Any:
    """Without a copy, if they are one run."""
    first, count = int(kept.argmax()), int(kept.sum())
    return array[first : first + count] if kept[first : first + count].all() else array.filter(pa.array(kept))


def is_numbers(column: Any) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)


def matches(text: Any, pattern: str) -> np.ndarray:
    """The patterns seek words and blanks, so of a column of numbers only the empty cells can match."""
    if is_numbers(text):
        return text.is_null().to_numpy(zero_copy_only=False) & matches(pa.array([""]), pattern)
    return pc.fill_null(pc.match_substring_regex(text, pattern), False).to_numpy(zero_copy_only=False)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate({0x200B: None, 0xFEFF: None}).split())


def loosely(name: str) -> str:
    """Names that differ only in case, spaces, hyphens or underscores are taken for one."""
    return re.sub(r"[\s_-]", "", tidy(name)).casefold()


def match_names(wanted: Sequence[str], available: Sequence[str]) -> dict[str, str | None]:
    """Each wanted name itself, or else the one spare name that is loosely the same."""
    present, near = set(available), dict[str, set[str]]()
    for name in present - set(wanted):
        near.setdefault(loosely(name), set()).add(name)
    only = lambda candidates: next(iter(candidates)) if len(candidates) == 1 else None
    return {name: name if name in present else only(near.get(loosely(name), ())) for name in wanted}


def check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{path} is past the limits of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: it has "
            f"{columns:,} columns and {rows:,} rows or more. Use a part of it."
        )


def count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
