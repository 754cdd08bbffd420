"""A task whose rows have one output each, offset + loadings·u with u ~ N(0, I). It is one group of `grouped`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jgprior._core.types import Key, Scalar, Vector
from jgprior.grouped.evidence.total import linear_fits
from jgprior.grouped.model.observation import Outputs
from jgprior.grouped.model.rows import one_tile_a_group
from jgprior.inference.method import Fit
from jgprior.models.layers import Design
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_NARROW = 64


def antithetic(key: Key, count: int, like: Vector) -> Float[Array, "count d"]:
    noise = jax.random.normal(key, (count // 2, len(like)), like.dtype)
    return jnp.vstack([noise, -noise])


class LinearFit(Fit):
    """The posterior of u: exact for normal noise, and otherwise Laplace's."""

    log_marginal: Scalar
    converged: Bool[Array, ""]
    mode: Float[Array, "seen"]
    root: Float[Array, "seen seen"]
    basis: Float[Array, "effects seen"] | None
    """Of the directions that the rows see, if those are few. In the others u keeps its prior."""

    def draws(self, key: Key, num_samples: int) -> Float[Array, "draws effects"]:
        if self.basis is None:
            return self.mode + antithetic(key, num_samples, self.mode) @ self.root.T
        noise = antithetic(key, num_samples, self.basis[:, 0])
        seen = noise @ self.basis
        return noise + (self.mode + seen @ self.root.T - seen) @ self.basis.T

    def failure(self) -> str | None:
        return None if self.converged else "The task's posterior was not found. Check its rows for NaN and wild values."

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged}


def fit_linear(likelihood: Likelihood, dispersion: Dispersion, design: Design, y: Any, weights: Vector) -> LinearFit:
    """A row of weight k counts as k rows. `log_marginal` has first derivatives in all the arguments."""
    loadings, basis = design.loadings, None
    if loadings.shape[1] > max(_NARROW, len(y)):
        # The evidence reads only loadings·loadingsᵀ, which a fixed basis of the rows' span keeps to first order.
        basis = jnp.linalg.qr(jax.lax.stop_gradient(loadings).T)[0]
        loadings = loadings @ basis
    table = Table(loadings, y, design.column, weights, jnp.zeros((len(y), 1), int))
    as_group = lambda leaf: jnp.asarray(leaf, loadings.dtype)[None]
    table, offset, dispersion = jax.tree.map(as_group, (table, design.offset, dispersion))
    outputs = Outputs(offset[..., None], table.x[:, :, None], dispersion, None, None)
    fits = linear_fits(likelihood, outputs, one_tile_a_group(table))
    converged = fits.converged[0]
    log_marginal = fits.log_evidence[0] * jnp.where(converged, 1, jnp.nan)
    return LinearFit(log_marginal, converged, fits.mode[0, 0], fits.root[0, 0], basis)
