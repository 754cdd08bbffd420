"""The losses and derivatives of a model that is linear in θ, compiled once for any number of rows up to a capacity.

θ is flat, as `models.Linear` flattens it: the biases, the dispersion parameters, and then the weights. A row's
loss ℓ depends on θ only through its few *arguments* a = A·θ + offset: its outputs, and the dispersion. So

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
from jgprior._core.loops import counted_loop
from jgprior._core.types import Scalar, Vector
from jgprior.models.layout import dispersion_by_name, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table, or_zero

_BLOCKS = ((256, 16), (1024, 64))
"""Rows in a block, and blocks. The loops stop after the last block that has rows."""
_COLUMNS_AT_ONCE = 8
_LARGE_BLOCK = 2048


class Site(NamedTuple):
    """The rows' log-likelihood to second order: shift·θ − θᵀ·precision·θ/2."""

    precision: Float[Any, "d d"]
    shift: Float[Any, "d"]

    @classmethod
    def at(cls, theta: Any, gradient: Any, hessian: Any) -> "Site":
        values, vectors = np.linalg.eigh(hessian)
        precision = vectors * np.where(values > 1e-11 * values.max(initial=0), values, 0) @ vectors.T
        return cls(precision, precision @ theta - gradient)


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
    """Σ weight·∇²ℓ + Σ outer_weights·∇ℓ∇ℓᵀ."""
    outer_gradient: Vector
    """Σ outer_weights·∇ℓ."""


def _row_loss(likelihood: Likelihood, arguments: Vector, row: Table) -> Scalar:
    outputs = layout_of(likelihood).outputs
    dispersion = dispersion_by_name(likelihood, arguments[outputs:])
    if "log_scale" in dispersion:
        dispersion["log_scale"] += row.log_noise
    return likelihood.loss(dispersion, arguments[:outputs].reshape(likelihood.output_shape), row.y, row.column)


@quick_jit(jit=jax.jit)
def _argument_gradients(likelihood: Likelihood, arguments: Any, rows: Table) -> Any:
    return jax.vmap(jax.grad(_row_loss, 1), (None, 0, 0))(likelihood, arguments, rows)


def row_gradients(likelihood: Likelihood, rows: Table, theta: np.ndarray) -> Float[Any, "rows arguments"]:
    """∇ₐℓ, unweighted."""
    (outputs, num_dispersions), count = layout_of(likelihood), rows.num_rows
    arguments = np.tile(theta[: outputs + num_dispersions], (count, 1))
    arguments[:, :outputs] += rows.x @ theta[outputs + num_dispersions :].reshape(-1, outputs) + or_zero(rows.offset)
    shape = -(-count // _LARGE_BLOCK), _LARGE_BLOCK
    by_row = arguments, rows.y, rows.column, np.zeros(count) + or_zero(rows.log_noise)
    blocks = zip(*(_blocked(np.asarray(leaf, float), shape, fill=1) for leaf in by_row), strict=True)
    gradients = [
        _argument_gradients(likelihood, block, Table(None, y, column, None, None, log_noise=log_noise))
        for block, y, column, log_noise in blocks
    ]
    return np.concatenate(gradients)[:count]


class Design(NamedTuple):
    """A table in blocks, padded with rows of no weight and with columns of zeros."""

    likelihood: Likelihood
    blocks: Table
    count: Any
    """Of the blocks that have rows."""

    @classmethod
    def of(cls, likelihood: Likelihood, rows: Table) -> "Design":
        count, num_inputs = rows.x.shape
        shape = _blocks_for(count)
        width = max(1, math.ceil(num_inputs / _COLUMNS_AT_ONCE)) * _COLUMNS_AT_ONCE
        blocks = Table(
            x=_blocked(rows.x, shape, width),
            y=_blocked(rows.y, shape, fill=1),  # 1 suits every likelihood
            column=_blocked(rows.column, shape, fill=1),
            weights=_blocked(rows.weights, shape),
            codes=None,
            offset=_blocked(np.zeros((count, 1)) + or_zero(rows.offset), shape),
            log_noise=_blocked(np.zeros(count) + or_zero(rows.log_noise), shape),
        )
        return cls(likelihood, jax.device_put(blocks), np.asarray(math.ceil(count / shape[1])))

    @property
    def size(self) -> int:
        outputs, num_dispersions = layout_of(self.likelihood)
        return outputs * (1 + self.blocks.x.shape[-1]) + num_dispersions

    def _arguments(self, z: Vector, block: Table) -> Any:
        """Each row's outputs, and beside them the likelihood's parameters."""
        outputs, num_dispersions = layout_of(self.likelihood)
        linear = block.x @ z[outputs + num_dispersions :].reshape(-1, outputs) + block.offset
        return z[: outputs + num_dispersions] + jnp.pad(linear, ((0, 0), (0, num_dispersions)))

    def _loss(self, arguments: Vector, row: Table) -> Scalar:
        return _row_loss(self.likelihood, arguments, row)

    def _losses_and_gradients(self, z: Vector, block: Table) -> tuple[Any, Any]:
        return jax.vmap(jax.value_and_grad(self._loss))(self._arguments(z, block), block)

    def _sum_gradients(self, gradients: Float[Any, "rows arguments"], x: Float[Any, "rows inputs"]) -> Vector:
        """Σ Aᵀ·gradient."""
        outputs = layout_of(self.likelihood).outputs
        return jnp.concatenate([gradients.sum(0), (x.T @ gradients[:, :outputs]).ravel()])

    def _sum_hessians(self, hessians: Float[Any, "rows arguments arguments"], x: Float[Any, "rows inputs"]) -> Any:
        """Σ Aᵀ·Hessian·A."""
        outputs = layout_of(self.likelihood).outputs
        across = jnp.einsum("nak,ni->aik", hessians[..., :outputs], x).reshape(hessians.shape[1], -1)
        by_row = hessians[:, :outputs, None, :outputs] * x[:, None, :, None]
        of_weights = jnp.tensordot(x, by_row, (0, 0)).reshape(across.shape[1], -1)
        return jnp.block([[hessians.sum(0), across], [across.T, of_weights]])

    def _over_blocks(self, add: Callable[[Any, Any, Table], Any], first: Any) -> Any:
        def step(index: Any, total: Any) -> Any:
            return add(total, index, jax.tree.map(lambda leaf: leaf[index].astype(self.blocks.y.dtype), self.blocks))

        return counted_loop(0, self.count, step, first, len(self.blocks.y))

    def losses(self, z: Vector) -> Float[Any, "blocks rows"]:
        def fill(losses: Any, index: Any, block: Table) -> Any:
            return losses.at[index].set(jax.vmap(self._loss)(self._arguments(z, block), block))

        return self._over_blocks(fill, jnp.zeros_like(self.blocks.y))

    def by_fold(self, z: Vector, kept: Float[Any, "folds"]) -> tuple[Float[Any, "folds"], Vector]:
        """With a column of weights for each fold: every fold's loss, and the gradient of those that are `kept`."""

        def add(totals: Any, index: Any, block: Table) -> Any:
            fold_losses, gradient = totals
            losses, gradients = self._losses_and_gradients(z, block)
            gradient += self._sum_gradients((block.weights @ kept)[:, None] * gradients, block.x)
            return fold_losses + losses @ block.weights, gradient

        return self._over_blocks(add, (jnp.zeros(len(kept), z.dtype), jnp.zeros_like(z)))

    def totals(self, z: Vector, lam: Scalar | None) -> Totals:
        def add(totals: Totals, index: Any, block: Table) -> Totals:
            losses, gradients = self._losses_and_gradients(z, block)
            is_real = block.weights > 0
            losses = jnp.where(is_real, losses, 0)
            gradients = jnp.where(is_real[:, None], block.weights[:, None] * gradients, 0)
            log_likelihood = 0 if lam is None else jax.nn.logsumexp(jnp.log(block.weights) - lam * losses)
            return Totals(
                loss=totals.loss + block.weights @ losses,
                gradient=totals.gradient + self._sum_gradients(gradients, block.x),
                log_likelihood=jnp.logaddexp(totals.log_likelihood, log_likelihood),
            )

        zero = jnp.zeros((), z.dtype)
        return self._over_blocks(add, Totals(zero, jnp.zeros_like(z), zero - jnp.inf))

    def curvature(self, z: Vector, weights: Float[Any, "blocks rows"], outer_weights: Any = None) -> Curvature:
        def gradient_twice(arguments: Vector, row: Table) -> tuple[Vector, Vector]:
            row_gradient = jax.grad(self._loss)(arguments, row)
            return row_gradient, row_gradient

        def add(totals: Curvature, index: Any, block: Table) -> Curvature:
            hessians, gradients = jax.vmap(jax.jacfwd(gradient_twice, has_aux=True))(self._arguments(z, block), block)
            block_weights = weights[index][:, None]
            gradients = jnp.where(block_weights != 0, gradients, 0)
            hessians = jnp.where(block_weights[..., None] != 0, block_weights[..., None] * hessians, 0)
            outer_gradient = totals.outer_gradient
            if outer_weights is not None:
                weighted = outer_weights[index][:, None] * gradients
                hessians += weighted[:, :, None] * gradients[:, None]
                outer_gradient += self._sum_gradients(weighted, block.x)
            gradient = totals.gradient + self._sum_gradients(block_weights * gradients, block.x)
            return Curvature(gradient, totals.hessian + self._sum_hessians(hessians, block.x), outer_gradient)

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
