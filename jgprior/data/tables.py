"""A user's table as a data set: which column is what, and a plain account of each decision."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data import dates, meanings
from jgprior.data.cells import Cells, Layout, match_names
from jgprior.data.columns import ColumnReader
from jgprior.data.dataset import Dataset, Format, Reading, as_array
from jgprior.data.encoding import Column, Encoding
from jgprior.data.factors import columns_in, named_factors
from jgprior.data.formats import read_cells
from jgprior.data.labels import on_spellings, spelled_alike
from jgprior.data.locating import Wanted
from jgprior.data.spellings import as_text
from jgprior.data.totals import find_totals
from jgprior.errors import InputError, suggest

_DEFAULT_LAYOUT = Layout()
Judges = Callable[[int, Any], Any]
"""From the number of rows and their groups, the rows that may decide what each column is."""


def _require(cells: Cells, name: str, role: str) -> str:
    matched = match_names([name], cells.names)[name]
    if matched is None:
        headless = 2 * sum(bool(re.fullmatch(r"[-+\d.,eE]+", each)) for each in cells.names) >= len(cells.names)
        advice = "If it has no header, set data.read.header_row=0: the columns are then c1, c2, …"
        raise InputError(
            f"{cells.path} has no column {name!r} ({role}). {advice if headless else suggest(name, cells.names)}"
        )
    return matched


def _read_as(reader: ColumnReader, name: str, column: Column) -> pd.Series:
    if column.levels is None:
        return reader.numbers(name, column.format).rename(column.name)
    return reader.categories(name, column.levels or [""]).rename(column.name)


def _frame(columns: Mapping[str, pd.Series], reader: ColumnReader) -> pd.DataFrame:
    return pd.DataFrame(columns, index=pd.RangeIndex(len(reader.cells.rows)), copy=False)


def _known_features(reader: ColumnReader, encoding: Encoding, owner: str) -> pd.DataFrame:
    matched = match_names(list(encoding.by_name), reader.cells.names)
    absent = [name for name, match in matched.items() if match is None]
    if absent:
        unused = [name for name in reader.cells.names if name not in matched.values()]
        raise InputError(
            f"{owner} was made for other columns: {reader.cells.path} lacks {', '.join(map(repr, absent[:20]))}. "
            + (f"It has {', '.join(map(repr, unused[:20]))} instead. Rename or add them." if unused else "Add them.")
        )
    return _frame(
        {name: _read_as(reader, matched[name] or "", each) for name, each in encoding.by_name.items()}, reader
    )


def _as_before(layout: Layout, reading: Reading) -> Layout:
    """A new file may be laid out differently, but its codes for a missing value mean the same."""
    header_row = 0 if layout.header_row is None and not reading.has_header else layout.header_row
    missing = reading.missing if layout.missing is None else layout.missing
    return dataclasses.replace(layout, missing=missing, header_row=header_row)


def _labels(reader: ColumnReader, columns: Sequence[str]) -> pd.DataFrame | None:
    read = lambda name: reader.categories(_require(reader.cells, name, "a group"), exact=True)
    return _frame({name: read(name) for name in columns}, reader) if columns else None


def read_new_rows(
    path: str | os.PathLike[str], encoding: Encoding, layout: Layout = _DEFAULT_LAYOUT, labels: Sequence[str] = ()
) -> Dataset:
    """Every row below the header, in its place, with the columns that an encoding needs and no target.

    `labels` are the columns that name each row's groups.
    """
    extra, layout = encoding.extra if encoding.role != "event" else None, _as_before(layout, encoding.reading)
    wanted = Wanted([*encoding.by_name, *labels, *([extra.name] if extra else [])], frozenset(encoding.units))
    cells = read_cells(Path(path), layout, wanted)
    reader = ColumnReader(cells, layout)
    features, factors = _known_features(reader, encoding, "The model"), _labels(reader, labels)
    column = extra and _read_as(reader, _require(cells, extra.name, f"the {encoding.role}"), extra)
    by_row: Any = {"column": column, "role": encoding.role, "lines": cells.rows, "factors": factors}
    return Dataset(features, None, notes=tuple(cells.notes), **by_row)


def read_features(
    path: str | os.PathLike[str], encoding: Encoding, layout: Layout = _DEFAULT_LAYOUT
) -> tuple[pd.DataFrame, list[str]]:
    """The columns that an encoding needs, by name and in any order, and notes on what was unusual."""
    data = read_new_rows(path, encoding, layout)
    return data.features, [*data.notes, *encoding.surprises(data.features)]


def _read_target(reader: ColumnReader, name: str, kind: str | None, judges: Any) -> pd.Series:
    if kind == "ignore":
        raise InputError(f"The target {name!r} cannot be ignored.")
    if kind != "category" and reader.kind_of_days(name, judges) == "duration":
        return reader.amounts(name)
    if kind == "category" or (kind is None and not reader.looks_numeric(name, judges)):
        return reader.categories(name, exact=kind is not None)
    values = reader.numbers(name)
    if kind == "number" or not meanings.are_classes(values.to_numpy()[judges]):
        return values
    # One class for each number, in the spelling that it first has.
    spelled = reader.categories(name).astype(object).groupby(values).transform("first")
    return spelled.fillna(values.map(as_text)).astype("category").rename(name)


def _guess_features(
    reader: ColumnReader, names: Iterable[str], types: Mapping[str, str], judges: Any, notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The features, and the identifiers."""
    features, ignored = {}, {}
    for name in names:
        kind = types.get(name)
        if kind == "ignore":
            notes.append(f"  {name}: ignored, as asked")
            if meanings.names_subjects(name) and reader.cells.names.count(name) == 1:
                ignored[name] = reader.categories(name)
            continue
        if kind != "category" and (days := reader.kind_of_days(name, judges)):
            features[name] = reader.days(name, Format(days=days))
            notes.append(f"  {name}: {meanings.describe(as_array(features[name]), days)}")
            continue
        is_guess = kind is None and not reader.is_declared(name)
        is_number = kind == "number" or (is_guess and reader.looks_numeric(name, judges))
        if is_guess and is_number and meanings.has_id_name(name):  # such a column may mix letters and digits
            is_number = not (reader.scan(name).present & ~reader.scan(name).numeric).any()
        values = reader.numbers(name) if is_number else reader.categories(name, exact=not is_guess)
        if is_guess and (reason := meanings.why_useless(name, as_array(values)[judges])):
            notes.append(f"  {name}: ignored, because {reason}")
            ignored[name] = values
        else:
            notes.append(f"  {name}: {meanings.describe(as_array(values))}")
            features[name] = values
    return _frame(features, reader), _frame(ignored, reader)


def _training_rows(cells: Cells, layout: Layout, target: str, group: str | None) -> tuple[Cells, int]:
    """A row is left out only on evidence, and is then listed. The count is of those with no target."""
    if not cells.is_typed:
        totals, suspects = find_totals(cells)
        cells.notes.extend(
            f"Warning: {cells.path.name}: row {line} is named like a total, but its numbers are not the sums, so it "
            "is used as data. Delete it if it is not."
            for line in cells.rows[suspects & ~ColumnReader(cells, layout).is_missing(target)]
        )
        cells = cells.without(totals, "of totals, whose numbers are the sums or means of other rows")
    has_no_target = ColumnReader(cells, layout).is_missing(target)
    cells = cells.without(has_no_target, f"with no {target!r}")
    if not len(cells.rows):
        raise InputError(f"The target {target!r} is empty in every row of {cells.path}.")
    if group and (missing := ColumnReader(cells, layout).categories(group, exact=True).isna().to_numpy()).any():
        raise InputError(
            f"{cells.path}, row {cells.rows[missing.argmax()]} has no {group!r} ({missing.sum()} such row(s)). Give "
            "each row its group, or delete those rows."
        )
    return cells, int(has_no_target.sum())


def _read_one(
    path: Path,
    named: Mapping[str, str],
    types: Mapping[str, str],
    layout: Layout,
    encoding: Encoding | None,
    choose_judges: Judges | None,
    by: Sequence[str],
) -> Dataset:
    cells = read_cells(path, layout, Wanted(list(named.values())))
    named = {role: _require(cells, name, f"the {role}") for role, name in named.items()}
    types = {_require(cells, key, "named in data.types"): kind for key, kind in types.items()}
    name, role = named["target"], next(iter(named.keys() - {"target", "group", "weight"}), None)
    cells, left_out = _training_rows(cells, layout, name, named.get("group"))
    reader = ColumnReader(cells, layout)
    groups = spelled_alike(reader.categories(named["group"], exact=True)) if "group" in named else None
    judges = choose_judges(len(cells.rows), groups) if choose_judges else slice(None)
    labelling = columns_in(named_factors(by, cells.names).values()) if by else []
    taken = [part for part, each in named.items() if each in labelling]
    if taken:
        raise InputError(f"The column {named[taken[0]]!r} is the {taken[0]}, so it cannot name the groups too.")
    others = [each for each in dict.fromkeys(cells.names) if each not in (*named.values(), *labelling)]
    factors, owner, notes = _labels(reader, labelling), "model" if by else "prior", list[str]()
    if encoding is None:
        labels = _read_target(reader, name, types.get(name), judges)
        features, ignored = _guess_features(reader, others, types, judges, notes)
    else:
        features, labels = _known_features(reader, encoding, f"The {owner}"), _read_as(reader, name, encoding.target)
        used = set(match_names(list(features), others).values())
        notes += [
            f"  {each}: {meanings.describe(as_array(features[each]), column.format.days)}"
            for each, column in encoding.by_name.items()
        ]
        notes += [f"  {each}: ignored, because the {owner} does not have it" for each in others if each not in used]
        subjects = [each for each in others if each not in used and meanings.names_subjects(each)]
        ignored = _frame({each: reader.categories(each) for each in subjects}, reader)
    if features.columns.empty and others and not (role or encoding or by or groups is not None):
        raise InputError(f"{path} has no column to predict from.\n" + "\n".join(notes))
    classes = len(encoding.classes or () if encoding else [] if labels.dtype.kind == "f" else labels.cat.categories)
    task = "regression" if labels.dtype.kind == "f" else "multiclass" if classes > 2 else "binary"
    notes += [f"  {each}: the {part}" for part, each in named.items() if part != "target"]
    notes += [f"  {each}: names the groups" for each in labelling]
    for each in labelling or [named["group"]] if by or groups is not None else ():
        cells.notes.extend(on_spellings(each, reader.categories(each, exact=True)))
    notes.append(
        f"  {name}: the target ({task}): {meanings.describe(as_array(labels), reader.formats.get(name, Format()).days)}"
    )
    column = reader.amounts(named[role]) if role else None
    weights = reader.numbers(named["weight"]).to_numpy() if "weight" in named else None
    advice = "To read a column otherwise: data.types.NAME=number, category or ignore."
    notes = [*dict.fromkeys(cells.notes), f"{path.name}: {len(cells.rows):,} rows. {advice}", *notes]
    origin: Any = {"lines": cells.rows, "formats": reader.formats, "units": cells.units, "ignored": ignored}
    by_row: Any = {"column": column, "role": role, "weights": weights, "factors": factors}
    missing = None if layout.missing is None else tuple(layout.missing)
    reading = Reading(missing, layout.header_row != 0, named.get("weight"))
    return Dataset(features, labels, groups, notes=tuple(notes), left_out=left_out, reading=reading, **by_row, **origin)


def _joined(parts: Sequence[Dataset], paths: Sequence[Path]) -> Dataset:
    """Each file is one group. Columns must agree; categories that do not are named."""
    frames, notes = (
        [pd.concat([part.features, part.target.rename(parts[0].target.name)], axis=1) for part in parts],
        list(parts[0].notes),
    )
    for frame, part, path in zip(frames[1:], parts[1:], paths[1:], strict=True):
        frame.columns = [near or name for name, near in match_names(list(frame), list(frames[0])).items()]
        faults = [f"it lacks {name!r}" for name in frames[0] if name not in frame]
        faults += [f"only it has {name!r}" for name in frame if name not in frames[0]]
        faults += [
            f"{name!r} is numbers in one and categories in the other"
            for name in frame
            if name in frames[0] and frame[name].dtype.kind != frames[0][name].dtype.kind
        ]
        faults += [
            f"{name!r} is in {each.unit or 'no unit'} in one and in {other or 'no unit'} in the other"
            for name, each in part.formats.items()
            if (other := parts[0].formats.get(name, each).unit) != each.unit and None not in (other, each.unit)
        ]
        faults += [
            f"{name!r} is {each.days or 'number'}s in one and {other or 'number'}s in the other"
            for name, each in part.formats.items()
            if (other := parts[0].formats.get(name, each).days) != each.days
        ]
        faults += [
            f"{name!r} has a time zone in one and none in the other"
            for name, each in part.formats.items()
            if each.days == "date"
            and (each.zone == dates.LOCAL) != (parts[0].formats.get(name, each).zone == dates.LOCAL)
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
            absent = sorted(set(joined[name].cat.categories) - set(frame[name].cat.categories))
            if absent:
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
    by_row: Any = {
        "column": None if parts[0].column is None else pd.concat([part.column for part in parts], ignore_index=True),
        "weights": None if parts[0].weights is None else np.concatenate([np.asarray(part.weights) for part in parts]),
        "lines": np.concatenate([np.asarray(part.lines) for part in parts]),
        "groups": np.concatenate(groups),
        "left_out": sum(part.left_out for part in parts),
    }
    return dataclasses.replace(parts[0], features=joined, target=target, notes=tuple(notes), ignored=None, **by_row)


def read_table(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    target: str,
    *,
    group: str | None = None,
    types: Mapping[str, str] | None = None,
    layout: Layout = _DEFAULT_LAYOUT,
    encoding: Encoding | None = None,
    roles: Mapping[str, str] | None = None,
    judges: Judges | None = None,
    by: Sequence[str] = (),
) -> Dataset:
    """One table, or several as one group each. `.notes` says how each column was read.

    Args:
        encoding: A prior's. The columns are then read as it says, and one class is enough.
        roles: Columns that are no inputs: the `weight`, and one of `exposure`, `trials`, `event` and `stderr`.
        judges: From the number of rows and their groups, picks the rows that alone decide each column's type.
        by: The factors of a model of all groups. Their columns are no inputs, and become `.factors`.
    """
    if not isinstance(paths, str | os.PathLike | Sequence):
        raise InputError(
            f"read_table takes the path of a file, not a {type(paths).__name__}. For a frame or an array, use "
            "jgprior.estimators, as in Classifier().fit(X, y)."
        )
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    named = {"target": target, **({"group": group} if group else {}), **(roles or {})}
    if by and len(files) > 1:
        raise InputError("`by` names columns of one table. Join the files, with a column for the group.")
    layout = layout if encoding is None else _as_before(layout, encoding.reading)
    parts = [_read_one(path, named, types or {}, layout, encoding, judges, by) for path in files]
    data = parts[0] if len(parts) == 1 else _joined(parts, files)
    meanings.check_target(data, encoding is not None)
    return data
