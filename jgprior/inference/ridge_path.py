"""Cross-validated modes of a convex linear model, along a path of L2 strengths.

    θ(fold, strength) = argmin Σ over the other folds of weight·ℓ + ½·Σ (base + their share·strength)·θ²

The strongest comes first. Every fit starts from its own at the strength before, and takes BFGS steps from the one
Hessian of all the rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior._core.compiling import quick_jit
from jgprior._core.trees import choose
from jgprior._core.types import Scalar, Vector
from jgprior.inference.linear import Design
from jgprior.inference.quasi_newton import Minimum, bfgs

_MAX_STEPS = 500
_TOLERANCE = 1e-6


class RidgePath(NamedTuple):
    fits: Float[Any, "strengths fits d"]
    """Without each fold, and last with all rows."""
    losses: Float[Any, "strengths"]
    """The total on the folds that were left out."""
    converged: Bool[Any, "strengths"]
    hessian: Float[Any, "d d"]
    """Of the rows' loss, at the best strength's fit."""


def by_likelihood(total_losses: Any) -> Any:
    """The indices of 100 candidates, repeated in proportion to their likelihood. It serves NumPy and JAX."""
    xp = total_losses.__array_namespace__()
    totals = xp.nan_to_num(total_losses, nan=np.inf)
    shares = xp.cumsum(xp.exp(totals.min() - totals))
    return xp.searchsorted(shares / shares[-1], (xp.arange(100) + 0.5) / 100)


def _fits(design: Design, base: Scalar, added: Vector, starts: Any, hessian: Any, max_steps: Any) -> Minimum:
    """At one strength: without each fold, and with all. The extra is the loss of the fold that was left out."""
    fold_sizes = design.blocks.weights.sum((0, 1))
    root = jnp.linalg.cholesky(hessian + jnp.diag(base + added))
    inverse = jax.scipy.linalg.cho_solve((root, True), jnp.eye(design.size, dtype=root.dtype))

    def fit(start: Vector, left_out: Vector) -> Minimum:
        kept = 1 - left_out
        precision = base + added * (kept @ fold_sizes) / fold_sizes.sum()

        def value_and_gradient(z: Vector) -> Any:
            losses, gradient = design.by_fold(z, kept)
            return losses @ kept + precision @ z**2 / 2, gradient + precision * z, losses @ left_out

        return bfgs(value_and_gradient, start, inverse, max_steps, _TOLERANCE)

    return jax.vmap(fit)(starts, jnp.eye(len(starts), len(fold_sizes), dtype=added.dtype))


@quick_jit(jit=jax.jit, precise=True)
def _ridge_path(design: Design, base: Scalar, precisions: Any, count: Any) -> RidgePath:
    def step(index: Any, carry: Any) -> Any:
        path, starts, hessian = carry
        is_rehearsal = index < 0  # it takes no step, and is there to find a first Hessian
        max_steps = jnp.where(is_rehearsal, 0, _MAX_STEPS)
        minima = _fits(design, base, precisions[jnp.maximum(index, 0)], starts, hessian, max_steps)
        loss = minima.extras[0].sum()
        hessian = design.curvature(minima.z[-1], design.blocks.weights.sum(-1)).hessian
        longer = RidgePath(
            fits=path.fits.at[index].set(minima.z),
            losses=path.losses.at[index].set(loss),
            converged=path.converged.at[index].set(minima.converged.all()),
            hessian=jnp.where(loss <= path.losses.min(), hessian, path.hessian),
        )
        return choose(is_rehearsal, path, longer), minima.z, hessian

    capacity, size = precisions.shape
    starts = jnp.zeros((design.blocks.weights.shape[-1] + 1, size))
    empty = RidgePath(
        fits=jnp.zeros((capacity, *starts.shape)),
        losses=jnp.full(capacity, jnp.inf, float),
        converged=jnp.ones(capacity, bool),
        hessian=jnp.zeros((size, size)),
    )
    return jax.lax.fori_loop(-1, count, step, (empty, starts, empty.hessian))[0]


def ridge_path(design: Design, base: float, precisions: np.ndarray, capacity: int) -> RidgePath:
    """Under `base` plus each row of `precisions`. Any number of those up to `capacity` compiles once.

    The design has a column of weights for each fold.
    """
    count, size = precisions.shape
    padded = np.ones((capacity, design.size))
    padded[:count, :size] = precisions
    path = jax.device_get(_ridge_path(design, base, padded, count))
    return RidgePath(
        path.fits[:count, :, :size], path.losses[:count], path.converged[:count], path.hessian[:size, :size]
    )
