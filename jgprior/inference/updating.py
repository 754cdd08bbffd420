"""The posterior of one linear model's θ, under a prior that is a mixture of Gaussians."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jgprior.errors import FitError
from jgprior.inference.conjugate import Sums, conjugate
from jgprior.inference.linear import Design, Site, site_at
from jgprior.inference.linear_posterior import Approximation, checked, laplace
from jgprior.models.layout import has_normal_noise, layout_of, linear_like
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians

_NEGLIGIBLE = 1e-6
_MOST_FAILED = 0.01
"""Of the posterior's weight."""
NOT_FINITE = "The fit met a NaN or an infinity. Look for wild values, and check the likelihood."
NO_MODE = "The search for the posterior's mode did not converge. Look for wild values, or use inference=nuts."
ROUGH = (
    "The posterior is far from a Gaussian, and could not be sampled well, so its intervals are rough. Use a narrower "
    "prior, or inference=nuts."
)


def centred_prior(
    likelihood: Likelihood,
    rows: Table,
    scales: ArrayLike,
    intercept_scale: float,
    log_weights: ArrayLike = (0.0,),
    dispersion_scale: float | None = None,
) -> Gaussians:
    """Independent normals: the weights at zero with each of `scales`, and the intercept near the rows' own."""
    layout, num_inputs = layout_of(likelihood), rows.x.shape[1]
    sds = np.outer(np.atleast_1d(scales), np.ones(layout.size(num_inputs)))
    sds[:, : layout.outputs] = intercept_scale
    sds[:, layout.dispersion_slice] = dispersion_scale or likelihood.prior_scale
    centre = np.zeros(sds.shape[1])
    centre[: layout.outputs] = np.average(likelihood.link(rows.y, rows.column), weights=rows.weights + 1e-300)
    return Gaussians.independent(centre, sds, linear_like(likelihood, num_inputs), log_weights)


def site_of(likelihood: Likelihood, rows: Table, theta: np.ndarray) -> Site:
    if has_normal_noise(likelihood):
        return Sums.of(rows).site_at(theta)
    return site_at(Design.of(likelihood, rows), theta)


class Update(NamedTuple):
    gaussians: Gaussians
    log_evidence: float
    problems: tuple[str, ...]
    site: Callable[[], Site]
    draws: np.ndarray | None
    """Where Laplace's approximation failed its check. They predict better than the Gaussians do."""


def update(
    likelihood: Likelihood, prior: Gaussians, rows: Table, lam: float = 1.0, tilt: float = 0.0, *, check: bool = True
) -> Update:
    """Exact for normal noise, and otherwise Laplace's, or sampled where that fails its `check`."""
    if has_normal_noise(likelihood) and not tilt:
        sums = Sums.of(rows)
        exact = conjugate(sums, prior, lam)
        fit = Approximation(exact, exact.take(np.isfinite(exact.log_weights)).mean, 0.0)
        site = lambda: sums.site_at(fit.centre)
    else:
        design = Design.of(likelihood, rows)
        modes = laplace(design, prior, lam, tilt)
        is_exact = likelihood.is_normal and not tilt
        fit = checked(modes) if check and not is_exact else modes.approximation()
        site = lambda: site_at(design, fit.centre)
    log_evidence = float(np.logaddexp.reduce(fit.gaussians.log_weights))
    if not np.isfinite(log_evidence):
        raise FitError(NOT_FINITE)
    gaussians = dataclasses.replace(fit.gaussians, log_weights=fit.gaussians.log_weights - log_evidence)
    gaussians = gaussians.take(gaussians.log_weights > np.log(_NEGLIGIBLE))
    problems = tuple(line for line, is_so in {NO_MODE: fit.failed > _MOST_FAILED, ROUGH: fit.is_rough}.items() if is_so)
    return Update(gaussians, log_evidence, problems, site, fit.draws)
