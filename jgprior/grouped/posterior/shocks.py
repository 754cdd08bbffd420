"""What all groups share at one time, for draws that are joint over groups.

A fit takes the groups' processes and noise to be independent. That is right for each row alone, but a total over groups
is far less certain if they move together. So let a share ρₖ of each term's variance be common to all groups: of the
rough process, the smooth one, and the noise. The groups' mean residuals at times s and t then have the covariance

    Σₖ aₖ²·Kₖ(s, t)·(ρₖ + (1 − ρₖ)·overlap(s, t)),        overlap = Σ over groups of their weights at s and at t

The shares maximise the restricted likelihood of those means. Unless that gains clearly, nothing is shared. Otherwise
each group keeps 1 − ρₖ of each term. The shared sds rest on one short series, so they are drawn from their posterior,
with that of a slow drift which the mean's trend may have hidden.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.posterior import smoothing
from jgprior.grouped.posterior.effects import EffectMap
from jgprior.grouped.posterior.smoothing import Common
from jgprior.grouped.posterior.states import States
from jgprior.inference.predictive import Draws
from jgprior.models.layout import has_normal_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.models.table import Table, or_zero
from jgprior.priors.populations import Submodel

MAX_ROWS = 50_000
"""Of the whole groups that the shares are estimated from."""
_MAX_PERIODS = 60
_LEAST_GROUPS, _LEAST_CONTRASTS = 3, 3
_CLEAR = 3.0
"""Nats."""
_MOST = 0.99
_DRIFT_SPANS = 2.0
"""The drift is a rough process this many times as long as the rows' span."""
_PERSISTENT = 0.3
_CANDIDATES = 1024
_PRIOR_SCALES = np.array([1.0, 1.0, 1.0, 2.0])
"""Of half-normal priors on the sds of the three terms and the drift, as multiples of the whole shared sd."""


def _followed(rows: Table, is_linear: bool) -> Float[Any, "rows coefficients"]:
    """What the population's mean can follow. Of a curve, only its level is counted."""
    return rows.x if is_linear else np.ones((rows.num_rows, 1))


def _fitted(likelihood: Likelihood, submodel: Submodel, states: States, rows: Table) -> tuple[np.ndarray, np.ndarray]:
    """Under the likeliest component: each prepared row's output without its process or offset, and its σ."""
    component, effects = submodel.log_weights.argmax(), EffectMap.of(likelihood, submodel)
    parameters = effects.centre[component] + states.mean[:, component] @ effects.root[component].T
    coefficients, dispersion = effects.split(parameters)
    log_scales = np.zeros(len(parameters))
    if has_normal_noise(likelihood):
        log_scales = dispersion[:, 0] + np.sum(np.exp(states.level_log_weights) * states.level, axis=-1)[:, component]
    if submodel.predictor.is_linear:
        outputs = np.sum(rows.x * coefficients[rows.groups], axis=1)
    else:
        by_group = coefficients[np.unique(rows.groups), None]
        outputs = nonlinear.values_at(likelihood, submodel.predictor, rows.renumbered(), by_group)[:, 0]
    return outputs, np.exp(log_scales)[rows.groups]


def _periods(times: np.ndarray, num_groups: int) -> np.ndarray:
    """Each row's. A period is one time if there are few, and otherwise a run of times."""
    distinct, indices, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(distinct) <= _MAX_PERIODS and len(times) >= 2 * len(distinct):
        return indices
    count = min(_MAX_PERIODS, len(times) // num_groups)
    by_time = (np.cumsum(counts) - counts) * count // len(times)
    return np.unique(by_time, return_inverse=True)[1][indices]


class _Means(NamedTuple):
    """Contrasts of the periods' mean residuals which the mean's inputs cannot follow, with their covariances."""

    values: Float[Any, "contrasts"]
    common: Float[Any, "4 contrasts contrasts"]
    """Under each shared term and the drift, at a variance of 1."""
    separate: Float[Any, "3 contrasts contrasts"]
    """Under each of the groups' own terms, at its whole variance."""

    def energy(self, shared_variances: Float[Any, "... 4"], shares: Float[Any, "3"]) -> Any:
        covariance = np.tensordot(shared_variances, self.common, 1) + np.tensordot(1 - shares, self.separate, 1)
        squares = np.linalg.solve(covariance, self.values) @ self.values
        return (squares + np.linalg.slogdet(covariance)[1]) / 2

    def best_shares(self, variances: np.ndarray, is_free: np.ndarray) -> Float[Any, "3"]:
        from scipy.optimize import minimize

        def energy(roots: np.ndarray) -> float:
            # The last term sends a share that the means cannot show to zero.
            return self.energy(np.append(roots**2 * variances, 0), roots**2) + roots @ roots / 2

        best = minimize(energy, 0.3 * is_free, method="L-BFGS-B", bounds=[(0, _MOST**0.5 * free) for free in is_free])
        return best.x**2 * (energy(0 * best.x) - best.fun > _CLEAR)


class Shocks(NamedTuple):
    """Under normal noise, sds are multiples of a group's σ."""

    shares: Float[Any, "3"]
    sds: Float[Any, "candidates 4"]
    log_weights: Float[Any, "candidates"]
    process: Process
    times: Float[Any, "times"]
    """Of the rows that the mean was learned from."""
    to_mean: Float[Any, "coefficients times"]
    """How shocks at those times move the estimate of the mean."""
    is_linear: bool

    @classmethod
    def of(cls, likelihood: Likelihood, submodel: Submodel, states: States, rows: Table) -> "Shocks | None":
        """None if the groups share nothing."""
        population, groups = submodel.likeliest, rows.renumbered().groups
        process, is_linear = population.process, submodel.predictor.is_linear
        if process is None or likelihood.output_shape or groups.max(initial=0) + 1 < _LEAST_GROUPS:
            return None
        rows = submodel.prepare(rows)
        design, times = _followed(rows, is_linear), np.asarray(rows.time)
        smoothed = smoothing.smoothed(likelihood, population, rows)
        fitted, scales = _fitted(likelihood, submodel, states, rows)
        residuals, noise = (smoothed.observations - fitted) / scales, 1 / smoothed.precisions
        log_amplitudes = np.atleast_2d(process.log_amplitudes + or_zero(rows.log_amplitudes))
        variances = np.r_[np.exp(2 * log_amplitudes).mean(0), np.median(noise)]

        periods, weights = _periods(times, groups.max() + 1), 1 / (variances[:2].sum() + noise)
        weights /= np.bincount(periods, weights)[periods]
        mean_of = lambda values: np.bincount(periods, weights * values)
        totals = lambda codes: np.array([np.bincount(codes, column) for column in design.T])
        inverse = np.linalg.pinv(design.T @ design, rtol=1e-10, hermitian=True)
        followed = np.column_stack([*map(mean_of, design.T)]) @ inverse @ totals(periods)
        contrasts, sizes, _ = np.linalg.svd(np.eye(len(followed)) - followed)
        contrasts = contrasts[:, sizes > 0.5]
        if contrasts.shape[1] < _LEAST_CONTRASTS:
            return None

        distinct, indices = np.unique(times, return_inverse=True)
        gaps = np.abs(mean_of(times)[:, None] - mean_of(times))
        rough = np.exp(-gaps / np.exp(process.log_lengths[0]))
        reach = 3**0.5 * gaps / np.exp(process.log_lengths[1])
        smooth = (1 + reach) * np.exp(-reach)
        white = np.diag(mean_of(np.bincount(indices, weights)[indices]))
        common = np.array([rough, smooth, white, np.exp(-gaps / (_DRIFT_SPANS * np.ptp(times)))])
        by_group = np.zeros((groups.max() + 1, len(gaps)))
        np.add.at(by_group, (groups, periods), weights)
        overlap = by_group.T @ by_group
        separate = np.array(
            [variances[0] * rough * overlap, variances[1] * smooth * overlap, np.diag(mean_of(weights * noise))]
        )
        means = _Means(
            mean_of(residuals) @ contrasts, contrasts.T @ common @ contrasts, contrasts.T @ separate @ contrasts
        )

        # Only normal noise is added to the outputs, and so only that can be shared.
        shares = means.best_shares(variances, np.array([True, True, likelihood.is_normal]))
        if not shares.any():
            return None
        sds = np.abs(np.random.default_rng(0).normal(0, _PRIOR_SCALES * (shares @ variances) ** 0.5, (_CANDIDATES, 4)))
        # Half have only the terms that were detected, and a drift only if those last from one period to the next.
        persistence = shares * variances @ np.diagonal(common[:3], 1, 1, 2).mean(1) / (shares @ variances)
        sds[::2] *= np.append(shares > 1e-3, persistence > _PERSISTENT)
        return cls(shares, sds, -means.energy(sds**2, shares), process, distinct, inverse @ totals(indices), is_linear)

    def drawn(self, rows: Table, draws: Draws) -> Common:
        """At these rows, less the error that the shocks have left in the mean."""
        times, indices = np.unique(np.r_[self.times, rows.time], return_inverse=True)
        rough, smooth = self.process.log_lengths
        white = draws.rng.standard_normal((len(times), draws.size))
        drift = np.log(_DRIFT_SPANS * np.ptp(self.times))
        terms = smoothing.paths(times, 0, rough, draws), smoothing.paths(times, 1, smooth, draws), white
        sds = self.sds[draws.choices(self.log_weights[None])[0]]
        path = np.einsum("ktd,dk->td", [*terms, smoothing.paths(times, 0, drift, draws)], sds)
        in_mean = self.to_mean @ path[indices[: len(self.times)]]
        return Common(
            np.sqrt(1 - self.shares), path[indices[len(self.times) :]] - _followed(rows, self.is_linear) @ in_mean
        )
