"""The task `fit` under the estimators' priors, and what any fit to a table records for `predict` and its report."""

import dataclasses
from typing import Any

import numpy as np

from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset, split_rows
from jgprior.errors import InputError
from jgprior.estimators import advice, assessment
from jgprior.estimators.assessment import Part
from jgprior.estimators.carried import CarriedPrior
from jgprior.estimators.fitted import Fitted, named_draws
from jgprior.estimators.fitting import fit_table, prepared
from jgprior.estimators.setting import linear_like, linear_rows
from jgprior.estimators.terms import readable_parameters
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.sources import load_source
from jgprior.runner.tasks import Outcome, largest_weights

_MAX_SCORED_ROWS = 10_000


def split_table(settings: Settings) -> tuple[Dataset, Dataset]:
    """The training rows and the test rows."""
    source, data = load_source(settings), settings.data
    if not (isinstance(source, Dataset) and source.is_table):
        raise InputError(f"This prior or method is for a table, which {data.name} is not.")
    if not (data.n or data.test):
        return source, source.take(slice(0))
    train, _, test = split_rows(len(source), settings.seed, n=data.n, test=data.test, groups=source.groups)
    return source.take(train), source.take(test)


def check(settings: Settings) -> None:
    training = split_table(settings)[0]
    prepared(training, settings.likelihood, prior_files.carried(settings, training), settings.data.levels)


def coefficient_rows(fitted: Fitted) -> dict[str, Any]:
    return fitted.summary(MASS).to_dict("index")


def record(
    outcome: Outcome,
    settings: Settings,
    fitted: Fitted,
    data: Dataset,
    parts: list[Part],
    source: str,
    prior: CarriedPrior | None,
) -> Outcome:
    """`parts` are rows that the fit has not seen, and `source` says which."""
    report: dict[str, Any] = assessment.assess(parts, source) if parts else {}
    if report:
        outcome.details |= {"reliability": report["calibration"], "reliability_rows": source}
        figures = {"validation_loss": report["loss"], "validation_error": report.get("error")}
        figures = figures if "cross-valid" in source or "leave-one" in source else {}
        outcome.metrics |= {name: float(value) for name, value in figures.items() if value is not None}
        outcome.metrics["calibration_error"] = float(report["calibration_error"])
    notes = [] if prior else assessment.notes_on_residuals(parts)
    notes += advice.on_target(data) if settings.likelihood == "auto" and not (data.role or prior) else ()
    if fitted.is_linear:
        report["coefficients"] = coefficient_rows(fitted)
        report["parameters"] = readable_parameters(fitted.encoding, fitted.likelihood, fitted.coefficients().mean)
        report["prior_coefficients"] = coefficient_rows(prior.without_rows()) if prior else {}
    names = [*map(str, data.features.columns), *([] if data.column is None else [str(data.column.name)])]
    about = {"advice": notes, "input_names": names}
    stored = dataclasses.replace(fitted, about=fitted.about | about).stored()
    outcome.warnings = list(dict.fromkeys([*outcome.warnings, *stored.header.pop("warnings")]))
    outcome.details |= stored.header | {"report": report}
    outcome.arrays |= stored.arrays
    return outcome


def scores(fitted: Fitted, data: Dataset, part: str) -> dict[str, float]:
    data = data if part == "test" else data.take(slice(None, None, len(data) // _MAX_SCORED_ROWS + 1))
    mean, labels = lambda values: float(np.average(values, weights=data.weights)), fitted.encoding.labels(data.target)
    found = {f"{part}_loss": mean(fitted.losses(data))}
    if part == "test" and fitted.encoding.classes:
        found["test_error"] = mean(fitted.probabilities(data).argmax(1) != labels)
    elif part == "test" and not fitted.likelihood.is_censored:
        found["test_rmse"] = mean((fitted.mean_and_sd(data)[0] - data.target.to_numpy()) ** 2) ** 0.5
    return found


def run(settings: Settings, job: Job) -> Outcome:
    (training, testing), method = split_table(settings), None
    if settings.inference.name != "auto":
        from jgprior.runner.recipes.methods import make_method

        method = make_method(settings.inference, None)
    prior = prior_files.carried(settings, training) or ("wide" if settings.prior.name == "wide" else None)
    fit = fit_table(
        training,
        settings.likelihood,
        prior,
        lam=settings.lam,
        method=method,
        levels=settings.data.levels,
        seed=settings.seed,
    )
    fitted = fit.fitted
    outcome = Outcome(
        (scores(fitted, testing, "test") if len(testing) else {}) | scores(fitted, fit.data, "train") | fit.metrics
    )
    if len(testing):
        parts, source = assessment.held_out(fitted, fit.rows, linear_rows(testing, fitted.encoding)), "the test rows"
    else:
        parts = assessment.cross_validated(fit)
        source = "rows left out in cross-validation" if fit.without_fold else "each row by leave-one-out"
    if fitted.is_linear:  # draws for `load_run` and the figures of a study
        draws = named_draws(
            fitted.draws(settings.draws, settings.seed), linear_like(fitted.likelihood, fitted.encoding.num_features)
        )
        outcome.arrays = {f"theta/{name}": array for name, array in draws.items()} if fitted.thetas is None else {}
        outcome.details["coefficients"] = largest_weights(
            draws["weight"] * fitted.encoding.target.scale, fitted.encoding
        )
    return record(outcome, settings, fitted, fit.data, parts, source, fit.prior)
