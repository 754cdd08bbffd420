"""On one CPU, threads beat vmap for work of unequal length: no task waits for another, and every core works."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import is_concrete
from jgprior._core.hardware import chosen_device, count_cores


def on_one_cpu(*trees: Any) -> bool:
    if not is_concrete(*trees):
        return False
    devices = {device for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array) for device in leaf.devices()}
    return [device.platform for device in devices] == ["cpu"]


def stack(*leaves: Any) -> Any:
    """On the host where possible: XLA would compile once for each list of shapes."""
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    if jnp.issubdtype(leaves[0].dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(stack(*map(jax.random.key_data, leaves)), impl=jax.random.key_impl(leaves[0]))
    return jax.device_put(np.stack(leaves))


def in_threads(jitted: Any, count: int, *arguments: Any) -> Any:
    """`jitted(*arguments, index)` for each index, stacked. It is traced once, on this thread."""
    compiled, x64, device = jitted.lower(*arguments, np.int32(0)).compile(), jax.enable_x64.value, chosen_device()

    def on_thread(index: int) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(compiled(*arguments, np.int32(index)))

    with ThreadPoolExecutor(min(count, count_cores())) as pool:
        return jax.tree.map(stack, *pool.map(on_thread, range(count)))
