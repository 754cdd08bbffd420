"""Whether a batch repeats rows that a model already has, as a cumulative export does.

A new row can equal an old one by chance. Let q be the chance that two of a group's targets tie. Where ties are rare,
equal rows are counted in any order. Where they are common, the k-th rows of a group that have the same inputs are
paired, and nearly all pairs must agree. Either way, chance must explain the count less than once in a billion.
"""

import numpy as np
import pandas as pd
from scipy import special

from jgprior.models.table import Table

_RARE_TIES = 0.02
_NEARLY_ALL = 0.97
_BY_CHANCE = 1e-9


def _keys(rows: Table) -> pd.DataFrame:
    # In single precision, so that two parsers of one file agree.
    inputs = pd.DataFrame(np.column_stack([rows.codes, rows.x.astype(np.float32) + 0.0]))
    hashes = pd.util.hash_pandas_object(inputs, index=False).to_numpy()
    y = rows.y.astype(np.float32) + 0.0
    return pd.DataFrame({"inputs": hashes, "y": y, "row": hashes ^ pd.util.hash_array(y)})


def _paired(old: pd.DataFrame, new: pd.DataFrame, key: str) -> pd.DataFrame:
    """The k-th old row and the k-th new row of each key."""
    old, new = (rows.assign(rank=rows.groupby(key).cumcount()) for rows in (old, new))
    return old.merge(new, on=[key, "rank"], suffixes=("_old", "_new"))


def _tie_chance(rows: Table) -> float:
    """With one tie and one pair added, so that a few rows prove nothing."""
    pairs = lambda counts: float(np.sum(counts * (counts - 1)) / 2)
    frame = pd.DataFrame({"group": rows.codes[:, 0], "y": rows.y})
    within = (pairs(frame.value_counts()) + 1) / (pairs(frame.group.value_counts()) + 1)
    overall = (pairs(frame.y.value_counts()) + 1) / (pairs(np.array(len(frame))) + 1)
    return overall if overall < _RARE_TIES else max(within, overall)


def count_repeated(old: Table, new: Table) -> int:
    """0 unless they are clearly the same rows. `old` has those of the groups that `new` touches."""
    if not len(old.y):
        return 0
    old_keys, new_keys = _keys(old), _keys(new)
    if not old_keys.row.isin(new_keys.row).any():  # as is usual, and what follows costs more than the update
        return 0
    chance = _tie_chance(old)
    if chance < _RARE_TIES:
        count = len(_paired(old_keys, new_keys, "row"))
        candidates = new_keys.inputs.map(old_keys.inputs.value_counts()).sum()
        return count if special.pdtrc(count - 1, chance * candidates) < _BY_CHANCE else 0
    pairs = _paired(old_keys, new_keys, "inputs")
    count = int(np.sum(pairs.y_old == pairs.y_new))
    is_clear = count >= _NEARLY_ALL * len(pairs) and special.bdtrc(count - 1, len(pairs), chance) < _BY_CHANCE
    return count if is_clear else 0
