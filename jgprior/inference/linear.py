"""The losses and derivatives of a model that is linear in θ, compiled once for any number of rows up to a capacity.

θ is flat, as `models.Linear` flattens it: the biases, the likelihood's own parameters, and then the weights. A row's
loss ℓ depends on θ only through its few *arguments* a = A·θ + offset: its outputs, and those own parameters. So

    ∇θ Σ w·ℓ = Σ w·Aᵀ·∇ₐℓ,        ∇²θ Σ w·ℓ = Σ w·Aᵀ·∇²ₐℓ·A

JAX differentiates in a alone, and the products with A are products with the rows' inputs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import quick_jit
from jgprior._core.types import Scalar, Vector
from jgprior.models.likelihoods import Likelihood

_BLOCKS = ((256, 16), (1024, 64))
"""Rows in a block, and blocks. The loops stop after the last block that has rows."""
_COLUMNS_AT_ONCE = 8
_LARGE_BLOCK = 2048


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
        count = len(x)
        weights = np.ones(count) if weights is None else weights
        return cls(x, np.asarray(y, float), column, weights, np.zeros((count, 1)), np.zeros(count))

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


def _own_at_zero(likelihood: Likelihood) -> dict[str, Any]:
    return type(likelihood).parameters(likelihood)  # Equinox takes 0.1 ms to bind a method


def count_own(likelihood: Likelihood) -> tuple[int, int]:
    """The outputs of a row, and the likelihood's own parameters."""
    return math.prod(likelihood.output_shape), sum(value.size for value in _own_at_zero(likelihood).values())


def own_parameters(likelihood: Likelihood, flat: Any) -> dict[str, Any]:
    """By name, from the last axis."""
    by_name, start = {}, 0
    for name, like in sorted(_own_at_zero(likelihood).items()):
        by_name[name] = flat[..., start : start + like.size].reshape((*flat.shape[:-1], *like.shape))
        start += like.size
    return by_name


def linear_like(likelihood: Likelihood, num_inputs: int) -> dict[str, np.ndarray]:
    """`Linear.init`, without JAX."""
    shape = likelihood.output_shape
    return {"bias": np.zeros(shape), **_own_at_zero(likelihood), "weight": np.zeros((num_inputs, *shape))}


def coefficient_places(likelihood: Likelihood, size: int) -> np.ndarray:
    """Where θ has the coefficients of [1, x], as [coefficients, outputs]."""
    outputs, own = count_own(likelihood)
    return np.r_[:outputs, outputs + own : size].reshape(-1, outputs)


def _blocks_for(count: int) -> tuple[int, int]:
    """The number of blocks, and the rows in each. Past the fixed shapes, the number grows by steps of 2^¼."""
    for size, capacity in _BLOCKS:
        if count <= size * capacity:
            return capacity, size
    steps = math.ceil(4 * math.log2(count / _LARGE_BLOCK))
    return math.ceil(2 ** (steps / 4)), _LARGE_BLOCK


def _blocked(leaf: np.ndarray, shape: tuple[int, int], width: int | None = None, fill: float = 0) -> np.ndarray:
    trailing = leaf.shape[1:] if width is None else (width,)
    padded = np.zeros((math.prod(shape), *trailing), leaf.dtype)
    padded[tuple(map(slice, leaf.shape))] = leaf
    if fill:
        padded[len(leaf) :] = fill
    return padded.reshape(*shape, *trailing)


class Totals(NamedTuple):
    loss: Scalar
    gradient: Vector
    log_likelihood: Scalar
    """ln Σ weight·exp(−λℓ), if λ was given."""


class Curvature(NamedTuple):
    gradient: Vector
    """Σ weight·∇ℓ."""
    hessian: Float[Any, "d d"]
    """Σ weight·∇²ℓ + Σ spread·∇ℓ∇ℓᵀ."""
    spread_gradient: Vector
    """Σ spread·∇ℓ."""


class Design(NamedTuple):
    """`LinearRows` in blocks, padded with rows of no weight and with columns of zeros."""

    likelihood: Likelihood
    blocks: LinearRows
    count: Any
    """Of the blocks that have rows."""

    @classmethod
    def of(cls, likelihood: Likelihood, rows: LinearRows) -> "Design":
        count, num_inputs = rows.x.shape
        shape = _blocks_for(count)
        width = max(1, math.ceil(num_inputs / _COLUMNS_AT_ONCE)) * _COLUMNS_AT_ONCE
        blocks = LinearRows(
            x=_blocked(rows.x, shape, width),
            y=_blocked(rows.y, shape, fill=1),  # 1 suits every likelihood
            column=_blocked(rows.column, shape, fill=1),
            weights=_blocked(rows.weights, shape),
            offset=_blocked(rows.offset, shape),
            log_noise=_blocked(rows.log_noise, shape),
        )
        return cls(likelihood, jax.device_put(blocks), np.asarray(math.ceil(count / shape[1])))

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

    def _losses_and_slopes(self, z: Vector, block: LinearRows) -> tuple[Any, Any]:
        return jax.vmap(jax.value_and_grad(self._loss))(self._arguments(z, block), block)

    def _pull_back(self, slopes: Float[Any, "rows arguments"], x: Float[Any, "rows inputs"]) -> Vector:
        """Σ Aᵀ·slope."""
        outputs = count_own(self.likelihood)[0]
        return jnp.concatenate([slopes.sum(0), (x.T @ slopes[:, :outputs]).ravel()])

    def _pull_back_twice(self, bends: Float[Any, "rows arguments arguments"], x: Float[Any, "rows inputs"]) -> Any:
        """Σ Aᵀ·bend·A."""
        outputs = count_own(self.likelihood)[0]
        across = jnp.einsum("nak,ni->aik", bends[..., :outputs], x).reshape(bends.shape[1], -1)
        by_row = bends[:, :outputs, None, :outputs] * x[:, None, :, None]
        of_weights = jnp.tensordot(x, by_row, (0, 0)).reshape(across.shape[1], -1)
        return jnp.block([[bends.sum(0), across], [across.T, of_weights]])

    def _over_blocks(self, add: Callable[[Any, Any, LinearRows], Any], first: Any) -> Any:
        def step(index: Any, total: Any) -> Any:
            return add(total, index, LinearRows(*(leaf[index].astype(self.blocks.y.dtype) for leaf in self.blocks)))

        return jax.lax.fori_loop(0, self.count, step, first)

    def losses(self, z: Vector) -> Float[Any, "blocks rows"]:
        def fill(losses: Any, index: Any, block: LinearRows) -> Any:
            return losses.at[index].set(jax.vmap(self._loss)(self._arguments(z, block), block))

        return self._over_blocks(fill, jnp.zeros_like(self.blocks.y))

    def by_fold(self, z: Vector, kept: Float[Any, "folds"]) -> tuple[Float[Any, "folds"], Vector]:
        """With a column of weights for each fold: every fold's loss, and the gradient of those that are `kept`."""

        def add(totals: Any, index: Any, block: LinearRows) -> Any:
            fold_losses, gradient = totals
            losses, slopes = self._losses_and_slopes(z, block)
            gradient += self._pull_back((block.weights @ kept)[:, None] * slopes, block.x)
            return fold_losses + losses @ block.weights, gradient

        return self._over_blocks(add, (jnp.zeros(len(kept), z.dtype), jnp.zeros_like(z)))

    def totals(self, z: Vector, lam: Scalar | None) -> Totals:
        def add(totals: Totals, index: Any, block: LinearRows) -> Totals:
            losses, slopes = self._losses_and_slopes(z, block)
            is_real = block.weights > 0
            losses = jnp.where(is_real, losses, 0)
            slopes = jnp.where(is_real[:, None], block.weights[:, None] * slopes, 0)
            log_likelihood = 0 if lam is None else jax.nn.logsumexp(jnp.log(block.weights) - lam * losses)
            return Totals(
                loss=totals.loss + block.weights @ losses,
                gradient=totals.gradient + self._pull_back(slopes, block.x),
                log_likelihood=jnp.logaddexp(totals.log_likelihood, log_likelihood),
            )

        zero = jnp.zeros((), z.dtype)
        return self._over_blocks(add, Totals(zero, jnp.zeros_like(z), zero - jnp.inf))

    def curvature(self, z: Vector, weights: Float[Any, "blocks rows"], spread: Any = None) -> Curvature:
        def slope_twice(arguments: Vector, row: LinearRows) -> tuple[Vector, Vector]:
            slope = jax.grad(self._loss)(arguments, row)
            return slope, slope

        def add(totals: Curvature, index: Any, block: LinearRows) -> Curvature:
            bends, slopes = jax.vmap(jax.jacfwd(slope_twice, has_aux=True))(self._arguments(z, block), block)
            own_weights = weights[index][:, None]
            slopes = jnp.where(own_weights != 0, slopes, 0)
            bends = jnp.where(own_weights[..., None] != 0, own_weights[..., None] * bends, 0)
            spread_gradient = totals.spread_gradient
            if spread is not None:
                spread_slopes = spread[index][:, None] * slopes
                bends += spread_slopes[:, :, None] * slopes[:, None]
                spread_gradient += self._pull_back(spread_slopes, block.x)
            gradient = totals.gradient + self._pull_back(own_weights * slopes, block.x)
            return Curvature(gradient, totals.hessian + self._pull_back_twice(bends, block.x), spread_gradient)

        zeros = jnp.zeros_like(z)
        return self._over_blocks(add, Curvature(zeros, jnp.zeros((len(z), len(z)), z.dtype), zeros))


def padded_to(array: np.ndarray, size: int) -> np.ndarray:
    """A vector with zeros, or a matrix with the identity."""
    padded = np.zeros(size) if array.ndim == 1 else np.eye(size)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@quick_jit(jit=jax.jit, precise=True)
def _curvature(design: Design, z: Vector) -> Any:
    return design.curvature(z, design.blocks.weights)[:2]


def site_at(design: Design, theta: np.ndarray) -> Site:
    gradient, hessian = map(np.asarray, _curvature(design, padded_to(theta, design.size)))
    return Site.at(theta, gradient[: len(theta)], hessian[: len(theta), : len(theta)])
