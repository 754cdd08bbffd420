"""A script's training loop around a method's own steps: epochs, a history, and early stopping.

Epoch e reads the rows in the order `jax.random.permutation(fold_in(key, e), n)`, and its last batch is filled from the
start of that order. A round is `eval_every` steps and then an evaluation; this method's own steps are its rounds.
"""

import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jgprior._core.batches import Rows, take_rows
from jgprior._core.loops import counted_loop
from jgprior._core.trees import choose, flatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.method import Fit, Method, strongly_typed
from jgprior.inference.posterior import Posterior
from jgprior.inference.prediction import row_losses
from jgprior.priors.tilted import tilts
from jgprior.regularizers import RunningGap, RunningVariance
from jgprior.regularizers.forms import GapForm, weighted_mean

COLUMNS = ("train_loss", "validation_loss", "jensen_gap")
_VALIDATION_DRAWS = 8
_FIRST_MASS = 32.0
"""The rows that a group's mean loss at the start counts for."""


class Record(NamedTuple):
    """Of the evaluations so far."""

    history: Float[Array, "... rounds 3"]
    rounds: Int[Array, "..."]
    best: Int[Array, "..."]
    """The round of the least validation loss."""
    least: Float[Array, "..."]


class TrainingState(NamedTuple):
    inner: Any
    kept: Any
    """With `patience`, the inner state after the best round."""
    record: Record
    orders: Int[Array, "... epochs n"] | None
    """Of the epochs that this round touches."""
    groups: Any
    """The running penalty's state."""
    key: Key


class TrainedFit(Fit):
    fit: Fit
    record: Record
    steps: Int[Array, "..."]
    kept_step: Int[Array, "..."]
    is_finite: Array

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.fit.draws(key, num_samples)

    def failure(self) -> str | None:
        return None if self.is_finite else "Training reached NaN or infinity. Lower learning_rate, and check the data."

    def summary(self) -> dict[str, Any]:
        return {"steps": self.steps, "kept_step": self.kept_step}


class _AcrossGroups(NamedTuple):
    """A tilt across groups, as the weights that the running penalty gives a minibatch's rows."""

    penalty: Any
    ids: Int[Array, "n"]
    weights: Float[Array, "n"]
    """Of each row within its group; their mean there is 1."""
    scale: Scalar

    @classmethod
    def of(cls, energy: Energy) -> "_AcrossGroups | None":
        tilt, rows = energy.batch_tilt, energy.posterior.rows
        if tilt is None or not tilt.regularizer.is_across_groups:
            return None
        form, ids, count = tilt.regularizer.form, tilt.regularizer.groups.ids, tilt.regularizer.groups.count
        weight = tilt.strength / (energy.posterior.lam * rows.total_weight)
        penalty = RunningGap(form.lam, weight, count) if isinstance(form, GapForm) else RunningVariance(weight, count)
        weights = jnp.ones(rows.count) if rows.weights is None else rows.weights
        means = (jnp.bincount(ids, weights, length=count) / jnp.bincount(ids, length=count))[ids]
        return cls(penalty, ids, weights / jnp.where(means > 0, means, 1), jnp.asarray(rows.total_weight / rows.count))

    def noted(self, state: Any, losses: Float[Array, "batch"], indices: Any) -> Any:
        state = self.penalty(losses, state, groups=self.ids[indices], weights=self.weights[indices])[1]
        return self.penalty.update(state)[0]

    def weights_of(self, state: Any, indices: Any) -> Float[Array, "batch"]:
        total = lambda losses: self.penalty(losses, state, groups=self.ids[indices])[0] @ self.weights[indices]
        return self.scale * jax.grad(total)(jnp.zeros(len(indices)))


class Training(Method):
    """`inner` is a MAP, an ensemble or VI with an optimizer. Its history stands for a check of convergence."""

    inner: Any
    eval_every: int = eqx.field(static=True)
    shuffles: bool = eqx.field(static=True, default=False)
    """Go through the rows in epochs. Otherwise each batch is drawn with replacement."""
    validation: Rows | None = None
    patience: int | None = eqx.field(static=True, default=None)
    tilts_batch: bool = eqx.field(static=True, default=False)
    """The prior's outermost tilt is by J or the variance on the training rows, and is to be taken on each minibatch."""
    needs_proper_posterior: ClassVar[bool] = False

    @property
    def batch_size(self) -> int | None:
        return self.inner.batch_size

    @property
    def total_steps(self) -> int:
        return -(-self.inner.total_steps // self.eval_every)

    def chains(self, state: TrainingState) -> Any:
        return self.inner.chains(state.inner)

    def _has_batches(self, num_rows: int) -> bool:
        return self.batch_size is not None and self.batch_size < num_rows

    def energy(self, posterior: Posterior, init: Theta) -> Energy:
        if not (self.tilts_batch and self._has_batches(posterior.rows.count)):
            return Energy(posterior, init, self.batch_size)
        tilt = tilts(posterior.prior)[0]
        return Energy(eqx.tree_at(lambda each: each.prior, posterior, tilt.base), init, self.batch_size, None, tilt)

    def _steps_an_epoch(self, num_rows: int) -> int:
        return -(-num_rows // (self.batch_size or num_rows))

    @eqx.filter_jit
    def start(self, key: Key, energy: Energy) -> TrainingState:
        rows, orders, groups = energy.posterior.rows, None, None
        if self.shuffles and self._has_batches(rows.count):
            steps = self._steps_an_epoch(rows.count)
            latest_start = steps - math.gcd(steps, self.eval_every)
            orders = jnp.zeros(((latest_start + self.eval_every - 1) // steps + 1, rows.count), jnp.int32)
        across = _AcrossGroups.of(energy)
        if across is not None:
            groups = across.noted(
                across.penalty.init(), rows.losses(energy.posterior.loss_fn, energy.like), slice(None)
            )
            groups = groups._replace(masses=jnp.minimum(groups.masses, _FIRST_MASS))
        inner, zero = self.inner.start(jax.random.fold_in(key, 2**31 - 1), energy), jnp.zeros((), jnp.int32)
        record = Record(jnp.full((self.total_steps, len(COLUMNS)), jnp.nan), zero, zero - 1, jnp.asarray(jnp.inf))
        return strongly_typed(TrainingState(inner, inner if self.patience else None, record, orders, groups, key))

    def has_stopped(self, record: Record) -> Any:
        return (record.rounds - 1 - record.best >= self.patience) if self.patience else record.rounds < 0

    def _with_orders(self, state: TrainingState, count: Any) -> TrainingState:
        if state.orders is None:
            return state
        num_epochs, num_rows = state.orders.shape
        first_of = lambda count: count * self.eval_every // self._steps_an_epoch(num_rows)
        order = lambda epoch: jax.random.permutation(jax.random.fold_in(state.key, epoch), num_rows).astype(jnp.int32)
        fresh = lambda: jax.lax.map(order, first_of(count) + jnp.arange(num_epochs))
        return state._replace(orders=jax.lax.cond(first_of(count) != first_of(count - 1), fresh, lambda: state.orders))

    def _indices(self, state: TrainingState, num_rows: int, begin: Any, index: Any) -> Int[Array, "batch"]:
        size: Any = self.batch_size
        if state.orders is None:
            return jax.random.randint(jax.random.fold_in(state.key, index), (size,), 0, num_rows)
        steps = self._steps_an_epoch(num_rows)
        return state.orders[index // steps - begin // steps, (index % steps * size + jnp.arange(size)) % num_rows]

    def _descend(self, energy: Energy, state: TrainingState, begin: Any, end: Any) -> tuple[TrainingState, Any]:
        """And the means of the batches' losses and of their J."""
        data, across = energy.posterior.rows, _AcrossGroups.of(energy)
        tilt = next(iter(tilts(energy.posterior.prior)), None) if energy.batch_tilt is None else energy.batch_tilt
        gap = GapForm(getattr(getattr(tilt, "regularizer", None), "lam", energy.posterior.lam))

        def step(index: Any, carry: Any) -> Any:
            inner, groups, totals = carry
            references = energy.draw(jax.random.fold_in(jax.random.fold_in(state.key, index), 1))
            indices = self._indices(state, data.count, begin, index) if self._has_batches(data.count) else slice(None)
            rows = take_rows(data, indices)
            weighted = rows if across is None else Rows(rows.batch, across.weights_of(groups, indices))
            inner, losses = self.inner.step(energy, inner, index, references and (weighted, *references[1:]))
            losses = losses.reshape(-1, rows.count)
            value = jax.vmap(gap.value, (0, None))(losses, rows.weights).mean()
            if across is not None:
                groups = across.noted(groups, losses.mean(0), indices)
                value = gap.value(groups.means, groups.shares > 0)
            return inner, groups, totals + jnp.stack([weighted_mean(losses.mean(0), rows.weights), value])

        inner, groups, totals = counted_loop(
            begin, end, step, (state.inner, state.groups, jnp.zeros(2)), self.eval_every
        )
        return state._replace(inner=inner, groups=groups), totals / (end - begin)

    def _validation_loss(self, energy: Energy, state: TrainingState) -> Scalar:
        if self.validation is None:
            return jnp.asarray(jnp.nan)
        thetas = self.inner.snapshot(energy, state.inner).draws(state.key, _VALIDATION_DRAWS)
        return weighted_mean(row_losses(energy.posterior.loss_fn, thetas, self.validation)[0], self.validation.weights)

    @eqx.filter_jit
    def advance(
        self, energy: Energy, state: TrainingState, begin: Any, end: Any, block: Minibatch | None = None
    ) -> TrainingState:
        def one_round(count: Any, state: TrainingState) -> TrainingState:
            first = count * self.eval_every
            last = jnp.minimum(first + self.eval_every, self.inner.total_steps)
            state, (train_loss, gap) = self._descend(energy, self._with_orders(state, count), first, last)
            before, loss = state.record, self._validation_loss(energy, state)
            # In a vmap a trial that has stopped goes on with the others, but nothing more of it is kept.
            is_running = ~self.has_stopped(before)
            is_best = is_running & (loss < before.least)
            row = jnp.where(is_running, jnp.stack([train_loss, loss, gap]), jnp.nan)
            best, least = choose(is_best, (before.rounds, loss), (before.best, before.least))
            record = Record(before.history.at[count].set(row), before.rounds + is_running, best, least)
            return state._replace(
                record=record, kept=choose(is_best, state.inner, state.kept) if self.patience else None
            )

        return strongly_typed(jax.lax.fori_loop(begin, end, one_round, state))

    def step_after(self, rounds: Any) -> Any:
        return (np if isinstance(rounds, np.ndarray) else jnp).minimum(rounds * self.eval_every, self.inner.total_steps)

    @eqx.filter_jit
    def finish(self, energy: Energy, state: TrainingState) -> TrainedFit:
        fit, record = self.inner.snapshot(energy, state.kept if self.patience else state.inner), state.record
        kept = record.best + 1 if self.patience else record.rounds
        is_finite = jnp.isfinite(flatten_samples(fit.draws(state.key, 1))).all() & (kept > 0)
        return TrainedFit(fit, record, self.step_after(record.rounds), self.step_after(kept), is_finite)
