"""Shapes are checked through jaxtyping's import hook, and only shapes: much of the code takes NumPy and JAX alike."""

import functools
import inspect
from typing import Any

import jaxtyping
from jaxtyping import AbstractArray, Shaped, jaxtyped


def is_array(annotation):
    return inspect.isclass(annotation) and issubclass(annotation, AbstractArray)


def checked(function):
    signature = inspect.signature(function)
    annotations = {name: each.annotation for name, each in signature.parameters.items()}
    shapes = {
        name: Shaped[Any, annotation.dim_str]
        for name, annotation in (annotations | {"return": signature.return_annotation}).items()
        if is_array(annotation)
    }

    @functools.wraps(function)
    def wrapped(*arguments, **keywords):
        values = signature.bind(*arguments, **keywords).arguments | {
            "return": (result := function(*arguments, **keywords))
        }
        for name, shape in shapes.items():
            if hasattr(value := values.get(name), "dtype") and not isinstance(value, shape):
                raise TypeError(f"{name} has shape {value.shape}, not {shape.dim_str!r}")
        return result

    return wrapped if shapes else function


def only_with_shapes(*, typechecker):
    """The hook would wrap every function, which makes a small fit a fifth slower."""

    def decorate(defined):
        has_shapes = inspect.isclass(defined) or any(map(is_array, defined.__annotations__.values()))
        return jaxtyped(defined, typechecker=typechecker) if has_shapes else defined

    return decorate


def check_in(packages):
    jaxtyping.install_import_hook(packages, "shapes.checked")
    jaxtyping.jaxtyped = only_with_shapes
