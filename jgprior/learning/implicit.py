"""Laplace's value of a free energy, with the gradient that the movement of its mode implies."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.lax import stop_gradient

from jgprior._core.types import Scalar, Vector

_MAX_SWEPT = 48
_MAX_NEWTON_STEPS = 100


@sequential_vmap
def _by_lapack(matrix: Any) -> tuple[Any, Scalar]:
    root = jnp.linalg.cholesky(matrix)
    return jax.scipy.linalg.cho_solve((root, True), jnp.eye(len(root), dtype=root.dtype)), 2 * jnp.log(
        jnp.diag(root)
    ).sum()


def inverse_and_log_determinant(matrix: Any) -> tuple[Any, Scalar]:
    """Of a positive definite matrix, with no gradient.

    LAPACK is never batched here: in jaxlib 0.10 each batched call waits on the CPU's thread pool, so two at once
    can hang a machine of two cores. For small matrices the sweep operator is faster anyway.
    """
    matrix, places = stop_gradient(matrix), jnp.arange(len(matrix))
    if len(matrix) > _MAX_SWEPT:
        return _by_lapack(matrix)

    def sweep(state: Any, index: Any) -> Any:
        here = places == index
        pivot = state[index, index]
        row = jnp.where(here, -1, state[index])
        return jnp.where(here | here[:, None], 0, state) - jnp.outer(row, row / pivot), pivot

    swept, pivots = jax.lax.scan(sweep, matrix, places)
    return -swept, jnp.log(pivots).sum()


def log_determinant(matrix: Any, inverse: Any, value: Scalar) -> Scalar:
    """`value`, with the gradient tr(H⁻¹·dH). That is far cheaper than differentiating a factorisation."""
    return stop_gradient(value) + jnp.sum(stop_gradient(inverse) * (matrix - stop_gradient(matrix)))


def laplace_energy(energy: Callable[[Vector], Scalar], hessian: Callable[[Vector], Any], mode: Vector) -> Scalar:
    """energy(mode) + ½·ln det H(mode), differentiable once in whatever the two functions close over.

    The mode may come from any solver. A Newton step of length zero carries its derivative, −H⁻¹·∂∇energy.
    """
    mode = stop_gradient(mode)
    inverse, logarithm = inverse_and_log_determinant(hessian(mode))
    value, gradient = jax.value_and_grad(energy)(mode)
    return (
        value + log_determinant(hessian(mode - inverse @ (gradient - stop_gradient(gradient))), inverse, logarithm) / 2
    )


def find_mode(energy: Callable[[Vector], Scalar], start: Vector) -> Vector:
    """By Newton's method. A step that does not descend is halved, and where H is not positive it follows the slope."""

    def step(state: Any) -> Any:
        z, length, _, count = state
        value, gradient = jax.value_and_grad(energy)(z)
        inverse, logarithm = inverse_and_log_determinant(jax.hessian(energy)(z))
        move = jnp.where(jnp.isfinite(logarithm), inverse @ gradient, gradient)
        descends = energy(z - length * move) <= value + 8 * rounding * abs(value)
        return jnp.where(descends, z - length * move, z), jnp.where(descends, 1, length / 2), gradient @ move, count + 1

    rounding, one = jnp.finfo(start.dtype).eps, jnp.ones((), start.dtype)
    is_far = lambda state: (state[2] > 100 * rounding) & (state[3] < _MAX_NEWTON_STEPS)
    return jax.lax.while_loop(is_far, step, (start, one, one, 0))[0]
