"""The default prior for a table. It did best on small real ones; see experiments/table_defaults.py."""

from typing import Any

import numpy as np

STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1000)
"""The L2 strengths that a classifier averages over, beside zero."""
CLASSIFIER_SCALE = 30.0
"""Of the normal base under those, which is all that the intercept has."""
SHARED_SCALE = 0.2
"""A regression's weights are normal, with a precision that is exponential with mean 1/0.2²."""
INTERCEPT_SCALE = 10.0
WIDE_SCALE = 100.0
MAX_CELLS_FOR_NUTS = 100_000
FEW_ROWS = 20
MAX_ROWS_FOR_MCLMC = 10_000
LAYER_RATE = 1.0
"""Of a network's `LayerScales`. Lower, it shrinks the hidden layers of a smooth, precise function too far."""


def has_plenty_of_rows(rows: float, coefficients: int) -> bool:
    """Then shrinking gains next to nothing, and no precision above 1 is offered, so the data set the estimates."""
    return rows >= 1000 and rows >= 50 * coefficients


def strengths(rows: float, coefficients: int) -> np.ndarray:
    """Strongest first. A few rows cannot show that a weak prior is safe."""
    grid = np.array([0, *STRENGTHS][::-1])
    if has_plenty_of_rows(rows, coefficients):
        return grid[grid <= 1]
    return grid[grid >= 1] if rows < FEW_ROWS else grid


def shared_precisions(rows: float, coefficients: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid for a regression's shared precision, and the logarithms of its prior weights."""
    grid = np.geomspace(0.005, 1, 8) if has_plenty_of_rows(rows, coefficients) else np.geomspace(0.005, 250, 24)
    return grid, np.log(grid) - SHARED_SCALE**2 * grid


def as_settings(is_classification: bool, cells: int, spare: Any = ("log_scale",)) -> dict[str, Any]:
    """The same prior in a config's words, for a fit that changes part of it."""
    if is_classification:
        return {
            "prior": {"name": "l2", "base_scale": CLASSIFIER_SCALE, "spare": ["bias"]},
            "select": {"strength": list(STRENGTHS), "average": True},
        }
    sampler = {"name": "nuts", "num_chains": 2, "num_warmup": 250, "num_samples": 1000, "target_accept": 0.9}
    return {
        "prior": {"name": "shared_scale", "spare": ["bias", *spare]},
        "inference": sampler if cells <= MAX_CELLS_FOR_NUTS else "laplace",
    }


def network_args(likelihood: Any, num_rows: int, given: dict[str, Any]) -> dict[str, Any]:
    """Those of `model=mlp`, under any that were given."""
    args: dict[str, Any] = {"width": 16 if num_rows <= MAX_ROWS_FOR_MCLMC else 64, "depth": 2, "activation": "silu"}
    if likelihood.is_normal and likelihood.parameters() and "noise_scale" not in given:
        args["varying_noise"] = True
    return args | given
