"""How a fitted model does on rows that it has not seen: its loss, its calibration, and what its residuals suggest."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.estimators.fits import advice, defaults, incomplete
from jgprior.estimators.fits.fitting import TableFit
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.fitted import LINEAR, Fitted
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows
from jgprior.inference.predictive import Predictive
from jgprior.inference.updating import centred_prior, update

_MAX_SCORED_ROWS = 2000
"""In each fold."""
_MAX_ROWS_FOR_EVERY_FOLD = 50_000
_MAX_TRAINING_ROWS = 10_000
_MAX_ROWS_FOR_LAM = 2000
_LEVELS = np.arange(1, 10) / 10


class Source(enum.StrEnum):
    """Which rows a model is assessed on, in the report's words."""

    TEST = "the test rows"
    FOLDS = "rows left out in cross-validation"
    LEAVE_ONE_OUT = "each row by leave-one-out"
    TRAINING = "the training rows, which flatters it (data.test=0.2 holds some out)"

    @property
    def is_validation(self) -> bool:
        return self in (Source.FOLDS, Source.LEAVE_ONE_OUT)


class Part(NamedTuple):
    """Some held-out rows, and a model that has not seen them."""

    places: np.ndarray
    rows: LinearRows
    fitted: Fitted
    training: LinearRows
    has_seen: bool = False
    """Its draws have seen the rows after all, and must be reweighted."""

    @property
    def predictive(self) -> Predictive:
        found, power = (
            self.fitted.predictive(self.rows),
            self.fitted.about.lam * np.minimum(self.rows.weights, 1),
        )
        return found.without_own_rows(self.rows.y, power) if self.has_seen else found


def _some(places: np.ndarray, count: int = _MAX_SCORED_ROWS) -> np.ndarray:
    return places[:: -(-len(places) // count)]


def cross_validated(fit: TableFit) -> list[Part]:
    """By refitting where that is quick, by leave-one-out for draws, and otherwise not at all."""
    if fit.without_fold is None:
        return held_out(fit.fitted, fit.rows, fit.rows, has_seen=True) if fit.fitted.has_draws else []
    folds, rows, parts = fit.folds(), fit.rows, []
    for index in range(folds.shape[1] if len(rows.x) <= _MAX_ROWS_FOR_EVERY_FOLD else 1):
        training = rows._replace(weights=rows.weights - folds[:, index])
        if folds[:, index].any() and (training.weights.any() or fit.prior):
            places = _some(np.flatnonzero(folds[:, index]))
            with in_float64():
                fitted = fit.without_fold(index)
            parts.append(Part(places, rows._replace(weights=folds[:, index]).take(places), fitted, training))
    return parts


def held_out(fitted: Fitted, training: LinearRows, rows: LinearRows, *, has_seen: bool = False) -> list[Part]:
    return [
        Part(places := _some(np.arange(len(rows.x)), _MAX_SCORED_ROWS), rows.take(places), fitted, training, has_seen)
    ]


def best_rows(fit: TableFit, testing: Dataset) -> tuple[list[Part], Source]:
    """The test rows, if there are any; else the fairest that the training rows can give."""
    if len(testing):
        fitted, rows = fit.fitted, linear_rows(testing, fit.fitted.encoding)
        if fitted.about.doubts and incomplete.gaps(testing, fitted):
            with in_float64():
                rows = incomplete.discount(fitted, testing, rows).widened(rows)
        return held_out(fitted, fit.rows, rows), Source.TEST
    if fit.is_of_these_rows and (parts := cross_validated(fit)):
        return parts, Source.FOLDS if fit.without_fold else Source.LEAVE_ONE_OUT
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


def _joined(parts: list[Part], ask: Any) -> np.ndarray:
    return np.concatenate([ask(part) for part in parts])


def _average_model(part: Part) -> np.ndarray:
    """The losses of the model with no inputs."""
    likelihood, training = part.fitted.likelihood, part.training
    if likelihood.has_classes:
        count = len(part.fitted.encoding.classes or ())
        totals = np.bincount(training.y.astype(int), training.weights, count) + 0.5
        return np.log(totals.sum() / totals)[part.rows.y.astype(int)]
    prior = centred_prior(likelihood, training, 1e-8, defaults.INTERCEPT_SCALE)
    found = dataclasses.replace(
        part.fitted,
        thetas=None,
        members=update(likelihood, [prior], training, check=False).members,
        described=LINEAR,
        curve=None,
    )
    return found.predictive(part.rows).ask(predictive.losses, part.rows.y)


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean = np.average(values, weights=weights)
    return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights) / max(weights.sum() - 1, 1)))


def _ranks(part: Part, found: Predictive) -> np.ndarray:
    """The range of the predictive cdf in which each outcome lies, as [rows, 2]."""
    likelihood, y = found.likelihood, part.rows.y
    upper = found.ask(predictive.cdf, y)
    lower = found.ask(predictive.cdf, y - 1) if likelihood.is_discrete else upper
    return np.column_stack([lower, np.where(part.rows.column == 0, 1, upper) if likelihood.is_censored else upper])


def _observed_below(rows: LinearRows, edges: np.ndarray, is_censored: bool) -> np.ndarray:
    """The share of outcomes at or below each edge; with censoring, by Kaplan and Meier."""
    order = np.lexsort((-rows.column, rows.y))
    weights, seen = rows.weights[order], rows.column[order] if is_censored else 1
    surviving = np.cumprod(1 - seen * weights / np.cumsum(weights[::-1])[::-1])
    return 1 - np.r_[1, surviving][np.searchsorted(rows.y[order], edges, side="right")]


def _lam_slopes(part: Part) -> np.ndarray:
    atoms = part.fitted.atoms(whole=True, count=1000) if part.fitted.is_linear else None
    training = part.training.take(part.training.weights > 0)
    seen, unseen = (part.fitted.predictive(rows, atoms=atoms) for rows in (training, part.rows))
    count = len(seen.log_weights)
    totals = training.weights @ seen.ask(predictive.atom_losses, training.y)[:, :count]
    losses = unseen.ask(predictive.atom_losses, part.rows.y)[:, :count]
    log_weights, own = (part.predictive.log_weights, losses) if part.has_seen else (unseen.log_weights, 0)
    return predictive.lam_slopes(log_weights.T, totals - own, losses)


def _lam_advice(parts: list[Part], weights: np.ndarray) -> str:
    fitted = parts[0].fitted
    if fitted.thetas is not None and not fitted.has_draws:
        return "This fit is made of modes, for which λ only rescales the prior's strength; choose that instead."
    if not all(part.training.weights.any() for part in parts):
        return "One row cannot show whether another λ would help."
    if len(parts[0].training.x) > _MAX_ROWS_FOR_LAM:
        return "With this many rows the posterior is narrow, and another λ would change little."
    slope, error = _mean_and_error(_joined(parts, _lam_slopes), weights)
    figure = f"the held-out loss changes by {slope:+.3f} ± {error:.3f} nats a row for each unit of λ"
    if abs(slope) < max(2 * error, 0.01):
        return f"Another λ is unlikely to help: {figure}."
    return f"A {'smaller' if slope > 0 else 'larger'} λ may help: {figure}. Try lam={0.5 if slope > 0 else 2}."


def residuals(parts: list[Part]) -> np.ndarray:
    """Each held-out outcome less its predicted mean, in predictive standard deviations."""

    def of(part: Part) -> np.ndarray:
        found, y = part.predictive, part.rows.y
        if found.likelihood.has_classes:
            chances = found.ask(predictive.probabilities)
            if not found.likelihood.is_ordered:
                return (y == 0) - chances[:, 0]
            return y - chances @ np.arange(chances.shape[1])
        if found.likelihood.is_censored:  # martingale residuals
            return part.rows.column + np.log1p(-np.minimum(found.ask(predictive.cdf, y), 1 - 1e-9))
        mean, sd = found.ask(predictive.mean_and_sd).T
        return (y - mean) / np.maximum(sd, 1e-12)

    with in_float64():
        return _joined(parts, of)


def notes_on_residuals(parts: list[Part]) -> list[str]:
    if sum(len(part.places) for part in parts) < advice.LEAST_ROWS:
        return []
    x, fitted = np.concatenate([part.rows.x for part in parts]), parts[0].fitted
    return (
        list(advice.on_residuals(fitted.encoding, fitted.likelihood, x, residuals(parts))) if fitted.is_linear else []
    )


def assess(parts: list[Part], source: Source) -> dict[str, Any]:
    """As plain JSON, in the target's own units."""
    encoding, likelihood = parts[0].fitted.encoding, parts[0].fitted.likelihood
    rows, target = LinearRows(*map(np.concatenate, zip(*(part.rows for part in parts), strict=True))), encoding.target
    weights, found = rows.weights, dict[str, Any]()
    mean = lambda values: np.average(values, axis=0, weights=weights)
    with in_float64():
        predictives = [part.predictive for part in parts]
        each = lambda ask: np.concatenate([ask(part, one) for part, one in zip(parts, predictives, strict=True)])
        if likelihood.has_classes:
            chances = each(lambda _, one: one.ask(predictive.probabilities))
            labels = rows.y.astype(int)
            losses = -np.log(np.maximum(chances[np.arange(len(labels)), labels], 1e-300))
            is_binary = chances.shape[1] == 2
            stated, right = (chances[:, 1], labels == 1) if is_binary else (chances.max(1), chances.argmax(1) == labels)
            bins = np.minimum((stated * 10).astype(int), 9)
            totals = np.array([np.bincount(bins, weights * values, 10) for values in (stated, right, 1)])
            totals = totals[:, totals[2] > 0]
            found["calibration"] = np.vstack([totals[:2] / totals[2], totals[2] / weights.sum()])
            found["error"] = mean(chances.argmax(1) != labels)
            observed = np.bincount(labels, weights, chances.shape[1]) / weights.sum()
            found["check"] = {"labels": encoding.classes, "observed": observed, "expected": mean(chances)}
        else:
            losses = each(lambda part, one: one.ask(predictive.losses, part.rows.y))
            lower, upper = each(_ranks).T
            below = mean(np.clip((_LEVELS - lower[:, None]) / np.maximum(upper - lower, 1e-12)[:, None], 0, 1))
            found["calibration"] = np.vstack([_LEVELS, below, np.full(9, 1 / 9)])
            edges = np.linspace(np.quantile(rows.y, 0.03), np.quantile(rows.y, 0.97), 9)
            edges = np.unique(np.floor(edges) if likelihood.is_discrete else edges)
            at = lambda edge: mean(each(lambda part, one: one.ask(predictive.cdf, np.full(len(part.rows.y), edge))))
            shares = lambda below: np.diff(np.r_[0, below, 1])
            names = [f"{edge * target.scale + target.mean:.4g}" for edge in edges]
            found["check"] = {
                "labels": [*(f"≤ {name}" for name in names), f"> {names[-1]}"],
                "observed": shares(_observed_below(rows, edges, likelihood.is_censored)),
                "expected": shares(list(map(at, edges))),
            }
        baseline = _joined(parts, _average_model)
        found["lam"] = _lam_advice(parts, weights)
    stated, observed, shares_of_rows = found["calibration"]
    return found | {
        "source": source.value,
        "loss": mean(losses) + np.log(target.scale),
        "average_loss": mean(baseline) + np.log(target.scale),
        "gain": _mean_and_error(baseline - losses, weights),
        "calibration_error": np.abs(stated - observed) @ shares_of_rows,
    }
