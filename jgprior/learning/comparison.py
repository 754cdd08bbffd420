"""How a prior does on new tasks, beside no pooling and complete pooling."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from jgprior._core.batches import Rows
from jgprior._core.precision import precise_jit
from jgprior._core.trees import count_parameters, flatten, flatten_samples, map_parameters
from jgprior._core.types import Key, Scalar, Theta, Vector
from jgprior.inference import MAP, VI, Method, Posterior
from jgprior.inference.curvature import MAX_FOR_NEWTON
from jgprior.learning.heads import Head, OfLastLayer
from jgprior.learning.hyper import Shared
from jgprior.learning.inner import NUM_SCORING_DRAWS, Inner, average_loss, free_energies, held_out_loss
from jgprior.learning.setting import Setting
from jgprior.learning.tasks import HeldOut, Tasks
from jgprior.models.base import trait
from jgprior.priors import Normal

BASELINE_SCALES = (0.1, 0.3, 1.0, 3.0)
_SHARED_SCALE = 1000.0
_ADAPTATION_STEPS = 400
_POOLED_ROWS = 4096
"""For one last layer."""


class Comparison(NamedTuple):
    """The mean loss per held-out row. Each baseline has the best of four prior scales, which flatters it."""

    learned: Scalar
    no_pooling: Scalar
    """Each task alone, under a centred normal. A network starts from its `init`, where a `LastLayer`'s body stays."""
    complete_pooling: Scalar
    """One θ for all tasks, fitted to the rows that the prior learned from. New classes are left to chance."""


def _learned_loss(key: Key, inner: Inner, setting: Setting, held_out: HeldOut) -> Scalar:
    """Any state of the inner step is first descended for these tasks."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, _ADAPTATION_STEPS), b2=0.99)

    def step(index: Any, state: Any) -> Any:
        step_key = jax.random.fold_in(key, index)
        energy = lambda local: free_energies(step_key, inner, setting, local, held_out.support).sum()
        update, following = optimizer.update(jax.grad(energy)(state[0]), state[1])
        return optax.apply_updates(state[0], update), following

    local = inner.local(key, setting, len(held_out.support))
    if local is not None:
        local = jax.lax.fori_loop(0, _ADAPTATION_STEPS, step, (local, optimizer.init(local)))[0]
    return held_out_loss(key, inner, setting, local, held_out)


def _mean_loss(setting: Setting, draws: Any, query: Tasks) -> Scalar:
    """From each task's flattened draws."""
    return jax.vmap(lambda draws, task: average_loss(setting, draws, task))(draws, query).sum() / query.mask.sum()


def _separate_loss(key: Key, model: Any, scale: Scalar, init: Theta, held_out: HeldOut) -> Scalar:
    prior = Normal(map_parameters(jnp.zeros_like, init), scale)
    setting = Setting(prior, model, jnp.ones_like(scale), None, None, init)
    methods: list[Method] = []
    if count_parameters(init) <= MAX_FOR_NEWTON:
        methods.append(VI(full_rank=True, num_steps=_ADAPTATION_STEPS))
    if not (methods and trait(model, "is_linear")):  # a Gaussian around a network's mode may predict far worse than it
        methods.append(MAP(max_steps=_ADAPTATION_STEPS, line_search=False))

    def loss_of(method: Method) -> Scalar:
        fit = lambda task: method.fit(key, setting.posterior(task), init)
        draws = lambda task: flatten_samples(fit(task).draws(key, NUM_SCORING_DRAWS))
        if isinstance(method, MAP):
            return _mean_loss(setting, jax.vmap(draws)(held_out.support), held_out.query)
        return _mean_loss(setting, jax.lax.map(draws, held_out.support), held_out.query)  # see `elimination`

    return jnp.nanmin(jnp.stack([loss_of(method) for method in methods]))


def _pooled_loss(
    key: Key, setting: Setting, scale: Scalar, init: Theta, earlier: Rows, query: Tasks, shared: Shared
) -> Scalar:
    loss_fn, start = setting.loss_fn, init
    prior = Normal(map_parameters(jnp.zeros_like, init), scale)
    if jax.tree.leaves(shared):
        loss_fn, start = lambda both, batch: both[1].into(setting.model).loss(both[0], batch), (init, shared)
        filled = lambda tree, value: map_parameters(lambda leaf: jnp.full_like(leaf, value), tree)
        prior = Normal((filled(init, 0), shared), (filled(init, scale), filled(shared, _SHARED_SCALE)))
    mode = flatten(MAP().fit(key, Posterior(loss_fn, prior, earlier.batch, weights=earlier.weights), start).theta)
    for_each_task = jnp.broadcast_to(mode, (len(query), 1, len(mode)))
    return _mean_loss(Setting(prior, loss_fn, setting.lam, None, None, start), for_each_task, query)


@precise_jit
def compare(
    key: Key, inner: Inner, setting: Setting, init: Theta, earlier: Rows, held_out: HeldOut, shared: Shared
) -> Comparison:
    """Complete pooling learns the `shared` parameters anew, since its noise must take in the spread between tasks."""

    def baselines(scale: Scalar) -> Vector:
        pooled = _pooled_loss(key, setting, scale, init, earlier, held_out.query, shared)
        return jnp.stack([_separate_loss(key, setting.model, scale, init, held_out), pooled])

    best = jnp.nanmin(jax.lax.map(baselines, jnp.array(BASELINE_SCALES)), axis=0)
    return Comparison(_learned_loss(key, inner, setting, held_out), *best)


def _pooled_head_loss(key: Key, setting: Setting, earlier: Rows, query: Tasks, learn_noise: bool) -> Scalar:
    """Of one last layer on the learned body."""
    head = Head.of(setting.model, setting.family)
    some = earlier.draw(key, _POOLED_ROWS)
    rows, query = Rows(head.as_rows(some.batch), some.weights), Tasks(jax.vmap(head.as_rows)(query.rows), query.mask)
    own, shared = head.setting(setting.lam, None), Shared.of(head, learn_noise)
    loss_at = lambda scale: _pooled_loss(key, own, scale, head.init(), rows, query, shared)
    return jnp.nanmin(jax.lax.map(loss_at, jnp.array(BASELINE_SCALES)))


@precise_jit
def compare_last_layer(
    key: Key, inner: OfLastLayer, setting: Setting, first: Setting, earlier: Rows, held_out: HeldOut, learn_noise: bool
) -> Comparison:
    """`first` is the setting before any learning."""

    def loss_with(family: Any, model: Any, tilt_weight: Any) -> Scalar:
        return held_out_loss(key, inner, Setting(family, model, setting.lam, tilt_weight, None, None), None, held_out)

    def rescaled(scale: Scalar) -> Any:
        return eqx.tree_at(lambda family: family.log_scale, first.family, first.family.log_scale + jnp.log(10 * scale))

    separate = jax.lax.map(lambda scale: loss_with(rescaled(scale), first.model, None), jnp.array(BASELINE_SCALES))
    if inner.num_classes is None:
        pooled = _pooled_head_loss(key, setting, earlier, held_out.query, learn_noise)
    else:
        counts = jnp.max(held_out.support.rows[1], axis=1, where=held_out.support.mask, initial=1) + 1
        pooled = jnp.average(jnp.log(counts), weights=held_out.query.mask.sum(1))
    return Comparison(loss_with(setting.family, setting.model, setting.tilt_weight), jnp.nanmin(separate), pooled)
