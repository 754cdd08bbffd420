"""NumPyro's No-U-Turn sampler, in coordinates whitened by the Laplace fit."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.compiling import CPU_OPTIONS, quick_jit
from jgprior._core.precision import precisely
from jgprior._core.threads import in_threads, on_one_cpu
from jgprior._core.trees import flatten, unflatten_samples
from jgprior._core.types import Key, Progress, Theta, Vector
from jgprior.inference.chains import Diagnostics, Sampler, Samples
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.geometry import MAX_DENSE, Geometry, dense_geometry
from jgprior.inference.map import run
from jgprior.inference.method import strongly_typed
from jgprior.inference.posterior import Posterior
from jgprior.models.base import trait

_MAX_MISFIT = 1000.0
_MAX_CELLS_UNOPTIMISED = 100_000
_COORDINATES = (
    "whitened by the Laplace fit",
    "not whitened: whitening was turned off",
    f"not whitened: theta has more than {MAX_DENSE} parameters",
    "not whitened: the search for the mode did not converge",
    "not whitened: the Hessian at the mode is not positive definite",
    "not whitened: the Laplace fit is far from the posterior",
)


class NUTSDiagnostics(Diagnostics):
    num_gradients: Array
    """Leapfrog steps per chain and draw."""
    step_size: Float[Array, "chains"]
    fallback: Array

    @property
    def whitened(self) -> Array:
        return self.fallback == 0

    @property
    def coordinates(self) -> str:
        """Whether the chains ran whitened, and if not, why."""
        return _COORDINATES[int(self.fallback)]


class NUTSSamples(Samples):
    def summary(self) -> dict[str, Any]:
        return {**super().summary(), "coordinates": self.diagnostics.coordinates}


class _Chain(NamedTuple):
    kernel: Any
    draws: Float[Array, "..."]
    diverging: Array
    num_gradients: Array


class NUTSState(NamedTuple):
    geometry: Geometry
    fallback: Array
    chains: _Chain


class NUTS(Sampler):
    """The No-U-Turn sampler; see `sample_nuts`."""

    num_samples: int = eqx.field(static=True, default=defaults.NUTS.num_samples)
    num_warmup: int = eqx.field(static=True, default=defaults.NUTS.num_warmup)
    num_chains: int = eqx.field(static=True, default=defaults.NUTS.num_chains)
    target_accept: float = eqx.field(static=True, default=defaults.NUTS.target_accept)
    max_tree_depth: int = eqx.field(static=True, default=defaults.NUTS.max_tree_depth)
    whiten: bool = eqx.field(static=True, default=True)
    batch_size = None
    has_uneven_steps: ClassVar[bool] = True
    function_name: ClassVar[str] = "sample_nuts"

    def __check_init__(self) -> None:
        check_counts(4, num_samples=self.num_samples)
        check_counts(0, num_warmup=self.num_warmup)
        check_counts(num_chains=self.num_chains, max_tree_depth=self.max_tree_depth)
        check_range("target_accept", self.target_accept, 0, 1, open_ends=True)

    def chains(self, state: Any) -> Any:
        return (state.chains,)

    @property
    def total_steps(self) -> int:
        return self.num_warmup + self.num_samples

    def _adapter(self) -> tuple[Any, Any]:
        from numpyro.infer.hmc_util import warmup_adapter

        return warmup_adapter(self.num_warmup, target_accept_prob=self.target_accept)

    def _first(self, position: Vector, value: Any, gradient: Vector, key: Key) -> Any:
        """NumPyro's own state, from which checkpoints take their layout."""
        from numpyro.infer.hmc import HMCState

        key, adapter_key, _ = jax.random.split(key, 3)
        adapted = self._adapter()[0]((position,), adapter_key, jnp.ones((), float))
        count, zero, no = jnp.zeros((), int), jnp.zeros(()), jnp.asarray(False)
        return HMCState(count, position, gradient, value, value, None, zero, count, zero, zero, no, adapted, key)

    def _transition(self, potential: Any, state: Any) -> Any:
        from numpyro.infer import hmc_util

        key, momentum_key, tree_key = jax.random.split(state.rng_key, 3)
        adapted, kinetic = state.adapt_state, hmc_util.euclidean_kinetic_energy
        momentum = adapted.mass_matrix_sqrt * jax.random.normal(momentum_key, state.z.shape)
        start = hmc_util.IntegratorState(state.z, momentum, state.potential_energy, state.z_grad)
        leapfrog, settings = (
            hmc_util.velocity_verlet(potential, kinetic)[1],
            (adapted.inverse_mass_matrix, adapted.step_size),
        )
        tree = hmc_util.build_tree(leapfrog, kinetic, start, *settings, tree_key, max_tree_depth=self.max_tree_depth)
        adapt = lambda: self._adapter()[1](
            state.i, tree.sum_accept_probs / tree.num_proposals, (tree.z_proposal,), adapted
        )
        return state._replace(
            i=state.i + 1,
            z=tree.z_proposal,
            z_grad=tree.z_proposal_grad,
            potential_energy=tree.z_proposal_pe,
            num_steps=tree.num_proposals,
            diverging=tree.diverging,
            adapt_state=jax.lax.cond(state.i < self.num_warmup, adapt, lambda: adapted),
            rng_key=key,
        )

    def start(self, key: Key, energy: Energy) -> NUTSState:
        cells = energy.posterior.rows.count * energy.num_parameters
        is_small = trait(energy.posterior.loss_fn, "is_linear") and cells <= _MAX_CELLS_UNOPTIMISED
        return (_start_unoptimised if is_small and on_one_cpu(key, energy) else _start)(self, key, energy)

    @precisely
    def _start(self, key: Key, energy: Energy) -> NUTSState:
        start = flatten(energy.like)
        noise_key, chain_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (max(self.num_chains, 8), len(start)), start.dtype)
        if self.whiten and len(start) <= MAX_DENSE:
            geometry = dense_geometry(key, energy)
            rise = jax.vmap(lambda z: energy(geometry.colour(z)))(noise) - geometry.value
            close = jnp.mean(rise < _MAX_MISFIT * len(start)) >= 0.5
            fallback = jnp.select([~geometry.converged, ~geometry.positive_definite, ~close], [3, 4, 5], 0)
            geometry = geometry.or_identity(fallback == 0, start)
            # Chains start spread out, but not where the posterior is far below the Gaussian.
            jitter = jnp.where(fallback == 0, jnp.where(rise < 2 * len(start) + 10, 1.0, 0.1), 0.3)[:, None]
        else:
            ones, no = jnp.ones_like(start), jnp.asarray(False)
            geometry = Geometry(start, ones, ones, ones[0], no, no)
            fallback, jitter = jnp.asarray(2 if self.whiten else 1), jnp.asarray(0.3)

        def begin(position: Vector, key: Key) -> _Chain:
            kernel = self._first(position, *jax.value_and_grad(lambda z: energy(geometry.colour(z)))(position), key)
            draws = jnp.zeros((self.num_samples, len(start)), start.dtype)
            return _Chain(kernel, draws, jnp.zeros(self.num_samples, bool), jnp.zeros(self.num_samples, jnp.int32))

        positions = (jitter * noise)[: self.num_chains].astype(start.dtype)
        chains = jax.vmap(begin)(positions, jax.random.split(chain_key, self.num_chains))
        return strongly_typed(NUTSState(geometry, fallback, chains))

    def _advance_chain(self, energy: Energy, geometry: Geometry, chain: _Chain, begin: Any, end: Any) -> _Chain:
        transition = lambda kernel: self._transition(lambda noise: energy(geometry.colour(noise)), kernel)

        def step(count: Any, chain: _Chain) -> _Chain:
            kernel, slot = transition(chain.kernel), jnp.maximum(count - self.num_warmup, 0)
            records = kernel.z, kernel.diverging, kernel.num_steps.astype(jnp.int32)
            return _Chain(kernel, *(log.at[slot].set(new) for log, new in zip(chain[1:], records, strict=True)))

        return strongly_typed(jax.lax.fori_loop(begin, end, step, chain))

    @quick_jit(precise=True)
    def _advance_one(self, energy: Energy, state: NUTSState, begin: Any, end: Any, index: Any) -> _Chain:
        return self._advance_chain(
            energy, state.geometry, jax.tree.map(lambda leaf: leaf[index], state.chains), begin, end
        )

    @quick_jit(precise=True)
    def _advance_all(self, energy: Energy, state: NUTSState, begin: Any, end: Any) -> _Chain:
        one = lambda chain: self._advance_chain(energy, state.geometry, chain, begin, end)
        return jax.lax.map(one, state.chains) if self.num_chains == 1 else jax.vmap(one)(state.chains)

    def advance(
        self, energy: Energy, state: NUTSState, begin: Any, end: Any, block: Minibatch | None = None
    ) -> NUTSState:
        if on_one_cpu(energy, state):
            return state._replace(
                chains=in_threads(NUTS._advance_one, self.num_chains, self, energy, state, begin, end)
            )
        return state._replace(chains=self._advance_all(energy, state, begin, end))

    @quick_jit(precise=True)
    def finish(self, energy: Energy, state: NUTSState) -> NUTSSamples:
        geometry, chains = state.geometry, state.chains
        draws = geometry.colour(chains.draws)
        draws = jnp.where(jnp.isfinite(chains.kernel.potential_energy)[:, None, None], draws, jnp.nan)
        diagnostics = NUTSDiagnostics(
            draws, chains.diverging, chains.num_gradients, chains.kernel.adapt_state.step_size, state.fallback
        )
        return NUTSSamples(unflatten_samples(draws.reshape(-1, draws.shape[-1]), energy.like), diagnostics)


_start = quick_jit(NUTS._start)
# It runs once, so on a small table optimising its code takes far longer than it saves.
_start_unoptimised = quick_jit(NUTS._start, options=CPU_OPTIONS | {"xla_backend_optimization_level": 0})


@precisely
def sample_nuts(
    key: Key,
    posterior: Posterior,
    init: Theta,
    *,
    num_samples: int = defaults.NUTS.num_samples,
    num_warmup: int = defaults.NUTS.num_warmup,
    num_chains: int = defaults.NUTS.num_chains,
    target_accept: float = defaults.NUTS.target_accept,
    max_tree_depth: int = defaults.NUTS.max_tree_depth,
    whiten: bool = True,
    devices: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> NUTSSamples:
    """`num_samples` draws from each of `num_chains` chains of NUTS (Hoffman & Gelman 2014).

    `.diagnostics` has `r_hat`, `ess`, `divergences` and `coordinates`; bad ones also warn.

    Args:
        devices: Shard the chains over these, such as `jax.devices()`.
        whiten: Sample in the coordinates of the Laplace fit, which removes correlation and bad scaling. If
            that fit is poor or θ has over 1,000 entries, the chains run unwhitened, and `coordinates` says
            why. Whitened chains all start near one mode, so they cannot reveal a second.
    """
    method = NUTS(num_samples, num_warmup, num_chains, target_accept, max_tree_depth, whiten)
    return run(method, key, posterior, init, progress, devices)
