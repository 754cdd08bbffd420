"""A nonlinear predictor's outputs at new rows, given draws of their groups' coefficients.

Over time, a group's residuals under each draw go through Kalman's smoother: the outputs are f(new) + S·(y − f(seen)).
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.posterior import importance
from jgprior.grouped.posterior.curve_history import completed
from jgprior.grouped.posterior.effects import symmetric_root
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.smoothing import Common, Kriging, krige
from jgprior.inference.predictive import Draws, Predictive
from jgprior.models.layout import dispersion_by_name
from jgprior.models.table import Table

_NUMBERS_AT_ONCE = 2**21


def outputs_at(
    posterior: IndependentGroups,
    rows: Table,
    coefficients: Float[Any, "groups draws terms"],
    draws: Draws | None = None,
    common_at: Callable[[Table], Common] | None = None,
) -> tuple[Float[Any, "draws rows"], Kriging | None]:
    """And what the process adds beside its mean. The groups are in the order of their codes."""
    likelihood, submodel, groups = posterior.likelihood, posterior.submodels[0], np.unique(rows.groups)
    seen = posterior.rows_of(groups)

    def values(table: Table) -> np.ndarray:
        present = np.searchsorted(groups, np.unique(table.groups))
        prepared = submodel.predictor.prepare(table).renumbered()
        return nonlinear.values_at(likelihood, submodel.predictor, prepared, coefficients[present])

    whole, asked = completed(submodel.predictor, seen, rows)
    outputs = values(whole)[asked]
    if not posterior.has_process:
        return outputs.T, None
    at_seen = values(seen) if seen.num_rows else outputs[:0]
    seen, rows = (
        submodel.warped(seen)[0]._replace(x=at_seen),
        submodel.warped(rows)[0]._replace(x=np.zeros(outputs.shape)),
    )
    kriging = krige(likelihood, submodel.likeliest, seen, rows, draws, common_at)
    return (outputs - kriging.design[:, 0] + kriging.offset).T, kriging


def _atoms(posterior: IndependentGroups, rows: Table) -> Predictive:
    """An atom has no weight where the curve is undefined."""
    likelihood, (groups, of_row) = posterior.likelihood, np.unique(rows.groups, return_inverse=True)
    parameters, log_weights = [], []
    for submodel, effects, states in zip(
        posterior.submodels, posterior.effects, posterior.at(groups[:, None]), strict=True
    ):
        normals, shared_normals = importance.normals(effects)
        u = (
            states.mode[:, :, None]
            + normals @ symmetric_root(states.covariance)
            + shared_normals @ states.sensitivity.mT
        )
        drawn = effects.centre[:, None] + u @ effects.root.mT + shared_normals @ effects.shared_root.mT
        parameters.append(drawn.reshape(len(groups), -1, drawn.shape[-1]))
        joint = states.draw_log_weights + (submodel.log_weights + states.log_evidence)[..., None]
        log_weights.append(joint.reshape(len(groups), -1))
    coefficients, dispersion = posterior.effects[0].split(np.hstack(parameters))
    outputs, kriging = outputs_at(posterior, rows, coefficients)
    if kriging is not None:
        rows = kriging.applied(likelihood, rows)[0]
    is_defined = np.isfinite(outputs)
    return Predictive(
        likelihood,
        np.where(is_defined, np.nan_to_num(np.hstack(log_weights), nan=-np.inf, neginf=-np.inf)[of_row].T, -np.inf),
        np.where(is_defined, outputs, 0),
        dispersion_by_name(likelihood, dispersion[of_row].swapaxes(0, 1)),
        np.broadcast_to(rows.column, outputs.shape),
    )


def blocks(posterior: IndependentGroups, rows: Table) -> Iterator[tuple[np.ndarray, Predictive]]:
    """Some whole groups at a time: their rows' indices, and their atoms. Each negative code is another unseen group."""
    num_atoms = sum(states.draw_log_weights[0].size for states in posterior.states)
    numbered = rows.renumbered()
    sizes, order = numbered.sizes, np.argsort(numbered.groups, kind="stable")
    starts = np.cumsum(sizes) - sizes
    block_of_group = np.cumsum(np.maximum(sizes, nonlinear.tile_for(1))) * num_atoms // _NUMBERS_AT_ONCE
    for indices in np.split(order, starts[1:][np.diff(block_of_group) > 0]):
        yield indices, _atoms(posterior, rows.take(indices))
