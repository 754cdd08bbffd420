"""θ as a pytree: its parameters, their names, and their flat vector."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jgprior._core.types import Theta, Thetas, Vector
from jgprior.errors import InputError, suggest


def split_parameters(theta: Theta) -> tuple[Theta, Theta]:
    """The floating-point arrays of θ, and everything else."""
    parameters, rest = eqx.partition(theta, eqx.is_inexact_array)
    if not jax.tree.leaves(parameters):
        raise InputError(
            "theta has no floating-point arrays, so there is nothing to fit. Python numbers and integer "
            "arrays are held fixed: write jnp.zeros(3) or jnp.array(0.0)."
        )
    return parameters, rest


def ravel(theta: Theta) -> tuple[Vector, Callable[[Any], Theta]]:
    """The parameters as one vector of at least 32-bit floats, and the way back."""
    parameters, rest = split_parameters(theta)
    flat, unravel = ravel_pytree(parameters)
    wide = flat.astype(jnp.promote_types(flat.dtype, jnp.float32))
    return wide, lambda vector: eqx.combine(unravel(vector.astype(flat.dtype)), rest)


def flatten(theta: Theta) -> Vector:
    return ravel(theta)[0]


def unflatten_samples(vectors: Any, like: Theta) -> Thetas:
    parameters, rest = split_parameters(like)
    return eqx.combine(jax.vmap(ravel(parameters)[1])(vectors), rest)


def flatten_samples(thetas: Thetas) -> Any:
    return jax.vmap(flatten)(split_parameters(thetas)[0])


def map_parameters(fn: Callable[..., Any], theta: Theta, *others: Theta) -> Theta:
    return jax.tree.map(lambda x, *xs: fn(x, *xs) if eqx.is_inexact_array(x) else x, theta, *others)


def parameter_axis(leaf: Any) -> int | None:
    """As `in_axes` or `out_axes` of `filter_vmap`: only parameters are batched."""
    return 0 if eqx.is_inexact_array(leaf) else None


def take_sample(thetas: Thetas, index: Any) -> Theta:
    return map_parameters(lambda leaf: leaf[index], thetas)


def count_samples(thetas: Thetas) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(split_parameters(thetas)[0])]
    if any(not shape or shape[0] != shapes[0][0] or shape[0] == 0 for shape in shapes):
        raise InputError(
            f"Every array of `thetas` needs the same non-empty leading sample axis, but got shapes {shapes}. "
            "For a single theta, add the axis with leaf[None]."
        )
    return int(shapes[0][0])


def count_parameters(theta: Theta) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(split_parameters(theta)[0]))


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "theta"


def named_parameters(theta: Theta) -> dict[str, Any]:
    """Parameters by dotted path, such as `layers.0.bias`, in the order of the flat vector."""
    leaves = jax.tree.leaves_with_path(split_parameters(theta)[0])
    return {path_name(path): leaf for path, leaf in leaves}


def select_named(theta: Theta, names: Iterable[str]) -> Theta:
    """A tree of booleans: does a name occur in the leaf's path? `bias` selects `layers.0.bias`."""
    names, paths = tuple(names), named_parameters(theta)
    for name in names:
        if not any(f".{name}." in f".{path}." for path in paths):
            raise InputError(f"theta has no parameter named {name!r}. {suggest(name, paths)}")
    return jax.tree.map_with_path(lambda path, _: any(f".{name}." in f".{path_name(path)}." for name in names), theta)


def as_pytree(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that can be a field of a module passed through plain `jax.jit`."""
    if not callable(fn):
        raise InputError(f"Expected a function, but got {type(fn).__name__}. For a model, pass `model.loss`.")
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b) if eqx.is_array(a) else a, if_true, if_false)


def from_named(named: Mapping[str, Any], like: Theta, leading_axes: int = 0) -> Theta:
    """The inverse of `named_parameters`."""
    wanted = {name: leaf.shape for name, leaf in named_parameters(like).items()}
    shapes = {name: leaf.shape[leading_axes:] for name, leaf in named.items()}
    if wanted != shapes:
        raise InputError(f"The stored parameters have shapes {shapes}, but `like` has {wanted}. Match the model.")
    fill = lambda path, leaf: jnp.asarray(named[path_name(path)]) if eqx.is_inexact_array(leaf) else leaf
    return jax.tree.map_with_path(fill, like)
