"""Fine-tuning: a pretrained network as the prior."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.checks import as_float, check_counts, check_range
from jgprior._core.trees import count_parameters, split_parameters
from jgprior._core.types import Batch, Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference.method import Checked
from jgprior.models.base import Model, check_model, predicted
from jgprior.priors import Normal
from jgprior.regularizers.tuning import normalised


class _Recipe(NamedTuple):
    trust: Any
    """The candidate's centre, as a share of the source's weights. At 0 it trains from scratch."""
    spread: Any
    """Where its prior's sd starts, as a share of the size of a layer's weights."""
    noise: Any = 0.0
    """Of its starting weights, in the same unit."""
    pace: Any = 1.0
    """Times the learning rate."""
    uses_curvature: Any = 1.0


_RECIPES = (
    _Recipe(1.0, 0.1),
    _Recipe(1.0, 1.0),
    _Recipe(0.7, 0.3),
    _Recipe(0.4, 1.0),
    _Recipe(0.0, 1.0, noise=0.5),
    # For a source of no use: its curvature would mislead, and steps that suit fine-tuning leave a fresh fit unfinished.
    _Recipe(0.0, 3.0, noise=0.15, pace=3.0, uses_curvature=0.0),
)
_NUM_FOLDS = 4
_NUM_AVERAGED = 8
_STRENGTH_RATE = 0.03
_MAX_CURVATURE_ROWS = 512
_CELLS_AT_ONCE = 2**18


class FineTuned(Checked):
    thetas: Thetas
    """Fits to all the rows, to average predictions over. A candidate that earned more weight is repeated."""
    prior: Normal
    """The best candidate's. Its centre is the source's weights times that candidate's trust."""
    trusts: Float[Array, "candidates"]
    shares: Float[Array, "candidates"]
    """Of `thetas`."""
    held_out_losses: Float[Array, "candidates"]
    """Cross-validated. Those rows also set the strengths, so these are a little optimistic."""

    @property
    def source_helps(self) -> bool:
        """Whether any candidate that keeps some of the source beat all that train from scratch."""
        return bool(self.trusts[jnp.nanargmin(self.held_out_losses)] > 0)

    def failure(self) -> str | None:
        if jnp.isfinite(self.held_out_losses).any():
            return None
        return "Every candidate's loss became NaN. Check the data and the labels, and lower learning_rate."

    def problems(self) -> list[str]:
        failed = int((~jnp.isfinite(self.held_out_losses)).sum())
        return [f"{failed} candidates met a NaN and were left out. Lower learning_rate."] if failed else []


@eqx.filter_jit
def fisher_diagonal(key: Key, model: Model, theta: Theta, x: Any, *mask: Any) -> Theta:
    """The mean squared gradient of one row's loss, with labels drawn from the model itself."""
    parameters, rest = split_parameters(theta)
    y = predicted(model, theta, x).sample(key)

    def add(total: Theta, row: Batch) -> tuple[Theta, None]:
        loss = lambda each: model.loss(eqx.combine(each, rest), jax.tree.map(lambda leaf: leaf[None], row)).sum()
        return jax.tree.map(lambda sum_, gradient: sum_ + gradient**2 / len(y), total, jax.grad(loss)(parameters)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), (x, y, *mask))[0]


class _Problem(eqx.Module):
    model: Model
    source: Theta
    rest: Theta
    units: Theta
    """The prior's sd at a spread of 1."""
    data: Batch
    folds: Int[Array, "n"]
    learning_rate: Scalar
    num_steps: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def losses(self, parameters: Theta, rows: Any) -> Float[Array, "rows"]:
        return self.model.loss(eqx.combine(parameters, self.rest), take_rows(self.data, rows))

    def centre(self, trust: Scalar) -> Theta:
        """Vectors shrink to their mean and not to zero, which would switch off a normalising layer."""
        shrunk = lambda leaf: trust * leaf + (1 - trust) * (leaf.mean() if leaf.ndim < 2 else 0)
        return jax.tree.map(lambda leaf: shrunk(leaf).astype(leaf.dtype), self.source)

    def units_for(self, recipe: _Recipe) -> Theta:
        return jax.tree.map(
            lambda unit, leaf: jnp.where(recipe.uses_curvature, unit, _size(leaf)), self.units, self.source
        )

    def start(self, key: Key, recipe: _Recipe) -> Theta:
        noise = optax.tree.random_like(key, self.source)
        fresh = lambda leaf, noise: ((leaf.ndim > 1) * recipe.noise * noise * _size(leaf)).astype(leaf.dtype)
        return optax.tree.add(self.centre(recipe.trust), jax.tree.map(fresh, self.source, noise))


class _Candidate(NamedTuple):
    parameters: Theta
    log_scales: Any
    held_out: Float[Array, "n"]


def _size(leaf: Any) -> Scalar:
    return jnp.maximum(jnp.sqrt(jnp.mean(leaf**2)), 0.01 if leaf.ndim > 1 else 0.1)


def _fit_candidate(key: Key, problem: _Problem, recipe: _Recipe) -> _Candidate:
    """Every fold, and all the rows, in one vmap. They share the layers' spreads, which descend the held-out loss.

    A tighter prior moves a layer toward its centre, so the gradient of that loss in a layer's log scale is its
    gradient times θ − centre.
    """
    spread, units = recipe.spread, problem.units_for(recipe)
    centre, count, fold_indices = problem.centre(recipe.trust), len(problem.folds), jnp.arange(_NUM_FOLDS + 1)
    optimizer = optax.adam(optax.cosine_decay_schedule(recipe.pace * problem.learning_rate, problem.num_steps))

    def fold_step(parameters: Theta, state: Any, fold: Any, rows: Any, log_scales: Any) -> tuple[Theta, Any]:
        kept = problem.folds[rows] != fold
        gradients = jax.grad(lambda each: jnp.sum(problem.losses(each, rows) * kept) / kept.sum().clip(1))(parameters)
        with_prior = lambda gradient, leaf, at, unit, log: (
            gradient + (leaf - at) * jnp.exp(-2 * log) / (count * unit**2)
        )
        gradients = jax.tree.map(with_prior, gradients, parameters, centre, units, log_scales)
        update, state = optimizer.update(optax.tree.cast_like(gradients, parameters), state)
        return optax.apply_updates(parameters, update), state

    def scale_gradients(parameters: Theta, fold: Any, draw: Any) -> Any:
        # The rows are in the order of their folds' turns, so every fourth belongs to this one.
        rows = fold + _NUM_FOLDS * (draw % ((count - fold + _NUM_FOLDS - 1) // _NUM_FOLDS))
        gradients = jax.grad(lambda each: problem.losses(each, rows).mean())(parameters)
        return jax.tree.map(lambda gradient, leaf, at: jnp.vdot(gradient, leaf - at), gradients, parameters, centre)

    def one_round(index: Any, carry: Any) -> Any:
        parameters, states, log_scales, squares = carry

        def step(number: Any, carry: Any) -> Any:
            rows = ((4 * index + number) * problem.batch_size + jnp.arange(problem.batch_size)) % count
            return jax.vmap(fold_step, (0, 0, 0, None, None))(carry[0], carry[1], fold_indices, rows, log_scales)

        parameters, states = jax.lax.fori_loop(0, 4, step, (parameters, states))
        size = min(problem.batch_size, -(-count // _NUM_FOLDS))
        gradients = jax.vmap(scale_gradients, (0, 0, None))(
            jax.tree.map(lambda leaf: leaf[:-1], parameters), fold_indices[:-1], index * size + jnp.arange(size)
        )
        steps, squares = normalised(jax.tree.map(lambda s: s.mean().astype(spread.dtype), gradients), squares, index)
        log_scales = jax.tree.map(lambda log, step: log - _STRENGTH_RATE * step, log_scales, steps)
        return parameters, states, log_scales, squares

    first = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (len(fold_indices), *leaf.shape)), problem.start(key, recipe)
    )
    log_scales = jax.tree.map(lambda _: jnp.log(spread), centre)
    carry = first, jax.vmap(optimizer.init)(first), log_scales, jax.tree.map(jnp.zeros_like, log_scales)
    fits, _, log_scales, _ = jax.lax.fori_loop(0, -(-problem.num_steps // 4), one_round, carry)
    indices = jnp.arange(-(-count // _NUM_FOLDS)) * _NUM_FOLDS

    def held_out(fold: Any) -> Any:
        fit = jax.tree.map(lambda leaf: leaf[fold], fits)
        one = lambda row: problem.losses(fit, row[None])[0]
        return jax.lax.map(one, (indices + fold).clip(max=count - 1), batch_size=problem.batch_size)

    losses = jax.lax.map(held_out, fold_indices[:-1]).T.ravel()[:count]
    return _Candidate(jax.tree.map(lambda leaf: leaf[-1], fits), log_scales, losses)


@eqx.filter_jit
def _fit_candidates(keys: Key, problem: _Problem, recipes: _Recipe) -> _Candidate:
    """Small networks' candidates share a vmap; a large one's take turns, which bounds the memory."""
    at_once = len(keys) if len(keys) * _NUM_FOLDS * count_parameters(problem.source) < _CELLS_AT_ONCE else None
    return jax.lax.map(lambda each: _fit_candidate(each[0], problem, each[1]), (keys, recipes), batch_size=at_once)


def _stacked(losses: np.ndarray) -> list[int]:
    """Candidates, with repeats, whose averaged predictions have the least held-out loss; chosen one at a time."""
    chosen, total = [], np.full(losses.shape[1], -np.inf)
    for _ in range(_NUM_AVERAGED):
        chosen.append(int(np.logaddexp(total, -losses).mean(1).argmax()))
        total = np.logaddexp(total, -losses[chosen[-1]])
    return chosen


def fine_tune(
    key: Key,
    model: Model,
    data: Batch,
    source: Batch | None = None,
    *,
    num_steps: int = 300,
    learning_rate: float = 3e-3,
    batch_size: int = 64,
) -> FineTuned:
    """Fit a pretrained network to few rows, under a normal prior around its weights, `model.init(key)`.

    Six candidates trust the source fully, partly or not at all. Each learns its prior's strength by layer from
    cross-validation within `data`, and the result averages those that predicted best. Use `.thetas` with
    `jg.predict` or `jg.evaluate`; `.prior` is an ordinary one; `.source_helps` says if the source was of use.

    Args:
        source: Rows of the source task. The prior is then tighter where their diagonal Fisher information is high.
    """
    check_model(model, "init", "loss")
    check_counts(num_steps=num_steps, batch_size=batch_size)
    check_range("learning_rate", learning_rate, open_ends=True)
    theta_key, order_key, source_key, label_key, fit_key = jax.random.split(key, 5)
    theta, count = model.init(theta_key), count_rows(data, "data")
    Rows.checked("data", model.loss, data)
    if count < _NUM_FOLDS:
        raise InputError(f"fine_tune cross-validates, so it needs at least {_NUM_FOLDS} rows, but got {count}.")
    parameters, rest = split_parameters(theta)
    units = jax.tree.map(_size, parameters)
    if source is not None:
        Rows.checked("source", model.loss, source)
        rows = np.asarray(jax.random.permutation(source_key, count_rows(source, "source")))[:_MAX_CURVATURE_ROWS]
        x, _, *mask = take_rows(source, rows)
        fisher = fisher_diagonal(label_key, model, theta, x, *mask)
        units = jax.tree.map(lambda unit, f: unit * jnp.sqrt(2 / (1 + f / (f.mean() + 1e-30))), units, fisher)
    shuffled = jax.tree.map(jnp.asarray, take_rows(data, np.asarray(jax.random.permutation(order_key, count))))
    folds, rate = jnp.arange(count) % _NUM_FOLDS, as_float(learning_rate)
    problem = _Problem(model, parameters, rest, units, shuffled, folds, rate, num_steps, min(batch_size, count))
    recipes = _Recipe._make(map(jnp.array, zip(*_RECIPES, strict=True)))
    trusts, candidates = recipes.trust, _fit_candidates(jax.random.split(fit_key, len(_RECIPES)), problem, recipes)
    losses = np.asarray(candidates.held_out, float)
    finite = np.where(np.isfinite(losses).all(1, keepdims=True), losses, 1e30)
    chosen = np.array(_stacked(finite))
    best = int(finite.mean(1).argmin())
    units = problem.units_for(_RECIPES[best])
    scales = jax.tree.map(lambda unit, logs: unit * jnp.exp(jnp.nan_to_num(logs[best])), units, candidates.log_scales)
    return FineTuned(
        eqx.combine(jax.tree.map(lambda leaf: leaf[chosen], candidates.parameters), rest),
        Normal(eqx.combine(problem.centre(trusts[best]), rest), scales),
        trusts,
        jnp.asarray(np.bincount(chosen, minlength=len(trusts)) / len(chosen)),
        jnp.asarray(losses.mean(1)),
    ).reported()
