"""Draws that are joint over rows and groups, as equally weighted atoms.

One draw picks a component, the z that all groups share, and each group's level of noise and effects:

    u = mean + sensitivity·z + √stretch·(a draw about the mean),        parameters = centre + shared_root·z + root·u
"""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.smoothing import krige
from jgprior.grouped.posterior.states import States
from jgprior.grouped.predict import curves
from jgprior.inference.predictive import Draws, Predictive
from jgprior.models.layout import dispersion_by_name
from jgprior.models.table import Table, or_zero


def _parameters(
    posterior: GroupPosterior, index: int, states: States, codes: np.ndarray, picks: np.ndarray, draws: Draws
) -> Float[Any, "sets draws parameters"]:
    """For each distinct set of groups, where it picked a component of this submodel."""
    effects = posterior.effects[index]
    within = np.clip(picks, 0, len(effects.centre) - 1)
    parameters = effects.centre[within]
    if not effects.num_effects:
        return parameters
    for component in np.unique(picks[picks == within]):
        used = np.flatnonzero((picks == component).any(0))
        some, chosen = draws._replace(size=len(used)), States._make(leaf[:, component] for leaf in states)
        levels = some.choices(chosen.level_log_weights)
        z = some.rng.standard_normal((some.size, effects.num_shared))
        level, stretch = (np.take_along_axis(leaf, levels, 1)[..., None] for leaf in (chosen.level, chosen.stretch))
        deviations = np.sqrt(stretch) * posterior.deviations(codes, index, component, some)
        u = chosen.mean[:, None] + z @ chosen.sensitivity.mT + deviations
        moves = z @ effects.shared_root[component].T + u @ effects.root[component].T
        moves[..., effects.num_coefficients :] += level
        sets, positions = np.nonzero(picks[:, used] == component)
        parameters[sets, used[positions]] += moves[sets, positions]
    return parameters


def _atoms(
    posterior: GroupPosterior,
    index: int,
    parameters: np.ndarray,
    rows: Table,
    sets: np.ndarray,
    draws: Draws,
    seed: int,
) -> Predictive:
    """Each group picks its own submodel, so all of those draw the same shocks, from this `seed`."""
    likelihood, submodel = posterior.likelihood, posterior.submodels[index]
    coefficients, flat_dispersion = posterior.effects[index].split(parameters)
    dispersion = dispersion_by_name(likelihood, flat_dispersion[sets].swapaxes(0, 1))
    shocks = posterior.shocks[index] if isinstance(posterior, IndependentGroups) else None
    common_at = shocks and functools.partial(shocks.drawn, draws=draws._replace(rng=np.random.default_rng(seed)))
    prepared, kriging = submodel.prepare(rows), None
    if isinstance(posterior, IndependentGroups) and not posterior.is_linear:
        outputs, kriging = curves.outputs_at(posterior, rows, coefficients, draws, common_at)
        outputs = outputs[..., None]
    else:
        by_row = coefficients[sets]
        by_input = by_row.reshape(*by_row.shape[:2], prepared.x.shape[1], -1)
        outputs = np.einsum("ni,nsia->sna", prepared.x, by_input) + or_zero(prepared.offset)
        if isinstance(posterior, IndependentGroups) and posterior.has_process:
            seen = submodel.prepare(posterior.rows_of(np.unique(rows.groups)))
            kriging = krige(likelihood, submodel.likeliest, seen, prepared, draws, common_at)
            outputs += kriging.offset - np.einsum("nap,nsp->sna", kriging.design, by_row)
    if kriging is not None:
        outputs = outputs + kriging.scaled_errors(likelihood, dispersion.get("log_scale", 0.0))
    if "log_scale" in dispersion:
        dispersion["log_scale"] = dispersion["log_scale"] + or_zero(prepared.log_noise)
    shape = outputs.shape[:2]
    column = (
        rows.column if shocks is None else rows.column * np.sqrt(1 - shocks.shares[2])
    )  # the rest is in the outputs
    outputs = outputs.reshape(*shape, *likelihood.output_shape)
    mixture = Predictive(likelihood, np.zeros(shape), outputs, dispersion, np.broadcast_to(column, shape))
    return mixture.unwarped(submodel.box_cox)


def _where(condition: np.ndarray, chosen: Predictive, other: Predictive) -> Predictive:
    """The condition has the axes [atoms, rows]."""
    pick = lambda first, second: np.where(condition.T, first.T, second.T).T
    return Predictive(chosen.likelihood, *jax.tree.map(pick, chosen[1:], other[1:]))


def _of_holder(posterior: GroupPosterior, rows: Table, draws: Draws) -> Predictive:
    distinct, sets = np.unique(rows.codes, axis=0, return_inverse=True)
    submodels, states = posterior.submodels, posterior.at(distinct)
    log_weights = [submodel.log_weights + each.log_evidence for submodel, each in zip(submodels, states, strict=True)]
    picks, seed = draws.choices(np.hstack(log_weights), together=posterior.is_learned), int(draws.rng.integers(2**62))
    mixture = None
    for index, submodel in enumerate(submodels):
        parameters = _parameters(posterior, index, states[index], distinct, picks, draws)
        atoms = _atoms(posterior, index, parameters, rows, sets, draws, seed)
        mixture = atoms if mixture is None else _where(picks[sets].T >= 0, atoms, mixture)
        picks = picks - submodel.num_components
    assert mixture is not None
    return mixture


def atoms(posterior: GroupPosterior, rows: Table, draws: Draws) -> Predictive:
    """Each negative code is another unseen group. Only populations that were learned here are shared by the groups."""
    indices, mixtures = [], []
    for chosen, holder, codes in posterior.by_posterior(rows.codes):
        indices.append(np.arange(rows.num_rows)[chosen])
        mixtures.append(_of_holder(holder, rows.take(chosen)._replace(codes=codes), draws))
    if len(mixtures) == 1:
        return mixtures[0]
    back = np.argsort(np.concatenate(indices))
    arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1)[:, back], *(each[1:] for each in mixtures))
    return Predictive(mixtures[0].likelihood, *arrays)
