"""Between populations and mixtures of Gaussians over the flat θ of a linear model.

Samplers, certificates and summaries want a density over θ, and a prior that was made in another way gives only that.
An inverse-gamma level of noise with f degrees of freedom has a variance of about 1/(2f − 2), and a mean of
1/(2f) + 1/(6f²). A normal ln σ of variance v has the same variance at f = 1 + 1/(2v), and the same mean of σ² at
about 5/3 + 1/(2v). It is given 3/2 + 1/(2v), which keeps a prediction's sd to about 1%.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.models.features import FeaturePredictor
from jgprior.models.layout import (
    Layout,
    coefficient_indices,
    dispersion_by_name,
    flat_dispersion,
    has_normal_noise,
    layout_of,
)
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.gaussians import Gaussians, lower_root
from jgprior.priors.populations import DispersionSds, NoiseLevels, Population, Submodel

_LEAST_FREEDOM = 2.1
_WIDEST_LEVEL = 0.6
"""An sd of ln σ. A wider one is split among several populations, since an inverse-gamma has a thin lower tail."""
_NOISE_REACH = 6.0
_JITTER = 1e-7
FlatMixture = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some Gaussians' ln weights, means and roots, over the flattened coefficients and then the dispersion."""


def level_mean(freedom: Any) -> Any:
    return 1 / (2 * freedom) + 1 / (6 * freedom**2)


def level_variance(freedom: Any) -> Any:
    return 1 / (2 * freedom - 2)


def levels_of_variance(variance: Any, tie: Any) -> NoiseLevels:
    freedom = np.maximum(1 + 0.5 / np.maximum(variance, 1e-8), _LEAST_FREEDOM)
    return NoiseLevels((2 * freedom - 4) ** -0.5, tie)


def _level_grid(freedom: Float[Any, "components"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Narrow normals in ln σ that stand for an inverse-gamma σ²: their means, their ln chances, and their one sd."""
    freedom = freedom[:, None]
    step = level_variance(freedom) ** 0.5
    levels = np.arange(-3, 8) * step
    log_chances = -freedom * (levels + np.expm1(-2 * levels) / 2)
    return levels, log_chances - np.logaddexp.reduce(log_chances, axis=1, keepdims=True), step / 2


def effect_factor(levels: NoiseLevels) -> Float[Any, "components"]:
    """The mean of exp(2·tie·level), by which the levels multiply the effects' covariance."""
    grid, log_chances, _ = _level_grid(levels.freedom)
    return np.exp(log_chances + 2 * (1 if levels.tie is None else levels.tie[:, None]) * grid).sum(1)


def over_theta(
    like: Population,
    log_weights: Float[Any, "components"],
    means: Float[Any, "components parameters"],
    roots: Float[Any, "components parameters columns"],
) -> Gaussians:
    """From the flattened coefficients and then the dispersion, to θ's order and square roots.

    `like` is any population with the same outputs and dispersion.
    """
    output_shape, size = like.mean.shape[1:], means.shape[1]
    dispersion = {name: np.zeros(np.shape(value)) for name, value in like.own.items()}
    layout = Layout(math.prod(output_shape), sum(value.size for value in dispersion.values()))
    indices = layout.coefficient_indices(size)
    order = np.argsort(np.r_[indices.ravel(), layout.dispersion_slice])
    jitter = _JITTER * np.maximum(np.abs(roots).max(-1, initial=0), _JITTER)[:, order, None] * np.eye(size)
    theta = {"bias": np.zeros(output_shape), **dispersion, "weight": np.zeros((len(indices) - 1, *output_shape))}
    return Gaussians(
        log_weights, means[:, order], lower_root(np.concatenate([roots[:, order], jitter], axis=-1)), theta
    )


def _flattened(submodel: Submodel) -> FlatMixture:
    """Of a prior's submodel. Any process in time is left out."""
    (mean, root, dispersion, levels, _), count = submodel.populations, submodel.num_components
    means = np.hstack([mean.reshape(count, -1), flat_dispersion(dispersion, count)])
    num_coefficients, rank = mean[0].size, root.shape[-1]
    num_dispersions = means.shape[1] - num_coefficients
    roots = np.zeros((count, means.shape[1], rank + num_dispersions))
    roots[:, :num_coefficients, :rank] = root.reshape(count, num_coefficients, rank)
    if isinstance(levels, DispersionSds):
        roots[:, num_coefficients:, rank:] = flat_dispersion(levels.sds, count)[..., None] * np.eye(num_dispersions)
    if not isinstance(levels, NoiseLevels):
        return submodel.log_weights, means, roots
    grid, log_chances, width = _level_grid(levels.freedom)
    tie = 1 if levels.tie is None else levels.tie[:, None]
    means = means[:, None] + grid[..., None] * np.eye(means.shape[1])[-1]
    roots = roots[:, None] * np.exp(tie * grid)[..., None, None]
    roots[..., -1, -1] = width
    return (submodel.log_weights[:, None] + log_chances).ravel(), np.concatenate(means), np.concatenate(roots)


def gaussians_of(submodel: Submodel) -> Gaussians:
    """Over the θ of its own predictor."""
    return over_theta(submodel.likeliest, *_flattened(submodel))


def with_average_slopes(submodel: Submodel, mixture: FlatMixture) -> Gaussians:
    """Over the coefficients of [1, x] alone: what a network adds is replaced by its average slopes."""
    (log_weights, means, roots), like = mixture, submodel.likeliest
    if isinstance(submodel.predictor, FeaturePredictor):
        to_line, shift = submodel.predictor.average_slopes(len(like.mean))
        num_dispersions = means.shape[1] - like.mean.size
        matrix = np.eye(shift.size + num_dispersions, means.shape[1], like.mean.size - shift.size)
        matrix[: shift.size, : like.mean.size] = np.kron(to_line, np.eye(shift.shape[1]))
        means, roots = means @ matrix.T + np.pad(shift.ravel(), (0, num_dispersions)), matrix @ roots
    return over_theta(like, log_weights, means, roots)


def linear_gaussians(submodels: Sequence[Submodel]) -> Gaussians:
    """A whole prior, with average slopes for its networks."""
    return Gaussians.joined([with_average_slopes(each, _flattened(each)) for each in submodels])


def noise_variances(gaussians: Gaussians) -> Float[Any, "components"]:
    """Of ln σ, which is θ[1]."""
    return np.sum(np.asarray(gaussians.roots[:, 1], float) ** 2, axis=-1)


def _with_narrow_noise(gaussians: Gaussians) -> Gaussians:
    """Each Gaussian that is wide in ln σ, as a row of narrower ones along it."""
    pieces = []
    for index, sd in enumerate(np.sqrt(noise_variances(gaussians))):
        one = gaussians.take([index])
        if sd <= _WIDEST_LEVEL:
            pieces.append(one)
            continue
        between = (sd**2 - _WIDEST_LEVEL**2 / 2) ** 0.5
        reach = int(min(3 * between, _NOISE_REACH)) + 1
        offsets = np.arange(-reach, reach + 1.0)
        log_chances = -((offsets / between) ** 2) / 2
        root, direction = one.roots[0], one.roots[0, 1] / sd
        along = root @ direction
        narrowed = root - np.outer(along, direction) * (1 - _WIDEST_LEVEL / 2**0.5 / sd)
        log_weights = one.log_weights + log_chances - np.logaddexp.reduce(log_chances)
        means = one.means + offsets[:, None] * along / sd
        pieces.append(Gaussians(log_weights, means, np.tile(narrowed, (len(means), 1, 1)), one.like))
    return Gaussians.joined(pieces)


def _populations(likelihood: Likelihood, thetas: np.ndarray, roots: np.ndarray) -> Population:
    indices = coefficient_indices(likelihood, thetas.shape[1])
    shape = len(thetas), len(indices), *likelihood.output_shape
    dispersion = dispersion_by_name(likelihood, thetas[:, layout_of(likelihood).dispersion_slice].copy())
    return Population(thetas[:, indices].reshape(shape), roots.reshape(*shape, roots.shape[-1]), dispersion)


def _independent(likelihood: Likelihood, gaussians: Gaussians) -> tuple[Submodel, np.ndarray]:
    """With the dispersion fixed; and the sds that it had."""
    indices = coefficient_indices(likelihood, gaussians.means.shape[1]).ravel()
    means, roots, log_weights = (
        np.asarray(leaf, float) for leaf in (gaussians.means, gaussians.roots, gaussians.log_weights)
    )
    submodel = Submodel.of_prior(log_weights, _populations(likelihood, means, lower_root(roots[:, indices])))
    return submodel, np.linalg.norm(roots[:, layout_of(likelihood).dispersion_slice], axis=-1)


def with_noise_levels(likelihood: Likelihood, gaussians: Gaussians, levels: NoiseLevels) -> Submodel:
    """For normal noise. It keeps the Gaussians' mean of ln σ, and their covariance over all levels."""
    submodel = _independent(likelihood, gaussians)[0]
    populations = submodel.populations
    noise = {"log_scale": populations.own["log_scale"] - level_mean(levels.freedom)}
    root = populations.root / np.sqrt(effect_factor(levels))[:, None, None]
    return submodel._replace(populations=Population(populations.mean, root, noise, levels))


def submodel_of(likelihood: Likelihood, gaussians: Gaussians, *, is_linear: bool = True) -> Submodel:
    """In each component, the dispersion becomes independent of the coefficients. `is_linear` is its predictor's."""
    if is_linear and has_normal_noise(likelihood):
        narrow = _with_narrow_noise(gaussians)
        variances = noise_variances(narrow)
        untied = levels_of_variance(variances / (1 + variances), np.zeros(len(variances)))
        return with_noise_levels(likelihood, narrow, untied)
    submodel, sds = _independent(likelihood, gaussians)
    levels = DispersionSds(dispersion_by_name(likelihood, sds)) if sds.size else None
    return submodel._replace(populations=submodel.populations._replace(levels=levels))


def point_masses(likelihood: Likelihood, thetas: Float[Any, "draws d"]) -> Submodel:
    """Each draw as a population in which nothing varies."""
    num_coefficients = thetas.shape[1] - layout_of(likelihood).dispersions
    populations = _populations(likelihood, thetas, np.zeros((len(thetas), num_coefficients, 0)))
    return Submodel.of_prior(np.full(len(thetas), -np.log(len(thetas))), populations)
