"""J and the variance inside a training loop, with what they need of earlier steps carried as state."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jgprior._core.checks import as_float, check_counts, check_range, checked_mask, checked_scalar, is_concrete
from jgprior._core.trees import choose
from jgprior._core.types import Number, Scalar
from jgprior.errors import InputError
from jgprior.regularizers._grouping import checked_ids
from jgprior.regularizers._weighting import at_least_float32
from jgprior.regularizers.forms import Form, GapForm, Summary, VarianceForm, weighted_mean
from jgprior.regularizers.running_groups import LEAST_SPREAD, GroupState, reweighted

_SPREAD_DECAY = 0.95
_DECAY_OF_GROUPS, _ROWS_OF_A_GROUP = 0.998, 500.0
"""Enough rows make a mean precise, and any more only make it late."""
Schedule = Callable[[Any], Any]


class _Seen(NamedTuple):
    """The microbatches since the last update. The last two fields are means over their examples."""

    weight: Scalar
    summary: Summary
    squared_gradient: Scalar
    """Under the summary's c."""
    negative_share: Scalar


class RunningState(NamedTuple):
    """Carry it beside the optimizer's state, never inside the parameters."""

    auxiliary: Scalar
    spread: Scalar
    started: Bool[Array, ""]
    seen: _Seen


class ScheduledState(NamedTuple):
    """Under a weight that follows a schedule."""

    num_updates: Int[Array, ""]
    inner: RunningState | GroupState


State = RunningState | GroupState | ScheduledState


class Monitor(eqx.Module):
    """Over all microbatches and devices of one step. It unpacks as `value, negative_share, weight`."""

    value: Float[Array, "..."]
    """J, or the variance."""
    negative_share: Float[Array, "..."]
    """The share of examples whose loss the step pushes up, not down."""
    weight: Float[Array, "..."]
    """The weight that was used; it moves under a schedule or `self_scaling`."""
    effective_share: Float[Array, "..."]
    """The share of examples or groups that effectively carry J's weights exp(−λℓ). Keep that of examples over 0.2."""
    group_losses: Float[Array, "... groups"] | None = None
    """Each group's running mean, from which the step took its weights; NaN until the group has been seen."""
    group_weights: Float[Array, "... groups"] | None = None
    """Each group's weight in the gradient. They sum to one."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.negative_share, self.weight))


class _Running(eqx.Module):
    form: Form
    weight: Scalar
    schedule: Schedule | None = eqx.field(static=True)
    num_groups: int | None = eqx.field(static=True)
    self_scaling: bool = eqx.field(static=True)
    decay: float = eqx.field(static=True)
    memory: float = eqx.field(static=True)
    axis_name: Hashable | None = eqx.field(static=True)

    def __init__(
        self,
        form: Form,
        weight: Number | Schedule,
        num_groups: int | None,
        self_scaling: bool,
        decay: float | None,
        axis_name: Hashable | None,
    ) -> None:
        self.memory = _ROWS_OF_A_GROUP if decay is None else np.inf
        if decay is None:
            decay = 0.0 if num_groups is None else _DECAY_OF_GROUPS
        if not 0 <= decay < 1:
            raise InputError(f"`decay` must be at least 0 and below 1, but got {decay}.")
        if num_groups is not None:
            check_counts(2, num_groups=num_groups)
        self.schedule, self.weight = (weight, as_float(1.0)) if callable(weight) else (None, as_float(weight))
        self.form, self.num_groups, self.self_scaling = form, num_groups, self_scaling
        self.decay, self.axis_name = decay, axis_name

    __hash__ = object.__hash__

    def init(self) -> Any:
        """The state before the first step, which takes what it needs from its own examples."""
        zero = lambda: jnp.zeros(())  # separate buffers, so that the state can be donated
        seen = _Seen(zero(), Summary(zero(), zero()), zero(), zero())
        state: Any = RunningState(zero(), zero(), jnp.asarray(False), seen)
        if self.num_groups is not None:
            state = GroupState.empty(self.num_groups)
        return state if self.schedule is None else ScheduledState(jnp.zeros((), jnp.int32), state)

    def _unwrapped(self, state: State) -> tuple[Any, Scalar]:
        """The state without any count of steps, and this step's weight."""
        inner = state.inner if isinstance(state, ScheduledState) else state
        num_groups = len(inner.means) if isinstance(inner, GroupState) else None
        if num_groups != self.num_groups or isinstance(state, ScheduledState) != (self.schedule is not None):
            raise InputError("This state is another penalty's. Start from this one's `init()`.")
        if self.schedule is None:
            return inner, self.weight
        return inner, self.weight * self.schedule(state[0])

    def __call__(
        self,
        losses: ArrayLike,
        state: State,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> tuple[Float[Array, "..."], Any]:
        """Each loss plus its share of the penalty, and the state with this microbatch noted.

        Average, accumulate and reduce the result exactly as you would `losses`, with the same `weights`.
        It is in at least float32, and zero where `where` is false; those losses may be NaN.

        Args:
            groups: Under `num_groups`: the id of each loss, or of each row of losses.
        """
        if (groups is None) != (self.num_groups is None):
            raise InputError(
                "Across groups, give the penalty `num_groups` and each call `groups`. Give both, or neither."
            )
        (losses, weights), (inner, weight) = _masked(losses, weights, where), self._unwrapped(state)
        if groups is None:
            penalised, inner = self._of_examples(losses, weights, inner, weight)
        else:
            ids = _ids_of(groups, self.num_groups, losses.shape, weights)
            inner = inner.noting(losses, weights, ids, self.axis_name)
            penalised = reweighted(losses, ids, inner.weighing(self.form, weight, self.self_scaling))
        penalised = penalised if weights is None else jnp.where(weights != 0, penalised, 0)
        return penalised, state._replace(inner=inner) if isinstance(state, ScheduledState) else inner

    def update(self, state: State) -> tuple[Any, Monitor]:
        """Call once per optimizer step, after its last microbatch. A step with NaN is reported and not learned."""
        inner, weight = self._unwrapped(state)
        inner, monitor = (self._update_examples if self.num_groups is None else self._update_groups)(inner, weight)
        return ScheduledState(state.num_updates + 1, inner) if isinstance(state, ScheduledState) else inner, monitor

    def _update_groups(self, state: GroupState, weight: Scalar) -> tuple[GroupState, Monitor]:
        used = state.weighing(self.form, weight, self.self_scaling)
        figures = used.penalty + 0 * used.offset, state.negative_share(used), used.weight, used.effective_share
        return state.updated(self.decay, self.memory), Monitor(
            *figures, jnp.where(used.shares > 0, used.means, jnp.nan), used.weights
        )

    def _of_examples(self, losses: Any, weights: Any, state: RunningState, weight: Scalar) -> tuple[Any, RunningState]:
        frozen, dtype = jax.lax.stop_gradient(losses), state.auxiliary.dtype
        total = jnp.asarray(losses.size if weights is None else weights.sum(), dtype)
        current = self.form.summarise(frozen, weights)
        terms = lambda losses, auxiliary: self.form.terms(losses, auxiliary.astype(losses.dtype), weights)
        gradients_under = lambda auxiliary: jax.grad(lambda losses: terms(losses, auxiliary).sum())(frozen)
        current_square = weighted_mean(gradients_under(current.auxiliary) ** 2, weights)
        totals, parts, squares = self._beside(tuple(state.seen[:3]), (total, current, current_square))
        summary = self.form.merge(parts, totals)
        squared_gradient = weighted_mean(self.form.moved(squares, parts.auxiliary, summary.auxiliary), totals)
        auxiliary, used_square = self._auxiliary(state, summary, squared_gradient)
        gradients, weight = gradients_under(auxiliary), self._scaled(weight, state, used_square).astype(losses.dtype)
        pooled = lambda old, new: weighted_mean(self._beside(old, weighted_mean(new, weights)), totals)
        negative_share = pooled(state.seen.negative_share, (1 + weight * gradients < 0).astype(dtype))
        penalised = losses + weight * terms(losses, auxiliary)
        seen = jax.lax.stop_gradient(_Seen(totals.sum(), summary, squared_gradient, negative_share))
        return penalised, state._replace(seen=seen)

    def _update_examples(self, state: RunningState, weight: Scalar) -> tuple[RunningState, Monitor]:
        seen, kept = state.seen, jnp.where(state.started, self.decay, 0).astype(state.auxiliary.dtype)
        used_square = self._auxiliary(state, seen.summary, seen.squared_gradient)[1]
        weight, effective_share = (
            self._scaled(weight, state, used_square),
            self.form.effective_share(seen.squared_gradient),
        )
        monitor = Monitor(seen.summary.value, seen.negative_share, weight, effective_share)
        nothing_seen = jax.tree.map(jnp.zeros_like, seen)
        auxiliary = kept * state.auxiliary + (1 - kept) * seen.summary.auxiliary
        # The spread falls slowly and rises at once, so that one easy batch cannot inflate the weight.
        spread = jnp.fmax(_SPREAD_DECAY * state.spread, jnp.nan_to_num(jnp.sqrt(used_square), posinf=0))
        following = RunningState(auxiliary, spread, jnp.asarray(True), nothing_seen)
        return choose(
            (seen.weight > 0) & jnp.isfinite(auxiliary), following, state._replace(seen=nothing_seen)
        ), monitor

    def _auxiliary(self, state: RunningState, summary: Summary, squared_gradient: Scalar) -> tuple[Scalar, Scalar]:
        """The c to use on the step's examples so far, and their mean squared gradient under it."""
        best = summary.auxiliary
        tethered = self.form.tethered(state.auxiliary, best, jnp.maximum(squared_gradient, state.spread**2))
        auxiliary = jax.lax.stop_gradient(jnp.where(state.started, tethered, best))
        return auxiliary, self.form.moved(squared_gradient, best, auxiliary)

    def _scaled(self, weight: Scalar, state: RunningState, squared_gradient: Scalar) -> Scalar:
        if not self.self_scaling:
            return weight
        return weight / jnp.maximum(jnp.where(state.started, state.spread, jnp.sqrt(squared_gradient)), LEAST_SPREAD)

    def _beside(self, earlier: Any, current: Any) -> Any:
        """Each scalar of `earlier`, followed by every device's counterpart."""

        def joined(old: Scalar, new: Scalar) -> Float[Array, "parts"]:
            if self.axis_name is not None:  # unlike all_gather, a sum is known to be equal on all devices
                here = jnp.arange(jax.lax.axis_size(self.axis_name)) == jax.lax.axis_index(self.axis_name)
                new = jax.lax.psum(jnp.where(here, new, 0), self.axis_name)
            return jnp.append(old, new.astype(old.dtype))

        return jax.tree.map(joined, earlier, current)


def _masked(losses: ArrayLike, weights: Any, where: Any) -> tuple[Float[Array, "..."], Any]:
    losses = at_least_float32(losses)
    if losses.ndim == 0:
        raise InputError("`losses` needs one loss per example, but is one number. Do not average it.")
    for name, given in (("weights", weights), ("where", where)):
        if given is not None and np.shape(given) != losses.shape:
            raise InputError(f"`{name}` must have the shape of `losses`, {losses.shape}, but has {np.shape(given)}.")
    if weights is None and where is None:
        return losses, None
    mask = True if where is None else checked_mask("where", where)
    weights = jnp.where(mask, 1 if weights is None else weights, 0).astype(losses.dtype)
    check_range("weights", weights)
    return jnp.where(weights != 0, losses, 0), jax.lax.stop_gradient(weights)


def _ids_of(groups: Any, num_groups: int | None, shape: tuple[int, ...], weights: Any) -> Int[Array, "..."]:
    if np.shape(groups) not in (shape, shape[:1]):
        raise InputError(f"`groups` must have shape {shape[:1]}, or that of `losses`, but has {np.shape(groups)}.")
    groups = groups if isinstance(groups, jax.Array) else np.asarray(groups)
    groups = groups.reshape(groups.shape + (1,) * (len(shape) - groups.ndim))
    return jnp.broadcast_to(checked_ids(groups, num_groups, True if weights is None else weights != 0), shape)


def _check_negative_weight(weight: Any, lam: Any, self_scaling: bool) -> None:
    if self_scaling:
        raise InputError("A negative `weight` cannot be self-scaling, which could take it past −1/lam.")
    if np.less(lam, 0):
        raise InputError("With a negative `lam`, a negative `weight` would reward raising the highest loss. Flip one.")
    if np.multiply(weight, lam) < -1 - 1e-6:
        raise InputError(
            f"`weight` must be at least −1/lam = {-1 / lam:g}, but got {weight:g}: below that, the objective "
            "would reward raising some losses."
        )


class RunningGap(_Running):
    """Turns per-example losses into ones whose mean is L + weight·J(λ), however the batch is split.

    Each loss gets the term weight·h(−λℓ − c), with h(u) = exp(u) − 1 − u. The scalar c comes from the step
    before, so microbatches and devices add up to the full batch's gradient once c has settled. Where a few examples
    carry all the weight, c jumps from step to step, and it is then kept within ln 2 of this step's own.

    Every entry of `losses` is an example, as in `jensen_gap(losses, axis=None)`. So losses of shape (batch, time)
    make the token the example; for the sequence, sum them over time first.

    With `num_groups`, L and J are over the groups' mean losses, each group counting once. So a weight of 0 is balanced
    training, and λ = −t with the weight 1/t is tilted risk minimisation, which tends to the worst group's loss.

    Args:
        weight: From −1/λ up; or a function of the count of updates, such as an Optax schedule. A negative one weights
            each example by p^λ, so that wrong labels fade. That is a training objective: it is no prior, and tightens
            no bound.
        num_groups: Each call then takes `groups`, with ids below this.
        self_scaling: Rescale the penalty at each step, so that `weight` is the standard deviation of the
            examples' weights in the gradient. At 1 it needs no tuning.
        decay: The share of the old c that each step keeps. The default is 0; raise it for batches of a few examples.
            Across groups it is that of their mean losses. By default each remembers about 500 of its group's rows (of
            weight 1), or 500 steps if that is less.
        axis_name: The axis of `shard_map`, `pmap` or `vmap` over which the batch is split.

    >>> penalty = RunningGap(lam=1.0, weight=1.0)
    >>> losses, state = penalty(jnp.array([0.0, 2.0]), penalty.init())
    >>> state, monitor = penalty.update(state)
    >>> round(float(losses.mean()), 4), round(float(monitor.value), 4)
    (1.4338, 0.4338)
    """

    def __init__(
        self,
        lam: Number = 1.0,
        weight: Number | Schedule = 1.0,
        num_groups: int | None = None,
        *,
        self_scaling: bool = False,
        decay: float | None = None,
        axis_name: Hashable | None = None,
    ) -> None:
        form = GapForm(checked_scalar("lam", lam, signed=True))
        if not callable(weight):
            checked_scalar("weight", weight, signed=True)
            if is_concrete(lam, weight) and np.less(weight, 0):
                _check_negative_weight(weight, lam, self_scaling)
        super().__init__(form, weight, num_groups, self_scaling, decay, axis_name)

    __hash__ = object.__hash__


class RunningVariance(_Running):
    """Like `RunningGap`, for L + weight·Var ℓ. Each loss gets the term weight·(ℓ − c)².

    With `self_scaling`, the gradient is that of L + weight·√Var ℓ (Namkoong & Duchi 2017). With `num_groups` it
    is V-REx (Krueger et al. 2021).
    """

    def __init__(
        self,
        weight: Number | Schedule = 1.0,
        num_groups: int | None = None,
        *,
        self_scaling: bool = False,
        decay: float | None = None,
        axis_name: Hashable | None = None,
    ) -> None:
        if not callable(weight):
            checked_scalar("weight", weight)
        super().__init__(VarianceForm(), weight, num_groups, self_scaling, decay, axis_name)

    __hash__ = object.__hash__
