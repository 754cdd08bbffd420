"""Regularizers of θ built from the losses on a reference batch."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.batches import Rows
from jgprior._core.checks import checked_scalar, is_concrete
from jgprior._core.trees import as_pytree
from jgprior._core.types import Batch, LossFn, Number, Scalar, Theta
from jgprior.errors import InputError
from jgprior.regularizers._grouping import Groups
from jgprior.regularizers.forms import Form, GapForm, Summary, VarianceForm, weighted_mean


class Regularizer(eqx.Module):
    """θ ↦ min over c of the reference's mean of a per-example term: the form that minibatches can estimate."""

    loss_fn: LossFn
    rows: Rows
    needs_auxiliary: ClassVar[bool] = True

    def __init__(
        self, loss_fn: LossFn, reference: Batch, *, weights: ArrayLike | None = None, where: ArrayLike | None = None
    ) -> None:
        self.loss_fn = as_pytree(loss_fn)
        self.rows = Rows.checked("reference", loss_fn, reference, weights, where)

    # By identity, so that `jax.jit(regularizer)` works: arrays have no hash.
    __hash__ = object.__hash__

    @property
    def reference(self) -> Batch:
        """The batch that stands in for the distribution of the data."""
        return self.rows.batch

    @property
    def is_across_groups(self) -> bool:
        """It then has no minibatch form, and a fit reads its whole reference in each step."""
        return False

    def __call__(self, theta: Theta) -> Scalar:
        return self._summary(theta).value

    def auxiliary(self, theta: Theta) -> Scalar:
        """The c at which `minibatch` is unbiased for this θ. Start c here."""
        return self._summary(theta).auxiliary

    def minibatch(
        self,
        theta: Theta,
        auxiliary: Number,
        batch: Batch,
        *,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> Scalar:
        """An estimate from random reference rows, to be minimised (or sampled) in θ and `auxiliary` together.

        Its mean over batches is at least the regularizer, with equal value and gradient at the best
        `auxiliary`. If the reference has weights or a mask, pass the batch's slice of them.
        """
        return self.estimate(theta, auxiliary, Rows.checked("batch", self.loss_fn, batch, weights, where))

    def estimate(self, theta: Theta, auxiliary: Number, rows: Rows) -> Scalar:
        # Dividing by the batch's expected weight, not its own, keeps the estimate unbiased.
        weighted = self.rows.weights is not None and rows.weights is not None
        weight = self.rows.total_weight * rows.count / self.rows.count if weighted else rows.total_weight
        terms = self._terms(theta, jnp.asarray(auxiliary), rows)
        return rows.total(terms) / jnp.where(weight > 0, weight, 1)

    def _summary(self, theta: Theta) -> Summary:
        if not self.rows.is_stream:
            return self._summarise(theta, self.rows)
        # Without its stream the module can key the compilation cache.
        compiled = eqx.filter_jit(type(self)._summarise)
        light = eqx.tree_at(lambda regularizer: regularizer.rows, self, Rows(None))
        parts = [(*compiled(light, theta, rows), rows.count) for rows in self.rows.parts()]
        values, auxiliaries, counts = (jnp.asarray(column) for column in zip(*parts, strict=True))
        return self._merge(Summary(values, auxiliaries), counts)

    @abc.abstractmethod
    def _summarise(self, theta: Theta, rows: Rows) -> Summary: ...

    @abc.abstractmethod
    def _merge(self, parts: Summary, counts: Any) -> Summary: ...

    @abc.abstractmethod
    def _terms(self, theta: Theta, auxiliary: Any, rows: Rows) -> Float[Array, "..."]: ...


def _checked_groups(rows: Rows, groups: Any, num_groups: int | None) -> Groups | None:
    if groups is None:
        if num_groups is not None:
            raise InputError("`num_groups` needs `groups`, each row's id. Give both, or neither.")
        return None
    if rows.is_stream:
        raise InputError("A stream takes no `groups`. Load the rows, or use RunningGap or RunningVariance.")
    if np.shape(groups) != (rows.count,):
        raise InputError(f"`groups` needs one id for each of {rows.count} rows, but has shape {np.shape(groups)}.")
    weights = np.asarray(rows.weights) if rows.weights is not None and is_concrete(rows.weights) else rows.weights
    checked = Groups.checked(groups, num_groups, None if weights is None else weights.reshape(rows.count, -1).sum(1))
    if num_groups is None and is_concrete(groups):  # numbered once, so that no call has to sort
        distinct, ids = np.unique(np.asarray(groups), return_inverse=True)
        return Groups(jnp.asarray(ids, jnp.int32), len(distinct))
    return checked


class _OfLosses(Regularizer):
    groups: Groups | None

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @property
    def is_across_groups(self) -> bool:
        return self.groups is not None

    def __call__(self, theta: Theta) -> Scalar:
        if self.groups is None:
            return super().__call__(theta)
        losses = self.rows.losses(self.loss_fn, theta)
        ids = self.groups.ids.reshape(-1, *[1] * (losses.ndim - 1))
        return self.form.value(losses, self.rows.weights, ids, self.groups.count)

    def _check_ungrouped(self) -> None:
        if self.groups is not None:
            raise InputError("Across groups, one scalar cannot make a minibatch unbiased. Use RunningGap(num_groups=).")

    def _summarise(self, theta: Theta, rows: Rows) -> Summary:
        self._check_ungrouped()
        return self.form.summarise(rows.losses(self.loss_fn, theta), rows.weights)

    def _merge(self, parts: Summary, counts: Any) -> Summary:
        return self.form.merge(parts, counts)

    def _terms(self, theta: Theta, auxiliary: Any, rows: Rows) -> Float[Array, "..."]:
        self._check_ungrouped()
        return self.form.terms(rows.losses(self.loss_fn, theta), auxiliary, rows.weights)


class JensenGap(_OfLosses):
    """θ ↦ J(θ, λ), the Jensen gap of `loss_fn(theta, reference)`.

    The minibatch form is mean h(−λℓ − c), with h(u) = exp(u) − 1 − u; the best c is ln mean exp(−λℓ). With `groups`,
    one id for each row, J is across the groups' mean losses, as in `jensen_gap`, and has no such form.

    >>> gap = JensenGap(lambda theta, x: theta * x, jnp.array([0.0, 2.0]), lam=1.0)
    >>> round(float(gap(jnp.array(1.0))), 5)
    0.43378
    """

    lam: Scalar

    def __init__(
        self,
        loss_fn: LossFn,
        reference: Batch,
        lam: Number = 1.0,
        *,
        groups: ArrayLike | None = None,
        num_groups: int | None = None,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        Regularizer.__init__(self, loss_fn, reference, weights=weights, where=where)
        self.groups = _checked_groups(self.rows, groups, num_groups)
        self.lam = checked_scalar("lam", lam, signed=True)

    __hash__ = object.__hash__

    @property
    def form(self) -> Form:
        return GapForm(self.lam)


class LossVariance(_OfLosses):
    """θ ↦ Var ℓ on the reference. At strength n·λ²/2 it is the Jensen-gap prior to second order.

    The minibatch form is mean (ℓ − c)²; the best c is the mean loss. `groups` is as in `JensenGap`.

    >>> float(LossVariance(lambda theta, x: theta * x, jnp.array([0.0, 2.0]))(jnp.array(1.0)))
    1.0
    """

    def __init__(
        self,
        loss_fn: LossFn,
        reference: Batch,
        *,
        groups: ArrayLike | None = None,
        num_groups: int | None = None,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        Regularizer.__init__(self, loss_fn, reference, weights=weights, where=where)
        self.groups = _checked_groups(self.rows, groups, num_groups)

    __hash__ = object.__hash__

    @property
    def form(self) -> Form:
        return VarianceForm()


def _first_entry(batch: Batch) -> Any:
    return batch[0] if isinstance(batch, tuple | list) else batch


class InputGradient(Regularizer):
    """θ ↦ mean ∇ₓℓᵀ C ∇ₓℓ, the input-gradient penalty (Drucker & LeCun 1992).

    With C = Cov(x), and times λ²/2, it is the Jensen gap of the loss linearised in x. It is a plain mean,
    so its minibatch form ignores `auxiliary`.

    Args:
        inputs: Picks x from a batch, as in `lambda batch: batch["image"]`. The default is `batch[0]`.
        covariance: C as a number, a vector of variances or a matrix, over one flattened x. The default is 1.

    >>> float(InputGradient(lambda theta, batch: batch[0] @ theta, (jnp.ones((4, 2)),))(jnp.array([3.0, 4.0])))
    25.0
    """

    inputs: Any = eqx.field(static=True)
    covariance: Float[Array, "..."]
    needs_auxiliary: ClassVar[bool] = False

    def __init__(
        self,
        loss_fn: LossFn,
        reference: Batch,
        *,
        inputs: Any = _first_entry,
        covariance: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        super().__init__(loss_fn, reference, weights=weights, where=where)
        self.inputs = inputs
        self.covariance = jnp.asarray(1.0 if covariance is None else 1.0 * jnp.asarray(covariance))

    __hash__ = object.__hash__

    def _summarise(self, theta: Theta, rows: Rows) -> Summary:
        value = weighted_mean(self._terms(theta, None, rows), rows.weights)
        return Summary(value, jnp.zeros_like(value))

    def _merge(self, parts: Summary, counts: Any) -> Summary:
        return Summary(weighted_mean(parts.value, counts), parts.auxiliary[0])

    def _terms(self, theta: Theta, auxiliary: Any, rows: Rows) -> Float[Array, "..."]:
        x = self.inputs(rows.batch)
        if not eqx.is_inexact_array(x):
            raise InputError("InputGradient needs x to be one floating-point array. Pick it with `inputs=`.")
        # Rows are independent, so one backward pass of the sum gives every row's gradient.
        total = lambda x: Rows(eqx.tree_at(self.inputs, rows.batch, x)).losses(self.loss_fn, theta).sum()
        gradients = jax.grad(total)(x).reshape(len(x), -1).astype(jnp.promote_types(x.dtype, jnp.float32))
        likelihood = getattr(getattr(self.loss_fn, "__self__", None), "likelihood", None)
        if getattr(likelihood, "has_column", False):  # an exposure, say, is no input
            gradients = gradients.at[:, -1].set(0)
        size, covariance = gradients.shape[1], self.covariance.astype(gradients.dtype)
        if covariance.shape not in ((), (size,), (size, size)):
            raise InputError(f"`covariance` must have shape (), ({size},) or {(size, size)}, not {covariance.shape}.")
        terms = jnp.sum(
            gradients * (gradients @ covariance if covariance.ndim == 2 else gradients * covariance), axis=1
        )
        if rows.weights is not None and rows.weights.shape != terms.shape:
            raise InputError(f"InputGradient takes one weight per row, but got shape {rows.weights.shape}.")
        return terms
