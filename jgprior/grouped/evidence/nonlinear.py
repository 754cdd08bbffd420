"""Groups whose outputs are any smooth function of their coefficients, mean + root·u.

The predictor is given one group at a time, with its rows in their order, so each group is one tile. Padding repeats
its last row. Under normal noise, a process in time is part of the noise, as it is for a linear mean.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.trees import choose
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.grouped.evidence.differences import RELATIVE_STEP, Integrals, integrals
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.laplace import LEAST_PIVOT, Nodes
from jgprior.grouped.evidence.normal import Noise
from jgprior.grouped.model.observation import with_arguments
from jgprior.grouped.model.rows import Rows, tiled
from jgprior.models.layout import Dispersion, dispersion_by_name, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.process import Process
from jgprior.models.table import Table, concatenated_ranges
from jgprior.priors.populations import Population, taken

ROWS_A_CHUNK = 512
DRAWS_A_TILE = 64
_LEAST_TILE = 16
_NUMBERS_AT_ONCE = 2**21


def tile_for(size: int) -> int:
    """There are few, so that one group's program serves the next."""
    return _LEAST_TILE * 4 ** int(np.ceil(np.log2(max(size, _LEAST_TILE) / _LEAST_TILE) / 2))


def as_tiles(table: Table) -> Rows:
    return tiled(table, tile_for(int(table.sizes.max())))


def padded(x: Float[Any, "tiles tile features"], is_real: Bool[Any, "tiles tile"]) -> Float[Any, "tiles tile features"]:
    """A tile with no rows takes the first tile's."""
    last = jnp.take_along_axis(x, jnp.maximum(is_real.sum(1) - 1, 0)[:, None, None], axis=1)
    x = jnp.where(is_real[..., None], x, last).astype(float)
    return jnp.where(is_real[:, :1, None], x, x[:1])


def _noise(likelihood: Likelihood, dispersion: Dispersion, process: Process, tile: Rows) -> Noise:
    return Noise.of(likelihood, *taken((dispersion, process, tile._replace(group=None)), None))


def group_loss(
    likelihood: Likelihood, outputs: Float[Any, "tile"], dispersion: Dispersion, process: Process | None, tile: Rows
) -> Scalar:
    """−ln p(one group's rows | their outputs), with any process integrated out."""
    if process is None:
        return jnp.sum(tile.weights * likelihood.loss(dispersion, outputs, tile.y, tile.column))
    noise = _noise(likelihood, dispersion, process, tile)
    return jnp.sum(noise.whiten((tile.y - outputs)[None, :, None, None]) ** 2) / 2 + noise.log_normaliser[0]


def _parameters(likelihood: Likelihood, population: Population, u: Any) -> tuple[Any, Dispersion]:
    """One group's coefficients and dispersion."""
    rank = population.root.shape[-1]
    coefficients = population.mean + jnp.sum(population.root * u[:rank], axis=-1)
    if population.levels is None:
        return coefficients, population.own
    sds = population.levels.sds
    shared = {name: value for name, value in population.own.items() if name not in sds}
    effects = with_arguments(likelihood, shared, u[rank:])
    return coefficients, shared | {name: population.own[name] + sd * effects[name] for name, sd in sds.items()}


def linearise(predictor: Predictor, coefficients: Any, x: Any) -> tuple[Any, Float[Any, "tile coefficients"]]:
    """The outputs, and their Jacobian by differences."""
    size = len(coefficients)
    steps = RELATIVE_STEP * (jnp.abs(coefficients) + 0.1)
    points = coefficients + np.vstack([np.zeros(size), np.eye(size)]) * steps
    values = jax.vmap(predictor.__call__, (0, None))(points, x)
    return values[0], (values[1:] - values[0]).T / jnp.diag(points[1:] - coefficients)


@jax.custom_jvp
def _first_order_only(gradient: Any, parameters: Any) -> Any:
    return gradient


@_first_order_only.defjvp
def _refuse_second_order(primals: Any, tangents: Any) -> Any:
    raise InputError(
        "Under a `predictor`, the evidence has a gradient but no Hessian. Take differences of the gradient."
    )


@jax.custom_jvp
def _with_gradient(parameters: Any, value: Any, gradient: Any) -> Any:
    """`value`, as a function of each group's `parameters` with this `gradient`."""
    return value


@_with_gradient.defjvp
def _with_gradient_jvp(primals: Any, tangents: Any) -> Any:
    parameters, value, gradient = primals
    return value, jnp.sum(_first_order_only(gradient, parameters) * tangents[0], axis=1)


def fits(
    likelihood: Likelihood, predictor: Predictor, populations: Population, rows: Rows, start: Any, nodes: Nodes
) -> GroupFits:
    unravel = ravel_pytree(taken(populations, 0))[1]
    parameters = jax.vmap(lambda population: ravel_pytree(population)[0])(populations)

    def energy(flat: Any, u: Any, tile: Rows) -> Scalar:
        population = unravel(flat)
        coefficients, dispersion = _parameters(likelihood, population, u)
        loss = group_loss(likelihood, predictor(coefficients, tile.x), dispersion, population.process, tile)
        return loss + jnp.sum(u**2) / 2

    def design_and_hessians(flat: Any, u: Any, tile: Rows) -> tuple[Any, Any]:
        population, is_real = unravel(flat), tile.weights > 0
        coefficients, dispersion = _parameters(likelihood, population, u)
        outputs, design = linearise(predictor, coefficients, tile.x)
        design = jnp.where(is_real[:, None], design, 0)
        if population.process is not None:
            whitened = _noise(likelihood, dispersion, population.process, tile).whiten(design[None, :, None])
            return whitened[0, :, 0], is_real.astype(design.dtype)
        gradients = jax.grad(lambda outputs: group_loss(likelihood, outputs, dispersion, None, tile))
        return design, jnp.where(is_real, jax.jvp(gradients, (outputs,), (jnp.ones_like(outputs),))[1], 0)

    fixed, tiles = jax.lax.stop_gradient(parameters), rows._replace(x=padded(rows.x, rows.weights > 0))
    groups = integrals(energy, fixed, tiles, start, nodes, LEAST_PIVOT)
    # The predictor may be undefined on the rows that stand in for an empty group.
    empty = Integrals(0.0, 0.0, 0.0, np.eye(start.shape[1]), True)
    groups = jax.vmap(lambda group, count: choose(count > 0, group, empty))(groups, rows.weights.sum(1))
    design, hessians = jax.vmap(design_and_hessians)(fixed, groups.mode, tiles)
    log_evidence = _with_gradient(parameters, groups.log_evidence, groups.gradient)
    gaussians = GroupFits.of_one_level(log_evidence, groups.mode, groups.root)
    return gaussians._replace(converged=groups.converged, hessians=hessians[..., None, None], design=design)


@functools.partial(quick_jit, jit=jax.jit, options=SHORT_AXES)
def _at_draws(likelihood: Likelihood, predictor: Predictor, draws: Any, process: Process | None, tiles: Rows) -> Any:
    def of_draw(draw: Any, tile: Rows) -> Any:
        dispersion, coefficients = jnp.split(draw, [layout_of(likelihood).dispersions])
        outputs = predictor(coefficients, tile.x)
        return outputs, group_loss(likelihood, outputs, dispersion_by_name(likelihood, dispersion), process, tile)

    tiles = tiles._replace(x=padded(tiles.x, tiles.weights > 0))
    return jax.vmap(jax.vmap(of_draw, (0, None)))(draws, tiles)


def evaluated(
    likelihood: Likelihood,
    predictor: Predictor,
    tiles: Rows,
    coefficients: Float[Any, "groups draws terms"],
    dispersions: Any = 0.0,
    process: Process | None = None,
) -> tuple[Float[Any, "groups draws tile"], Float[Any, "groups draws"]]:
    """Each draw's outputs, and its `group_loss`. The draws' flat `dispersions` matter only to that."""
    num_groups, num_draws, _ = coefficients.shape
    dispersions = np.broadcast_to(dispersions, (num_groups, num_draws, layout_of(likelihood).dispersions))
    draws = np.concatenate([dispersions, coefficients], axis=-1)
    repeats = -(-num_draws // DRAWS_A_TILE)
    items = draws[:, np.arange(repeats * DRAWS_A_TILE) % num_draws].reshape(num_groups * repeats, DRAWS_A_TILE, -1)
    tiles = tiles if process else tiles._replace(time=None)
    step = max(ROWS_A_CHUNK // tiles.y.shape[1], 1)
    results = []
    for first in range(0, len(items), step):
        chosen = np.minimum(np.arange(first, first + step), len(items) - 1)
        results.append(_at_draws(likelihood, predictor, items[chosen], process, taken(tiles, chosen // repeats)))
    outputs, losses = (np.concatenate(leaves)[: len(items)] for leaves in zip(*results, strict=True))
    outputs = outputs.reshape(num_groups, -1, outputs.shape[-1])
    return outputs[:, :num_draws], losses.reshape(num_groups, -1)[:, :num_draws]


def in_blocks(table: Table, num_draws: int) -> Iterator[tuple[np.ndarray, np.ndarray, Rows]]:
    """Some whole groups of like size at a time: their numbers, their rows' indices in order, and their tiles."""
    sizes = table.sizes
    order, starts = np.argsort(table.groups, kind="stable"), np.cumsum(sizes) - sizes
    distinct, size_class = np.unique(sizes, return_inverse=True)
    lengths = np.array([*map(tile_for, distinct)])[size_class]
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        num_blocks = min(len(alike) * length * num_draws // _NUMBERS_AT_ONCE + 1, len(alike))
        for groups in np.array_split(alike, num_blocks):
            indices = order[concatenated_ranges(starts[groups], sizes[groups])]
            yield groups, indices, as_tiles(table.take(indices).renumbered())


def values_at(
    likelihood: Likelihood, predictor: Predictor, table: Table, coefficients: Float[Any, "*groups draws terms"]
) -> Float[Any, "rows draws"]:
    """The coefficients are each group's own, or else the same for all."""
    table = Table.of(table.x, codes=table.codes)
    by_group = np.broadcast_to(coefficients, (len(table.sizes), *coefficients.shape[-2:]))
    values = np.zeros((table.num_rows, by_group.shape[1]))
    for groups, indices, tiles in in_blocks(table, max(by_group.shape[1], DRAWS_A_TILE)):
        outputs = evaluated(likelihood, predictor, tiles, by_group[groups])[0]
        values[indices] = outputs.swapaxes(1, 2)[tiles.weights > 0]
    return values
