"""The file formats of a table: delimited text, Excel, Parquet and .npz."""

import csv
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jgprior._files import read_arrays
from jgprior.data.cells import (
    SAMPLE_ROWS,
    Cells,
    Layout,
    Record,
    check_size,
    count_filled,
    from_records,
    loosely,
    name_columns,
    tidy,
)
from jgprior.data.text import find_encoding, read_lines
from jgprior.errors import InputError, suggest

MAX_BYTES = 2 * 2**30


def _records(path: Path, lines: Iterable[str], delimiter: str, first: int = 1) -> Iterator[Record]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    ended: list[bool] = []
    lines = itertools.chain(lines, iter(lambda: ended.append(True), None))
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), first
    try:
        for cells in reader:
            # An unclosed quote swallows the rows below it, delimiters and all.
            if (extra := reader.line_num + first - number - 1) and (extra > 20 or (ended and cells[-1].endswith("\n"))):
                raise csv.Error("a quoted cell runs on over the rows below")
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(f'{path}, row {number}: {error}. Look there for a " that is never closed.') from None


def _guess_delimiter(path: Path, lines: list[str]) -> str:
    def regularity(delimiter: str) -> float:
        try:
            widths = Counter(len(cells) for _, cells in _records(path, lines, delimiter) if count_filled(cells))
        except InputError:
            return 0.01
        return max((count for width, count in widths.items() if width > 1), default=0) / max(widths.total(), 1)

    # A decimal comma is as regular as a delimiter, so the comma comes last and must win clearly.
    scores = {delimiter: regularity(delimiter) for delimiter in "\t;|,"}
    if max(scores.values()) < 0.5 and path.suffix.lower() != ".csv" and regularity(" ") > 0.9:
        return " "
    return (
        next(d for d, score in scores.items() if score >= 0.8 * max(scores.values())) if any(scores.values()) else ","
    )


def _from_text(path: Path, layout: Layout, expected: Sequence[str]) -> Cells:
    encoding = find_encoding(path, layout.encoding)
    lines = read_lines(path, encoding)
    head, first = list(itertools.islice(lines, SAMPLE_ROWS)), 1
    delimiter = {"tab": "\t", "\\t": "\t"}.get(layout.delimiter or "", layout.delimiter)
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\n?', head[0], re.IGNORECASE)):
        delimiter, head, first = delimiter or declared[1], head[1:], 2
    delimiter = delimiter or _guess_delimiter(path, head)
    if len(delimiter) != 1:
        raise InputError(f"data.read.delimiter must be one character, or `tab`, but got {delimiter!r}.")
    if path.stat().st_size > 2**26:  # refuse before the slow part
        with path.open("rb") as file:
            count = sum(block.count(b"\n") for block in iter(lambda: file.read(2**24), b""))
        check_size(path, count - SAMPLE_ROWS, head[-1].count(delimiter) + 1)
    cells = from_records(path, _records(path, itertools.chain(head, lines), delimiter, first), layout, expected)
    if encoding == "cp1252" and not layout.encoding:
        cells.notes.append(
            f"{path.name} is not UTF-8, so it was read as Windows-1252; data.read.encoding changes that."
        )
    return cells._replace(delimiter=delimiter)


def _excel_text(value: Any) -> str:
    if isinstance(value, float):  # the exponent marks it as a true number, whatever the decimal mark of text cells
        return str(int(value)) if value.is_integer() else repr(value) + "e0" * ("e" not in repr(value))
    return "" if value is None else str(value)


def _excel_records(path: Path, values: Any, formulas: Any) -> Iterator[Record]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()
    for number, (row, written) in enumerate(zip(values.values, formulas.values, strict=True), start=1):
        for place, (value, formula) in enumerate(zip(row, written, strict=True)):
            if value is None and formula is not None and '""' not in str(formula):
                raise InputError(
                    f"{path}, row {number}, column {place + 1} is a formula with no stored result. Open the file in a "
                    "spreadsheet and save it."
                )
        yield number, list(map(_excel_text, row)) or [""]


def _from_excel(path: Path, layout: Layout, expected: Sequence[str]) -> Cells:
    import openpyxl

    with path.open("rb") as first, path.open("rb") as second:
        values, formulas = (
            openpyxl.load_workbook(file, read_only=True, data_only=file is first) for file in (first, second)
        )
        heads = {
            sheet.title: [cells for _, cells in itertools.islice(_excel_records(path, sheet, sheet), 50)]
            for sheet in values.worksheets
            if sheet.sheet_state == "visible" or sheet.title == layout.sheet
        }
        if layout.sheet is not None and layout.sheet not in heads:
            raise InputError(f"{path} has no sheet {layout.sheet!r}. {suggest(layout.sheet, heads)}")
        filled = [title for title, rows in heads.items() if any(map(count_filled, rows))] or list(heads)[:1]
        wanted = set(map(loosely, expected))
        matching = [
            title
            for title in filled
            if any(wanted & set(map(loosely, cells)) and count_filled(cells) > 1 for cells in heads[title])
        ]
        if len(titles := [layout.sheet] if layout.sheet else matching or filled) != 1:
            raise InputError(
                f"{path} has several sheets that could be the table: {', '.join(titles)}. Choose one with "
                "data.read.sheet=NAME."
            )
        width = max(map(len, heads[titles[0]]), default=0)
        records = (
            (number, cells + [""] * (width - len(cells)))
            for number, cells in _excel_records(path, values[titles[0]], formulas[titles[0]])
        )
        return from_records(path, records, layout, expected)


def _from_typed(path: Path, columns: dict[str, Any]) -> Cells:
    lengths = set(map(len, columns.values()))
    if len(lengths) != 1 or not max(lengths):
        raise InputError(f"{path} is empty, or its columns differ in length. Each needs one entry per row.")
    check_size(path, max(lengths), len(columns))
    return Cells(
        path,
        name_columns(path, list(map(tidy, columns)), list(columns.values())),
        np.arange(max(lengths)) + 1,
        None,
        [],
    )


def _from_parquet(path: Path) -> Cells:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)
    check_size(path, file.metadata.num_rows, file.metadata.num_columns)
    table = file.read()
    kept = [name for name in table.column_names if not name.startswith("__index_level_")]
    return _from_typed(path, name_columns(path, kept, table.select(kept).columns))


def _from_npz(path: Path) -> Cells:
    columns = {}
    for name, array in read_arrays(path).items():
        if array.ndim not in (1, 2):
            raise InputError(f"The array {name!r} in {path} has shape {array.shape}. A table needs one or two axes.")
        matrix = array.reshape(len(array), -1) if array.size else np.empty((0, 1))
        check_size(path, *matrix.shape)
        for place, column in enumerate(matrix.T):
            columns[name if matrix.shape[1] == 1 else f"{name}_{place}"] = pa.chunked_array([pa.array(column)])
    return _from_typed(path, columns)


def read_cells(path: Path, layout: Layout, expected: Sequence[str]) -> Cells:
    """The format is told from the content. `expected` names columns that help to find the header."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 2 GiB. Use a part of it.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0" or magic[:2] == b"\x1f\x8b":
        raise InputError(f"{path} is an old, encrypted or compressed file. Unpack it, or save it as .xlsx or CSV.")
    if magic not in (b"PAR1", b"PK\x03\x04", b"PK\x05\x06"):
        return _from_text(path, layout, expected)
    try:
        if magic == b"PAR1":
            return _from_parquet(path)
        with zipfile.ZipFile(path) as archive:
            names, size = archive.namelist(), sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 2 GiB. Use a part of it.")
        return _from_npz(path) if all(name.endswith(".npy") for name in names) else _from_excel(path, layout, expected)
    except InputError:
        raise
    except (pa.ArrowException, zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is damaged, or is not Parquet, Excel or .npz ({error}). Save it again.") from None
