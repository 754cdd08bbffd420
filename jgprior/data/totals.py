"""Rows whose numbers really are the sums or means of the rows around them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data.cells import Cells, is_numbers, matches
from jgprior.data.numbers import MISSING_NUMBERS, NumberScan, plain_numbers

_SUMS = r"(sub-?)?(totals?|totale|totaal|totalt|sum|suma|somme|summe|gesamt|all|overall)"
_MEANS = r"(average|avg|mean|mittelwert|moyenne)"
_LABEL_COLUMNS = 3


def _labels(cells: Cells) -> np.ndarray:
    """Each row's word for a total, if one of its first cells has one."""
    labels = np.full(len(cells.rows), "", object)
    for array in cells.arrays[:_LABEL_COLUMNS][::-1]:
        is_total = matches(array, rf"(?i)\b({_SUMS}|{_MEANS})\b")
        if is_total.any():
            labels[is_total] = pc.utf8_lower(array.filter(pa.array(is_total))).to_pylist()
    return labels


def _numbers(array: pa.ChunkedArray) -> np.ndarray:
    if is_numbers(array):
        return array.to_numpy()
    plain = plain_numbers(array)
    if plain is not None:
        return plain
    scan = NumberScan.of(array, MISSING_NUMBERS)
    return scan.values(max(scan.fits, key=lambda mark: scan.count(scan.fits[mark])))


def _agrees(values: np.ndarray, marked: np.ndarray, is_mean: np.ndarray) -> np.ndarray:
    """For each way to total and each marked row: is its number the total of the rows before it, after it, or of all?"""
    kept, indices = ~marked & np.isfinite(values), np.flatnonzero(marked)
    sums, counts = (np.r_[0, np.cumsum(each)] for each in (np.where(kept, values, 0), kept))
    before, after, zero = np.r_[0, indices[:-1]], np.r_[indices[1:], len(values)], 0 * indices
    first, last = np.array([before, indices, zero, zero]), np.array([indices, after, indices, zero + len(values)])
    count, stated = counts[last] - counts[first], values[indices]
    wanted = (sums[last] - sums[first]) / np.where(is_mean, np.maximum(count, 1), 1)
    # A total is rounded to the digits that it shows.
    shown = np.sum([np.abs(np.round(stated, digits) - stated) > 1e-12 for digits in range(8)], axis=0)
    slack = np.where(shown > 0, 0.51 * 10.0**-shown, 0) + 1e-9 * np.abs(wanted)
    return (count >= 2) & (np.abs(stated - wanted) <= slack)


def find_totals(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are totals, and those that are only named like one."""
    labels, ends_blank = _labels(cells), matches(cells.arrays[0][-1:], r"^[\s\pZ]*$")
    named = labels != ""
    # A last row with an empty first cell may be a total without a name.
    marked = named | ((np.arange(len(named)) == len(named) - 1) & ends_blank & (len(named) > 3))
    if not marked.any():
        return marked, marked
    is_mean = matches(pa.array(labels[marked], pa.string()), _MEANS)
    agreeing, filled = np.zeros((4, marked.sum())), np.zeros(marked.sum())
    for values in map(_numbers, cells.arrays):
        telling = np.isfinite(values[marked]) & (values[marked] != 0)
        agreeing, filled = agreeing + (_agrees(values, marked, is_mean) & telling), filled + telling
    best = agreeing.max(0)  # a total's own ratios need not be sums, so half is enough where it has a name
    passed = np.where(named[marked], (best > 0) & (2 * best >= filled + is_mean), (best > 1) & (best == filled))
    # A word that also names ordinary rows is a category, and agrees only by chance.
    _, kinds, counts = np.unique(labels[marked].astype(str), return_inverse=True, return_counts=True)
    totals = np.zeros_like(marked)
    totals[marked] = passed & (np.bincount(kinds, passed)[kinds] > counts[kinds] / 2)
    alone = np.zeros_like(marked)
    alone[marked] = (counts[kinds] == 1) & matches(pa.array(labels[marked], pa.string()), f"^(grand )?{_SUMS}:?$")
    return totals, alone & ~totals
