"""The threads and the devices among which groups are shared."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jgprior._core.precision import in_float64


def devices() -> list[Any]:
    """Those of the kind that `in_float64` chose."""
    default = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=getattr(default, "platform", default))


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Each works in float64 for all its life, since entering that takes as long as a call."""
    contexts = []

    def enter() -> None:
        context = in_float64()
        contexts.append(context)
        context.__enter__()

    return ThreadPoolExecutor(max(min(os.cpu_count() or 1, 8), jax.local_device_count()), initializer=enter)
