"""Argument checks. Shapes are always checked, values only when they are not traced."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.types import Number, Scalar
from jgprior.errors import InputError


def is_concrete(*trees: Any) -> bool:
    """Can this host read the values? Not if they are traced, or lie partly on other hosts."""
    elsewhere = lambda leaf: isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    return not any(isinstance(leaf, jax.core.Tracer) or elsewhere(leaf) for leaf in jax.tree.leaves(trees))


def known_equal(value: Any, number: float) -> bool | None:
    """None if the value is traced. It compares on the host, because `==` under jit would itself be traced."""
    return float(value) == number if is_concrete(value) else None


def as_float(value: Any) -> Float[Array, "..."]:
    """An array that JAX traces, where `filter_jit` would recompile for each Python number."""
    array = jnp.asarray(float(value) if isinstance(value, int) else value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def check_range(name: str, value: Any, low: float = 0.0, high: float = np.inf, *, open_ends: bool = False) -> None:
    if not is_concrete(value):
        return
    array = np.asarray(value, dtype=float)
    inside = (array > low) & (array < high) if open_ends else (array >= low) & (array <= high)
    inside &= np.isfinite(array)
    if not inside.all():
        if high == np.inf:
            wanted = f"finite and {'above' if open_ends else 'at least'} {low:g}"
        else:
            wanted = f"{'strictly ' if open_ends else ''}between {low:g} and {high:g}"
        raise InputError(f"`{name}` must be {wanted}, but got {array[~inside].flat[0]:g}.")


def checked_scalar(name: str, value: Number, *, positive: bool = False) -> Scalar:
    if np.ndim(value) != 0:
        raise InputError(f"`{name}` must be one number, but has shape {np.shape(value)}. Use vmap to sweep it.")
    check_range(name, value, open_ends=positive)
    return as_float(value)


def check_counts(minimum: int = 1, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or int(count) < minimum:
            raise InputError(f"`{name}` must be a whole number of at least {minimum}, but got {count!r}.")
