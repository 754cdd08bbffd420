"""The prior for a new group: π(θ) = ∫ N(θ | mean, covariance) p(mean, covariance | old groups).

Draws of the population make that a mixture with heavy tails. Each cell of like draws gives one Gaussian for each level
of noise.
"""

import dataclasses
from typing import Any

import numpy as np

from jgprior.grouped.cells import cells_of, root_of, theta_basis, theta_like, unseen
from jgprior.grouped.curvature import inverse_root
from jgprior.grouped.doubt import Doubt
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Series, smoothed
from jgprior.grouped.solution import Solution
from jgprior.inference.linear import LinearRows, coefficient_places, count_own
from jgprior.models.process import Process
from jgprior.priors.features import OWN_SPREAD, FeaturePrior, noise_grid
from jgprior.priors.gaussians import Gaussians, lower_root


def prior_for_a_new_group(
    solution: Solution, doubt: Doubt, likelihood: Any = None, *, with_other_factors: bool = True
) -> Gaussians:
    """For fitted sites, whose coefficients are the whole of θ, `likelihood` is the sites' own.

    With several factors it is for a new group of the first. Noise of a learned size takes in the others' variance.
    """
    coordinates = solution.objective.coordinates
    likelihood = likelihood or coordinates.likelihood
    (num_outputs, num_own), to_theta = count_own(likelihood), theta_basis(coordinates)
    size = len(to_theta)
    places, noise = coefficient_places(coordinates.likelihood, size).ravel(), np.arange(size) == num_outputs
    slack, own = np.zeros(size), np.arange(num_outputs, num_outputs + num_own)
    slack[own] = OWN_SPREAD**2 * (np.arange(num_own) >= coordinates.has_levels)

    components = []
    for cell in cells_of(solution, doubt):
        drawn = coordinates.populations(cell.vectors)
        roots = drawn.root.reshape(len(cell.vectors), len(places), -1)[..., coordinates.columns_of(0)]
        between = np.zeros((size, size))
        between[np.ix_(places, places)] = np.tensordot(roots, roots, ((0, 2), (0, 2))) / len(roots)
        centre = cell.centre + noise * with_other_factors * _noise_of_other_factors(solution, drawn)
        for share, level, level_variance, factor in _levels(drawn, likelihood.is_normal):
            covariance = cell.covariance + factor * between + np.diag(slack + level_variance * noise)
            components.append((np.log(share * cell.share), centre + level * noise, root_of(covariance)))
    log_weights, means, roots = map(np.array, zip(*components, strict=True))
    return Gaussians(log_weights, means, roots, theta_like(likelihood, size))


def _noise_of_other_factors(solution: Solution, drawn: Population) -> float:
    """What they add to ln σ, if each row meets new groups of theirs."""
    coordinates, information = solution.objective.coordinates, solution.survey.information
    if not (coordinates.blocks and coordinates.likelihood.is_location and has_noise(coordinates.likelihood)):
        return 0.0
    others = drawn.root[..., coordinates.blocks[0] :]
    variances = np.sum(information @ others * others, axis=(1, 2)) / information[0, 0]
    return float(np.mean(np.log1p(variances * np.exp(-2 * drawn.own["log_scale"]))) / 2)


def with_doubt(prior: FeaturePrior, solution: Solution, doubt: Doubt, mean_root: Any = None) -> FeaturePrior:
    """A prior that was found without any, given the linear fit's excess of spread and a doubt about the mean.

    Without a `mean_root`, that is the linear fit's too.
    """
    coordinates = solution.objective.coordinates
    variances = lambda vectors: np.mean(np.sum(coordinates.triangles(vectors) ** 2, axis=(1, 2)))
    errors = solution.survey.errors[0] ** 2
    excess = max((variances(doubt.vectors) + errors) / (variances(solution.vector[None]) + errors), 1)
    of_mean = solution.mean_root if mean_root is None else mean_root
    added = lower_root(np.hstack([excess**0.5 * of_mean, unseen(coordinates.mean_basis)]))
    added = np.pad(added, ((0, prior.mean.size - len(added)), (0, 0))).reshape(*prior.mean.shape, -1)
    return dataclasses.replace(prior, factor=np.concatenate([excess**0.5 * prior.factor, added], axis=-1))


def doubt_about_the_mean(
    prior: FeaturePrior, process: Process | None, basis: np.ndarray, table: Table, scale: float
) -> np.ndarray:
    """For a flexible prior with normal noise: a root of the covariance of its mean's coefficients of [1, x].

    The linear fit takes its own misfit for noise, so its doubt can be far too large where the true noise is small.
    With whitened inputs X and loadings Φ, a group's information is XᵀX − XᵀΦ·(I + ΦᵀΦ)⁻¹·ΦᵀX.

    Args:
        basis: From the coordinates in which the mean's hyperprior is N(0, 2²).
        scale: The number of old rows for each of the table's, which may be a sample of the groups.
    """
    table = Table._make(leaf[np.argsort(table.groups, kind="stable")] for leaf in table)
    seen = Series.of(LinearRows.of(*table[:-1]), table.groups, prior.warp, table.x.shape[1])
    if process is None:
        design = seen.design * (np.sqrt(table.weights) * np.exp(-seen.rows.log_noise) / table.column)[:, None]
    else:
        design = smoothed(
            prior.likelihood, Population(prior.mean, prior.factor, prior.own, process=process), seen
        ).whitened[:, 0, :-1]
    design = design * np.exp(-prior.own.get("log_scale", 0.0))
    inputs, loadings = design[:, : len(basis)] @ basis, design @ prior.factor[:, 0]
    starts = np.cumsum(table.sizes) - table.sizes
    by_group = lambda left: np.stack([np.add.reduceat(left * each[:, None], starts) for each in loadings.T], axis=1)
    cross, grams = by_group(inputs), by_group(loadings) + np.eye(loadings.shape[1])
    information = inputs.T @ inputs - np.tensordot(cross, np.linalg.solve(grams, cross), ((0, 1), (0, 1)))
    return basis @ inverse_root(scale * information + np.eye(basis.shape[1]) / 4, 1 / 4)[0]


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
