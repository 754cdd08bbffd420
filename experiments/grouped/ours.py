"""A learned prior on a split, through the public estimators and with their defaults."""

import warnings
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from experiments.grouped.tables import Split
from jgprior import estimators
from jgprior.runner.execution.devices import release_compiled_programs


def _is_far(split: Split) -> list[np.ndarray]:
    """For each new group's scored rows: is it among the third of them all that lie longest after a seen row?"""
    times = split.x[split.time].to_numpy() if split.time else np.zeros(len(split.y))
    horizons = [times[scored] - times[seen].max() for seen, scored in split.new]
    least = np.quantile(np.concatenate(horizons), 2 / 3)
    return [each >= least for each in horizons]


def new_groups(split: Split, prior: Any) -> pd.DataFrame:
    kind, rows = estimators.Classifier if split.is_binary else estimators.Regressor, []
    for (seen, scored), is_far in zip(split.new, _is_far(split), strict=True):
        x, y, began = split.x.iloc[seen], split.y[seen], perf_counter()
        model = kind(prior).fit(x, y)
        found = {"milliseconds": 1000 * (perf_counter() - began), "coverage": np.nan, "far_held": 0, "far_rows": 0}
        x, y = split.x.iloc[scored], split.y[scored]
        if not split.is_binary:
            lower, upper = model.predict_interval(x).T
            is_held = (lower <= y) & (y <= upper)
            found |= {"coverage": is_held.mean(), "far_held": is_held[is_far].sum(), "far_rows": is_far.sum()}
        conflict = any("conflict" in line for line in model.warnings_)
        rows.append({**found, "loss": model.losses(x, y).mean(), "conflict": conflict})
    return pd.DataFrame(rows)


def learned(split: Split, n: int, seed: int, *, flexible: bool, time: str | None = None) -> Any:
    release_compiled_programs()
    rows = split.x.iloc[split.old], split.y[split.old], split.groups[split.old]
    with warnings.catch_warnings(action="ignore"):
        return estimators.learn_prior(*rows, n, flexible, seed, time=time)


def scores(split: Split, prior: Any) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):  # `new_groups` counts those of conflict
        groups = new_groups(split, prior)
    return {
        "loss": groups.loss.mean(),
        "coverage": groups.coverage.mean(),
        "far_coverage": groups.far_held.sum() / (groups.far_rows.sum() or np.nan),
        "conflicts": int(groups.conflict.sum()),
        "groups": len(groups),
        "milliseconds": groups.milliseconds.median(),
        "converged": prior.converged,
    }
