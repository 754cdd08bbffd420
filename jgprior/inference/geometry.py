"""Coordinates in which the posterior is close to a standard normal."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit
from jgprior._core.types import Key, Scalar, Vector
from jgprior.inference import curvature
from jgprior.inference.energy import Energy
from jgprior.inference.map import MAP
from jgprior.inference.newton import NewtonState, newton
from jgprior.priors.tilted import untilted

MAX_DENSE = 1000
"""The most parameters for which a Hessian is formed unasked."""


class Geometry(Gaussian):
    """The Gaussian at the mode, and how the search for it went."""

    conditional_scale: Vector
    """1/√Hᵢᵢ."""
    value: Scalar
    converged: Array
    positive_definite: Array

    def or_identity(self, keep: Any, start: Vector) -> "Geometry":
        identity = jnp.eye(len(start), dtype=start.dtype) if self.root.ndim == 2 else 1
        parts = jnp.where(keep, self.centre, start), jnp.where(keep, self.root, identity)
        scale = jnp.where(keep, self.conditional_scale, 1)
        return Geometry(*parts, scale, self.value, self.converged, self.positive_definite)


def _find_mode(key: Key, energy: Energy, max_steps: int) -> tuple[MAP, Any]:
    method = MAP(batch_size=energy.batch_size, max_steps=max_steps)
    return method, method.iterate(key, energy)


def dense_geometry(key: Key, energy: Energy, max_steps: int = 2000) -> Geometry:
    """The mode, and a square root of the inverse Hessian there."""
    if energy.num_parameters <= curvature.MAX_FOR_NEWTON and not energy.is_stream:
        return _polish(energy, energy.extend(energy.like), 200)
    method, state = _find_mode(key, energy, max_steps)
    z = method.position(energy, state)
    if not energy.is_stream:
        return _polish(energy, z, 5)
    value, gradient, hessian = energy.exactly(curvature.quadratic_model, z)
    spectrum = curvature.Spectrum.of(hessian)
    root = spectrum.inverse_root()
    # Minibatch noise leaves the mode a little off; one Newton step corrects it.
    near = jnp.sum((gradient @ root) ** 2) < 10 * len(z)
    centre = jnp.where(near, z - root @ (gradient @ root), z)
    return Geometry(centre, root, spectrum.scale, value, jnp.isfinite(value), spectrum.is_positive_definite)


@precise_jit
def _polish(energy: Energy, z: Vector, max_steps: int) -> Geometry:
    last = newton(lambda z: energy(z), NewtonState.at(z), max_steps)
    root, scale = last.factor.inverse_root(), last.factor.scale
    return Geometry(last.z, root, scale, last.value, last.converged, last.factor.is_positive_definite)


def _diagonal_geometry(key: Key, energy: Energy, max_steps: int = 2000) -> Geometry:
    """The mode, and 1/√Hᵢᵢ. Where the diagonal is only estimated, no entry falls below the base prior's."""
    mode_key, probe_key = jax.random.split(key)
    method, state = _find_mode(mode_key, energy, max_steps)
    fit, z = method.finish(energy, state), method.position(energy, state)
    diagonal = energy.exactly(curvature.hessian_diagonal, z, probe_key)
    if len(z) > curvature.MAX_EXACT_DIAGONAL:
        diagonal = jnp.maximum(diagonal, _base_curvature(energy, z, probe_key))
    scale = jax.lax.rsqrt(jnp.where(diagonal != 0, jnp.abs(diagonal), 1))
    return Geometry(z, scale, scale, -fit.log_density, fit.converged, (diagonal > 0).all())


def base_energy(energy: Energy, z: Vector) -> Scalar:
    return -untilted(energy.posterior.prior).log_prob(energy.theta(z)) / energy.posterior.temperature


@precise_jit
def _base_curvature(energy: Energy, z: Vector, key: Key) -> Vector:
    return curvature.hessian_diagonal(lambda z: base_energy(energy, z), z, key)


def preconditioner(key: Key, energy: Energy, *, dense: bool) -> Geometry:
    """Coordinates for a method that only needs them to be roughly right. A runaway fit gives the identity."""
    geometry = (dense_geometry if dense else _diagonal_geometry)(key, energy)
    finite = jnp.isfinite(geometry.value) & jnp.isfinite(geometry.root).all()
    return geometry.or_identity(finite & (geometry.positive_definite | (not dense)), energy.extend(energy.like))
