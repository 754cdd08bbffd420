"""Draws that are joint over rows and groups, as equally weighted atoms.

One draw picks a component, the doubt z that all groups share, and each group's level of noise and effects:

    u = mean + sensitivity·z + √stretch·(a draw about the mean),        coefficients = mean + doubt·z + root·u
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jgprior.grouped import curved
from jgprior.grouped.parts import Part
from jgprior.grouped.posterior import OneFactor, Posterior
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Borrowed
from jgprior.grouped.states import States
from jgprior.inference.linear import LinearRows
from jgprior.inference.predictive import Draws, Predictive
from jgprior.inference.updating import seen_by


class _Drawn(NamedTuple):
    """For each distinct set of groups, where it picked a component of this part."""

    coefficients: Float[Any, "sets draws coefficients"]
    own: dict[str, Float[Any, "sets draws ..."]]


def _of_part(
    posterior: Posterior, index: int, states: States, codes: np.ndarray, picks: np.ndarray, draws: Draws
) -> _Drawn:
    part = posterior.parts[index]
    populations, within = part.populations, np.clip(picks, 0, len(part.doubts) - 1)
    coefficients, levels = np.zeros((*picks.shape, part.doubts.shape[1])), np.zeros(picks.shape)
    for component in np.unique(picks[picks == within]):
        used = np.flatnonzero((picks == component).any(0))
        some, own = draws._replace(size=len(used)), States._make(leaf[:, component] for leaf in states)
        chosen, z = some.choices(own.level_log_weights), some.rng.standard_normal((some.size, part.doubts.shape[2]))
        level, stretch = (np.take_along_axis(leaf, chosen, 1) for leaf in (own.level, own.stretch))
        about_mean = np.sqrt(stretch)[..., None] * posterior.effects(codes, index, component, some)
        effects = own.mean[:, None] + z @ own.sensitivity.mT + about_mean
        root = populations.root[component].reshape(coefficients.shape[-1], -1)
        values = populations.mean[component].ravel() + z @ part.doubts[component].T + effects @ root.T
        sets, places = np.nonzero(picks[:, used] == component)
        coefficients[sets, used[places]], levels[sets, used[places]] = values[sets, places], level[sets, places]
    parameters = {name: value[within] for name, value in populations.own.items()}
    if "log_scale" in parameters:
        parameters["log_scale"] += levels
    return _Drawn(coefficients, parameters)


def _along_curve(posterior: Posterior, drawn: _Drawn, rows: LinearRows, codes: np.ndarray) -> np.ndarray:
    curve = posterior.parts[0].curve
    assert curve is not None and isinstance(posterior, OneFactor)
    whole, asked = posterior.completed(rows.x, codes[:, 0])
    table = Table.to_predict(whole.x, np.unique(whole.groups, return_inverse=True)[1])
    return curved.values_at(posterior.likelihood, curve, table, drawn.coefficients)[asked].T


def _atoms(
    posterior: Posterior, part: Part, drawn: _Drawn, rows: LinearRows, codes: np.ndarray, lent: Borrowed | None
) -> Predictive:
    likelihood, sets = posterior.likelihood, np.unique(codes, axis=0, return_inverse=True)[1]
    seen = rows if part.member is None else seen_by(part.member, rows)
    own = {name: value[sets].swapaxes(0, 1) for name, value in drawn.own.items()}
    if part.curve is not None:
        outputs = _along_curve(posterior, drawn, rows, codes)
    else:
        design, flat = np.column_stack([np.ones(len(sets)), seen.x]), drawn.coefficients[sets]
        outputs = np.einsum("ni,nsia->sna", design, flat.reshape(*flat.shape[:2], design.shape[1], -1)) + seen.offset
        if lent is not None:
            outputs += lent.offset - np.einsum("nap,nsp->sna", lent.taken, flat)
            outputs += lent.wandering(likelihood, own.get("log_scale", 0.0))
    shape = outputs.shape[:2]
    own |= {"log_scale": own["log_scale"] + seen.log_noise} if "log_scale" in own else {}
    outputs, column = outputs.reshape(*shape, *likelihood.output_shape), np.broadcast_to(seen.column, shape)
    return Predictive(likelihood, np.zeros(shape), outputs, own, column).unwarped(part.box_cox)


def atoms(
    posterior: Posterior, rows: LinearRows, codes: Int[Any, "rows factors"], draws: Draws, *, is_learned: bool
) -> Predictive:
    """Each negative code is another unseen group. Only populations that were learned here are shared by the groups."""
    distinct, sets = np.unique(codes, axis=0, return_inverse=True)
    parts, states = posterior.parts, posterior.at(np.maximum(distinct, -1))
    log_weights = [part.log_weights + each.log_evidence for part, each in zip(parts, states, strict=True)]
    picks, mixture = draws.choices(np.hstack(log_weights), together=is_learned), None
    for index, lent in enumerate(posterior.borrowed(rows, codes, draws)):
        drawn = _of_part(posterior, index, states[index], distinct, picks, draws)
        own = _atoms(posterior, parts[index], drawn, rows, codes, lent)
        if (shocks := posterior.shocks[index]) is not None:  # the noise that they share is in the outputs
            own = own._replace(column=own.column * np.sqrt(1 - shocks.shares[2]))
        mixture = own if mixture is None else _where(picks[sets].T >= 0, own, mixture)
        picks = picks - len(parts[index].doubts)
    assert mixture is not None
    return mixture


def _where(condition: np.ndarray, chosen: Predictive, other: Predictive) -> Predictive:
    """The condition has the axes [atoms, rows]."""
    pick = lambda first, second: np.where(condition.T, first.T, second.T).T
    return Predictive(chosen.likelihood, *jax.tree.map(pick, chosen[1:], other[1:]))
