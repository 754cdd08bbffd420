"""Delimited text as a grid. CleverCSV finds the separator, and PyArrow splits the cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jgprior.data.cells import SAMPLE_ROWS, Grid, Layout, check_size, count_filled, loosely, matches
from jgprior.data.text import read_text
from jgprior.errors import InputError

_HEAD_CHARACTERS = 2**20
_SNIFFED_CHARACTERS = 8000
_DELIMITERS = ",;\t|"
_LINE_END = r"\r\n|\r|\n"


def _split(text: str, delimiter: str, layout: Layout) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_NONE if layout.quotes == "text" else csv.QUOTE_MINIMAL
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, quoting=quoting)


def _find_delimiter(lines: list[str], expected: Sequence[str]) -> str:
    """The library chooses among the separators that leave the most expected columns whole."""
    import clevercsv

    wanted, lines = set(map(loosely, expected)), [line for line in lines if line.strip()]
    found = lambda cells: len(wanted & {loosely(cell.strip(' "')) for cell in cells}) * (len(cells) > 1)
    hits = {each: max((found(line.split(each)) for line in lines[:50]), default=0) for each in _DELIMITERS + " "}
    if len(wanted) == 1 and lines and not any(hits[each] for each in _DELIMITERS) and found([lines[0], ""]):
        return ";"  # one column, whose commas are then decimal
    allowed = [each for each in _DELIMITERS if hits[each] == max(hits[each] for each in _DELIMITERS)]
    if hits[" "] > hits[allowed[0]] or not any(each in line for each in allowed for line in lines):
        is_regular = lines and (hits[" "] or not hits[allowed[0]]) and len({len(_words(x)) for x in lines[-20:]}) == 1
        return " " if is_regular and len(_words(lines[-1])) > 1 else ";"
    if len(allowed) == 1:
        return allowed[0]
    sample = "\n".join(lines[: max(3, _SNIFFED_CHARACTERS // max(map(len, lines)))])
    dialect = clevercsv.Detector().detect(sample, delimiters=allowed)
    return dialect.delimiter if dialect and dialect.delimiter in allowed else allowed[0]


def _words(line: str) -> list[str]:
    return re.findall(r'"(?:[^"]|"")*"|\S+', line)


def _parse(content: bytes, delimiter: str, width: int, layout: Layout) -> tuple[list[Any], dict[int, list[str]]]:
    """The records that have `width` cells, by column; and the others, by their place among all records."""
    odd: dict[int, str] = {}
    names = list(map(str, range(width)))

    def read(on_odd_record: Any) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # Threads are faster, but only a single one knows the number of an odd record.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=not on_odd_record, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=layout.quotes != "text" and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_odd_record,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    try:
        table = read(None)
    except pa.ArrowInvalid:
        table = read(lambda row: odd.update({row.number - 1: row.text}) or "skip")
    return table.columns, {place: next(_split(text, delimiter, layout), [""]) for place, text in odd.items()}


def with_odd_records(columns: list[Any], odd: dict[int, list[str]]) -> Grid:
    """The grid, with each record of another width back in its place."""
    width, total = len(columns), len(columns[0]) + len(odd)
    widths = np.full(total, width)
    if odd:
        widths[list(odd)] = list(map(len, odd.values()))
        is_odd = np.isin(np.arange(total), list(odd))
        order = np.where(is_odd, len(columns[0]) + np.cumsum(is_odd), np.cumsum(~is_odd)) - 1
        for place in range(width):
            own = pa.array([cells[place] if place < len(cells) else "" for cells in odd.values()], pa.string())
            columns[place] = pa.chunked_array([*columns[place].chunks, own]).take(order)
    overflow = {place: cells[width:] for place, cells in odd.items() if count_filled(cells[width:])}
    return Grid(columns, np.arange(total) + 1, widths, overflow)


def _check_quotes(path: Path, grid: Grid, spanning: np.ndarray, is_open: bool, layout: Layout) -> None:
    """A stray quotation mark swallows the rows below it, delimiters and all."""
    width, delimiter = len(grid.columns), grid.delimiter or ""
    for index in spanning:
        cells = grid.row(index)
        lines = re.split(_LINE_END, delimiter.join(cells).rstrip("\r\n"))
        like_rows = width > 1 and len(lines) > 1 and all(line.count(delimiter) >= width - 1 for line in lines if line)
        if (like_rows and layout.quotes is None) or (is_open and index == len(grid.lines) - 1):
            place = next(place for place, cell in enumerate(cells) if re.search(_LINE_END, cell))
            raise InputError(
                f"{path}, row {grid.lines[index]}, column {place + 1}: a quoted cell runs on over lines that look like "
                'rows. If that " is a ditto mark or is never closed, set data.read.quotes=text; if it is one cell, '
                "data.read.quotes=enclose."
            )


def read_delimited(path: Path, layout: Layout, expected: Sequence[str], notes: list[str]) -> Grid:
    text, encoding = read_text(path, layout.encoding)
    if "\0" in text:
        raise InputError(f"{path} is not text, or its encoding is not known. Save it again as UTF-8.")
    if encoding == "Windows-1252" and not (layout.encoding or text.isascii()):
        notes.append(f"{path.name} is not UTF-8, so it was read as Windows-1252; data.read.encoding changes that.")
    delimiter = {"tab": "\t", "\\t": "\t"}.get(layout.delimiter or "", layout.delimiter)
    if declared := re.match(rf'"?sep=(.)"?({_LINE_END})', text, re.IGNORECASE):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    lines = re.split(_LINE_END, text[:_HEAD_CHARACTERS], maxsplit=SAMPLE_ROWS)[:SAMPLE_ROWS]
    delimiter = delimiter or _find_delimiter(lines, expected)
    if len(delimiter.encode()) != 1:
        raise InputError(f"data.read.delimiter must be one plain character, or `tab`, but got {delimiter!r}.")
    if delimiter == " ":
        text = "\n".join(" ".join(_words(line)) for line in re.split(_LINE_END, text.rstrip()))
        lines = text.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    try:
        widths = Counter(len(cells) for cells in _split("\n".join(lines), delimiter, layout) if count_filled(cells))
        # The widest that is common, so that the header and the body both fit.
        width = max((each for each, count in widths.items() if 3 * count >= max(widths.values())), default=1)
        # Counting a text's lines is far cheaper than finding out by parsing that there are too many.
        check_size(path, text.count("\n") - SAMPLE_ROWS if '"' not in text else 0, width)
        quoted = text.rfind('"') + 1  # often only the header is
        is_padded = text.find(f'{delimiter} "', 0, quoted) >= 0
        is_open = bool(quoted and re.compile(rf"[^\r\n {re.escape(delimiter)}]").search(text, quoted))
        content = (text if text.endswith(("\n", "\r")) else text + "\n").encode()
        del text
        grid = with_odd_records(*_parse(content, delimiter, width, layout))._replace(delimiter=delimiter)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f'{path} cannot be split into cells ({error}). Look for a " that is never closed.') from None
    if is_padded and layout.quotes != "text":  # PyArrow takes a quote after a space for text
        grid = grid._replace(columns=[pc.replace_substring_regex(c, r'^ +"(.*)" *$', r"\1") for c in grid.columns])
    breaks = np.zeros(len(grid.lines), int)
    # With as many lines as records, only the last can hold a line's end: that of a quote which is never closed.
    has_more_lines = quoted and any(end in content and content.count(end) > len(breaks) for end in (b"\n", b"\r"))
    first = 0 if has_more_lines else len(breaks) - is_open
    for column in grid.columns:
        if matches(column[first:], r"[\r\n]").any():
            breaks[first:] += pc.count_substring_regex(column[first:], _LINE_END).to_numpy()
    grid = grid._replace(lines=grid.lines + bool(declared) + np.cumsum(breaks) - breaks)
    is_open = is_open and bool(breaks[-1]) and grid.row(len(breaks) - 1)[-1].endswith(("\n", "\r"))
    _check_quotes(path, grid, np.flatnonzero(breaks), is_open, layout)
    # PyArrow fills an empty line out to a row of empty cells, but only the second kind can be data.
    if width > 1 and len(empty := np.flatnonzero(pc.binary_length(grid.columns[0]).to_numpy() == 0)):
        is_blank = np.array([not line for line in content.splitlines()])
        grid.widths[empty[is_blank[grid.lines[empty] - 1 - bool(declared)]]] = 0
    return grid
