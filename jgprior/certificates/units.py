"""The independent units of a certificate, rows or whole groups, and what is known to spoil their independence."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jgprior._core.batches import checksum, count_rows, row_bytes, take_rows
from jgprior._core.checks import check_range, is_concrete
from jgprior._core.types import Batch, Key
from jgprior.errors import InputError
from jgprior.models.base import labelled

MANY_REPEATS = 0.1


def group_codes(groups: Any, n: int) -> np.ndarray | None:
    if groups is not None and np.shape(groups) != (n,):
        raise InputError(f"`groups` needs one label for each of {n} rows, but has shape {np.shape(groups)}.")
    return None if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]


def real_rows(model: Any, rows: Batch, groups: Any) -> tuple[Batch, np.ndarray | None]:
    """Without the sequences that are all padding, which would count as flawless; and the others' groups as codes."""
    codes, parts = group_codes(groups, count_rows(rows)), labelled(model, rows)
    if parts is None or np.ndim(parts[2]) < 2:
        return rows, codes
    is_real = np.asarray(parts[2]).reshape(len(parts[2]), -1).any(1)
    if not is_real.any():
        raise InputError("The mask marks no token as real, so there is nothing to certify. Real tokens are True, or 1.")
    kept = np.flatnonzero(is_real)
    return take_rows(rows, kept), None if codes is None else group_codes(codes[kept], len(kept))


def shares_of(groups: Any) -> tuple[np.ndarray, int]:
    """Each row's share of the mean over groups, and the number of groups."""
    _, codes, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    return 1 / (sizes[codes] * len(sizes)), len(sizes)


def split_for_certificate(key: Key, n: int, prior_fraction: float, groups: Any = None) -> tuple[Any, Any]:
    """Random, and never stratified: the split must not look at the rows. A group stays whole."""
    check_range("prior_fraction", prior_fraction, 0, 1, open_ends=True)
    codes = group_codes(groups, n)
    total, unit = (n, "rows") if codes is None else (int(codes.max()) + 1, "groups")
    count = round(prior_fraction * total)
    if not 0 < count < total:
        raise InputError(f"With {total} {unit}, a share of {prior_fraction:g} leaves one part empty. Use more {unit}.")
    order = jax.random.permutation(key, total)
    if codes is None:
        return order[:count], order[count:]
    first = np.isin(codes, np.asarray(order[:count]))
    return np.flatnonzero(first), np.flatnonzero(~first)


def repeated_share(rows: Batch, earlier: Batch | None = None) -> float:
    """The share of `rows` that equal one of `earlier`; without those, an earlier one of themselves."""
    if not is_concrete(rows, earlier):
        return 0.0
    hashes = row_bytes(rows)
    if earlier is None:
        return 1 - len(set(hashes)) / len(hashes)
    known = set(row_bytes(earlier))
    return sum(row in known for row in hashes) / len(hashes)


def check_unseen(data: Batch, checksums: Iterable[str], owner: object) -> None:
    known = set(checksums)
    if known and checksum(data) in known:
        raise seen_error(owner)


def seen_error(owner: object) -> InputError:
    return InputError(f"{owner} was learned from these very rows, so it cannot certify them. Use new rows.")


def check_not_trained_on(model: Any, data: Batch) -> None:
    """For a model that says which rows its weights have seen."""
    trained_on = getattr(model, "trained_on", None)
    if trained_on is not None and (share := repeated_share(data, trained_on)) > 0:
        raise InputError(
            f"{share:.0%} of these rows equal rows that the model was trained on, so they cannot certify it. Use new "
            "rows. If the match is chance, as with a few categories, leave out `trained_on`."
        )
