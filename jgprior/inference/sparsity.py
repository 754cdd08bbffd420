"""An L1 penalty rewritten without kinks, so that L-BFGS converges on it.

With θ = loc + u² − v², the least u² + v² is |θ − loc|. The smooth problem in (u, v) has the same minima.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jgprior._core.types import Scalar, Vector
from jgprior.inference.energy import Energy
from jgprior.priors import L1, Flat, Laplace, Tilted
from jgprior.priors.tilted import spared_entries


class SmoothedL1(eqx.Module):
    rest: Energy
    loc: Any
    rate: Any

    def lift(self, z: Vector) -> Vector:
        # u = v = 0 is a saddle, so both start away from it.
        return jnp.sqrt(jnp.concatenate([jnp.maximum(z - self.loc, 0), jnp.maximum(self.loc - z, 0)]) + 0.1)

    def lower(self, roots: Vector) -> Vector:
        positive, negative = jnp.split(roots**2, 2)
        return self.loc + positive - negative

    def __call__(self, roots: Vector) -> Scalar:
        penalty = jnp.sum(self.rate * (roots**2).reshape(2, -1)) / self.rest.posterior.temperature
        return self.rest(self.lower(roots)) + penalty.astype(roots.dtype)


def smooth_l1(energy: Energy) -> SmoothedL1 | None:
    """The smooth form, if the prior has a Laplace base or an `L1` tilt."""

    def strip(prior: Any) -> tuple[Any, Any, Any] | None:
        if isinstance(prior, Laplace):
            loc, scale = prior.flat_parameters(energy.like)
            return Flat(), loc, 1 / scale
        if not isinstance(prior, Tilted):
            return None
        if isinstance(prior.regularizer, L1):
            return prior.base, 0.0, prior.strength * ~spared_entries(energy.like, prior.spare)
        inner = strip(prior.base)
        if inner and isinstance(prior.base, Laplace):
            # The tilt may hold spared parameters at this base's location, so the base stays, made flat.
            inner = (_FlatAt(prior.base.loc), *inner[1:])
        return inner and (eqx.tree_at(lambda tilt: tilt.base, prior, inner[0]), *inner[1:])

    if energy.batch_size is not None or (stripped := strip(energy.posterior.prior)) is None:
        return None
    return SmoothedL1(eqx.tree_at(lambda e: e.posterior.prior, energy, stripped[0]), *stripped[1:])


class _FlatAt(Flat):
    loc: Any
