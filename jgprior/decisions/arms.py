"""An arm's posteriors after each of many results, by quadrature, and the chance that one arm beats another.

    P(treated − control > margin) = ∫ P(treated > c + margin)·p(c) dc

Each posterior has its own nodes. They start at the prior's quantiles and around the estimate, and are then spread
with the density p^(1/3), which is the best for the trapezoid rule.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.decisions.beliefs import Belief
from jgprior.decisions.outcomes import Outcome
from jgprior.estimators.inputs.frames import announce

_OFFSETS = np.sinh(np.linspace(-13, 13, 53))
"""From the estimate, in standard errors."""
_NODES = 96, 96, 513
_TOLERANCE = 2e-3
"""Between the integrals on all the nodes and on every second one. The first's own error is a third of that."""


def _interpolated(points: np.ndarray, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`np.interp`, row by row, in one call: the rows are laid end to end."""
    start, width = nodes[:, :1], nodes[:, -1:] - nodes[:, :1]
    in_line = lambda indices: (np.clip((indices - start) / width, 0, 1) + 2 * np.arange(len(nodes))[:, None]).ravel()
    return np.interp(in_line(points), in_line(nodes), values.ravel()).reshape(points.shape)


def _running(parts: np.ndarray) -> np.ndarray:
    """Each row's running share, from 0 to 1."""
    totals = np.pad(np.cumsum(parts, axis=1), ((0, 0), (1, 0)))
    return totals / totals[:, -1:]


def _cells(links: np.ndarray, densities: np.ndarray) -> np.ndarray:
    return np.diff(links) * (densities[:, 1:] + densities[:, :-1]) / 2


def _respread(links: np.ndarray, densities: np.ndarray, count: int) -> np.ndarray:
    """A quarter of the nodes follow the density's rise and fall, so that they find any cliff."""
    roots = np.cbrt(densities)
    shares = 3 * _running(_cells(links, roots)) + _running(np.abs(np.diff(roots)) + 1e-300)
    levels = np.broadcast_to(np.linspace(1e-3 / count, 4 - 1e-3 / count, count), (len(links), count))
    return _interpolated(levels, shares, links)


class Posteriors(NamedTuple):
    links: Float[np.ndarray, "results nodes"]
    below: Float[np.ndarray, "results nodes"]

    def take(self, indices: Any) -> "Posteriors":
        return Posteriors(self.links[indices], self.below[indices])

    @property
    def middles(self) -> np.ndarray:
        return (self.links[:, 1:] + self.links[:, :-1]) / 2

    @property
    def masses(self) -> np.ndarray:
        return np.diff(self.below)

    def quantiles(self, levels: Any) -> Float[np.ndarray, "results levels"]:
        return _interpolated(np.tile(levels, (len(self.links), 1)), self.below, self.links)


class Arm(NamedTuple):
    outcome: Outcome
    belief: Belief
    size: float

    def _densities(self, results: np.ndarray, links: np.ndarray) -> np.ndarray:
        logs = self.belief.log_density(links) + self.outcome.log_likelihood(results, self.size, links)
        return np.exp(logs - logs.max(1, keepdims=True))

    def posteriors(self, results: Float[np.ndarray, "results"]) -> Posteriors:
        distinct, indices = np.unique(results, return_inverse=True)
        distinct, landmarks = distinct[:, None], self.belief.landmarks
        centre, error = self.outcome.estimate(distinct, self.size or 1)
        links = np.sort(np.hstack([centre + error * _OFFSETS, np.tile(landmarks, (len(distinct), 1))]))
        densities = self._densities(distinct, links)
        for count in _NODES:
            links = _respread(links, densities, count)
            densities = self._densities(distinct, links)
        cells = _cells(links, densities)
        if not np.all(np.abs(_cells(links[:, ::2], densities[:, ::2]).sum(1) / cells.sum(1) - 1) < _TOLERANCE):
            announce(
                ["An arm's posterior could not be integrated well, so these chances are rough. Use a smoother prior."],
                [],
            )
        return Posteriors(links, _running(cells)).take(indices)


@np.errstate(divide="ignore")
def _chance_below(outcome: Outcome, first: Posteriors, second: Posteriors, margin: float) -> np.ndarray:
    """P(first < second + margin), as an integral over the second."""
    links = second.middles
    links = outcome.link(np.clip(outcome.value(links) + margin, *outcome.values)) if margin else links
    return np.sum(second.masses * _interpolated(links, first.links, first.below), axis=1)


def chance_above(
    outcome: Outcome, control: Posteriors, treated: Posteriors, margin: float
) -> Float[np.ndarray, "results"]:
    """P(treated − control > margin). It integrates over the narrower arm, across which the other's cdf is smooth."""
    control_width, treated_width = (np.median(np.diff(arm.quantiles([0.25, 0.75]))) for arm in (control, treated))
    if control_width < treated_width:
        return 1 - _chance_below(outcome, treated, control, margin)
    return _chance_below(outcome, control, treated, -margin)
