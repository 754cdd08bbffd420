"""J and the variance inside a training loop, with the one scalar that they need carried as state."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jgprior._core.checks import as_float, check_range, checked_mask, checked_scalar, is_concrete
from jgprior._core.trees import choose
from jgprior._core.types import Number, Scalar
from jgprior.errors import InputError
from jgprior.regularizers._weighting import at_least_float32
from jgprior.regularizers.forms import Form, GapForm, Summary, VarianceForm, weighted_mean

_SPREAD_DECAY = 0.95
_LEAST_SPREAD = 1e-6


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


class _Figures(NamedTuple):
    value: Scalar
    """J, or the variance."""
    negative_share: Scalar
    """The share of examples whose loss the step pushes up, not down."""
    weight: Scalar
    """The weight that was used; it moves only under `self_scaling`."""


@jax.tree_util.register_pytree_with_keys_class
class Monitor(_Figures):
    """Over all microbatches and devices of one step. It unpacks as `value, negative_share, weight`."""

    effective_share: Any = 1.0
    """The share of examples that effectively carry J's weights exp(−λℓ). If it stays under 0.2, lower λ."""

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        names = (*self._fields, "effective_share")
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Monitor":
        *figures, share = leaves
        monitor = cls(*figures)
        monitor.effective_share = share
        return monitor


class _Running(eqx.Module):
    form: Form
    weight: Scalar
    self_scaling: bool = eqx.field(static=True)
    decay: float = eqx.field(static=True)
    axis_name: Hashable | None = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise InputError(f"`decay` must be at least 0 and below 1, but got {self.decay}.")

    __hash__ = object.__hash__

    def init(self) -> RunningState:
        """The state before the first step, which takes c from its own examples."""
        zero = lambda: jnp.zeros(())  # separate buffers, so that the state can be donated
        return RunningState(zero(), zero(), jnp.asarray(False), _Seen(zero(), Summary(zero(), zero()), zero(), zero()))

    def __call__(
        self,
        losses: ArrayLike,
        state: RunningState,
        *,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> tuple[Float[Array, "..."], RunningState]:
        """Each loss plus its share of the penalty, and the state with this microbatch noted.

        Average, accumulate and reduce the result exactly as you would `losses`, with the same `weights`.
        It is in at least float32, and zero where `where` is false; those losses may be NaN.
        """
        losses, weights = _masked(losses, weights, where)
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
        gradients, weight = gradients_under(auxiliary), self._weight(state, used_square).astype(losses.dtype)
        pooled = lambda old, new: weighted_mean(self._beside(old, weighted_mean(new, weights)), totals)
        negative_share = pooled(state.seen.negative_share, (1 + weight * gradients < 0).astype(dtype))
        penalised = losses + weight * terms(losses, auxiliary)
        seen = jax.lax.stop_gradient(_Seen(totals.sum(), summary, squared_gradient, negative_share))
        return penalised if weights is None else jnp.where(weights != 0, penalised, 0), state._replace(seen=seen)

    def update(self, state: RunningState) -> tuple[RunningState, Monitor]:
        """Call once per optimizer step, after its last microbatch. A step with NaN is reported and not learned."""
        seen, kept = state.seen, jnp.where(state.started, self.decay, 0).astype(state.auxiliary.dtype)
        used_square = self._auxiliary(state, seen.summary, seen.squared_gradient)[1]
        monitor = Monitor(seen.summary.value, seen.negative_share, self._weight(state, used_square))
        monitor.effective_share = self.form.effective_share(seen.squared_gradient)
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

    def _weight(self, state: RunningState, squared_gradient: Scalar) -> Scalar:
        if not self.self_scaling:
            return self.weight
        return self.weight / jnp.maximum(
            jnp.where(state.started, state.spread, jnp.sqrt(squared_gradient)), _LEAST_SPREAD
        )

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


class RunningGap(_Running):
    """Turns per-example losses into ones whose mean is L + weight·J(λ), however the batch is split.

    Each loss gets the term weight·h(−λℓ − c), with h(u) = exp(u) − 1 − u. The scalar c comes from the step
    before, so microbatches and devices add up to the full batch's gradient once c has settled. Where a few examples
    carry all the weight, c jumps from step to step, and it is then kept within ln 2 of this step's own.

    Every entry of `losses` is an example, as in `jensen_gap(losses, axis=None)`. So losses of shape (batch, time)
    make the token the example; for the sequence, sum them over time first.

    Args:
        weight: From −1/λ up. A negative one weights each example by p^λ, so that wrong labels fade. That is a
            training objective: it is no prior, and tightens no bound.
        self_scaling: Rescale the penalty at each step, so that `weight` is the standard deviation of the
            examples' weights in the gradient. At 1 it needs no tuning.
        decay: The share of the old c that each step keeps. Raise it for batches of a few examples.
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
        weight: Number = 1.0,
        *,
        self_scaling: bool = False,
        decay: float = 0.0,
        axis_name: Hashable | None = None,
    ) -> None:
        form = GapForm(checked_scalar("lam", lam))
        if is_concrete(lam, weight) and np.ndim(weight) == 0 and np.less(weight, 0):
            if self_scaling:
                raise InputError("A negative `weight` cannot be self-scaling, which could take it past −1/lam.")
            if np.multiply(weight, lam) < -1 - 1e-6:
                raise InputError(
                    f"`weight` must be at least −1/lam = {-1 / lam:g}, but got {weight:g}: below that, the objective "
                    "would reward raising some losses."
                )
        checked_scalar("weight", jnp.abs(weight))
        super().__init__(form, as_float(weight), self_scaling, decay, axis_name)

    __hash__ = object.__hash__


class RunningVariance(_Running):
    """Like `RunningGap`, for L + weight·Var ℓ. Each loss gets the term weight·(ℓ − c)².

    With `self_scaling`, the gradient is that of L + weight·√Var ℓ (Namkoong & Duchi 2017).
    """

    def __init__(
        self, weight: Number = 1.0, *, self_scaling: bool = False, decay: float = 0.0, axis_name: Hashable | None = None
    ) -> None:
        super().__init__(VarianceForm(), checked_scalar("weight", weight), self_scaling, decay, axis_name)

    __hash__ = object.__hash__
