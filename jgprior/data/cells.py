"""Finding the table in rows of cells: its header, and the titles, comments and totals around it."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jgprior.errors import InputError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 100_000_000
SAMPLE_ROWS = 200
_TOTALS = re.compile(r"(grand |sub-?)?(totals?|totale|sum|summe|gesamt|average|avg|mean)\b.{0,20}", re.IGNORECASE)

Record = tuple[int, list[str]]
"""A row's number in the file, from 1, and its cells."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a user may say about a file. Whatever is None is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None


class Cells(NamedTuple):
    path: Path
    columns: dict[str, pa.ChunkedArray]
    """Text, or numbers where the format has types."""
    rows: np.ndarray
    """The number of each row in the file."""
    delimiter: str | None
    notes: list[str]


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate({0x200B: None, 0xFEFF: None}).split())


def loosely(name: str) -> str:
    """Names that differ only in case, spaces, hyphens or underscores are taken for one."""
    return re.sub(r"[\s_-]", "", tidy(name)).casefold()


def check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{path} is past the limits of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: it has "
            f"{columns:,} columns and {rows:,} rows or more. Use a part of it."
        )


def count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_header(sample: list[Record], expected: Sequence[str]) -> int:
    """The first row that is about as wide as the body and, if any is, names an expected column."""
    width = len({place for _, cells in sample[len(sample) // 2 :] for place, cell in enumerate(cells) if cell.strip()})
    wanted = set(map(loosely, expected))
    hits = [
        len(wanted & set(map(loosely, cells))) if 2 * count_filled(cells) > width else 0 for _, cells in sample[:50]
    ]
    if max(hits):
        return max(range(len(hits)), key=lambda index: (hits[index], count_filled(sample[index][1]), -index))
    return next(
        (index for index, (_, cells) in enumerate(sample) if count_filled(cells) >= max(width - 1, min(width, 2))), 0
    )


def _holds_units(body: list[Record]) -> bool:
    """Is the first row text wherever the rest have numbers, and unlike every row below it?"""
    columns = [(cells[0].strip(), cells[1:]) for cells in zip(*(cells for _, cells in body), strict=False)]
    has_digit = lambda cell: bool(re.match(r"\W*\d", cell))
    numeric = [top for top, rest in columns if len(rest) > 2 and all(has_digit(cell) for cell in rest if cell.strip())]
    recurs = any(top in rest for top, rest in columns if top)
    return sum(map(bool, numeric)) >= 2 and not any(map(has_digit, numeric)) and not recurs


def from_records(path: Path, records: Iterator[Record], layout: Layout, expected: Sequence[str]) -> Cells:
    records = (record for record in records if any(map(str.strip, record[1])))
    sample = list(itertools.islice(records, SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty. It needs a row of column names, then rows of data.")
    if layout.header_row == 0:
        header, start = [f"c{place + 1}" for place in range(len(sample[0][1]))], 0
    else:
        numbers = [number for number, _ in sample]
        if layout.header_row is not None and layout.header_row not in numbers:
            raise InputError(f"Row {layout.header_row} of {path} is blank or too far down to be its header.")
        start = 1 + (_find_header(sample, expected) if layout.header_row is None else numbers.index(layout.header_row))
        header = list(map(tidy, sample[start - 1][1]))
    notes = [f"{path.name}: the column names are in row {sample[start - 1][0]}; the rows above it were skipped."] * (
        start > 1
    )
    if _holds_units(sample[start:]):
        notes.append(f"{path.name}: row {sample[start][0]} was skipped, as units or a second header.")
        start += 1
    rows, chunks, body = [], [], _body(path, itertools.chain(sample[start:], records), header, notes)
    while block := list(itertools.islice(body, max(1, 500_000 // len(header)))):
        rows.append(np.array([number for number, _ in block]))
        check_size(path, sum(map(len, rows)), len(header))
        chunks.append([pa.array(column, pa.string()) for column in zip(*(cells for _, cells in block), strict=True)])
    if not rows:
        raise InputError(f"{path} has column names but no rows of data.")
    columns = [pa.chunked_array(parts) for parts in zip(*chunks, strict=True)]
    return Cells(path, name_columns(path, header, columns), np.concatenate(rows), None, notes)


def _body(path: Path, records: Iterator[Record], header: list[str], notes: list[str]) -> Iterator[Record]:
    width, named = len(header), max(place + 1 for place, name in enumerate(header) if name)
    first = next(place for place, name in enumerate(header) if name)
    skipped: list[int] = []
    held: list[Record] = []  # rows that are data only if more data follows them
    categories: set[str] = set()  # such as "average", where it turned out to be a value
    for number, cells in records:
        lead = cells[0].strip()
        is_lone = width > 2 and bool(lead) and not any(map(str.strip, cells[1:]))
        repeats_header = (
            tidy("".join(cells[first : first + 1])) == header[first]
            and list(map(tidy, cells))[:named] == header[:named]
        )
        if repeats_header or (is_lone and lead.startswith(("#", "//"))):
            skipped.append(number)
        elif (is_lone and (len(cells) == 1 or " " in lead)) or (_TOTALS.fullmatch(lead) and lead not in categories):
            held.append((number, cells))
        else:
            for row in (*held, (number, cells)):
                yield row if len(row[1]) == width else _fitted(path, row, header, named)
            categories.update(row[1][0].strip() for row in held)
            held = []
    if skipped := sorted(skipped + [number for number, _ in held]):
        notes.append(
            f"{path.name}: skipped {len(skipped)} row(s) of comments, totals or repeated names: "
            f"{', '.join(map(str, skipped[:10]))}."
        )


def _fitted(path: Path, record: Record, header: list[str], named: int) -> Record:
    number, cells = record
    if len(cells) < named or count_filled(cells[len(header) :]):
        place = f"no {header[len(cells)]!r}" if len(cells) < named else f"a cell after {header[named - 1]!r}"
        raise InputError(
            f"{path}, row {number} has {len(cells)} cells, but the header has {named}: there is {place}. Add the "
            "missing delimiter, or quote the cell that holds one. If all rows are like it, set data.read.delimiter."
        )
    return number, (cells + [""] * len(header))[: len(header)]


def name_columns(path: Path, header: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
    named = {}
    for place, (name, column) in enumerate(zip(header, columns, strict=True)):
        if name in named:
            raise InputError(f"{path} has two columns called {name!r}; the second is column {place + 1}. Rename one.")
        if name or any(cell.strip() for cell in column.unique().cast(pa.string()).drop_null().to_pylist()):
            named[name or f"Unnamed: {place}"] = column
    return named
