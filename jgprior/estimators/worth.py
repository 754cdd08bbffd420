"""What a prior is worth, in rows."""

import numpy as np

from jgprior.estimators.carried import CarriedPrior
from jgprior.estimators.members import update
from jgprior.inference.linear import LinearRows, coefficient_places, count_own, own_parameters
from jgprior.inference.predictive import Atoms
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians


def units_of(role: str | None, rows: LinearRows) -> float:
    return float(rows.weights @ rows.column if role in ("trials", "exposure") else rows.weights.sum())


def by_information(prior: CarriedPrior, information: np.ndarray, column: float = 1.0) -> float:
    """`information` is one row's mean Fisher information F, and `column` a typical row's.

    For one coefficient it is E Var(y|θ) / Var E(y|θ). For more, it is rank F / tr(Σ·F), which is n for the
    posterior of n rows.
    """
    found, likelihood = prior.without_rows().coefficients(), prior.template.likelihood
    places, (outputs, own) = coefficient_places(likelihood, found.means.shape[1]).ravel(), count_own(likelihood)
    if len(places) == 1 and not likelihood.is_ordered:
        atoms = Atoms.of(likelihood, found, 20_000, whole=True)
        parameters, weights = (
            own_parameters(likelihood, atoms.thetas[:, outputs : outputs + own]),
            np.exp(atoms.log_weights),
        )
        means, variances = map(np.asarray, likelihood.moments(parameters, atoms.thetas[:, 0], column))
        return float(weights @ variances / (weights @ (means - np.average(means, weights=weights)) ** 2))
    information, spreads = information[np.ix_(places, places)], found.spreads[places]
    return float(
        np.linalg.matrix_rank(information, rtol=1e-8, hermitian=True) / np.sum(information @ spreads * spreads)
    )


def worth(prior: CarriedPrior, rows: LinearRows) -> float:
    found, likelihood = prior.without_rows().coefficients(), prior.template.likelihood
    at_mean = Member(Gaussians.independent(found.mean, np.full(len(found.mean), 1e-6), found.like))
    role = likelihood.role if likelihood.has_column else None
    if "log_scale" in likelihood.parameters() and not likelihood.is_normal:
        # The rows of all groups miss the prior's mean by more than their noise, so F is taken where a row is typical.
        coefficients = found.mean[coefficient_places(likelihood, len(found.mean))[:, 0]]
        parameters = own_parameters(likelihood, found.mean[1 : 1 + count_own(likelihood)[1]])
        typical = likelihood.moments(parameters, coefficients[0] + rows.x @ coefficients[1:], rows.column)[0]
        rows = rows._replace(y=np.asarray(typical))
    information = update(likelihood, [at_mean], rows).site.precision / units_of(role, rows)
    return by_information(prior, information, np.mean(rows.column**-2.0) ** -0.5 if role == "stderr" else 1.0)
