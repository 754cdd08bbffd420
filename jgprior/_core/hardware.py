"""Where work goes: the device that JAX would choose here, and the cores that this process may use."""

import contextlib
import os
from typing import Any

import jax


def chosen_device() -> Any:
    """What `jax.default_device` has set, or None."""
    return jax.default_device.value


def default_platform() -> str:
    chosen = chosen_device()
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def local_devices() -> list[Any]:
    """Those of the default platform."""
    return jax.local_devices(backend=None if chosen_device() is None else default_platform())


def device_for_tables() -> Any:
    """The host, unless another device with float64 was chosen: their many small calls would each wait for a GPU."""
    is_chosen = chosen_device() is not None and default_platform() != "tpu"
    if not is_chosen and default_platform() != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            return jax.local_devices(backend="cpu")[0]
    return chosen_device()


def count_cores() -> int:
    """In a batch job, its allocation. SLURM does not always bind a job to that."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return max(min(allowed, int(allocated)), 1) if allocated.isdecimal() else allowed
