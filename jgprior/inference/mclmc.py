"""Microcanonical Langevin Monte Carlo (Robnik, De Luca, Silverstein and Seljak 2023), by BlackJAX's kernel.

    dz = u·dt,    du = −(I − uuᵀ)·∇U/(d − 1)·dt + noise,    ‖u‖ = 1

There is no accept step. The bias grows with the squared energy error of a step, so the step size keeps that fixed.
Each chain descends to its own mode, and then learns its own diagonal preconditioner in windows that double.
A θ with more entries than the warm-up has steps goes without one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jgprior import _defaults as defaults
from jgprior._core.batches import take_rows
from jgprior._core.checks import check_counts, check_range
from jgprior._core.compiling import quick_jit
from jgprior._core.loops import counted_loop
from jgprior._core.threads import in_threads, on_one_cpu
from jgprior._core.trees import choose, unflatten_samples
from jgprior._core.types import Key, Progress, Scalar, Theta, Vector
from jgprior.inference import curvature
from jgprior.inference.chains import MAX_R_HAT, MIN_ESS, Diagnostics, Sampler, Samples
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.map import run
from jgprior.inference.method import strongly_typed
from jgprior.inference.posterior import Posterior
from jgprior.inference.starts import MakeInit, first_positions

_LEAST_SIZE = 3
"""The dynamics need a sphere of directions, so a smaller θ is padded with standard normals."""
_DESCENT_RATE = 0.01
_FIRST_STEP = 0.01
_WARMUP_RATE, _LATER_RATE = 0.02, 0.002
"""Of the log step size. It goes on adapting slowly, since a network's chain keeps meeting new curvature."""
_MOST_SHRINKING = 20.0
_DIVERGENT = 1e3
"""Times the target, past which a step is undone."""
_WINDOW_ENDS = (0.1, 0.2, 0.4, 0.8)
_JUDGED_ROWS = 64
_MAX_DIVERGING = 0.02
_MAX_EXCESS = 20.0
_MAX_TYPICAL_R_HAT = 1.5


class MCLMCDiagnostics(Diagnostics):
    """R-hat and ESS are those of the losses of up to 64 training rows, which a network's symmetries leave alone."""

    energy_error: Float[Array, "chains"]
    """The mean squared energy error of a step, per dimension."""
    step_size: Float[Array, "chains"]
    target: float = eqx.field(static=True)
    thinning: int = eqx.field(static=True)
    has_one_mode: bool = eqx.field(static=True)

    @property
    def typical(self) -> tuple[float, float]:
        """R-hat and ESS: the worst row's where there is one mode, and otherwise the median row's."""
        varies = np.ptp(np.asarray(self.chains), axis=(0, 1)) > 0
        if not varies.any():
            return np.inf, 0.0
        r_hat, ess = self.r_hat[varies], self.ess[varies]
        return (r_hat.max(), ess.min()) if self.has_one_mode else (np.median(r_hat), np.median(ess))

    def problems(self) -> list[str]:
        if not np.isfinite(self.chains).all():
            return ["The chains reached NaN or infinity. Check the data and `init`."]
        (r_hat, ess), problems = self.typical, []
        limit = MAX_R_HAT if self.has_one_mode else _MAX_TYPICAL_R_HAT
        if not r_hat <= limit:
            problems.append(
                f"The chains disagree in their predictions: R-hat of the rows' losses is {r_hat:.2f}, above {limit}. "
                "Raise thinning, or run more chains."
            )
        if self.has_one_mode and ess < MIN_ESS:
            problems.append(f"The smallest effective sample size is {ess:.0f}, under {MIN_ESS}. Raise thinning.")
        share = self.divergences / (self.diverging.size * self.thinning)
        if share > _MAX_DIVERGING or not self.energy_error.max() <= _MAX_EXCESS * self.target:
            problems.append(
                f"The energy error reached {self.energy_error.max() / self.target:.1f} times its target, and "
                f"{share:.1%} of the steps diverged, so the draws may be biased. Lower energy_error, or make the "
                "model smooth."
            )
        return problems


class MCLMCSamples(Samples):
    def summary(self) -> dict[str, Any]:
        diagnostics = self.diagnostics
        r_hat, ess = diagnostics.typical
        errors = {"divergences": diagnostics.divergences, "energy_error": diagnostics.energy_error.max()}
        return {"r_hat": r_hat, "ess": ess, **errors}


class _Window(NamedTuple):
    """Sums of the positions since the preconditioner last changed, measured from the first."""

    origin: Vector
    length: Scalar
    total: Vector
    squares: Vector

    @classmethod
    def at(cls, origin: Vector) -> "_Window":
        return cls(origin, jnp.zeros((), origin.dtype), jnp.zeros_like(origin), jnp.zeros_like(origin))

    def added(self, position: Vector) -> "_Window":
        offset = position - self.origin
        return _Window(self.origin, self.length + 1, self.total + offset, self.squares + offset**2)

    @property
    def variances(self) -> Vector:
        return self.squares / self.length - (self.total / self.length) ** 2


class _Walker(NamedTuple):
    kernel: Any
    step_size: Scalar
    variances: Vector
    window: _Window

    def preconditioned(self) -> "_Walker":
        """By the window's variances, with a step that moves no parameter further than before."""
        measured = self.window.variances
        variances = jnp.where(measured > 0, measured, self.variances)
        step_size = self.step_size * jnp.sqrt(jnp.min(self.variances / variances))
        return _Walker(self.kernel, step_size, variances, _Window.at(self.kernel.position))


class MCLMCState(NamedTuple):
    """Of one chain; the method's state has a leading axis of them."""

    walker: _Walker
    draws: Float[Array, "... draws d"]
    diverging: Int[Array, "... draws"]
    energy_error: Float[Array, "... draws"]
    key: Key


def _log_density(energy: Energy) -> Callable[[Vector], Scalar]:
    size = energy.num_parameters
    return lambda z: -energy(z[:size]) - jnp.sum(z[size:] ** 2) / 2


class MCLMC(Sampler):
    """Microcanonical Langevin Monte Carlo; see `sample_mclmc`."""

    num_samples: int = eqx.field(static=True, default=defaults.MCLMC.num_samples)
    num_warmup: int = eqx.field(static=True, default=defaults.MCLMC.num_warmup)
    num_chains: int = eqx.field(static=True, default=defaults.MCLMC.num_chains)
    thinning: int = eqx.field(static=True, default=defaults.MCLMC.thinning)
    energy_error: float = eqx.field(static=True, default=defaults.MCLMC.energy_error)
    descent_steps: int = eqx.field(static=True, default=defaults.MCLMC.descent_steps)
    make_init: MakeInit = None
    batch_size = None
    function_name: ClassVar[str] = "sample_mclmc"

    def __check_init__(self) -> None:
        check_counts(4, num_samples=self.num_samples)
        check_counts(0, num_warmup=self.num_warmup, descent_steps=self.descent_steps)
        check_counts(num_chains=self.num_chains, thinning=self.thinning)
        check_range("energy_error", self.energy_error, open_ends=True)

    def chains(self, state: Any) -> Any:
        return tuple(jax.tree.leaves(state))

    @property
    def total_steps(self) -> int:
        return self.num_warmup + self.num_samples

    def _descend(self, energy: Energy, z: Vector, num_steps: Any) -> Vector:
        optimizer = optax.adam(lambda count: _DESCENT_RATE * jnp.cos(jnp.pi / 2 * count / num_steps) ** 2)

        def step(_: Any, state: Any) -> Any:
            update, following = optimizer.update(jax.grad(lambda z: energy(z))(state[0]), state[1])
            return optax.apply_updates(state[0], update), following

        return counted_loop(0, num_steps, step, (z, optimizer.init(z)))[0]

    def _start_chain(self, energy: Energy, start: tuple[Key, Vector], num_steps: Any) -> MCLMCState:
        from blackjax.mcmc import mclmc

        (key, momentum_key), mode = jax.random.split(start[0]), self._descend(energy, start[1], num_steps)
        z = jnp.pad(mode, (0, max(_LEAST_SIZE - len(mode), 0)))
        kernel = mclmc.init(z, _log_density(energy), momentum_key)
        kernel = kernel._replace(momentum=kernel.momentum.astype(z.dtype))
        walker = _Walker(kernel, jnp.asarray(_FIRST_STEP, z.dtype), jnp.ones_like(z), _Window.at(z))
        draws = jnp.zeros((self.num_samples, len(mode)), z.dtype)
        return strongly_typed(MCLMCState(walker, draws, jnp.zeros(self.num_samples, jnp.int32), draws[:, 0], key))

    def start(self, key: Key, energy: Energy) -> MCLMCState:
        init_keys, keys = jax.random.split(key, (2, self.num_chains))
        positions = first_positions(self.make_init, init_keys, energy.like)
        any_length = dataclasses.replace(self, descent_steps=0)  # so that one program serves them all
        return any_length._each_chain(MCLMC._start_chain, energy, (keys, positions), jnp.asarray(self.descent_steps))

    def _step(self, energy: Energy, walker: _Walker, key: Key, rate: Scalar) -> tuple[_Walker, Any]:
        """And its squared energy error per dimension, which is infinite if it diverged."""
        from blackjax.mcmc import mclmc

        before, size = walker.kernel, len(walker.variances)
        after, info = mclmc.build_kernel()(
            key, before, _log_density(energy), walker.variances, size**0.5, walker.step_size
        )
        # An error that rounding explains would otherwise drive the step size to zero.
        rounding = curvature.resolution(before.logdensity) / 4
        error = jnp.maximum(jnp.abs(info.energy_change) - rounding, 0) ** 2 / size
        error = jnp.where(info.nonans & (error < _DIVERGENT * self.energy_error), error, jnp.inf)
        kernel = choose(jnp.isinf(error), before._replace(momentum=-before.momentum), after)
        kernel = jax.tree.map(lambda new, old: new.astype(old.dtype), kernel, before)
        growth = rate * jnp.maximum(1 - error / self.energy_error, -_MOST_SHRINKING)
        step_size = (walker.step_size * jnp.exp(growth)).astype(walker.step_size.dtype)
        return _Walker(kernel, step_size, walker.variances, walker.window.added(kernel.position)), error

    def _advance_chain(self, energy: Energy, chain: MCLMCState, begin: Any, end: Any) -> MCLMCState:
        window_ends = np.floor(np.multiply(_WINDOW_ENDS, self.num_warmup)).astype(np.int32)
        if energy.num_parameters > self.num_warmup * self.thinning:  # so short a path gives mostly noise
            window_ends = window_ends[:0]

        def draw(index: Any, chain: MCLMCState) -> MCLMCState:
            rate = jnp.where(index < self.num_warmup, _WARMUP_RATE, _LATER_RATE)
            keys = jax.random.split(jax.random.fold_in(chain.key, index), self.thinning)
            walker, errors = jax.lax.scan(lambda walker, key: self._step(energy, walker, key, rate), chain.walker, keys)
            walker = choose(jnp.any(index + 1 == window_ends), walker.preconditioned(), walker)
            diverged, slot = jnp.isinf(errors), jnp.maximum(index - self.num_warmup, 0)
            return MCLMCState(
                walker,
                chain.draws.at[slot].set(walker.kernel.position[: energy.num_parameters]),
                chain.diverging.at[slot].set(diverged.sum(dtype=jnp.int32)),
                chain.energy_error.at[slot].set(jnp.where(diverged, 0, errors).mean().astype(chain.draws.dtype)),
                chain.key,
            )

        return strongly_typed(jax.lax.fori_loop(begin, end, draw, chain))

    def advance(
        self, energy: Energy, state: MCLMCState, begin: Any, end: Any, block: Minibatch | None = None
    ) -> MCLMCState:
        return self._each_chain(MCLMC._advance_chain, energy, state, begin, end)

    def _each_chain(self, function: Callable[..., MCLMCState], energy: Energy, chains: Any, *shared: Any) -> MCLMCState:
        """A CPU's cores each take a chain; anywhere else they are vmapped."""
        if on_one_cpu(energy, chains):
            return in_threads(_one_chain, self.num_chains, function, self, energy, chains, shared)
        return _all_chains(function, self, energy, chains, shared)

    @quick_jit(precise=True)
    def finish(self, energy: Energy, state: MCLMCState) -> MCLMCSamples:
        posterior, draws = energy.posterior, state.draws
        count = min(posterior.rows.count, _JUDGED_ROWS)
        rows = take_rows(posterior.rows, np.arange(count) * posterior.rows.count // count)
        draws = jnp.where(jnp.isfinite(state.walker.kernel.logdensity)[:, None, None], draws, jnp.nan)
        flat = draws.reshape(-1, draws.shape[-1])
        losses = jax.lax.map(lambda z: rows.losses(posterior.loss_fn, energy.theta(z)).reshape(count, -1).sum(1), flat)
        diagnostics = MCLMCDiagnostics(
            losses.reshape(*draws.shape[:2], count),
            state.diverging,
            state.energy_error.mean(1),
            state.walker.step_size,
            self.energy_error,
            self.thinning,
            posterior.has_one_mode,
        )
        return MCLMCSamples(unflatten_samples(flat, energy.like), diagnostics)


@quick_jit(precise=True)
def _one_chain(function: Any, method: MCLMC, energy: Energy, chains: Any, shared: Any, index: Any) -> MCLMCState:
    return function(method, energy, take_rows(chains, index), *shared)


@quick_jit(precise=True)
def _all_chains(function: Any, method: MCLMC, energy: Energy, chains: Any, shared: Any) -> MCLMCState:
    return jax.vmap(lambda chain: function(method, energy, chain, *shared))(chains)


def sample_mclmc(
    key: Key,
    posterior: Posterior,
    init: Theta,
    *,
    num_samples: int = defaults.MCLMC.num_samples,
    num_warmup: int = defaults.MCLMC.num_warmup,
    num_chains: int = defaults.MCLMC.num_chains,
    thinning: int = defaults.MCLMC.thinning,
    energy_error: float = defaults.MCLMC.energy_error,
    descent_steps: int = defaults.MCLMC.descent_steps,
    make_init: Callable[[Key], Theta] | None = None,
    devices: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> MCLMCSamples:
    """`num_samples` draws from each of `num_chains` chains of microcanonical Langevin dynamics, for networks.

    It tunes itself, and reads all the rows twice in each step. A network's chains stay near different modes, so
    `.diagnostics` judges their predictions and the energy error; bad ones warn.

    Args:
        num_warmup: Draws to discard. Each draw, kept or not, takes `thinning` steps.
        energy_error: The target for a step's squared energy error, per dimension. Lower is slower and less biased.
        descent_steps: Of Adam, by which each chain first finds a mode.
        make_init: Draws a start from a key, as in `fit_ensemble`. By default they are perturbations of `init`.
        devices: Shard the chains over these, such as `jax.devices()`.
    """
    method = MCLMC(num_samples, num_warmup, num_chains, thinning, energy_error, descent_steps, make_init)
    return run(method, key, posterior, init, progress, devices)
