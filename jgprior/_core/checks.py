"""Argument checks. Shapes are always checked, values only when they are not traced."""

import contextlib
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


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Text is refused even if it spells a number, since the caller goes on with the value as it came."""
    with contextlib.suppress(TypeError, ValueError):
        if np.asarray(value).dtype.kind not in "SU":
            return np.asarray(value, dtype=float)
    raise InputError(f"`{name}` must be a number or numbers, but got {value!r:.60}.")


def check_numbers(**values: Any) -> None:
    """Each is one number."""
    for name, value in values.items():
        if as_numbers(name, value).ndim or value is None:
            raise InputError(f"`{name}` must be one number, but got {value!r:.60}.")


def check_range(name: str, value: Any, low: float = 0.0, high: float = np.inf, *, open_ends: bool = False) -> None:
    if not is_concrete(value):
        return
    array = as_numbers(name, value)
    inside = (array > low) & (array < high) if open_ends else (array >= low) & (array <= high)
    inside &= np.isfinite(array)
    if not inside.all():
        if (low, high) == (-np.inf, np.inf):
            wanted = "finite"
        elif high == np.inf:
            wanted = f"finite and {'above' if open_ends else 'at least'} {low:g}"
        else:
            wanted = f"{'strictly ' if open_ends else ''}between {low:g} and {high:g}"
        raise InputError(f"`{name}` must be {wanted}, but got {array[~inside].flat[0]:g}.")


def checked_mask(name: str, mask: Any) -> Any:
    """As booleans. An additive mask, with 0 for what is real, would otherwise be read as its opposite."""
    if getattr(mask, "dtype", None) != np.bool_ and is_concrete(mask):
        values = np.asarray(mask)
        is_other = (values != 0) & (values != 1)
        if is_other.any():
            raise InputError(
                f"`{name}` must hold booleans, or 0 and 1 with 1 for what counts, but has "
                f"{values[is_other].flat[0]:g}. For an additive mask, pass `{name} == 0`."
            )
    return jnp.asarray(mask, bool)


def checked_scalar(name: str, value: Number, *, positive: bool = False, signed: bool = False) -> Scalar:
    if np.ndim(value) != 0:
        raise InputError(f"`{name}` must be one number, but has shape {np.shape(value)}. Use vmap to sweep it.")
    check_range(name, value, -np.inf if signed else 0.0, open_ends=positive)
    return as_float(value)


def check_counts(minimum: int = 1, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or int(count) < minimum:
            raise InputError(f"`{name}` must be a whole number of at least {minimum}, but got {count!r}.")
