"""Gaussian priors for linear models that are the Jensen-gap prior to second order."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import as_float, checked_scalar, is_concrete
from jgprior._core.precision import precisely
from jgprior._core.trees import named_parameters, ravel
from jgprior._core.types import Batch, Number, Theta
from jgprior.errors import InputError
from jgprior.priors.independent import Normal
from jgprior.priors.multivariate import Matrix, MultivariateNormal
from jgprior.priors.tilted import spared_entries


@precisely
def cov_yx_matrix(batch: Batch, *, weights: ArrayLike | None = None) -> Matrix:
    """Cov(yx) = E[xxᵀ] − μμᵀ with μ = E[yx] and y = ±1. Labels may be given as 0/1 or ±1.

    >>> cov_yx_matrix((jnp.array([[1.0], [1.0]]), jnp.array([0, 1]))).tolist()
    [[1.0]]
    """
    x, y = as_float(batch[0]), jnp.asarray(batch[1])
    if x.ndim != 2 or y.shape != (len(x),):
        raise InputError(f"Cov(yx) needs x of shape (n, d) and y of shape (n,), but got {x.shape} and {y.shape}.")
    if is_concrete(y) and not (np.isin(y, (0, 1)).all() or np.isin(y, (-1, 1)).all()):
        raise InputError("Cov(yx) is for two classes, labelled 0/1 or ±1. Otherwise use the Jensen-gap prior.")
    signed = jnp.where(y[:, None] > 0, x, -x)
    return _second_moment(signed - jnp.average(signed, axis=0, weights=weights), weights)


@precisely
def cov_yx(
    base: Normal, reference: Batch, strength: Number, *, weights: ArrayLike | None = None, spare: Iterable[str] = ()
) -> MultivariateNormal:
    """base(θ)·exp(−strength·θᵀCov(yx)θ/2), normalised. π_J of logistic regression has strength n·λ²/4.

    θ is one vector, or a dict with `weight` and perhaps `bias`. The prior reads the reference's labels.
    """
    columns, x = _design(base.loc, as_float(reference[0]))
    return _tilt(base, columns, cov_yx_matrix((x, reference[1]), weights=weights), strength, spare)


@precisely
def g_prior(
    base: Normal, inputs: ArrayLike, strength: Number, *, weights: ArrayLike | None = None, spare: Iterable[str] = ()
) -> MultivariateNormal:
    """base(θ)·exp(−strength·θᵀE[xxᵀ]θ/2), normalised. Zellner's g-prior has strength n/(g·σ²).

    It needs no labels. θ is as in `cov_yx`; a matrix of weights gets one such prior per column.
    """
    columns, x = _design(base.loc, as_float(inputs))
    return _tilt(base, columns, _second_moment(x, weights), strength, spare)


def _second_moment(x: Float[Array, "n d"], weights: Any) -> Matrix:
    shares = jnp.ones(len(x), x.dtype) if weights is None else jnp.asarray(weights, x.dtype)
    return (x.T * (shares / shares.sum())) @ x


def _design(theta: Theta, x: Any) -> tuple[np.ndarray, Any]:
    """x with a column for any intercept, and where each column's coefficients sit in the flat θ."""
    positions, start = {}, 0
    for name, leaf in named_parameters(theta).items():
        positions[name] = np.arange(start, start + leaf.size).reshape(leaf.shape)
        start += leaf.size
    weight = positions.get("theta" if eqx.is_array(theta) else "weight")
    if weight is None or x.ndim != 2 or weight.shape[:1] != x.shape[1:]:
        raise InputError(
            f"This prior is for linear models: the base's `loc` must be one vector, or a dict with `weight`, "
            f"with an entry for each column of x {x.shape}. For other models, use the Jensen-gap prior."
        )
    weight = weight.reshape(len(weight), -1)
    if "bias" not in positions:
        return weight, x
    return np.vstack([weight, positions["bias"].reshape(1, -1)]), jnp.column_stack([x, jnp.ones(len(x), x.dtype)])


def _tilt(base: Normal, columns: np.ndarray, matrix: Matrix, strength: Number, spare: Iterable[str]) -> Any:
    loc, scale = base.flat_parameters()
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    # Rounding leaves a singular matrix with eigenvalues near eps, which a large strength would magnify.
    eigenvalues = jnp.where(eigenvalues < 4 * jnp.finfo(matrix.dtype).eps * eigenvalues[-1], 0, eigenvalues)
    block = jnp.sqrt(checked_scalar("strength", strength)) * (vectors * jnp.sqrt(eigenvalues)).T
    root = jnp.zeros((columns.size, len(loc)), loc.dtype)
    root = root.at[:, columns.T.ravel()].set(jnp.kron(jnp.eye(columns.shape[1]), block).astype(loc.dtype))
    root = jnp.where(spared_entries(base.loc, spare), 0, root)
    centred = MultivariateNormal(base.loc, root=jnp.vstack([root, jnp.diag(1 / scale)]))
    mean = jax.scipy.linalg.cho_solve((centred.root, False), loc / scale**2)
    return eqx.tree_at(lambda prior: prior.loc, centred, ravel(base.loc)[1](mean))
