"""Steps toward a minimum that need no Hessian matrix. See Nocedal and Wright, Numerical Optimization, 6.1 and 7.1.

BFGS keeps a guess B of the inverse Hessian. After a move s that changed the gradient by y,

    B ← B + (c·sᵀ + s·cᵀ)/sᵀy,        c = (1 + yᵀBy/sᵀy)·s/2 − B·y

Conjugate gradients solve H·s = −g from products with H.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jgprior._core.trees import choose
from jgprior._core.types import Scalar, Vector
from jgprior.inference.curvature import Matrix, resolution

_SUFFICIENT_DECREASE = 1e-4
_STEPS_PAST_ROUNDING = 10


class Minimum(NamedTuple):
    z: Vector
    converged: Bool[Array, ""]
    extras: list[Any]
    """What else the function gave there."""


class _Search(NamedTuple):
    z: Vector
    value: Scalar
    gradient: Vector
    inverse: Matrix
    step_size: Scalar
    steps_left: Int[Array, ""]
    extras: list[Any]

    @property
    def decrement(self) -> Scalar:
        """What the quadratic model could still gain."""
        return self.gradient @ self.inverse @ self.gradient / 2


def _updated(inverse: Matrix, move: Vector, change: Vector) -> Matrix:
    """Unchanged where the function did not curve upward."""
    curvature = move @ change
    image = inverse @ change
    correction = (1 + change @ image / curvature) * move / 2 - image
    half = jnp.outer(move, correction) / curvature
    return inverse + jnp.where(curvature > 0, half + half.T, 0)


def bfgs(gradient_of: Callable[[Vector], Any], z: Vector, inverse: Matrix, max_steps: Any, tolerance: float) -> Minimum:
    """`gradient_of(z)` gives the value, the gradient, and any extras. From a good `inverse`, it takes a few steps."""
    gradient_of = jax.jit(gradient_of)  # it is used twice, and traced once

    def step(search: _Search) -> _Search:
        move = -search.step_size * search.inverse @ search.gradient
        value, gradient, *extras = gradient_of(search.z + move)
        # Once the energy cannot resolve what is left, rounding may keep the decrement above the tolerance.
        is_rounding = search.decrement < resolution(value)
        steps_left = jnp.where(is_rounding, jnp.minimum(search.steps_left, _STEPS_PAST_ROUNDING), search.steps_left)
        inverse = _updated(search.inverse, move, gradient - search.gradient)
        taken = _Search(search.z + move, value, gradient, inverse, jnp.ones_like(value), steps_left - 1, extras)
        shortened = search._replace(step_size=search.step_size / 3, steps_left=search.steps_left - 1)
        allowed = search.value + _SUFFICIENT_DECREASE * move @ search.gradient + resolution(search.value)
        return choose(value <= allowed, taken, shortened)

    def is_unfinished(search: _Search) -> Array:
        return (search.steps_left > 0) & (search.decrement > tolerance) & (search.step_size > 1e-9)

    value, gradient, *extras = gradient_of(z)
    first = _Search(z, value, gradient, inverse, jnp.ones((), z.dtype), jnp.asarray(max_steps), extras)
    last = jax.lax.while_loop(is_unfinished, step, first)
    converged = jnp.isfinite(last.value) & (jnp.abs(last.decrement) <= tolerance + resolution(last.value))
    return Minimum(last.z, converged, last.extras)


class Solve(NamedTuple):
    steps: Int[Array, ""]
    solution: Vector
    residual: Vector
    direction: Vector
    converged: Bool[Array, ""]
    is_convex: Bool[Array, ""]
    """H curved upward in every direction that was tried."""


def conjugate_gradients(
    product: Callable[[Vector], Vector],
    gradient: Vector,
    max_steps: int,
    loop: Any = jax.lax.while_loop,
    *,
    tolerance: float = 1e-3,
) -> Solve:
    """Newton's step −H⁻¹g, to a residual of `tolerance`·‖g‖. Negative curvature counts by its size, and ends it."""
    enough = jnp.maximum(tolerance**2 * gradient @ gradient, 1e-30)

    def step(solve: Solve) -> Solve:
        image = product(solve.direction)
        curvature = solve.direction @ image
        squared = solve.residual @ solve.residual
        size = jnp.where(curvature != 0, squared / jnp.abs(curvature), 1e6)
        residual = solve.residual - size * image
        return Solve(
            steps=solve.steps + 1,
            solution=solve.solution + size * solve.direction,
            residual=residual,
            direction=residual + (residual @ residual) / squared * solve.direction,
            converged=residual @ residual <= enough,
            is_convex=curvature > 0,
        )

    def is_unfinished(solve: Solve) -> Array:
        return (solve.steps < max_steps) & solve.is_convex & ~solve.converged

    is_zero = gradient @ gradient <= enough
    first = Solve(jnp.asarray(0), jnp.zeros_like(gradient), -gradient, -gradient, is_zero, jnp.asarray(True))
    return loop(is_unfinished, step, first)
