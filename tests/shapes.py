"""A type checker for jaxtyping's import hook that checks shapes alone: much of the code takes NumPy and JAX alike."""

import functools
import inspect
from typing import Any

from jaxtyping import AbstractArray, Shaped


def checked(function):
    signature = inspect.signature(function)
    annotations = {name: each.annotation for name, each in signature.parameters.items()}
    shapes = {
        name: Shaped[Any, annotation.dim_str]
        for name, annotation in (annotations | {"return": signature.return_annotation}).items()
        if inspect.isclass(annotation) and issubclass(annotation, AbstractArray)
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
