"""Each row's loss ℓ and its derivatives, in its outputs η and in the likelihood's own parameters, for the host."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.grouped.rows import Table
from jgprior.inference.linear import count_own, own_parameters
from jgprior.models.likelihoods import Likelihood

_ROWS_A_CALL = 8192


class Derivatives(NamedTuple):
    """Weighted. V is the covariance of a row's outputs, and W the `bends`."""

    losses: Float[Any, "*lanes rows"]
    slopes: Float[Any, "*lanes outputs rows"]
    bends: Float[Any, "*lanes outputs outputs rows"]
    skews: Float[Any, "*lanes outputs rows"]
    """Of tr(WV)/2 in η."""
    own_slopes: Float[Any, "*lanes own rows"]
    """Of ℓ + tr(WV)/2."""
    own_bends: Float[Any, "*lanes outputs own rows"]
    """Of the `slopes` in the own parameters."""


def _of_row(likelihood: Likelihood, packed: Any) -> Any:
    num_outputs, num_own = count_own(likelihood)
    (y, column), outputs, own, variance = jnp.split(packed, np.cumsum([2, num_outputs, num_own]))

    def loss(outputs: Any, own: Any) -> Any:
        return likelihood.loss(own_parameters(likelihood, own), outputs.reshape(likelihood.output_shape), y, column)

    def spread(outputs: Any, own: Any) -> Any:
        bends, own_bends = jax.jacfwd(jax.grad(loss), (0, 1))(outputs, own)
        return bends.ravel() @ variance / 2, (bends, own_bends)

    value, (slopes, own_slopes) = jax.value_and_grad(loss, (0, 1))(outputs, own)
    (skews, own_skews), (bends, own_bends) = jax.grad(spread, (0, 1), has_aux=True)(outputs, own)
    return jnp.concatenate(
        [jnp.ravel(part) for part in (value, slopes, bends, skews, own_slopes + own_skews, own_bends)]
    )


_compiled = quick_jit(jax.vmap(_of_row, (None, 1), 1), jax.jit, SHORT_AXES)


def derivatives(
    likelihood: Likelihood,
    table: Table,
    outputs: Float[Any, "lanes outputs rows"],
    own: Float[Any, "lanes own"],
    variances: Float[Any, "lanes outputs outputs rows"] | None = None,
) -> Derivatives:
    """One program serves any number of lanes and rows."""
    (num_lanes, num_outputs, num_rows), num_own = outputs.shape, own.shape[1]
    count = num_lanes * num_rows
    packed = np.ones((2 + num_outputs + num_own + num_outputs**2, -(-count // _ROWS_A_CALL) * _ROWS_A_CALL))
    by_lane = packed[:, :count].reshape(-1, num_lanes, num_rows).swapaxes(0, 1)
    targets, own_outputs, own_values, own_variances = np.split(by_lane, np.cumsum([2, num_outputs, num_own]), axis=1)
    targets[:], own_outputs[:], own_values[:] = (table.y, table.column), outputs, own[..., None]
    own_variances[:] = 0 if variances is None else variances.reshape(num_lanes, -1, num_rows)

    blocks = [_compiled(likelihood, block) for block in np.split(packed, packed.shape[1] // _ROWS_A_CALL, axis=1)]
    results = np.hstack(blocks)[:, :count].reshape(-1, num_lanes, num_rows).swapaxes(0, 1) * table.weights
    shapes = (), (num_outputs,), (num_outputs,) * 2, (num_outputs,), (num_own,), (num_outputs, num_own)
    parts = np.split(results, np.cumsum([*map(math.prod, shapes)])[:-1], axis=1)
    return Derivatives._make(
        part.reshape(num_lanes, *shape, num_rows) for part, shape in zip(parts, shapes, strict=True)
    )
