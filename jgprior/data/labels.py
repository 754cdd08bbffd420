"""When two labels are one group: when they are the same whole number, truth value or moment, however it is spelled.

Every reader turns a label into text in its own way, so 7, 007 and 7.0 are one label, as are True and true, and a date
or a duration with or without its 00:00:00. Any other text must be equal. 1.1 and 1.10 differ, because such codes often
do.
"""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

_WHOLE = re.compile(r"0*([0-9]+)(?:\.0+)?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-]\d\d:?\d\d)?")


def identity(label: str) -> str:
    whole = _WHOLE.fullmatch(label)
    if whole:
        return whole[1]
    if label.lower() in ("true", "false"):
        return label.lower()
    if _MOMENT.fullmatch(label):
        with contextlib.suppress(ValueError):
            moment = pd.Timestamp(label)
            return str(moment if moment.tz is None else moment.tz_convert("UTC")).removesuffix(" 00:00:00")
    return label.removesuffix(" 00:00:00") if label.endswith(" days 00:00:00") else label


def spelled_alike(labels: Iterable[str]) -> np.ndarray:
    """Each label as the first, in sorted order, of those that are the same group."""
    distinct, indices = np.unique(np.asarray(labels, str), return_inverse=True)
    first: dict[str, str] = {}
    return np.array([first.setdefault(identity(label), label) for label in distinct.tolist()], str)[indices]


def on_spellings(name: str, labels: pd.Series) -> list[str]:
    """A note, if these categories spell one group in two ways."""
    distinct = np.asarray(labels.cat.remove_unused_categories().cat.categories, str)
    pairs = zip(distinct.tolist(), spelled_alike(distinct).tolist(), strict=True)
    merged = [f"{label!r} and {first!r}" for label, first in pairs if label != first]
    if not merged:
        return []
    return [f"In {name!r}, these labels are one group: {'; '.join(merged[:5])}. To keep them apart, add a letter."]
