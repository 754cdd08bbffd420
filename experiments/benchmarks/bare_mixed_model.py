"""A mixed model by maximum likelihood in plain JAX, with nothing of jgprior's: the least that such a fit can cost.

Every coefficient varies, with a full covariance. Normal rows enter by each group's sums of squares. Binary rows lie
in tiles of 8, and get Laplace's approximation. There is one compiled function, and SciPy's L-BFGS-B around it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

_TILE = 8


def _solve(matrices: Any, vectors: Any) -> tuple[Any, Any]:
    """H⁻¹v and ln det H for every group, by elimination unrolled over the coefficients."""
    size = vectors.shape[-1]
    both, log_determinant = jnp.concatenate([matrices, vectors[..., None]], axis=-1), 0.0
    for index in range(size):
        pivot = both[:, index, index]
        row = both[:, index] / pivot[:, None]
        multiples = both[:, :, index] - (np.arange(size) == index)
        both = both - multiples[..., None] * row[:, None]
        log_determinant += jnp.log(pivot)
    return both[..., size], log_determinant


def _unpacked(flat: Any, size: int) -> tuple[Any, Any]:
    return flat[:size], jnp.tril(flat[size : size + size**2].reshape(size, size))


def _normal(flat: Any, modes: Any, sums: Any, count: int) -> tuple[Any, Any]:
    size = sums.shape[-1] - 1
    (mean, root), precision = _unpacked(flat, size), jnp.exp(-2 * flat[-1])
    error = jnp.append(-mean, 1)
    pulls = precision * (sums @ error)[:, :size] @ root
    modes, log_determinant = _solve(np.eye(size) + precision * root.T @ sums[:, :size, :size] @ root, pulls)
    squares = precision * error @ sums.sum(0) @ error - jnp.sum(pulls * modes)
    return (squares + log_determinant.sum()) / 2 + count * (flat[-1] + np.log(2 * np.pi) / 2), modes


def _binary(flat: Any, modes: Any, x: Any, y: Any, mask: Any, group: Any) -> tuple[Any, Any]:
    total = lambda by_tile: jax.ops.segment_sum(by_tile, group, len(modes), indices_are_sorted=True)

    def newton(flat: Any, modes: Any) -> tuple[Any, Any, Any]:
        mean, root = _unpacked(flat, x.shape[-1])
        z = x @ root
        logits = x @ mean + jnp.sum(z * modes[group, None], axis=-1)
        chances = jax.nn.sigmoid(logits)
        gradient = total(jnp.einsum("tr,tri->ti", mask * (chances - y), z)) + modes
        hessian = total(jnp.einsum("tr,tri,trj->tij", mask * chances * (1 - chances), z, z)) + np.eye(z.shape[-1])
        energy = jnp.sum(mask * (jax.nn.softplus(logits) - y * logits)) + jnp.sum(modes**2) / 2
        return energy, *_solve(hessian, gradient)

    def step(state: Any) -> Any:
        move = newton(jax.lax.stop_gradient(flat), state[0])[1]
        return state[0] - move / jnp.maximum(1, jnp.abs(move).max(1, keepdims=True)), jnp.abs(move).max(), state[2] + 1

    modes = jax.lax.while_loop(lambda state: (state[1] > 1e-6) & (state[2] < 50), step, (modes, 1.0, 0))[0]
    modes -= newton(flat, modes)[1]  # one more step carries the mode's derivative
    energy, _, log_determinant = newton(flat, modes)
    return energy + log_determinant.sum() / 2, modes


def fit(x: np.ndarray, y: np.ndarray, groups: np.ndarray, *, is_binary: bool) -> float:
    """The greatest ln evidence. x has standardised columns after a column of ones, and `groups` counts from 0."""
    order, sizes, size = np.argsort(groups, kind="stable"), np.bincount(groups), x.shape[1]
    tiles = -(-sizes // _TILE)
    places = np.repeat((np.cumsum(tiles) - tiles) * _TILE - np.cumsum(sizes) + sizes, sizes) + np.arange(len(y))
    unit = 1.0 if is_binary else y.std()
    table = np.zeros((tiles.sum() * _TILE, size + 1))
    table[places] = np.column_stack([x, y / unit])[order]
    table = table.reshape(-1, _TILE, size + 1)
    if is_binary:
        energy, rows = (
            _binary,
            (table[..., :size], table[..., size], table[..., 0], np.arange(len(sizes)).repeat(tiles)),
        )
    else:
        energy, rows = _normal, (np.add.reduceat(table.mT @ table, np.cumsum(tiles) - tiles), len(y))
    with jax.enable_x64(True):
        compiled, rows = jax.jit(jax.value_and_grad(energy, has_aux=True)), jax.device_put(rows)
        modes = jnp.zeros((len(sizes), size))

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal modes
            (value, modes), gradient = compiled(flat, modes, *rows)
            return float(value) / len(sizes), np.asarray(gradient) / len(sizes)

        start = np.r_[np.zeros(size), 0.5 * np.eye(size).ravel(), 0]
        best = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-11})
    return -best.fun * len(sizes) - len(y) * np.log(unit)
