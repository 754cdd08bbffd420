"""Groups that are known only by their likelihoods to second order: shift·θ − θᵀ·precision·θ/2.

With precision = VΛVᵀ, that is the likelihood of the rows x = Λ^½·Vᵀ and y = Λ^(−½)·Vᵀ·shift under unit normal noise.
"""

import functools

import numpy as np

from jgprior.grouped.basis import Moments, class_contrasts
from jgprior.grouped.chunks import Chunks
from jgprior.grouped.coordinates import MAX_DIAGONAL, Coordinates
from jgprior.grouped.hyperprior import Density, Hyperprior
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.optimum import MAX_STEPS
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, Solution, solve
from jgprior.inference.linear import Site, coefficient_places, count_own
from jgprior.models.likelihoods import KnownError, Likelihood

_ENTRIES_AT_ONCE = 2**22
_NOISE_SPREAD = 0.3
"""The half-normal scale of the sd of ln σ between sites."""


def as_table(sites: Site) -> Table:
    """For `KnownError`, with no intercept to add. `sites` has a leading axis of groups."""
    scales = np.sqrt(np.abs(np.einsum("gii->gi", sites.precision))) + 1e-150
    values, vectors = np.linalg.eigh(sites.precision / scales[..., None] / scales[:, None])
    is_seen = values > 1e-10
    roots = np.sqrt(np.where(is_seen, values, 1))
    x = (roots * is_seen)[..., None] * vectors.mT * scales[:, None]
    y = np.where(is_seen, np.einsum("gij,gi->gj", vectors, sites.shift / scales), 0) / roots
    ones = np.ones(y.size)
    return Table(x.reshape(y.size, -1), y.ravel(), ones, ones, np.arange(len(y)).repeat(y.shape[1]))


def _moments(precisions: np.ndarray) -> Moments:
    """Of columns that are centred on the sites' rows, from the precisions about the coefficients of [1, x].

    Those lean to the rows that say most, such as large counts. The intercept's hyperprior stays at the mean row.
    """
    total = np.pad(precisions.sum(0), (0, 1))
    mean = total[0, 1:] / total[0, 0]
    covariance = total[1:, 1:] / total[0, 0] - np.outer(mean, mean)
    covariance *= np.outer(*[np.diag(covariance) > 1e-9] * 2)  # a constant column is left with rounding alone
    return Moments(np.zeros_like(mean), covariance, covariance)


def fit_sites(
    likelihood: Likelihood, sites: Site, varying: np.ndarray, hyperprior: Hyperprior, max_steps: int | None
) -> Solution:
    """The population of the whole θ of a linear model, on centred columns. Its own parameters count as coefficients."""
    size, (num_outputs, num_own) = sites.shift.shape[1], count_own(likelihood)
    places, contrasts = coefficient_places(likelihood, size), class_contrasts(num_outputs)
    moments = _moments(sites.precision[:, places[:, None], places].sum(-1))
    own = np.eye(size, num_own, -num_outputs)

    def in_theta(whitening: np.ndarray) -> np.ndarray:
        return np.eye(size)[:, places.ravel()] @ np.kron(whitening, contrasts)

    means, effects = np.hstack([in_theta(moments.whitening()), own]), in_theta(moments.whitening(varying))
    noise_spreads = [_NOISE_SPREAD] * (has_noise(likelihood) and effects.shape[1] < MAX_DIAGONAL)
    effects = np.hstack([effects, own[:, : len(noise_spreads)]])
    start = np.linalg.solve(
        means.T @ sites.precision.sum(0) @ means + np.eye(means.shape[1]), sites.shift.sum(0) @ means
    )
    density = functools.partial(
        Density.of,
        hyperprior,
        num_intercepts=contrasts.shape[1],
        extra=[likelihood.prior_scale] * num_own,
        extra_spreads=noise_spreads,
    )
    coordinates = Coordinates(KnownError(), means, effects, len(sites.shift))
    model = Model(coordinates, start, np.zeros(0), np.full(effects.shape[1], 0.3), density, False)
    return solve(model, as_table(sites), None, max_steps or MAX_STEPS, lambda: None)


def sites_at(chunks: Chunks, population: Population, num_nodes: int) -> Site:
    """Each group's curvature at its mode, and the shift that gives its evidence the true slope in the mean."""
    mean, root = population.mean.ravel(), population.root.reshape(-1, population.root.shape[-1])
    precisions, slopes = np.zeros((chunks.num_groups, len(mean), len(mean))), np.zeros((chunks.num_groups, len(mean)))
    for result in chunks.results(population, num_nodes):
        design, bent = result.bent_design()
        slopes[result.groups] = result.gradient.mean.reshape(len(result.groups), -1)
        for first in range(0, len(design), step := _ENTRIES_AT_ONCE // len(mean) ** 2 + 1):
            tiles = slice(first, first + step)
            np.add.at(precisions, result.groups[result.owners[tiles]], design[tiles].mT @ bent[tiles])
    centres = mean + slopes @ root @ root.T
    return Site(precisions, np.einsum("gij,gj->gi", precisions, centres) + slopes)
