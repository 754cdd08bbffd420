"""A population as people read it: its effects, and the variation between its groups, in the columns' own units."""

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from jgprior._core.checks import check_range
from jgprior.estimators.records import Marginals, Overview
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.fitting.components import as_gaussians, components_of
from jgprior.grouped.fitting.hyperposterior import Hyperposterior, gaussian_draws
from jgprior.grouped.fitting.solution import Solution
from jgprior.models.layout import coefficient_indices

_SCORES = np.r_[-6, -4.5, -3.5, np.arange(-3, 3.1, 0.25), 3.5, 4.5, 6]
"""The normal scores at which quantiles are kept. Between them, a Gaussian's are a straight line."""
_MAX_CORRELATED = 100
_NEGLIGIBLE = 1e-9


def _marginals(names: list[str], centres: np.ndarray, sds: np.ndarray, quantiles: np.ndarray) -> Marginals:
    return Marginals(
        names=tuple(names),
        centres=tuple(centres.tolist()),
        sds=tuple(sds.tolist()),
        quantiles=tuple(quantiles.T.tolist()),
    )


def as_frame(marginals: Marginals, mass: float) -> pd.DataFrame:
    """With central intervals."""
    check_range("mass", mass, 0, 1, open_ends=True)
    scores = ndtri([(1 - mass) / 2, (1 + mass) / 2])
    lower, upper = np.reshape(
        [np.interp(scores, _SCORES, np.array(each, float)) for each in marginals.quantiles], (-1, 2)
    ).T
    columns = {"mean": marginals.centres, "sd": marginals.sds, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, pd.Index(marginals.names, name="term"), dtype=float)


def _correlations(covariance: np.ndarray) -> tuple[list[float], ...] | None:
    if len(covariance) > _MAX_CORRELATED:
        return None
    sds = np.sqrt(np.diag(covariance)) + 1e-150
    correlations = np.clip(covariance / np.outer(sds, sds), -1, 1)
    np.fill_diagonal(correlations, 1)
    return tuple(correlations.tolist())


def _around_estimates(names: list[str], estimates: np.ndarray, draws: np.ndarray) -> Marginals:
    """Wald's interval on arcsinh(sd / its standard error), which is skewed as a profile likelihood's is."""
    errors = np.sqrt(np.mean((draws - estimates) ** 2, axis=0)) + 1e-300
    stretched = np.arcsinh(estimates / errors) + _SCORES[:, None] * errors / np.hypot(errors, estimates)
    return _marginals(names, estimates, errors, errors * np.sinh(np.maximum(stretched, 0)))


def overview_of(unfitted: Fitted, solution: Solution, draws: Hyperposterior) -> Overview:
    """By maximum likelihood an sd is its estimate, and otherwise its posterior median."""
    coordinates, terms = solution.objective.coordinates, unfitted.terms
    effects = _marginals(
        terms.names, *terms.marginals(as_gaussians(unfitted.likelihood, components_of(solution, draws)), ndtr(_SCORES))
    )

    is_estimate, vectors = solution.objective.density is None, draws.vectors
    if is_estimate:
        moves = solution.curvature.colour(gaussian_draws(solution, None, np.random.default_rng(0)))
        vectors = solution.vector + np.vstack([0 * moves[:1], moves])
    linear, triangles = terms.linear(), coordinates.triangles(vectors)
    directions = linear.directions[:, coefficient_indices(coordinates.likelihood, linear.directions.shape[1]).ravel()]
    spreads, covariances = [], []
    for factor in range(len(coordinates.sizes)):
        is_of_factor = coordinates.factor_of_effect == factor
        loadings = directions @ coordinates.effect_basis[:, is_of_factor]
        varies = np.linalg.norm(loadings, axis=1) > _NEGLIGIBLE * np.linalg.norm(directions, axis=1)
        roots, names = loadings[varies] @ triangles[:, is_of_factor], np.array(linear.names)[varies].tolist()
        sds, averaged = np.linalg.norm(roots, axis=-1), roots[:1] if is_estimate else roots
        covariances.append(np.tensordot(averaged, averaged, ((0, 2), (0, 2))))
        if is_estimate:
            spreads.append(_around_estimates(names, sds[0], sds[1:]))
        else:
            spreads.append(
                _marginals(names, np.median(sds, axis=0), sds.std(0), np.quantile(sds, ndtr(_SCORES), axis=0))
            )
    num_groups = solution.objective.evidence.num_groups
    return Overview(
        effects=effects, spreads=tuple(spreads), correlations=_correlations(covariances[0]), groups=num_groups
    )


def overview_of_new_group(new_group: Fitted) -> Overview:
    """Of a prior whose file does not tell the uncertainty about its mean from the variation between groups."""
    prior, terms, linear = new_group.coefficients, new_group.terms, new_group.terms.linear()
    unknown = lambda names, centres: _marginals(names, centres, np.nan * centres, np.nan * np.outer(_SCORES, centres))
    roots = linear.directions @ prior.covariance_root
    effects = unknown(terms.names, terms.values(prior.mean[None]).to_numpy()[0])
    sds = unknown(linear.names, np.linalg.norm(roots, axis=1))
    return Overview(effects=effects, spreads=(sds,), correlations=_correlations(roots @ roots.T))
