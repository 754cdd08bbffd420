"""A learned prior on a split, through the public estimators and with their defaults."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd

from experiments.grouped.tables import Split
from jgprior import estimators
from jgprior.runner.execution.devices import release_compiled_programs


def new_groups(split: Split, prior: Any) -> pd.DataFrame:
    kind, rows = estimators.Classifier if split.is_binary else estimators.Regressor, []
    for seen, scored in split.new:
        x, y, began = split.x.iloc[seen], split.y[seen], time.perf_counter()
        model = kind(prior).fit(x, y)
        found = {"milliseconds": 1000 * (time.perf_counter() - began), "coverage": np.nan}
        x, y = split.x.iloc[scored], split.y[scored]
        if not split.is_binary:
            lower, upper = model.predict_interval(x).T
            found["coverage"] = np.mean((lower <= y) & (y <= upper))
        conflict = any("conflict" in line for line in model.warnings_)
        rows.append({**found, "loss": model.losses(x, y).mean(), "conflict": conflict})
    return pd.DataFrame(rows)


def learned(split: Split, n: int, seed: int, *, flexible: bool) -> dict[str, float]:
    release_compiled_programs()
    old, began = split.old, time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # `new_groups` counts those of conflict
        prior = estimators.learn_prior(split.x.iloc[old], split.y[old], split.groups[old], n, flexible, seed)
        seconds, found = time.perf_counter() - began, new_groups(split, prior)
    return {
        "loss": found.loss.mean(),
        "seconds": seconds,
        "coverage": found.coverage.mean(),
        "conflicts": int(found.conflict.sum()),
        "groups": len(found),
        "milliseconds": found.milliseconds.median(),
        "converged": prior.converged,
    }
