"""Shapes are checked through jaxtyping's import hook, and only shapes: much of the code takes NumPy and JAX alike."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jaxtyping
from jaxtyping import AbstractArray, Shaped, TypeCheckError, jaxtyped


def is_array(annotation):
    return inspect.isclass(annotation) and issubclass(annotation, AbstractArray)


@functools.cache
def mismatch(arrays):
    """Of the names, axes and shapes in one call. The same ones recur, and jaxtyping is slow to compare them."""
    with jaxtyped("context"):
        for name, axes, shape in arrays:
            if not isinstance(jax.ShapeDtypeStruct(shape, bool), Shaped[Any, axes]):
                return f"{name} has shape {shape}, not {axes!r}"
    return None


def checked(defined):
    """A function or a dataclass, whose calls check their shapes if it states any."""
    if inspect.isclass(defined):
        if dataclasses.is_dataclass(defined) and not hasattr(defined.__init__, "is_checked"):
            defined.__init__ = checked(defined.__init__)
        return defined
    axes = {name: each.dim_str for name, each in getattr(defined, "__annotations__", {}).items() if is_array(each)}
    if not axes:
        return defined
    parameters = inspect.signature(defined).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]

    def check(values):
        arrays = tuple((name, axes[name], values[name].shape) for name in axes if hasattr(values.get(name), "dtype"))
        if problem := mismatch(arrays):
            raise TypeCheckError(f"In {defined.__qualname__}, {problem}, among {arrays}")

    @functools.wraps(defined)
    def wrapped(*arguments, **keywords):
        values = dict(zip(positional, arguments, strict=False)) | keywords
        check(values)
        result = defined(*arguments, **keywords)
        check(values | {"return": result})
        return result

    wrapped.is_checked = True
    return wrapped


def check_in(packages):
    jaxtyping.install_import_hook(packages, None)
    jaxtyping.jaxtyped = lambda *, typechecker: checked  # to wrap every function makes a small fit a fifth slower
