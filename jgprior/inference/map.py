"""The mode of the posterior."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, is_concrete
from jgprior._core.derivatives import frozen, with_derivative
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import count_parameters, flatten, map_parameters
from jgprior._core.types import Key, Progress, Scalar, Theta, Thetas, Vector
from jgprior.errors import FitError
from jgprior.inference import curvature, implicit, propriety
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.method import Fit, Method, Points, strongly_typed, take_steps
from jgprior.inference.newton import NewtonState, newton
from jgprior.inference.posterior import Posterior
from jgprior.inference.quasi_newton import conjugate_gradients
from jgprior.inference.sparsity import Face, smooth_l1
from jgprior.models.base import trait
from jgprior.priors.tilted import has_kinks, is_proper

_CALM_STEPS = 5


class MAPFit(Fit):
    theta: Theta
    log_density: Scalar
    converged: Array
    shortfall: Scalar
    """An estimate of the nats still to gain, from a Newton step."""
    num_steps: Array
    unbounded: Array
    """The density never falls along some ray, so there is no mode."""
    flat: Array
    """The density is constant along some line, so the mode is not unique."""

    def problems(self) -> list[str]:
        if self.converged:
            return []
        if self.unbounded:
            return [propriety.UNBOUNDED]
        if not jnp.isfinite(self.log_density + self.shortfall):
            return [
                "MAP failed: the log density or its gradient is NaN or infinite. Check the data for NaN and "
                "for labels out of range, check `init`, and lower any learning rate."
            ]
        return [
            f"MAP did not converge: about {self.shortfall:.2g} nats remain after {self.num_steps} steps. "
            "Raise max_steps, standardise the features, or use float64. A network's mode fits the noise, so more "
            "steps can predict worse: sample it by MCLMC instead."
        ]

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return map_parameters(lambda leaf: leaf[None], self.theta)

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged, "steps": self.num_steps}


def with_mode_derivative(fit: MAPFit, energy: Energy) -> MAPFit:
    z, smoothed = flatten(fit.theta), smooth_l1(energy)
    extras = fit.converged & ~fit.flat, energy.posterior.has_one_mode
    smooth = Face.at(smoothed, z) if smoothed else energy
    z, log_density = with_derivative((z, fit.log_density), implicit.mode, smooth, z, *extras)
    return dataclasses.replace(fit, theta=energy.theta(z), log_density=log_density)


class _ModeSearch(Method):
    needs_proper_posterior: ClassVar[bool] = False

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> MAPFit:
        return with_mode_derivative(frozen(solve), energy)


class MAPState(NamedTuple):
    z: Vector
    optimizer: Any
    num_steps: Array
    calm: Array
    """Steps in a row that gained next to nothing."""
    key: Key


class MAP(_ModeSearch):
    """The mode by L-BFGS or an Optax optimizer; see `fit_map`."""

    optimizer: Any = eqx.field(static=True, default=None)
    max_steps: int = eqx.field(static=True, default=defaults.MAP.max_steps)
    batch_size: int | None = eqx.field(static=True, default=None)
    tolerance: float = eqx.field(static=True, default=0.0)
    """L-BFGS stops once its steps gain less than this many nats, or than rounding allows."""
    line_search: bool = eqx.field(static=True, default=True)
    """Without it, the default optimizer is Adam on full batches too."""
    learning_rate: Scalar | None = None
    """With one, `optimizer` is a function of it. It is traced, so that a sweep over it compiles once."""

    def __check_init__(self) -> None:
        check_counts(max_steps=self.max_steps, batch_size=1 if self.batch_size is None else self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.max_steps

    @property
    def is_lbfgs(self) -> bool:
        return self.optimizer is None and self.batch_size is None and self.line_search

    def _optimizer(self) -> Any:
        if self.is_lbfgs:
            return optax.lbfgs()
        if self.learning_rate is not None:
            return optax.with_extra_args_support(self.optimizer(self.learning_rate))
        default = optax.adam(optax.cosine_decay_schedule(0.03, self.max_steps))
        return optax.with_extra_args_support(self.optimizer or default)

    def _variables(self, energy: Energy, z: Vector) -> Any:
        """A user's optimizer sees θ as its own tree, so that masks and per-layer rules work."""
        if self.optimizer is None:
            return z
        return eqx.filter(energy.theta(z), eqx.is_inexact_array)

    def start(self, key: Key, energy: Energy) -> MAPState:
        return self.start_at(key, energy, energy.extend(energy.like))

    @precise_jit
    def start_at(self, key: Key, energy: Energy, z: Vector) -> MAPState:
        if self.is_lbfgs and (smoothed := smooth_l1(energy)):
            z = smoothed.lift(z)
        state = self._optimizer().init(self._variables(energy, z))
        return strongly_typed(MAPState(z, state, jnp.asarray(0), jnp.asarray(0), key))

    @eqx.filter_jit
    def advance(
        self, energy: Energy, state: MAPState, begin: Any, end: Any, block: Minibatch | None = None
    ) -> MAPState:
        if self.is_lbfgs:
            return self._search(energy, state, end)

        def descend(index: Any, state: MAPState, streamed: Minibatch | None) -> MAPState:
            return self.step(energy, state, index, energy.draw(jax.random.fold_in(state.key, index), streamed))[0]

        return take_steps(descend, state, begin, end, block)

    @precisely
    def _search(self, energy: Energy, state: MAPState, end: Any) -> MAPState:
        f, optimizer = _as_function(smooth_l1(energy) or energy), self._optimizer()
        tolerance = max(self.tolerance, 1e-8 if state.z.dtype == jnp.float32 else 1e-11)

        def step(state: MAPState) -> MAPState:
            value, gradient = optax.value_and_grad_from_state(f)(state.z, state=state.optimizer)
            update, following = optimizer.update(
                gradient, state.optimizer, state.z, value=value, grad=gradient, value_fn=f
            )
            gain = -gradient @ update
            calm = jnp.where(gain > tolerance, 0, jnp.where(jnp.isfinite(gain), state.calm + 1, _CALM_STEPS))
            z = jnp.where(jnp.isfinite(gain), state.z + update, state.z)
            return MAPState(z, following, state.num_steps + 1, calm, state.key)

        return jax.lax.while_loop(lambda s: (s.num_steps < end) & (s.calm < _CALM_STEPS), step, state)

    def step(self, energy: Energy, state: MAPState, index: Any, minibatch: Minibatch | None) -> tuple[MAPState, Any]:
        """Of the optimizer; and the rows' losses before it."""

        def per_row(z: Vector) -> tuple[Scalar, Any]:  # so that learning rates mean what they do in ordinary training
            value, losses = energy.value_and_losses(z, minibatch)
            return value / energy.posterior.rows.count, losses

        (value, losses), gradient = jax.value_and_grad(per_row, has_aux=True)(state.z)
        size = energy.num_parameters
        extend = lambda variables: jnp.concatenate([flatten(variables), state.z[size:]])[: len(state.z)]
        variable_gradient, variables = self._variables(energy, gradient), self._variables(energy, state.z)
        update, following = self._optimizer().update(
            variable_gradient,
            state.optimizer,
            variables,
            value=value,
            grad=variable_gradient,
            value_fn=lambda v: per_row(extend(v))[0],
        )
        z = extend(optax.apply_updates(variables, update))
        if self.optimizer is not None and len(z) > size:
            # The auxiliary scalars stay out of the user's optimizer and its weight decay.
            z = z.at[size:].add(-0.1 * jnp.clip(gradient[size:] / energy.auxiliary_curvature(), -10, 10))
        return MAPState(z, following, state.num_steps + 1, state.calm, state.key), losses

    def snapshot(self, energy: Energy, state: MAPState) -> Points:
        """The state as a fit, unchecked."""
        return Points(map_parameters(lambda leaf: leaf[None], energy.theta(state.z)))

    def position(self, energy: Energy, state: MAPState) -> Vector:
        smoothed = smooth_l1(energy) if self.is_lbfgs else None
        return smoothed.lower(state.z) if smoothed else state.z

    def finish(self, energy: Energy, state: MAPState) -> MAPFit:
        return (MAP._finish if energy.is_stream else eqx.filter_jit(MAP._finish))(self, energy, state)

    @precisely
    def _finish(self, energy: Energy, state: MAPState) -> MAPFit:
        z = state.z
        if energy.is_stream:
            value, gradient = energy.exactly(curvature.value_and_gradient, z)
            product = lambda direction: energy.exactly(curvature.hessian_product, z, direction)
            step = conjugate_gradients(product, gradient, 5, curvature.host_loop).solution
        else:
            f = _as_function((self.is_lbfgs and smooth_l1(energy)) or energy)
            (value, gradient), linear = jax.linearize(jax.value_and_grad(f), z)
            step = conjugate_gradients(lambda v: linear(v)[1], gradient, 50 if self.is_lbfgs else 10).solution
        shortfall = jnp.abs(gradient @ step) / 2 + 0 * gradient.sum()
        # Minibatch noise leaves θ a fraction of a posterior standard deviation from the mode.
        allowed = curvature.resolution(value) + (0.01 if self.batch_size is None else 0.05 * max(len(z), 10))
        z, unbounded, flat = self.position(energy, state), jnp.asarray(False), jnp.asarray(False)
        if not is_proper(energy.posterior.prior):
            unbounded, flat = propriety.probe(energy, z, step if step.shape == z.shape else z)
        converged = (shortfall <= allowed) & jnp.isfinite(value) & ~unbounded
        log_density = -energy(z) if z.shape != step.shape else -value
        return MAPFit(energy.theta(z), log_density, converged, shortfall, state.num_steps, unbounded, flat)


class Newton(_ModeSearch):
    """The mode by damped Newton steps, for a smooth posterior of a modest number of parameters."""

    max_steps: int = eqx.field(static=True, default=MAP.max_steps)
    batch_size = None

    @property
    def total_steps(self) -> int:
        return self.max_steps

    @precise_jit
    def start(self, key: Key, energy: Energy) -> NewtonState:
        return NewtonState.at(energy.extend(energy.like))

    @precise_jit
    def advance(self, energy: Energy, state: Any, begin: Any, end: Any, block: Minibatch | None = None) -> Any:
        return newton(_as_function(energy), state, end)

    def position(self, energy: Energy, state: NewtonState) -> Vector:
        return state.z

    @precise_jit
    def finish(self, energy: Energy, state: NewtonState) -> MAPFit:
        unbounded = flat = jnp.asarray(False)
        if not is_proper(energy.posterior.prior):
            unbounded, flat = propriety.probe(energy, state.z, state.step)
        outcome = -energy(state.z), state.converged & ~unbounded, state.decrement, state.num_steps
        return MAPFit(energy.theta(state.z), *outcome, unbounded, flat)


def suited(method: Any, posterior: Posterior, init: Theta) -> Any:
    """Newton in place of the default search for the mode, wherever the model is linear, small and smooth."""
    is_default = isinstance(method, MAP) and method.is_lbfgs and not Energy(posterior, init, 1).is_stream
    is_small = trait(posterior.loss_fn, "is_linear") and count_parameters(init) <= curvature.MAX_FOR_NEWTON
    is_smooth = is_proper(posterior.prior) and not has_kinks(posterior.prior)
    return Newton(method.max_steps) if is_default and is_small and is_smooth else method.suited_to(posterior, init)


def _as_function(energy: Any) -> curvature.Function:
    return lambda z: energy(z)


def improper_reason(fit: MAPFit) -> str | None:
    return propriety.UNBOUNDED if fit.unbounded else propriety.FLAT if fit.flat else None


def check_proper(energy: Energy) -> None:
    """Refuse an improper posterior before any time is spent on it. A proper prior needs no check."""
    if not is_proper(energy.posterior.prior) and is_concrete(energy):
        method = MAP(batch_size=energy.batch_size if energy.is_stream else None)
        fit = method.fit(jax.random.key(0), energy.posterior, energy.like)
        reason = improper_reason(fit) if is_concrete(fit.unbounded, fit.flat) else None
        if reason:
            raise FitError(reason)


def run(
    method: Method, key: Key, posterior: Posterior, init: Theta, progress: Progress | None, devices: Any = None
) -> Any:
    """A method from start to finish, with its problems reported."""
    if method.needs_proper_posterior:
        check_proper(method.energy(posterior, init))
    return method.fit(key, posterior, init, progress, devices).reported()


def fit_map(
    posterior: Posterior,
    init: Theta,
    *,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = MAP.max_steps,
    batch_size: int | None = None,
    key: Key | None = None,
    progress: Progress | None = None,
) -> MAPFit:
    """The θ that maximises `posterior.log_density`, found from `init`.

    `.converged` is decided by a Newton step at the end, not by the optimizer's own stopping rule. A fit that
    has not converged also warns, except under a transform such as `jit`.

    `.theta` and `.log_density` have true derivatives in whatever the posterior holds. They are NaN unless the fit
    converged to a strict, smooth maximum; only the kinks of an L1 penalty are allowed.

    Args:
        optimizer: Any Optax optimizer; it takes `max_steps` steps on the energy per row. The default stops
            early: Newton's method for a linear model of up to 256 parameters, else L-BFGS. With a `batch_size` it
            is Adam with a cosine schedule.
        batch_size: Rows per step, from the data and from any reference. A stream needs one.
        key: Chooses the minibatches. The default is a fixed key.

    >>> from jgprior.priors import Flat
    >>> posterior = Posterior(lambda theta, x: (theta - x) ** 2, Flat(), jnp.array([1.0, 3.0]))
    >>> round(float(fit_map(posterior, jnp.array(0.0)).theta), 4)
    2.0
    """
    method = suited(MAP(optimizer, max_steps, batch_size), posterior, init)
    return run(method, jax.random.key(0) if key is None else key, posterior, init, progress)
