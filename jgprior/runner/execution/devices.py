"""JAX's process-wide settings. Only the command line and batch jobs apply them."""

import contextlib
import gc
import os
from pathlib import Path

from jgprior.data.sources import cache_folder
from jgprior.errors import InputError
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import cache

_EXTRAS = {"gpu": "`cuda` extra (for a V100 or an older card, `cuda12`)", "tpu": "`tpu` extra"}


def configure(run: Run, *, for_tables: bool = False) -> str:
    """Apply the run settings, and describe the devices. Unless a device is named, the host does tables' work."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(run.preallocate).lower())
    import jax

    from jgprior._core.hardware import local_devices

    jax.config.update("jax_enable_x64", run.x64)
    jax.config.update("jax_default_matmul_precision", run.matmul_precision)
    if run.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder() / "compiled"
        cache.tidy(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    is_for_host = run.device == "cpu" or (for_tables and run.device == "auto")
    if is_for_host:
        jax.config.update("jax_platforms", "cpu")
    backend = jax.default_backend()
    if run.device not in ("auto", "cpu", backend):
        raise InputError(
            f"run.device is {run.device}, but JAX found only the {backend}. Install jgprior's "
            f"{_EXTRAS[run.device]} on a machine that has one, or set run.device=cpu."
        )
    if backend != "cpu" and is_for_host:
        backend = "cpu"  # once an accelerator's backend has started, it stays the default
        jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
    elif backend != "cpu" and for_tables:
        jax.config.update("jax_default_device", jax.local_devices()[0])
    if run.x64 and backend == "tpu":
        raise InputError("TPUs have no float64 arithmetic of their own. Set run.x64=false, or run.device=cpu.")
    devices = local_devices()
    return f"{len(devices)} × {devices[0].device_kind}"


def release_compiled_programs() -> None:
    """Forget compiled programs before they use up Linux's memory mappings, which would crash a long run."""
    import jax

    with contextlib.suppress(OSError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > limit // 2:
            jax.clear_caches()
            gc.collect()
