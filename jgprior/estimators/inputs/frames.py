"""The estimators' X and y as a table. Arrays are checked by scikit-learn, so that its conventions hold."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data import dates, frames, meanings
from jgprior.data.cells import match_names, tidy
from jgprior.data.dataset import Dataset, Format
from jgprior.data.encoding import Encoding
from jgprior.data.factors import columns_in, named_factors
from jgprior.data.labels import on_spellings, spelled_alike
from jgprior.errors import FitNote, FitWarning, InputError, suggest
from jgprior.estimators.records import Naming
from jgprior.models import likelihoods


def announce(problems: Iterable[str], notes: Iterable[str]) -> None:
    for category, lines in ((FitWarning, problems), (FitNote, notes)):
        for line in lines:
            warnings.warn(line, category, stacklevel=3)


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**63:
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    if not (random_state is None or random_state is np.random or isinstance(random_state, np.random.RandomState)):
        raise InputError(
            f"`random_state` must be a whole number from 0, a NumPy generator or None, but got {random_state!r:.60}."
        )
    from sklearn.utils import check_random_state

    return int(check_random_state(random_state).randint(2**31 - 1))


def labelled(levels: Any) -> dict[str, Any]:
    """Each of the listed classes, in order, by its text."""
    if levels is None:
        return {}
    if np.ndim(levels) != 1:
        raise InputError(f"`levels` must list the classes from the lowest, but got {levels!r:.60}.")
    labels = list(map(_plain, levels))
    by_text = {frames.category_name(label): label for label in labels}
    if len(by_text) < max(len(labels), 2):
        raise InputError(f"`levels` must list two or more classes, each once, but got {labels!r:.200}.")
    return by_text


def as_frame(
    X: Any, names: Sequence[str] | None = None, *, owner: str = "The prior", allow_empty: bool = False
) -> pd.DataFrame:
    """An array's columns take the `names` of those that a model was fitted to, or else x0, x1, …"""
    table = frames.to_pandas(X)
    if isinstance(table, pd.DataFrame):
        return table
    from sklearn.utils import check_array

    options = {"ensure_all_finite": "allow-nan", "ensure_min_samples": int(not allow_empty), "input_name": "X"}
    array = check_array(X, dtype=None, **options)
    try:
        array = array if array.dtype == float else check_array(array.astype(float), **options)
    except ValueError:
        if array.dtype.kind not in "OUS":
            raise
    if names is not None and len(names) != array.shape[1]:
        if not names:
            raise InputError(f"{owner} does not know the order of its columns, so X must be a frame with their names.")
        raise InputError(f"X has {array.shape[1]} features, but {owner} is expecting {len(names)} features as input.")
    return pd.DataFrame(array, columns=list(names or (f"x{index}" for index in range(array.shape[1]))), copy=False)


def as_series(given: Any, name: str, count: int) -> pd.Series:
    series = frames.to_pandas(given)
    if not isinstance(series, pd.Series):
        from sklearn.utils import column_or_1d

        label = series.columns[0] if series is not None and series.shape[1] == 1 else None
        series = pd.Series(column_or_1d(given if series is None else series, warn=True), name=label)
    if len(series) != count:
        raise InputError(f"X has {count} rows but `{name}` has {len(series)}: inconsistent numbers of samples.")
    missing = series.isna().to_numpy()
    if missing.any():
        raise InputError(f"`{name}` is missing (NaN) in row {missing.argmax()} (from 0). Fill it in, or drop that row.")
    return series.reset_index(drop=True).rename(name if series.name is None else tidy(str(series.name)))


def check_indexes(X: Any, **by_row: Any) -> None:
    """Rows are paired by position. Where pandas would pair them otherwise, either could be meant."""
    if not isinstance(X, pd.DataFrame):
        return
    for name, values in by_row.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or len(values) != len(X) or values.index.equals(X.index):
            continue
        said = f"X and `{name}` have different pandas indexes"
        way = f"To pair them by index, pass {name}.loc[X.index]; by position, pass {name}.to_numpy()."
        if X.index.is_unique and X.index.isin(values.index).all():
            raise InputError(f"{said}: the same labels, in another order. {way}")
        announce([], [f"{said}, so their rows are paired by position. If that is meant, pass {name}.to_numpy()."])


def as_numbers(values: pd.Series) -> pd.Series:
    """Durations are in days."""
    days = dates.of_series(values)
    if days is not None and days.format.days == "duration":
        return pd.Series(days.values, values.index, name=values.name)
    try:
        numbers = values.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{values.name!r} must hold numbers: {error}. For classes, use Classifier.") from None
    if not np.isfinite(numbers.to_numpy()).all() and np.isinf(numbers).any():
        raise InputError(f"{values.name!r} is infinity in row {np.isinf(numbers).argmax()} (from 0). Correct it.")
    return numbers


def as_weights(given: Any, count: int) -> np.ndarray | None:
    if given is not None and np.shape(np.asarray(given)) not in ((), (count,)):
        raise InputError(f"sample_weight.shape == {np.shape(np.asarray(given))}, expected {(count,)}.")
    return None if given is None else np.array(np.broadcast_to(np.asarray(given, float), count))


def weights_in(X: Any, name: str) -> pd.Series:
    """The column that a model's weights came from."""
    frame = as_frame(X)
    match = match_names([name], _names_of(frame))[name]
    if match is None:
        raise InputError(
            f"The model was fitted with the weights {name!r}. Add that column to X, or give sample_weight."
        )
    return as_numbers(frame.iloc[:, _names_of(frame).index(match)])


def _column_of(frame: pd.DataFrame, role: str, name: Any) -> Any:
    """The column's own label; an array's can be given by position."""
    label = frame.columns[name] if isinstance(name, int) and name not in frame and name < frame.shape[1] else name
    if not isinstance(label, str | int) or label not in frame:
        raise InputError(
            f"`{role}` must name a column of X, but {name!r:.60} does not. They are: {list(frame.columns)[:30]}."
        )
    return label


def _names_of(frame: pd.DataFrame) -> list[str]:
    return [tidy(str(name)) for name in frame.columns]


def factor_names(frame: pd.DataFrame, by: Any) -> list[str]:
    """`by` as a list of names. A column can be given by its position."""
    entries = list(by) if isinstance(by, list | tuple) else [by]
    if not all(isinstance(entry, str | int | np.integer) for entry in entries):
        raise InputError(
            f"`by` must name a column of X, or list several, but got {by!r:.60}. Put the groups' labels in X, and give "
            "that column's name."
        )
    return [entry if isinstance(entry, str) else tidy(str(_column_of(frame, "by", int(entry)))) for entry in entries]


def group_labels(frame: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """As categories of text."""
    names, labels = _names_of(frame), {}
    for column, match in match_names(columns, names).items():
        if match is None:
            raise InputError(f"X lacks the column {column!r}, which names each row's group. {suggest(column, names)}")
        if names.count(match) > 1:
            raise InputError(f"X has two columns called {match!r}. Rename one.")
        labels[column] = frames.as_categories(frame.iloc[:, names.index(match)].reset_index(drop=True))
    return pd.DataFrame(labels)


def text_columns(frame: pd.DataFrame) -> list[str]:
    """Those whose values are text, whatever they look like."""
    is_text = lambda values: pd.api.types.infer_dtype(getattr(values.dtype, "categories", values[:100])) == "string"
    return [tidy(str(name)) for name, values in frame.items() if is_text(values)]


def _has_classes(labels: pd.Series, likelihood: str, role: str | None) -> bool:
    if likelihood != "auto":
        return likelihoods.family_named(likelihood).has_classes
    if labels.dtype.kind == "m":
        return False
    return not role and (not frames.holds_numbers(labels) or meanings.are_classes(labels.to_numpy(float)))


def _on_unknown_columns(frame: pd.DataFrame, known: Encoding) -> list[str]:
    names = [tidy(str(name)) for name in frame]
    used = set(match_names(list(known.by_name), names).values())
    unknown = [repr(name) for name in names if name not in used]
    return (
        [
            f"The prior does not have the column(s) {', '.join(unknown[:20])}, so they are ignored. If one is a "
            "treatment arm, fit each arm by itself; else learn the prior with that column, or drop it."
        ]
        if unknown
        else []
    )


def training_data(
    X: Any,
    y: Any,
    likelihood: str,
    roles: Mapping[str, Any],
    *,
    groups: Any = None,
    weights: Any = None,
    known: Encoding | None = None,
    names: Sequence[str] | None = None,
    judges: Any = None,
    levels: Any = None,
    by: Any = None,
) -> tuple[Dataset, Naming]:
    """The table, and what Python needs to give arrays and labels back as they came. `known` is a prior's."""
    if y is None:
        raise InputError("Fitting requires y to be passed, but the target y is None.")
    check_indexes(X, y=y, groups=groups, sample_weight=weights)
    frame = pd.DataFrame(index=range(len(y))) if X is None else as_frame(X, names, allow_empty=known is not None)
    named = {role: name for role, name in roles.items() if name is not None}
    if len(named) > 1:
        raise InputError(f"A likelihood takes one such column, but {' and '.join(named)} were both given.")
    named = named or ({known.role: known.extra.name} if known and known.role and known.extra else {})
    role, label = next(((role, _column_of(frame, role, name)) for role, name in named.items()), (None, None))
    naming = Naming(input_names=tuple(str(name) for name in frame if not (isinstance(groups, str) and name == groups)))
    if isinstance(groups, str):
        groups, frame = frame[_column_of(frame, "groups", groups)], frame.drop(columns=groups)
    factors = None
    if by is not None:
        factors = group_labels(frame, columns_in(named_factors(factor_names(frame, by), _names_of(frame)).values()))
        if label is not None and tidy(str(label)) in factors:
            raise InputError(f"The column {label!r} is the {role}, so it cannot name the groups too.")
        frame = frame.loc[:, ~np.isin(_names_of(frame), list(factors))]
    labels, count = as_series(y, "y", len(frame)), len(frame)
    if not count and known is None:
        raise InputError("X has no rows (0 samples). Only a fit with a carried prior can do without.")
    by_name = {} if factors is None else dict(factors.items())
    if groups is not None:
        by_name = {"groups": frames.as_categories(as_series(groups, "groups", count))}
        groups = spelled_alike(by_name["groups"])
    spellings = [note for name, values in by_name.items() for note in on_spellings(str(name), values)]
    weights = as_weights(weights, count)
    column = None if role is None else as_numbers(frame[label].reset_index(drop=True)).rename(tidy(str(label)))
    frame = frame if role is None else frame.drop(columns=label)
    if known.classes is not None if known else levels is not None or _has_classes(labels, likelihood, role):
        labels = labels.astype("category")
        target = frames.as_categories(labels)
        target = target if target.cat.ordered else target.cat.remove_unused_categories()
        seen = {frames.category_name(kind): _plain(kind) for kind in labels.cat.categories}
        naming = naming.but(classes=labelled(levels) | seen)
    else:
        target = as_numbers(labels)
    day_formats: dict[str, Format] = {}
    if known:
        features, notes = frames.as_known(frame, known), _on_unknown_columns(frame, known)
        ignored = frames.typed(
            frame[[name for name in frame if meanings.names_subjects(str(name)) and name not in known.by_name]]
        )
    else:
        declared = {tidy(str(name)) for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
        frame, day_formats = frames.with_days(frame)
        features, ignored, notes = frames.usable(
            frames.typed(frame), declared | set(day_formats), judges(count, groups) if judges else slice(None)
        )
    frames.check_finite(features)
    formats = frames.declared_formats(features) | day_formats
    data = Dataset(
        features,
        target,
        groups,
        notes=(*notes, *spellings),
        column=column,
        role=role,
        weights=weights,
        formats=formats,
        ignored=ignored,
        factors=factors,
    )
    if count and (weights is None or weights.any()):
        meanings.check_target(data if weights is None else data.take(weights != 0), known is not None)
    return data, naming


def _plain(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, bool | int | float | str) else str(label)


def labels_of(levels: Sequence[str], given: Mapping[str, Any]) -> np.ndarray:
    """The classes as y had them; for a model from the command line, as pandas would read them."""
    if all(level in given for level in levels):
        return np.array([given[level] for level in levels])
    if all(re.fullmatch(r"[+-]?(0|[1-9]\d{0,17})", level) for level in levels):
        return np.array(list(map(int, levels)))
    if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", level) for level in levels) and len(set(map(float, levels))) == len(
        levels
    ):
        return np.array(list(map(float, levels)))
    is_truth = {level.lower() for level in levels} == {"true", "false"}
    return np.array([level.lower() == "true" for level in levels] if is_truth else levels)


def new_data(
    X: Any, encoding: Encoding, names: Sequence[str], owner: str, y: Any = None, labels: Sequence[str] = ()
) -> Dataset:
    """`labels` are the columns that name each row's groups."""
    check_indexes(X, y=y)
    frame, column, target = as_frame(X, names, owner=owner), None, None
    if encoding.role and encoding.extra and (encoding.role != "event" or y is not None):
        column = as_numbers(frame[_column_of(frame, encoding.role, encoding.extra.name)].reset_index(drop=True))
    if y is not None:
        target = (as_numbers if encoding.classes is None else frames.as_categories)(as_series(y, "y", len(frame)))
    features = frames.as_known(frame, encoding)
    frames.check_finite(features)
    factors = group_labels(frame, labels) if labels else None
    return Dataset(features, target, column=column, role=encoding.role, factors=factors)
