"""A function of θ, mapped over many θ in bounded memory."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.trees import count_samples, split_parameters, take_sample
from jgprior._core.types import Penalty, Thetas
from jgprior.errors import InputError

DEFAULT_CHUNK_SIZE = 128


def map_samples(fn: Penalty, thetas: Thetas, *, chunk_size: int | None = None) -> Float[Array, "samples"]:
    """`fn(theta)` for each θ along the leading axis of `thetas`, vmapped `chunk_size` (128) at a time.

    Memory is that of one chunk, under `grad` too. Each chunk's gradient is taken during the forward pass,
    so nothing is stored or computed twice; `fn` must therefore allow reverse-mode differentiation.

    >>> map_samples(jnp.sum, jnp.ones((3, 2))).tolist()
    [2.0, 2.0, 2.0]
    """
    chunk_size = DEFAULT_CHUNK_SIZE if chunk_size is None else chunk_size
    check_counts(chunk_size=chunk_size)
    return _map_samples(fn, thetas, min(chunk_size, count_samples(thetas)))


def _strided_map(fn: Any, samples: Any, chunk_size: int) -> Any:
    """Chunks of one size take every k-th sample, so that each is spread over all shards of the sample axis."""
    count = count_samples(samples)
    num_chunks = -(-count // chunk_size)
    padding = -count % num_chunks

    def split(leaf: Any) -> Any:
        return jnp.concatenate([leaf, leaf[:padding]]).reshape(-1, num_chunks, *leaf.shape[1:]).swapaxes(0, 1)

    results = jax.lax.map(jax.vmap(fn), jax.tree.map(split, samples))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:])[:count], results)


@eqx.filter_jit
def _map_samples(fn: Penalty, thetas: Thetas, chunk_size: int) -> Float[Array, "samples"]:
    parameters, rest = split_parameters(thetas)
    # Whatever `fn` closes over becomes an argument, so that the rule below can differentiate it too.
    closed: Any = eqx.filter_closure_convert(lambda p: fn(eqx.combine(p, rest)), take_sample(parameters, 0))
    shapes = eqx.filter_eval_shape(closed, take_sample(parameters, 0))
    if getattr(shapes, "shape", None) != ():
        raise InputError(f"map_samples needs a function that returns one number, but got {shapes}.")
    constants, structure = eqx.partition(closed, eqx.is_array)

    def in_chunks(constants: Any, parameters: Thetas, *, transform: Any = jax.checkpoint) -> Any:
        one = eqx.combine(constants, structure)
        return _strided_map(transform(lambda p: one(p)), parameters, chunk_size)

    def differentiate(primals: Any, tangents: Any) -> Any:
        is_zero = lambda tangent: isinstance(tangent, SymbolicZero)
        if not all(map(is_zero, jax.tree.leaves(tangents[0]))):
            # Per-sample gradients in a shared array could be huge; recompute each chunk instead.
            return eqx.filter_jvp(in_chunks, primals, jax.tree.map(lambda t: None if is_zero(t) else t, tangents))
        values, gradients = in_chunks(*primals, transform=jax.value_and_grad)
        pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(tangents[1]), strict=True)
        changes = ((g * t).reshape(len(g), -1).sum(1) for g, t in pairs if not is_zero(t))
        return values, sum(changes, jnp.zeros_like(values)).astype(values.dtype)

    mapped = jax.custom_jvp(lambda constants, parameters: in_chunks(constants, parameters))
    mapped.defjvp(differentiate, symbolic_zeros=True)
    return mapped(constants, parameters)
