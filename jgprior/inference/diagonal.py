"""The diagonal of the curvature, for Laplace's approximation of a large θ.

    Σᵢ Jᵢᵀ·Hᵢ·Jᵢ      Jᵢ: the Jacobian of row i's outputs;  Hᵢ: the Hessian of its loss in those

This Gauss–Newton term is the linearised model's Hessian, and its diagonal is exact. Whatever else the energy holds is
probed with random signs, which is exact for an independent prior. A jackknife over the probes gives their error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, take_rows
from jgprior._core.types import Key, Scalar, Vector
from jgprior.inference import curvature
from jgprior.inference.energy import Energy
from jgprior.inference.geometry import base_energy
from jgprior.models.base import model_of
from jgprior.priors.tilted import spared_entries

_ENTRIES_AT_ONCE = 2**22
_NUM_BATCHES, _PROBES_A_BATCH = 4, 128


def _has_outputs(energy: Energy) -> bool:
    """One set for each row, which sequences lack."""
    model, batch = model_of(energy.posterior.loss_fn), energy.posterior.data
    return model is not None and len(batch) == 2 and jnp.ndim(batch[1]) == 1


def _gauss_newton(energy: Energy, z: Vector) -> Vector:
    posterior, theta = energy.posterior, energy.theta(z)
    model, count = model_of(posterior.loss_fn), posterior.rows.count
    likelihood, outputs, _ = model.observed(theta, take_rows(posterior.data[0], slice(1)))

    def of_row(index: Any) -> Vector:
        rows = take_rows(posterior.rows, jnp.minimum(index, count - 1)[None])
        _, at_row, column = model.observed(theta, rows.batch[0])
        jacobian = jax.jacrev(lambda z: model.observed(energy.theta(z), rows.batch[0])[1].ravel())(z)
        loss = lambda flat: rows.total(
            likelihood.checked_loss(theta, flat.reshape(at_row.shape), rows.batch[1], column)
        )
        return (index < count) * jnp.sum(jacobian * (jax.hessian(loss)(at_row.ravel()) @ jacobian), axis=0)

    size = min(max(_ENTRIES_AT_ONCE // (len(z) * outputs.size), 1), count)
    add = lambda total, start: (total + jax.vmap(of_row)(start + jnp.arange(size)).sum(0).astype(z.dtype), None)
    diagonal = jax.lax.scan(jax.checkpoint(add), jnp.zeros_like(z), jnp.arange(0, count, size))[0]
    # The likelihood's own parameters, such as the noise, act past the outputs.
    own = np.flatnonzero(spared_entries(theta, likelihood.parameters()))
    if len(own):
        total = lambda values: _total_loss(energy, z.at[own].set(values))
        diagonal = diagonal.at[own].set(jnp.diag(jax.hessian(total)(z[own])))
    return (diagonal * posterior.lam / posterior.temperature).astype(z.dtype)


def _total_loss(energy: Energy, z: Vector) -> Scalar:
    rows: Rows = energy.posterior.rows
    return rows.total(rows.losses(energy.posterior.loss_fn, energy.theta(z)))


class Parts(NamedTuple):
    energy: Scalar
    probed: Scalar
    """The part of the energy whose curvature is not in `known`."""
    base: Scalar
    """The base prior's. No estimate falls below its curvature."""
    known: Vector


def parts(energy: Energy, z: Vector) -> Parts:
    if len(z) <= curvature.MAX_EXACT_DIAGONAL or not _has_outputs(energy):
        return Parts(energy(z), energy(z), base_energy(energy, z), jnp.zeros_like(z))
    return Parts(energy(z), energy(z, (None,)), base_energy(energy, z), _gauss_newton(energy, z))


def _estimates(key: Key, parts_at: Any, z: Vector) -> Float[Array, "estimates d"]:
    """From all the probes; and then, if there are any, without each batch of them."""
    probed = lambda z: parts_at(z)[1]
    if len(z) <= curvature.MAX_EXACT_DIAGONAL:
        return curvature.hessian_diagonal(probed, z, key)[None]
    of_batch = lambda key: curvature.hessian_diagonal(probed, z, key, _PROBES_A_BATCH)
    batches = jax.lax.map(of_batch, jax.random.split(key, _NUM_BATCHES))
    means = jnp.vstack([batches.mean(0), (batches.sum(0) - batches) / (_NUM_BATCHES - 1)])
    floor = curvature.hessian_diagonal(lambda z: parts_at(z)[2], z, key, _PROBES_A_BATCH)
    return jnp.maximum(parts_at(z)[3] + means, floor)


def diagonal(key: Key, parts_at: Any, z: Vector) -> Vector:
    """`parts_at(z)` gives the `Parts`."""
    return _estimates(key, parts_at, z)[0]


def diagonal_and_error(key: Key, parts_at: Any, z: Vector) -> tuple[Vector, Scalar]:
    """The error is that of half its log determinant, and includes the bias of a noisy logarithm."""
    estimates = _estimates(key, parts_at, z)
    if len(estimates) == 1:
        return estimates[0], jnp.zeros((), z.dtype)
    changes = jnp.log(estimates[1:] / estimates[0]).sum(1) / 2
    bias, variance = (_NUM_BATCHES - 1) * changes.mean(), (_NUM_BATCHES - 1) * changes.var()
    return estimates[0], jnp.sqrt(bias**2 + variance)
