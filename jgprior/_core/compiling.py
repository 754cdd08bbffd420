"""Compiling jgprior's own programs, which on a small table takes longer than running them."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core

from jgprior._core.hardware import default_platform
from jgprior._core.precision import precisely

# On CPUs, JAX 0.10's older code generator compiles in half the time. Measure before using it elsewhere: NUTS and
# prior learning run as fast under it, but annealing takes twice as long.
CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__[:2] == (0, 10) else {}
# XLA hands sums over broadcast products to the YNNPACK library, which takes five times as long over short axes.
# The option is experimental, and XLA refuses one that it lacks, so it is set only where it is known to exist.
SHORT_AXES = CPU_OPTIONS | ({"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ < (0, 13) else {})


def is_outermost() -> bool:
    """Is this call outside every transform, such as `jit`, `vmap` and `grad`?"""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current == jax.extend.core.get_opaque_trace_state()


def quick_jit(
    function: Callable[..., Any] | None = None,
    jit: Any = eqx.filter_jit,
    options: dict[str, Any] = CPU_OPTIONS,
    *,
    precise: bool = False,
) -> Any:
    """`jit(function)`, with the CPU compiler's `options` unless it is inside a transform, where JAX forbids them.

    With `precise`, its matrix products are at full precision. Given no function, it is a decorator.
    """
    if function is None:
        return functools.partial(quick_jit, jit=jit, options=options, precise=precise)
    function = precisely(function) if precise else function
    nested = jit(function)
    if not options:
        return nested
    outermost = jit(function, compiler_options=options)

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        return (outermost if is_outermost() and default_platform() == "cpu" else nested)(*arguments, **keywords)

    compiled.lower = outermost.lower  # type: ignore[attr-defined]
    return compiled
