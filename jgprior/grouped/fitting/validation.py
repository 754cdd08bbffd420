"""How well a prior serves new groups: held-out groups show it their first rows, and it predicts their others."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence.packing import Shape
from jgprior.grouped.fitting import optimum
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.fitting.windows import HeldOut
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.states import States, prior_states, states_of
from jgprior.grouped.predict.marginal import ask
from jgprior.inference import predictive
from jgprior.inference.predictive import Predictive
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel

_NUDGE = 1e-4
_REFIT_STEPS = 20
_REFIT_MILLISECONDS = 150


class Forecast(NamedTuple):
    """With an entry for each scored row."""

    log_evidence: Float[Any, "rows"]
    """Of the rows that its group showed."""
    losses: Float[Any, "rows"]
    residuals: Float[Any, "rows"]
    """Minus the derivative of its loss in its first output."""

    @classmethod
    def of_losses(cls, losses: np.ndarray) -> "Forecast":
        return cls(np.zeros(len(losses)), losses, np.zeros(len(losses)))

    @staticmethod
    def mixed(forecasts: Sequence["Forecast"], shares: np.ndarray) -> "Forecast":
        """Each group's shown rows reweigh them, as they will for a new group."""
        log_evidence, losses, residuals = np.stack(forecasts, axis=1)
        joint = np.nan_to_num(log_evidence, nan=-1e300) + np.log(shares + 1e-300)[:, None]
        losses = np.where(shares[:, None] == 0, np.inf, losses)
        total = np.logaddexp.reduce(joint)
        log_weights = joint - total
        return Forecast(total, -np.logaddexp.reduce(log_weights - losses), np.sum(np.exp(log_weights) * residuals, 0))


Forecaster = Callable[[int, Table, Table], Forecast]
"""From a fold, and the rows that its windows show and that they are scored on."""


def forecast(held: HeldOut, forecaster: Forecaster, over_folds: Callable[..., Any] = map) -> Forecast:
    by_fold = over_folds(lambda fold: forecaster(fold, *held.rows(fold)), range(held.shuffled.num_folds))
    return Forecast._make(map(np.concatenate, zip(*by_fold, strict=True)))


def score(held: HeldOut, predicted: Forecast) -> float:
    """The mean over groups of each one's mean loss."""
    return float(np.nan_to_num(held.by_group(predicted.losses).mean(), nan=math.inf, posinf=math.inf))


def losses_and_residuals(mixture: Predictive, y: np.ndarray) -> Float[Any, "rows 2"]:
    first_output = np.eye(1, np.size(mixture.outputs[0, 0])).reshape(mixture.outputs.shape[2:])
    losses = np.asarray(predictive.losses(mixture, y))
    nudged = np.asarray(predictive.losses(mixture._replace(outputs=mixture.outputs + _NUDGE * first_output), y))
    return np.column_stack([losses, (losses - nudged) / _NUDGE])


def renumbered(seen: Table, scored: Table) -> tuple[np.ndarray, Table, Table]:
    """The windows that show any rows; and both tables with those as their groups. The other windows are unseen."""
    shown = np.unique(seen.groups)
    codes = np.where(np.isin(scored.groups, shown), np.searchsorted(shown, scored.groups), -1)
    return shown, seen.renumbered(), scored.with_groups(codes)


def of_posterior(posterior: IndependentGroups, scored: Table) -> Forecast:
    losses, residuals = ask(posterior, scored, losses_and_residuals, scored.y, is_rough=True).T
    return Forecast(posterior.group_log_evidence(scored.groups), losses, residuals)


def of_states(likelihood: Likelihood, submodel: Submodel, states: States, seen: Table, scored: Table) -> Forecast:
    history = History.empty(seen.x.shape[1]).extended(seen)
    return of_posterior(IndependentGroups.of_states(likelihood, [submodel], history, [states]), scored)


def under(likelihood: Likelihood, submodels: Sequence[Submodel], shape: Shape | None = None) -> Forecaster:
    """With one submodel for each fold. `shape` is that of a program that is compiled already."""

    def forecaster(fold: int, seen: Table, scored: Table) -> Forecast:
        submodel, (shown, seen, scored) = submodels[fold], renumbered(seen, scored)
        states = states_of(likelihood, submodel, seen, shape) if len(shown) else prior_states(likelihood, submodel)
        return of_states(likelihood, submodel, states, seen, scored)

    return forecaster


def without_each_fold(solution: Solution, folds: np.ndarray) -> Float[Any, "folds size"]:
    """The optimum without each fold's groups: near enough to score them, and to start a flexible prior."""
    objective, num_folds, vectors = optimum.for_curvature(solution.objective), folds.max() + 1, []
    steps = min(int(_REFIT_MILLISECONDS / objective.chunks.milliseconds(objective.num_nodes)), _REFIT_STEPS)
    for fold in range(num_folds):
        objective.chunks.forget_modes()
        if steps > 2:
            others = dataclasses.replace(objective, is_counted=folds != fold)
            vectors.append(optimum.search(others, solution.vector, solution.curvature, steps, optimum.TOLERANCE)[0])
        else:  # the table is large, so one Newton step against the fold's own gradient will do
            alone = dataclasses.replace(objective, is_counted=folds == fold, density=None)
            gradient = solution.curvature.whiten(alone(solution.vector[None])[1][0])
            vectors.append(solution.vector + solution.curvature.colour(gradient) * num_folds / (num_folds - 1))
    return np.array(vectors)
