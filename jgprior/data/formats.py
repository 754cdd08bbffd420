"""The file formats of a table: delimited text, Excel, Parquet and .npz."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jgprior._files import read_arrays
from jgprior.data.cells import Cells, Grid, Layout, check_size, count_filled, loosely, tidy
from jgprior.data.delimited import read_delimited
from jgprior.data.locating import Wanted, locate
from jgprior.errors import InputError, suggest

MAX_BYTES = 2 * 2**30


def _excel_text(cell: Any) -> str:
    """As the sheet would be saved to CSV, but with every digit."""
    value, style = cell.value, str(cell.number_format)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).removesuffix(" 00:00:00")
    if style.startswith("00") and set(style) == {"0"} and value == int(value):
        return str(int(value)).zfill(len(style))
    unit = next((sign for sign in "%€£¥$" if sign in style.replace("[$", "")), "")
    number = float(f"{100 * value:.15g}") if unit == "%" else value
    # The exponent marks it as a true number, whatever the decimal mark of text cells.
    return (
        str(int(number)) if number == int(number) else repr(number) + ("e0" if "e" not in repr(number) else "")
    ) + unit


def _excel_records(path: Path, values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()
    for number, (row, written) in enumerate(zip(values.rows, formulas.values, strict=True), start=1):
        check_size(path, number, len(row))
        for index, (cell, formula) in enumerate(zip(row, written, strict=True)):
            if cell.value is None and formula is not None and '""' not in str(formula):
                raise InputError(
                    f"{path}, row {number}, column {index + 1} is a formula with no stored result. Open the file in a "
                    "spreadsheet and save it."
                )
        yield list(map(_excel_text, row))


def _from_excel(path: Path, layout: Layout, expected: Sequence[str]) -> Grid:
    import openpyxl

    with path.open("rb") as first, path.open("rb") as second:
        values, formulas = (
            openpyxl.load_workbook(file, read_only=True, data_only=file is first) for file in (first, second)
        )
        heads = {
            sheet.title: list(itertools.islice(_excel_records(path, sheet, sheet), 50))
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
        titles = [layout.sheet] if layout.sheet else matching or filled
        if len(titles) != 1:
            raise InputError(
                f"{path} has several sheets that could be the table: {', '.join(titles)}. Choose one with "
                "data.read.sheet=NAME."
            )
        records = list(_excel_records(path, values[titles[0]], formulas[titles[0]]))
    while records and not count_filled(records[-1]):  # a sheet has no end, only a last filled row
        records.pop()
    check_size(path, len(records), max(map(len, records), default=0))
    columns = [pa.chunked_array([cells], pa.string()) for cells in itertools.zip_longest(*records, fillvalue="")]
    return Grid(columns, np.arange(len(records)) + 1, np.full(len(records), len(columns)), {})


def _from_typed(path: Path, names: Sequence[str], columns: Sequence[Any]) -> Cells:
    lengths = set(map(len, columns))
    if len(lengths) != 1 or not max(lengths):
        raise InputError(f"{path} is empty, or its columns differ in length. Each needs one entry per row.")
    check_size(path, max(lengths), len(columns))
    return Cells(path, list(map(tidy, names)), list(columns), np.arange(max(lengths)) + 1, [], is_typed=True)


def _as_periods(column: Any, dtype: str) -> Any:
    """Parquet keeps a pandas period as its ordinal."""
    ordinals = pc.fill_null(column.cast(pa.int64()), pd.NaT.value).to_numpy()
    return pa.array(pd.arrays.PeriodArray(ordinals, dtype=pd.api.types.pandas_dtype(dtype)))


def _from_parquet(path: Path) -> Cells:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)
    check_size(path, file.metadata.num_rows, file.metadata.num_columns)
    table = file.read()
    table = table.select([i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")])
    # Parquet keeps a pandas categorical of numbers as plain numbers, and the declaration beside them.
    described = (table.schema.pandas_metadata or {}).get("columns", ())
    declared = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    periods = {each["name"]: each["numpy_type"] for each in described if each["numpy_type"].startswith("period[")}
    for name, dtype in periods.items():
        if name in table.column_names:
            table = table.set_column(table.column_names.index(name), name, _as_periods(table[name], dtype))
    columns = zip(table.column_names, table.columns, strict=True)
    return _from_typed(path, table.column_names, [c.dictionary_encode() if n in declared else c for n, c in columns])


def _in_arrow_units(array: np.ndarray, owner: str) -> np.ndarray:
    unit, step = np.datetime_data(array.dtype)
    if array.dtype.kind == "m" and unit in ("Y", "M", "generic"):
        raise InputError(f"{owner} has durations of no fixed length, {array.dtype}. Save them in days, or as numbers.")
    return array if unit in ("s", "ms", "us", "ns") and step == 1 else array.astype(f"{array.dtype.kind}8[us]")


def _from_npz(path: Path) -> Cells:
    columns = {}
    for name, array in read_arrays(path).items():
        if array.ndim not in (1, 2):
            raise InputError(f"The array {name!r} in {path} has shape {array.shape}. A table needs one or two axes.")
        if array.dtype.kind in "mM":
            array = _in_arrow_units(array, f"The array {name!r} in {path}")
        matrix = array.reshape(len(array), -1) if array.size else np.empty((0, 1))
        check_size(path, *matrix.shape)
        for index, column in enumerate(matrix.T):
            columns[name if matrix.shape[1] == 1 else f"{name}_{index}"] = pa.chunked_array([pa.array(column)])
    return _from_typed(path, list(columns), list(columns.values()))


def read_cells(path: Path, layout: Layout, wanted: Wanted) -> Cells:
    """The format is told from the content."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 2 GiB. Use a part of it.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0" or magic[:2] == b"\x1f\x8b":
        raise InputError(f"{path} is an old, encrypted or compressed file. Unpack it, or save it as .xlsx or CSV.")
    if magic not in (b"PAR1", b"PK\x03\x04", b"PK\x05\x06"):
        notes: list[str] = []
        return locate(path, read_delimited(path, layout, wanted.names, notes), layout, wanted, notes)
    try:
        if magic == b"PAR1":
            return _from_parquet(path)
        with zipfile.ZipFile(path) as archive:
            names, size = archive.namelist(), sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 2 GiB. Use a part of it.")
        if all(name.endswith(".npy") for name in names):
            return _from_npz(path)
        return locate(path, _from_excel(path, layout, wanted.names), layout, wanted, [])
    except InputError:
        raise
    except (pa.ArrowException, zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is damaged, or is not Parquet, Excel or .npz ({error}). Save it again.") from None
