"""A user's table as a data set: which column is what, and a plain account of each decision."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jgprior.data.cells import Layout, loosely
from jgprior.data.columns import ColumnReader
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Column, Encoding
from jgprior.data.formats import read_cells
from jgprior.errors import InputError, suggest

MAX_CLASSES = 100
_MAX_NUMBERED_CLASSES = 10
_ID_NAME = re.compile(
    r"(?i:(.*[\s_.-])?(id|uuid|guid)|id[\s_.-].*|index|idx|row(num(ber)?|names?)?|unnamed: \d+)|.*[a-z]I[Dd]"
)
_DEFAULT_LAYOUT = Layout()


def _match(name: str, available: Iterable[str]) -> str | None:
    available = list(available)
    near = [name] if name in available else [each for each in available if loosely(each) == loosely(name)]
    return near[0] if len(near) == 1 else None


def _require(reader: ColumnReader, name: str, role: str) -> str:
    columns = reader.cells.columns
    if (found := _match(name, columns)) is None:
        headless = 2 * sum(bool(re.fullmatch(r"[-+\d.,eE]+", each)) for each in columns) >= len(columns)
        advice = (
            "If it has no header, set data.read.header_row=0: the columns are then c1, c2, …"
            if headless
            else suggest(name, columns)
        )
        raise InputError(f"{reader.cells.path} has no column {name!r} ({role}). {advice}")
    return found


def _why_useless(values: pd.Series) -> str | None:
    present = values.dropna()
    distinct = present.nunique()
    if not len(present):
        return "it is empty"
    is_whole = values.dtype.kind == "f" and bool((present % 1 == 0).all())
    if (is_whole or values.dtype.kind != "f") and _ID_NAME.fullmatch(str(values.name)) and 2 * distinct > len(present):
        return "it is an identifier"
    if is_whole and len(values) >= 10 and values.iloc[0] in (0, 1) and bool((np.diff(values) == 1).all()):
        return "it is an identifier: it numbers the rows"
    if values.dtype.kind != "f" and len(present) >= 10 and distinct > 0.8 * len(present):
        return "it is an identifier, a date or free text: nearly every value is different"
    return None


def _describe(values: pd.Series) -> str:
    missing = f", {count} missing" if (count := int(values.isna().sum())) else ""
    if values.dtype.kind == "f":
        return f"numbers from {values.min():g} to {values.max():g}{missing}"
    levels = list(values.cat.categories)
    examples = ", ".join(level[:20] for level in levels[:4]) + ", …" * (len(levels) > 4)
    return f"{len(levels)} categories ({examples}){missing}"


def _read_as(reader: ColumnReader, name: str, column: Column) -> pd.Series:
    return (reader.numbers(name) if column.levels is None else reader.categories(name, column.levels)).rename(
        column.name
    )


def _known_features(reader: ColumnReader, encoding: Encoding, owner: str) -> pd.DataFrame:
    found = {column.name: _match(column.name, reader.cells.columns) for column in encoding.columns}
    if absent := [name for name, match in found.items() if match is None]:
        unused = [name for name in reader.cells.columns if name not in found.values()]
        raise InputError(
            f"{owner} was made for other columns: {reader.cells.path} lacks {', '.join(map(repr, absent[:20]))}. "
            + (f"It has {', '.join(map(repr, unused[:20]))} instead. Rename or add them." if unused else "Add them.")
        )
    return pd.DataFrame(
        {column.name: _read_as(reader, found[column.name] or "", column) for column in encoding.columns}
    )


def read_features(
    path: str | os.PathLike[str], encoding: Encoding, layout: Layout = _DEFAULT_LAYOUT
) -> tuple[pd.DataFrame, list[str]]:
    """The columns that an encoding needs, by name and in any order, and notes on what was unusual."""
    reader = ColumnReader(read_cells(Path(path), layout, [column.name for column in encoding.columns]), layout)
    features = _known_features(reader, encoding, "The model")
    if len(reader.cells.columns) == 1 and (blank := int((np.diff(reader.cells.rows) - 1).sum())):
        reader.cells.notes.append(f"{blank} blank row(s) were skipped. To predict for a missing value, write NA.")
    return features, reader.cells.notes + encoding.surprises(features)


def _numbered_classes(reader: ColumnReader, name: str, values: pd.Series) -> pd.Series:
    return reader.categories(name).where(values.notna()).cat.remove_unused_categories()


def _read_target(reader: ColumnReader, name: str, kind: str | None) -> pd.Series:
    if kind == "ignore":
        raise InputError(f"The target {name!r} cannot be ignored.")
    if kind == "category" or (kind is None and not reader.looks_numeric(name)):
        return reader.categories(name)
    values = reader.numbers(name)
    distinct = values.dropna().unique()
    few = len(distinct) <= min(_MAX_NUMBERED_CLASSES, values.count() / 3) and (distinct % 1 == 0).all()
    return values if kind == "number" or not (few or len(distinct) <= 2) else _numbered_classes(reader, name, values)


def _guess_features(
    reader: ColumnReader, names: Iterable[str], types: Mapping[str, str], notes: list[str]
) -> pd.DataFrame:
    features = {}
    for name in names:
        if (kind := types.get(name)) == "ignore":
            notes.append(f"  {name}: ignored, as asked")
            continue
        is_number = kind == "number" or (kind is None and reader.looks_numeric(name))
        if kind is None and _ID_NAME.fullmatch(name) and _why_useless(reader.categories(name)) == "it is an identifier":
            is_number = is_number and not (reader.survey(name).present & ~reader.survey(name).numeric).any()
        values = reader.numbers(name) if is_number else reader.categories(name)
        if kind is None and (reason := _why_useless(values)):
            notes.append(f"  {name}: ignored, because {reason}")
        else:
            notes.append(f"  {name}: {_describe(values)}")
            features[name] = values
    return pd.DataFrame(features, copy=False)


def _read_one(
    path: Path, target: str, group: str | None, types: Mapping[str, str], layout: Layout, encoding: Encoding | None
) -> Dataset:
    reader = ColumnReader(read_cells(path, layout, [target]), layout)
    name, group = _require(reader, target, "the target"), group and _require(reader, group, "the group")
    types = {_require(reader, key, "named in data.types"): kind for key, kind in types.items()}
    notes = [
        *reader.cells.notes,
        f"{path.name}: {len(reader.cells.rows):,} rows. To read a column otherwise: data.types.NAME=number, category "
        "or ignore.",
    ]
    others = [each for each in reader.cells.columns if each not in (name, group)]
    if encoding is None:
        labels, features = _read_target(reader, name, types.get(name)), _guess_features(reader, others, types, notes)
    else:
        features, labels = _known_features(reader, encoding, "The prior"), _read_as(reader, name, encoding.target)
        used = {loosely(each) for each in features}
        notes += [f"  {each}: {_describe(values)}" for each, values in features.items()]
        notes += [
            f"  {each}: ignored, because the prior does not have it" for each in others if loosely(each) not in used
        ]
        notes += [f"Warning: {line}" for line in encoding.surprises(features)]
    if features.columns.empty:
        raise InputError(f"{path} has no column to predict from.\n" + "\n".join(notes))
    classes = len(encoding.classes or () if encoding else [] if labels.dtype.kind == "f" else labels.cat.categories)
    task = "regression" if labels.dtype.kind == "f" else "multiclass" if classes > 2 else "binary"
    notes.append(f"  {name}: the target ({task}): {_describe(labels)}")
    groups = reader.categories(group) if group else None
    known = (labels.notna() if groups is None else labels.notna() & groups.notna()).to_numpy()
    if not known.all():
        rows = ", ".join(map(str, reader.cells.rows[~known][:10]))
        notes.append(
            f"Warning: left out {(~known).sum()} row(s) with no {name!r}{f' or {group!r}' if group else ''}: {rows}."
        )
    data = Dataset(features, labels, None if groups is None else np.asarray(groups, str), notes=tuple(notes))
    return data if known.all() else data.take(known)


def _joined(parts: Sequence[Dataset], paths: Sequence[Path]) -> Dataset:
    """Each file is one group. Columns must agree; categories that do not are named."""
    frames, notes = (
        [pd.concat([part.features, part.target.rename(parts[0].target.name)], axis=1) for part in parts],
        list(parts[0].notes),
    )
    for frame, part, path in zip(frames[1:], parts[1:], paths[1:], strict=True):
        frame.columns = [_match(name, frames[0].columns) or name for name in frame.columns]
        faults = [f"it lacks {name!r}" for name in frames[0] if name not in frame]
        faults += [f"only it has {name!r}" for name in frame if name not in frames[0]]
        faults += [
            f"{name!r} is numbers in one and categories in the other"
            for name in frame
            if name in frames[0] and frame[name].dtype.kind != frames[0][name].dtype.kind
        ]
        if faults:
            raise InputError(
                f"The usable columns of {path} do not match those of {paths[0]}: {'; '.join(faults)}. Rename them, or "
                "set data.types.NAME."
            )
        notes += [note for note in part.notes if not note.startswith("  ")]
    joined = pd.concat(frames, ignore_index=True)
    for name in [name for name in joined if frames[0][name].dtype.kind != "f"]:
        joined[name] = joined[name].astype(object).astype("category")
        for frame, path in zip(frames, paths, strict=True):
            if absent := sorted(set(joined[name].cat.categories) - set(frame[name].cat.categories)):
                notes.append(
                    f"Warning: {path.name} has no {', '.join(map(repr, absent[:10]))} in column {name!r}, but another "
                    "file does."
                )
    names = [f"{index}:{path.name}" for index, path in enumerate(paths)]
    groups = [
        np.full(len(p), name) if p.groups is None else np.char.add(f"{name}:", p.groups)
        for p, name in zip(parts, names, strict=True)
    ]
    target = joined.pop(parts[0].target.name)
    return Dataset(joined, target, np.concatenate(groups), notes=tuple(notes))


def read_table(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    target: str,
    *,
    group: str | None = None,
    types: Mapping[str, str] | None = None,
    layout: Layout = _DEFAULT_LAYOUT,
    encoding: Encoding | None = None,
) -> Dataset:
    """One table, or several as one group each. `.notes` says how each column was read.

    With a prior's `encoding`, the columns are read as it says, and one class is enough.
    """
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    parts = [_read_one(path, target, group, types or {}, layout, encoding) for path in files]
    data = parts[0] if len(parts) == 1 else _joined(parts, files)
    distinct = data.target.nunique()
    if distinct == 0:
        raise InputError(f"The target {target!r} is empty in every row of {files[0]}.")
    if distinct == 1 and encoding is None:
        raise InputError(
            f"The target {target!r} has only one class or value, {data.target.iloc[0]!r}, so there is nothing to "
            "learn. "
            "Add rows of another, or use a prior that names the classes."
        )
    if data.target.dtype.kind != "f" and (distinct > MAX_CLASSES or (len(data) >= 10 and distinct > 0.8 * len(data))):
        raise InputError(
            f"The target {target!r} has {distinct} classes in {len(data)} rows: an identifier, or past the limit of "
            f"{MAX_CLASSES}. Choose another column."
        )
    return data
