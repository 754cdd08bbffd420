"""Each row's loss ℓ and its derivatives, in its outputs η and in the dispersion parameters, for the host."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.models.layout import dispersion_by_name, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_ROWS_A_CALL = 8192


class Derivatives(NamedTuple):
    """Weighted. V is the covariance of a row's outputs, and W the `hessians`."""

    losses: Float[Any, "batch rows"]
    gradients: Float[Any, "batch outputs rows"]
    hessians: Float[Any, "batch outputs outputs rows"]
    skews: Float[Any, "batch outputs rows"]
    """The gradient of tr(WV)/2 in η."""
    dispersion_gradients: Float[Any, "batch dispersions rows"]
    """Of ℓ + tr(WV)/2."""
    mixed: Float[Any, "batch outputs dispersions rows"]
    """The derivatives of the `gradients` in the dispersion."""


def _of_row(likelihood: Likelihood, packed: Any) -> Any:
    (y, column), outputs, dispersion, variance = jnp.split(packed, np.cumsum([2, *layout_of(likelihood)]))

    def loss(outputs: Any, dispersion: Any) -> Any:
        named = dispersion_by_name(likelihood, dispersion)
        return likelihood.loss(named, outputs.reshape(likelihood.output_shape), y, column)

    def half_trace(outputs: Any, dispersion: Any) -> Any:
        hessian, mixed = jax.jacfwd(jax.grad(loss), (0, 1))(outputs, dispersion)
        return hessian.ravel() @ variance / 2, (hessian, mixed)

    value, (gradient, in_dispersion) = jax.value_and_grad(loss, (0, 1))(outputs, dispersion)
    (skew, dispersion_skew), (hessian, mixed) = jax.grad(half_trace, (0, 1), has_aux=True)(outputs, dispersion)
    fields = value, gradient, hessian, skew, in_dispersion + dispersion_skew, mixed
    return jnp.concatenate([jnp.ravel(field) for field in fields])


_compiled = quick_jit(jax.vmap(_of_row, (None, 1), 1), jax.jit, SHORT_AXES)


def derivatives(
    likelihood: Likelihood,
    table: Table,
    outputs: Float[Any, "batch outputs rows"],
    dispersion: Float[Any, "batch dispersions"],
    variances: Float[Any, "batch outputs outputs rows"] | None = None,
) -> Derivatives:
    """One program serves any batch and any number of rows."""
    batch_size, num_outputs, num_rows = outputs.shape
    num_dispersions, count = dispersion.shape[1], batch_size * num_rows
    num_calls = -(-count // _ROWS_A_CALL)
    packed = np.ones((2 + num_outputs + num_dispersions + num_outputs**2, num_calls * _ROWS_A_CALL))
    in_batch = lambda matrix: matrix[:, :count].reshape(-1, batch_size, num_rows).swapaxes(0, 1)
    views = np.split(in_batch(packed), np.cumsum([2, num_outputs, num_dispersions]), axis=1)
    flat_variances = 0 if variances is None else variances.reshape(batch_size, -1, num_rows)
    values = (table.y, table.column), outputs, dispersion[..., None], flat_variances
    for view, value in zip(views, values, strict=True):
        view[:] = value
    blocks = [_compiled(likelihood, block) for block in np.split(packed, num_calls, axis=1)]
    results = in_batch(np.hstack(blocks)) * table.weights
    shapes = (), (num_outputs,), (num_outputs,) * 2, (num_outputs,), (num_dispersions,), (num_outputs, num_dispersions)
    fields = np.split(results, np.cumsum([*map(math.prod, shapes)])[:-1], axis=1)
    return Derivatives._make(
        field.reshape(batch_size, *shape, num_rows) for field, shape in zip(fields, shapes, strict=True)
    )
