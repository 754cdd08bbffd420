"""Stochastic-gradient MCMC: underdamped Langevin dynamics on minibatches."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import unflatten_samples
from jgprior._core.types import Key, Progress, Scalar, Theta, Vector
from jgprior.inference import curvature
from jgprior.inference.chains import Diagnostics, Sampler, Samples
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.geometry import MAX_DENSE, Geometry, preconditioner
from jgprior.inference.map import run
from jgprior.inference.method import strongly_typed, take_steps
from jgprior.inference.posterior import Posterior

_MAX_HEATING = 1.1
_POWER_ITERATIONS = 10


class SGMCMCDiagnostics(Diagnostics):
    kinetic_temperature: Scalar
    """The mean squared momentum. It is 1 in the exact dynamics; minibatch noise raises it."""

    def problems(self) -> list[str]:
        # The margin covers the Monte Carlo error of the temperature itself.
        if not self.kinetic_temperature > _MAX_HEATING + 4 * math.sqrt(2 / self.chains.size):
            return super().problems()
        return [
            *super().problems(),
            f"Minibatch noise has heated the chains to {self.kinetic_temperature:.2f} times the target "
            "temperature, so the draws are too spread out. Lower step_size, or raise batch_size.",
        ]


class SGMCMCState(NamedTuple):
    geometry: Geometry
    anchor_gradient: Vector
    position: Float[Array, "chains z"]
    momentum: Float[Array, "chains z"]
    draws: Float[Array, "chains draws d"]
    heat: Float[Array, "draws"]
    key: Key


class SGMCMC(Sampler):
    """Langevin dynamics on minibatches; see `sample_sgmcmc`."""

    batch_size: int = eqx.field(static=True, default=defaults.SGMCMC.batch_size)
    num_samples: int = eqx.field(static=True, default=defaults.SGMCMC.num_samples)
    num_warmup: int = eqx.field(static=True, default=defaults.SGMCMC.num_warmup)
    num_chains: int = eqx.field(static=True, default=defaults.SGMCMC.num_chains)
    thinning: int = eqx.field(static=True, default=defaults.SGMCMC.thinning)
    step_size: float = eqx.field(static=True, default=defaults.SGMCMC.step_size)
    function_name: ClassVar[str] = "sample_sgmcmc"

    def __check_init__(self) -> None:
        check_counts(4, num_samples=self.num_samples)
        check_counts(0, num_warmup=self.num_warmup)
        check_counts(batch_size=self.batch_size, num_chains=self.num_chains, thinning=self.thinning)
        check_range("step_size", self.step_size, open_ends=True)

    def chains(self, state: Any) -> Any:
        return state.position, state.momentum, state.draws

    @property
    def total_steps(self) -> int:
        return (self.num_warmup + self.num_samples) * self.thinning

    @precisely
    def start(self, key: Key, energy: Energy) -> SGMCMCState:
        geometry_key, noise_key, key = jax.random.split(key, 3)
        dense = energy.num_parameters <= MAX_DENSE
        geometry = preconditioner(geometry_key, energy, dense=dense)
        centre = geometry.centre
        noise = jax.random.normal(noise_key, (2, self.num_chains, len(centre)), centre.dtype)
        # Unless the whitening is exact, shrink it until the stiffest direction has unit curvature.
        direction, stiffness = noise[1, 0] / jnp.linalg.norm(noise[1, 0]), 1.0
        for _ in range(_POWER_ITERATIONS):
            image = geometry.pull_back(energy.exactly(curvature.hessian_product, centre, geometry.offset(direction)))
            stiffness = jnp.linalg.norm(image)
            direction = image / stiffness
        shrunk = geometry.root * jax.lax.rsqrt(jnp.fmax(stiffness, 1))
        geometry = eqx.tree_at(lambda geometry: geometry.root, geometry, shrunk)
        draws = jnp.zeros((self.num_chains, self.num_samples, energy.num_parameters), centre.dtype)
        gradient = energy.exactly(curvature.value_and_gradient, centre)[1]
        return strongly_typed(SGMCMCState(geometry, gradient, 0.3 * noise[0], noise[1], draws, draws[0, :, 0], key))

    @precise_jit
    def advance(
        self, energy: Energy, state: SGMCMCState, begin: Any, end: Any, block: Minibatch | None = None
    ) -> SGMCMCState:
        geometry, size = state.geometry, self.step_size
        persistence = math.exp(-size)

        def move(position: Vector, momentum: Vector, key: Key, streamed: Minibatch | None) -> tuple[Vector, Vector]:
            row_key, noise_key = jax.random.split(key)
            gradient_of = jax.grad(lambda z: energy(z, energy.draw(row_key, streamed)))
            gradient = gradient_of(geometry.colour(position))
            if geometry.root.ndim == 2:
                # A control variate (Baker et al. 2019): the same rows at the mode cancel most of the noise.
                gradient += state.anchor_gradient - gradient_of(geometry.centre)
            kicked = momentum - size * geometry.pull_back(gradient)
            noise = jax.random.normal(noise_key, position.shape, position.dtype)
            momentum = persistence * kicked + math.sqrt(1 - persistence**2) * noise
            return position + size / 2 * (kicked + momentum), momentum

        def step(index: Any, state: SGMCMCState, streamed: Minibatch | None) -> SGMCMCState:
            keys = jax.random.split(jax.random.fold_in(state.key, index), self.num_chains)
            position, momentum = jax.vmap(move, (0, 0, 0, None))(state.position, state.momentum, keys, streamed)
            slot = jnp.maximum(index // self.thinning - self.num_warmup, 0)
            drawn = geometry.colour(position)[:, : energy.num_parameters]
            heat = state.heat.at[slot].set(jnp.mean(momentum**2))
            return state._replace(
                position=position, momentum=momentum, draws=state.draws.at[:, slot].set(drawn), heat=heat
            )

        return take_steps(step, state, begin, end, block, lambda state: (state.draws, state.heat))

    @precise_jit
    def finish(self, energy: Energy, state: SGMCMCState) -> Samples:
        draws = state.draws
        diagnostics = SGMCMCDiagnostics(draws, ~jnp.isfinite(draws).all(-1), state.heat.mean())
        return Samples(unflatten_samples(draws.reshape(-1, draws.shape[-1]), energy.like), diagnostics)


def sample_sgmcmc(
    key: Key,
    posterior: Posterior,
    init: Theta,
    *,
    batch_size: int = defaults.SGMCMC.batch_size,
    num_samples: int = defaults.SGMCMC.num_samples,
    num_warmup: int = defaults.SGMCMC.num_warmup,
    num_chains: int = defaults.SGMCMC.num_chains,
    thinning: int = defaults.SGMCMC.thinning,
    step_size: float = defaults.SGMCMC.step_size,
    devices: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> Samples:
    """Draws by Langevin dynamics with minibatch gradients, preconditioned by the curvature at the mode.

    A tilt's reference is read in minibatches too. Its auxiliary scalar is sampled with θ, which makes the
    exact tilted posterior the target. There is no accept step, so an error of order `step_size` remains;
    `.diagnostics.kinetic_temperature` measures it.

    Args:
        devices: Shard the chains over these, such as `jax.devices()`.
        num_warmup: Draws to discard. Each draw, kept or not, takes `thinning` steps.
        step_size: In posterior standard deviations.
    """
    method = SGMCMC(batch_size, num_samples, num_warmup, num_chains, thinning, step_size)
    return run(method, key, posterior, init, progress, devices)
