"""What a prior is worth, in rows."""

import numpy as np

from jgprior.estimators.results.carried import CarriedPrior
from jgprior.inference.linear import coefficient_places, count_own, own_parameters
from jgprior.inference.predictive import Atoms


def worth(prior: CarriedPrior, information: np.ndarray, column: float = 1.0) -> float:
    """`information` is one row's mean Fisher information F about the coefficients, and `column` a typical row's.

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
    spreads = found.spreads[places]
    return float(
        np.linalg.matrix_rank(information, rtol=1e-8, hermitian=True) / np.sum(information @ spreads * spreads)
    )
