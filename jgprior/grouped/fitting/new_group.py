"""The prior for a new group: π(θ) = ∫ N(θ | mean, covariance) p(mean, covariance | old groups).

Each component of the hyperposterior gives one population, whose covariance takes in the uncertainty about its mean.
Together they have heavy tails.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped.fitting.components import Component, as_gaussians, components_of, unseen
from jgprior.grouped.fitting.curvature import inverse_root
from jgprior.grouped.fitting.hyperposterior import Hyperposterior
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.posterior.smoothing import smoothed
from jgprior.models.layout import coefficient_indices, has_noise, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.gaussians import lower_root
from jgprior.priors.population_gaussians import (
    effect_factor,
    level_mean,
    level_variance,
    levels_of_variance,
    noise_variances,
    submodel_of,
    with_noise_levels,
)
from jgprior.priors.populations import DispersionSds, NoiseLevels, Population, Submodel

DISPERSION_SD = 0.1
"""Of those dispersion parameters that the old groups share, so that a large new group can still move them."""


def _noise_of_other_factors(solution: Solution, drawn: Population) -> float:
    """What they add to ln σ, if each row meets new groups of theirs."""
    coordinates, information = solution.objective.coordinates, solution.information.of_rows
    if not (coordinates.factors and coordinates.likelihood.is_location and has_noise(coordinates.likelihood)):
        return 0.0
    others = drawn.root[..., coordinates.factors[0] :]
    variances = np.sum(information @ others * others, axis=(1, 2)) / information[0, 0]
    return float(np.mean(np.log1p(variances * np.exp(-2 * drawn.own["log_scale"]))) / 2)


def _of_new_group(
    solution: Solution, component: Component, likelihood: Likelihood, with_other_factors: bool
) -> tuple[Component, float | None]:
    """With the variation between groups added; and the tie of its effects to its noise."""
    coordinates, layout = solution.objective.coordinates, layout_of(likelihood)
    drawn, size = coordinates.populations(component.vectors), len(component.centre)
    indices = coefficient_indices(coordinates.likelihood, size).ravel()
    roots = drawn.root.reshape(len(drawn.root), len(indices), -1)[..., coordinates.columns_of(0)]
    shift = _noise_of_other_factors(solution, drawn) if with_other_factors else 0.0
    variances, levels, tie = np.zeros(size), drawn.levels, None
    variances[layout.dispersion_slice] = DISPERSION_SD**2
    if isinstance(levels, NoiseLevels) and likelihood.is_normal and coordinates.is_linear:
        shift += level_mean(levels.freedom).mean()
        variances[layout.outputs] = level_variance(levels.freedom).mean()
        roots = roots * np.sqrt(effect_factor(levels))[:, None, None]
        tie = None if levels.tie is None else levels.tie.mean()
    elif isinstance(levels, NoiseLevels):
        variances[layout.outputs] = np.mean(levels.spread**2)
    covariance = component.covariance + np.diag(variances)
    covariance[np.ix_(indices, indices)] += np.tensordot(roots, roots, ((0, 2), (0, 2))) / len(roots)
    centre = component.centre + shift * (np.arange(size) == layout.outputs)
    return component._replace(centre=centre, covariance=covariance), tie


def prior_for_a_new_group(
    solution: Solution, draws: Hyperposterior, likelihood: Likelihood | None = None, *, with_other_factors: bool = True
) -> Submodel:
    """For fitted sites, whose coefficients are the whole of θ, `likelihood` is the sites' own.

    With several factors it is for a new group of the first. Noise of a learned size takes in the others' variance.
    """
    coordinates, predictor = solution.objective.coordinates, solution.objective.evidence.predictor
    likelihood = likelihood or coordinates.likelihood
    pairs = [_of_new_group(solution, each, likelihood, with_other_factors) for each in components_of(solution, draws)]
    gaussians, ties = as_gaussians(likelihood, [each for each, _ in pairs]), [tie for _, tie in pairs]
    if coordinates.has_levels and likelihood.is_normal and coordinates.is_linear:
        tie = None if ties[0] is None else np.array(ties)
        return with_noise_levels(likelihood, gaussians, levels_of_variance(noise_variances(gaussians), tie))
    submodel = submodel_of(likelihood, gaussians, is_linear=predictor.is_linear)
    return submodel if predictor.is_linear else submodel._replace(predictor=predictor)


def _mean_root(likelihood: Likelihood, submodel: Submodel, basis: np.ndarray, table: Table, scale: float) -> np.ndarray:
    """Under a network and normal noise: a root of the covariance of the mean's coefficients of [1, x].

    The linear fit takes its own misfit for noise, so its uncertainty can be far too large where the true noise is
    small. With whitened inputs X and loadings Φ, a group's information is XᵀX − XᵀΦ·(I + ΦᵀΦ)⁻¹·ΦᵀX.

    Args:
        basis: From the coordinates in which the mean's hyperprior is N(0, 2²).
        scale: The number of old rows for each of the table's, which may be a sample of the groups.
    """
    population = submodel.likeliest
    rows = submodel.prepare(table.take(np.argsort(table.groups, kind="stable"))).for_normal_noise()
    if population.process is None:
        design = rows.x * (np.sqrt(rows.weights) / rows.column)[:, None]
    else:
        design = smoothed(likelihood, population, rows).whitened[:, 0, :-1]
    design = design * np.exp(-population.own.get("log_scale", 0.0))
    inputs, loadings = design[:, : len(basis)] @ basis, design @ population.root
    starts = np.cumsum(rows.sizes) - rows.sizes

    def with_loadings(columns: np.ndarray) -> Float[Any, "groups effects _"]:
        return np.stack([np.add.reduceat(columns * each[:, None], starts) for each in loadings.T], axis=1)

    cross, precisions = with_loadings(inputs), with_loadings(loadings) + np.eye(loadings.shape[1])
    information = inputs.T @ inputs - np.tensordot(cross, np.linalg.solve(precisions, cross), ((0, 1), (0, 1)))
    return basis @ inverse_root(scale * information + np.eye(basis.shape[1]) / 4, 1 / 4)[0]


def with_uncertainty(
    submodel: Submodel, solution: Solution, draws: Hyperposterior, table: Table, scale: float
) -> Submodel:
    """A network's one population, as a prior. It was learned with no uncertainty, so it borrows the linear fit's.

    That is the hyperposterior's excess of variance between groups, and an uncertainty about the mean.
    """
    coordinates, populations = solution.objective.coordinates, submodel.populations
    likelihood = coordinates.likelihood
    variances = lambda vectors: np.mean(np.sum(coordinates.triangles(vectors) ** 2, axis=(1, 2)))
    errors = solution.information.errors[0] ** 2
    excess = max((variances(draws.vectors) + errors) / (variances(solution.vector[None]) + errors), 1) ** 0.5
    of_mean = solution.mean_root
    if likelihood.is_normal:
        of_mean = _mean_root(likelihood, submodel, coordinates.mean_basis, table, scale)
    root = excess * populations.root.reshape(populations.mean.size, -1)
    added = np.hstack([excess * of_mean, unseen(coordinates.mean_basis)])
    root = lower_root(np.hstack([root, np.pad(added, ((0, len(root) - len(added)), (0, 0)))]))
    levels = populations.levels
    if not likelihood.is_normal and populations.own:
        shared = {name: np.full(np.shape(value), DISPERSION_SD) for name, value in populations.own.items()}
        levels = DispersionSds(shared | ({} if levels is None else levels.sds))
    return submodel._replace(
        populations=populations._replace(root=root.reshape(*populations.mean.shape, -1), levels=levels)
    )
