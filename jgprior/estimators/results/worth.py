"""What a prior is worth, in rows.

For one coefficient it is E Var(y|θ) / Var E(y|θ). For more it is rank F / tr(Σ·F), which is n for the posterior of n
rows. Σ is the prior's covariance, and F one row's mean Fisher information about the coefficients.

ELIR (Neuenschwander et al. 2020) is another measure: E[−(ln π)″(θ)/F(θ)] under the prior, with θ the natural parameter.
"""

from collections.abc import Callable

import numpy as np

from jgprior._core.precision import in_float64
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.marginal import Marginal, subject_sd
from jgprior.inference.predictive import Atoms
from jgprior.models.layout import coefficient_indices, dispersion_by_name, layout_of

_NODES = 8001


@in_float64()
def worth(before_any_rows: Fitted, information: np.ndarray | None) -> float:
    """NaN if it takes an `information` that is not known."""
    prior, likelihood = before_any_rows.coefficients, before_any_rows.likelihood
    indices = coefficient_indices(likelihood, prior.means.shape[1]).ravel()
    is_single = len(indices) == 1 and not likelihood.is_ordered and before_any_rows.curve is None
    has_errors = before_any_rows.encoding.role == "stderr"
    if information is None and (has_errors or not is_single):
        return np.nan
    if information is not None and not is_single:
        root = prior.covariance_root[indices]
        rank = np.linalg.matrix_rank(information, rtol=1e-8, hermitian=True)
        return float(rank / np.sum(information @ root * root))
    atoms = Atoms.of(likelihood, prior, 20_000, whole=True)
    parameters = dispersion_by_name(likelihood, atoms.thetas[:, layout_of(likelihood).dispersion_slice])
    weights = np.exp(atoms.log_weights)
    column = information[0, 0] ** -0.5 if information is not None and has_errors else 1.0
    means, variances = map(np.asarray, likelihood.moments(parameters, atoms.thetas[:, 0], column))
    return float(weights @ variances / (weights @ (means - np.average(means, weights=weights)) ** 2))


def elir(log_density: Callable[[np.ndarray], np.ndarray], links: np.ndarray, family: str, sigma: float = 1.0) -> float:
    """By quadrature on `links`, whose spacing must change smoothly. The density need not be normalised."""
    log_information = {
        "binomial": -np.logaddexp(0, links) - np.logaddexp(0, -links),
        "poisson": links,
        "normal": np.full(len(links), -2 * np.log(sigma)),
    }[family]
    logs = log_density(links)
    logs = logs - logs.max()
    curvatures = -np.gradient(np.gradient(logs, links), links)
    return float(np.trapezoid(curvatures * np.exp(logs - log_information), links) / np.trapezoid(np.exp(logs), links))


def effective_size(prior: Marginal, sigma: float | None) -> float:
    """On a link scale 1/F grows exponentially, which moves a component's share of the integral out by its variance."""
    centre, narrowest = prior.quantiles(np.array(0.5)), prior.sds.min()
    reach = np.max(np.abs(prior.means - centre) + prior.sds * (9 + prior.sds * (prior.family != "normal")))
    links = centre + narrowest * np.sinh(np.arcsinh(reach / narrowest) * np.linspace(-1, 1, _NODES))
    return elir(prior.log_density, links, prior.family, subject_sd(prior.family, sigma, prior.noise))
