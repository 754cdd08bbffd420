"""ln E_base exp(g(θ)) by sequential Monte Carlo along base·exp(β·g), β from 0 to 1.

A pilot population chooses the temperatures, the step sizes and the preconditioners. The measured runs follow
it and never feed back, so for them the schedule is fixed beforehand: each run's estimate of the expectation
is unbiased and independent of the others, and their spread gives an honest error.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts
from jgprior._core.compiling import is_outermost
from jgprior._core.derivatives import frozen, with_derivative
from jgprior._core.precision import precise_jit
from jgprior._core.resuming import resumable
from jgprior._core.trees import choose, flatten_samples, ravel, take_sample
from jgprior._core.types import Key, Penalty, Scalar, Theta, Vector
from jgprior.errors import InputError
from jgprior.inference import implicit
from jgprior.priors import Discrete
from jgprior.regularizers import map_samples

_PILOT_RUNS = 4
_KEPT_SAMPLE_SIZE = 0.8
_LEAPFROG_STEPS = 4
_MAX_STEP_SIZE = math.pi / 2 / _LEAPFROG_STEPS
"""A quarter turn of a Gaussian's orbit makes the new energy independent of the old one."""
_MAX_SPREAD = 1.5
_LEAST_ACCEPTANCE = 0.2


class Annealing(eqx.Module):
    """The effort of one annealing run. The error falls as 1/√(num_runs·num_particles)."""

    num_runs: int = eqx.field(static=True, default=defaults.Annealing.num_runs)
    num_particles: int = eqx.field(static=True, default=defaults.Annealing.num_particles)
    num_moves: int = eqx.field(static=True, default=defaults.Annealing.num_moves)
    """Hamiltonian moves between two resamplings, each at its own temperature."""
    max_stages: int = eqx.field(static=True, default=defaults.Annealing.max_stages)

    def __check_init__(self) -> None:
        check_counts(2, num_runs=self.num_runs, num_particles=self.num_particles)
        check_counts(num_moves=self.num_moves, max_stages=self.max_stages)


class AnnealingRun(eqx.Module):
    value: Scalar
    stderr: Scalar
    num_stages: Array
    """Zero if the sum was enumerated exactly."""
    acceptance: Scalar
    spread: Scalar
    """The standard deviation of the runs' log estimates."""
    finished: Array
    particles: Float[Array, "particles d"]
    """Flattened draws from base·exp(g), with `log_weights` that sum to one."""
    log_weights: Float[Array, "particles"]

    def problems(self) -> list[str]:
        if jnp.isnan(self.value) and self.finished:
            return ["Annealing met a NaN. Check the data, and that the loss is defined wherever the prior has mass."]
        if not self.finished:
            return [f"Annealing did not finish in {self.num_stages} stages. Narrow the prior, or raise max_stages."]
        if self.spread > _MAX_SPREAD or self.acceptance < _LEAST_ACCEPTANCE:
            return [
                f"The annealing runs disagree by {self.spread:.1f} nats (acceptance {self.acceptance:.0%}), so the "
                "estimate is probably too low, by more than its error. Raise num_particles and num_moves."
            ]
        return []


class _Particles(NamedTuple):
    position: Any
    base: Any
    factor: Any
    gradients: Any
    """Of the base, and of the factor."""


class _Target(NamedTuple):
    """The two log densities, for many flat θ at once."""

    log_base: Any
    log_factor: Any
    chunk_size: int

    def _both(self, transform: Any, positions: Any) -> Any:
        one = lambda z: (transform(self.log_base)(z), transform(self.log_factor)(z))
        return jax.lax.map(one, positions, batch_size=self.chunk_size)

    def at(self, positions: Any, gradients: Any) -> _Particles:
        base, factor = self._both(lambda f: f, positions)
        return _Particles(positions, base, factor, gradients)

    def gradients(self, positions: Any) -> Any:
        return self._both(jax.grad, positions)


class AnnealingState(NamedTuple):
    particles: _Particles
    beta: Scalar
    log_estimates: Any
    step_size: Scalar
    acceptance: Scalar
    stage: Array


def _next_increment(factors: Any, remaining: Scalar) -> Scalar:
    """The largest step of β that keeps most of the pilot's effective sample size."""
    factors = factors - factors.max()
    alive = jnp.isfinite(factors).sum()

    def is_gentle(step: Scalar) -> Array:
        weights = jnp.exp(step * factors)
        return weights.sum() ** 2 >= _KEPT_SAMPLE_SIZE * alive * (weights**2).sum()

    def bisect(index: Any, log_step: Scalar) -> Scalar:
        return log_step + jnp.where(is_gentle(jnp.exp(log_step)), 20, -20) * 0.5 ** index.astype(log_step.dtype)

    step = jnp.exp(jax.lax.fori_loop(0, 12, bisect, jnp.full_like(remaining, -40)))
    return jnp.where(
        is_gentle(remaining) | ~is_gentle(jnp.zeros_like(remaining) + 1e-35), remaining, jnp.minimum(step, remaining)
    )


def _resample(key: Key, log_weights: Any) -> Array:
    count = len(log_weights)
    points = (jnp.arange(count) + jax.random.uniform(key)) / count
    cumulative = jnp.cumsum(jax.nn.softmax(log_weights))
    return jnp.minimum(jnp.searchsorted(cumulative / cumulative[-1], points, side="right"), count - 1)


def population_scale(positions: Any) -> Any:
    """A root of the particles' covariance: a matrix while there are particles enough, else a diagonal."""
    count, size = positions.shape
    sd = positions.std(0) + jnp.finfo(positions.dtype).tiny ** 0.5
    if 2 * size > count:
        return sd
    scaled = (positions - positions.mean(0)) / sd
    return sd[:, None] * jnp.linalg.cholesky(scaled.T @ scaled / count + 1e-4 * jnp.eye(size, dtype=sd.dtype))


def _move(
    key: Key, target: _Target, start: _Particles, beta: Scalar, scale: Any, step_size: Scalar
) -> tuple[_Particles, Any]:
    """One Hamiltonian Monte Carlo transition of every particle."""
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    shape, dtype = start.position.shape, start.position.dtype
    times = lambda vectors, matrix: vectors @ matrix if scale.ndim == 2 else vectors * matrix
    force = lambda gradients: times(gradients[0] + beta * gradients[1], scale)
    size = step_size * jax.random.uniform(jitter_key, (shape[0], 1), dtype, 0.75, 1.25)

    # Values are needed only at the end, and can cost as much as gradients.
    def leapfrog(_: Any, state: Any) -> Any:
        position, gradients, momentum = state
        half = momentum + size / 2 * force(gradients)
        position = position + size * times(half, scale.T)
        gradients = target.gradients(position)
        return position, gradients, half + size / 2 * force(gradients)

    momentum = jax.random.normal(momentum_key, shape, dtype)
    position, gradients, final = jax.lax.fori_loop(
        0, _LEAPFROG_STEPS, leapfrog, (start.position, start.gradients, momentum)
    )
    end = target.at(position, gradients)
    gain = end.base - start.base + beta * (end.factor - start.factor) + (momentum**2 - final**2).sum(1) / 2
    chance = jnp.where(jnp.isfinite(gain), jnp.exp(jnp.minimum(gain, 0)), 0)
    accepted = jax.random.uniform(accept_key, chance.shape, dtype) < chance
    return jax.vmap(choose)(accepted, end, start), chance


def _target(key: Key, base: Any, log_factor: Penalty, settings: Annealing) -> _Target:
    unravel = ravel(take_sample(base.sample(key, 1), 0))[1]
    of_flat = lambda log_density: lambda z: jnp.asarray(log_density(unravel(z)), z.dtype)
    return _Target(of_flat(base.log_prob), of_flat(log_factor), settings.num_particles)


@precise_jit
def _start(key: Key, base: Any, log_factor: Penalty, settings: Annealing) -> AnnealingState:
    runs, target = settings.num_runs + _PILOT_RUNS, _target(key, base, log_factor, settings)
    positions = flatten_samples(base.sample(jax.random.split(key)[0], runs * settings.num_particles))
    particles, zero = target.at(positions, target.gradients(positions)), jnp.zeros((), positions.dtype)
    return AnnealingState(particles, zero, jnp.zeros(runs, zero.dtype), zero + _MAX_STEP_SIZE, zero, jnp.zeros((), int))


@precise_jit
def _advance(
    key: Key, base: Any, log_factor: Penalty, settings: Annealing, state: AnnealingState, end: Any
) -> AnnealingState:
    runs, size = settings.num_runs + _PILOT_RUNS, settings.num_particles
    pilot, target, key = slice(_PILOT_RUNS * size), _target(key, base, log_factor, settings), jax.random.split(key)[1]

    def stage(state: AnnealingState) -> AnnealingState:
        resample_key, move_key = jax.random.split(jax.random.fold_in(key, state.stage))
        increment = _next_increment(state.particles.factor[pilot], 1 - state.beta)
        beta = jnp.where(increment >= 1 - state.beta, 1, state.beta + increment)
        beta_step, scale = (beta - state.beta) / settings.num_moves, population_scale(state.particles.position[pilot])

        # Each move takes its own part of the increment, which gives less noisy weights at no extra cost.
        def move(index: Any, carry: Any) -> Any:
            particles, log_weights, step_size, acceptance = carry
            log_weights += jnp.where(jnp.isneginf(particles.factor), -jnp.inf, beta_step * particles.factor)
            reached = state.beta + (index + 1) * beta_step
            particles, chance = _move(jax.random.fold_in(move_key, index), target, particles, reached, scale, step_size)
            rate = jnp.mean(chance[pilot], where=jnp.isfinite(log_weights[pilot]))
            step_size = jnp.minimum(step_size * jnp.exp(rate - 0.75), _MAX_STEP_SIZE)
            return particles, log_weights, step_size, acceptance + rate / settings.num_moves

        before = state.particles, jnp.zeros_like(state.particles.factor), state.step_size, state.acceptance
        particles, log_weights, step_size, acceptance = jax.lax.fori_loop(0, settings.num_moves, move, before)
        log_weights = log_weights.reshape(runs, size)
        chosen = jax.vmap(_resample)(jax.random.split(resample_key, runs), log_weights)
        particles = take_sample(particles, (chosen + size * jnp.arange(runs)[:, None]).ravel())
        log_estimates = state.log_estimates + jax.nn.logsumexp(log_weights, axis=1) - math.log(size)
        return AnnealingState(particles, beta, log_estimates, step_size, acceptance, state.stage + 1)

    return jax.lax.while_loop(lambda s: (s.beta < 1) & (s.stage < end), stage, state)


def anneal(key: Key, base: Any, log_factor: Penalty, settings: Annealing) -> AnnealingRun:
    if isinstance(base, Discrete):
        return _enumerate(base, log_factor)
    inputs = key, base, log_factor, settings
    advance = lambda state, begin, end: _advance(*inputs, state, end)
    last = lambda: resumable("annealing", inputs, lambda: _start(*inputs), advance, settings.max_stages)
    run = frozen(lambda: _finish(last(), settings))
    return run if is_outermost() else _differentiable(run, base, log_factor)


def _energy(base: Any, log_factor: Penalty, like: Theta, z: Vector) -> Scalar:
    theta = ravel(like)[1](z)
    return -base.log_prob(theta) - log_factor(theta)


def _differentiable(run: AnnealingRun, base: Any, log_factor: Penalty) -> AnnealingRun:
    energy = eqx.Partial(_energy, base, log_factor, frozen(lambda: take_sample(base.sample(jax.random.key(0), 1), 0)))
    is_good = jnp.isfinite(run.value) & (run.spread <= _MAX_SPREAD) & (run.acceptance >= _LEAST_ACCEPTANCE)
    value, log_weights = with_derivative(
        (run.value, run.log_weights), implicit.log_integral, energy, run.particles[0], run.particles, is_good
    )
    return dataclasses.replace(run, value=value, log_weights=log_weights)


@eqx.filter_jit
def _finish(last: AnnealingState, settings: Annealing) -> AnnealingRun:
    size = settings.num_particles
    estimates, finished = last.log_estimates[_PILOT_RUNS:], ~(last.beta < 1)
    value = jax.nn.logsumexp(estimates) - math.log(settings.num_runs)
    stderr = jnp.exp(estimates - value).std(ddof=1) / math.sqrt(settings.num_runs)
    stderr = jnp.hypot(stderr, 4 * jnp.finfo(value.dtype).eps * value)  # runs can agree to the last digit
    return AnnealingRun(
        jnp.where(finished, value, jnp.nan),
        stderr,
        last.stage,
        last.acceptance / last.stage,
        estimates.std(ddof=1),
        finished,
        last.particles.position[_PILOT_RUNS * size :],
        jnp.repeat(jax.nn.log_softmax(estimates), size) - math.log(size),
    )


@precise_jit
def _enumerate(base: Discrete, log_factor: Penalty) -> AnnealingRun:
    terms = jax.nn.log_softmax(base.logits) + map_samples(lambda t: jnp.asarray(log_factor(t), float), base.atoms)
    value, zero = jax.nn.logsumexp(terms), jnp.zeros((), terms.dtype)
    return AnnealingRun(
        value, zero, jnp.asarray(0), zero + 1, zero, jnp.asarray(True), flatten_samples(base.atoms), terms - value
    )


def check_annealable(base: Any, purpose: str) -> None:
    if not hasattr(base, "sample"):
        raise InputError(
            f"{purpose} needs a proper prior that can be sampled, or a tilt of one, but {type(base).__name__} "
            "is improper or has no `sample`. Use a wide priors.Normal as the base."
        )
