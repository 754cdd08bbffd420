"""Full-precision matrix products where rounding would be taken for signal.

Accelerators multiply float32 in TF32 or bfloat16 by default, which puts noise of a nat or so into a log density.
The setting holds only while these functions are traced, so the user's own code keeps theirs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from jgprior._core.hardware import device_for_tables

P = ParamSpec("P")
T = TypeVar("T")


def precisely(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapped(*arguments: P.args, **keywords: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return wrapped


def precise_jit(function: Callable[P, T]) -> Any:
    return eqx.filter_jit(precisely(function))


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """For this thread and this block alone, and on the `device_for_tables`."""
    with jax.enable_x64(True), jax.default_device(device_for_tables()), jax.default_matmul_precision("highest"):
        yield
