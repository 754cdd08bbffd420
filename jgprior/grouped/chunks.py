"""The evidence of a table of any size, from one compiled program whose calls the cores or the devices share.

Each group is given a population of its own. So copies of a small table fill a chunk, and many populations, or
*lanes*, cost one call.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.errors import InputError
from jgprior.grouped import curved, evidence, packing
from jgprior.grouped.laplace import Nodes, random_signs
from jgprior.grouped.model import Outputs, Population, Posteriors
from jgprior.grouped.packing import Shape, Stack
from jgprior.grouped.rows import TILE, Rows, Table
from jgprior.grouped.survey import Result, Survey
from jgprior.grouped.workers import devices, threads
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood

MAX_NODES = 1024
MAX_BYTES = 2 * 10**9
"""Of the packed rows, together with the working memory of two calls."""
_CHUNKS_OF_COPIES = 16
_CALLS_AT_ONCE = 16
_ROWS_OVER_TIME = 1024
"""In a chunk."""
_MAX_PADDING = 6


class _Flat(NamedTuple):
    """Populations as the rows of one matrix. Each array that a call takes or gives costs as much as a small chunk."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, populations: Population) -> "_Flat":
        leaves, structure = jax.tree.flatten(populations)
        return cls(structure, tuple(leaf.shape[1:] for leaf in leaves))

    @staticmethod
    def pack(populations: Population) -> Any:
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(populations)]
        return leaves[0].__array_namespace__().concatenate(leaves, axis=1)

    def unpack(self, matrix: Any) -> Population:
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        leaves = [matrix[:, ends[i] : ends[i + 1]].reshape(-1, *shape) for i, shape in enumerate(self.shapes)]
        return jax.tree.unflatten(self.structure, leaves)


def _evaluate(
    flat: _Flat, likelihood: Likelihood, curve: Curve | None, rows: Rows, nodes: Nodes | None, inputs: Any, count: Any
) -> Any:
    """For the first `count` chunks of a stack. Each group's input is its population, its signs and its start.

    Its output is its ln evidence, the gradient, and the next warm start. The posteriors come apart from those.
    """
    size = sum(map(math.prod, flat.shapes))

    @functools.partial(jax.jit, inline=True)  # so that finding its shapes does not trace it a second time
    def of_chunk(rows: Rows, inputs: Any) -> Any:
        signs, start = jnp.split(inputs[:, size:], 2, axis=1)
        if flat.unpack(inputs).process is not None and len(rows.y) == len(rows.counts):
            rows = rows._replace(group=None)  # each group is a tile, so the filter runs them side by side
        mirrored = nodes and nodes._replace(signs=signs)

        def total(populations: Population) -> Any:
            groups = evidence.posteriors(likelihood, Outputs.of(populations, rows), rows, start, mirrored)
            return groups.log_evidence.sum(), groups

        if curve is not None and mirrored is not None:
            gradient, groups = curved.posteriors(
                likelihood, curve, flat.unpack, inputs[:, :size], rows, start, mirrored
            )
        else:
            slopes, groups = jax.grad(total, has_aux=True)(flat.unpack(inputs))
            gradient = flat.pack(slopes)
        modes = jnp.where(jnp.reshape(groups.converged, (-1, 1)), groups.mode[:, 0], 0)
        return jnp.hstack([groups.log_evidence[:, None], gradient, modes]), groups

    def fill(index: Any, outputs: Any) -> Any:
        chunk = jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False), (rows, inputs))
        put = lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, index, 0, allow_negative_indices=False)
        return jax.tree.map(put, outputs, of_chunk(*chunk))

    shapes = jax.eval_shape(of_chunk, *jax.tree.map(lambda leaf: leaf[0], (rows, inputs)))
    blank = jax.tree.map(lambda each: jnp.zeros((len(inputs), *each.shape), each.dtype), shapes)
    return jax.lax.fori_loop(0, count, fill, blank)


_compiled = quick_jit(_evaluate, functools.partial(jax.jit, static_argnums=0), SHORT_AXES)


def _layout(
    likelihood: Likelihood, sizes: np.ndarray, num_inputs: int, shape: Shape | None = None
) -> tuple[Shape, np.ndarray]:
    """The shape of a stack, and each group's number of tiles. Normal rows compress to one more than the inputs."""
    most_rows = num_inputs + 1 if likelihood.is_normal else None
    sizes = np.minimum(sizes, most_rows or sizes)
    shape = shape or Shape.of(sizes, most_rows)
    return shape, -(-sizes // shape.tile)


def check_memory(likelihood: Likelihood, sizes: np.ndarray, num_inputs: int, rank: int, itemsize: int) -> None:
    """It needs only the groups' sizes, so a table can be refused before it is encoded."""
    shape, num_tiles = _layout(likelihood, sizes, num_inputs)
    num_chunks, num_rows = len(shape.cuts(num_tiles)) - 1, shape.tiles * shape.tile
    stored = num_chunks * num_rows * (num_inputs * (8 if likelihood.is_normal else itemsize) + 24)
    num_loadings = rank * math.prod(likelihood.output_shape)
    working = 8 * (num_rows * (8 * num_loadings + 40) + 4 * shape.tiles * (num_inputs * num_loadings + rank**2))
    if (needed := stored + min(num_chunks, 2) * working) > MAX_BYTES:
        raise InputError(
            f"These groups would take {needed / 1e9:.1f} GB, with {num_inputs:,} coefficients each, and the "
            f"limit is {MAX_BYTES / 1e9:g} GB. Drop columns with many categories, or use fewer rows of each group."
        )


def _layout_of_curves(sizes: np.ndarray, num_columns: int) -> tuple[Shape, np.ndarray]:
    """Each group is one tile."""
    tile = curved.tile_for(int(sizes.max()))
    if (needed := 8 * len(sizes) * tile * (num_columns + 3)) > MAX_BYTES / 2:
        raise InputError(
            f"A curve's groups are padded to one size, and {len(sizes):,} of {tile:,} rows would take "
            f"{needed / 1e9:.1f} GB; the limit is {MAX_BYTES / 2e9:g} GB. Use fewer rows of the largest groups."
        )
    count = max(curved.ROWS_A_CHUNK // tile, 1)
    return Shape(packing.CHUNKS, count, count, tile), np.ones_like(sizes)


def _layout_over_time(sizes: np.ndarray, shape: Shape | None) -> tuple[Shape, np.ndarray]:
    """Each group is one tile, unless their sizes are so unequal that most would be padding."""
    tile = 2 * math.ceil(2 ** (math.ceil(2 * math.log2(max(sizes.max(), 4))) / 2 - 1))
    if shape is None and tile <= max(_MAX_PADDING * sizes.mean(), 2 * TILE):
        count = max(_ROWS_OVER_TIME // tile, min(len(sizes), 4))
        shape = Shape(packing.CHUNKS if count > 4 else 1, count, count, tile)
    shape = shape or Shape.of(sizes, None)
    return shape, -(-sizes // shape.tile)


class Chunks:
    """A table, ready to be evaluated under populations shaped as `like`, which has one lane.

    Args:
        table: Without its column of ones, unless `intercept` is false.
        shape: That of another table, whose compiled program this one is to use.
        curve: The mean, if that is not linear. The table then has the curve's columns, and no `intercept`.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        table: Table,
        like: Population,
        *,
        max_lanes: int = 1,
        intercept: bool = True,
        shape: Shape | None = None,
        curve: Curve | None = None,
    ) -> None:
        self.likelihood, self.curve, self._flat = likelihood, curve, _Flat.of(like)
        self.num_groups, self.total_weight = len(table.sizes), float(table.weights.sum())
        self.counts, self.is_exact = (self.num_groups,), curve is None and likelihood.is_normal
        self._wanders = like.process is not None
        self.has_quadrature = not (self.is_exact or self._wanders)
        self.num_inputs, self.num_effects = like.mean.shape[1], evidence.count_effects(likelihood, like)
        self._has_tie = like.levels is not None and like.levels.tie is not None
        self._num_loadings = like.root.size // self.num_inputs
        if like.process is not None:
            table = Table._make(leaf[np.argsort(table.x[:, like.process.feature], kind="stable")] for leaf in table)
            self.shape, num_tiles = _layout_over_time(table.sizes, shape)
        elif curve is None:
            check_memory(likelihood, table.sizes, self.num_inputs, like.root.shape[-1], table.x.itemsize)
            self.shape, num_tiles = _layout(likelihood, table.sizes, self.num_inputs, shape)
        else:
            self.shape, num_tiles = _layout_of_curves(table.sizes, table.x.shape[1])
        self._chunks_a_lane = max(num_tiles.sum() / self.shape.tiles, self.num_groups / self.shape.groups)
        self._num_copies = int(np.clip(_CHUNKS_OF_COPIES // self._chunks_a_lane, 1, max_lanes))
        cuts = self.shape.cuts(np.tile(num_tiles, self._num_copies))
        compress = self.is_exact and not self._wanders
        stacks = packing.stacks(table, cuts, self.shape, compress=compress, intercept=intercept)
        available = devices()
        self._stacks = [
            stack._replace(rows=jax.device_put(stack.rows, available[index % len(available)]))
            for index, stack in enumerate(stacks)
        ]
        self._signs, self._is_compiled = random_signs(self.num_groups, self.num_effects), False
        self.forget_modes()

    def forget_modes(self) -> None:
        """Each group's last mode is otherwise where its next search starts."""
        self._modes = np.zeros((len(self._stacks), self.shape.chunks, self.shape.groups, self.num_effects))

    def milliseconds(self, num_nodes: int) -> float:
        """About what a lane costs on a CPU core. It is a formula, so that no result depends on a clock."""
        by_row = 0.1 + self.num_inputs * self._num_loadings / 400
        if self.curve is not None:
            by_row += 2 + self.num_inputs**3 / 20 + num_nodes * (1 + self.num_inputs) / 25
        elif self.has_quadrature:
            passes = 0.4 + self.num_effects**2 / 250 + (num_nodes > 1) * num_nodes / 22
            by_row += passes * (1 + len(self.likelihood.parameters()))
        elif self._wanders:
            by_row += (1 + self._num_loadings / 6) * (1 if self.is_exact else 6) * (1 if self.shape.groups > 8 else 2)
        by_group = 0.2 + self.num_effects**3 / (600 if self._has_tie else 1700)
        rows, groups = self.shape.tiles * self.shape.tile / (packing.TILES * TILE), self.shape.groups / packing.GROUPS
        return self._chunks_a_lane * (rows * by_row + groups * by_group)

    def _calls(
        self, packed: np.ndarray, lanes_of: Callable[[Stack], np.ndarray], num_copies: int, num_nodes: int
    ) -> Iterator[tuple[Stack, np.ndarray, Posteriors]]:
        """For each stack of the first copies: it, its groups' ln evidence and gradient, and their posteriors."""
        nodes = compiled_nodes(num_nodes, self.num_effects) if self.has_quadrature else None

        def call(index: int) -> tuple[Stack, np.ndarray, Posteriors]:
            whole = self._stacks[index]
            count = np.searchsorted(whole.copy, num_copies)
            stack = Stack(whole.rows, *(leaf[:count] for leaf in whole[1:]))
            members = np.zeros(self._modes.shape[1:3], int)  # padding is given the first group's inputs
            members[stack.chunk, stack.slot] = np.arange(count)
            signs = self._signs[stack.group[members]]
            inputs = np.concatenate([packed[lanes_of(stack)[members]], signs, self._modes[index]], axis=-1)
            outputs, posteriors = _compiled(
                self._flat, self.likelihood, self.curve, stack.rows, nodes, inputs, stack.chunk[-1] + 1
            )
            outputs = np.asarray(outputs)[stack.chunk, stack.slot]
            self._modes[index, stack.chunk, stack.slot] = outputs[:, -self.num_effects :]
            return stack, outputs[:, : -self.num_effects], posteriors

        wanted = [index for index, stack in enumerate(self._stacks) if stack.copy[0] < num_copies]
        if len(wanted) == 1 or not self._is_compiled:  # several threads would each compile it
            yield call(wanted.pop(0))
            self._is_compiled = True
        for first in range(0, len(wanted), _CALLS_AT_ONCE):  # so that results do not pile up
            yield from threads().map(call, wanted[first : first + _CALLS_AT_ONCE])

    def results(self, populations: Population, num_nodes: int = 1, lanes: Any = None) -> Iterator[Result]:
        """`lanes` gives each group its population. By default all have the first."""
        lanes = np.zeros(self.num_groups, int) if lanes is None else lanes
        for stack, outputs, posteriors in self._calls(
            _Flat.pack(populations), lambda each: lanes[each.group], 1, num_nodes
        ):
            owners = np.full(self._modes.shape[1:3], -1)
            owners[stack.chunk, stack.slot] = np.arange(len(stack.group))
            owners = np.take_along_axis(owners, np.asarray(stack.rows.group), axis=1)
            is_real = (owners >= 0) & np.asarray(stack.rows.weights).any(-1)
            by_group = posteriors._replace(bends=None, design=None)
            by_group = jax.tree.map(lambda leaf, at=(stack.chunk, stack.slot): np.asarray(leaf)[at], by_group)
            x = np.asarray(stack.rows.x if posteriors.design is None else posteriors.design)[is_real]
            posteriors = by_group._replace(bends=np.asarray(posteriors.bends)[is_real])
            yield Result(stack.group, x, owners[is_real], self._flat.unpack(outputs[:, 1:]), posteriors)

    def survey(self, population: Population, num_nodes: int = 1) -> Survey:
        """`population` has one lane."""
        return Survey.of(self.results(population, num_nodes), population, self.num_groups)

    @property
    def first_rule(self) -> int:
        """The nodes to begin with. In one or two dimensions, quadrature costs too little to try Laplace first."""
        return 16 if self.num_effects <= 2 and self.has_quadrature and self.curve is None else 1

    def totals(
        self, populations: Population, num_nodes: int, is_counted: Any = None
    ) -> tuple[Float[Any, "lanes"], Population]:
        """The ln evidence under each population, and its gradient. `is_counted` marks the groups to sum over."""
        packed = _Flat.pack(populations)
        sums = np.zeros((len(packed), 1 + packed.shape[1]))
        for first in range(0, len(packed), self._num_copies):
            calls = self._calls(packed[first:], lambda stack: stack.copy, len(packed) - first, num_nodes)
            for stack, outputs, _ in calls:
                outputs = outputs if is_counted is None else np.where(is_counted[stack.group, None], outputs, 0)
                copies = np.arange(stack.copy[0], stack.copy[-1] + 1)
                sums[first + copies] += np.add.reduceat(outputs, np.searchsorted(stack.copy, copies))
        return sums[:, 0], self._flat.unpack(sums[:, 1:])


@functools.lru_cache(maxsize=16)
def compiled_nodes(num_nodes: int, num_effects: int) -> Nodes:
    """At one capacity, so that a finer rule compiles nothing."""
    return jax.device_put(Nodes.of(num_nodes, num_effects, max(MAX_NODES, 4 * num_effects)))
