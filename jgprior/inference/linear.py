"""The losses and derivatives of a model that is linear in θ, compiled once for any number of rows up to a capacity.

θ is flat, as `models.Linear` flattens it: the biases, the likelihood's own parameters, and then the weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import quick_jit
from jgprior._core.precision import precisely
from jgprior._core.trees import choose
from jgprior._core.types import Scalar, Vector
from jgprior.inference import curvature
from jgprior.models.likelihoods import Likelihood

_BLOCKS = ((256, 16), (1024, 64))
"""Rows in a block, and blocks. The loops stop after the last block that has rows."""
_COLUMNS_AT_ONCE = 8
_MAX_STEPS = 500
_jit = functools.partial(quick_jit, jit=jax.jit)


class LinearRows(NamedTuple):
    """The outputs are x·weight + bias + offset, and `log_noise` is added to the likelihood's `log_scale`."""

    x: Float[Any, "... inputs"]
    y: Float[Any, "..."]
    column: Float[Any, "..."]
    weights: Float[Any, "..."]
    offset: Float[Any, "... outputs"]
    log_noise: Float[Any, "..."]

    @classmethod
    def of(cls, x: Any, y: Any, column: Any, weights: Any = None) -> "LinearRows":
        n = len(x)
        return cls(
            x, np.asarray(y, float), column, np.ones(n) if weights is None else weights, np.zeros((n, 1)), np.zeros(n)
        )

    def take(self, rows: Any) -> "LinearRows":
        return LinearRows(*(leaf[rows] for leaf in self))


class Site(NamedTuple):
    """The rows' log-likelihood to second order: shift·θ − θᵀ·precision·θ/2."""

    precision: Float[Any, "d d"]
    shift: Float[Any, "d"]

    @classmethod
    def at(cls, theta: Any, gradient: Any, hessian: Any) -> "Site":
        values, vectors = np.linalg.eigh(hessian)
        precision = vectors * np.where(values > 1e-11 * values.max(initial=0), values, 0) @ vectors.T
        return cls(precision, precision @ theta - gradient)


def count_own(likelihood: Likelihood) -> tuple[int, int]:
    """The outputs of a row, and the likelihood's own parameters."""
    return math.prod(likelihood.output_shape), sum(value.size for value in likelihood.parameters().values())


def own_parameters(likelihood: Likelihood, flat: Any) -> dict[str, Any]:
    """By name, from the last axis."""
    found, start = {}, 0
    for name, value in sorted(likelihood.parameters().items()):
        found[name] = flat[..., start : (start := start + value.size)].reshape((*flat.shape[:-1], *value.shape))
    return found


def linear_like(likelihood: Likelihood, num_inputs: int) -> dict[str, np.ndarray]:
    """`Linear.init`, without JAX."""
    shape = likelihood.output_shape
    return {"bias": np.zeros(shape), **likelihood.parameters(), "weight": np.zeros((num_inputs, *shape))}


def coefficient_places(likelihood: Likelihood, size: int) -> np.ndarray:
    """Where θ has the coefficients of [1, x], as [coefficients, outputs]."""
    outputs, own = count_own(likelihood)
    return np.r_[:outputs, outputs + own : size].reshape(-1, outputs)


def _blocked(leaf: np.ndarray, shape: tuple[int, int], width: int | None = None, fill: float = 0) -> Any:
    found = np.zeros((shape[0] * shape[1], *(leaf.shape[1:] if width is None else [width])), leaf.dtype)
    found[(slice(len(leaf)), *map(slice, leaf.shape[1:]))] = leaf
    if fill:
        found[len(leaf) :] = fill
    return found.reshape(*shape, *found.shape[1:])


class Design(NamedTuple):
    """`LinearRows` in blocks, padded with rows of no weight and with columns of zeros."""

    likelihood: Likelihood
    blocks: LinearRows
    count: Any

    @classmethod
    def of(cls, likelihood: Likelihood, rows: LinearRows) -> "Design":
        n, width = len(rows.x), max(1, -(-rows.x.shape[1] // _COLUMNS_AT_ONCE)) * _COLUMNS_AT_ONCE
        large = 2048, math.ceil(2 ** (math.ceil(4 * math.log2(max(n, 1) / 2048)) / 4))
        size, capacity = next((each for each in _BLOCKS if n <= each[0] * each[1]), large)
        shape = capacity, size
        valid = (_blocked(leaf, shape, fill=1) for leaf in (rows.y, rows.column))  # 1 suits every likelihood
        blocks = _blocked(rows.x, shape, width), *valid, *(_blocked(leaf, shape) for leaf in rows[3:])
        return cls(likelihood, jax.device_put(LinearRows(*blocks)), np.asarray(-(-n // size)))

    @property
    def size(self) -> int:
        outputs, own = count_own(self.likelihood)
        return outputs * (1 + self.blocks.x.shape[-1]) + own

    def _arguments(self, z: Vector, block: LinearRows) -> Any:
        """Each row's outputs, and beside them the likelihood's parameters."""
        outputs, own = count_own(self.likelihood)
        linear = block.x @ z[outputs + own :].reshape(-1, outputs) + block.offset
        return z[: outputs + own] + jnp.pad(linear, ((0, 0), (0, own)))

    def _loss(self, arguments: Vector, row: LinearRows) -> Scalar:
        outputs = count_own(self.likelihood)[0]
        own = own_parameters(self.likelihood, arguments[outputs:])
        own |= {"log_scale": own["log_scale"] + row.log_noise} if "log_scale" in own else {}
        return self.likelihood.loss(own, arguments[:outputs].reshape(self.likelihood.output_shape), row.y, row.column)

    def _pull_back(self, slopes: Any, x: Any) -> Vector:
        return jnp.concatenate([slopes.sum(0), (x.T @ slopes[:, : count_own(self.likelihood)[0]]).ravel()])

    def _over_blocks(self, add: Callable[[Any, Any, LinearRows], Any], first: Any) -> Any:
        def step(index: Any, total: Any) -> Any:
            return add(total, index, LinearRows(*(leaf[index].astype(self.blocks.y.dtype) for leaf in self.blocks)))

        return jax.lax.fori_loop(0, self.count, step, first)

    def losses(self, z: Vector) -> Float[Any, "blocks rows"]:
        fill = lambda found, index, block: found.at[index].set(jax.vmap(self._loss)(self._arguments(z, block), block))
        return self._over_blocks(fill, jnp.zeros_like(self.blocks.y))

    def slope(self, z: Vector, pick: Callable[[Any], Any]) -> tuple[Any, Vector]:
        """The loss under each of the blocks' columns of weights, and the gradient under those that `pick` makes."""

        def add(total: Any, index: Any, block: LinearRows) -> Any:
            losses, slopes = jax.vmap(jax.value_and_grad(self._loss))(self._arguments(z, block), block)
            return total[0] + losses @ block.weights, total[1] + self._pull_back(
                pick(block.weights)[:, None] * slopes, block.x
            )

        return self._over_blocks(add, (jnp.zeros(self.blocks.weights.shape[-1], z.dtype), jnp.zeros_like(z)))

    def totals(self, z: Vector, lam: Scalar | None) -> tuple[Scalar, Vector, Scalar]:
        """Σ weight·ℓ, its gradient, and, if λ is given, ln Σ weight·exp(−λℓ)."""

        def add(total: Any, index: Any, block: LinearRows) -> Any:
            losses, slopes = jax.vmap(jax.value_and_grad(self._loss))(self._arguments(z, block), block)
            is_real = block.weights > 0
            losses, slopes = jnp.where(is_real, losses, 0), jnp.where(is_real[:, None], slopes, 0)
            log_sum = 0 if lam is None else jax.nn.logsumexp(jnp.log(block.weights) - lam * losses)
            gradient = self._pull_back(block.weights[:, None] * slopes, block.x)
            return total[0] + block.weights @ losses, total[1] + gradient, jnp.logaddexp(total[2], log_sum)

        return self._over_blocks(add, (jnp.zeros((), z.dtype), jnp.zeros_like(z), jnp.full((), -jnp.inf, z.dtype)))

    def curvature(self, z: Vector, weights: Any, spread: Any = None) -> tuple[Vector, Any, Vector]:
        """Σ weight·∇ℓ, and Σ weight·∇²ℓ + Σ spread·∇ℓ∇ℓᵀ; and Σ spread·∇ℓ."""
        outputs = count_own(self.likelihood)[0]

        def add(total: Any, index: Any, block: LinearRows) -> Any:
            both = lambda *each: (slope := jax.grad(self._loss)(*each), slope)
            bends, slopes = jax.vmap(jax.jacfwd(both, has_aux=True))(self._arguments(z, block), block)
            is_real, x = (weights[index] != 0)[:, None], block.x
            bends, slopes = (
                jnp.where(is_real[..., None], weights[index][:, None, None] * bends, 0),
                jnp.where(is_real, slopes, 0),
            )
            if spread is not None:
                bends += spread[index][:, None, None] * slopes[:, :, None] * slopes[:, None]
            cross = jnp.einsum("nak,ni->aik", bends[..., :outputs], x).reshape(bends.shape[1], -1)
            inner = jnp.tensordot(x, bends[:, :outputs, None, :outputs] * x[:, None, :, None], (0, 0))
            hessian = jnp.block([[bends.sum(0), cross], [cross.T, inner.reshape(cross.shape[1], -1)]])
            mean = 0 if spread is None else self._pull_back(spread[index][:, None] * slopes, x)
            return total[0] + self._pull_back(weights[index][:, None] * slopes, x), total[1] + hessian, total[2] + mean

        return self._over_blocks(add, (jnp.zeros_like(z), jnp.zeros((len(z), len(z)), z.dtype), jnp.zeros_like(z)))


def padded_to(array: np.ndarray, size: int) -> np.ndarray:
    """A vector with zeros, or a matrix with the identity."""
    found = np.zeros(size) if array.ndim == 1 else np.eye(size)
    found[tuple(map(slice, array.shape))] = array
    return found


@_jit
@precisely
def _curvature(design: Design, z: Vector) -> Any:
    return design.curvature(z, design.blocks.weights)[:2]


def site_at(design: Design, theta: np.ndarray) -> Site:
    gradient, hessian = map(np.asarray, _curvature(design, padded_to(theta, design.size)))
    return Site.at(theta, gradient[: len(theta)], hessian[: len(theta), : len(theta)])


class RidgePath(NamedTuple):
    fits: Float[Any, "strengths fits d"]
    """Without each fold, and last with all rows."""
    losses: Float[Any, "strengths"]
    """The total on the folds that were left out."""
    converged: Any
    hessian: Float[Any, "d d"]
    """Of the rows' loss, at the best strength's fit."""


@_jit
@precisely
def _ridge_path(design: Design, base: Scalar, precisions: Any, count: Any) -> RidgePath:
    num_folds, size = design.blocks.weights.shape[-1], design.size
    left_out, sizes = jnp.eye(num_folds + 1, num_folds, dtype=precisions.dtype), design.blocks.weights.sum((0, 1))

    def step(index: Any, state: Any) -> Any:
        path, starts, hessian = state
        added = precisions[jnp.maximum(index, 0)]
        root = jnp.linalg.cholesky(hessian + jnp.diag(base + added))
        inverse = jax.scipy.linalg.cho_solve((root, True), jnp.eye(size, dtype=root.dtype))

        def fit(start: Vector, fold: Vector) -> Any:
            precision = base + added * (1 - fold @ sizes / sizes.sum())

            def slope(z: Vector) -> Any:
                totals, gradient = design.slope(z, lambda weights: weights @ (1 - fold))
                return totals @ (1 - fold) + precision @ z**2 / 2, gradient + precision * z, totals @ fold

            # The pass before the first strength takes no step: it is there to find a first Hessian.
            return curvature.bfgs(slope, start, inverse, jnp.where(index < 0, 0, _MAX_STEPS), 1e-6)

        fits, converged, losses = jax.vmap(fit)(starts, left_out)
        hessian = design.curvature(fits[-1], design.blocks.weights.sum(-1))[1]
        best = jnp.where(losses.sum() <= path.losses.min(), hessian, path.hessian)
        logs = zip(path, (fits, losses.sum(), converged.all()), strict=False)
        return (
            choose(index < 0, path, RidgePath._make([*(log.at[index].set(new) for log, new in logs), best])),
            fits,
            hessian,
        )

    starts, blank, total = jnp.zeros((num_folds + 1, size)), jnp.zeros((size, size)), len(precisions)
    first = RidgePath(jnp.zeros((total, *starts.shape)), jnp.full(total, jnp.inf, float), jnp.ones(total, bool), blank)
    return jax.lax.fori_loop(-1, count, step, (first, starts, blank))[0]


def ridge_path(design: Design, base: float, precisions: np.ndarray, capacity: int) -> RidgePath:
    """Cross-validated modes of a convex likelihood, under the precision `base` plus each row of `precisions`.

    The strongest comes first, and a fold's fit takes its share of it. The design has a column of weights for each
    fold. Every fit starts from its own at the strength before, and
    takes BFGS steps from the one Hessian of all the rows. Any number of strengths up to `capacity` compiles once.
    """
    (count, size), padded = precisions.shape, np.ones((capacity, design.size))
    padded[:count, :size] = precisions
    fits, losses, converged, hessian = map(np.asarray, _ridge_path(design, base, padded, count))
    return RidgePath(fits[:count, :, :size], losses[:count], converged[:count], hessian[:size, :size])
