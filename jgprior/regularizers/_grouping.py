"""From the examples' losses to the groups' mean losses."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jgprior._core.checks import check_counts, is_concrete
from jgprior.errors import InputError
from jgprior.regularizers._weighting import Losses, Shares, average


def checked_ids(groups: Any, num_groups: int | None, is_real: Any = True) -> Any:
    """As whole numbers. An example that does not count may have any id."""
    groups = groups if isinstance(groups, jax.Array) else np.asarray(groups)
    if groups.dtype.kind not in "iub":
        raise InputError(
            f"`groups` must hold whole numbers from 0, but has the type {groups.dtype}. For labels, use "
            "np.unique(labels, return_inverse=True)[1]."
        )
    if num_groups is not None:
        check_counts(2, num_groups=num_groups)
    if is_concrete(groups, is_real):
        ids = np.asarray(groups)
        limit = np.iinfo(np.int32).max if num_groups is None else num_groups
        is_outside = ((ids < 0) | (ids >= limit)) & np.asarray(is_real)
        if is_outside.any():
            raise InputError(
                f"`groups` has the id {np.broadcast_to(ids, is_outside.shape)[is_outside][0]}, but ids run from 0 to "
                f"{limit - 1}. Renumber them, raise num_groups, or mask the example with `where`."
            )
    return groups.astype(np.int32)


class Groups(eqx.Module):
    """Each example's group. Without `count`, any ids from 0 will do."""

    ids: Int[Any, "... n"]
    count: int | None = eqx.field(static=True)

    @classmethod
    def checked(cls, groups: Any, num_groups: int | None, weights: Any) -> "Groups":
        """`groups` and `weights` have the examples on their last axis."""
        is_real = True if weights is None else np.asarray(weights) > 0 if is_concrete(weights) else weights > 0
        ids = checked_ids(groups, num_groups, is_real)
        if is_concrete(ids, is_real):
            host, is_real = np.broadcast_arrays(ids, is_real)
            lowest = host.min(-1, where=is_real, initial=np.iinfo(np.int32).max)
            if (lowest >= host.max(-1, where=is_real, initial=-1)).any():
                raise InputError(
                    "The losses that count all lie in a single group, so nothing varies across groups. Give rows "
                    "of at least two. For minibatches that may hold just one, use RunningGap or RunningVariance."
                )
        return cls(jnp.asarray(ids), num_groups)

    def means(self, losses: Losses, shares: Shares) -> tuple[Losses, Losses]:
        """Each group's mean loss less a constant, and equal shares for those with rows. Bad groups give NaN."""
        weights = jnp.ones(losses.shape[-1], losses.dtype) if shares is None else shares
        # Without the offset that all share, the means keep more digits of their differences.
        centred = losses - jax.lax.stop_gradient(jnp.nan_to_num(average(losses, shares), posinf=0, neginf=0))
        means, has_rows = jnp.vectorize(self._of_one_set, signature="(n),(n),(n)->(k),(k)")(centred, weights, self.ids)
        return means, has_rows.astype(means.dtype) / has_rows.sum(-1, keepdims=True, dtype=means.dtype)

    def _of_one_set(self, losses: Any, weights: Any, ids: Any) -> tuple[Float[Array, "k"], Bool[Array, "k"]]:
        is_inside = (ids >= 0) if self.count is None else (ids >= 0) & (ids < self.count)
        count = self.count
        if count is None or count > len(ids):  # no more groups than examples can have rows
            count, ids = len(ids), jnp.unique(ids, size=len(ids), return_inverse=True)[1]
        total = lambda values: jax.ops.segment_sum(values, ids, count)
        sizes = total(weights)
        has_rows = sizes > 0
        mean = lambda values: total(weights * values) / jnp.where(has_rows, sizes, 1)
        # The second pass removes the rounding of a long sum, which a large λ would magnify.
        rough = jax.lax.stop_gradient(jnp.nan_to_num(mean(losses), posinf=0, neginf=0))
        means = rough + mean(losses - rough[ids])
        is_valid = jnp.all(is_inside | (weights == 0)) & (has_rows.sum() > 1)
        return means * jnp.where(is_valid, 1, jnp.nan).astype(means.dtype), has_rows
