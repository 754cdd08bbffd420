"""Most of the tests' time is compiling, so they compile in the quickest way. `XLA_FLAGS= pytest` does as users do."""

import functools
import os
import threading

import jax

from jgprior._core.compiling import CPU_OPTIONS, SHORT_AXES, quick_jit
from jgprior.grouped.evidence import batching
from jgprior.grouped.fitting import descent
from jgprior.grouped.model.observation import is_conjugate
from jgprior.grouped.posterior import smoothing
from jgprior.inference import linear_posterior

AS_USERS = os.environ.get("XLA_FLAGS") == ""
# This doubles the time to compile, and programs then run three to five times as fast.
LIGHT_OPTIMISER = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
_LEFT_OUT = (
    "-fast-isel=true,-disable-lsr,-disable-cgp,-enable-misched=false,"
    "-unroll-runtime=false,-unroll-allow-partial=false,xla_cpu_disable_slp_vectorizer"
)
"""Passes that cost much and gain little. What gains is to vectorise long loops and unroll short ones."""


def set_optimiser(node):
    """It is off, unless the test is marked `optimised` because it would run too long without."""
    is_off = not (AS_USERS or node.get_closest_marker("optimised"))
    jax.config.update("jax_disable_most_optimizations", is_off)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_off)  # for subprocesses


def _optimise_what_runs_longest():
    """A few programs of the estimators serve many tests, and each test calls them thousands of times."""
    options, plain = SHORT_AXES | LIGHT_OPTIMISER, batching._compiled
    optimised = quick_jit(batching._evaluate, functools.partial(jax.jit, static_argnums=(0, 1)), options)

    def evaluate(flat, with_gradient, likelihood, predictor, *arrays):
        # Chosen at each call, or a marked test would be handed the program that an earlier test compiled.
        is_hot = is_conjugate(likelihood, predictor) or not jax.config.read("jax_disable_most_optimizations")
        return (optimised if with_gradient and is_hot else plain)(flat, with_gradient, likelihood, predictor, *arrays)

    batching._compiled = evaluate
    descent._compiled = quick_jit(descent._descend, options=options)
    smoothing._compiled_errors = quick_jit(smoothing._errors, jax.jit, options)
    linear_posterior._compiled_rows = quick_jit(linear_posterior._of_rows, jax.jit, LIGHT_OPTIMISER, precise=True)
    linear_posterior._compiled_mode = quick_jit(linear_posterior._at_mode, jax.jit, LIGHT_OPTIMISER, precise=True)


def _reuse_mlir_contexts():
    """JAX makes one for each program, which is a third of what a small program costs."""
    from jax._src.interpreters import mlir

    make = mlir.make_ir_context
    of_thread = functools.cache(lambda thread: make())
    mlir.make_ir_context = lambda: of_thread(threading.get_ident())


def compile_quickly():
    """Call it before anything compiles. Flags and private names are used only in the JAX that is known to have them."""
    if AS_USERS or not CPU_OPTIONS:
        return
    flags = CPU_OPTIONS | LIGHT_OPTIMISER | {"xla_cpu_parallel_codegen_split_count": 1}
    flags["xla_backend_extra_options"] = _LEFT_OUT
    os.environ.setdefault("XLA_FLAGS", " ".join(f"--{name}={str(value).lower()}" for name, value in flags.items()))
    os.environ.setdefault("PJRT_NPROC", "1")  # each worker has one core, and XLA's idle threads spin
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # for subprocesses
    jax.config.update("jax_traceback_in_locations_limit", 0)
    _optimise_what_runs_longest()
    _reuse_mlir_contexts()
