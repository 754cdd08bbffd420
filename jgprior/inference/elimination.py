"""Many small symmetric matrices, factored side by side.

Gaussian elimination on [H | I] leaves the pivots D and a unit lower triangle E with E·H·Eᵀ = D. Then R = Eᵀ·D^(−½)
is upper triangular with RRᵀ = H⁻¹, and ln det H = Σ ln D. Differentiating RᵀHR = I gives dR = −R·Φ(RᵀdH·R), where
Φ keeps the upper triangle and halves the diagonal.

LAPACK is not used: in jaxlib 0.10 each batched call waits on the CPU's thread pool, so two at once can hang a machine
of two cores. For small matrices this is faster anyway.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Matrices = Float[Array, "*problems d d"]
Vectors = Float[Array, "*problems d"]

_MAX_FUSED = 12


def times(matrices: Any, vectors: Any) -> Any:
    """Batched products, written so that XLA fuses them."""
    return jnp.sum(matrices * vectors[..., None, :], axis=-1)


def product(left: Any, right: Any) -> Any:
    if left.shape[-1] > _MAX_FUSED:
        return left @ right
    return jnp.sum(left[..., None] * right[..., None, :, :], axis=-2)


class Elimination(NamedTuple):
    root: Matrices
    """R."""
    log_determinant: Float[Array, "*problems"]
    least_pivot: Float[Array, "*problems"]
    """It is positive exactly if H is positive definite."""

    @classmethod
    def of(cls, matrices: Matrices, floor: float = 0.0) -> "Elimination":
        """A pivot counts by its size, and as at least `floor`, so that −RRᵀg always descends."""
        size = matrices.shape[-1]
        identity = jnp.broadcast_to(np.eye(size, dtype=matrices.dtype), matrices.shape)
        usable = lambda pivot: jnp.maximum(jnp.abs(pivot), floor)

        def eliminate(index: Any, both: Any) -> Any:
            row = jax.lax.dynamic_index_in_dim(both, index, -2, keepdims=False)
            pivot = jax.lax.dynamic_index_in_dim(row, index, -1)
            multiples = jnp.where(np.arange(size) > index, row[..., :size] / usable(pivot), 0)
            return both - multiples[..., None] * row[..., None, :]

        both = jnp.concatenate([matrices, identity], axis=-1)
        both = jax.lax.fori_loop(0, size - 1, eliminate, both) if size > 1 else both
        pivots = jnp.sum(both[..., :size] * identity, axis=-1)
        root = both[..., size:].mT * jax.lax.rsqrt(usable(pivots))[..., None, :]
        return cls(root, jnp.log(usable(pivots)).sum(-1), pivots.min(-1))

    def inverse_root(self) -> Matrices:
        return self.root

    def solve(self, vectors: Vectors) -> Vectors:
        return times(self.root, times(self.root.mT, vectors))

    def tangent(self, change: Matrices) -> "Elimination":
        """Its derivative along a symmetric change of H."""
        size = change.shape[-1]
        upper = np.triu(np.ones((size, size), change.dtype)) - np.eye(size, dtype=change.dtype) / 2
        whitened = product(self.root.mT, product(change, self.root))
        log_determinant = jnp.sum(product(self.root, self.root.mT) * change, axis=(-2, -1))
        return Elimination(-product(self.root, whitened * upper), log_determinant, jnp.zeros_like(self.least_pivot))


@jax.custom_jvp
def solved(matrices: Any, vectors: Any) -> tuple[Any, Elimination]:
    """H⁻¹v and the factor of a positive definite H. Its derivatives reuse the factor."""
    factor = Elimination.of(matrices)
    return factor.solve(vectors), factor


@solved.defjvp
def _solved_jvp(primals: Any, tangents: Any) -> Any:
    solution, factor = solved(*primals)
    matrix_change, vector_change = tangents
    solution_change = factor.solve(vector_change - times(matrix_change, solution))
    return (solution, factor), (solution_change, factor.tangent(matrix_change))
