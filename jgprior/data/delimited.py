"""Delimited text as a grid: its separator, which CleverCSV finds, its quotes, and the line of each record."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data.cells import SAMPLE_ROWS, Grid, Layout, check_size, count_filled, loosely, matches
from jgprior.data.records import Records, split
from jgprior.data.text import read_utf8
from jgprior.errors import InputError

_HEAD_BYTES = 2**20
_SNIFFED_CHARACTERS = 8000
_DELIMITERS = ",;\t|"
_LINE_END = r"\r\n|\r|\n"


def _find_delimiter(lines: list[str], expected: Sequence[str]) -> str:
    """The library chooses among the separators that leave the most expected columns whole."""
    wanted, lines = set(map(loosely, expected)), [line for line in lines if line.strip()]
    count_matches = lambda cells: len(wanted & {loosely(cell.strip(' "')) for cell in cells}) * (len(cells) > 1)
    hits = {
        each: max((count_matches(line.split(each)) for line in lines[:50]), default=0) for each in _DELIMITERS + " "
    }
    if len(wanted) == 1 and lines and not any(hits[each] for each in _DELIMITERS) and count_matches([lines[0], ""]):
        return ";"  # one column, whose commas are then decimal
    allowed = [each for each in _DELIMITERS if hits[each] == max(hits[each] for each in _DELIMITERS)]
    if hits[" "] > hits[allowed[0]] or not any(each in line for each in allowed for line in lines):
        is_regular = lines and (hits[" "] or not hits[allowed[0]]) and len({len(_words(x)) for x in lines[-20:]}) == 1
        return " " if is_regular and len(_words(lines[-1])) > 1 else ";"
    if len(allowed) == 1:
        return allowed[0]
    import clevercsv

    sample = "\n".join(lines[: max(3, _SNIFFED_CHARACTERS // max(map(len, lines)))])
    dialect = clevercsv.Detector().detect(sample, delimiters=allowed)
    return dialect.delimiter if dialect and dialect.delimiter in allowed else allowed[0]


def _words(line: str) -> list[str]:
    return re.findall(r'"(?:[^"]|"")*"|\S+', line)


def _check_quotes(path: Path, grid: Grid, spanning: np.ndarray, is_open: bool, layout: Layout) -> None:
    """A stray quotation mark swallows the rows below it, delimiters and all."""
    width, delimiter = len(grid.columns), grid.delimiter or ""
    for index in spanning:
        cells = grid.row(index)
        lines = re.split(_LINE_END, delimiter.join(cells).rstrip("\r\n"))
        like_rows = width > 1 and len(lines) > 1 and all(line.count(delimiter) >= width - 1 for line in lines if line)
        if (like_rows and layout.quotes is None) or (is_open and index == len(grid.lines) - 1):
            position = next(position for position, cell in enumerate(cells) if re.search(_LINE_END, cell))
            raise InputError(
                f"{path}, row {grid.lines[index]}, column {position + 1}: a quoted cell runs on over lines that look "
                "like"
                'rows. If that " is a ditto mark or is never closed, set data.read.quotes=text; if it is one cell, '
                "data.read.quotes=enclose."
            )


def _first_lines(content: bytes) -> list[str]:
    head = content[:_HEAD_BYTES].decode(errors="ignore")  # the cut may fall within a character
    return re.split(_LINE_END, head, maxsplit=SAMPLE_ROWS)[:SAMPLE_ROWS]


def _count_lines(content: bytes, end: bytes = b"\n") -> int:
    """In blocks, so that nothing as large as the text is made."""
    codes = np.frombuffer(content, np.uint8)
    blocks = (codes[start : start + _HEAD_BYTES] for start in range(0, len(codes), _HEAD_BYTES))
    return sum(int(np.count_nonzero(block == ord(end))) for block in blocks) if end in content else 0


def _records(path: Path, content: bytes, delimiter: str, layout: Layout) -> Records:
    if len(delimiter.encode()) != 1:
        raise InputError(f"data.read.delimiter must be one plain character, or `tab`, but got {delimiter!r}.")
    if delimiter == " ":
        lines = re.split(_LINE_END, content.decode().rstrip())
        content = "\n".join(" ".join(_words(line)) for line in lines).encode()
    has_quotes = layout.quotes != "text"
    sample = split("\n".join(_first_lines(content)), delimiter, has_quotes)
    widths = Counter(len(cells) for cells in sample if count_filled(cells))
    # The widest that is common, so that the header and the body both fit.
    width = max((each for each, count in widths.items() if 3 * count >= max(widths.values())), default=1)
    # Counting a text's lines is far cheaper than finding out by parsing that there are too many.
    check_size(path, _count_lines(content) - SAMPLE_ROWS if b'"' not in content else 0, width)
    return Records(content if content.endswith((b"\n", b"\r")) else content + b"\n", delimiter, width, has_quotes)


def _grid(records: Records, layout: Layout) -> Grid:
    last_quote = records.content.rfind(b'"')  # often only the header has any
    if records.has_quotes and records.content.find(f'{records.delimiter} "'.encode(), 0, last_quote + 1) >= 0:
        grid = records.as_text()  # PyArrow takes a quote after a space for text
        return grid._replace(columns=[pc.replace_substring_regex(c, r'^ +"(.*)" *$', r"\1") for c in grid.columns])
    return records.as_text() if layout.header_row == 0 or layout.decimal in ("comma", ",") else records.with_numbers()


def _with_lines(path: Path, grid: Grid, content: bytes, first_line: int, layout: Layout) -> Grid:
    """With the line at which each record starts, given that a quoted cell can hold the ends of lines."""
    quoted = content.rfind(b'"') + 1
    more_than_spaces = re.compile(rb"[^\r\n %s]" % re.escape((grid.delimiter or "").encode()))
    is_open = bool(quoted and more_than_spaces.search(content, quoted))
    breaks = np.zeros(len(grid.lines), int)
    # With as many lines as records, only the last can hold a line's end: that of a quote which is never closed.
    has_more_lines = quoted and any(_count_lines(content, end) > len(breaks) for end in (b"\n", b"\r"))
    first = 0 if has_more_lines else len(breaks) - is_open
    for column in grid.columns:
        if matches(column[first:], r"[\r\n]").any():
            breaks[first:] += pc.count_substring_regex(column[first:], _LINE_END).to_numpy()
    grid = grid._replace(lines=grid.lines + first_line - 1 + np.cumsum(breaks) - breaks)
    is_open = is_open and bool(breaks[-1]) and grid.row(len(breaks) - 1)[-1].endswith(("\n", "\r"))
    _check_quotes(path, grid, np.flatnonzero(breaks), is_open, layout)
    # PyArrow fills an empty line out to a row of empty cells, but only the second kind can be data.
    if len(grid.columns) > 1 and len(empty := np.flatnonzero(matches(grid.columns[0], "^$"))):
        is_blank = np.array([not line for line in content.splitlines()])
        grid.widths[empty[is_blank[grid.lines[empty] - first_line]]] = 0
    return grid


def read_delimited(path: Path, layout: Layout, expected: Sequence[str], notes: list[str]) -> Grid:
    content, encoding = read_utf8(path, layout.encoding)
    if b"\0" in content:
        raise InputError(f"{path} is not text, or its encoding is not known. Save it again as UTF-8.")
    if encoding == "Windows-1252" and not (layout.encoding or content.isascii()):
        notes.append(f"{path.name} is not UTF-8, so it was read as Windows-1252; data.read.encoding changes that.")
    delimiter = {"tab": "\t", "\\t": "\t"}.get(layout.delimiter or "", layout.delimiter)
    declared = re.match(rf'"?sep=(.)"?({_LINE_END})'.encode(), content, re.IGNORECASE)
    if declared:
        delimiter, content = delimiter or declared[1].decode(), content[declared.end() :]
    try:
        records = _records(path, content, delimiter or _find_delimiter(_first_lines(content), expected), layout)
        del content  # it may have been copied
        grid = _grid(records, layout)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f'{path} cannot be split into cells ({error}). Look for a " that is never closed.') from None
    return _with_lines(path, grid, records.content, 1 + bool(declared), layout)
