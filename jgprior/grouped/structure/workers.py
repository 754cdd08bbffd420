"""The threads among which groups are shared."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jgprior._core.hardware import count_cores, device_for_tables
from jgprior._core.precision import in_float64


@functools.cache
def _pool(device: Any) -> ThreadPoolExecutor:
    stacks = []

    def enter() -> None:
        stack = contextlib.ExitStack()
        stacks.append(stack)
        stack.enter_context(jax.default_device(device))
        stack.enter_context(in_float64())

    return ThreadPoolExecutor(max(min(count_cores(), 8), jax.local_device_count()), initializer=enter)


def threads() -> ThreadPoolExecutor:
    """Each works in float64 on the caller's device for all its life, since entering that takes as long as a call."""
    return _pool(device_for_tables())
