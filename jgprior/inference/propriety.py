"""Finding out that an improper prior has left no posterior."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jgprior._core.types import Vector
from jgprior.inference.curvature import Spectrum, quadratic_model, resolution
from jgprior.inference.energy import Energy

_MAX_FOR_HESSIAN = 1000

UNBOUNDED = (
    "The posterior is improper and has no mode: its density never falls along some ray of θ. With a flat "
    "prior this usually means that the data are separable. Use a proper prior, such as a wide priors.Normal."
)
FLAT = (
    "The posterior is improper: its density is constant along some direction of θ, so the data do not "
    "identify it (collinear features, a redundant parameter, or λ = 0). Use a proper prior."
)


def _values(f: Any, points: Any) -> Any:
    return jax.lax.map(f, points)


def probe(energy: Energy, z: Vector, newton_step: Vector) -> tuple[Array, Array]:
    """From an optimiser's last point: is there a ray on which the energy never rises? A flat line?"""
    unit = lambda v: v / jnp.maximum(jnp.linalg.norm(v), 1e-30)
    far = 10 * (1 + jnp.linalg.norm(z))
    jumps = [far * unit(z), far * unit(newton_step / jnp.maximum(jnp.abs(newton_step).max(), 1e-30))]
    with_hessian = len(z) <= _MAX_FOR_HESSIAN
    if with_hessian:
        hessian = energy.exactly(quadratic_model, z)[2]
        spectrum = Spectrum.of(hessian)
        jumps.append(far * jnp.linalg.eigh(hessian)[1][:, 0])
        jumps.append(0.1 / jnp.finfo(z.dtype).eps ** 0.5 * spectrum.scale * spectrum.vectors[:, 0])
    values = energy.exactly(_values, z + jnp.stack([0 * z, *jumps, *(-jump for jump in jumps)]))
    rises = (values[1:] - values[0]).reshape(2, -1)
    one_sided = (rises.min(0) <= 1e-3 + resolution(values[0])) & (rises.max(0) > 1)
    return one_sided[:3].any(), with_hessian & (jnp.abs(rises[:, -1]) < 0.5).all()
