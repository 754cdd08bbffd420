"""The evidence of rows with several factors, nested or crossed: exact for normal noise, and otherwise Laplace's.

A population's root has a block of columns for each factor, and row i reads its own groups' effects uᵢ:

    ηᵢ = baseᵢ + Λᵢ·uᵢ,        −ln evidence = Σ ℓ(ηᵢ) + ‖u‖²/2 + ½·ln det H,        H = I + Σ ΛᵢᵀWᵢΛᵢ

at the mode of u. Let Σᵢ be the entries of H⁻¹ among uᵢ, and tᵢ the slope in ηᵢ of tr(Wᵢ·ΛᵢΣᵢΛᵢᵀ)/2. Moving the
parameters moves the mode, which δ = H⁻¹·Σ Λᵢᵀtᵢ accounts for. With rᵢ = ℓ′ᵢ + tᵢ − WᵢΛᵢδᵢ, the gradient is rᵢ in baseᵢ
and rᵢuᵢᵀ + WᵢΛᵢΣᵢ − ℓ′ᵢδᵢᵀ in Λᵢ. The mode less δ is also the effects' posterior mean, to the next order.

The sparse algebra runs on the host, and the likelihood's derivatives in one small compiled program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jgprior.errors import InputError
from jgprior.grouped.chunks import MAX_BYTES
from jgprior.grouped.derivatives import Derivatives, derivatives
from jgprior.grouped.factor import Factor, Pattern
from jgprior.grouped.model import Population
from jgprior.grouped.rows import Table
from jgprior.grouped.survey import Survey
from jgprior.inference.linear import count_own, own_parameters
from jgprior.inference.quadrature import normal_rule
from jgprior.models.likelihoods import Likelihood

_MAX_STEPS, _MAX_CUTS = 100, 30
_TOLERANCE, _TRUSTED_DECREMENT = 1e-11, 1e-3
_ENTRIES_AT_ONCE = 2**19
_CHECKING_NODES = 8


class Lanes(NamedTuple):
    """What some populations make of the rows."""

    base: Float[Any, "lanes outputs rows"]
    loadings: Float[Any, "lanes outputs effects rows"]
    own: Float[Any, "lanes own"]


class Mode(NamedTuple):
    lanes: Lanes
    effects: Float[Any, "lanes size"]
    at: Derivatives
    factor: Factor
    converged: Bool[Any, "lanes"]

    @property
    def log_evidence(self) -> Float[Any, "lanes"]:
        return -_energy(self.at, self.effects) - self.factor.log_determinant / 2


class Skew(NamedTuple):
    at: Derivatives
    shift: Float[Any, "lanes size"]
    """δ."""
    spread_loadings: Float[Any, "lanes outputs effects rows"]
    """ΛᵢΣᵢ."""


def _energy(at: Derivatives, effects: np.ndarray) -> np.ndarray:
    return at.losses.sum(1) + np.sum(effects**2, axis=1) / 2


def _bent(bends: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    return np.einsum("labn,lbkn->lakn", bends, loadings)


class Crossed:
    """A table, without its column of ones, ready to be evaluated. It has the methods of `Chunks` that a fit needs."""

    has_quadrature, first_rule = False, 1

    def __init__(
        self, likelihood: Likelihood, table: Table, codes: Int[Any, "rows factors"], blocks: Sequence[int]
    ) -> None:
        self.likelihood, self.table, self.codes = likelihood, table, codes
        self.pattern = pattern = Pattern(codes, blocks)
        self.counts, self.total_weight = tuple(pattern.counts.tolist()), float(table.weights.sum())
        self.num_groups, self.num_effects = self.counts[0], sum(blocks)
        num_outputs, num_rows = count_own(likelihood)[0], len(table.y)
        self._by_row = (self.num_effects + num_outputs) ** 2
        self._entries = num_rows * self._by_row + pattern.tail_size * pattern.width
        if (needed := 8 * (5 * self._entries + table.x.size)) > MAX_BYTES:
            raise InputError(
                f"These factors would take {needed / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. Let fewer "
                "slopes vary, drop a factor, or use fewer rows."
            )
        self._design = np.vstack([np.ones(num_rows), table.x.T])
        self._pairs = int(np.sum(pattern.num_cells**2)) * pattern.block
        self.forget_modes()

    def forget_modes(self) -> None:
        """The last mode of the first lane is otherwise where the next search starts."""
        self._start = np.zeros(self.pattern.size)
        self._last: Mode | None = None

    def milliseconds(self, num_nodes: int) -> float:
        """About what a lane costs on a CPU core. It is a formula, so that no result depends on a clock."""
        by_rows = len(self.table.y) * (self._by_row / 40 + 0.2 + len(self._design) / 200)
        by_groups = (
            self.pattern.num_groups * 0.3 + self._pairs / 150 + self.pattern.tail_size * self.pattern.width**2 / 2e4
        )
        return (by_rows + by_groups) / 1000 * (1.4 if self.likelihood.is_normal else 2.5)

    def _by_rows(self, coefficients: np.ndarray) -> np.ndarray:
        """From [lanes, inputs, *outputs, columns] to [lanes, outputs, columns, rows]."""
        (num_lanes, num_inputs), width = coefficients.shape[:2], coefficients.shape[-1]
        products = coefficients.reshape(num_lanes, num_inputs, -1).mT @ self._design
        return products.reshape(num_lanes, -1, width, len(self.table.y))

    def _lanes(self, populations: Population) -> Lanes:
        num_lanes = len(populations.mean)
        own = [populations.own[name].reshape(num_lanes, -1) for name in sorted(populations.own)]
        base = self._by_rows(populations.mean[..., None])[:, :, 0]
        return Lanes(base, self._by_rows(populations.root), np.hstack([np.zeros((num_lanes, 0)), *own]))

    def _moved(self, lanes: Lanes, effects: np.ndarray) -> np.ndarray:
        """Λ·u."""
        return np.einsum("lakn,lkn->lan", lanes.loadings, effects[:, self.pattern.places])

    def _pulled(self, lanes: Lanes, slopes: np.ndarray) -> np.ndarray:
        """Λᵀ·slopes."""
        return self.pattern.by_effect(np.einsum("lakn,lan->lkn", lanes.loadings, slopes))

    def _at(self, lanes: Lanes, effects: np.ndarray, variances: np.ndarray | None = None) -> Derivatives:
        return derivatives(self.likelihood, self.table, lanes.base + self._moved(lanes, effects), lanes.own, variances)

    def _factor(self, lanes: Lanes, bends: np.ndarray) -> tuple[Factor, bool]:
        """Of H if that is positive definite, and otherwise of a stand-in under which Newton's steps still descend."""
        for stand_in in (bends, np.abs(bends) if bends.shape[1] == 1 else bends, 0 * bends):
            by_row = np.einsum("lakn,lajn->lkjn", lanes.loadings, _bent(stand_in, lanes.loadings))
            by_row[~np.isfinite(by_row).all((1, 2, 3))] = 0  # such a lane's energy or gradient is not finite either
            try:
                return Factor.of(self.pattern, by_row), stand_in is bends
            except np.linalg.LinAlgError:
                continue
        raise AssertionError("the identity is positive definite")

    def _stepped(
        self, lanes: Lanes, effects: np.ndarray, at: Derivatives, direction: np.ndarray, decrement: np.ndarray
    ) -> tuple[np.ndarray, Derivatives]:
        """Each lane's step is cut by thirds until it gains a tenth of its promise."""
        sizes, before = np.ones(len(effects)), _energy(at, effects)
        for _ in range(_MAX_CUTS):
            moved = effects + sizes[:, None] * direction
            at = self._at(lanes, moved)
            is_short = ~(before - _energy(at, moved) >= 0.1 * sizes * decrement) & (decrement > _TRUSTED_DECREMENT)
            if not (is_short := is_short & np.isfinite(before)).any():
                break
            sizes[is_short] /= 3
        return moved, at

    @np.errstate(all="ignore")
    def mode(self, populations: Population) -> Mode:
        """By damped Newton steps, of which normal noise needs one."""
        lanes = self._lanes(populations)
        known, self._last = self._last, None
        if known and not all(map(np.array_equal, lanes[1:], known.lanes[1:])):
            known = None  # it may be large
        if known and np.array_equal(lanes.base, known.lanes.base):
            self._last = known
            return known
        effects = np.tile(self._start, (len(lanes.base), 1))
        at, last = self._at(lanes, effects), np.inf
        for _ in range(_MAX_STEPS):
            # Under normal noise, H does not depend on the mean.
            is_same = known and self.likelihood.is_normal
            factor, is_definite = (known.factor, True) if known and is_same else self._factor(lanes, at.bends)
            gradient = self._pulled(lanes, at.slopes) + effects
            direction = -factor.solve(gradient[..., None])[..., 0]
            decrement = -np.sum(gradient * direction, axis=1) / 2
            if self.likelihood.is_normal:
                effects, decrement = effects + direction, 0 * decrement
                at = self._at(lanes, effects)
            # A small decrement that has stopped shrinking is rounding noise.
            if not ((decrement > _TOLERANCE) & ((decrement > 1e-6) | (decrement < last / 2))).any():
                break
            (effects, at), last = self._stepped(lanes, effects, at, direction, decrement), decrement
        converged = (decrement < _TRUSTED_DECREMENT) & is_definite
        self._start = effects[0] if converged[0] else 0 * self._start
        self._last = Mode(lanes, effects, at, factor, converged)
        return self._last

    def skew(self, mode: Mode) -> Skew:
        lanes = mode.lanes
        spread = np.einsum("lakn,lkjn->lajn", lanes.loadings, mode.factor.covariances())
        at = self._at(lanes, mode.effects, np.einsum("lakn,lbkn->labn", spread, lanes.loadings))
        return Skew(at, mode.factor.solve(self._pulled(lanes, at.skews)[..., None])[..., 0], spread)

    def _with_gradient(self, populations: Population) -> tuple[np.ndarray, Population]:
        mode, places = self.mode(populations), self.pattern.places
        at, shift, spread = self.skew(mode)
        moved = self._moved(mode.lanes, shift)
        in_base = at.slopes + at.skews - np.einsum("labn,lbn->lan", at.bends, moved)
        in_loadings = _bent(at.bends, spread) + in_base[:, :, None] * mode.effects[:, None, places]
        in_loadings -= at.slopes[:, :, None] * shift[:, None, places]
        in_own = at.own_slopes.sum(-1) - np.einsum("laon,lan->lo", at.own_bends, moved)
        over_rows = lambda values, like: (
            -(self._design @ values.reshape(len(like), -1, places.shape[1]).mT).reshape(like.shape)
        )
        in_mean, in_root = over_rows(in_base, populations.mean), over_rows(in_loadings, populations.root)
        return mode.log_evidence, Population(in_mean, in_root, own_parameters(self.likelihood, -in_own))

    @np.errstate(all="ignore")
    def totals(
        self, populations: Population, num_nodes: int = 1, is_counted: Any = None
    ) -> tuple[Float[Any, "lanes"], Population]:
        """The ln evidence under each population, and its gradient. No group can be left out, for they are linked."""
        step = max(_ENTRIES_AT_ONCE // self._entries, 1)
        parts = [
            self._with_gradient(jax.tree.map(lambda leaf, first=first: leaf[first : first + step], populations))
            for first in range(0, len(populations.mean), step)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def coupling(self, mode: Mode) -> Float[Any, "size coefficients"]:
        """ΛᵀWX of the first lane: how the flattened mean pulls on the effects."""
        bent, places = _bent(mode.at.bends, mode.lanes.loadings)[0], self.pattern
        return np.vstack([places.by_effect(bent * column) for column in self._design]).T

    def survey(self, population: Population, num_nodes: int = 1) -> Survey:
        """`population` has one lane. The evidence does not divide, so the first factor's groups have equal shares."""
        mode, count = self.mode(population), self.num_groups
        bends, size = mode.at.bends[0], population.mean.size
        blocks = np.array([[self._design * weights @ self._design.T for weights in row] for row in bends])
        information = blocks.transpose(2, 0, 3, 1).reshape(size, size)
        coupling = self.coupling(mode)
        taken = coupling.T @ mode.factor.solve(coupling[None])[0]
        weights = tuple(np.bincount(codes, bends[0, 0]) for codes in self.codes.T)
        shares, converged = np.full(count, mode.log_evidence[0] / count), np.full(count, mode.converged[0])
        return Survey(shares, converged, weights, information, information - taken)

    @np.errstate(all="ignore")
    def laplace_error(self, population: Population) -> float:
        """What quadrature along each group's first effect, with the others at their mode, adds to ln evidence."""
        mode, (nodes, log_weights) = self.mode(population), normal_rule(_CHECKING_NODES, 1)
        outputs, total = mode.lanes.base + self._moved(mode.lanes, mode.effects), 0.0
        for codes, first in zip(self.codes.T, np.cumsum(self.pattern.blocks) - self.pattern.blocks, strict=True):
            loadings, effects = mode.lanes.loadings[0, :, first], np.zeros(codes.max() + 1)
            effects[codes] = mode.effects[0, self.pattern.places[first]]
            bends = np.bincount(codes, np.einsum("an,abn,bn->n", loadings, mode.at.bends[0], loadings))
            terms = []
            for node, log_weight in zip(nodes[:, 0], log_weights, strict=True):
                steps = node / np.sqrt(1 + np.abs(bends))
                losses = derivatives(
                    self.likelihood, self.table, outputs + loadings * steps[codes], mode.lanes.own
                ).losses
                excess = np.bincount(codes, (losses - mode.at.losses)[0]) + steps * (effects + steps / 2)
                terms.append(log_weight + node**2 / 2 - excess)
            total += np.logaddexp.reduce(terms).sum()
        return total
