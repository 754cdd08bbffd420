"""Rows that are copies of each other, and folds that keep them together."""

from typing import Any

import numpy as np
import pandas as pd

from jgprior.data.dataset import Dataset, as_array

_BY_CHANCE = 0.05
"""Equal rows are copies if their columns, drawn independently, would repeat them less often than this."""


def _mixed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))


def _hashes(values: Any) -> np.ndarray:
    if isinstance(values, pd.Categorical):
        return np.append(pd.util.hash_array(np.asarray(values.categories, object)), np.uint64(0))[values.codes]
    if values.dtype.kind != "f":
        return pd.util.hash_array(np.asarray(values, object))
    # In single precision, so that two parsers of one file agree.
    with np.errstate(over="ignore"):
        return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)


def _parts(data: Dataset) -> list[Any]:
    others = [as_array(each) for each in (data.column,) if each is not None]
    return [*(data.arrays[name] for name in sorted(data.arrays)), *others]


def _are_copies(parts: list[Any], kinds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, whether it repeats more than chance explains. Its own copies do not count as evidence."""
    of_kind, total = np.bincount(kinds, weights)[kinds], weights.sum()
    repeats = of_kind > 1
    if not repeats.any():
        return repeats
    others, log_chance = np.maximum(total - of_kind[repeats], 1), 0.0
    for part in parts:
        codes = pd.factorize(part, use_na_sentinel=False)[0]
        log_chance += np.log((np.bincount(codes, weights)[codes][repeats] - of_kind[repeats] + 0.01) / others)
    repeats[repeats] = log_chance + np.log(total) < np.log(_BY_CHANCE)
    return repeats


def fold_weights(data: Dataset, labels: np.ndarray, num_folds: int, seed: int) -> np.ndarray:
    """How much of each row's weight each fold holds, as [rows, folds]. The order of the rows changes nothing.

    A group stays whole, and so do copies. Rows that repeat by chance are dealt out like any others, and a row
    of whole weight k like k rows. Each class is spread evenly.
    """
    weights, parts = np.ones(len(data)) if data.weights is None else data.weights, _parts(data)
    target = labels.astype(float) if labels.dtype.kind == "i" else data.target.to_numpy(float)
    keys = np.full(len(data), seed + 1, np.uint64)
    for part in [data.groups] if data.groups is not None else [*parts, target]:
        keys = _mixed(keys + _hashes(part))
    is_stratified = labels.dtype.kind == "i" and data.groups is None
    if is_stratified:
        keys = (labels.astype(np.uint64) << np.uint64(56)) | (keys >> np.uint64(8))
    kinds = np.unique(keys, return_inverse=True)[1]
    whole = np.ones(len(data), bool)
    if data.groups is None:
        whole = (weights % 1 != 0) | _are_copies(parts, kinds, weights)
    order = np.argsort(kinds, kind="stable")
    whole, kinds = whole[order], kinds[order]
    # Units are dealt in turn. Rows that stay together are one unit, which the last of them uses up.
    units = np.where(whole, np.append(kinds[1:] != kinds[:-1], True), weights[order]).astype(np.int64)
    ahead = (np.arange(num_folds) - (np.cumsum(units) - units)[:, None]) % num_folds
    dealt = np.where(whole[:, None], (ahead == 0) * weights[order, None], -((ahead - units[:, None]) // num_folds))
    by_row = np.empty(dealt.shape)
    by_row[order] = dealt
    return by_row


def copy_labels(data: Dataset) -> np.ndarray | None:
    """A label for each row that only its copies share; None if there are none."""
    parts, keys = _parts(data), np.ones(len(data), np.uint64)
    for part in [*parts, as_array(data.target)]:
        keys = _mixed(keys + _hashes(part))
    kinds = np.unique(keys, return_inverse=True)[1]
    copies = _are_copies(parts, kinds, np.ones(len(data)))
    return np.where(copies, kinds, len(data) + np.arange(len(data))) if copies.any() else None
