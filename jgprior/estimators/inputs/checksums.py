"""The checksums by which a certificate refuses the rows that its prior has seen."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from jgprior._core.batches import checksum
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding

_MAX_CHECKED_GROUPS = 1000


def checksums(data: Dataset, encoding: Encoding | None) -> list[str]:
    """Of all the rows and of each group's, as a table and as encoded, so that a certificate can refuse them."""
    parts: list[Any] = [slice(None)]
    if data.groups is not None:
        codes = np.unique(data.groups, return_inverse=True)[1]
        order = np.argsort(codes, kind="stable")
        parts += np.split(order, np.cumsum(np.bincount(codes))[:-1])[:_MAX_CHECKED_GROUPS]
    hashes = dataclasses.replace(data, groups=None).row_hashes
    batch = encoding.batch(data, np.float32) if encoding else [a for a in (data.features, data.target) if a is not None]
    found = [hashlib.sha256(np.sort(hashes[part]).tobytes()).hexdigest() for part in parts]
    return found + [checksum([leaf[part] for leaf in batch]) for part in parts]
