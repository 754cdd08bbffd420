"""How a prior does on new tasks, beside no pooling and complete pooling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jgprior._core.batches import Rows
from jgprior._core.precision import precise_jit
from jgprior._core.trees import flatten, map_parameters
from jgprior._core.types import Key, Scalar, Theta, Vector
from jgprior.inference import Posterior
from jgprior.inference.map import MAP
from jgprior.learning.hyper import Shared
from jgprior.learning.objective import Inner, Setting, Variational, free_energies
from jgprior.learning.tasks import HeldOut
from jgprior.models.base import trait
from jgprior.priors import Normal
from jgprior.priors.families import DiagonalGaussian

BASELINE_SCALES = (0.1, 0.3, 1.0, 3.0)
_SHARED_SCALE = 1000.0
_ADAPTATION_STEPS = 400


class Comparison(NamedTuple):
    """The mean loss per held-out row. Each baseline has the best of four prior scales, which flatters it."""

    learned: Scalar
    no_pooling: Scalar
    """Each task alone, under a centred normal prior; a network's is trained from its `init`."""
    complete_pooling: Scalar
    """One θ for all tasks, fitted to the rows that the prior learned from."""


def query_loss(key: Key, inner: Inner, setting: Setting, local: Any, held_out: HeldOut) -> Scalar:
    def total(arguments: Any) -> Scalar:
        local, support, query = arguments
        draws, log_weights = inner.draws(key, setting, local, support)
        losses = jax.vmap(lambda flat: setting.losses(flat, query))(draws)
        return jnp.sum(-jax.nn.logsumexp(log_weights[:, None] - losses, axis=0), where=query.mask)

    return jax.lax.map(total, (local, *held_out)).sum() / held_out.query.mask.sum()


def _adapted_loss(key: Key, inner: Inner, setting: Setting, held_out: HeldOut) -> Scalar:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, _ADAPTATION_STEPS), b2=0.99)

    def step(index: Any, state: Any) -> Any:
        energy = lambda local: free_energies(
            jax.random.fold_in(key, index), inner, setting, local, held_out.support
        ).sum()
        update, following = optimizer.update(jax.grad(energy)(state[0]), state[1])
        return optax.apply_updates(state[0], update), following

    local = inner.local(key, setting, len(held_out.support))
    if local is not None:
        local = jax.lax.fori_loop(0, _ADAPTATION_STEPS, step, (local, optimizer.init(local)))[0]
    return query_loss(key, inner, setting, local, held_out)


def _loss_at_modes(setting: Setting, scale: Scalar, init: Theta, held_out: HeldOut) -> Scalar:
    """Each task's own fit from `init`, under a centred normal prior."""
    optimizer, start = optax.adam(optax.cosine_decay_schedule(0.03, _ADAPTATION_STEPS)), flatten(init)

    def total(support: Any, query: Any) -> Scalar:
        def step(_: Any, state: Any) -> Any:
            energy = lambda flat: setting.losses(flat, support).sum() + flat @ flat / (2 * scale**2)
            update, following = optimizer.update(jax.grad(energy)(state[0]), state[1])
            return state[0] + update, following

        mode = jax.lax.fori_loop(0, _ADAPTATION_STEPS, step, (start, optimizer.init(start)))[0]
        return setting.losses(mode, query).sum()

    return jax.vmap(total)(*held_out).sum() / held_out.query.mask.sum()


def _pooled_loss(
    key: Key, setting: Setting, scale: Scalar, init: Theta, earlier: Rows, held_out: HeldOut, shared: Shared
) -> Scalar:
    loss_fn, start = setting.loss_fn, init
    prior = Normal(map_parameters(jnp.zeros_like, init), scale)
    if jax.tree.leaves(shared):
        loss_fn, start = lambda both, batch: both[1].into(setting.model).loss(both[0], batch), (init, shared)
        filled = lambda tree, value: map_parameters(lambda leaf: jnp.full_like(leaf, value), tree)
        prior = Normal((filled(init, 0), shared), (filled(init, scale), filled(shared, _SHARED_SCALE)))
    energy = MAP().energy(Posterior(loss_fn, prior, earlier.batch, weights=earlier.weights), start)
    mode = energy.theta(MAP().iterate(key, energy).z)
    total = jax.vmap(lambda task: Rows(task.rows, task.mask).losses(loss_fn, mode).sum())(held_out.query).sum()
    return total / held_out.query.mask.sum()


@precise_jit
def compare(
    key: Key, inner: Inner, setting: Setting, init: Theta, earlier: Rows, held_out: HeldOut, shared: Shared
) -> Comparison:
    """Complete pooling learns the `shared` parameters anew, since its noise must take in the spread between tasks."""
    zero = map_parameters(jnp.zeros_like, init)

    def baselines(scale: Scalar) -> Vector:
        alone = Setting(DiagonalGaussian(zero, scale), setting.model, jnp.ones_like(setting.lam), None, None, init)
        pooled = _pooled_loss(key, setting, scale, init, earlier, held_out, shared)
        separate = _adapted_loss(key, Variational(), alone, held_out)
        if not trait(setting.model, "is_linear"):  # at zero a network has no gradient, so that fit may never leave it
            separate = jnp.fmin(separate, _loss_at_modes(setting, scale, init, held_out))
        return jnp.stack([separate, pooled])

    best = jnp.nanmin(jax.lax.map(baselines, jnp.array(BASELINE_SCALES)), axis=0)
    return Comparison(_adapted_loss(key, inner, setting, held_out), *best)
