"""The `axis`, `weights` and `where` arguments that all statistics of losses share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import check_range, checked_mask, is_concrete
from jgprior.errors import InputError

Axis = int | tuple[int, ...] | None
Losses = Float[Array, "..."]
Shares = Float[Array, "..."] | None
"""Weights that sum to one along the last axis; None when they are equal."""


def at_least_float32(losses: Any) -> Losses:
    losses = jnp.asarray(losses)
    return losses.astype(jnp.promote_types(losses.dtype, jnp.float32))


def _axes(shape: tuple[int, ...], axis: Axis) -> tuple[int, ...]:
    return np.lib.array_utils.normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))


def _examples_last(array: Any, axes: tuple[int, ...]) -> Any:
    moved = array.transpose(*(index for index in range(array.ndim) if index not in axes), *axes)
    return moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))


def aligned(name: str, given: Any, shape: tuple[int, ...], axis: Axis) -> Any:
    """An argument with an entry for each loss of that shape, with the examples on its last axis."""
    axes, library = _axes(shape, axis), np if is_concrete(given) else jnp
    array = library.asarray(given)
    if len(axes) == 1 and array.shape == (shape[axes[0]],):
        return array
    fits = array.ndim == len(shape) and all(a in (1, b) for a, b in zip(array.shape, shape, strict=True))
    if not (fits or array.ndim == 0):
        raise InputError(
            f"`{name}` has shape {array.shape}, but `losses` has {shape}. Give it the shape of `losses`, "
            "or one entry per example along `axis`."
        )
    return _examples_last(library.broadcast_to(array, shape), axes)


def prepare(losses: Any, axis: Axis, weights: Any, where: Any) -> tuple[Losses, Shares]:
    """Losses in at least float32, with the examples on the last axis and masked entries made harmless."""
    losses = at_least_float32(losses)
    shape = losses.shape
    if losses.ndim == 0 or losses.size == 0:
        raise InputError(f"`losses` needs one loss per example, but has shape {shape}. Do not average it.")
    losses = _examples_last(losses, _axes(shape, axis))
    if losses.shape[-1] == 1 < losses.size:
        raise InputError(
            f"`losses` has shape {shape}, so each set along `axis` holds one example, and nothing varies. For a "
            "column of losses, use losses[:, 0] or axis=None."
        )
    if weights is None and where is None:
        return losses, None
    mask = True if where is None else aligned("where", checked_mask("where", where), shape, axis)
    weights = 1 if weights is None else aligned("weights", weights, shape, axis)
    weights = jnp.where(mask, weights, 0).astype(losses.dtype)
    check_range("weights", weights)
    weights = jnp.where(weights < 0, jnp.nan, weights)
    total = weights.sum(-1, keepdims=True)
    # A slice with no weight becomes a constant one: its statistics and their gradients are zero.
    shares = jnp.where(total == 0, 1 / losses.shape[-1], weights / jnp.where(total == 0, 1, total))
    kept = mask & (total != 0) & ~((weights == 0) & jnp.isinf(losses))
    lowest = jnp.min(losses, -1, keepdims=True, where=weights > 0, initial=jnp.inf)
    return jnp.where(kept, losses, jax.lax.stop_gradient(jnp.where(total == 0, 0, lowest))), shares


def average(values: Losses, shares: Shares) -> Losses:
    return values.mean(-1, keepdims=True) if shares is None else (values * shares).sum(-1, keepdims=True)


def smallest(losses: Losses, shares: Shares) -> Losses:
    return jnp.min(losses if shares is None else jnp.where(shares > 0, losses, jnp.inf), -1, keepdims=True)


def rough_mean(losses: Losses, shares: Shares, lowest: Losses) -> Losses:
    # The maximum pins one rounded value. Without it XLA fuses the mean's last product into some uses only.
    return jax.lax.stop_gradient(jnp.maximum(average(losses, shares), lowest))


def deviations(losses: Losses, shares: Shares) -> Losses:
    """L − ℓ. The second pass removes the rounding error of the mean, which a large offset makes matter."""
    rough = rough_mean(losses, shares, smallest(losses, shares)) - losses
    return rough - average(rough, shares)
