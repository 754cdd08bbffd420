"""The linear algebra of several factors: H = I + Σ over rows of a small matrix, on the effects of the row's groups.

With the largest factor's effects first, H = [[A, B], [Bᵀ, C]], where A has a block for each group and B is sparse.
Eliminating those groups leaves S = C − BᵀM, with M = A⁻¹B. Then

    ln det H = ln det A + ln det S,        H⁻¹ = [[A⁻¹ + M·S⁻¹·Mᵀ, −M·S⁻¹], [·, S⁻¹]].

S has a dense block for each set of groups that rows link together: one for crossed factors, and many small ones for
nested factors. Those sets are packed into bins of one size. Rows are the last axis here, and the batch the first.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse

from jgprior.errors import InputError
from jgprior.grouped.structure.workers import threads
from jgprior.models.table import concatenated_ranges, ranks

MAX_LINKED = 4000
"""Effects that rows link together, beside those of the largest factor."""
_ENTRIES_AT_ONCE = 2**18
_MAX_BATCHED = 64


class Adder:
    """Sums over the last axes of an array, into the entries that `index` names."""

    def __init__(self, index: np.ndarray, size: int) -> None:
        self._axes, self._size = index.ndim, size
        self._used, position = np.unique(index.ravel(), return_inverse=True)
        self._matrix = sparse.csr_array((np.ones(index.size), (position, np.arange(index.size))))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        leading = values.shape[: -self._axes]
        sums = np.zeros((*leading, self._size))
        sums[..., self._used] = (self._matrix @ values.reshape(-1, self._matrix.shape[1]).T).T.reshape(*leading, -1)
        return sums


def _linked_sets(codes: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """For each factor, the set that each of its groups is in."""
    from scipy.sparse.csgraph import connected_components

    nodes = codes + np.cumsum(counts) - counts
    edges = nodes[:, :-1].ravel(), nodes[:, 1:].ravel()
    graph = sparse.coo_array((np.ones(len(edges[0])), edges), shape=(counts.sum(),) * 2)
    return np.split(connected_components(graph, directed=False)[1], np.cumsum(counts)[:-1])


def _binned(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each set begins, and the number of bins. A bin is as large as the largest set, and holds like ones."""
    width, starts, num_bins = sizes.max(), np.zeros(len(sizes), int), 0
    size_classes = np.ceil(np.log2(sizes))
    for size_class in np.unique(size_classes):
        alike = np.flatnonzero(size_classes == size_class)
        room = sizes[alike].max()
        bins, position = np.divmod(np.arange(len(alike)), width // room)
        starts[alike] = (num_bins + bins) * width + position * room
        num_bins += bins[-1] + 1
    return starts, int(num_bins)


class Pattern:
    """Where each group's effects are in one flat vector: the largest factor's in its head, the others in its tail.

    Args:
        codes: Each row's group in each factor. They count from 0, and every number occurs.
        blocks: The effects of a group, for each factor.
    """

    def __init__(self, codes: Int[Any, "rows factors"], blocks: Sequence[int]) -> None:
        self.counts, self.blocks = codes.max(0) + 1, np.array(blocks)
        self.largest = int(np.argmax(self.counts * self.blocks))
        self.num_groups, self.block = int(self.counts[self.largest]), int(self.blocks[self.largest])
        self.head_size = self.num_groups * self.block
        self.in_head = np.repeat(np.arange(len(blocks)), blocks) == self.largest

        sets = _linked_sets(codes, self.counts)
        others = [factor for factor in range(len(blocks)) if factor != self.largest]
        set_of_effect = np.concatenate([sets[factor].repeat(blocks[factor]) for factor in others])
        sizes = np.bincount(set_of_effect)
        set_starts, self.num_bins = _binned(sizes)
        self.width = int(sizes.max())
        self.tail_size = self.num_bins * self.width
        if self.width > MAX_LINKED:
            raise InputError(
                f"Beside those of the largest factor, the rows link {self.width:,} effects together, and the limit is "
                f"{MAX_LINKED:,}. Drop a crossed factor, merge its rare groups, or let fewer of its slopes vary."
            )
        tail_indices = self.head_size + set_starts[set_of_effect] + ranks(set_of_effect)
        by_factor = np.split(tail_indices, np.cumsum((self.counts * self.blocks)[others])[:-1])
        by_factor.insert(self.largest, np.arange(self.head_size))
        self._indices = [indices.reshape(-1, block).T for indices, block in zip(by_factor, blocks, strict=True)]
        self.bin_of_group = set_starts[sets[self.largest]] // self.width
        self.indices = self.indices_of(codes)
        self._index_links(codes[:, self.largest])

    def _index_links(self, groups: np.ndarray) -> None:
        """A link is a group of the largest factor with an effect of the tail that one of its rows has."""
        tails = self.indices[~self.in_head] - self.head_size
        pairs, link_of_row = np.unique(groups * self.tail_size + tails, return_inverse=True)
        self.link_group, self.link_tail = np.divmod(pairs, self.tail_size)
        self.link_of_row, self.link_position = link_of_row.reshape(tails.shape), self.link_tail % self.width
        self.num_links = np.bincount(self.link_group)
        self.first_link = np.cumsum(self.num_links) - self.num_links
        self.by_effect = Adder(self.indices, self.size)
        self.by_group = Adder(groups, self.num_groups)
        self.by_link = Adder(self.link_of_row, len(pairs))
        self.by_tail_pair = Adder(tails[:, None] * self.width + tails % self.width, self.tail_size * self.width)
        self.links_by_group = Adder(self.link_group, self.num_groups)
        self._entry_order = np.argsort(self._indices[self.largest][:, self.link_group].ravel(), kind="stable")

    @property
    def size(self) -> int:
        return self.head_size + self.tail_size

    def indices_of(self, codes: Int[Any, "rows factors"]) -> Int[Any, "effects rows"]:
        """−1 for an unseen group, whose code is negative."""
        return np.vstack(
            [
                np.where(groups < 0, -1, at[:, np.maximum(groups, 0)])
                for at, groups in zip(self._indices, codes.T, strict=True)
            ]
        )

    def matrix(self, values: Float[Any, "batch block links"], *, within_bins: bool = False) -> Any:
        """B or M, with the batch as diagonal blocks; or with a column for each index within a bin."""
        batch_size = len(values)
        columns = np.tile(self.link_tail, self.block)[self._entry_order] + self.tail_size * np.c_[:batch_size]
        ends = np.cumsum(np.tile(self.num_links.repeat(self.block), batch_size))
        entries = values.reshape(batch_size, -1)[:, self._entry_order].ravel()
        width = self.width if within_bins else batch_size * self.tail_size
        return sparse.csr_array((entries, columns.ravel() % width, np.r_[0, ends]), (len(ends), width))


def _inverted(matrices: Float[Any, "batch count size size"]) -> tuple[np.ndarray, np.ndarray]:
    """The inverses, and each one's total ln det. It raises `LinAlgError` unless all are positive definite."""
    if matrices.shape[-1] <= _MAX_BATCHED:
        diagonals = np.einsum("...ii->...i", np.linalg.cholesky(matrices))
        return np.linalg.inv(matrices), 2 * np.log(diagonals).sum((1, 2))
    # LAPACK's inverse from a Cholesky factor takes a third of the time, but one matrix at a time.
    inverses, log_determinants = np.empty_like(matrices), np.zeros(len(matrices))
    for item, index in np.ndindex(matrices.shape[:2]):
        root = linalg.cholesky(matrices[item, index].T, lower=True, check_finite=False)
        log_determinants[item] += 2 * np.log(np.diag(root)).sum()
        lower = linalg.lapack.dpotri(root, lower=True, overwrite_c=True)[0]
        inverses[item, index] = lower + lower.T
    np.einsum("...ii->...i", inverses)[:] /= 2
    return inverses, log_determinants


def _product(left: Any, right: Any) -> np.ndarray:
    """Of sparse matrices, as a dense one. The cores share its rows."""
    if left.nnz < _ENTRIES_AT_ONCE // 8:
        return (left @ right).toarray()
    cuts = np.linspace(0, left.shape[0], 9).astype(int)
    return np.vstack(list(threads().map(lambda start, end: (left[start:end] @ right).toarray(), cuts[:-1], cuts[1:])))


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """Of a batch of H."""

    pattern: Pattern
    head_inverse: Float[Any, "batch groups block block"]
    multipliers: Float[Any, "batch block links"]
    """M."""
    tail_inverse: Float[Any, "batch bins width width"]
    log_determinant: Float[Any, "batch"]

    @classmethod
    def of(cls, pattern: Pattern, by_row: Float[Any, "batch effects effects rows"]) -> "Factor":
        heads, tails = by_row[:, pattern.in_head], by_row[:, ~pattern.in_head]
        head = np.moveaxis(pattern.by_group(heads[:, :, pattern.in_head]), -1, 1) + np.eye(pattern.block)
        head_inverse, head_log_determinant = _inverted(head)
        across = pattern.by_link(heads[:, :, ~pattern.in_head])
        multipliers = np.einsum("lcij,ljc->lic", head_inverse[:, pattern.link_group], across)

        shape = len(by_row), pattern.num_bins, pattern.width, pattern.width
        tail = pattern.by_tail_pair(tails[:, :, ~pattern.in_head]).reshape(shape)
        tail -= _product(pattern.matrix(across).T.tocsr(), pattern.matrix(multipliers, within_bins=True)).reshape(shape)
        np.einsum("...ii->...i", tail)[:] += 1
        tail_inverse, tail_log_determinant = _inverted(tail)
        return cls(pattern, head_inverse, multipliers, tail_inverse, head_log_determinant + tail_log_determinant)

    @functools.cached_property
    def _multipliers(self) -> Any:
        return self.pattern.matrix(self.multipliers)

    def solve(self, vectors: Float[Any, "batch size count"]) -> Float[Any, "batch size count"]:
        """H⁻¹·v."""
        batch_size, _, count = vectors.shape
        head, tail = np.split(vectors, [self.pattern.head_size], axis=1)
        tail = tail.reshape(-1, count) - self._multipliers.T @ head.reshape(-1, count)
        tail = (self.tail_inverse @ tail.reshape(*self.tail_inverse.shape[:3], count)).reshape(-1, count)
        head = (self.head_inverse @ head.reshape(*self.head_inverse.shape[:3], count)).reshape(-1, count)
        head -= self._multipliers @ tail
        return np.concatenate([piece.reshape(batch_size, -1, count) for piece in (head, tail)], axis=1)

    @functools.cached_property
    def _roots(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.cholesky(self.head_inverse), np.linalg.cholesky(self.tail_inverse)

    def colour(self, normals: Float[Any, "batch size count"]) -> Float[Any, "batch size count"]:
        """Draws with the covariance H⁻¹: the tail's with S⁻¹, and the head's with A⁻¹ about −M times those."""
        batch_size, _, count = normals.shape
        head, tail = (
            (root @ piece.reshape(*root.shape[:3], count)).reshape(-1, count)
            for root, piece in zip(self._roots, np.split(normals, [self.pattern.head_size], axis=1), strict=True)
        )
        head -= self._multipliers @ tail
        return np.concatenate([piece.reshape(batch_size, -1, count) for piece in (head, tail)], axis=1)

    def _across(self, groups: np.ndarray, tails: np.ndarray) -> Float[Any, "batch block pairs"]:
        """The entries of −M·S⁻¹ for these groups and effects of the tail. Each is a sum over its group's links."""
        pattern, inverse = self.pattern, self.tail_inverse.reshape(len(self.multipliers), -1)
        counts, entries = pattern.num_links[groups], np.zeros((*self.multipliers.shape[:2], len(groups)))
        batches = np.cumsum(counts) * len(inverse) // _ENTRIES_AT_ONCE

        def fill(pairs: np.ndarray) -> None:
            lengths = counts[pairs]
            starts = np.cumsum(lengths) - lengths
            links = concatenated_ranges(pattern.first_link[groups[pairs]], lengths)
            gathered = inverse.take(
                np.repeat(tails[pairs] * pattern.width, lengths) + pattern.link_position[links], axis=1
            )
            entries[..., pairs] = -np.add.reduceat(
                self.multipliers.take(links, axis=2) * gathered[:, None], starts, axis=2
            )

        list(threads().map(fill, np.split(np.arange(len(groups)), np.flatnonzero(np.diff(batches)) + 1)))
        return entries * (pattern.bin_of_group[groups] == tails // pattern.width)

    @functools.cached_property
    def _across_links(self) -> Float[Any, "batch block links"]:
        return self._across(self.pattern.link_group, self.pattern.link_tail)

    @functools.cached_property
    def _head_covariance(self) -> Float[Any, "batch block block groups"]:
        through_tail = self.pattern.links_by_group(self._across_links[:, :, None] * self.multipliers[:, None])
        return np.moveaxis(self.head_inverse, 1, -1) - through_tail

    def covariances(self, indices: Int[Any, "effects rows"] | None = None) -> Float[Any, "batch effects effects rows"]:
        """The entries of H⁻¹ among the effects of each row: by default, the table's.

        An unseen group's are those of the identity.
        """
        pattern, is_table = self.pattern, indices is None
        indices = pattern.indices if indices is None else indices
        in_head, in_tail = np.flatnonzero(pattern.in_head), np.flatnonzero(~pattern.in_head)
        groups = np.maximum(indices[in_head[0]], 0) // pattern.block
        tails = np.maximum(indices[in_tail] - pattern.head_size, 0)
        if is_table:
            across = self._across_links[..., pattern.link_of_row]
        else:
            across = self._across(np.tile(groups, len(tails)), tails.ravel()).reshape(-1, pattern.block, *tails.shape)
        entries = np.zeros((len(self.multipliers), len(indices), *indices.shape))
        entries[:, in_head[:, None], in_head] = self._head_covariance[..., groups]
        entries[:, in_head[:, None], in_tail] = entries[:, in_tail, in_head[:, None]] = across
        bins, position = np.divmod(tails, pattern.width)
        within = self.tail_inverse[:, bins[:, None], position[:, None], position]
        entries[:, in_tail[:, None], in_tail] = within * (bins[:, None] == bins)
        is_seen = indices >= 0
        return entries if is_table else np.where(is_seen[:, None] & is_seen, entries, np.eye(len(indices))[..., None])
