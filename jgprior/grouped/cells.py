"""The doubt about a population, as a few Gaussians.

Draws of a like spread are merged into one cell, which keeps the mixture's mean, its covariance and its tails. θ is as
`models.Linear` flattens it.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.doubt import Doubt
from jgprior.grouped.solution import Solution
from jgprior.inference.linear import coefficient_places, count_own, linear_like
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.gaussians import Gaussians

_BAND_EDGES = {
    0.08: (),
    0.2: (0.3, 0.7, 0.93),
    np.inf: (0.2, 0.45, 0.7, 0.87, 0.96, 0.993),
}
"""By the doubt about ln of the spread: the quantiles that divide the draws. They crowd where the tails are made."""
_CENTRE_PARTS = 3
_UNSEEN_SD = 1.0
"""Along any combination of standardised columns that never varied in the old rows."""


class Cell(NamedTuple):
    share: float
    vectors: Float[Any, "draws size"]
    centre: Float[Any, "theta"]
    covariance: Float[Any, "theta theta"]
    """These two are of the population's mean and of the likelihood's own parameters."""


def _alike(coordinates: Coordinates, doubt: Doubt) -> list[np.ndarray]:
    populations, count = coordinates.populations(doubt.vectors), len(doubt.vectors)
    centres, spreads = populations.mean.reshape(count, -1)[:, 0], np.zeros(count)
    for factor in range(len(coordinates.sizes)):
        variances = np.sum(populations.root[..., coordinates.columns_of(factor)] ** 2, axis=-1).reshape(count, -1)
        if (is_varying := variances.mean(0) > 0).any():
            relative = variances[:, is_varying] / variances.mean(0)[is_varying]
            spreads += relative[:, 0] + relative.mean(1)  # the intercept counts for as much as all the slopes
    if not spreads.any():
        return np.array_split(np.argsort(centres), 2 * _CENTRE_PARTS if doubt.is_sampled else 1)
    edges = next(edges for limit, edges in _BAND_EDGES.items() if np.log(spreads).std() / 2 < limit)
    bands = np.split(np.argsort(spreads), (np.array(edges) * count).astype(int))
    if len(bands) > 4 and populations.levels is None and not coordinates.blocks:  # the centre may be skewed too
        bands = [part for band in bands for part in np.array_split(band[np.argsort(centres[band])], _CENTRE_PARTS)]
    return [band for band in bands if len(band)]


def unseen(basis: np.ndarray) -> np.ndarray:
    """A root of the covariance in the directions that the basis leaves out."""
    return _UNSEEN_SD * np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]


def root_of(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + np.diag(1e-12 * np.diag(covariance) + 1e-300))


def theta_basis(coordinates: Coordinates) -> Float[Any, "theta head"]:
    """From the first coordinates, those of the mean and of the likelihood's own parameters, to θ."""
    num_own = count_own(coordinates.likelihood)[1]
    size = len(coordinates.mean_basis) + num_own
    places, basis = (
        coefficient_places(coordinates.likelihood, size).ravel(),
        np.zeros((size, coordinates.places.own.stop)),
    )
    basis[places, coordinates.places.mean] = coordinates.mean_basis
    basis[np.setdiff1d(np.arange(size), places), coordinates.places.own] = np.eye(num_own)
    return basis


def theta_like(likelihood: Likelihood, size: int) -> dict[str, np.ndarray]:
    num_outputs, num_own = count_own(likelihood)
    return linear_like(likelihood, (size - num_own) // num_outputs - 1)


def cells_of(solution: Solution, doubt: Doubt, *, is_whole: bool = False) -> list[Cell]:
    """With `is_whole`, all the draws are one cell."""
    to_theta = theta_basis(solution.objective.coordinates)
    head = to_theta.shape[1]
    centres = doubt.vectors[:, :head] @ to_theta.T
    gaussian_root, slack_root = to_theta @ solution.curvature.dense[:head], unseen(to_theta)
    cells = []
    for draws in [np.arange(len(centres))] if is_whole else _alike(solution.objective.coordinates, doubt):
        centre = centres[draws].mean(0)
        # A few sampled draws cannot span many coefficients, so the Gaussian at the optimum fills in.
        borrowed = doubt.is_sampled * head / (head + len(draws) / 2)
        covariance = (1 - borrowed) * (centres[draws] - centre).T @ (centres[draws] - centre) / len(draws)
        covariance += borrowed * gaussian_root @ gaussian_root.T + slack_root @ slack_root.T
        cells.append(Cell(len(draws) / len(centres), doubt.vectors[draws], centre, covariance))
    return cells


def population_effects(solution: Solution, doubt: Doubt, likelihood: Likelihood) -> Gaussians:
    """The θ of the population's mean, with the doubt about it."""
    shares, _, centres, covariances = zip(*cells_of(solution, doubt), strict=True)
    roots = np.array([*map(root_of, covariances)])
    return Gaussians(np.log(shares), np.array(centres), roots, theta_like(likelihood, roots.shape[1]))
