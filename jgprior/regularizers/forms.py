"""J and the variance as min over c of a mean of per-example terms: the form that minibatches can estimate."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.types import Scalar
from jgprior.regularizers.statistics import exp_remainder, jensen_gap, loss_variance

_TAME_SHARE = 0.2
_TAME_RATIO, _WILD_RATIO = 4.0, 2.0
"""The most that r may be. The second leaves room for several microbatches that each hold a new largest weight."""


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
    def value(self, losses: Float[Array, "..."], weights: Any, groups: Any = None, count: int | None = None) -> Scalar:
        """Over all the entries, or across their groups."""

    @abc.abstractmethod
    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary: ...

    @abc.abstractmethod
    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        """The summary of a union of batches, from the summary and the total weight of each."""

    @abc.abstractmethod
    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        """Finite wherever the weight is zero."""

    @abc.abstractmethod
    def moved(self, squared_gradient: Any, best: Any, auxiliary: Any) -> Any:
        """The terms' mean squared gradient under another c, from that under the best one."""

    def effective_share(self, squared_gradient: Scalar) -> Scalar:
        """From the mean squared gradient under the best c."""
        return jnp.ones_like(squared_gradient)

    def tethered(self, auxiliary: Scalar, best: Scalar, squared_gradient: Scalar) -> Scalar:
        """An old c, brought near enough to the best one that the gradient stays near its own size."""
        return auxiliary


class GapForm(Form):
    """An example's gradient is λ·(1 − r·q), where q has the mean 1 and r = exp(best c − c)."""

    lam: Scalar

    def value(self, losses: Float[Array, "..."], weights: Any, groups: Any = None, count: int | None = None) -> Scalar:
        return jensen_gap(losses, self.lam, groups, count, axis=None, weights=weights)

    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary:
        gap = self.value(losses, weights)
        return Summary(gap, gap - self.lam.astype(gap.dtype) * weighted_mean(losses, weights))

    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        between = jensen_gap(-parts.auxiliary, weights=weights)
        return Summary(*(weighted_mean(part, weights) + between for part in parts))

    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        u = -self.lam.astype(losses.dtype) * losses - auxiliary
        return exp_remainder(u if weights is None else jnp.where(weights != 0, u, 0))

    def moved(self, squared_gradient: Any, best: Any, auxiliary: Any) -> Any:
        excess = jnp.expm1(best - auxiliary)
        return (1 + excess) ** 2 * squared_gradient + (self.lam.astype(excess.dtype) * excess) ** 2

    def effective_share(self, squared_gradient: Scalar) -> Scalar:
        """1/mean q²."""
        lam = self.lam.astype(squared_gradient.dtype)
        return 1 / (1 + squared_gradient / jnp.where(lam != 0, lam, 1) ** 2)

    def tethered(self, auxiliary: Scalar, best: Scalar, squared_gradient: Scalar) -> Scalar:
        """Where the weights are tame, a small r is left alone: it is harmless, and a few examples can give one."""
        is_wild = self.effective_share(squared_gradient) < _TAME_SHARE
        near = jnp.clip(auxiliary, best - math.log(_WILD_RATIO), best + math.log(_WILD_RATIO))
        return jnp.where(is_wild, near, jnp.maximum(auxiliary, best - math.log(_TAME_RATIO)))


class VarianceForm(Form):
    def value(self, losses: Float[Array, "..."], weights: Any, groups: Any = None, count: int | None = None) -> Scalar:
        return loss_variance(losses, groups, count, axis=None, weights=weights)

    def summarise(self, losses: Float[Array, "..."], weights: Any) -> Summary:
        return Summary(self.value(losses, weights), weighted_mean(losses, weights))

    def merge(self, parts: Summary, weights: Float[Array, "parts"]) -> Summary:
        between = loss_variance(parts.auxiliary, weights=weights)
        return Summary(weighted_mean(parts.value, weights) + between, weighted_mean(parts.auxiliary, weights))

    def terms(self, losses: Float[Array, "..."], auxiliary: Any, weights: Any) -> Float[Array, "..."]:
        return (losses - auxiliary) ** 2

    def moved(self, squared_gradient: Any, best: Any, auxiliary: Any) -> Any:
        return squared_gradient + 4 * (best - auxiliary) ** 2
