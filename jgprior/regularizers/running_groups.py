"""The running penalties across groups.

    objective = L + w·penalty(r)          r: the groups' mean losses;  L: their mean
    a row of group k counts  (∂objective/∂rₖ) / shareₖ  times

r and the shares come from earlier steps, so a batch may hold few rows of a group, and its parts add up exactly. A group
that is new takes them from its own step. The means forget; the shares are over all rows so far.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgprior._core.trees import choose
from jgprior._core.types import Scalar
from jgprior.regularizers.forms import Form, weighted_mean

ByGroup = Float[Array, "groups"]
LEAST_SPREAD = 1e-6


class Weighing(NamedTuple):
    """What the groups' means imply. A group that has not been seen has zeros."""

    means: ByGroup
    shares: ByGroup
    weights: ByGroup
    """In the gradient. They sum to one."""
    penalty: Scalar
    weight: Scalar
    effective_share: Scalar
    offset: Scalar
    """The objective, less the weighted sum of the means."""


class GroupState(NamedTuple):
    """Carry it beside the optimizer's state, never inside the parameters."""

    means: ByGroup
    masses: ByGroup
    """The decayed weight of the rows behind each mean."""
    shares: ByGroup
    total: Scalar
    seen: Float[Array, "groups 2"]
    """Since the last update: the rows' weight, and their weighted losses."""

    @classmethod
    def empty(cls, count: int) -> "GroupState":
        return cls(jnp.zeros(count), jnp.zeros(count), jnp.zeros(count), jnp.zeros(()), jnp.zeros((count, 2)))

    def noting(self, losses: Any, weights: Any, ids: Int[Array, "..."], axis_name: Hashable | None) -> "GroupState":
        """An id out of range spoils the step, as a loss of NaN does."""
        count, weights = len(self.means), jnp.ones_like(losses) if weights is None else weights
        losses = jnp.where(((ids >= 0) & (ids < count)) | (weights == 0), jax.lax.stop_gradient(losses), jnp.nan)
        entries = jnp.stack([weights, weights * losses], axis=-1).astype(self.seen.dtype).reshape(-1, 2)
        indices = jnp.clip(ids, 0, count - 1).ravel()
        if axis_name is None:
            return self._replace(seen=self.seen.at[indices].add(entries))
        return self._replace(seen=self.seen + jax.lax.psum(jax.ops.segment_sum(entries, indices, count), axis_name))

    def weighing(self, form: Form, weight: Scalar, self_scaling: bool) -> Weighing:
        (sizes, sums), is_known = self.seen.T, self.shares > 0
        means = jnp.where(is_known, self.means, sums / jnp.where(sizes > 0, sizes, 1))
        total = self.total + sizes.sum()
        shares = jnp.where(is_known, self.shares, sizes / jnp.where(total > 0, total, 1))
        is_present = shares > 0
        even = is_present.astype(means.dtype) / jnp.maximum(is_present.sum(dtype=means.dtype), 1)
        penalty, gradient = jax.value_and_grad(form.value)(means, is_present)
        squared_gradient = is_present.sum(dtype=means.dtype) * jnp.sum(gradient**2)
        if self_scaling:
            weight = weight / jnp.maximum(jnp.sqrt(squared_gradient), LEAST_SPREAD)
        weight = weight.astype(means.dtype)
        offset = weight * (penalty - jnp.sum(gradient * means))
        offset += 0 * sums.sum()  # NaN if the step is spoiled
        effective_share = form.effective_share(squared_gradient)
        return Weighing(means, shares, even + weight * gradient, penalty, weight, effective_share, offset)

    def negative_share(self, weighing: Weighing) -> Scalar:
        return weighted_mean((weighing.weights < 0).astype(self.seen.dtype), self.seen[:, 0])

    def updated(self, decay: float, memory: float) -> "GroupState":
        """A mean fades by `decay` in each step, and by 1/e in `memory` rows of its group. NaN is not learned."""
        sizes, sums = self.seen.T
        masses, total = decay * jnp.exp(-sizes / memory) * self.masses + sizes, self.total + sizes.sum()
        means = self.means + (sums - sizes * self.means) / jnp.where(sizes > 0, masses, 1)
        shares = self.shares + (sizes - sizes.sum() * self.shares) / jnp.where(total > 0, total, 1)
        kept = choose(jnp.isfinite(sums.sum()), GroupState(means, masses, shares, total, self.seen), self)
        return kept._replace(seen=jnp.zeros_like(self.seen))


def reweighted(losses: Float[Array, "..."], ids: Int[Array, "..."], weighing: Weighing) -> Float[Array, "..."]:
    """Losses whose mean has the objective's gradient, and estimates its value."""
    shares = weighing.shares[ids]
    factors = weighing.weights[ids] / jnp.where(shares > 0, shares, 1) + 0 * weighing.offset
    factors, offset = jax.lax.stop_gradient((factors, weighing.offset))
    return factors.astype(losses.dtype) * losses + offset.astype(losses.dtype)
