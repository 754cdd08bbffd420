"""Which solver fits a table, and how.

| the case | the solver |
| --- | --- |
| a prior with a curve | importance sampling of the curve's parameters |
| a method was named, or the others do not suit | that method, or NUTS or Laplace's approximation |
| classes under the default prior | L2 modes, averaged by their cross-validated likelihood |
| anything else | each Gaussian of the prior is updated: exactly for normal noise, else by Laplace's approximation |
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior import _defaults
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.fits import defaults, incomplete
from jgprior.estimators.fits.curves import fit_under_curve
from jgprior.estimators.fits.pilots import Pilot, allowed_for_gaps, some_rows
from jgprior.estimators.inputs import readings
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.results.beyond import reach_by_group
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted, named_draws
from jgprior.grouped.series_update import update
from jgprior.inference.linear import Design, LinearRows, Site, count_own, linear_like
from jgprior.inference.ridge_path import by_likelihood, ridge_path
from jgprior.inference.updating import Update, centred_prior
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians

MAX_FOR_PATH = 1200
MAX_FOR_GRID = 500
"""Parameters. Past these, dense matrices cost more than the general methods do."""
_ROWS_A_PARAMETER = 4
"""With fewer, a joint mode takes the noise for far less than it is."""


def _pilot(blank: Fitted, rows: LinearRows) -> Pilot:
    prior = centred_prior(blank.likelihood, rows, 1.0, defaults.INTERCEPT_SCALE)
    posterior = update(blank.likelihood, [prior], rows, check=False)
    return Pilot(blank.with_results(members=posterior.members), posterior.log_evidence)


@dataclasses.dataclass(frozen=True)
class Task:
    blank: Fitted
    data: Dataset
    rows: LinearRows
    folds: Callable[[], np.ndarray]
    """Each row's weight in each fold."""
    carried: CarriedPrior | None
    is_wide: bool
    lam: float
    method: Any
    seed: int
    own_discount: incomplete.Discount | None = None
    on_gaps: tuple[str, ...] = ()

    def with_gaps_allowed_for(self) -> "Task":
        if self.carried or self.size > MAX_FOR_PATH or self.blank.encoding.imputation is None:
            return self
        some = some_rows(self.data)
        pilot = lambda blank, rows: _pilot(blank, rows.take(some))
        blank, rows, discount, notes = allowed_for_gaps(pilot, self.blank, self.data, self.rows)
        return dataclasses.replace(self, blank=blank, rows=rows, own_discount=discount, on_gaps=notes)

    @property
    def tilt(self) -> float:
        return self.carried.tilt_weight if self.carried else 0.0

    @functools.cached_property
    def missing(self) -> dict[str, np.ndarray]:
        """By column, the rows that lack an input, under a carried prior."""
        is_allowed_for = self.carried and self.carried.members and not self.carried.curve
        return incomplete.gaps(self.data, self.blank) if is_allowed_for else {}

    @functools.cached_property
    def discount(self) -> incomplete.Discount | None:
        """Of the incomplete rows. Under a carried prior, by its slopes and noise and then by the group's own."""
        if self.carried is None:
            return self.own_discount
        if not self.missing:
            return None
        by_prior = incomplete.discount(self.carried.without_rows(), self.data, self.rows, is_one_group=True)
        posterior = update(
            self.blank.likelihood, self.carried.members, by_prior.applied(self.rows), self.lam, check=False
        )
        own = _updated(self.blank, posterior, self.rows.take(slice(0)), self.lam)
        return incomplete.discount(own, self.data, self.rows, is_one_group=True)

    def counted(self, rows: LinearRows) -> LinearRows:
        """As their likelihood counts them, before λ."""
        likelihood, time = self.blank.likelihood, self.blank.time_feature
        if time is not None and readings.applies(likelihood) and self.lam and len(rows.y):
            # λ would count a reading more than once, just as a weight would.
            typical = readings.typical_weight(self.blank.encoding, self.data)
            own = Readings.of(rows, time, np.zeros(len(rows.y), int))
            rows = own.counted_once(likelihood, rows._replace(weights=self.lam * rows.weights), typical)
            rows = rows._replace(weights=rows.weights / self.lam)
        return self.discount.applied(rows) if self.discount else rows

    @property
    def size(self) -> int:
        outputs, own = count_own(self.blank.likelihood)
        return outputs * (1 + self.rows.x.shape[1]) + own

    @property
    def is_ridge(self) -> bool:
        likelihood = self.blank.likelihood
        return not (self.carried or self.is_wide) and likelihood.has_classes and likelihood.is_convex and self.lam > 0

    @property
    def needs_a_method(self) -> bool:
        if self.method is not None:
            return True
        if self.carried:
            return not self.carried.members
        likelihood, size = self.blank.likelihood, self.size
        has_other_noise = not likelihood.is_normal and "log_scale" in likelihood.parameters()
        if has_other_noise and self.rows.weights.sum() < _ROWS_A_PARAMETER * size:
            return True
        return size > (MAX_FOR_PATH if self.is_ridge else MAX_FOR_GRID)


class Solved(NamedTuple):
    fitted: Fitted
    method: str
    """In words."""
    without_fold: Callable[[int], Fitted] | None = None
    """None where refitting would be slow."""
    update: Update | None = None
    chosen_strength: float | None = None


def shared_scale_prior(likelihood: Likelihood, rows: LinearRows) -> Member:
    precisions, log_weights = defaults.shared_precisions(rows.weights.sum(), rows.x.shape[1] + 1)
    return centred_prior(likelihood, rows, precisions**-0.5, defaults.INTERCEPT_SCALE, log_weights)


def _under_curve(task: Task) -> Solved:
    assert task.carried is not None
    if task.method is not None or task.tilt:
        raise InputError("A curve's prior has a sampler of its own. Leave out any method, inference and tilt.")
    return Solved(fit_under_curve(task.carried, task.data, task.rows, task.lam, task.seed), "sampling")


def _by_method(task: Task) -> Solved:
    from jgprior.estimators.fits.general import fit_by_method, key_for_rows

    rows = task.rows._replace(weights=task.rows.weights * task.discount.kept) if task.discount else task.rows
    prior = task.carried or ("wide" if task.is_wide else None)
    folds = task.folds if task.is_ridge else None
    key = key_for_rows(jax.random.key(task.seed), task.data)
    return Solved(*fit_by_method(task.blank, rows, prior, task.method, task.lam, folds, key))


def _averaged_modes(task: Task) -> Solved:
    """On separable rows, that beats any one Gaussian."""
    likelihood, rows, lam = task.blank.likelihood, task.rows, task.lam
    like = linear_like(likelihood, rows.x.shape[1])
    outputs = count_own(likelihood)[0]
    strengths = defaults.strengths(rows.weights.sum(), rows.x.shape[1] + 1)
    is_weight = np.arange(outputs * (1 + rows.x.shape[1])) >= outputs
    base = defaults.CLASSIFIER_SCALE**-2
    kept = task.discount.kept[:, None] if task.discount else 1
    design = Design.of(likelihood, rows._replace(weights=lam * kept * task.folds()))
    path = ridge_path(design, base, strengths[:, None] * is_weight, len(defaults.STRENGTHS) + 1)
    chosen = by_likelihood(path.losses / lam)

    def without_fold(index: int) -> Fitted:
        return task.blank.with_results(thetas=named_draws(path.fits[chosen, index], like))

    best = int(np.nanargmin(path.losses))
    precision = base + strengths[best] * is_weight
    root = np.linalg.inv(np.linalg.cholesky(path.hessian + np.diag(precision))).T
    posterior = Gaussians(np.zeros(1), path.fits[chosen, -1].mean(0)[None], root[None], like)
    mode = path.fits[best, -1]
    site = Site.at(mode, -precision * mode / lam, path.hessian / lam)
    problem = "Some fits did not converge in cross-validation. Look for wild values."
    warnings = () if path.converged[chosen].all() else (problem,)
    fitted = without_fold(-1).with_results(members=(Member(posterior),), site=site, warnings=warnings)
    method = "L2 fits at several strengths, averaged by their cross-validated likelihood"
    return Solved(fitted, method, without_fold, chosen_strength=float(strengths[best]))


def _updated(blank: Fitted, posterior: Update, rows: LinearRows, lam: float) -> Fitted:
    fitted = blank.with_results(members=posterior.members)
    if posterior.draws is not None:
        some = posterior.draws[:: len(posterior.draws) // _defaults.NUM_AVERAGED + 1]
        shuffled = fitted.generator(0).permutation(some)  # or else two fits' draws would rise and fall together
        return fitted.with_results(thetas=named_draws(shuffled, posterior.members[0].gaussians.like))
    x = rows.x[rows.weights > 0] if fitted.is_flexible else None
    reach = None if x is None else reach_by_group(x, np.zeros(len(x), int), 1)
    series = rows._replace(weights=lam * rows.weights) if blank.about.time else None
    return fitted.with_results(series=series, reach=reach)


def _prior_members(task: Task) -> Sequence[Member]:
    if task.carried:
        return task.carried.members
    if task.is_wide:
        return [centred_prior(task.blank.likelihood, task.rows, defaults.WIDE_SCALE, defaults.WIDE_SCALE)]
    return [shared_scale_prior(task.blank.likelihood, task.rows)]


def _by_updating(task: Task) -> Solved:
    likelihood, members, rows = task.blank.likelihood, _prior_members(task), task.counted(task.rows)
    posterior = update(likelihood, members, rows, task.lam, task.tilt)
    site = posterior.site if members[posterior.best].is_plain else None
    fitted = _updated(task.blank, posterior, rows, task.lam).with_results(site=site, warnings=tuple(posterior.problems))
    if posterior.draws is not None:
        return Solved(fitted, "sampling, since Laplace's approximation failed its check", update=posterior)

    def without_fold(index: int) -> Fitted:
        kept = task.counted(task.rows._replace(weights=task.rows.weights - task.folds()[:, index]))
        return _updated(task.blank, update(likelihood, members, kept, task.lam, task.tilt, check=False), kept, task.lam)

    is_exact = likelihood.is_normal and not task.tilt
    return Solved(fitted, "the exact posterior" if is_exact else "Laplace's approximation", without_fold, posterior)


def solve(task: Task) -> Solved:
    if task.carried and task.carried.curve:
        return _under_curve(task)
    if task.needs_a_method:
        return _by_method(task)
    return _averaged_modes(task) if task.is_ridge else _by_updating(task)
