"""The uncertainty about a population, as a mixture of a few components.

Draws with like sds are merged into one component, which keeps the mixture's mean, its covariance and its tails.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jgprior.grouped.fitting.hyperposterior import Hyperposterior
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.model.parameters import Coordinates
from jgprior.models.layout import coefficient_indices, has_normal_noise, layout_of, linear_like
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.populations import Population, Submodel, principal_root, stacked

_BAND_EDGES = {
    0.08: (),
    0.2: (0.3, 0.7, 0.93),
    np.inf: (0.2, 0.45, 0.7, 0.87, 0.96, 0.993),
}
"""By the uncertainty about ln of the sd: the quantiles that divide the draws. They crowd where the tails are made."""
_CENTRE_BANDS = 3
_UNSEEN_SD = 1.0
"""Along any combination of standardised columns that never varied in the old rows."""
_MILLISECONDS = 100
"""If a pass over the rows costs more, they leave most sds well known, and one component will do."""
_MANY_GROUPS = 1000


class Component(NamedTuple):
    share: float
    vectors: Float[Any, "draws size"]
    centre: Float[Any, "theta"]
    covariance: Float[Any, "theta theta"]
    """These two are of the population's mean and dispersion, as the flat θ of a linear model."""


def _bands(coordinates: Coordinates, draws: Hyperposterior) -> list[np.ndarray]:
    populations, count = coordinates.populations(draws.vectors), len(draws.vectors)
    centres, widths = populations.mean.reshape(count, -1)[:, 0], np.zeros(count)
    for factor in range(len(coordinates.sizes)):
        variances = np.sum(populations.root[..., coordinates.columns_of(factor)] ** 2, axis=-1).reshape(count, -1)
        is_varying = variances.mean(0) > 0
        if is_varying.any():
            relative = variances[:, is_varying] / variances.mean(0)[is_varying]
            widths += relative[:, 0] + relative.mean(1)  # the intercept counts for as much as all the slopes
    if not widths.any():
        return np.array_split(np.argsort(centres), 2 * _CENTRE_BANDS if draws.is_sampled else 1)
    edges = next(edges for limit, edges in _BAND_EDGES.items() if np.log(widths).std() / 2 < limit)
    bands = np.split(np.argsort(widths), (np.array(edges) * count).astype(int))
    if len(bands) > 4 and populations.levels is None and not coordinates.factors:  # the centre may be skewed too
        bands = [third for band in bands for third in np.array_split(band[np.argsort(centres[band])], _CENTRE_BANDS)]
    return [band for band in bands if len(band)]


def unseen(basis: np.ndarray) -> np.ndarray:
    """A root of the covariance in the directions that the basis leaves out."""
    return _UNSEEN_SD * np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]


def root_of(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + np.diag(1e-12 * np.diag(covariance) + 1e-300))


def _theta_basis(coordinates: Coordinates) -> Float[Any, "theta head"]:
    """From the first coordinates, those of the mean and of the dispersion, to θ."""
    layout, slices = layout_of(coordinates.likelihood), coordinates.slices
    basis = np.zeros((len(coordinates.mean_basis) + layout.dispersions, slices.dispersion.stop))
    basis[layout.coefficient_indices(len(basis)).ravel(), slices.mean] = coordinates.mean_basis
    basis[layout.dispersion_slice, slices.dispersion] = np.eye(layout.dispersions)
    return basis


def components_of(solution: Solution, draws: Hyperposterior, *, is_whole: bool = False) -> list[Component]:
    """With `is_whole`, all the draws are one."""
    to_theta = _theta_basis(solution.objective.coordinates)
    head = to_theta.shape[1]
    centres = draws.vectors[:, :head] @ to_theta.T
    gaussian_root, unseen_root = to_theta @ solution.curvature.dense[:head], unseen(to_theta)
    added = to_theta[:, :0]
    if draws.added_root is not None:
        added = to_theta[:, solution.objective.coordinates.slices.mean] @ draws.added_root
    components = []
    for band in [np.arange(len(centres))] if is_whole else _bands(solution.objective.coordinates, draws):
        centre = centres[band].mean(0)
        # A few sampled draws cannot span many coefficients, so the Gaussian at the optimum fills in.
        borrowed = head / (head + len(band) / 2) if draws.is_sampled else 0.0
        covariance = (1 - borrowed) * (centres[band] - centre).T @ (centres[band] - centre) / len(band)
        covariance += borrowed * gaussian_root @ gaussian_root.T + unseen_root @ unseen_root.T + added @ added.T
        components.append(Component(len(band) / len(centres), draws.vectors[band], centre, covariance))
    return components


def as_gaussians(likelihood: Likelihood, components: list[Component]) -> Gaussians:
    shares, _, centres, covariances = zip(*components, strict=True)
    layout = layout_of(likelihood)
    like = linear_like(likelihood, (len(centres[0]) - layout.dispersions) // layout.outputs - 1)
    return Gaussians(np.log(shares), np.array(centres), np.array([*map(root_of, covariances)]), like)


def _average(coordinates: Coordinates, component: Component) -> Population:
    """With the component's mean covariance."""
    drawn, triangles = coordinates.populations(component.vectors), coordinates.triangles(component.vectors)
    roots = []
    for factor in range(len(coordinates.sizes)):
        is_of_factor = coordinates.factor_of_effect == factor
        block = triangles[:, is_of_factor, coordinates.columns_of(factor)]
        covariance = np.tensordot(block, block, ((0, 2), (0, 2))) / len(block)
        roots.append(coordinates.effect_basis[:, is_of_factor] @ principal_root(covariance, block.shape[-1]))
    average = jax.tree.map(lambda leaf: leaf.mean(0), drawn)
    if has_normal_noise(coordinates.likelihood):  # the mean variance, which allows for the uncertainty about the noise
        average.own["log_scale"] += drawn.own["log_scale"].var()
    return average._replace(root=np.hstack(roots).reshape(average.root.shape))


def learned_submodel(solution: Solution, draws: Hyperposterior) -> Submodel:
    """For the groups that it was learned from, which share the uncertainty about its mean."""
    coordinates, evidence = solution.objective.coordinates, solution.objective.evidence
    is_whole = evidence.milliseconds(1) > _MILLISECONDS or min(evidence.counts) > _MANY_GROUPS
    components = components_of(solution, draws, is_whole=is_whole)
    indices = coefficient_indices(coordinates.likelihood, len(components[0].centre)).ravel()
    return Submodel(
        np.log([each.share for each in components]),
        stacked([_average(coordinates, each) for each in components]),
        np.array([root_of(each.covariance[np.ix_(indices, indices)]) for each in components]),
        evidence.predictor,
    )
