"""A curve's groups as weighted draws, and what those predict.

Draw n of a group is u = mode + R·zₙ, with RRᵀ its Laplace covariance, and weighs exp(‖zₙ‖²/2 − E(u)). A second set of
normals moves it by the doubt about the population.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped import curved
from jgprior.grouped.curve_history import Inputs, completed
from jgprior.grouped.parts import Part
from jgprior.grouped.rows import Table
from jgprior.inference.linear import LinearRows, coefficient_places, count_own, own_parameters
from jgprior.inference.predictive import Predictive, even_normals
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood

_DRAWS = 256


def normals(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Of each component: for the groups' own effects, and for the doubt."""
    count, rank = (
        curved.DRAWS_A_TILE * max(_DRAWS // curved.DRAWS_A_TILE // len(part.doubts), 1),
        part.populations.root.shape[-1],
    )
    both = np.array(
        [np.roll(even_normals(count, rank + part.doubts.shape[-1]), shift, 1) for shift in range(len(part.doubts))]
    )
    return both[..., :rank], both[..., rank:]


def effects(mode: np.ndarray, covariance: np.ndarray, z: np.ndarray) -> Float[Any, "groups draws effects"]:
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    return mode[:, None] + z @ (vectors * np.sqrt(np.abs(values))[:, None] @ vectors.mT)


@np.errstate(invalid="ignore")
def log_weights(
    likelihood: Likelihood, part: Part, component: int, table: Table, mode: np.ndarray, covariance: np.ndarray
) -> Float[Any, "groups draws"]:
    assert part.curve is not None
    z, populations = normals(part)[0][component], part.populations
    own, energies = {name: value[component] for name, value in populations.own.items()}, np.zeros((len(mode), len(z)))
    for groups, _, tiles in curved.in_blocks(table, len(z)):
        u = effects(mode[groups], covariance[groups], z)
        coefficients = populations.mean[component] + u @ populations.root[component].T
        losses = curved.evaluated(likelihood, part.curve, coefficients, own, tiles)[1]
        energies[groups] = np.where(np.isfinite(losses), losses, np.inf) + np.sum(u**2 - z**2, axis=-1) / 2
    shifted = energies.min(1, keepdims=True) - energies
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def mixture(
    likelihood: Likelihood, log_weights: Any, outputs: np.ndarray, own: dict[str, Any], column: Any
) -> Predictive:
    """The arrays have the axes [atoms, rows]. An atom has no weight where the curve is undefined."""
    is_defined = np.isfinite(outputs)
    atoms = Predictive.of(likelihood, np.zeros(len(outputs)), np.where(is_defined, outputs, 0), own, column)
    return atoms._replace(log_weights=np.where(is_defined, log_weights, -np.inf))


def of_one_group(
    likelihood: Likelihood,
    curve: Curve,
    log_weights: np.ndarray,
    thetas: Float[Any, "atoms d"],
    rows: LinearRows,
    seen: LinearRows | None,
) -> Predictive:
    """From weighted draws of a flattened θ. `seen` are the group's own rows, if the curve needs them."""
    own = own_parameters(likelihood, thetas[:, 1 : 1 + count_own(likelihood)[1]])
    whole, asked = completed(curve, Inputs.of_one_group((seen or rows.take(slice(0))).x), Inputs.of_one_group(rows.x))
    coefficients = thetas[:, coefficient_places(likelihood, thetas.shape[1]).ravel()]
    outputs = curved.values_at(likelihood, curve, Table.to_predict(*whole), coefficients)[asked].T
    return mixture(likelihood, log_weights[:, None], outputs, own, rows.column)
