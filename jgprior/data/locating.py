"""Where the table starts in a grid, and which records below its header cannot be data."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jgprior.data.cells import (
    SAMPLE_ROWS,
    Cells,
    Grid,
    Layout,
    check_size,
    count_filled,
    kept_rows,
    left_out,
    loosely,
    matches,
    tidy,
)
from jgprior.data.numbers import MISSING_NUMBERS
from jgprior.errors import InputError


class Wanted(NamedTuple):
    names: Sequence[str]
    """Columns that help to find the header."""
    units: frozenset[str] | None = None
    """Given when predicting, where every row that could be data stays: the units that the training table had."""


def _is_number(cell: str) -> bool:
    return bool(re.match(r"\W*\d", cell))


def _find_header(sample: list[list[str]], expected: Sequence[str]) -> int:
    """The first row that is about as wide as the body and, if any is, names an expected column."""
    width = len(
        {position for cells in sample[len(sample) // 2 :] for position, cell in enumerate(cells) if cell.strip()}
    )
    wanted = set(map(loosely, expected))
    hits = [len(wanted & set(map(loosely, cells))) * (2 * count_filled(cells) >= width) for cells in sample[:50]]
    if max(hits):
        first = hits.index(max(hits))
        # A title can name the target, but a row of data that does is below a header that is at least as full.
        wider = (
            i for i in range(first + 1, len(hits)) if hits[i] == hits[first] and not any(map(_is_number, sample[i]))
        )
        return max([first, *wider], key=lambda index: (count_filled(sample[index]), -index))
    return next((i for i, cells in enumerate(sample) if count_filled(cells) >= max(width - 1, min(width, 2))), 0)


def _holds_units(body: list[list[str]], known: frozenset[str] | None) -> bool:
    """Is the first row words wherever the rest have numbers, and unlike every row below it?"""
    is_word = lambda cell: cell.strip().lower() not in MISSING_NUMBERS
    if known is not None and body and (words := {tidy(cell) for cell in body[0] if is_word(cell)}):
        return words <= known or all(re.fullmatch(r"[(\[][^\d].*[)\]]", word) for word in words)
    columns = [(cells[0].strip(), cells[1:]) for cells in zip(*body, strict=False)]
    numeric = [top for top, rest in columns if len(rest) > 2 and all(_is_number(c) for c in rest if is_word(c))]
    recurs = any(top in rest for top, rest in columns if is_word(top))
    return sum(map(is_word, numeric)) >= 2 and not any(map(_is_number, numeric)) and not recurs


def _all_rows(columns: list[pa.ChunkedArray], candidates: np.ndarray, patterns: Sequence[str]) -> np.ndarray:
    """Of the candidates, those that match a pattern in every column. Few outlast the first, so this is cheap."""
    is_match = candidates.copy()
    for column, pattern in zip(columns, patterns, strict=False):
        if is_match.any():
            is_match[is_match] = matches(kept_rows(column, is_match), pattern)
    return is_match


def _remarks(grid: Grid, body: np.ndarray, sample: list[list[str]], is_training: bool) -> np.ndarray:
    """Comments and footnotes: words alone in the first cell, where no row of data could have them."""
    width, blank = len(grid.columns), r"^\s*$"
    lone = _all_rows(grid.columns[1:], body, [blank] * width) & ~np.isin(np.arange(len(body)), list(grid.overflow))
    if width < 2 or not lone.any():
        return np.zeros_like(body)
    firsts = [cells[0] for cells in sample if count_filled(cells[1:]) and cells[0].strip()]
    is_out_of_place = (grid.widths == 1) | (bool(firsts) and all(map(_is_number, firsts)))
    is_last = np.cumsum((body & ~lone)[::-1])[::-1] == 0
    comments = _all_rows(grid.columns, lone, [r"^\s*(#|//)([\s\pL]*$|\s)"])
    footnotes = _all_rows(grid.columns, lone & is_last, [r"\pL" if is_training else r"^\s*[*†]|\pL: |(\S+ ){4}"])
    return is_out_of_place & (comments | footnotes)


def _check_widths(path: Path, grid: Grid, body: np.ndarray, header: list[str]) -> None:
    named = max(index + 1 for index, name in enumerate(header) if name)
    wrong = body & ((grid.widths < named) | np.isin(np.arange(len(body)), list(grid.overflow)))
    wrong |= body & ~_all_rows(grid.columns[len(header) :], body, [r"^\s*$"] * len(grid.columns))
    if wrong.any():
        count = grid.widths[wrong.argmax()]
        index = f"no {header[count]!r}" if count < named else f"a cell after {header[named - 1]!r}"
        raise InputError(
            f"{path}, row {grid.lines[wrong.argmax()]} has {count} cells, but the header has {named}: there is "
            f"{index}. Add the missing delimiter, or quote the cell that holds one. If all rows are like it, set "
            "data.read.delimiter."
        )


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """R's write.table names every column but the first."""
    is_wider = bool(rows) and all(len(cells) == len(header) + 1 for cells in rows)
    return is_wider and any(cells[-1].strip() for cells in rows) and len({cells[0] for cells in rows}) == len(rows) > 1


def locate(path: Path, grid: Grid, layout: Layout, wanted: Wanted, notes: list[str]) -> Cells:
    total, width = len(grid.lines), len(grid.columns)
    empty = _all_rows(grid.columns, np.ones(total, bool), [r"^[\s\x{feff}]*$"] * width)
    empty[list(grid.overflow)] = False
    if empty.all():
        raise InputError(f"{path} is empty. It needs a row of column names, then rows of data.")
    indices = np.flatnonzero(~empty)[:SAMPLE_ROWS]
    sample, lines = grid.head(indices), grid.lines[indices].tolist()
    if layout.header_row == 0:
        header, start, last = [f"c{index + 1}" for index in range(len(sample[0]))], 0, -1
    else:
        if layout.header_row is not None and layout.header_row not in lines:
            raise InputError(f"Row {layout.header_row} of {path} is blank or too far down to be its header.")
        start = 1 + (
            _find_header(sample, wanted.names) if layout.header_row is None else lines.index(layout.header_row)
        )
        header, last = list(map(tidy, sample[start - 1])), indices[start - 1]
        if start > 1:
            grid = grid.as_text()  # its names may be numbers
            notes.append(f"{path.name}: the column names are in row {lines[start - 1]}; the rows above were skipped.")
        if grid.delimiter not in (None, ",") and _has_row_names(header, sample[start:]):
            header = ["", *header]
        elif _has_row_names(header, sample[start:]) and all(c[0] == str(i + 1) for i, c in enumerate(sample[start:])):
            header = ["", *header]  # with commas, an unquoted decimal comma looks the same unless the names count up
    units: tuple[str, ...] = ()
    if layout.header_row != 0 and _holds_units(sample[start:], wanted.units):
        notes.append(f"Warning: {path.name}: row {lines[start]} was skipped, as units or a second header.")
        units, last, start = tuple(map(tidy, sample[start])), indices[start], start + 1
    # An empty line is no row; a row of empty cells is one to predict for.
    body = (np.arange(total) > last) & ~(empty & ((grid.widths < min(width, 2)) | (wanted.units is None)))
    literals = [name.replace("\\", r"\E\\\Q") for name in header]
    is_header = [rf"^[\s\x{{feff}}]*\Q{name}\E\s*$" for name in literals]
    repeats = _all_rows(grid.columns, body & (width > 1), is_header)
    skipped = repeats | _remarks(grid, body, sample[start:], wanted.units is None)
    if skipped.any():
        notes.append(left_out(path, grid.lines[skipped], "of comments or repeated column names"))
    body = body & ~skipped
    if not body.any():
        raise InputError(f"{path} has column names but no rows of data.")
    if (body & empty).any():
        notes.append(f"Warning: {(body & empty).sum()} row(s) are empty, from line {grid.lines[body & empty][0]} on.")
    _check_widths(path, grid, body & ~empty, header)
    check_size(path, int(body.sum()), len(header))
    arrays = [kept_rows(column, body) for column in grid.columns[: len(header)]]
    used = [index for index, array in enumerate(arrays) if header[index] or not matches(array, r"^\s*$").all()]
    names = [header[index] or f"Unnamed: {index}" for index in used]
    cells = Cells(path, names, [arrays[index] for index in used], grid.lines[body], notes, grid.delimiter, units=units)
    if grid.spelling is None:
        return cells
    whole, every_line = grid.spelling.whole, grid.lines
    return cells._replace(spell=lambda index, lines: whole()[used[index]].take(np.searchsorted(every_line, lines)))
