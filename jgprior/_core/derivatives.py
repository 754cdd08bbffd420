"""Giving a solver's result the derivative that its definition implies, whatever steps found it.

The solver runs `frozen`, and `with_derivative` then supplies the rule. Both reach the arrays that a user's loss closes
over. Neither adds work to a call that is not differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jaxtyping import Array, Bool

from jgprior._core.checks import is_concrete
from jgprior._core.compiling import is_outermost
from jgprior._core.precision import precisely
from jgprior._core.trees import map_parameters
from jgprior._core.types import Scalar, Vector
from jgprior.errors import InputError

T = TypeVar("T")


def stop_gradient(tree: T) -> T:
    """For a tree that may hold functions."""
    return map_parameters(jax.lax.stop_gradient, tree)


def frozen(solve: Callable[[], T]) -> T:
    """`solve()`, with none of its steps differentiated."""
    if is_outermost():
        return solve()
    closed: Any = eqx.filter_closure_convert(lambda: solve())
    return stop_gradient(closed)()


class Perturbed(eqx.Module):
    """A function of z, and a small change in the arrays that it holds."""

    function: Any
    tangents: list[Any]
    """For each of its leaves; None where that does not change."""
    part: int | None = eqx.field(static=True, default=None)

    def __call__(self, z: Vector) -> Any:
        return self._of(self.function, z)

    def _of(self, function: Any, z: Vector) -> Any:
        return function(z) if self.part is None else function(z)[self.part]

    def first(self) -> "Perturbed":
        """Of a function that returns several things."""
        return Perturbed(self.function, self.tangents, 0)

    def change(self, quantity: Callable[..., T], *moving: tuple[Vector, Vector]) -> T:
        """The change in `quantity(function, *points)`. Each of `moving` is a point and its own change."""
        leaves, structure = jax.tree.flatten(self.function)
        tangents = {index: tangent for index, tangent in enumerate(self.tangents) if tangent is not None}

        def at(arrays: dict[int, Array], points: list[Vector]) -> T:
            function = jax.tree.unflatten(structure, [arrays.get(index, leaf) for index, leaf in enumerate(leaves)])
            return quantity(lambda z: self._of(function, z), *points)

        primals = {index: leaves[index] for index in tangents}, [point for point, _ in moving]
        return jax.jvp(at, primals, (tangents, [move for _, move in moving]))[1]


def _explicit(function: Any, like: Vector) -> Any:
    """With every traced array among its leaves. One that hides none is kept, so that its compiled code is found."""
    call = eqx.Partial(lambda function, z: function(z))  # Equinox would not look inside a plain function
    closed = eqx.filter_closure_convert(call, function, like)
    return function if is_concrete(closed) else eqx.Partial(closed, function)


@eqx.filter_custom_jvp
def _attach(function: Any, result: Any, extras: Any, *, rule: Any) -> Any:
    return result


@_attach.def_jvp
def _attach_jvp(primals: Any, tangents: Any, *, rule: Any) -> Any:
    function, _, extras = primals
    result = _attach(*primals, rule=rule)  # so that the rule can be differentiated in turn
    structure: Any = jax.tree.structure(function)
    perturbed = Perturbed(function, structure.flatten_up_to(tangents[0]))
    return result, _apply(rule, perturbed, result, extras)


@eqx.filter_jit
@precisely
def _apply(rule: Any, function: Perturbed, result: Any, extras: Any) -> Any:
    changes = rule(function, result, *extras)
    return jax.tree.map(lambda change, value: change.astype(value.dtype), changes, result)


def with_derivative(result: T, rule: Callable[..., T], function: Any, like: Vector, *extras: Any) -> T:
    """`result`, whose change is `rule(perturbed function, result, *extras)`.

    Args:
        result: Floating-point arrays, found by a `frozen` solver.
        function: A pytree that can be called on vectors such as `like`.
    """
    if is_outermost():
        return result
    return _attach(_explicit(function, jnp.zeros(like.shape, like.dtype)), result, extras, rule=rule)


def only_if(exists: Bool[Any, ""], changes: T) -> T:
    """Otherwise NaN, in reverse mode too, where a `where` would give zero."""
    return jax.tree.map(lambda change: change * jnp.where(exists, 1, jnp.nan).astype(change.dtype), changes)


@jax.custom_jvp
def shown_as(value: Scalar, shown: Scalar) -> Scalar:
    """`shown`, with the derivative of `value` if it is finite, and otherwise NaN."""
    return shown


@shown_as.defjvp
def _shown_as_jvp(primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
    return shown_as(*primals), only_if(jnp.isfinite(primals[1]), tangents[0])


def _refuse(*_: Any, message: str) -> NoReturn:
    raise InputError(message)


def _refuse_if_used(cotangents: Any, *_: Any, message: str) -> list[None]:
    if cotangents[0] is not None and not isinstance(cotangents[0], ad.Zero):
        _refuse(message=message)
    return [None]


# A derivative that is never used must not raise, and only a primitive can tell.
_refusal = eqxi.create_vprim("no_derivative", _refuse, lambda aval, message: [aval], _refuse, _refuse_if_used)


def _refusing_rule(message: str, function: Perturbed, result: T, z: Vector) -> T:
    (refused,) = _refusal.bind(function.change(lambda f: f(z)), message=message)
    return jax.tree.map(lambda leaf: jnp.broadcast_to(refused, leaf.shape), result)


def without_derivative(result: T, message: str, function: Any, z: Vector) -> T:
    """`result`, but an `InputError` wherever its derivative in the arrays of `function` is used."""
    arrays, rest = eqx.partition(result, eqx.is_inexact_array)
    rule = eqx.Partial(_refusing_rule, message)
    return eqx.combine(with_derivative(arrays, rule, function, z, stop_gradient(z)), rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _forbidden(array: Array, message: str) -> Array:
    return array


@_forbidden.defjvp
def _forbidden_jvp(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise InputError(message)


def forbidding_derivative(result: T, message: str) -> T:
    """For a solver that cannot be `frozen`, since it reads from the host."""
    return map_parameters(lambda leaf: _forbidden(leaf, message), result)
