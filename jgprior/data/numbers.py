"""Which cells of a column of text are numbers, under each decimal mark, and in what unit."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data.cells import matches

MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "\\n")
MISSING_NUMBERS = (*MISSING, "none", "nil", "missing", "-", "--", "–", "—", ".", "#div/0!", "#value!", "#num!")
_ROWS_PER_THREAD = 2**15
_UNIT = r"[$€£¥%]"
_PLAIN = r"[+-]?(\d+{m}?\d*|{m}\d+)([eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(({g}\d{{2}})*{g}\d{{3}}|({g}\d{{3}})+)({m}\d*)?"
_STYLES = {
    ".": "^({}|{})$".format(_PLAIN.format(m=r"\."), _GROUPED.format(m=r"\.", g="[, '’]")),
    ",": "^({}|{}|{})$".format(
        _PLAIN.format(m=","), _GROUPED.format(m=",", g="[. '’]"), r"[+-]?\d(\d*\.\d+)[eE][+-]?\d+"
    ),
}
_CLEANING = (
    ("[\u00a0\u202f\u2009]", " "),
    ("^[−–]", "-"),
    (r"^'|^=\"|\"$|[\x{200b}\x{feff}]", ""),
    (r"^\((.*)\)$", r"-\1"),
    (f"^([+-]?){_UNIT} ?| ?{_UNIT}$", r"\1"),
    (r"^([\d.,]+)-$", r"-\1"),
)


def listed_numbers(missing: Sequence[str] | None) -> list[float]:
    return [float(text) for text in missing or () if re.fullmatch(_PLAIN.format(m=r"\."), text)]


def plain_numbers(text: Any) -> np.ndarray | None:
    """The values, if Arrow reads every cell as it stands. That is the usual case, and needs no pattern."""
    try:
        text[:100].filter(pc.not_equal(text[:100], "")).cast(pa.float64())  # fails sooner than the whole would
        if pc.min(pc.binary_length(text)).as_py() == 0:
            text = pc.if_else(pc.equal(text, ""), None, text)
        cast = lambda part: part.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if len(text) <= _ROWS_PER_THREAD:
            return cast(text)
        parts = (text[start : start + _ROWS_PER_THREAD] for start in range(0, len(text), _ROWS_PER_THREAD))
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            return np.concatenate(list(threads.map(cast, parts)))
    except pa.ArrowInvalid:
        return None


class NumberScan(NamedTuple):
    """Of a column's distinct cells; `codes` says which of them each row has."""

    codes: np.ndarray
    text: Any
    present: np.ndarray
    fits: dict[str, np.ndarray]
    units: np.ndarray

    @classmethod
    def of(cls, column: Any, missing: Sequence[str]) -> "NumberScan":
        encoded = pc.fill_null(column, "").combine_chunks().dictionary_encode()
        text = pc.utf8_trim_whitespace(encoded.dictionary)
        present = ~pc.is_in(pc.utf8_lower(text), pa.array(missing, pa.string())).to_numpy(zero_copy_only=False)
        units = np.full(len(text), "")
        if matches(text, r"[^0-9.,eE+-]|-$")[present].any():  # currency, brackets, odd spaces and minus signs
            for sign in _UNIT[1:-1]:
                units[pc.match_substring(text, sign).to_numpy(zero_copy_only=False)] = sign
            for pattern, replacement in _CLEANING:
                text = pc.replace_substring_regex(text, pattern, replacement)
        fits = {mark: present & matches(text, pattern) for mark, pattern in _STYLES.items()}
        return cls(encoded.indices.to_numpy(), text, present, fits, units)

    @property
    def numeric(self) -> np.ndarray:
        return self.fits["."] | self.fits[","]

    def count(self, chosen: np.ndarray) -> int:
        return int(chosen[self.codes].sum())

    def first_row(self, chosen: np.ndarray) -> int:
        return int(chosen[self.codes].argmax())

    @property
    def evidence(self) -> set[str]:
        """The decimal marks that some cell can only be read with."""
        return {mark for mark, other in (".,", ",.") if (self.fits[mark] & ~self.fits[other]).any()}

    @property
    def ambiguous(self) -> np.ndarray:
        """Cells such as 1,234 or 1.234, which are numbers either way, but not the same one."""
        return self.fits["."] & self.fits[","] & matches(self.text, "^[^eE]*[.,][^eE]*$")

    @property
    def may_be_lists(self) -> bool:
        """Every cell could be the ticked boxes of a form, as in 1,3."""
        if not matches(self.text, r"^[1-9]\d?(,[1-9]\d?)*$")[self.present].all() or not matches(self.text, ",").any():
            return False
        lists = [list(map(int, cell.split(","))) for cell in self.text.filter(self.present).to_pylist()]
        return all(items == sorted(set(items)) and items[-1] <= 20 for items in lists)

    def values(self, mark: str) -> np.ndarray:
        """By row; NaN for what is not a number."""
        text = pc.if_else(pa.array(self.fits[mark]), self.text, None)
        if mark == ",":
            plain = pc.replace_substring(pc.replace_substring_regex(text, "[. '’]", ""), ",", ".")
            text = pc.if_else(pc.match_substring_regex(text, r"\..*[eE]"), text, plain)
        else:
            text = pc.replace_substring_regex(text, "[, '’]", "")
        values = pc.utf8_ltrim(text, "+").cast(pa.float64()).to_numpy(zero_copy_only=False)
        return (values / np.where(self.units == "%", 100, 1))[self.codes]
