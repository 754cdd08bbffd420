"""Which solver fits a table, and how.

| the case | the solver |
| --- | --- |
| a method was named, or the others do not suit | that method, or NUTS or Laplace's approximation |
| a carried prior of populations or Gaussians | `condition`, as for any number of groups |
| classes under the default prior | L2 modes, averaged by their cross-validated likelihood |
| anything else | each Gaussian of the prior is updated: exactly for normal noise, else by Laplace's approximation |
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior import _defaults
from jgprior.data.dataset import Dataset
from jgprior.estimators.fits import defaults, incomplete
from jgprior.estimators.fits.pilots import Pilot, allowed_for_gaps, some_rows
from jgprior.estimators.inputs import readings
from jgprior.estimators.inputs.curves import check_covariates, check_known, check_order, check_whole
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.results.extrapolation import reach_by_group
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.thetas import named_draws
from jgprior.estimators.spec import Option, check_options
from jgprior.grouped.posterior.conditioning import condition, problems
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.predict.coefficients import site_of_the_group
from jgprior.inference.linear import Design, Site
from jgprior.inference.ridge_path import by_likelihood, ridge_path
from jgprior.inference.updating import centred_prior, update
from jgprior.models.layout import layout_of, linear_like
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians

MAX_FOR_PATH = 1200
MAX_FOR_GRID = 500
"""Parameters. Past these, dense matrices cost more than the general methods do."""
_ROWS_A_PARAMETER = 4
"""With fewer, a joint mode takes the noise for far less than it is."""


def _pilot(unfitted: Fitted, rows: Table) -> Pilot:
    prior = centred_prior(unfitted.likelihood, rows, 1.0, defaults.INTERCEPT_SCALE)
    posterior = update(unfitted.likelihood, prior, rows, check=False)
    return Pilot(unfitted.but(gaussians=posterior.gaussians), posterior.log_evidence)


@dataclasses.dataclass(frozen=True)
class Task:
    unfitted: Fitted
    data: Dataset
    rows: Table
    folds: Callable[[], np.ndarray]
    """Each row's weight in each fold."""
    carried: CarriedPrior | None
    is_wide: bool
    lam: float
    method: Any
    seed: int
    pilot_discount: incomplete.Discount | None = None
    on_gaps: tuple[str, ...] = ()

    def with_gaps_allowed_for(self) -> "Task":
        if self.carried or self.size > MAX_FOR_PATH or self.unfitted.encoding.imputation is None:
            return self
        some = some_rows(self.data)
        pilot = lambda unfitted, rows: _pilot(unfitted, rows.take(some))
        unfitted, rows, discount, notes = allowed_for_gaps(pilot, self.unfitted, self.data, self.rows)
        return dataclasses.replace(self, unfitted=unfitted, rows=rows, pilot_discount=discount, on_gaps=notes)

    @property
    def tilt(self) -> float:
        return self.carried.tilt_weight if self.carried else 0.0

    @functools.cached_property
    def missing(self) -> dict[str, np.ndarray]:
        """By column, the rows that lack an input, under a carried prior."""
        is_allowed_for = self.carried and self.carried.submodels and not self.carried.curve
        return incomplete.gaps(self.data, self.unfitted) if is_allowed_for else {}

    @functools.cached_property
    def discount(self) -> incomplete.Discount | None:
        """Of the incomplete rows. Under a carried prior, by its slopes and noise."""
        if self.carried is None:
            return self.pilot_discount
        if not self.missing:
            return None
        return incomplete.discount(self.carried.without_rows(), self.data, self.rows, is_one_group=True)

    def counted(self, rows: Table) -> Table:
        """As their likelihood counts them, before λ."""
        likelihood, time = self.unfitted.likelihood, self.unfitted.time_index
        if time is not None and readings.applies(likelihood) and self.lam and len(rows.y):
            # λ would count a reading more than once, just as a weight would.
            typical = readings.typical_weight(self.unfitted.encoding, self.data)
            counted = Readings.of(rows, time, np.zeros(len(rows.y), int))
            rows = counted.counted_once(likelihood, rows._replace(weights=self.lam * rows.weights), typical)
            rows = rows._replace(weights=rows.weights / self.lam)
        return self.discount.applied(rows) if self.discount else rows

    @property
    def size(self) -> int:
        return layout_of(self.unfitted.likelihood).size(self.rows.x.shape[1])

    @property
    def is_ridge(self) -> bool:
        likelihood = self.unfitted.likelihood
        return not (self.carried or self.is_wide) and likelihood.has_classes and likelihood.is_convex and self.lam > 0

    @property
    def needs_a_method(self) -> bool:
        if self.method is not None:
            return True
        if self.carried:
            return not self.carried.submodels
        likelihood, size = self.unfitted.likelihood, self.size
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
    whole: IndependentGroups | None = None
    """Under a carried prior: the posterior, with its rows."""
    chosen_strength: float | None = None


def shared_scale_prior(likelihood: Likelihood, rows: Table) -> Gaussians:
    precisions, log_weights = defaults.shared_precisions(rows.weights.sum(), rows.x.shape[1] + 1)
    return centred_prior(likelihood, rows, precisions**-0.5, defaults.INTERCEPT_SCALE, log_weights)


def _by_method(task: Task) -> Solved:
    from jgprior.estimators.fits.general import fit_by_method, key_for_rows

    check_options(task.carried.options if task.carried else (), [Option.METHOD])
    rows = task.rows._replace(weights=task.rows.weights * task.discount.kept) if task.discount else task.rows
    prior = task.carried or ("wide" if task.is_wide else None)
    folds = task.folds if task.is_ridge else None
    key = key_for_rows(jax.random.key(task.seed), task.data)
    return Solved(*fit_by_method(task.unfitted, rows, prior, task.method, task.lam, folds, key))


def _averaged_modes(task: Task) -> Solved:
    """On separable rows, that beats any one Gaussian."""
    likelihood, rows, lam = task.unfitted.likelihood, task.rows, task.lam
    like = linear_like(likelihood, rows.x.shape[1])
    outputs = layout_of(likelihood).outputs
    strengths = defaults.strengths(rows.weights.sum(), rows.x.shape[1] + 1)
    is_weight = np.arange(outputs * (1 + rows.x.shape[1])) >= outputs
    base = defaults.CLASSIFIER_SCALE**-2
    kept = task.discount.kept[:, None] if task.discount else 1
    design = Design.of(likelihood, rows._replace(weights=lam * kept * task.folds()))
    path = ridge_path(design, base, strengths[:, None] * is_weight, len(defaults.STRENGTHS) + 1)
    chosen = by_likelihood(path.losses / lam)

    def without_fold(index: int) -> Fitted:
        return task.unfitted.but(thetas=named_draws(path.fits[chosen, index], like))

    best = int(np.nanargmin(path.losses))
    precision = base + strengths[best] * is_weight
    root = np.linalg.inv(np.linalg.cholesky(path.hessian + np.diag(precision))).T
    posterior = Gaussians(np.zeros(1), path.fits[chosen, -1].mean(0)[None], root[None], like)
    mode = path.fits[best, -1]
    site = Site.at(mode, -precision * mode / lam, path.hessian / lam)
    problem = "Some fits did not converge in cross-validation. Look for wild values."
    warnings = () if path.converged[chosen].all() else (problem,)
    fitted = without_fold(-1).but(gaussians=posterior, site=site, warnings=warnings)
    method = "L2 fits at several strengths, averaged by their cross-validated likelihood"
    return Solved(fitted, method, without_fold, chosen_strength=float(strengths[best]))


def _without_fold(task: Task, index: int) -> Table:
    return task.counted(task.rows._replace(weights=task.rows.weights - task.folds()[:, index]))


def _method(task: Task, is_sampled: bool) -> str:
    if is_sampled:
        return "sampling, since Laplace's approximation failed its check"
    if task.unfitted.curve is not None:
        return "importance sampling about Laplace's approximation"
    return "the exact posterior" if task.unfitted.likelihood.is_normal and not task.tilt else "Laplace's approximation"


def _by_updating(task: Task) -> Solved:
    unfitted, likelihood, wide = task.unfitted, task.unfitted.likelihood, defaults.WIDE_SCALE
    prior = (
        centred_prior(likelihood, task.rows, wide, wide) if task.is_wide else shared_scale_prior(likelihood, task.rows)
    )
    posterior = update(likelihood, prior, task.counted(task.rows), task.lam)
    fitted = unfitted.but(gaussians=posterior.gaussians, site=posterior.site(), warnings=posterior.problems)
    if posterior.draws is not None:
        some = posterior.draws[:: len(posterior.draws) // _defaults.NUM_AVERAGED + 1]
        shuffled = fitted.generator(0).permutation(some)  # or else two fits' draws would rise and fall together
        return Solved(fitted.but(thetas=named_draws(shuffled, prior.like)), _method(task, True))

    def without_fold(index: int) -> Fitted:
        return unfitted.but(
            gaussians=update(likelihood, prior, _without_fold(task, index), task.lam, check=False).gaussians
        )

    return Solved(fitted, _method(task, False), without_fold)


def as_one_group(
    unfitted: Fitted, prior: CarriedPrior, rows: Table, lam: float, *, check: bool = True
) -> IndependentGroups:
    rows = incomplete.without_log_noise(unfitted.likelihood, rows).with_weight()
    rows, tilt = (rows, prior.tilt_weight) if lam else (rows.take(slice(0)), 0.0)
    posterior = condition(unfitted.likelihood, prior.submodels, rows, lam=lam, tilt=tilt, check=check)
    assert isinstance(posterior, IndependentGroups)
    return posterior


def _of_one_group(unfitted: Fitted, posterior: IndependentGroups) -> Fitted:
    """It keeps its rows only if it needs them."""
    rows, fitted = (
        posterior.history.rows,
        unfitted.but(groups=posterior if posterior.needs_rows else posterior.without_rows()),
    )
    return fitted.but(reach=reach_by_group(rows.x, rows.groups, 1)) if fitted.is_flexible else fitted


def _check_rows_of_curve(task: Task) -> None:
    curve, encoding, data = task.unfitted.curve, task.unfitted.encoding, task.data
    assert curve is not None
    check_known(data, encoding)
    if curve.reads_history:
        check_whole(data.with_weight())
        check_order(curve, task.rows, data.locate)
    check_covariates(curve, encoding, task.rows.with_weight(), lambda _: "these rows")


def _by_conditioning(task: Task, prior: CarriedPrior) -> Solved:
    unfitted, curve = task.unfitted, task.unfitted.curve
    check_options(prior.options, [Option.TILT] if task.tilt and Option.WARP not in prior.options else ())
    if curve is not None:
        _check_rows_of_curve(task)
    posterior = as_one_group(unfitted, prior, task.counted(task.rows), task.lam)
    fitted = _of_one_group(unfitted, posterior).but(warnings=tuple(problems(posterior)))
    if not prior.options:
        fitted = fitted.but(site=site_of_the_group(posterior)[1])

    def without_fold(index: int) -> Fitted:
        return _of_one_group(unfitted, as_one_group(unfitted, prior, _without_fold(task, index), task.lam, check=False))

    is_sampled = any(not each.submodels[0].populations.root.size for each in posterior.sampled.values())
    can_refit = not (is_sampled or (curve is not None and curve.reads_history))
    return Solved(fitted, _method(task, is_sampled), without_fold if can_refit else None, posterior)


def solve(task: Task) -> Solved:
    if task.needs_a_method:
        return _by_method(task)
    if task.carried:
        return _by_conditioning(task, task.carried)
    return _averaged_modes(task) if task.is_ridge else _by_updating(task)
