"""What all groups share at one time, for draws that are joint over groups.

A fit takes the groups' processes and noise to be independent. That is right for each row alone, but a total over groups
is far less certain if they move together. So let a share ρₖ of each term's variance be common to all groups: of the
rough process, the smooth one, and the noise. The groups' mean residuals at times s and t then have the covariance

    Σₖ aₖ²·Kₖ(s, t)·(ρₖ + (1 − ρₖ)·overlap(s, t)),        overlap = Σ over groups of their weights at s and at t

The shares maximise the restricted likelihood of those means, and are all zero unless that gains clearly.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped import series
from jgprior.grouped.model import Population
from jgprior.grouped.series import Common, Series
from jgprior.inference.predictive import Draws
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process

MAX_ROWS = 50_000
"""Of the whole groups that the shares are estimated from."""
_MAX_PERIODS = 120
_LEAST_GROUPS, _LEAST_CONTRASTS = 3, 3
_CLEAR = 3.0
"""Nats."""
_MOST = 0.99


def _periods(times: np.ndarray, num_groups: int) -> np.ndarray:
    """Each row's. A period is one time if there are few, and otherwise a run of times."""
    distinct, places, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(distinct) <= _MAX_PERIODS and len(times) >= 2 * len(distinct):
        return places
    count = min(_MAX_PERIODS, len(times) // num_groups)
    by_time = (np.cumsum(counts) - counts) * count // len(times)
    return np.unique(by_time, return_inverse=True)[1][places]


def _kernels(times: np.ndarray, process: Process) -> Float[Any, "2 times times"]:
    rough, smooth = np.abs(times[:, None] - times) / np.exp(process.log_lengths)[:, None, None]
    return np.array([np.exp(-rough), (1 + 3**0.5 * smooth) * np.exp(-(3**0.5) * smooth)])


def _best_shares(means: np.ndarray, common: np.ndarray, own: np.ndarray) -> np.ndarray:
    """`common` and `own` have each term's covariance of the means, were all of it shared or none."""
    from scipy.optimize import minimize

    def energy(roots: np.ndarray) -> float:
        covariance = own.sum(0) + np.tensordot(roots**2, common - own, 1)
        # The last term sends a share that the means cannot show to zero.
        return (means @ np.linalg.solve(covariance, means) + np.linalg.slogdet(covariance)[1] + roots @ roots) / 2

    best = minimize(energy, np.full(len(own), 0.3), method="L-BFGS-B", bounds=[(0, _MOST**0.5)] * len(own))
    return best.x**2 * (energy(0 * best.x) - best.fun > _CLEAR)


class Shocks(NamedTuple):
    """Under normal noise, amplitudes are multiples of a group's σ."""

    shares: Float[Any, "3"]
    variances: Float[Any, "3"]
    process: Process
    times: Float[Any, "times"]
    """Of the rows that the mean was learned from."""
    to_mean: Float[Any, "coefficients times"]
    """How shocks at those times move the estimate of the mean."""

    @classmethod
    def of(
        cls, likelihood: Likelihood, population: Population, rows: Series, effects: np.ndarray, scales: np.ndarray
    ) -> "Shocks | None":
        """`effects` and `scales` have each row's group's u and σ. None if the groups share nothing."""
        process, groups = population.process, np.unique(rows.groups, return_inverse=True)[1]
        if process is None or likelihood.output_shape or groups.max(initial=0) + 1 < _LEAST_GROUPS:
            return None
        smoothed, design, times = (
            series.smoothed(likelihood, population, rows),
            rows.design,
            rows.rows.x[:, process.feature],
        )
        noise = 1 / smoothed.precisions
        fitted = design @ population.mean + np.sum(design @ population.root * effects, axis=1)
        residuals = (smoothed.observations - fitted) / scales
        variances = np.r_[np.exp(2 * (process.log_amplitudes + rows.log_amplitudes)).mean(0), np.median(noise)]

        periods, weights = _periods(times, groups.max() + 1), 1 / (variances[:2].sum() + noise)
        weights /= np.bincount(periods, weights)[periods]
        mean_of = lambda values: np.bincount(periods, weights * values)
        by_group = np.zeros((groups.max() + 1, periods.max() + 1))
        np.add.at(by_group, (groups, periods), weights)
        distinct, places = np.unique(times, return_inverse=True)
        same_time = np.bincount(places, weights)[places]
        kernels = variances[:2, None, None] * _kernels(mean_of(times), process)
        own = np.array([*kernels * (by_group.T @ by_group), np.diag(mean_of(weights * noise))])
        common = np.array([*kernels, np.diag(variances[2] * mean_of(same_time)) if likelihood.is_normal else own[2]])

        # The mean has taken up whatever part of the shocks its inputs can follow, such as a trend.
        inverse = np.linalg.pinv(design.T @ design, rtol=1e-10, hermitian=True)
        totals = lambda codes: np.array([np.bincount(codes, column) for column in design.T])
        followed = np.column_stack([*map(mean_of, design.T)]) @ inverse @ totals(periods)
        contrasts, sizes, _ = np.linalg.svd(np.eye(len(followed)) - followed)
        contrasts = contrasts[:, sizes > 0.5]
        if contrasts.shape[1] < _LEAST_CONTRASTS:
            return None
        shares = _best_shares(
            mean_of(residuals) @ contrasts, *(contrasts.T @ each @ contrasts for each in (common, own))
        )
        shares[2] *= likelihood.is_normal
        return cls(shares, variances, process, distinct, inverse @ totals(places)) if shares.any() else None

    def drawn(self, rows: Series, draws: Draws) -> Common:
        """At these rows, less the error that the shocks have left in the mean."""
        times, places = np.unique(np.r_[self.times, rows.rows.x[:, self.process.feature]], return_inverse=True)
        sds = np.sqrt(self.shares * self.variances)
        path = series.paths(times, self.process._replace(log_amplitudes=np.log(sds[:2] + 1e-300)), draws)
        path += sds[2] * draws.rng.standard_normal(path.shape)
        in_mean = self.to_mean @ path[places[: len(self.times)]]
        return Common(np.sqrt(1 - self.shares), path[places[len(self.times) :]] - rows.design @ in_mean)
