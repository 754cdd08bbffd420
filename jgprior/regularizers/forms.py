"""J and the variance as min over c of a mean of per-example terms: the form that minibatches can estimate."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.types import Scalar
from jgprior.regularizers.statistics import exp_remainder, jensen_gap, loss_variance


class Summary(NamedTuple):
    value: Float[Array, "..."]
    auxiliary: Float[Array, "..."]
    """The best c."""


def weighted_mean(values: Float[Array, "..."], weights: Any) -> Scalar:
    """Zero if nothing has weight."""
    if weights is None:
        return values.mean()
    weights = weights.astype(values.dtype)
    return jnp.sum(jnp.where(weights != 0, values, 0) * weights) / jnp.where(weights.any(), weights.sum(), 1)


class Form(eqx.Module):
    @abc.abstractmethod
    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary: ...

    @abc.abstractmethod
    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        """The summary of a union of batches, from the summary and the total weight of each."""

    @abc.abstractmethod
    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        """Finite wherever the weight is zero."""


class GapForm(Form):
    lam: Scalar

    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary:
        gap = jensen_gap(losses, self.lam, axis=None, weights=weights)
        return Summary(gap, gap - self.lam.astype(gap.dtype) * weighted_mean(losses, weights))

    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        between = jensen_gap(-parts.auxiliary, weights=weights)
        return Summary(*(weighted_mean(part, weights) + between for part in parts))

    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        u = -self.lam.astype(losses.dtype) * losses - auxiliary
        return exp_remainder(u if weights is None else jnp.where(weights != 0, u, 0))


class VarianceForm(Form):
    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary:
        return Summary(loss_variance(losses, axis=None, weights=weights), weighted_mean(losses, weights))

    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        between = loss_variance(parts.auxiliary, weights=weights)
        return Summary(weighted_mean(parts.value, weights) + between, weighted_mean(parts.auxiliary, weights))

    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        return (losses - auxiliary) ** 2
