"""Damped Newton steps, for one energy or for many independent ones side by side.

With g and H the energy's gradient and Hessian, and W a root with WWᵀ = H⁻¹, a step goes along −WWᵀg. It is cut by
thirds until it gains a tenth of what the quadratic model promises (Armijo's rule). The decrement ‖Wᵀg‖²/2 is what
that model could still gain, and decides when to stop. See Boyd and Vandenberghe, Convex Optimization, section 9.5.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jgprior.inference.curvature import Spectrum, quadratic_model, resolution

Points = Float[Array, "*problems d"]
Values = Float[Array, "*problems"]
Model = Callable[[Any], tuple[Any, Any, Any]]
"""From z to the energy, its gradient, and a factor of its Hessian that has an `inverse_root()`."""

_SHORTEST_STEP = 1e-9
_CONVERGED_NATS = 1e-3


class NewtonState(NamedTuple):
    """Run folders store these arrays in this order."""

    z: Points
    step: Points
    """The one that led to `z`."""
    value: Values
    factor: Any
    """Of the Hessian, where the last step began."""
    decrement: Values
    step_size: Values
    """1 while the steps go well. It shrinks at each overflow, and is 0 once no step can help."""
    num_steps: Array

    @classmethod
    def at(cls, z: Array, factor: Any = None) -> "NewtonState":
        """`factor` is any of the kind and shape that the model returns. The default is a `Spectrum`."""
        factor = Spectrum(z, z, jnp.zeros((len(z), len(z)), z.dtype)) if factor is None else factor
        one = jnp.ones(z.shape[:-1], z.dtype)
        return cls(z, jnp.zeros_like(z), one * jnp.nan, factor, one * jnp.inf, one, jnp.zeros((), int))

    @property
    def converged(self) -> Bool[Array, "*problems"]:
        return jnp.isfinite(self.value) & (self.decrement <= _CONVERGED_NATS + resolution(self.value))


def _by_differentiating(energy: Callable[[Any], Any]) -> Model:
    def model(z: Any) -> tuple[Any, Any, Spectrum]:
        value, gradient, hessian = quadratic_model(energy, z)
        return value, gradient, Spectrum.of(hessian)

    return model


def _step_size(energy: Callable[[Any], Any], z: Any, direction: Any, value: Any, decrement: Any, trusted: float) -> Any:
    """The share of `direction` to take, or 0 if none descends."""
    rounding = resolution(value)
    # Where the curvature vanishes, the full step would be too long for any backtracking.
    longest = jnp.fmin(1, 1e3 * (1 + jnp.abs(z).max(-1)) / jnp.abs(direction).max(-1))

    def shorten(search: Any) -> Any:
        size, is_open = search
        gain = value - energy(z + size[..., None] * direction)
        is_enough = gain >= 0.1 * size * decrement - rounding
        # A gain far beyond the slope's promise is an overflow or a cancellation, not a better point.
        is_plausible = gain <= 20 * size * decrement + 1 + rounding
        is_open &= ~(is_enough & is_plausible)
        size = jnp.where(is_open, size / 3, size)
        size = jnp.where(size > _SHORTEST_STEP * longest, size, 0)
        return size, is_open & (size > 0)

    return jax.lax.while_loop(lambda search: search[1].any(), shorten, (longest, decrement >= trusted))[0]


def newton(
    energy: Callable[[Any], Any],
    state: NewtonState,
    max_steps: Any,
    model: Model | None = None,
    *,
    tolerance: float | None = None,
    trusted: float = 0.0,
) -> NewtonState:
    """Steps until every problem's decrement is below `tolerance`, which by default is that of rounding.

    Args:
        model: For where there is a faster way than differentiating `energy`. Several problems need one.
        trusted: Below this decrement, a full step is taken without a look at the energy.
    """
    model = model or _by_differentiating(energy)
    tolerance = 10 * float(jnp.finfo(state.z.dtype).eps) if tolerance is None else tolerance

    def step(state: NewtonState) -> NewtonState:
        value, gradient, factor = model(state.z)
        root = factor.inverse_root()
        whitened = jnp.sum(gradient[..., None] * root, axis=-2)
        direction = -jnp.sum(root * whitened[..., None, :], axis=-1)
        decrement = jnp.sum(whitened**2, axis=-1) / 2
        size = _step_size(energy, state.z, direction, value, decrement, trusted)
        move = jnp.where(size[..., None] > 0, size[..., None] * direction, 0)
        # Below the energy's resolution, a decrement that has stopped shrinking is rounding noise.
        is_stuck = (decrement < resolution(value)) & (decrement > state.decrement / 2)
        has_stopped = is_stuck | (size == 0) | (state.step_size == 0)
        taken = state.z + move, move, value, factor, decrement, 1 - has_stopped.astype(size.dtype)
        # The value can be finite where its derivatives overflow. Most of the last step is then taken back.
        back = state._replace(z=state.z - 0.75 * state.step, step=state.step / 4, step_size=state.step_size / 4)
        is_finite = jnp.isfinite(value + decrement)

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_finite, range(is_finite.ndim, new.ndim)), new, old)

        return NewtonState._make([*jax.tree.map(choose, taken, back[:-1]), state.num_steps + 1])

    def is_unfinished(state: NewtonState) -> Array:
        is_moving = (state.decrement > tolerance) & (state.step_size > _SHORTEST_STEP)
        return (state.num_steps < max_steps) & is_moving.any()

    return jax.lax.while_loop(is_unfinished, step, state)
