"""The gradient and the Hessian of an energy, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.types import Key, Scalar, Vector

Function = Callable[[Vector], Scalar]
Matrix = Float[Array, "d d"]

_DIRECTIONS_AT_ONCE = 128
_ENTRIES_AT_ONCE = 2**29
MAX_EXACT_DIAGONAL = 2048
MAX_FOR_NEWTON = 256


def value_and_gradient(f: Function, z: Vector) -> tuple[Scalar, Vector]:
    return jax.value_and_grad(f)(z)


def hessian_product(f: Function, z: Vector, direction: Vector) -> Vector:
    return jax.jvp(jax.grad(f), (z,), (direction,))[1]


def _over_directions(fn: Callable[[Any], Any], count: int, linear: Any) -> Any:
    """`fn(0) … fn(count − 1)` in chunks of equal size, so that memory is bounded and `fn` compiles once."""
    # The largest array that the linearised function holds stands for what one direction needs.
    largest = max((jnp.size(leaf) for leaf in jax.tree.leaves(linear)), default=1)
    num_chunks = -(-count // min(_DIRECTIONS_AT_ONCE, _ENTRIES_AT_ONCE // max(largest, 1) + 1))
    size = -(-count // num_chunks)
    fn = jax.checkpoint(fn) if num_chunks > 1 else fn  # so that the bound holds for its derivative too
    return jax.lax.map(fn, jnp.arange(num_chunks * size), batch_size=size)[:count]


def quadratic_model(f: Function, z: Vector) -> tuple[Scalar, Vector, Matrix]:
    (value, gradient), linear = jax.linearize(jax.value_and_grad(f), z)
    hessian = _over_directions(lambda i: linear(jax.nn.one_hot(i, len(z), dtype=z.dtype))[1], len(z), linear)
    return value, gradient, (hessian + hessian.T) / 2


def hessian_diagonal(f: Function, z: Vector, key: Key, num_probes: int = 512) -> Vector:
    """Exact up to 2,048 entries; beyond that, Hutchinson's estimate from random sign vectors."""
    _, linear = jax.linearize(jax.grad(f), z)
    if len(z) <= MAX_EXACT_DIAGONAL:
        return _over_directions(lambda i: linear(jax.nn.one_hot(i, len(z), dtype=z.dtype))[i], len(z), linear)

    def add_probe(index: Any, total: Vector) -> Vector:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), z.shape, z.dtype)
        return total + signs * linear(signs) / num_probes

    return jax.lax.fori_loop(0, num_probes, jax.checkpoint(add_probe), jnp.zeros_like(z))


def resolution(value: Float[Any, "*batch"]) -> Float[Any, "*batch"]:
    """The smallest change of an energy that rounding cannot explain."""
    return 16 * jnp.finfo(value.dtype).eps * abs(value)


class Spectrum(NamedTuple):
    """The eigensystem of a Hessian scaled to a unit diagonal, which badly scaled parameters do not spoil."""

    scale: Vector
    values: Vector
    vectors: Matrix

    @classmethod
    def of(cls, hessian: Matrix) -> "Spectrum":
        diagonal = jnp.abs(jnp.diag(hessian))
        scale = jax.lax.rsqrt(jnp.where(diagonal > 1e-30, diagonal, 1))
        return cls(scale, *jnp.linalg.eigh(scale[:, None] * hessian * scale, symmetrize_input=False))

    @property
    def floor(self) -> Scalar:
        return jnp.finfo(self.values.dtype).eps * jnp.maximum(self.values[-1], 1)

    @property
    def is_positive_definite(self) -> Array:
        return self.values[0] > self.floor

    def inverse_root(self) -> Matrix:
        """W with WWᵀ = H⁻¹, taking each eigenvalue by its size so that −WWᵀg always descends."""
        # The symmetric root keeps each whitened axis close to one parameter, which NUTS can then rescale.
        sizes = jax.lax.rsqrt(jnp.maximum(jnp.abs(self.values), self.floor))
        return (self.scale[:, None] * self.vectors * sizes) @ self.vectors.T


def host_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop` for a body that cannot be traced."""
    while condition(state):
        state = body(state)
    return state
