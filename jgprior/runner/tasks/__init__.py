"""What a trial does. Each module has `check(settings)`, and `run(settings, job) -> Outcome`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_MAX_COEFFICIENTS = 30


@dataclasses.dataclass
class Outcome:
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Scalars: one column each in the results."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the report and `predict` need beyond those."""
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    save_prior: Callable[[Path], None] | None = None
    error: str | None = None
    """Set if the trial failed."""


def largest_weights(weights: np.ndarray, encoding: Any) -> list[Any]:
    """Name, mean, and the 5% and 95% points of the largest weights."""
    names = encoding.feature_names if encoding else [f"x{i + 1}" for i in range(weights.shape[1])]
    if weights.ndim == 3:
        classes = encoding.classes if encoding and encoding.classes else range(weights.shape[2])
        names = [f"{name} → {label}" for name in names for label in classes]
        weights = (weights - weights.mean(-1, keepdims=True)).reshape(len(weights), -1)
    mean, (low, high) = weights.mean(0), np.quantile(weights, [0.05, 0.95], axis=0)
    return [[names[i], mean[i], low[i], high[i]] for i in np.argsort(-np.abs(mean), kind="stable")[:_MAX_COEFFICIENTS]]
