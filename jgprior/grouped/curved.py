"""Groups whose outputs are a user's curve of their coefficients, mean + root·u.

The curve is given one group at a time, with its rows in their order, so each group is one tile. Padding repeats its
last row. A group's posterior is weighted draws of Laplace's Gaussian, since a curve bends what is Gaussian in u.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.trees import choose
from jgprior.grouped.laplace import LEAST_PIVOT, Nodes
from jgprior.grouped.model import Population, Posteriors
from jgprior.grouped.nonlinear import RELATIVE_STEP, Integrals, integrals
from jgprior.grouped.rows import Rows, Table, tiled
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood

ROWS_A_CHUNK = 512
DRAWS_A_TILE = 64
_LEAST_TILE = 16


def tile_for(size: int) -> int:
    """There are few, so that one group's program serves the next."""
    return _LEAST_TILE * 4 ** int(np.ceil(np.log2(max(size, _LEAST_TILE) / _LEAST_TILE) / 2))


def _padded(x: Float[Any, "tiles tile features"], is_real: Any) -> Any:
    """A tile with no rows takes the first tile's."""
    last = jnp.take_along_axis(x, jnp.maximum(is_real.sum(1) - 1, 0)[:, None, None], axis=1)
    x = jnp.where(is_real[..., None], x, last).astype(float)
    return jnp.where(is_real[:, :1, None], x, x[:1])


def posteriors(
    likelihood: Likelihood,
    curve: Curve,
    unpack: Callable[[Any], Population],
    packed: Float[Any, "groups parameters"],
    rows: Rows,
    start: Any,
    nodes: Nodes,
) -> tuple[Any, Posteriors]:
    """The gradient in each group's packed population, and the posteriors. Their `design` is the curve's Jacobian."""

    def parts(parameters: Any, u: Any) -> tuple[Any, dict[str, Any]]:
        population = jax.tree.map(lambda leaf: leaf[0], unpack(parameters[None]))
        return population.mean + jnp.sum(population.root * u, axis=-1), population.own

    def total_loss(outputs: Any, own: dict[str, Any], tile: Any) -> Any:
        return jnp.sum(tile.weights * likelihood.loss(own, outputs, tile.y, tile.column))

    def energy(parameters: Any, u: Any, tile: Any) -> Any:
        coefficients, own = parts(parameters, u)
        return total_loss(curve(coefficients, tile.x), own, tile) + jnp.sum(u**2) / 2

    def at_mode(parameters: Any, u: Any, tile: Any) -> tuple[Any, Any]:
        coefficients, own = parts(parameters, u)
        size = len(coefficients)
        points = coefficients + RELATIVE_STEP * np.vstack([np.zeros(size), np.eye(size)]) * (
            jnp.abs(coefficients) + 0.1
        )
        values = jax.vmap(curve, (0, None))(points, tile.x)
        outputs, design = values[0], (values[1:] - values[0]).T / jnp.diag(points[1:] - coefficients)
        slopes = lambda outputs: jax.grad(total_loss)(outputs, own, tile)
        bends, is_real = jax.jvp(slopes, (outputs,), (jnp.ones_like(outputs),))[1], tile.weights > 0
        return jnp.where(is_real[:, None], design, 0), jnp.where(is_real, bends, 0)

    tiles = rows._replace(x=_padded(rows.x, rows.weights > 0))
    groups = integrals(energy, packed, tiles, start, nodes, LEAST_PIVOT)
    # The curve may be undefined on the rows that stand in for an empty group.
    blank = Integrals(0.0, 0.0, 0.0, np.eye(start.shape[1]), True)
    groups = jax.vmap(lambda own, count: choose(count > 0, own, blank))(groups, rows.weights.sum(1))
    design, bends = jax.vmap(at_mode)(packed, groups.mode, tiles)
    gaussians = Posteriors.of_one_level(groups.log_evidence, groups.mode, groups.root)
    return groups.gradient, gaussians._replace(converged=groups.converged, bends=bends[..., None, None], design=design)


def _of_tiles(likelihood: Likelihood, curve: Curve, coefficients: Any, own: dict[str, Any], tiles: Any) -> Any:
    def of_draw(coefficients: Any, x: Any, y: Any, column: Any, weights: Any) -> Any:
        outputs = curve(coefficients, x)
        return outputs, jnp.sum(weights * likelihood.loss(own, outputs, y, column), where=weights > 0)

    x = _padded(tiles[0], tiles[-1] > 0)
    return jax.vmap(jax.vmap(of_draw, (0, None, None, None, None)))(coefficients, x, *tiles[1:])


_compiled = quick_jit(_of_tiles, jax.jit, SHORT_AXES)


def as_tiles(table: Table) -> Rows:
    return tiled(table, tile_for(int(table.sizes.max())))


def evaluated(
    likelihood: Likelihood,
    curve: Curve,
    coefficients: Float[Any, "groups draws terms"],
    own: dict[str, Any],
    tiles: Rows,
) -> tuple[Float[Any, "groups draws tile"], Float[Any, "groups draws"]]:
    """Each draw's outputs, and its total loss on the group's rows."""
    num_groups, num_draws, size = coefficients.shape
    repeats, step = -(-num_draws // DRAWS_A_TILE), max(ROWS_A_CHUNK // tiles.y.shape[1], 1)
    padded = coefficients[:, np.arange(repeats * DRAWS_A_TILE) % num_draws].reshape(-1, DRAWS_A_TILE, size)
    own = {name: np.asarray(value, float) for name, value in own.items()}
    results = []
    for first in range(0, len(padded), step):
        items = np.minimum(np.arange(first, first + step), len(padded) - 1)
        results.append(_compiled(likelihood, curve, padded[items], own, [leaf[items // repeats] for leaf in tiles[:4]]))
    outputs, losses = (np.concatenate(leaves)[: len(padded)] for leaves in zip(*results, strict=True))
    return outputs.reshape(num_groups, -1, outputs.shape[-1])[:, :num_draws], losses.reshape(num_groups, -1)[
        :, :num_draws
    ]


def in_blocks(table: Table, num_draws: int) -> Iterator[tuple[np.ndarray, np.ndarray, Rows]]:
    """Some whole groups of like size at a time: their numbers, their rows' places in order, and their tiles."""
    sizes, order = table.sizes, np.argsort(table.groups, kind="stable")
    distinct, size_class = np.unique(sizes, return_inverse=True)
    lengths, starts = np.array([*map(tile_for, distinct)])[size_class], np.cumsum(sizes) - sizes
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for groups in np.array_split(alike, min(len(alike) * length * num_draws // 2**21 + 1, len(alike))):
            own = sizes[groups]
            places = order[np.arange(own.sum()) + np.repeat(starts[groups] - np.cumsum(own) + own, own)]
            yield groups, places, as_tiles(table.take(places))


def values_at(
    likelihood: Likelihood, curve: Curve, table: Table, coefficients: Float[Any, "*groups draws terms"]
) -> Float[Any, "rows draws"]:
    """The coefficients are each group's own, or else the same for all."""
    by_group = np.broadcast_to(coefficients, (len(table.sizes), *coefficients.shape[-2:]))
    values = np.zeros((len(table.y), by_group.shape[1]))
    for groups, places, tiles in in_blocks(table, max(by_group.shape[1], DRAWS_A_TILE)):
        outputs = evaluated(likelihood, curve, by_group[groups], likelihood.parameters(), tiles)[0]
        values[places] = outputs.swapaxes(1, 2)[tiles.weights > 0]
    return values
