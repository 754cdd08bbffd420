"""Regularizers of θ built from the losses on a reference batch."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.batches import Rows
from jgprior._core.checks import checked_scalar
from jgprior._core.trees import as_pytree
from jgprior._core.types import Batch, LossFn, Number, Scalar, Theta
from jgprior.errors import InputError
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


class _OfLosses(Regularizer):
    @property
    @abc.abstractmethod
    def _form(self) -> Form: ...

    def _summarise(self, theta: Theta, rows: Rows) -> Summary:
        return self._form.summarise(rows.losses(self.loss_fn, theta), rows.weights)

    def _merge(self, parts: Summary, counts: Any) -> Summary:
        return self._form.merge(parts, counts)

    def _terms(self, theta: Theta, auxiliary: Any, rows: Rows) -> Float[Array, "..."]:
        return self._form.terms(rows.losses(self.loss_fn, theta), auxiliary, rows.weights)


class JensenGap(_OfLosses):
    """θ ↦ J(θ, λ), the Jensen gap of `loss_fn(theta, reference)`.

    The minibatch form is mean h(−λℓ − c), with h(u) = exp(u) − 1 − u; the best c is ln mean exp(−λℓ).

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
        weights: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        Regularizer.__init__(self, loss_fn, reference, weights=weights, where=where)
        self.lam = checked_scalar("lam", lam)

    __hash__ = object.__hash__

    @property
    def _form(self) -> Form:
        return GapForm(self.lam)


class LossVariance(_OfLosses):
    """θ ↦ Var ℓ on the reference. At strength n·λ²/2 it is the Jensen-gap prior to second order.

    The minibatch form is mean (ℓ − c)²; the best c is the mean loss.

    >>> float(LossVariance(lambda theta, x: theta * x, jnp.array([0.0, 2.0]))(jnp.array(1.0)))
    1.0
    """

    def __init__(
        self, loss_fn: LossFn, reference: Batch, *, weights: ArrayLike | None = None, where: ArrayLike | None = None
    ) -> None:
        Regularizer.__init__(self, loss_fn, reference, weights=weights, where=where)

    __hash__ = object.__hash__

    @property
    def _form(self) -> Form:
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
