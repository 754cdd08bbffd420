"""What is known about the random effects u of some groups, under each component of a submodel.

Given the shared z, u has the mean `mean + sensitivity·z`. With B = ΦᵀWX·mean_root, that sensitivity is −H⁻¹·B. The
mean itself needs no sampling: by Stein's identity it is rootᵀ times the gradient of ln evidence in the population's
mean, and so is as exact as the evidence.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.information import Result
from jgprior.grouped.evidence.normal import level_nodes
from jgprior.grouped.evidence.packing import Shape
from jgprior.grouped.model.observation import is_conjugate
from jgprior.grouped.posterior import importance
from jgprior.grouped.posterior.effects import EffectMap
from jgprior.models.layout import flat_dispersion
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import NoiseLevels, Submodel, taken


class States(NamedTuple):
    """With an entry for each group, or for each row's groups. Only a conjugate model has several levels."""

    log_evidence: Float[Any, "n components"]
    converged: Bool[Any, "n components"]
    mean: Float[Any, "n components effects"]
    mode: Float[Any, "n components effects"]
    covariance: Float[Any, "n components effects effects"]
    sensitivity: Float[Any, "n components effects shared"]
    level_log_weights: Float[Any, "n components levels"]
    level: Float[Any, "n components levels"]
    """What is added to ln σ."""
    stretch: Float[Any, "n components levels"]
    """The factor on the covariance at each level."""
    draw_log_weights: Float[Any, "n components draws"]
    """Under a nonlinear predictor; see `importance`."""

    @staticmethod
    def joined(*states: "States") -> "States":
        return States._make(map(np.concatenate, zip(*states, strict=True)))

    def take(self, indices: Any) -> "States":
        return States._make(leaf.take(indices, axis=0) for leaf in self)


def states_of_fits(fits: GroupFits) -> States:
    """Under one component, with its levels merged. The mean is the mode, and the groups share nothing."""
    weights, count = np.exp(fits.log_weights), len(fits.log_evidence)
    mode = np.einsum("gl,gle->ge", weights, fits.mode)
    deviations = fits.mode - mode[:, None]
    by_level = fits.root @ fits.root.mT + deviations[..., None] * deviations[..., None, :]
    covariance = np.einsum("gl,glij->gij", weights, by_level)
    traces = np.einsum("glii->gl", by_level) + 1e-300
    stretch = traces / np.sum(weights * traces, axis=1, keepdims=True)
    of_effects = mode, mode, covariance, np.zeros((*mode.shape, 0))
    leaves = fits.log_evidence, fits.converged, *of_effects, fits.log_weights, fits.level, stretch, np.zeros((count, 0))
    return States._make(np.array(leaf)[:, None] for leaf in leaves)


def _levels_of(likelihood: Likelihood, submodel: Submodel) -> NoiseLevels | None:
    """Those that are integrated apart from the effects."""
    levels = submodel.populations.levels
    return levels if isinstance(levels, NoiseLevels) and is_conjugate(likelihood, submodel.predictor) else None


def _tie(levels: NoiseLevels) -> Any:
    return 1.0 if levels.tie is None else levels.tie[:, None]


def prior_states(likelihood: Likelihood, submodel: Submodel, effects: EffectMap | None = None) -> States:
    """Of one group that has no rows."""
    effects, levels = effects or EffectMap.of(likelihood, submodel), _levels_of(likelihood, submodel)
    count, size = submodel.num_components, effects.num_effects
    log_weights = level = np.zeros((count, 1))
    variances = np.ones((count, 1))
    if levels is not None:
        level, log_widths = level_nodes(levels.freedom, levels.freedom)
        log_weights = log_widths - levels.freedom[:, None] * (level + np.expm1(-2 * level) / 2)
        log_weights -= np.logaddexp.reduce(log_weights, axis=1, keepdims=True)
        variances = np.exp(2 * _tie(levels) * level)
    variance = np.sum(np.exp(log_weights) * variances, axis=1, keepdims=True)
    num_draws = 0 if submodel.predictor.is_linear else importance.normals(effects)[0].shape[1]
    states = States(
        log_evidence=np.zeros(count),
        converged=np.ones(count, bool),
        mean=np.zeros((count, size)),
        mode=np.zeros((count, size)),
        covariance=variance[..., None] * np.eye(size),
        sensitivity=np.zeros((count, size, effects.num_shared)),
        level_log_weights=log_weights,
        level=level,
        stretch=variances / variance,
        draw_log_weights=np.full((count, num_draws), -np.log(max(num_draws, 1))),
    )
    return taken(states, None)


def _stein_mean(effects: EffectMap, submodel: Submodel, result: Result) -> Float[Any, "entries effects"]:
    count = len(result.groups)
    in_dispersion = flat_dispersion(result.gradient.own, count)
    if submodel.predictor.is_linear and submodel.populations.process is not None:
        in_dispersion = 0 * in_dispersion  # there the dispersion's effects keep their prior
    gradient = np.hstack([result.gradient.mean.reshape(count, -1), in_dispersion])
    return np.einsum("np,npe->ne", gradient, effects.root[result.populations])


def _sensitivity(effects: EffectMap, result: Result, prior_precision: Any) -> Float[Any, "entries effects shared"]:
    if not effects.num_shared:
        return np.zeros((len(result.groups), effects.num_effects, 0))
    root, shared_root = (leaf[result.populations] for leaf in effects.of_coefficients()[1:])
    design, weighted = result.weighted_design()
    cross = result.total((design @ root[result.entries]).mT @ weighted)
    values, vectors = np.linalg.eigh(cross @ root)
    return -(vectors / (prior_precision + np.abs(values))[:, None]) @ vectors.mT @ cross @ shared_root


def _of_result(likelihood: Likelihood, submodel: Submodel, effects: EffectMap, result: Result) -> States:
    """With one component for each entry."""
    states, levels = states_of_fits(result.fits), _levels_of(likelihood, submodel)
    if not is_conjugate(likelihood, submodel.predictor):
        states = states._replace(mean=_stein_mean(effects, submodel, result)[:, None])
    prior_precision = 1.0
    if levels is not None:
        tie = _tie(taken(levels, result.populations))
        prior_precision = np.exp(result.fits.log_weights - 2 * tie * result.fits.level).sum(1, keepdims=True)
    return states._replace(sensitivity=_sensitivity(effects, result, prior_precision)[:, None])


def states_of(likelihood: Likelihood, submodel: Submodel, table: Table, shape: Shape | None = None) -> States:
    """Of each group of one factor. A group's does not depend on which others the table has."""
    table, log_jacobians = submodel.warped(table)
    populations, count = submodel.populations, submodel.num_components
    effects = EffectMap.of(likelihood, submodel)
    is_one_new_group = len(table.sizes) == 1 and not effects.num_shared and shape is None
    is_brief = is_one_new_group and is_conjugate(likelihood, submodel.predictor)
    chunks = Chunks(likelihood, submodel.predictor, table, populations, max_batch=count, shape=shape, is_brief=is_brief)
    states = prior_states(likelihood, submodel, effects).take(np.zeros(chunks.num_groups, int))
    for result in chunks.results(populations, chunks.first_rule):
        for leaf, values in zip(states[:-1], _of_result(likelihood, submodel, effects, result), strict=False):
            leaf[result.groups, result.populations] = values[:, 0]
    if not submodel.predictor.is_linear:
        states.draw_log_weights[:] = importance.log_weights(likelihood, submodel, table, states.mode, states.covariance)
    return states._replace(log_evidence=states.log_evidence + np.bincount(table.groups, log_jacobians)[:, None])
