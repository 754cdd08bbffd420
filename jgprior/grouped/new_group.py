"""The prior for a new group: π(θ) = ∫ N(θ | mean, covariance) p(mean, covariance | old groups).

Draws of the population make that a mixture with heavy tails. Draws of a like spread are merged into one Gaussian,
which keeps the mixture's mean, its covariance and its tails. θ is as `models.Linear` flattens it.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jgprior.grouped.doubt import Doubt
from jgprior.grouped.model import Population
from jgprior.grouped.solution import Solution
from jgprior.inference.linear import coefficient_places, count_own, linear_like
from jgprior.priors.features import OWN_SPREAD, FeaturePrior, noise_grid
from jgprior.priors.gaussians import Gaussians, lower_root

_BAND_EDGES = {
    0.08: (),
    0.2: (0.3, 0.7, 0.93),
    np.inf: (0.2, 0.45, 0.7, 0.87, 0.96, 0.993),
}
"""By the doubt about ln of the spread: the quantiles that divide the draws. They crowd where the tails are made."""
_CENTRE_PARTS = 3
_UNSEEN_SD = 1.0
"""Along any combination of standardised columns that never varied in the old rows."""


def _cells(populations: Population, is_sampled: bool) -> list[np.ndarray]:
    """Sets of draws that are alike."""
    count = len(populations.mean)
    variances = np.sum(populations.root**2, axis=-1).reshape(count, -1)
    is_varying = variances.mean(0) > 0
    centres = populations.mean.reshape(count, -1)[:, 0]
    if not is_varying.any():
        return np.array_split(np.argsort(centres), 2 * _CENTRE_PARTS if is_sampled else 1)
    # The intercept counts for as much as all the slopes.
    relative = variances[:, is_varying] / variances.mean(0)[is_varying]
    spreads = relative[:, 0] + relative.mean(1)
    edges = next(edges for limit, edges in _BAND_EDGES.items() if np.log(spreads).std() / 2 < limit)
    bands = np.split(np.argsort(spreads), (np.array(edges) * count).astype(int))
    if len(bands) > 4 and populations.levels is None:  # the centre may be skewed too
        bands = [part for band in bands for part in np.array_split(band[np.argsort(centres[band])], _CENTRE_PARTS)]
    return [band for band in bands if len(band)]


def _unseen(basis: np.ndarray) -> np.ndarray:
    """A root of the covariance in the directions that the basis leaves out."""
    return _UNSEEN_SD * np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]


def _root(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + np.diag(1e-12 * np.diag(covariance) + 1e-300))


def prior_for_a_new_group(solution: Solution, doubt: Doubt, likelihood: Any = None) -> Gaussians:
    """For fitted sites, whose coefficients are the whole of θ, `likelihood` is the sites' own."""
    coordinates = solution.objective.coordinates
    populations, parts = coordinates.populations(doubt.vectors), coordinates.split(doubt.vectors)
    num_coefficients, num_own = len(coordinates.mean_basis), parts.own.shape[1]
    size = num_coefficients + num_own
    places = coefficient_places(coordinates.likelihood, size).ravel()
    to_theta = np.zeros((size, coordinates.places.own.stop))
    to_theta[places, coordinates.places.mean] = coordinates.mean_basis
    to_theta[np.setdiff1d(np.arange(size), places), coordinates.places.own] = np.eye(num_own)
    centres = doubt.vectors[:, : to_theta.shape[1]] @ to_theta.T
    gaussian_root = to_theta @ solution.curvature.dense[: to_theta.shape[1]]

    likelihood = likelihood or coordinates.likelihood
    num_outputs, num_own = count_own(likelihood)
    slack = (unseen := _unseen(to_theta)) @ unseen.T
    own = np.arange(num_outputs, num_outputs + num_own)
    slack[own, own] += OWN_SPREAD**2 * (np.arange(num_own) >= (populations.levels is not None))

    components = []
    for cell in _cells(populations, doubt.is_sampled):
        drawn = jax.tree.map(lambda leaf, cell=cell: leaf[cell], populations)
        centre = centres[cell].mean(0)
        # A few sampled draws cannot span many coefficients, so the Gaussian at the optimum fills in.
        borrowed = doubt.is_sampled * to_theta.shape[1] / (to_theta.shape[1] + len(cell) / 2)
        shared = (1 - borrowed) * (centres[cell] - centre).T @ (centres[cell] - centre) / len(cell)
        shared += borrowed * gaussian_root @ gaussian_root.T + slack
        roots = drawn.root.reshape(len(cell), num_coefficients, -1)
        between = np.zeros((size, size))
        between[np.ix_(places, places)] = np.tensordot(roots, roots, ((0, 2), (0, 2))) / len(cell)
        for share, level, level_variance, factor in _levels(drawn, likelihood.is_normal):
            noise = np.arange(size) == num_outputs
            covariance = shared + factor * between + np.diag(level_variance * noise)
            components.append((np.log(share * len(cell) / len(centres)), centre + level * noise, _root(covariance)))
    log_weights, means, roots = map(np.array, zip(*components, strict=True))
    return Gaussians(log_weights, means, roots, linear_like(likelihood, (size - num_own) // num_outputs - 1))


def with_doubt(prior: FeaturePrior, solution: Solution, doubt: Doubt) -> FeaturePrior:
    """A prior that was found without any, given the linear fit's doubt about the mean and its excess of spread."""
    coordinates = solution.objective.coordinates
    variances = lambda vectors: np.mean(np.sum(coordinates.triangles(vectors) ** 2, axis=(1, 2)))
    errors = np.median(np.abs(solution.survey.weight)) ** -1
    excess = max((variances(doubt.vectors) + errors) / (variances(solution.vector[None]) + errors), 1)
    of_mean = solution.mean_root
    added = lower_root(np.hstack([excess**0.5 * of_mean, _unseen(coordinates.mean_basis)]))
    added = np.pad(added, ((0, prior.mean.size - len(added)), (0, 0))).reshape(*prior.mean.shape, -1)
    return dataclasses.replace(prior, factor=np.concatenate([excess**0.5 * prior.factor, added], axis=-1))


def _levels(drawn: Population, is_normal: bool) -> list[tuple[float, float, float, float]]:
    """For each level of noise: its chance, its mean and variance, and its factor on the effects' covariance."""
    if drawn.levels is None:
        return [(1, 0, 0, 1)]
    if not is_normal:
        return [(1, 0, np.mean(drawn.levels.spread**2), 1)]
    levels, chances, width = noise_grid(drawn.levels.freedom)
    shares, weights = chances.mean(0), chances / chances.sum(0)
    means = np.sum(weights * levels, axis=0)
    variances = np.sum(weights * ((levels - means) ** 2 + width**2), axis=0)
    weights = weights * np.sum(drawn.root**2, axis=(1, 2))[:, None]
    tie = 1 if drawn.levels.tie is None else drawn.levels.tie[:, None]
    factors = np.sum(weights * np.exp(2 * tie * levels), axis=0) / weights.sum(0)
    return list(zip(shares, means, variances, factors, strict=True))
