"""Trials of one shape along the batch axis of a vmap, shared among the devices."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.compiling import quick_jit
from jgprior._core.hardware import local_devices
from jgprior._core.sharding import shard
from jgprior._core.threads import in_threads, on_one_cpu, stack


def shape_of(tree: Any) -> Any:
    """Equal for trees that can be stacked."""
    return jax.tree.map(lambda leaf: (leaf.shape, str(leaf.dtype)) if eqx.is_array(leaf) else leaf, tree)


def _stack(*leaves: Any) -> Any:
    stacked = stack(*leaves)
    devices = local_devices()
    is_even = eqx.is_array(stacked) and len(devices) > 1 and not len(leaves) % len(devices)
    return shard(stacked, devices) if is_even else stacked


class TrialBatch:
    """`TrialBatch(inputs)(fn, *states, shared=…)` is `fn(input, *states, *shared)` for each input.

    The inputs' arrays that `common` picks are the same in all trials and are not copied, which turns a
    matrix-vector product per trial into one matrix product. A single input runs without vmap.
    """

    def __init__(self, inputs: Sequence[Any], common: Callable[[Any], Any] | None = None) -> None:
        self.count = len(inputs)
        if self.count == 1:
            self.common, self.varying = (
                jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, inputs[0]),
                None,
            )
            return
        mask = jax.tree.map(lambda _: False, inputs[0])
        if common is not None:
            mask = eqx.tree_at(common, mask, replace_fn=lambda node: jax.tree.map(lambda _: True, node))
        self.common = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, eqx.filter(inputs[0], mask))
        self.varying = jax.tree.map(_stack, *(eqx.filter(each, mask, inverse=True) for each in inputs))

    def __call__(self, fn: Callable[..., Any], *states: Any, shared: tuple[Any, ...] = (), uneven: bool = False) -> Any:
        if self.count == 1:
            return fn(self.common, *states, *shared)
        if uneven and on_one_cpu(self.varying):
            return in_threads(_one_trial, self.count, fn, self.common, self.varying, states, shared)
        return _vmapped(fn, self.common, self.varying, states, shared)

    def unstack(self, tree: Any) -> list[Any]:
        if self.count == 1:
            return [tree]
        tree = jax.tree.map(lambda leaf: np.asarray(leaf) if eqx.is_array(leaf) else leaf, tree)
        return [
            jax.tree.map(lambda leaf, i=i: leaf[i, ...] if eqx.is_array(leaf) else leaf, tree)
            for i in range(self.count)
        ]


@quick_jit
def _vmapped(fn: Callable[..., Any], common: Any, varying: Any, states: Any, shared: Any) -> Any:
    return eqx.filter_vmap(lambda varying, states: fn(eqx.combine(varying, common), *states, *shared))(varying, states)


@quick_jit
def _one_trial(fn: Callable[..., Any], common: Any, varying: Any, states: Any, shared: Any, index: Any) -> Any:
    varying, states = jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, (varying, states))
    return fn(eqx.combine(varying, common), *states, *shared)
