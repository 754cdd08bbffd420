"""An L1 penalty rewritten without kinks, so that L-BFGS converges on it.

With θ = loc + u² − v², the least u² + v² is |θ − loc|. The smooth problem in (u, v) has the same minima.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jgprior._core.derivatives import frozen, stop_gradient
from jgprior._core.types import Scalar, Vector
from jgprior.inference.energy import Energy
from jgprior.priors import L1, Flat, Laplace, Tilted
from jgprior.priors.tilted import spared_entries


class SmoothedL1(eqx.Module):
    rest: Energy
    loc: Any
    rate: Any
    log_normaliser: Any
    """Of the Laplace prior, which `rest` leaves out."""

    def lift(self, z: Vector) -> Vector:
        # u = v = 0 is a saddle, so both start away from it.
        return jnp.sqrt(jnp.concatenate([jnp.maximum(z - self.loc, 0), jnp.maximum(self.loc - z, 0)]) + 0.1)

    def lower(self, roots: Vector) -> Vector:
        positive, negative = jnp.split(roots**2, 2)
        return self.loc + positive - negative

    def __call__(self, roots: Vector) -> Scalar:
        penalty = jnp.sum(self.rate * (roots**2).reshape(2, -1)) / self.rest.posterior.temperature
        return self.rest(self.lower(roots)) + penalty.astype(roots.dtype)


class Face(eqx.Module):
    """The energy near a mode, for its derivative: entries at a kink stay there, and the others keep their signs."""

    whole: SmoothedL1
    signs: Vector
    is_at_kink: Bool[Array, "_"]

    @classmethod
    def at(cls, whole: SmoothedL1, z: Vector) -> "Face":
        fixed = stop_gradient(whole)
        gradient = frozen(lambda: jax.grad(lambda z: whole.rest(z))(z))
        rate, offset = fixed.rate / fixed.rest.posterior.temperature, z - fixed.loc
        # A soft-thresholding step, of length 1/rate², ends at the kink.
        return cls(whole, jnp.sign(offset), jnp.abs(gradient - rate**2 * offset) < rate)

    def __call__(self, z: Vector) -> Scalar:
        rest, offset = self.whole.rest, z - self.whole.loc
        temperature = rest.posterior.temperature
        penalties = jnp.where(self.is_at_kink, offset**2 / 2, self.whole.rate * self.signs * offset / temperature)
        penalty = penalties.sum() + self.whole.log_normaliser / temperature
        return rest(jnp.where(self.is_at_kink, self.whole.loc, z).astype(z.dtype)) + penalty.astype(z.dtype)


def smooth_l1(energy: Energy) -> SmoothedL1 | None:
    """The smooth form, if the prior has a Laplace base or an `L1` tilt."""

    def strip(prior: Any) -> tuple[Any, Any, Any, Any] | None:
        if isinstance(prior, Laplace):
            loc, scale = prior.flat_parameters(energy.like)
            return Flat(), loc, 1 / scale, jnp.log(2 * scale).sum()
        if not isinstance(prior, Tilted):
            return None
        if isinstance(prior.regularizer, L1):
            return prior.base, 0.0, prior.strength * ~spared_entries(energy.like, prior.spare), 0.0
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
