"""The evidence of rows with several factors, nested or crossed: exact for normal noise, and otherwise Laplace's.

A population's root has a block of columns for each factor, and row i reads its own groups' effects uᵢ:

    ηᵢ = baseᵢ + Λᵢ·uᵢ,        −ln evidence = Σ ℓ(ηᵢ) + ‖u‖²/2 + ½·ln det H,        H = I + Σ ΛᵢᵀWᵢΛᵢ

at the mode of u. Let Σᵢ be the entries of H⁻¹ among uᵢ, and tᵢ the gradient in ηᵢ of tr(Wᵢ·ΛᵢΣᵢΛᵢᵀ)/2. Moving the
parameters moves the mode, which δ = H⁻¹·Σ Λᵢᵀtᵢ accounts for. With rᵢ = ℓ′ᵢ + tᵢ − WᵢΛᵢδᵢ, the gradient is rᵢ in baseᵢ
and rᵢuᵢᵀ + WᵢΛᵢΣᵢ − ℓ′ᵢδᵢᵀ in Λᵢ. The mode less δ is also the effects' posterior mean, to the next order.

The sparse algebra runs on the host, and the likelihood's derivatives in one small compiled program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jgprior.errors import InputError
from jgprior.grouped.evidence.derivatives import Derivatives, derivatives
from jgprior.grouped.evidence.information import Information
from jgprior.grouped.evidence.laplace import MAX_STEPS, TRUSTED_DECREMENT
from jgprior.grouped.evidence.packing import MAX_BYTES
from jgprior.grouped.structure.sparse import Factor, Pattern
from jgprior.inference.newton import NewtonState, Step, newton
from jgprior.inference.quadrature import normal_rule
from jgprior.models.layout import dispersion_by_name, flat_dispersion, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import LINEAR
from jgprior.models.table import Table
from jgprior.priors.populations import Population, taken

_TOLERANCE = 1e-11
_ENTRIES_AT_ONCE = 2**19
_CHECKING_NODES = 8
Effects = Float[Any, "batch size"]
ByRow = Float[Any, "batch outputs rows"]
Loadings = Float[Any, "batch outputs effects rows"]


class RowOutputs(NamedTuple):
    """What a batch of populations makes of the rows."""

    base: ByRow
    loadings: Loadings
    dispersion: Float[Any, "batch dispersions"]


class Mode(NamedTuple):
    outputs: RowOutputs
    effects: Effects
    at: Derivatives
    factor: Factor
    converged: Bool[Any, "batch"]

    @property
    def log_evidence(self) -> Float[Any, "batch"]:
        return -_energy(self.at, self.effects) - self.factor.log_determinant / 2


class Skew(NamedTuple):
    at: Derivatives
    shift: Effects
    """δ."""
    covariances: Loadings
    """ΛᵢΣᵢ, between a row's outputs and its effects."""


def _energy(at: Derivatives, effects: np.ndarray) -> np.ndarray:
    return at.losses.sum(1) + np.sum(effects**2, axis=1) / 2


def _weighted(hessians: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    return np.einsum("labn,lbkn->lakn", hessians, loadings)


class Crossed:
    """A table of several factors, ready to be evaluated. It has the methods of `Chunks` that a fit needs.

    Args:
        blocks: The effects of a group, for each factor.
    """

    has_quadrature, first_rule, predictor = False, 1, LINEAR

    def __init__(self, likelihood: Likelihood, table: Table, blocks: Sequence[int]) -> None:
        self.likelihood, self.table = likelihood, table
        self.pattern = pattern = Pattern(table.codes, blocks)
        self.counts, self.total_weight = tuple(pattern.counts.tolist()), float(table.weights.sum())
        self.num_groups, self.num_effects = self.counts[0], sum(blocks)
        self._by_row = (self.num_effects + layout_of(likelihood).outputs) ** 2
        self._entries = table.num_rows * self._by_row + pattern.tail_size * pattern.width
        needed = 8 * (5 * self._entries + table.x.size)
        if needed > MAX_BYTES:
            raise InputError(
                f"These factors would take {needed / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. Let fewer "
                "slopes vary, drop a factor, or use fewer rows."
            )
        self._design = np.vstack([np.ones(table.num_rows), table.x.T])
        self._pairs = int(np.sum(pattern.num_links**2)) * pattern.block
        self.forget_modes()

    def forget_modes(self) -> None:
        """The last batch's first mode is otherwise where the next search starts."""
        self._start = np.zeros(self.pattern.size)
        self._last: Mode | None = None

    def milliseconds(self, num_nodes: int) -> float:
        """About what one population costs on a CPU core. It is a formula, so that no result depends on a clock."""
        pattern = self.pattern
        by_rows = self.table.num_rows * (self._by_row / 40 + 0.2 + len(self._design) / 200)
        by_groups = pattern.num_groups * 0.3 + self._pairs / 150 + pattern.tail_size * pattern.width**2 / 2e4
        return (by_rows + by_groups) / 1000 * (1.4 if self.likelihood.is_normal else 2.5)

    def _by_rows(self, coefficients: np.ndarray) -> np.ndarray:
        """From [batch, inputs, *outputs, columns] to [batch, outputs, columns, rows]."""
        batch_size, num_inputs = coefficients.shape[:2]
        products = coefficients.reshape(batch_size, num_inputs, -1).mT @ self._design
        return products.reshape(batch_size, -1, coefficients.shape[-1], self.table.num_rows)

    def _outputs(self, populations: Population) -> RowOutputs:
        base = self._by_rows(populations.mean[..., None])[:, :, 0]
        return RowOutputs(base, self._by_rows(populations.root), flat_dispersion(populations.own, len(base)))

    def _predict(self, outputs: RowOutputs, effects: Effects) -> ByRow:
        """Λ·u."""
        return np.einsum("lakn,lkn->lan", outputs.loadings, effects[:, self.pattern.indices])

    def _project(self, outputs: RowOutputs, values: ByRow) -> Effects:
        """Λᵀ·values."""
        return self.pattern.by_effect(np.einsum("lakn,lan->lkn", outputs.loadings, values))

    def _at(self, outputs: RowOutputs, effects: Effects, variances: np.ndarray | None = None) -> Derivatives:
        values = outputs.base + self._predict(outputs, effects)
        return derivatives(self.likelihood, self.table, values, outputs.dispersion, variances)

    def _factor(self, outputs: RowOutputs, hessians: np.ndarray) -> tuple[Factor, bool]:
        """Of H if that is positive definite, and otherwise of a stand-in under which Newton's steps still descend."""
        for stand_in in (hessians, np.abs(hessians) if hessians.shape[1] == 1 else hessians, 0 * hessians):
            by_row = np.einsum("lakn,lajn->lkjn", outputs.loadings, _weighted(stand_in, outputs.loadings))
            by_row[~np.isfinite(by_row).all((1, 2, 3))] = 0  # there the energy or its gradient is not finite either
            try:
                return Factor.of(self.pattern, by_row), stand_in is hessians
            except np.linalg.LinAlgError:
                continue
        raise AssertionError("the identity is positive definite")

    def _search(self, outputs: RowOutputs, known: Factor | None) -> Mode:
        """Normal noise needs one step. There H does not depend on the mean, so it may be `known`."""
        is_normal = self.likelihood.is_normal
        evaluated: tuple[np.ndarray, Derivatives] | None = None
        latest: Mode | None = None

        def derivatives_at(effects: np.ndarray) -> Derivatives:
            nonlocal evaluated  # a step begins where its line search ended
            if evaluated is None or not np.array_equal(evaluated[0], effects):
                evaluated = effects, self._at(outputs, effects)
            return evaluated[1]

        def model(effects: np.ndarray) -> Step:
            nonlocal latest
            at = derivatives_at(effects)
            factor, is_definite = (known, True) if known and is_normal else self._factor(outputs, at.hessians)
            gradient = self._project(outputs, at.gradients) + effects
            direction = -factor.solve(gradient[..., None])[..., 0]
            latest = Mode(outputs, effects, at, factor, np.full(len(effects), is_definite))
            return Step(_energy(at, effects), direction, -np.sum(gradient * direction, axis=1) / 2, ())

        energy = lambda effects: _energy(derivatives_at(effects), effects)
        first = NewtonState.at(np.tile(self._start, (len(outputs.base), 1)), ())
        max_steps, trusted = (1, np.inf) if is_normal else (MAX_STEPS, TRUSTED_DECREMENT)
        last = newton(energy, first, max_steps, model, tolerance=_TOLERANCE, trusted=trusted, on_host=True)
        assert latest is not None
        if is_normal:
            return latest._replace(effects=last.z, at=derivatives_at(last.z), converged=np.isfinite(last.value))
        return latest._replace(converged=latest.converged & last.converged)

    @np.errstate(all="ignore")
    def mode(self, populations: Population) -> Mode:
        outputs = self._outputs(populations)
        known, self._last = self._last, None
        if known and not all(map(np.array_equal, outputs[1:], known.outputs[1:])):
            known = None  # it may be large
        is_known = known and np.array_equal(outputs.base, known.outputs.base)
        mode = known if known and is_known else self._search(outputs, known.factor if known else None)
        self._start = mode.effects[0] if mode.converged[0] else 0 * self._start
        self._last = mode
        return mode

    def skew(self, mode: Mode) -> Skew:
        outputs = mode.outputs
        covariances = np.einsum("lakn,lkjn->lajn", outputs.loadings, mode.factor.covariances())
        at = self._at(outputs, mode.effects, np.einsum("lakn,lbkn->labn", covariances, outputs.loadings))
        return Skew(at, mode.factor.solve(self._project(outputs, at.skews)[..., None])[..., 0], covariances)

    def _over_rows(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        """−Xᵀ·values, shaped as `like`."""
        return -(self._design @ values.reshape(len(like), -1, self.table.num_rows).mT).reshape(like.shape)

    def _with_gradient(self, populations: Population) -> tuple[np.ndarray, Population]:
        mode, indices = self.mode(populations), self.pattern.indices
        at, shift, covariances = self.skew(mode)
        moved = self._predict(mode.outputs, shift)
        in_base = at.gradients + at.skews - np.einsum("labn,lbn->lan", at.hessians, moved)
        in_loadings = _weighted(at.hessians, covariances) + in_base[:, :, None] * mode.effects[:, None, indices]
        in_loadings -= at.gradients[:, :, None] * shift[:, None, indices]
        in_dispersion = at.dispersion_gradients.sum(-1) - np.einsum("laon,lan->lo", at.mixed, moved)
        return mode.log_evidence, Population(
            self._over_rows(in_base, populations.mean),
            self._over_rows(in_loadings, populations.root),
            dispersion_by_name(self.likelihood, -in_dispersion),
        )

    @np.errstate(all="ignore")
    def totals(
        self, populations: Population, num_nodes: int = 1, is_counted: None = None
    ) -> tuple[Float[Any, "batch"], Population]:
        """The ln evidence under each population, and its gradient. No group can be left out, for they are linked."""
        step = max(_ENTRIES_AT_ONCE // self._entries, 1)
        firsts = range(0, len(populations.mean), step)
        results = [self._with_gradient(taken(populations, slice(first, first + step))) for first in firsts]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)

    def coupling(self, mode: Mode) -> Float[Any, "size coefficients"]:
        """ΛᵀWX of the batch's first: the mixed derivatives in the effects and the flattened mean."""
        weighted = _weighted(mode.at.hessians, mode.outputs.loadings)[0]
        return np.vstack([self.pattern.by_effect(weighted * column) for column in self._design]).T

    def information(self, population: Population, num_nodes: int = 1) -> Information:
        """Of a batch of one. The evidence does not divide, so the first factor's groups have equal shares."""
        mode, count = self.mode(population), self.num_groups
        hessians, size = mode.at.hessians[0], population.mean.size
        blocks = np.array([[self._design * weights @ self._design.T for weights in row] for row in hessians])
        of_rows = blocks.transpose(2, 0, 3, 1).reshape(size, size)
        coupling = self.coupling(mode)
        scores = [
            np.bincount(self.table.groups, -x * each, count) for x in self._design for each in mode.at.gradients[0]
        ]
        return Information(
            log_evidence=np.full(count, mode.log_evidence[0] / count),
            converged=np.full(count, mode.converged[0]),
            about_intercepts=tuple(np.bincount(codes, hessians[0, 0]) for codes in self.table.codes.T),
            of_rows=of_rows,
            about_mean=of_rows - coupling.T @ mode.factor.solve(coupling[None])[0],
            scores=np.transpose(scores),
        )

    @np.errstate(all="ignore")
    def laplace_error(self, population: Population) -> float:
        """What quadrature along each group's first effect, with the others at their mode, adds to ln evidence."""
        mode = self.mode(population)
        nodes, log_weights = normal_rule(_CHECKING_NODES, 1)
        at_mode = mode.outputs.base + self._predict(mode.outputs, mode.effects)
        firsts, total = np.cumsum(self.pattern.blocks) - self.pattern.blocks, 0.0
        for codes, first in zip(self.table.codes.T, firsts, strict=True):
            loadings, effects = mode.outputs.loadings[0, :, first], np.zeros(codes.max() + 1)
            effects[codes] = mode.effects[0, self.pattern.indices[first]]
            curvatures = np.bincount(codes, np.einsum("an,abn,bn->n", loadings, mode.at.hessians[0], loadings))
            terms = []
            for node, log_weight in zip(nodes[:, 0], log_weights, strict=True):
                steps = node / np.sqrt(1 + np.abs(curvatures))
                at = derivatives(
                    self.likelihood, self.table, at_mode + loadings * steps[codes], mode.outputs.dispersion
                )
                excess = np.bincount(codes, (at.losses - mode.at.losses)[0]) + steps * (effects + steps / 2)
                terms.append(log_weight + node**2 / 2 - excess)
            total += np.logaddexp.reduce(terms).sum()
        return total
