"""What to add to a model's covariance Σ, where its units show it to be too sure. It runs on the host.

With gᵤ each unit's score and H the rows' Hessian, a term d·θ has the sampling variance Σᵤ (dᵀΣ·gᵤ)². The model expects
dᵀΣHΣd. A term is widened only if the first is clearly larger, by Satterthwaite's degrees of freedom ν for that sum. Its
excess is added along its own regression on the others, so that what is well known stays so.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

LEAST_UNITS = 10
_Z = 1.6448536269514722
"""The end of a normal's 90% interval."""
_CLEAR = 1.5
"""Standard errors of a variance."""
_LEAST_RATIO = 1.05
"""Of sds."""
_LEAST_FREEDOM = 3
Scores = tuple[Float[Any, "units d"], Float[Any, "units"]]
"""With how many times each unit counts."""


def student_factor(freedom: Any) -> Any:
    """Student's 95% quantile over the normal's, by Fisher's expansion. From 3 degrees of freedom it is within 1%."""
    first, second = (_Z**2 + 1) / 4, (5 * _Z**4 + 16 * _Z**2 + 3) / 96
    third = (3 * _Z**6 + 19 * _Z**4 + 17 * _Z**2 - 15) / 384
    return 1 + first / freedom + second / freedom**2 + third / freedom**3


def _added(sandwich: np.ndarray, directions: np.ndarray, excess: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Columns of a pivoted Cholesky factor, each scaled to make up one term's excess and to leave the earlier alone."""
    columns, variances = [], np.sum(directions @ sandwich * directions, axis=1)
    is_left = excess > 0
    while is_left.any():
        term = int(np.argmax(np.where(is_left, excess / variances, -np.inf)))
        is_left[term] = False
        column = sandwich @ directions[term]
        left = column @ directions[term]
        if left > 1e-12 * variances[term] and excess[term] > 0:
            sandwich = sandwich - np.outer(column, column) / left
            columns.append(column * np.sqrt(min(excess[term] / left, limits[term]) / left))
            excess = excess - (directions @ columns[-1]) ** 2
    return np.reshape(columns, (len(columns), len(sandwich))).T


@np.errstate(all="ignore")
def widening(
    blocks: Iterable[Scores],
    covariance: Float[Any, "d d"],
    hessian: Float[Any, "d d"],
    directions: Float[Any, "terms d"],
    *,
    are_rows: bool,
    reported: Float[Any, "d d"] | None = None,
) -> Float[Any, "d widened"]:
    """A root of what to add. With few units, or where nothing is clear, it has no columns.

    Args:
        are_rows: Each unit is one row, so that every fitted parameter uses one up.
        reported: The covariance that will be added to, if it allows for more than `covariance` does.
    """
    to_terms, size = covariance @ directions.T, len(covariance)
    count, total, outer, fourth = 0.0, np.zeros(size), np.zeros((size, size)), np.zeros(len(directions))
    for scores, weights in blocks:
        weighted, squares = scores.T * weights, np.square(scores @ to_terms)
        count, total, outer = count + weights.sum(), total + weighted.sum(1), outer + weighted @ scores
        fourth += weights @ np.square(squares)
    left = count - (np.sum(covariance * hessian) if are_rows else 0)
    if not (left >= LEAST_UNITS and np.isfinite(outer).all()):
        return np.zeros((size, 0))

    of_terms = lambda matrix, sides: np.sum(sides * (matrix @ sides), axis=0)
    freedom = np.clip(3 * of_terms(outer, to_terms) ** 2 / fourth - 2, _LEAST_FREEDOM, left - 1)
    outer = (outer - np.outer(total, total) / count) * count / left
    unbiased = (freedom + 1) / freedom  # the few units that decide a term are fitted too well
    seen, expected = of_terms(outer, to_terms) * unbiased, of_terms(hessian, to_terms)
    wanted = of_terms(covariance, directions.T) - expected + student_factor(freedom) ** 2 * seen
    current = of_terms(covariance if reported is None else reported, directions.T)
    is_clear = (seen > expected * (1 + _CLEAR * np.sqrt(2 / freedom))) & (wanted > _LEAST_RATIO**2 * current)
    limits = unbiased * student_factor(freedom) ** 2
    return _added(covariance @ outer @ covariance, directions, np.where(is_clear, wanted - current, 0), limits)
