"""Shapes are checked through jaxtyping's import hook, and only shapes: much of the code takes NumPy and JAX alike."""

import dataclasses
import functools
import inspect
import math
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
    places = {each.name: index for index, each in enumerate(parameters) if each.kind <= each.POSITIONAL_OR_KEYWORD}

    def check(arguments, keywords):
        value_of = lambda name: (
            arguments[at] if (at := places.get(name, math.inf)) < len(arguments) else keywords.get(name)
        )
        arrays = tuple((name, axes[name], value.shape) for name in axes if hasattr(value := value_of(name), "dtype"))
        if problem := mismatch(arrays):
            raise TypeCheckError(f"In {defined.__qualname__}, {problem}, among {arrays}")

    @functools.wraps(defined)
    def wrapped(*arguments, **keywords):
        check(arguments, keywords)
        result = defined(*arguments, **keywords)
        check(arguments, keywords | {"return": result})
        return result

    wrapped.is_checked = True
    return wrapped


def check_in(packages):
    jaxtyping.install_import_hook(packages, None)
    jaxtyping.jaxtyped = lambda *, typechecker: checked  # its own wrapper makes a small fit a fifth slower
