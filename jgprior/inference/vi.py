"""Gaussian variational inference."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.derivatives import frozen, with_derivative
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.types import Key, Number, Progress, Scalar, Theta, Vector
from jgprior.inference import implicit, pac2
from jgprior.inference.curvature import value_and_gradient
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.geometry import MAX_DENSE, Geometry, preconditioner
from jgprior.inference.laplace import GaussianFit, check_dense
from jgprior.inference.map import run
from jgprior.inference.method import Method, strongly_typed, take_steps
from jgprior.inference.posterior import Posterior

_FINAL_DRAWS = 256
_MAX_RESIDUAL = 0.3
_FIRST_SD = 0.01


class VIFit(GaussianFit):
    elbo: Scalar
    """E_q[log_density] + H(q), at most the log-marginal. A tilted prior's normaliser is not divided out."""
    elbo_stderr: Scalar
    residual: Scalar
    """The typical gradient left in a mean or a log scale, in units of q's own sd, net of noise."""

    def problems(self) -> list[str]:
        if not jnp.isfinite(self.elbo):
            return ["VI failed: the ELBO is NaN or infinite. Check the data and `init`, and lower learning_rate."]
        advice = "Raise num_steps, num_draws or batch_size."
        return [] if self.converged else [f"VI did not converge: a gradient of {self.residual:.2g} remains. {advice}"]

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged, "elbo": self.elbo}


class _Variational(NamedTuple):
    """All in the preconditioner's coordinates, so that one learning rate suits any problem."""

    mean: Vector
    log_scale: Vector
    mixing: Float[Array, "d d"] | None
    auxiliary_slope: Float[Array, "scalars d"]
    """Each auxiliary scalar follows θ linearly; one value for all θ would overstate the penalty."""


class VIState(NamedTuple):
    geometry: Geometry
    anchor_gradient: Vector
    q: _Variational
    optimizer: Any
    key: Key


def _offset(geometry: Geometry, q: _Variational, noise: Vector) -> Vector:
    """The deviation of θ from its mean."""
    size = len(noise)
    if q.mixing is None:
        return geometry.conditional_scale[:size] * jnp.exp(q.log_scale) * noise
    mixed = jnp.exp(q.log_scale) * (noise + jnp.tril(q.mixing, -1) @ noise / size**0.5)
    return geometry.root[:size, :size] @ mixed


def _draw(geometry: Geometry, q: _Variational, noise: Vector) -> Vector:
    scalars = geometry.conditional_scale[len(noise) :] * (q.auxiliary_slope @ noise)
    return geometry.colour(q.mean) + jnp.concatenate([_offset(geometry, q, noise), scalars])


def _values_and_gradients(f: Any, points: Any) -> Any:
    return jax.lax.map(jax.value_and_grad(f), points, batch_size=16)


class VI(Method):
    """Gaussian variational inference; see `fit_vi`."""

    full_rank: bool = eqx.field(static=True, default=False)
    num_steps: int = eqx.field(static=True, default=defaults.VI.num_steps)
    num_draws: int = eqx.field(static=True, default=defaults.VI.num_draws)
    learning_rate: Number = defaults.VI.learning_rate
    batch_size: int | None = eqx.field(static=True, default=None)
    objective: pac2.Objective = eqx.field(static=True, default="bayes")
    optimizer: Any = eqx.field(static=True, default=None)
    """A function of the learning rate. With one, q is trained as a network is: from `init`, in θ's own units."""

    def __check_init__(self) -> None:
        pac2.check_objective(self.objective, "num_draws", self.num_draws)
        check_counts(num_steps=self.num_steps, num_draws=self.num_draws)
        check_counts(batch_size=1 if self.batch_size is None else self.batch_size)
        check_range("learning_rate", self.learning_rate, open_ends=True)

    @property
    def total_steps(self) -> int:
        return self.num_steps

    def _optimizer(self) -> Any:
        if self.optimizer is not None:
            return optax.with_extra_args_support(self.optimizer(self.learning_rate))
        decay = optax.cosine_decay_schedule(1.0, self.num_steps)
        return optax.adam(lambda count: self.learning_rate * decay(count), b2=0.99)

    def _noise(self, key: Key, q: _Variational) -> Float[Array, "draws d"]:
        """One step's draws. Antithetic pairs cancel the odd terms of the gradient noise."""
        half = jax.random.normal(key, (-(-self.num_draws // 2), len(q.log_scale)), q.mean.dtype)
        return jnp.vstack([half, -half])

    @precisely
    def start(self, key: Key, energy: Energy) -> VIState:
        geometry_key, key = jax.random.split(key)
        size = energy.num_parameters
        if self.full_rank:
            check_dense(energy.like, "full_rank=False")
        if self.optimizer is not None:
            z = energy.extend(energy.like)
            ones, no = jnp.ones_like(z), jnp.asarray(False)
            geometry = Geometry(0 * z, jnp.diag(ones) if self.full_rank else ones, ones, ones[0], no, no)
            state = self._start(key, geometry, jnp.zeros_like(z), size)
            q = state.q._replace(mean=z)
            return strongly_typed(state._replace(q=q, optimizer=self._optimizer().init(q)))
        geometry = preconditioner(geometry_key, energy, dense=self.full_rank or size <= MAX_DENSE)
        return self._start(key, geometry, energy.exactly(value_and_gradient, geometry.centre)[1], size)

    @precise_jit
    def _start(self, key: Key, geometry: Geometry, gradient: Vector, size: int) -> VIState:
        if self.full_rank:
            # A triangular root: its leading block is then a root of θ's own covariance.
            lower = jnp.linalg.qr(geometry.root.T, mode="r").T
            geometry = eqx.tree_at(lambda geometry: geometry.root, geometry, lower)
        zeros = lambda *shape: jnp.zeros(shape, geometry.centre.dtype)
        total = len(geometry.centre)
        log_scale = zeros(size) + (-1 if self.optimizer is None else math.log(_FIRST_SD))
        q = _Variational(
            zeros(total), log_scale, zeros(size, size) if self.full_rank else None, zeros(total - size, size)
        )
        return strongly_typed(VIState(geometry, geometry.pull_back(gradient), q, self._optimizer().init(q), key))

    @precise_jit
    def advance(self, energy: Energy, state: VIState, begin: Any, end: Any, block: Minibatch | None = None) -> VIState:
        def descend(index: Any, state: VIState, streamed: Minibatch | None) -> VIState:
            row_key = jax.random.split(jax.random.fold_in(state.key, index))[0]
            return self.step(energy, state, index, energy.draw(row_key, streamed))[0]

        return take_steps(descend, state, begin, end, block)

    def step(self, energy: Energy, state: VIState, index: Any, minibatch: Minibatch | None) -> tuple[VIState, Any]:
        """And the rows' losses under each draw."""
        geometry, noise = (
            state.geometry,
            self._noise(jax.random.split(jax.random.fold_in(state.key, index))[1], state.q),
        )

        def negative_elbo(q: _Variational) -> tuple[Scalar, Any]:
            points = jax.vmap(lambda e: _draw(geometry, q, e))(noise)
            energies, losses = jax.vmap(lambda z: energy.value_and_losses(z, minibatch))(points)
            value = energies.mean() - q.log_scale.sum()
            if self.objective != "bayes":
                value -= pac2.reward(energy, self.objective, points, energy.data_of(minibatch))
            return value if self.optimizer is None else value / energy.posterior.rows.count, losses

        gradient, losses = jax.grad(negative_elbo, has_aux=True)(state.q)
        if minibatch is not None and geometry.root.ndim == 2 and self.optimizer is None:
            # A control variate: the same rows at the mode cancel most of the noise.
            at_mode = geometry.pull_back(jax.grad(lambda z: energy(z, minibatch))(geometry.centre))
            gradient = gradient._replace(mean=gradient.mean - at_mode + state.anchor_gradient)
        update, optimizer = self._optimizer().update(gradient, state.optimizer, state.q)
        return state._replace(q=optax.apply_updates(state.q, update), optimizer=optimizer), losses

    def snapshot(self, energy: Energy, state: VIState) -> GaussianFit:
        """The state as a fit, unchecked."""
        geometry, q = state.geometry, state.q
        offset_of, ones = lambda e: _offset(geometry, q, e), jnp.ones_like(q.log_scale)
        scale = jax.vmap(offset_of, out_axes=1)(jnp.diag(ones)) if self.full_rank else offset_of(ones)
        return GaussianFit(energy.theta(geometry.colour(q.mean)), scale, jnp.asarray(False))

    def finish(self, energy: Energy, state: VIState) -> VIFit:
        noise, points = self._final_draws(state)
        energies, gradients = energy.exactly(_values_and_gradients, points)
        if self.objective != "bayes":
            gradients -= pac2.over_all_rows(energy, lambda rows: self._final_forces(energy, state, noise, rows))
        return self._assess(energy, state, noise, energies, gradients)

    @precise_jit
    def _final_forces(self, energy: Energy, state: VIState, noise: Any, rows: Any) -> Any:
        """The push on each draw, from a group made up as in training."""
        size = -(-self.num_draws // 2)

        def of_group(half: Any) -> Any:
            points = jax.vmap(lambda e: _draw(state.geometry, state.q, e))(jnp.vstack([half, -half]))
            return pac2.forces(energy, self.objective, points, rows)[:size]

        groups = jnp.resize(noise, (-(-len(noise) // size), size, noise.shape[1]))
        return jnp.concatenate(jax.lax.map(of_group, groups))[: len(noise)]

    @precise_jit
    def _final_draws(self, state: VIState) -> tuple[Any, Any]:
        shape = (_FINAL_DRAWS, len(state.q.log_scale))
        noise = jax.random.normal(jax.random.fold_in(state.key, self.num_steps), shape, state.q.mean.dtype)
        return noise, jax.vmap(lambda e: _draw(state.geometry, state.q, e))(noise)

    @precise_jit
    def _assess(self, energy: Energy, state: VIState, noise: Any, energies: Any, gradients: Any) -> VIFit:
        q, size = self.snapshot(energy, state), energy.num_parameters
        theta, scale = q.theta, q.scale
        log_weights = q.gaussian.log_volume + (noise**2).sum(1) / 2 - energies
        # At the optimum the whitened gradient has mean 0, and unit covariance with the noise.
        scaled_gradients = gradients[:, :size] @ scale if self.full_rank else gradients[:, :size] * scale
        conditions = jnp.hstack([scaled_gradients, scaled_gradients * noise - 1])
        excess = conditions.mean(0) ** 2 - 4 * conditions.var(0) / _FINAL_DRAWS
        if self.objective != "bayes":  # q is then wider than the curvature implies, which inflates every gradient
            excess /= jnp.maximum(conditions.var(0), 1)
        residual = jnp.sqrt(jnp.maximum(excess, 0).mean())
        elbo, stderr = log_weights.mean(), log_weights.std() / _FINAL_DRAWS**0.5
        return VIFit(theta, scale, (residual < _MAX_RESIDUAL) & jnp.isfinite(elbo), elbo, stderr, residual)

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> VIFit:
        fit = frozen(solve)
        q, is_optimal = fit.gaussian, fit.converged & (self.objective == "bayes")
        z, scale, elbo = with_derivative((q.centre, q.root, fit.elbo), implicit.elbo, energy, q.centre, is_optimal, key)
        return dataclasses.replace(fit, theta=energy.theta(z), scale=scale, elbo=elbo)


def fit_vi(
    key: Key,
    posterior: Posterior,
    init: Theta,
    *,
    full_rank: bool = False,
    num_steps: int = defaults.VI.num_steps,
    num_draws: int = defaults.VI.num_draws,
    learning_rate: float = defaults.VI.learning_rate,
    batch_size: int | None = None,
    objective: pac2.Objective = "bayes",
    progress: Progress | None = None,
) -> VIFit:
    """The Gaussian q that maximises the ELBO, E_q[log_density] + H(q), by Adam from the Laplace fit.

    `.elbo` has a true derivative if q converged under the default objective. That of q itself is NaN.

    Args:
        full_rank: Fit a full covariance. The default, mean-field, is too narrow for correlated parameters.
        num_draws: Draws of θ per step.
        learning_rate: In posterior standard deviations; it decays to zero.
        batch_size: Rows per step, from the data and from any reference. A stream needs one.
        objective: `"pac2"` or `"pac2_tight"` subtracts the `diversity` of each step's draws from each row's
            loss. q then widens where the model is wrong. `.elbo` is still the plain ELBO of that q.
    """
    method = VI(full_rank, num_steps, num_draws, learning_rate, batch_size, objective)
    return run(method, key, posterior, init, progress)
