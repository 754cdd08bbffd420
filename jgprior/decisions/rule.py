"""The chance that a trial succeeds, as a sum over its control results.

    success(c, t) = Σ P(control result y | c)·P(the treated result is past boundary(y) | t)

A greater treated result makes its arm's posterior greater, whatever the prior, so bisection finds each boundary. A
normal outcome's results are taken on a lattice, between whose points the boundary is nearly straight.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from jgprior.decisions.arms import Arm, Posteriors, chance_above
from jgprior.errors import InputError

MAX_RESULTS = 100_000
_TAIL = 1e-8
_RESULTS_AT_ONCE = 512
_STEP = 0.25
"""Of the lattice, in standard errors."""
_SCORES = np.linspace(-6, 6, 2401)
_TIE = 1e-5
"""The quadrature's error. A probability this near the threshold is taken to equal it, and so is not above it."""


def _step(arm: Arm) -> float:
    return 1.0 if arm.outcome.is_count else _STEP * float(arm.outcome.estimate(0, arm.size or 1)[1])


def _ends(arm: Arm, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each true value, the first and last points of the lattice that matter."""
    if not arm.size:
        return np.zeros(len(values)), np.zeros(len(values))
    results, step = arm.outcome.results(values, arm.size), _step(arm)
    return np.floor(results.ppf(_TAIL) / step), np.ceil(results.isf(_TAIL) / step)


def _lattice(firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The union of the ranges."""
    order = np.argsort(firsts)
    reached = np.maximum.accumulate(lasts[order])
    starts = np.maximum(firsts[order], np.r_[-np.inf, reached[:-1] + 1])
    counts = np.maximum(reached - starts + 1, 0)
    if not counts.sum() <= MAX_RESULTS:
        raise InputError(
            f"The control arm has {counts.sum():.3g} possible results, and the limit is {MAX_RESULTS:,}. For counts "
            "this large, use a normal outcome; for `assurance`, a narrower prior."
        )
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts.astype(int))


class Rule(NamedTuple):
    """Succeed if P(sign·(treated − control) > margin) > threshold."""

    control: Arm
    treated: Arm
    threshold: float
    margin: float
    sign: int

    def probability(self, control: Posteriors, treated: Posteriors) -> np.ndarray:
        above = chance_above(self.control.outcome, control, treated, self.sign * self.margin)
        return np.clip(above if self.sign > 0 else 1 - above, 0, 1)

    def is_met(self, probabilities: Any) -> Any:
        return (
            probabilities > self.threshold + _TIE * min(1, 100 * (1 - self.threshold)) * self.control.outcome.is_count
        )

    def _boundaries(self, results: np.ndarray, first: float, last: float) -> np.ndarray:
        """Treated results above it succeed, or for a negative sign those up to it. It is sought in [first, last]."""
        control, step = self.control.posteriors(results), _step(self.treated)
        ends = np.tile([[first - 1], [last + 1]], len(results))
        scores = np.tile([[-9.0], [9.0]], len(results)) * self.sign + special.ndtri(self.threshold)
        while len(unsettled := np.flatnonzero(ends[1] - ends[0] > 1)):
            middle = np.floor(ends[:, unsettled].mean(0))
            chances = self.probability(control.take(unsettled), self.treated.posteriors(middle * step))
            side = (self.is_met(chances) == (self.sign > 0)).astype(int)
            ends[side, unsettled], scores[side, unsettled] = middle, np.clip(special.ndtri(chances), -9, 9)
        if self.treated.outcome.is_count:
            return ends[0]
        return step * (ends[0] + (special.ndtri(self.threshold) - scores[0]) / (scores[1] - scores[0]))

    def success(self, control: Float[np.ndarray, "n"], treated: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        outcome, size, step = self.control.outcome, self.control.size, _step(self.control)
        (firsts, lasts), (low, high) = _ends(self.control, control), _ends(self.treated, treated)
        lattice = _lattice(firsts, lasts) * step
        blocks = np.array_split(lattice, len(lattice) // _RESULTS_AT_ONCE + 1)
        boundaries = np.concatenate([self._boundaries(block, low.min(), high.max()) for block in blocks])

        def of_values(indices: np.ndarray) -> np.ndarray:
            if outcome.is_count:
                results = firsts[indices, None] + np.arange(np.max(lasts[indices] - firsts[indices]) + 1)
                weights = outcome.results(control[indices, None], size).pmf(results)
            else:
                results, weights = control[indices, None] + _SCORES * step / _STEP, np.exp(-(_SCORES**2) / 2)
            arm, boundary = (
                outcome.results(treated[indices, None], self.treated.size),
                np.interp(results, lattice, boundaries),
            )
            chances = arm.sf(boundary) if self.sign > 0 else arm.cdf(boundary)
            return np.sum(weights * chances, axis=-1) / weights.sum(-1)

        return np.concatenate([*map(of_values, np.array_split(np.arange(len(control)), len(control) // 128 + 1))])
