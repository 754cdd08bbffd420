"""Spreading a leading axis over devices."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgprior.errors import InputError


def shard(tree: Any, devices: Sequence[Any] | None = None) -> Any:
    """Split the leading axis of every array over the devices: rows of a batch, or samples of θ.

    The default is every device, on all hosts under `jax.distributed`; each host passes the whole tree.
    Results do not change, beyond rounding.
    """
    devices = jax.devices() if devices is None else devices
    sharding = NamedSharding(Mesh(np.array(devices), ("shards",)), PartitionSpec("shards"))

    def put(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        if leaf.ndim == 0 or len(leaf) % len(devices):
            raise InputError(
                f"A leading axis of shape {leaf.shape} cannot be split evenly over {len(devices)} devices. "
                "Make its length a multiple; rows can be padded, and masked with `where`."
            )
        if isinstance(leaf, np.ndarray):  # hosts compare their copies after any narrowing to 32 bits
            leaf = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
        return jax.device_put(leaf, sharding)

    return jax.tree.map(put, tree)
