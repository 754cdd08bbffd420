"""From a column of cells to numbers or categories. What could be read two ways is refused, by row."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data.cells import Cells, Layout, tidy
from jgprior.errors import InputError

_MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "\\n")
_MISSING_NUMBERS = (*_MISSING, "none", "nil", "missing", "-", "--", "–", "—", ".", "#div/0!", "#value!", "#num!")
_EXCEL_NUMBER = re.compile(r"^(-?\d+\.\d+)e0$")
_UNIT = r"[$€£¥%]"
_PLAIN = r"[+-]?(\d+{m}?\d*|{m}\d+)([eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(({g}\d{{2}})*{g}\d{{3}}|({g}\d{{3}})+)({m}\d*)?"
_STYLES = {
    ".": "^({}|{})$".format(_PLAIN.format(m=r"\."), _GROUPED.format(m=r"\.", g="[, '’]")),
    ",": "^({}|{}|{})$".format(
        _PLAIN.format(m=","), _GROUPED.format(m=",", g="[. '’]"), r"[+-]?\d(\d*\.\d+)[eE][+-]?\d+"
    ),
}


def _matches(text: Any, pattern: str) -> np.ndarray:
    return pc.fill_null(pc.match_substring_regex(text, pattern), False).to_numpy(zero_copy_only=False)


def _is_number_type(column: Any) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)


class Survey(NamedTuple):
    """Which cells of a column of text are numbers, under each decimal mark."""

    text: Any
    present: np.ndarray
    fits: dict[str, np.ndarray]
    percent: np.ndarray

    @property
    def numeric(self) -> np.ndarray:
        return self.fits["."] | self.fits[","]

    @property
    def evidence(self) -> set[str]:
        """The decimal marks that some cell can only be read with."""
        return {mark for mark, other in (".,", ",.") if (self.fits[mark] & ~self.fits[other]).any()}


class ColumnReader:
    def __init__(self, cells: Cells, layout: Layout) -> None:
        self.cells, self.layout = cells, layout
        self.decimal = {"point": ".", "comma": ","}.get(layout.decimal or "", layout.decimal)
        self._surveys: dict[str, Survey] = {}

    def _where(self, name: str, index: Any) -> str:
        text = str(self.cells.columns[name][int(index)].as_py())
        return f"{self.cells.path}, row {self.cells.rows[index]}, column {name!r}: {text[:60]!r}"

    def _missing(self, defaults: Sequence[str]) -> list[str]:
        return list(defaults) if self.layout.missing is None else ["", *(text.lower() for text in self.layout.missing)]

    def _text(self, name: str) -> Any:
        try:
            return pc.utf8_trim_whitespace(self.cells.columns[name].cast(pa.string()))
        except pa.ArrowException:
            kind = self.cells.columns[name].type
            raise InputError(
                f"Column {name!r} of {self.cells.path} holds {kind}, not numbers or text. Set data.types.{name}=ignore."
            ) from None

    def survey(self, name: str) -> Survey:
        if name not in self._surveys:
            text = self._text(name)
            absent = pc.or_(pc.is_null(text), pc.is_in(pc.utf8_lower(text), pa.array(self._missing(_MISSING_NUMBERS))))
            present, percent = ~absent.to_numpy(zero_copy_only=False), _matches(text, "%$")
            if _matches(text, r"[^0-9.eE+-]")[
                present
            ].any():  # currency, accounting brackets, odd spaces and minus signs
                for pattern, replacement in (
                    ("[\u00a0\u202f\u2009]", " "),
                    ("^[−–]", "-"),
                    (r"^'|^=\"|\"$|[\x{200b}\x{feff}]", ""),
                    (r"^\((.*)\)$", r"-\1"),
                    (r"^([\d.,]+)-$", r"-\1"),
                    (f"^([+-]?){_UNIT} ?| ?{_UNIT}$", r"\1"),
                ):
                    text = pc.replace_substring_regex(text, pattern, replacement)
            # One at a time: a survey holds a copy of its column.
            self._surveys = {
                name: Survey(
                    text, present, {m: present & _matches(text, p) for m, p in _STYLES.items()}, percent & present
                )
            }
        return self._surveys[name]

    def looks_numeric(self, name: str) -> bool:
        if _is_number_type(self.cells.columns[name]):
            return True
        found = self.survey(name)
        return 2 * found.numeric.sum() >= found.present.sum()

    def _decimal_mark(self, name: str, found: Survey) -> str:
        if self.decimal or found.evidence:
            return self.decimal or max(found.fits, key=lambda mark: found.fits[mark].sum())
        if not (doubtful := _matches(found.text, "[.,]") & found.numeric & ~_matches(found.text, "[eE]")).any():
            return "."
        # Cells such as 1,234 or 1.234: only the other columns, or the delimiter, can say which is meant.
        others = set().union(
            *(
                self.survey(other).evidence
                for other, column in self.cells.columns.items()
                if pa.types.is_string(column.type) and self.looks_numeric(other)
            )
        )
        if len(others) == 1:
            return others.pop()
        if self.cells.delimiter != ";" and not _matches(found.text, ",").any():
            return "."
        raise InputError(
            f"{self._where(name, doubtful.argmax())} could have a decimal mark or a thousands mark. "
            "Say which is the decimal mark: data.read.decimal=point or data.read.decimal=comma."
        )

    def numbers(self, name: str) -> pd.Series:
        column = self.cells.columns[name]
        if _is_number_type(column):
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            found = self.survey(name)
            mark = self._decimal_mark(name, found)
            if (bad := found.present & ~found.fits[mark]).any():
                other = " with this column's decimal mark" if found.numeric[bad.argmax()] else ""
                raise InputError(
                    f"{self._where(name, bad.argmax())} is not a number{other} ({bad.sum()} such cell(s)). Correct it, "
                    f"list it in data.read.missing=[...], or set data.types.{name}=category or =ignore."
                )
            if found.percent.any() and (bare := found.present & ~found.percent).any():
                raise InputError(
                    f"{self._where(name, bare.argmax())} has no %, but other cells do. Write them all one way."
                )
            text = pc.if_else(pa.array(found.present), found.text, None)
            if mark == ",":
                plain = pc.replace_substring(pc.replace_substring_regex(text, "[. '’]", ""), ",", ".")
                text = pc.if_else(pc.match_substring_regex(text, r"\..*[eE]"), text, plain)
            elif _matches(text, "[, '’]").any():
                text = pc.replace_substring_regex(text, "[, '’]", "")
            values = pc.utf8_ltrim(text, "+").cast(pa.float64()).to_numpy(zero_copy_only=False) / np.where(
                found.percent, 100, 1
            )
        if (huge := np.abs(values) > 1e150).any():
            raise InputError(
                f"{self._where(name, huge.argmax())} is infinite or too large. Correct it, or leave it empty."
            )
        codes = [float(text) for text in self.layout.missing or () if re.fullmatch(_PLAIN.format(m=r"\."), text)]
        return pd.Series(np.where(np.isin(values, codes), np.nan, values) if codes else values, name=name)

    def categories(self, name: str, known: Sequence[str] = ()) -> pd.Series:
        """Spellings that differ only in case or spacing are one category; so are 1 and 1.0."""
        encoded = self._text(name).combine_chunks().dictionary_encode()
        indices, missing = pc.fill_null(encoded.indices, -1).to_numpy(), self._missing(_MISSING)
        texts = [_EXCEL_NUMBER.sub(r"\1", tidy(text)) for text in encoded.dictionary.to_pylist()]
        counts: Counter[str] = Counter()
        for text, count in zip(texts, np.bincount(indices + 1, minlength=len(texts) + 1)[1:], strict=True):
            counts[text] += count
        # The last spelling wins: a known one, or else the file's commonest.
        ranked = sorted(counts, key=lambda text: (counts[text], -len(text), text))
        spelling = {_identity(text): text for text in (*ranked, *known)}
        labels = [
            None if text.lower() in missing and text not in known else spelling[_identity(text)] for text in texts
        ]
        levels = pd.Index(sorted({label for label in labels if label is not None}), dtype=object)
        codes = np.append(levels.get_indexer(pd.Index(labels, dtype=object)), -1)[indices]
        return pd.Series(pd.Categorical.from_codes(codes, levels), name=name)


def _identity(text: str) -> str | Decimal:
    """What the spellings of one category share."""
    if re.fullmatch(r"[+-]?\d+(\.\d+|,\d\d?)?", text):
        return Decimal(text.replace(",", "."))
    return text.casefold() if len(text) > 1 else text  # the codes a and A stay apart
