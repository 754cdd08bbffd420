"""One new group under a prior whose members may have a process in time, which is integrated out."""

import math
from collections.abc import Sequence

import numpy as np

from jgprior.grouped import series
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.series import Borrowed, Series
from jgprior.inference import updating
from jgprior.inference.conjugate import Sums
from jgprior.inference.linear import LinearRows, Site, coefficient_places, count_own, own_parameters
from jgprior.inference.linear_posterior import Approximation
from jgprior.inference.predictive import Draws
from jgprior.inference.updating import MemberFit, Update
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians, lower_root


def _population(likelihood: Likelihood, member: Member) -> Population:
    """The member as one Gaussian."""
    centre, (num_outputs, num_own) = member.gaussians.mean, count_own(likelihood)
    places = coefficient_places(likelihood, len(centre)).ravel()
    own = own_parameters(likelihood, centre[num_outputs : num_outputs + num_own])
    root = np.zeros((len(places), 0)) if likelihood.is_normal else lower_root(member.gaussians.spreads[places])
    return Population(centre[places], root, own, process=member.process)


def _series(member: Member, rows: LinearRows) -> Series:
    return Series.of(rows, 0, member.warp, member.num_known)


def _under_site(prior: Gaussians, gram: np.ndarray, places: np.ndarray, log_constant: float) -> Gaussians:
    """For the likelihood exp(constant − ‖[X, z]·[θ, −1]‖²/2), where `gram` is that of [X, z]."""
    roots, errors = prior.roots[:, places], np.column_stack([prior.means[:, places], -np.ones(len(prior.means))])
    values, vectors = np.linalg.eigh(roots.mT @ gram[:-1, :-1] @ roots)
    variances = 1 / (1 + np.maximum(values, 0))
    pulls = -np.einsum("ci,cij->cj", (errors @ gram)[:, :-1], roots @ vectors)
    misfits = np.sum(errors @ gram * errors, axis=1) - np.sum(variances * pulls**2, axis=1)
    log_evidence = log_constant + (np.log(variances).sum(1) - misfits) / 2
    axes = prior.roots @ vectors
    means = prior.means + np.einsum("cij,cj->ci", axes, variances * pulls)
    return Gaussians(prior.log_weights + log_evidence, means, lower_root(axes * variances[:, None] ** 0.5), prior.like)


def _fit_member(
    likelihood: Likelihood, member: Member, rows: LinearRows, lam: float, tilt: float, check: bool
) -> MemberFit:
    if member.process is None:
        return updating.fit_member(likelihood, member, rows, lam, tilt, check)
    prior, rows = member.gaussians, rows._replace(weights=lam * rows.weights)
    size = prior.means.shape[1]
    if not rows.weights.any():
        return MemberFit(Approximation(prior, prior.mean, 0.0), lambda: Site(np.zeros((size, size)), np.zeros(size)))
    smoothed = series.smoothed(likelihood, _population(likelihood, member), _series(member, rows))
    gram, log_constant = (
        np.tensordot(smoothed.whitened, smoothed.whitened, ((0, 1), (0, 1))),
        smoothed.log_constants.sum(),
    )
    if likelihood.is_normal and has_noise(likelihood):
        weight = float(rows.weights.sum())
        return updating.fit_sums(Sums(gram, weight, -log_constant - weight * math.log(2 * math.pi) / 2), prior, 1.0)
    places = coefficient_places(likelihood, size).ravel()
    posterior, picked = _under_site(prior, gram, places, log_constant), np.eye(size)[places]
    site = Site(picked.T @ gram[:-1, :-1] @ picked, gram[-1, :-1] @ picked)
    return MemberFit(Approximation(posterior, posterior.mean, float(not smoothed.converged.all())), lambda: site)


def update(
    likelihood: Likelihood,
    prior: Sequence[Member],
    rows: LinearRows,
    lam: float = 1.0,
    tilt: float = 0.0,
    *,
    check: bool = True,
) -> Update:
    """`updating.update`, for any members."""
    return updating.update(likelihood, prior, rows, lam, tilt, check=check, fit=_fit_member)


def borrowed(
    likelihood: Likelihood, member: Member, seen: LinearRows | None, new: LinearRows, draws: Draws | None = None
) -> Borrowed:
    """`seen` has the group's rows, weighted by λ."""
    seen = new.take(slice(0)) if seen is None else updating.on_own_scale(member, seen)[0]
    return series.borrowed(
        likelihood, _population(likelihood, member), _series(member, seen), _series(member, new), draws
    )
