"""Independent groups, whose precision H = I + ΦᵀWΦ has one small block for each group."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped.model.observation import MAX_FUSED_EFFECTS
from jgprior.grouped.model.rows import Rows, by_tile, sum_by_group
from jgprior.inference.elimination import Elimination, solved, times

Loadings = Float[Any, "tiles tile outputs effects"]


def gram(rows: Rows, left: Loadings, right: Loadings) -> Float[Any, "groups effects effects"]:
    if left.shape[-1] > MAX_FUSED_EFFECTS:
        return sum_by_group(rows, jnp.einsum("tnai,tnaj->tij", left, right))
    return sum_by_group(rows, jnp.sum(left[..., None] * right[..., None, :], axis=(1, 2)))


def plus_identity(matrices: Float[Any, "groups effects effects"]) -> Float[Any, "groups effects effects"]:
    return matrices + np.eye(matrices.shape[-1], dtype=matrices.dtype)


def project(rows: Rows, loadings: Loadings, values: Float[Any, "tiles tile outputs"]) -> Float[Any, "groups effects"]:
    """Φᵀ·values."""
    return sum_by_group(rows, jnp.sum(loadings * values[..., None], axis=(1, 2)))


def predict(rows: Rows, loadings: Loadings, effects: Float[Any, "groups effects"]) -> Float[Any, "tiles tile outputs"]:
    """Φ·u."""
    return times(loadings, by_tile(rows, effects)[:, None])


class Ridge(NamedTuple):
    """min over u of ‖targets − Φu‖² + ‖u‖², for each group."""

    gram: Float[Any, "groups effects effects"]
    """ΦᵀΦ."""
    mode: Float[Any, "groups effects"]
    factor: Elimination
    residuals: Float[Any, "tiles tile outputs"]
    misfit: Float[Any, "groups"]
    """‖targets − Φu‖² at the mode."""

    @classmethod
    def of(cls, rows: Rows, loadings: Loadings, targets: Float[Any, "tiles tile outputs"]) -> "Ridge":
        """The rows must be whitened: independent, with unit noise."""
        products = gram(rows, loadings, loadings)
        mode, factor = solved(plus_identity(products), project(rows, loadings, targets))
        residuals = targets - predict(rows, loadings, mode)
        return cls(products, mode, factor, residuals, sum_by_group(rows, jnp.sum(residuals**2, axis=(1, 2))))

    @property
    def penalty(self) -> Float[Any, "groups"]:
        return jnp.sum(self.mode**2, axis=-1)
