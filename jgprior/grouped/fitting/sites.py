"""Groups that are known only by their likelihoods to second order: shift·θ − θᵀ·precision·θ/2.

With precision = VΛVᵀ, that is the likelihood of the rows x = Λ^½·Vᵀ and y = Λ^(−½)·Vᵀ·shift under unit normal noise.
"""

import functools

import numpy as np

from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.fitting.optimum import MAX_STEPS
from jgprior.grouped.fitting.setup import Setup
from jgprior.grouped.fitting.solution import Solution, solve
from jgprior.grouped.model.basis import ColumnMoments, class_contrasts
from jgprior.grouped.model.hyperprior import Density, Hyperprior
from jgprior.grouped.model.parameters import MAX_DIAGONAL, Coordinates
from jgprior.inference.linear import Site
from jgprior.models.layout import coefficient_indices, has_noise, layout_of
from jgprior.models.likelihoods import KnownError, Likelihood
from jgprior.models.predictors import LinearPredictor
from jgprior.models.table import Table
from jgprior.priors.populations import Population

PREDICTOR = LinearPredictor(has_intercept=False)
_ENTRIES_AT_ONCE = 2**22
_NOISE_SD = 0.3
"""The half-normal scale of the sd of ln σ between sites."""


def as_table(sites: Site) -> Table:
    """For `KnownError`, and `PREDICTOR`. `sites` has a leading axis of groups."""
    scales = np.sqrt(np.abs(np.einsum("gii->gi", sites.precision))) + 1e-150
    values, vectors = np.linalg.eigh(sites.precision / scales[..., None] / scales[:, None])
    is_seen = values > 1e-10
    roots = np.sqrt(np.where(is_seen, values, 1))
    x = (roots * is_seen)[..., None] * vectors.mT * scales[:, None]
    y = np.where(is_seen, np.einsum("gij,gi->gj", vectors, sites.shift / scales), 0) / roots
    return Table.of(x.reshape(y.size, -1), y.ravel(), codes=np.arange(len(y)).repeat(y.shape[1]))


def _moments(precisions: np.ndarray) -> ColumnMoments:
    """Of columns that are centred on the sites' rows, from the precisions about the coefficients of [1, x].

    Those lean to the rows that say most, such as large counts. The intercept's hyperprior stays at the mean row.
    """
    total = np.pad(precisions.sum(0), (0, 1))
    mean = total[0, 1:] / total[0, 0]
    covariance = total[1:, 1:] / total[0, 0] - np.outer(mean, mean)
    covariance *= np.outer(*[np.diag(covariance) > 1e-9] * 2)  # a constant column is left with rounding alone
    return ColumnMoments(np.zeros_like(mean), covariance, covariance)


def fit_sites(
    likelihood: Likelihood, sites: Site, varying: np.ndarray, hyperprior: Hyperprior, max_steps: int | None
) -> Solution:
    """The population of the whole θ of a linear model, on centred columns. Dispersions count as coefficients."""
    size = sites.shift.shape[1]
    num_outputs, num_dispersions = layout_of(likelihood)
    indices, contrasts = coefficient_indices(likelihood, size), class_contrasts(num_outputs)
    moments = _moments(sites.precision[:, indices[:, None], indices].sum(-1))
    dispersion = np.eye(size, num_dispersions, -num_outputs)

    def in_theta(whitening: np.ndarray) -> np.ndarray:
        return np.eye(size)[:, indices.ravel()] @ np.kron(whitening, contrasts)

    means, effects = np.hstack([in_theta(moments.whitening()), dispersion]), in_theta(moments.whitening(varying))
    noise_sds = [_NOISE_SD] if has_noise(likelihood) and effects.shape[1] < MAX_DIAGONAL else []
    effects = np.hstack([effects, dispersion[:, : len(noise_sds)]])
    start = np.linalg.solve(
        means.T @ sites.precision.sum(0) @ means + np.eye(means.shape[1]), sites.shift.sum(0) @ means
    )
    density = functools.partial(
        Density.of,
        hyperprior,
        num_intercepts=contrasts.shape[1],
        extra=[likelihood.prior_scale] * num_dispersions,
        extra_sds=noise_sds,
    )
    coordinates = Coordinates(KnownError(), means, effects, len(sites.shift))
    setup = Setup(PREDICTOR, coordinates, density, start, np.zeros(0), np.full(effects.shape[1], 0.3))
    return solve(setup, as_table(sites), max_steps=max_steps or MAX_STEPS)


def sites_at(chunks: Chunks, population: Population, num_nodes: int) -> Site:
    """Each group's curvature at its mode, and the shift that gives its evidence the true gradient in the mean."""
    mean, root = population.mean.ravel(), population.root.reshape(-1, population.root.shape[-1])
    precisions = np.zeros((chunks.num_groups, len(mean), len(mean)))
    gradients = np.zeros((chunks.num_groups, len(mean)))
    step = _ENTRIES_AT_ONCE // len(mean) ** 2 + 1
    for result in chunks.results(population, num_nodes):
        design, weighted = result.weighted_design()
        gradients[result.groups] = result.gradient.mean.reshape(len(result.groups), -1)
        for first in range(0, len(design), step):
            tiles = slice(first, first + step)
            np.add.at(precisions, result.groups[result.entries[tiles]], design[tiles].mT @ weighted[tiles])
    centres = mean + gradients @ root @ root.T
    return Site(precisions, np.einsum("gij,gj->gi", precisions, centres) + gradients)
