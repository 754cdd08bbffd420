"""How a fitted model does on rows that it has not seen: its loss, its calibration, and what its residuals suggest."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.fits import defaults, incomplete
from jgprior.estimators.fits.fitting import TableFit
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.fitted import DEFAULT_MODEL, Fitted
from jgprior.inference import predictive
from jgprior.inference.predictive import Draws, Predictive
from jgprior.inference.updating import centred_prior, update
from jgprior.models.table import Table

_MAX_SCORED_ROWS = 2000
"""In each fold."""
_MAX_ROWS_FOR_EVERY_FOLD = 50_000
_MAX_TRAINING_ROWS = 10_000
_MAX_ROWS_FOR_LAM = 2000
_LAM_DRAWS = 1000
_LEVELS = np.arange(1, 10) / 10


Ask = Callable[..., np.ndarray]
"""From a question, and any values, to an answer for each row."""


class Source(enum.StrEnum):
    """Which rows a model is assessed on, in the report's words."""

    TEST = "the test rows"
    FOLDS = "rows left out in cross-validation"
    LEAVE_ONE_OUT = "each row by leave-one-out"
    TRAINING = "the training rows, which flatters it (data.test=0.2 holds some out)"

    @property
    def is_validation(self) -> bool:
        return self in (Source.FOLDS, Source.LEAVE_ONE_OUT)


class Scored(NamedTuple):
    """Some held-out rows, and a model that has not seen them."""

    rows: Table
    fitted: Fitted
    training: Table
    has_seen: bool = False
    """Its draws have seen the rows after all, and must be reweighted."""

    @property
    def over_theta(self) -> Predictive:
        mixture = self.fitted.over_theta.predictive(self.rows)
        power = self.fitted.about.lam * np.minimum(self.rows.weights, 1)
        return mixture.leave_one_out(self.rows.y, power) if self.has_seen else mixture

    def asker(self) -> Ask:
        if self.fitted.groups is None:
            return self.over_theta.ask
        return functools.partial(self.fitted.ask_encoded, self.rows, extrapolates=False)


def _some(indices: np.ndarray, count: int = _MAX_SCORED_ROWS) -> np.ndarray:
    return indices[:: -(-len(indices) // count)]


def cross_validated(fit: TableFit) -> list[Scored]:
    """By refitting where that is quick, by leave-one-out for draws, and otherwise not at all."""
    if fit.without_fold is None:
        return held_out(fit.fitted, fit.rows, fit.rows, has_seen=True) if fit.fitted.has_draws else []
    folds, rows, scored = fit.folds(), fit.rows, []
    for index in range(folds.shape[1] if len(rows.x) <= _MAX_ROWS_FOR_EVERY_FOLD else 1):
        training = rows._replace(weights=rows.weights - folds[:, index])
        if folds[:, index].any() and (training.weights.any() or fit.prior):
            indices = _some(np.flatnonzero(folds[:, index]))
            with in_float64():
                fitted = fit.without_fold(index)
            scored.append(Scored(rows._replace(weights=folds[:, index]).take(indices), fitted, training))
    return scored


def held_out(fitted: Fitted, training: Table, rows: Table, *, has_seen: bool = False) -> list[Scored]:
    reads_history = fitted.curve is not None and fitted.curve.reads_history
    return [Scored(rows if reads_history else rows.take(_some(np.arange(rows.num_rows))), fitted, training, has_seen)]


def best_rows(fit: TableFit, testing: Dataset) -> tuple[list[Scored], Source]:
    """The test rows, if there are any; else the fairest that the training rows can give."""
    if len(testing):
        fitted, rows = fit.fitted, linear_rows(testing, fit.fitted.encoding)
        if fitted.about.input_variances and incomplete.gaps(testing, fitted):
            with in_float64():
                rows = incomplete.discount(fitted, testing, rows).widened(rows)
        return held_out(fitted, fit.rows, rows), Source.TEST
    scored = cross_validated(fit) if fit.is_of_these_rows else []
    if scored:
        return scored, Source.FOLDS if fit.without_fold else Source.LEAVE_ONE_OUT
    return held_out(fit.fitted, fit.rows, fit.rows), Source.TRAINING


def scores(fitted: Fitted, data: Dataset, *, is_test: bool) -> dict[str, float]:
    data = data if is_test else data.take(slice(None, None, len(data) // _MAX_TRAINING_ROWS + 1))
    mean = lambda values: float(np.average(values, weights=data.weights))
    if not is_test:
        return {"train_loss": mean(fitted.losses(data))}
    figures = {"test_loss": mean(fitted.losses(data))}
    if fitted.encoding.classes:
        figures["test_error"] = mean(fitted.probabilities(data).argmax(1) != fitted.encoding.labels(data.target))
    elif not fitted.likelihood.is_censored:
        figures["test_rmse"] = mean((fitted.mean_and_sd(data)[0] - data.target.to_numpy()) ** 2) ** 0.5
    return figures


def _joined(scored: list[Scored], ask: Any) -> np.ndarray:
    return np.concatenate([ask(fold) for fold in scored])


def _average_model(fold: Scored) -> np.ndarray:
    """The losses of the model with no inputs."""
    linear = fold.fitted.but(curve=None, described=DEFAULT_MODEL, thetas=None, mode=None)
    likelihood, training = linear.likelihood, fold.training
    if likelihood.has_classes:
        count = len(fold.fitted.encoding.classes or ())
        totals = np.bincount(training.y.astype(int), training.weights, count) + 0.5
        return np.log(totals.sum() / totals)[fold.rows.y.astype(int)]
    prior = centred_prior(likelihood, training, 1e-8, defaults.INTERCEPT_SCALE)
    posterior = update(likelihood, prior, training, check=False).gaussians
    return linear.but(gaussians=posterior).over_theta.predictive(fold.rows).ask(predictive.losses, fold.rows.y)


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean = np.average(values, weights=weights)
    return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights) / max(weights.sum() - 1, 1)))


def _ranks(fold: Scored, ask: Ask) -> np.ndarray:
    """The range of the predictive cdf in which each outcome lies, as [rows, 2]."""
    likelihood, y = fold.fitted.likelihood, fold.rows.y
    upper = ask(predictive.cdf, y)
    lower = ask(predictive.cdf, y - 1) if likelihood.is_discrete else upper
    return np.column_stack([lower, np.where(fold.rows.column == 0, 1, upper) if likelihood.is_censored else upper])


def _observed_below(rows: Table, edges: np.ndarray, is_censored: bool) -> np.ndarray:
    """The share of outcomes at or below each edge; with censoring, by Kaplan and Meier."""
    order = np.lexsort((-rows.column, rows.y))
    weights, seen = rows.weights[order], rows.column[order] if is_censored else 1
    surviving = np.cumprod(1 - seen * weights / np.cumsum(weights[::-1])[::-1])
    return 1 - np.r_[1, surviving][np.searchsorted(rows.y[order], edges, side="right")]


def _whole_atoms(fold: Scored, training: Table) -> tuple[Predictive, Predictive]:
    """Of the training rows and of the held-out ones, under the same draws of all the parameters."""
    fitted = fold.fitted
    if fitted.groups is not None:
        rows = Table.joined(*(Table(*each[:5]) for each in (training, fold.rows)))
        both = fitted.joint(rows, Draws(_LAM_DRAWS, np.random.default_rng(0)))
        return both.of_rows(slice(training.num_rows)), both.of_rows(slice(training.num_rows, None))
    if not fitted.is_linear:
        return fitted.over_theta.predictive(training), fitted.over_theta.predictive(fold.rows)
    atoms = fitted.over_theta.atoms(_LAM_DRAWS, whole=True)
    return atoms.predictive(fitted.likelihood, training), atoms.predictive(fitted.likelihood, fold.rows)


def _lam_derivatives(fold: Scored) -> np.ndarray:
    training = fold.training.with_weight()
    seen, unseen = _whole_atoms(fold, training)
    count = len(seen.log_weights)
    totals = training.weights @ seen.ask(predictive.atom_losses, training.y)[:, :count]
    losses = unseen.ask(predictive.atom_losses, fold.rows.y)[:, :count]
    if fold.has_seen:
        return predictive.lam_derivatives(fold.over_theta.log_weights.T, totals - losses, losses)
    return predictive.lam_derivatives(unseen.log_weights.T, totals, losses)


def _lam_advice(scored: list[Scored], weights: np.ndarray) -> str:
    fitted = scored[0].fitted
    if fitted.thetas is not None and not fitted.has_draws:
        return "This fit is made of modes, for which λ only rescales the prior's strength; choose that instead."
    if not all(fold.training.weights.any() for fold in scored):
        return "One row cannot show whether another λ would help."
    if len(scored[0].training.x) > _MAX_ROWS_FOR_LAM:
        return "With this many rows the posterior is narrow, and another λ would change little."
    derivative, error = _mean_and_error(_joined(scored, _lam_derivatives), weights)
    figure = f"the held-out loss changes by {derivative:+.3f} ± {error:.3f} nats a row for each unit of λ"
    if abs(derivative) < max(2 * error, 0.01):
        return f"Another λ is unlikely to help: {figure}."
    return (
        f"A {'smaller' if derivative > 0 else 'larger'} λ may help: {figure}. Try lam={0.5 if derivative > 0 else 2}."
    )


def residuals(scored: list[Scored]) -> np.ndarray:
    """Each held-out outcome less its predicted mean, in predictive standard deviations."""

    def of(fold: Scored) -> np.ndarray:
        ask, likelihood, y = fold.asker(), fold.fitted.likelihood, fold.rows.y
        if likelihood.has_classes:
            chances = ask(predictive.probabilities)
            if not likelihood.is_ordered:
                return (y == 0) - chances[:, 0]
            return y - chances @ np.arange(chances.shape[1])
        if likelihood.is_censored:  # martingale residuals
            return fold.rows.column + np.log1p(-np.minimum(ask(predictive.cdf, y), 1 - 1e-9))
        mean, sd = ask(predictive.mean_and_sd).T
        return (y - mean) / np.maximum(sd, 1e-12)

    with in_float64():
        return _joined(scored, of)


def notes_on_residuals(scored: list[Scored]) -> list[str]:
    if sum(fold.rows.num_rows for fold in scored) < advice.LEAST_ROWS:
        return []
    x, fitted = np.concatenate([fold.rows.x for fold in scored]), scored[0].fitted
    return (
        list(advice.on_residuals(fitted.encoding, fitted.likelihood, x, residuals(scored))) if fitted.is_linear else []
    )


def assess(scored: list[Scored], source: Source) -> dict[str, Any]:
    """As plain JSON, in the target's own units."""
    encoding, likelihood = scored[0].fitted.encoding, scored[0].fitted.likelihood
    rows, target = Table.joined(*(fold.rows for fold in scored)), encoding.target
    weights, report = rows.weights, dict[str, Any]()
    mean = lambda values: np.average(values, axis=0, weights=weights)
    with in_float64():
        askers = [fold.asker() for fold in scored]
        each = lambda of: np.concatenate([of(fold, ask) for fold, ask in zip(scored, askers, strict=True)])
        if likelihood.has_classes:
            chances = each(lambda _, ask: ask(predictive.probabilities))
            labels = rows.y.astype(int)
            losses = -np.log(np.maximum(chances[np.arange(len(labels)), labels], 1e-300))
            is_binary = chances.shape[1] == 2
            stated, right = (chances[:, 1], labels == 1) if is_binary else (chances.max(1), chances.argmax(1) == labels)
            bins = np.minimum((stated * 10).astype(int), 9)
            totals = np.array([np.bincount(bins, weights * values, 10) for values in (stated, right, 1)])
            totals = totals[:, totals[2] > 0]
            report["calibration"] = np.vstack([totals[:2] / totals[2], totals[2] / weights.sum()])
            report["error"] = mean(chances.argmax(1) != labels)
            observed = np.bincount(labels, weights, chances.shape[1]) / weights.sum()
            report["check"] = {"labels": encoding.classes, "observed": observed, "expected": mean(chances)}
        else:
            losses = each(lambda fold, ask: ask(predictive.losses, fold.rows.y))
            lower, upper = each(_ranks).T
            below = mean(np.clip((_LEVELS - lower[:, None]) / np.maximum(upper - lower, 1e-12)[:, None], 0, 1))
            report["calibration"] = np.vstack([_LEVELS, below, np.full(9, 1 / 9)])
            edges = np.linspace(np.quantile(rows.y, 0.03), np.quantile(rows.y, 0.97), 9)
            edges = np.unique(np.floor(edges) if likelihood.is_discrete else edges)
            at = lambda edge: mean(each(lambda fold, ask: ask(predictive.cdf, np.full(len(fold.rows.y), edge))))
            shares = lambda below: np.diff(np.r_[0, below, 1])
            names = [f"{edge * target.scale + target.mean:.4g}" for edge in edges]
            report["check"] = {
                "labels": [*(f"≤ {name}" for name in names), f"> {names[-1]}"],
                "observed": shares(_observed_below(rows, edges, likelihood.is_censored)),
                "expected": shares(list(map(at, edges))),
            }
        baseline = _joined(scored, _average_model)
        report["lam"] = _lam_advice(scored, weights)
    stated, observed, shares_of_rows = report["calibration"]
    return report | {
        "source": source.value,
        "loss": mean(losses) + np.log(target.scale),
        "average_loss": mean(baseline) + np.log(target.scale),
        "gain": _mean_and_error(baseline - losses, weights),
        "calibration_error": np.abs(stated - observed) @ shares_of_rows,
    }
