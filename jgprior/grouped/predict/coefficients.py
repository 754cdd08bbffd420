"""What the posterior says about the groups' own coefficients."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.posterior.effects import symmetric_root
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.smoothing import smoothed
from jgprior.grouped.predict.marginal import blocks, entries_a_row
from jgprior.grouped.predict.moments import Moments
from jgprior.inference import predictive
from jgprior.inference.conjugate import Sums
from jgprior.inference.linear import Site
from jgprior.inference.predictive import Predictive
from jgprior.inference.quadrature import normal_rule
from jgprior.inference.updating import site_of
from jgprior.models.features import FeaturePredictor
from jgprior.models.layout import coefficient_indices, has_normal_noise
from jgprior.models.likelihoods import KnownError
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.population_gaussians import FlatMixture, over_theta, with_average_slopes
from jgprior.priors.populations import Submodel

_NEGLIGIBLE = 1e-6
_ONLY_GROUP = np.zeros((1, 1), int)


class Coefficients(NamedTuple):
    """With the axes [groups, terms]."""

    mean: np.ndarray
    mode: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _over_its_coefficients(submodel: Submodel, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same terms over the submodel's flattened coefficients, and what a network's mean adds to each."""
    added = np.zeros(len(directions))
    if isinstance(submodel.predictor, FeaturePredictor):
        matrix, shift = submodel.predictor.average_slopes(submodel.populations.mean.shape[1])
        directions, added = np.einsum("tia,ij->tja", directions, matrix), np.einsum("tia,ia->t", directions, shift)
    return directions.reshape(len(directions), -1), added


def _of_terms(
    posterior: GroupPosterior,
    codes: np.ndarray,
    directions: np.ndarray,
    columns: slice,
    mass: float,
    is_shift: np.ndarray,
) -> np.ndarray:
    """As [terms, the fields of `Coefficients`]. Each term has its own group."""
    count, means, modes = len(codes), list[Predictive](), list[Predictive]()
    no_noise = Table.of(np.zeros((count, 0)), column=np.full(count, 1e-9))
    for submodel, effects, states in zip(posterior.submodels, posterior.effects, posterior.at(codes), strict=True):
        flat, added = _over_its_coefficients(submodel, directions)
        base, whole, shared = (flat @ each for each in effects.of_coefficients())
        loadings = np.zeros_like(whole)
        loadings[..., columns] = whole[..., columns]
        terms = base + added[:, None], loadings[:, :, None], (shared * ~is_shift[:, None])[:, :, None]
        for mixtures, centred in ((means, states), (modes, states._replace(mean=states.mode))):
            moments = Moments.of(submodel.log_weights, effects, centred, *terms)
            moments = moments._replace(dispersion=moments.dispersion[..., :0])
            mixtures.append(moments.atoms(KnownError(), no_noise, normal_rule(1, 1)))
    mixture = Predictive.joined(means)
    mean, sd = mixture.ask(predictive.mean_and_sd).T
    ends = [mixture.ask(predictive.quantile, np.full(count, (1 + side * mass) / 2)) for side in (-1, 1)]
    return np.column_stack([mean, Predictive.joined(modes).ask(predictive.mean_and_sd)[:, 0], sd, *ends])


def coefficients(
    posterior: GroupPosterior,
    codes: Int[Any, "groups factors"],
    directions: Float[Any, "groups terms inputs outputs"],
    columns: slice,
    mass: float,
    is_shift: Bool[Any, "terms"],
) -> Coefficients:
    """Linear functions of each group's coefficients: the population's, with the effects in these `columns` of its root.

    A term that `is_shift` is given without the uncertainty about the population's own value.
    """
    answers = np.zeros((*directions.shape[:2], len(Coefficients._fields)))
    for chosen, holder, held_codes in posterior.by_posterior(codes):
        groups = np.arange(len(codes))[chosen]
        pairs = np.arange(len(groups) * len(is_shift))
        for block in blocks(len(pairs), entries_a_row(holder)):
            held, terms = np.divmod(pairs[block], len(is_shift))
            at = groups[held], terms
            answers[at] = _of_terms(holder, held_codes[held], directions[at], columns, mass, is_shift[terms])
    return Coefficients._make(np.moveaxis(answers, -1, 0))


def _mixture(posterior: IndependentGroups, index: int, codes: np.ndarray, *, at_mode: bool = False) -> FlatMixture:
    """One group's posterior under one submodel."""
    effects, states = posterior.effects[index], posterior.at(codes)[index]
    u = (states.mode if at_mode else states.mean)[0]
    means = (effects.centre + np.einsum("cpe,ce->cp", effects.root, u))[:, None].repeat(states.level.shape[-1], axis=1)
    means[..., effects.num_coefficients :] += states.level[0, ..., None]
    roots = (effects.root @ symmetric_root(states.covariance[0]))[:, None] * states.stretch[0, ..., None, None] ** 0.5
    log_shares = np.log(posterior.shares(np.maximum(codes[:, 0], -1))[index][0] + 1e-300)
    log_weights = (log_shares[:, None] + states.level_log_weights[0]).ravel()
    is_kept = log_weights >= min(np.log(_NEGLIGIBLE), log_weights.max())
    return log_weights[is_kept], np.concatenate(means)[is_kept], np.concatenate(roots)[is_kept]


def gaussians_of_the_group(posterior: IndependentGroups) -> Gaussians:
    """Of a posterior that has one, over the θ of a linear model. A network counts by its average slopes."""
    ((_, holder, codes),) = posterior.by_posterior(_ONLY_GROUP)
    pairs = enumerate(holder.submodels)
    return Gaussians.joined(
        [with_average_slopes(submodel, _mixture(holder, index, codes)) for index, submodel in pairs]
    )


def site_of_the_group(posterior: IndependentGroups) -> tuple[Submodel, Site]:
    """The linear submodel that the one group favours, and its rows' likelihood to second order in that one's θ."""
    likelihood, index = posterior.likelihood, int(np.argmax([each.sum() for each in posterior.shares([0])]))
    submodel = posterior.submodels[index]
    theta = over_theta(submodel.likeliest, *_mixture(posterior, index, _ONLY_GROUP, at_mode=True)).mean
    rows = submodel.prepare(posterior.history.rows)
    if not posterior.has_process:
        return submodel, site_of(likelihood, rows._replace(x=rows.x[:, 1:]), theta)
    whitened = smoothed(likelihood, submodel.likeliest, rows).whitened
    gram = np.tensordot(whitened, whitened, ((0, 1), (0, 1)))
    if has_normal_noise(likelihood):
        return submodel, Sums(gram, float(rows.weights.sum()), 0.0).site_at(theta)
    picked = np.eye(len(theta))[coefficient_indices(likelihood, len(theta)).ravel()]
    return submodel, Site(picked.T @ gram[:-1, :-1] @ picked, gram[-1, :-1] @ picked)
