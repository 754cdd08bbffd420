"""The evidence of a table of any size, from one compiled program whose calls the cores or the devices share.

Each group is given a population of its own. So copies of a small table fill a chunk, and a batch of populations costs
one call.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior._core.hardware import local_devices
from jgprior.grouped.evidence import packing
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.information import Information, Result
from jgprior.grouped.evidence.laplace import Nodes, random_signs
from jgprior.grouped.evidence.packing import Shape, Stack
from jgprior.grouped.evidence.total import count_effects, group_fits, has_quadrature
from jgprior.grouped.model.observation import is_conjugate
from jgprior.grouped.model.rows import TILE, Rows, compressed, in_time_order, tiled
from jgprior.grouped.structure.workers import threads
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import LINEAR, Predictor
from jgprior.models.table import Table
from jgprior.priors.populations import NoiseLevels, Population, taken

MAX_NODES = 1024
_CHUNKS_OF_COPIES = 16
_CALLS_AT_ONCE = 16


class _Flat(NamedTuple):
    """Populations as the rows of one matrix. Each array that a call takes or gives costs as much as a small chunk.

    `ravel_pytree` would dispatch to JAX, and this runs on the host at every step of a search.
    """

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, populations: Population) -> "_Flat":
        leaves, structure = jax.tree.flatten(populations)
        return cls(structure, tuple(leaf.shape[1:] for leaf in leaves))

    @staticmethod
    def pack(populations: Population) -> Float[Any, "batch size"]:
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(populations)]
        return leaves[0].__array_namespace__().concatenate(leaves, axis=1)

    def unpack(self, matrix: Any) -> Population:
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        leaves = [matrix[:, ends[i] : ends[i + 1]].reshape(len(matrix), *shape) for i, shape in enumerate(self.shapes)]
        return jax.tree.unflatten(self.structure, leaves)


def _evaluate(
    flat: _Flat,
    with_gradient: bool,
    likelihood: Likelihood,
    predictor: Predictor,
    rows: Rows,
    nodes: Nodes | None,
    inputs: Any,
    count: Any,
) -> tuple[Any, GroupFits]:
    """For the first `count` chunks of a stack. Each group's input is its population, its signs and its start.

    Its output is its ln evidence, the gradient, and the next warm start. The fits come apart from those.
    """
    size = sum(map(math.prod, flat.shapes))

    @functools.partial(jax.jit, inline=True)  # so that finding its shapes does not trace it a second time
    def of_chunk(rows: Rows, inputs: Any) -> tuple[Any, GroupFits]:
        signs, start = jnp.split(inputs[:, size:], 2, axis=1)
        if rows.time is not None and len(rows.y) == len(rows.counts):
            rows = rows._replace(group=None)  # each group is a tile, so the filter runs them side by side
        mirrored = nodes and nodes._replace(signs=signs)

        def total(populations: Population) -> Any:
            groups = group_fits(likelihood, predictor, populations, rows, start, mirrored)
            return groups.log_evidence.sum(), groups

        populations = flat.unpack(inputs)
        if with_gradient:
            gradient, groups = jax.grad(total, has_aux=True)(populations)
        else:
            gradient, groups = jax.tree.map(lambda leaf: leaf * np.nan, populations), total(populations)[1]
        modes = jnp.where(groups.converged[:, None], groups.mode[:, 0], 0)
        return jnp.hstack([groups.log_evidence[:, None], flat.pack(gradient), modes]), groups

    def fill(index: Any, outputs: Any) -> Any:
        chunk = jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False), (rows, inputs))
        put = lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, index, 0, allow_negative_indices=False)
        return jax.tree.map(put, outputs, of_chunk(*chunk))

    shapes = jax.eval_shape(of_chunk, *taken((rows, inputs), 0))
    zeros = jax.tree.map(lambda each: jnp.zeros((len(inputs), *each.shape), each.dtype), shapes)
    return jax.lax.fori_loop(0, count, fill, zeros)


_compiled = quick_jit(_evaluate, functools.partial(jax.jit, static_argnums=(0, 1)), SHORT_AXES)


@functools.lru_cache(maxsize=16)
def compiled_nodes(num_nodes: int, num_effects: int) -> Nodes:
    """At one capacity, so that a finer rule compiles nothing."""
    return jax.device_put(Nodes.of(num_nodes, num_effects, max(MAX_NODES, 4 * num_effects)))


class Chunks:
    """A table of one factor, ready to be evaluated under batches of populations that are shaped as `like`.

    Args:
        max_batch: The most copies of the table that are worth packing.
        shape: That of a table with larger groups, whose compiled program this one is to use.
        is_brief: It has one group, whose gradient is not needed, and so takes a far smaller program.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        predictor: Predictor,
        table: Table,
        like: Population,
        *,
        max_batch: int = 1,
        shape: Shape | None = None,
        is_brief: bool = False,
    ) -> None:
        self.likelihood, self.predictor = likelihood, predictor
        self.is_conjugate = is_conjugate(likelihood, predictor)
        self.has_quadrature = has_quadrature(likelihood, predictor, like)
        self.num_groups, self.total_weight = len(table.sizes), float(table.weights.sum())
        self.counts = (self.num_groups,)
        self.num_inputs, self.num_effects = like.mean.shape[1], count_effects(likelihood, predictor, like)
        self._like, self._flat = like, _Flat.of(like)

        table = table._replace(time=None) if like.process is None else in_time_order(table)
        fitting_shape, sizes = self._layout(table)
        self.shape = shape or (fitting_shape.for_one_group(sizes, max_batch) if is_brief else fitting_shape)
        self._with_gradient = not is_brief
        num_tiles = self.shape.count_tiles(sizes)
        self._chunks_a_copy = max(num_tiles.sum() / self.shape.tiles, self.num_groups / self.shape.groups)
        self._num_copies = int(np.clip(_CHUNKS_OF_COPIES // self._chunks_a_copy, 1, max_batch))
        cuts = self.shape.cuts(np.tile(num_tiles, self._num_copies))
        available = local_devices()
        self._stacks = [
            stack._replace(rows=jax.device_put(stack.rows, available[index % len(available)]))
            for index, stack in enumerate(packing.stacks(table, cuts, self.shape, self._as_tiles))
        ]
        self._signs = random_signs(self.num_groups, self.num_effects)
        self._is_compiled = False
        self.forget_modes()

    def _layout(self, table: Table) -> tuple[Shape, np.ndarray]:
        sizes, rank = table.sizes, self._like.root.shape[-1]
        if not self.predictor.is_linear:
            return Shape.of_curves(sizes, table.x.shape[1]), sizes
        if table.time is not None:
            return Shape.over_time(sizes, rank), sizes
        return packing.linear_layout(self.likelihood, sizes, self.num_inputs, rank, table.x.itemsize)

    def _as_tiles(self, rows: Table) -> Rows:
        rows = self.predictor.prepare(rows)
        rows = rows.for_normal_noise() if self.is_conjugate else rows
        return (compressed if self.is_conjugate and rows.time is None else tiled)(rows, self.shape.tile)

    def forget_modes(self) -> None:
        """Each group's last mode is otherwise where its next search starts."""
        self._modes = np.zeros((len(self._stacks), self.shape.chunks, self.shape.groups, self.num_effects))

    @property
    def first_rule(self) -> int:
        """The nodes to begin with. In one or two dimensions, quadrature costs too little to try Laplace first."""
        return 16 if self.num_effects <= 2 and self.has_quadrature and self.predictor.is_linear else 1

    def milliseconds(self, num_nodes: int) -> float:
        """About what one population costs on a CPU core. It is a formula, so that no result depends on a clock."""
        like = self._like
        num_loadings = like.root[0].size // self.num_inputs
        by_row = 0.1 + self.num_inputs * num_loadings / 400
        if not self.predictor.is_linear:
            passes = 2 + self.num_inputs**3 / 20 + num_nodes * (1 + self.num_inputs) / 25
            by_row += passes * (1 if like.process is None else 6)
        elif self.has_quadrature:
            passes = 0.4 + self.num_effects**2 / 250 + (num_nodes > 1) * num_nodes / 22
            by_row += passes * (1 + len(self.likelihood.parameters()))
        elif like.process is not None:
            by_row += (1 + num_loadings / 6) * (1 if self.is_conjugate else 6) * (1 if self.shape.groups > 8 else 2)
        has_tie = isinstance(like.levels, NoiseLevels) and like.levels.tie is not None
        by_group = 0.2 + self.num_effects**3 / (600 if has_tie else 1700)
        rows = self.shape.tiles * self.shape.tile / (packing.TILES * TILE)
        return self._chunks_a_copy * (rows * by_row + self.shape.groups / packing.GROUPS * by_group)

    def _calls(self, packed: np.ndarray, num_nodes: int) -> Iterator[tuple[Stack, np.ndarray, GroupFits]]:
        """Copy k has population k. For each stack: it, its groups' ln evidence and gradient, and their fits."""
        nodes = compiled_nodes(num_nodes, self.num_effects) if self.has_quadrature else None
        traced = LINEAR if self.predictor.is_linear else self.predictor  # a linear one has done its work

        def call(index: int) -> tuple[Stack, np.ndarray, GroupFits]:
            whole = self._stacks[index]
            count = np.searchsorted(whole.copy, len(packed))
            stack = Stack(whole.rows, *(leaf[:count] for leaf in whole[1:]))
            entries = np.zeros(self._modes.shape[1:3], int)  # padding is given the first group's inputs
            entries[stack.chunk, stack.slot] = np.arange(count)
            signs = self._signs[stack.group[entries]]
            inputs = np.concatenate([packed[stack.copy[entries]], signs, self._modes[index]], axis=-1)
            outputs, fits = _compiled(
                self._flat, self._with_gradient, self.likelihood, traced, stack.rows, nodes, inputs, stack.chunk[-1] + 1
            )
            outputs = np.asarray(outputs)[stack.chunk, stack.slot]
            self._modes[index, stack.chunk, stack.slot] = outputs[:, -self.num_effects :]
            return stack, outputs[:, : -self.num_effects], fits

        wanted = [index for index, stack in enumerate(self._stacks) if stack.copy[0] < len(packed)]
        if len(wanted) == 1 or not self._is_compiled:  # several threads would each compile it
            yield call(wanted.pop(0))
            self._is_compiled = True
        for first in range(0, len(wanted), _CALLS_AT_ONCE):  # so that results do not pile up
            yield from threads().map(call, wanted[first : first + _CALLS_AT_ONCE])

    def _result(self, stack: Stack, outputs: np.ndarray, fits: GroupFits, first: int) -> Result:
        entries = np.full(self._modes.shape[1:3], -1)
        entries[stack.chunk, stack.slot] = np.arange(len(stack.group))
        entries = np.take_along_axis(entries, np.asarray(stack.rows.group), axis=1)
        is_real = (entries >= 0) & np.asarray(stack.rows.weights).any(-1)
        return Result(
            groups=stack.group,
            populations=first + stack.copy,
            gradient=self._flat.unpack(outputs[:, 1:]),
            fits=jax.tree.map(lambda leaf: np.asarray(leaf)[stack.chunk, stack.slot], fits.by_group()),
            design=np.asarray(stack.rows.x if fits.design is None else fits.design)[is_real],
            hessians=np.asarray(fits.hessians)[is_real],
            entries=entries[is_real],
        )

    def results(self, populations: Population, num_nodes: int = 1) -> Iterator[Result]:
        """Of every group under every population."""
        packed = _Flat.pack(populations)
        for first in range(0, len(packed), self._num_copies):
            if first:
                self.forget_modes()  # so that no mode depends on how many copies there are
            for stack, outputs, fits in self._calls(packed[first:], num_nodes):
                yield self._result(stack, outputs, fits, first)

    def information(self, population: Population, num_nodes: int = 1) -> Information:
        """`population` is a batch of one."""
        return Information.of(self.results(population, num_nodes), population, self.num_groups)

    def totals(
        self, populations: Population, num_nodes: int, is_counted: Bool[Any, "groups"] | None = None
    ) -> tuple[Float[Any, "batch"], Population]:
        """The ln evidence under each population, and its gradient. `is_counted` marks the groups to sum over."""
        packed = _Flat.pack(populations)
        sums = np.zeros((len(packed), 1 + packed.shape[1]))
        for first in range(0, len(packed), self._num_copies):
            for stack, outputs, _ in self._calls(packed[first:], num_nodes):
                outputs = outputs if is_counted is None else np.where(is_counted[stack.group, None], outputs, 0)
                copies = np.arange(stack.copy[0], stack.copy[-1] + 1)
                sums[first + copies] += np.add.reduceat(outputs, np.searchsorted(stack.copy, copies))
        return sums[:, 0], self._flat.unpack(sums[:, 1:])
