"""Damped Newton steps, for one energy or for many independent ones side by side, in JAX or on the host.

With g and H the energy's gradient and Hessian, a step goes along −H⁻¹g. It is cut by thirds until it gains a tenth of
what the quadratic model promises (Armijo's rule). The decrement gᵀH⁻¹g/2 is what that model could still gain, and
decides when to stop. See Boyd and Vandenberghe, Convex Optimization, section 9.5.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior.inference.curvature import Spectrum, host_loop, quadratic_model, resolution

Points = Float[Any, "..."]
Values = Float[Any, "*problems"]
Energy = Callable[[Points], Values]
Broadcast = Callable[[Any], Any]
"""From an entry for each problem to one for each entry of z."""

_SHORTEST_STEP = 1e-9
_CONVERGED_NATS = 1e-3


class Step(NamedTuple):
    """The quadratic model at one point."""

    value: Values
    direction: Points
    decrement: Values
    factor: Any
    """Of the Hessian."""
    longest: Any = 1.0
    """The share of `direction` at which a line search begins."""

    @classmethod
    def of(cls, z: Any, value: Any, gradient: Any, factor: Any) -> "Step":
        """For a small dense Hessian, whose `factor` has an `inverse_root()`."""
        root = factor.inverse_root()
        whitened = jnp.sum(gradient[..., None] * root, axis=-2)
        direction = -jnp.sum(root * whitened[..., None, :], axis=-1)
        # Where the curvature vanishes, the full step would be too long for any backtracking.
        longest = jnp.fmin(1, 1e3 * (1 + jnp.abs(z).max(-1)) / jnp.abs(direction).max(-1))
        return cls(value, direction, jnp.sum(whitened**2, axis=-1) / 2, factor, longest)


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
    num_steps: Any

    @classmethod
    def at(cls, z: Any, factor: Any = None, problems: tuple[int, ...] | None = None) -> "NewtonState":
        """`factor` is any of the kind and shape that the model returns. The default is a `Spectrum`."""
        factor = Spectrum(z, z, jnp.zeros((len(z), len(z)), z.dtype)) if factor is None else factor
        xp = z.__array_namespace__()
        one = xp.ones(z.shape[:-1] if problems is None else problems, z.dtype)
        return cls(z, xp.zeros_like(z), one * np.nan, factor, one * np.inf, one, xp.zeros((), int))

    @property
    def converged(self) -> Bool[Any, "*problems"]:
        return (abs(self.value) < np.inf) & (self.decrement <= _CONVERGED_NATS + resolution(self.value))


def _by_differentiating(energy: Energy) -> Callable[[Points], Step]:
    def model(z: Any) -> Step:
        value, gradient, hessian = quadratic_model(energy, z)
        return Step.of(z, value, gradient, Spectrum.of(hessian))

    return model


def _along_last_axis(by_problem: Any) -> Any:
    return by_problem[..., None]


def newton(
    energy: Energy,
    state: NewtonState,
    max_steps: Any,
    model: Callable[[Points], Step] | None = None,
    *,
    tolerance: float | None = None,
    trusted: float = 0.0,
    broadcast: Broadcast = _along_last_axis,
    on_host: bool = False,
) -> NewtonState:
    """Steps until every problem's decrement is below `tolerance`, which by default is that of rounding.

    Args:
        model: For where there is a faster way than differentiating `energy`. Several problems need one.
        trusted: Below this decrement, a full step is taken without a look at the energy.
        broadcast: For where z is not [*problems, d].
        on_host: The arrays are NumPy's, and nothing is traced.
    """
    quadratic = model or _by_differentiating(energy)
    enough = 10 * float(jnp.finfo(state.z.dtype).eps) if tolerance is None else tolerance
    xp: Any = np if on_host else jnp
    while_loop: Any = host_loop if on_host else jax.lax.while_loop

    def step_size(z: Any, step: Step) -> Any:
        """The share of the direction to take, or 0 if none descends."""
        rounding, shortest = resolution(step.value), _SHORTEST_STEP * step.longest

        def is_open(search: Any) -> Any:
            trial, accepted = search
            return (accepted == 0) & (trial > shortest)

        # Every pass shortens the trial, since XLA may round the test differently in each place that uses it.
        def shorten(search: Any) -> Any:
            trial, accepted = search
            gain = step.value - energy(z + broadcast(xp.where(accepted == 0, trial, accepted)) * step.direction)
            is_enough = gain >= 0.1 * trial * step.decrement - rounding
            # A gain far beyond the gradient's promise is an overflow or a cancellation, not a better point.
            is_plausible = gain <= 20 * trial * step.decrement + 1 + rounding
            return trial / 3, xp.where(is_open(search) & is_enough & is_plausible, trial, accepted)

        longest = step.longest * xp.ones_like(step.value)
        first = longest, xp.where(step.decrement >= trusted, 0, longest)
        return while_loop(lambda search: is_open(search).any(), shorten, first)[1]

    def advance(state: NewtonState) -> NewtonState:
        step = quadratic(state.z)
        size = step_size(state.z, step)
        move = xp.where(broadcast(size) > 0, broadcast(size) * step.direction, 0)
        # Below the energy's resolution, a decrement that has stopped shrinking is rounding noise.
        is_stuck = (step.decrement < resolution(step.value)) & (step.decrement > state.decrement / 2)
        has_stopped = is_stuck | (size == 0) | (state.step_size == 0)
        is_finite = xp.isfinite(step.value + step.decrement)

        def if_finite(new: Any, old: Any) -> Any:
            return xp.where(xp.expand_dims(is_finite, tuple(range(is_finite.ndim, new.ndim))), new, old)

        # The value can be finite where its derivatives overflow. Most of the last step is then taken back.
        return NewtonState(
            z=xp.where(broadcast(is_finite), state.z + move, state.z - 0.75 * state.step),
            step=xp.where(broadcast(is_finite), move, state.step / 4),
            value=if_finite(step.value, state.value),
            factor=jax.tree.map(if_finite, step.factor, state.factor),
            decrement=if_finite(step.decrement, state.decrement),
            step_size=if_finite(1 - has_stopped.astype(size.dtype), state.step_size / 4),
            num_steps=state.num_steps + 1,
        )

    def is_unfinished(state: NewtonState) -> Any:
        is_moving = (state.decrement > enough) & (state.step_size > _SHORTEST_STEP)
        return (state.num_steps < max_steps) & is_moving.any()

    return while_loop(is_unfinished, advance, state)
