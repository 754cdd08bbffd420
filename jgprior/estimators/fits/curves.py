"""One new group under a prior that was learned with a curve."""

import dataclasses

import numpy as np

from jgprior import _defaults
from jgprior.data.dataset import Dataset
from jgprior.estimators.inputs.curves import check_covariates, check_known, check_order, check_whole
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted, named_draws
from jgprior.grouped import curve_update
from jgprior.grouped.curve_history import Inputs
from jgprior.inference.linear import LinearRows
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians

_CONFLICT_SDS = 3.5


def _conflicts(before: Fitted, thetas: np.ndarray) -> list[str]:
    """The posterior's mean is beyond nearly all of the prior."""
    prior, terms = before.coefficients(), before.terms
    z = terms.directions @ (thetas.mean(0) - prior.mean) / np.linalg.norm(terms.directions @ prior.spreads, axis=1)
    far = [
        f"{name!r} is {abs(each):.1f} of its sds out"
        for name, each in zip(terms.names, z, strict=True)
        if abs(each) > _CONFLICT_SDS
    ]
    return [
        f"The data conflict with the prior: {'; '.join(far)}. Check that the target and the columns are in the same "
        "units as in the prior's data."
    ] * bool(far)


def fit_under_curve(prior: CarriedPrior, data: Dataset, rows: LinearRows, lam: float, seed: int) -> Fitted:
    before = prior.without_rows()
    assert before.curve is not None
    check_known(data, before.encoding)
    rows = rows._replace(weights=lam * rows.weights)
    if before.curve.reads_history:
        check_whole(data.with_weight())
        check_order(before.curve, Inputs.of_one_group(rows.x), data.place)
    rows = rows.take(rows.weights > 0)
    if not len(rows.y):
        return before
    check_covariates(before.curve, before.encoding, rows.x, np.zeros(len(rows.y), int), lambda _: "these rows")
    gaussians, rng = before.coefficients(), np.random.default_rng(seed)
    thetas, converged = curve_update.update(before.likelihood, before.curve, gaussians, rows, rng)
    posterior = Gaussians.of_draws(thetas, gaussians.like, np.diag(thetas.std(0)))
    warnings = ["The draws of this group's parameters had not settled, so its intervals are rough."] * (not converged)
    kept = named_draws(rng.permutation(thetas)[: _defaults.NUM_AVERAGED], gaussians.like)
    return dataclasses.replace(
        before,
        members=(Member(posterior),),
        thetas=kept,
        warnings=(*warnings, *_conflicts(before, thetas)),
        series=rows if before.curve.reads_history else None,
    )
