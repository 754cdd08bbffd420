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
    """Apply the run settings, and describe the devices. Beside a TPU, the host's CPU does tables' work in float64."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(run.preallocate).lower())
    import jax

    jax.config.update("jax_enable_x64", run.x64)
    jax.config.update("jax_default_matmul_precision", run.matmul_precision)
    if run.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder() / "compiled"
        cache.tidy(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if run.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    backend = jax.default_backend()
    if run.device not in ("auto", backend):
        raise InputError(
            f"run.device is {run.device}, but JAX found only the {backend}. Install jgprior's "
            f"{_EXTRAS.get(run.device)} on a machine that has one, or set run.device=cpu."
        )
    if for_tables and backend == "tpu" and run.device == "auto":
        host = jax.devices("cpu")[0]
        jax.config.update("jax_default_device", host)
        return f"1 × {host.device_kind}"
    if run.x64 and backend == "tpu":
        raise InputError("TPUs have no float64 arithmetic of their own. Set run.x64=false, or run.device=cpu.")
    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"


def release_compiled_programs() -> None:
    """Forget compiled programs before they use up Linux's memory mappings, which would crash a long run."""
    import jax

    with contextlib.suppress(OSError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > limit // 2:
            jax.clear_caches()
            gc.collect()
