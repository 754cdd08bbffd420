"""The column along which a group's rows arrive: its checks, and counting it from each group's first row."""

import dataclasses
from typing import Any

import numpy as np

from jgprior.data.cells import tidy
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError, suggest

ORIGINS = "calendar", "first"


def time_column(time: Any, encoding: Encoding) -> str:
    """The name of the input that `time` means. An array's column can be given by its position."""
    known = encoding.by_name
    name = f"x{time}" if f"x{time}" in known and str(time) not in known else tidy(str(time))
    if name not in known:
        raise InputError(f"`time` names {name!r:.60}, which is not an input. {suggest(name, known)}")
    if known[name].levels is not None:
        raise InputError(
            f"`time` names {name!r}, which holds categories, such as {known[name].first!r}. Make it numbers, dates or "
            "durations."
        )
    return name


def check_times(data: Dataset, name: str) -> None:
    is_missing = np.isnan(data.arrays[name])
    if is_missing.any():
        raise InputError(
            f"The time {name!r} is missing in {data.locate(is_missing.argmax())} ({is_missing.sum():,} such row(s)), "
            "so that row has no place in its group's series. Fill it in, or drop the row."
        )


def first_times(data: Dataset, name: str, groups: np.ndarray, known: Any = ()) -> np.ndarray:
    """Of each group, by its code: the `known` ones as they are, and then the earliest among these rows."""
    origins = np.full(max(groups.max(initial=-1) + 1, len(known)), np.inf)
    np.minimum.at(origins, groups, data.arrays[name])
    origins[: len(known)] = known
    return origins


def counted_from(data: Dataset, name: str, origins: Any) -> Dataset:
    """`origins` has an entry for each row, or one for all."""
    features = data.features.assign(**{name: data.arrays[name] - origins})
    return dataclasses.replace(data, features=features, is_counted=True)


def as_relative(encoding: Encoding, name: str) -> Encoding:
    columns = (dataclasses.replace(each, is_relative=each.name == name) for each in encoding.columns)
    return dataclasses.replace(encoding, columns=tuple(columns))
