"""A small causal transformer of one sequence."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_HEADS = 2


def _normalised(states: Any) -> Any:
    return states * jax.lax.rsqrt(jnp.mean(states**2, axis=-1, keepdims=True) + 1e-5)


def _dense(key: Any, inputs: int, outputs: int) -> Any:
    return jax.random.normal(key, (inputs, outputs)) * 0.5 / inputs**0.5


class Block(eqx.Module):
    attend: Any
    merge: Any
    widen: Any
    narrow: Any

    def __init__(self, key: Any, width: int) -> None:
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.attend, self.merge, self.widen, self.narrow = (
            _dense(own, *shape) for own, shape in zip(jax.random.split(key, 4), shapes, strict=True)
        )

    def __call__(self, states: Float[Array, "time width"]) -> Float[Array, "time width"]:
        queries, keys, values = (_normalised(states) @ self.attend).reshape(len(states), 3, _HEADS, -1).swapaxes(0, 1)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        states = states + attended.reshape(states.shape) @ self.merge
        return states + jax.nn.relu(_normalised(states) @ self.widen) @ self.narrow


class Transformer(eqx.Module):
    tokens: Any
    places: Any
    blocks: list[Block]
    readout: Any

    def __init__(self, key: Any, vocabulary: int, length: int, width: int = 48, depth: int = 2) -> None:
        token_key, place_key, readout_key, *block_keys = jax.random.split(key, 3 + depth)
        self.tokens = 0.3 * jax.random.normal(token_key, (vocabulary, width))
        self.places = 0.3 * jax.random.normal(place_key, (length, width))
        self.blocks, self.readout = [Block(own, width) for own in block_keys], _dense(readout_key, width, vocabulary)

    def __call__(self, tokens: Int[Array, "time"]) -> Float[Array, "time vocabulary"]:
        states = self.tokens[tokens] + self.places
        for block in self.blocks:
            states = block(states)
        return _normalised(states) @ self.readout
