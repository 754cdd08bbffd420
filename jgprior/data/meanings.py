"""What a column means, whether it came from a file or a frame: an identifier, a feature, or a kind of target."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data import dates
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError

MAX_CLASSES = 100
_MAX_NUMBERED_CLASSES = 10
_ID_NAME = re.compile(
    r"(?i:(.*[\s_.-])?(id|uuid|guid)|id[\s_.-].*|index|idx|row(num(ber)?|names?)?|unnamed: \d+)|.*[a-z]I[Dd]"
)
_SERIAL_NAME = re.compile(r"(?i:(.*[\s_.-])?(no\.?|nr\.?|num|number|serial|key)|.*#)|.*[a-z](No|Nr|Number)")
_SUBJECT_NAME = re.compile(r"(?i:(patient|subject|participant|person|customer|client|user|respondent|household)s?)")


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def names_subjects(name: str) -> bool:
    return has_id_name(name) or bool(
        _SUBJECT_NAME.fullmatch(re.sub(r"(?i)[\s_.-]*(no|nr|number|code|name|#)\.?$", "", name))
    )


def why_useless(name: str, values: Any) -> str | None:
    """`values` is an array of numbers, or a categorical."""
    is_number = not isinstance(values, pd.Categorical)
    count = len(values) - int(pd.isna(values).sum())
    if not count:
        return "it is empty"
    if is_number and not (has_id_name(name) or _SERIAL_NAME.fullmatch(name)):
        return None
    present = values[~pd.isna(values)]
    distinct, is_code = len(pd.unique(present)), not is_number or bool((present % 1 == 0).all())
    if is_code and has_id_name(name) and 2 * distinct > count:
        return "it is an identifier"
    if is_code and is_number and distinct == count >= 10:
        return "it is an identifier: a serial number"
    if not is_number and count >= 10 and distinct > 0.8 * count:
        return "it is an identifier or free text: nearly every value is different"
    return None


def counts_rows(values: Any) -> bool:
    is_number = not isinstance(values, pd.Categorical)
    return is_number and len(values) >= 10 and values[1] - values[0] == 1 and bool((np.diff(values) == 1).all())


def are_classes(values: np.ndarray) -> bool:
    """A numeric target is classes if it has two values, or up to ten whole ones that repeat."""
    present = values[~np.isnan(values)]
    distinct = pd.unique(present)
    return len(distinct) <= 2 or (
        len(distinct) <= min(_MAX_NUMBERED_CLASSES, len(present) / 3) and not (distinct % 1).any()
    )


def check_target(data: Dataset, has_prior: bool) -> None:
    name, distinct = data.target.name, data.target.nunique()
    if distinct == 0:
        raise InputError(f"The target {name!r} is empty in every row.")
    if distinct == 1 and not has_prior and data.column is None:
        raise InputError(
            f"The target {name!r} has only one class or value, {data.target[:1].tolist()[0]!r}, in {len(data)} "
            "sample(s), so there is nothing to learn. Add rows of another, or use a prior that names the classes."
        )
    if data.target.dtype.kind != "f" and (distinct > MAX_CLASSES or (len(data) >= 10 and distinct > 0.8 * len(data))):
        raise InputError(
            f"The target {name!r} has {distinct} classes in {len(data)} rows: an identifier, or past the limit of "
            f"{MAX_CLASSES}. Choose another column."
        )


def describe(values: Any, days: str | None = None) -> str:
    count = int(pd.isna(values).sum())
    missing = f", {count} missing" if count else ""
    if not isinstance(values, pd.Categorical):
        if count == len(values):
            return "empty"
        low, high = np.nanmin(values), np.nanmax(values)
        if days == "date":
            return f"dates from {dates.as_text(low)} to {dates.as_text(high)}, counted in days{missing}"
        return (
            f"durations from {low:g} to {high:g} days{missing}"
            if days
            else f"numbers from {low:g} to {high:g}{missing}"
        )
    levels = list(values.categories)
    examples = ", ".join(level[:20] for level in levels[:4]) + (", …" if len(levels) > 4 else "")
    return f"{len(levels)} categories ({examples}){missing}"
