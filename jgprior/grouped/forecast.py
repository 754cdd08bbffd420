"""What held-out groups' first rows predict of their others."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jgprior.grouped import optimum, series
from jgprior.grouped.chunks import Chunks
from jgprior.grouped.model import NoiseLevels, Population, Posteriors
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Series
from jgprior.grouped.solution import Solution
from jgprior.grouped.windows import MAX_SEEN, HeldOut
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows
from jgprior.inference.predictive import Predictive
from jgprior.inference.quadrature import normal_rule
from jgprior.models.box_cox import BoxCox
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Warp

_NUDGE = 1e-4
_REFIT_STEPS = 20
_REFIT_MILLISECONDS = 150


class Forecast(NamedTuple):
    """With an entry for each scored row."""

    log_evidence: Float[Any, "rows"]
    """Of the rows that its group showed."""
    losses: Float[Any, "rows"]
    residuals: Float[Any, "rows"]
    """Minus the slope of its loss in its first output."""

    @staticmethod
    def joined(parts: Sequence["Forecast"]) -> "Forecast":
        return Forecast._make(map(np.concatenate, zip(*parts, strict=True)))

    @staticmethod
    def mixed(parts: Sequence["Forecast"], shares: Any) -> "Forecast":
        """Each group's own rows reweigh the parts, as they will for a new group."""
        log_evidence, losses, residuals = np.stack(parts, axis=1)
        joint = np.nan_to_num(log_evidence, nan=-1e300) + np.log(np.add(shares, 1e-300))[:, None]
        losses = np.where(np.equal(shares, 0)[:, None], np.inf, losses)
        log_weights = joint - (total := np.logaddexp.reduce(joint))
        return Forecast(total, -np.logaddexp.reduce(log_weights - losses), np.sum(np.exp(log_weights) * residuals, 0))


class NewRows(NamedTuple):
    """Rows to predict, whose outputs are base + loadings·u."""

    base: Float[Any, "rows outputs"]
    loadings: Float[Any, "rows outputs effects"]
    log_noise: Float[Any, "rows"]
    column: Float[Any, "rows"]
    variance: Any = 0.0
    """That a process in time adds to the outputs."""

    @classmethod
    def of(cls, population: Population, rows: LinearRows, taken: np.ndarray | None = None) -> "NewRows":
        design = np.column_stack([np.ones(len(rows.x)), rows.x])
        mean = population.mean.reshape(design.shape[1], -1)
        root = population.root.reshape(*mean.shape, -1)
        base, loadings = design @ mean + rows.offset, np.tensordot(design, root, 1)
        if taken is not None:
            base, loadings = base - taken @ mean.ravel(), loadings - taken @ root.reshape(mean.size, -1)
        return cls(base, loadings, rows.log_noise, rows.column)

    @classmethod
    def held_out(
        cls,
        likelihood: Likelihood,
        population: Population,
        held: HeldOut,
        fold: int,
        warp: Warp | None = None,
        box_cox: BoxCox | None = None,
    ) -> "NewRows":
        """The scored rows of one fold."""
        table = held.shuffled.table

        def series_of(places: np.ndarray, owners: np.ndarray) -> Series:
            y = table.y[places] if box_cox is None else box_cox(table.y[places])[0]
            rows = LinearRows.of(table.x[places], y, table.column[places], table.weights[places])
            return Series.of(rows, owners, warp, table.x.shape[1])

        new = series_of(*held.scored_rows(fold))
        if population.process is None:
            return cls.of(population, new.rows)
        borrowed = series.borrowed(likelihood, population, series_of(*held.seen_rows(fold)), new)
        rows, variance = borrowed.applied(likelihood, new.rows)
        return cls.of(population, rows, borrowed.taken)._replace(variance=variance)


def predictions(
    likelihood: Likelihood, own: dict[str, Any], levels: NoiseLevels | None, rows: NewRows, groups: Posteriors
) -> Predictive:
    """`groups` holds the posterior of each row's own group."""
    base, loadings, num_outputs = rows.base, rows.loadings, rows.base.shape[1]
    if is_level_an_effect := levels is not None and not likelihood.is_normal:
        base, loadings = np.pad(base, ((0, 0), (0, 1))), np.pad(loadings, ((0, 0), (0, 1), (0, 1)))
        loadings[:, -1, -1] = levels.spread
    means = base + np.einsum("nae,nle->lna", loadings, groups.mode)
    spreads = loadings @ groups.root.swapaxes(0, 1)
    if likelihood.is_normal:
        log_weights, log_noise, outputs = groups.log_weights.T, groups.level.T, means
    else:
        nodes, log_shares = normal_rule(16, base.shape[1])
        added = np.reshape(rows.variance, (-1, 1)) * (np.arange(base.shape[1]) < num_outputs) + 1e-12
        roots = np.linalg.cholesky(spreads[0] @ spreads[0].mT + added[..., None] * np.eye(base.shape[1]))
        outputs = means + np.einsum("nab,kb->kna", roots, nodes)
        log_weights, log_noise = log_shares[:, None], outputs[..., -1] * is_level_an_effect
    shape = outputs.shape[:2]
    by_atom = {name: np.broadcast_to(value, (shape[0], *np.shape(value))) for name, value in own.items()}
    outputs = outputs[..., :num_outputs].reshape(*shape, *likelihood.output_shape)
    mixture = Predictive.of(likelihood, np.zeros(shape[0]), outputs, by_atom, rows.column, log_noise + rows.log_noise)
    mixture = mixture._replace(log_weights=np.broadcast_to(log_weights, shape))
    return mixture.widened(np.sum(spreads[:, :, 0] ** 2, axis=-1), None) if likelihood.is_normal else mixture


def scored(mixture: Predictive, y: np.ndarray, log_evidence: np.ndarray, *, with_residuals: bool = False) -> Forecast:
    losses = mixture.ask(predictive.losses, y)
    if not with_residuals:
        return Forecast(log_evidence, losses, np.zeros(len(y)))
    first_output = np.eye(1, np.size(mixture.outputs[0, 0])).reshape(mixture.outputs.shape[2:])
    nudged = mixture._replace(outputs=mixture.outputs + _NUDGE * first_output).ask(predictive.losses, y)
    return Forecast(log_evidence, losses, (losses - nudged) / _NUDGE)


def without_each_fold(solution: Solution, folds: np.ndarray) -> Float[Any, "folds size"]:
    """The optimum without each fold's groups: near enough to score them, and to start a flexible prior."""
    objective, num_folds, vectors = optimum.for_curvature(solution.objective), folds.max() + 1, []
    steps = min(int(_REFIT_MILLISECONDS / objective.chunks.milliseconds(objective.num_nodes)), _REFIT_STEPS)
    for fold in range(num_folds):
        objective.chunks.forget_modes()
        if steps > 2:
            others = dataclasses.replace(objective, is_counted=folds != fold)
            vectors.append(optimum.search(others, solution.vector, solution.curvature, steps, optimum.TOLERANCE)[0])
        else:  # the table is large, so one Newton step against the fold's own pull will do
            alone = dataclasses.replace(objective, is_counted=folds == fold, density=None)
            pull = solution.curvature.whiten(alone(solution.vector[None])[1][0])
            vectors.append(solution.vector + solution.curvature.colour(pull) * num_folds / (num_folds - 1))
    return np.array(vectors)


def linear_forecast(solution: Solution, held: HeldOut, populations: Population) -> Forecast:
    """`populations` has a lane for each fold."""
    likelihood, table = solution.objective.chunks.likelihood, held.shuffled.table
    tiles = held.shuffled.tiles(held.seen, MAX_SEEN)
    num_folds, count = held.seen.group.shape
    windows = np.broadcast_to(np.arange(num_folds * count).reshape(num_folds, count, 1), tiles.y.shape)
    is_kept = (tiles.weights > 0) | (np.arange(MAX_SEEN) == 0)  # a group that shows no rows still needs a place
    seen = Table._make(leaf[is_kept] for leaf in tiles._replace(groups=windows))
    first = jax.tree.map(lambda leaf: leaf[:1], populations)
    chunks = Chunks(likelihood, seen, first, shape=solution.objective.chunks.shape)
    results = [
        each.posteriors._replace(bends=None)
        for each in chunks.results(populations, 1, windows[..., 0].ravel() // count)
    ]
    groups, parts = jax.tree.map(lambda *leaves: np.concatenate(leaves), *results), []
    for fold in range(num_folds):
        places, owners = held.scored_rows(fold)
        population = jax.tree.map(lambda leaf, fold=fold: leaf[fold], populations)
        own = jax.tree.map(lambda leaf, at=fold * count + owners: leaf[at], groups)
        rows = NewRows.held_out(likelihood, population, held, fold)
        mixture = predictions(likelihood, population.own, population.levels, rows, own)
        parts.append(scored(mixture, table.y[places], own.log_evidence, with_residuals=True))
    return Forecast.joined(parts)
