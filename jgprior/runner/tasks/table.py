"""The task `fit` under the estimators' priors, and what any fit to a table records for `predict` and its report."""

from pathlib import Path
from typing import Any

from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.fits import assessment
from jgprior.estimators.fits.fitting import TableFit, fit_table, prepared
from jgprior.estimators.results import io
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.thetas import named_draws
from jgprior.models.layout import linear_like
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.sources import load_source, split_source
from jgprior.runner.report.data import profiles
from jgprior.runner.tasks import Outcome, largest_weights


def split_table(settings: Settings) -> tuple[Dataset, Dataset]:
    """The training rows and the test rows."""
    source, data = load_source(settings), settings.data
    if not (isinstance(source, Dataset) and source.is_table):
        raise InputError(f"This prior or method is for a table, which {data.name} is not.")
    if not (data.n or data.test):
        return source, source.take(slice(0))
    train, _, test = split_source(settings, source)[0]
    if settings.learn.curve:  # it may read the rows in their order
        train.sort()
    return source.part(train) if source.groups is None else source.take(train), source.take(test)


def check(settings: Settings) -> None:
    training = split_table(settings)[0]
    prepared(training, settings.likelihood, prior_files.carried(settings, training), settings.data.levels)


def coefficient_rows(fitted: Fitted) -> dict[str, Any]:
    return fitted.summary(MASS).to_dict("index")


def input_names(data: Dataset) -> tuple[str, ...]:
    return *map(str, data.features.columns), *([] if data.column is None else [str(data.column.name)])


def table_names(settings: Settings) -> tuple[str, ...] | None:
    """For a prior's record. Several tables are a group each, so their names would be labels."""
    return None if settings.data.files else (Path(settings.data.name).name,)


def record_fit(outcome: Outcome, settings: Settings, fit: TableFit) -> Outcome:
    scored, source = assessment.best_rows(fit, split_table(settings)[1])
    report = assessment.assess(scored, source)
    outcome.details |= {"reliability": report["calibration"], "reliability_rows": source.value}
    if source.is_validation and not settings.data.validation:
        figures = {"validation_loss": report["loss"], "validation_error": report.get("error")}
        outcome.metrics |= {name: float(value) for name, value in figures.items() if value is not None}
    outcome.metrics["calibration_error"] = float(report["calibration_error"])
    notes = [*fit.notes, *([] if fit.prior else assessment.notes_on_residuals(scored))]
    return record(outcome, settings, fit.fitted, fit.data, fit.prior, report, notes)


def record(
    outcome: Outcome,
    settings: Settings,
    fitted: Fitted,
    data: Dataset,
    prior: CarriedPrior | None,
    report: dict[str, Any],
    notes: list[str],
) -> Outcome:
    notes += advice.on_target(data) if settings.likelihood == "auto" and not (data.role or prior) else ()
    if fitted.is_linear:
        report["coefficients"] = coefficient_rows(fitted)
        report["parameters"] = fitted.parameters
        report["profiles"], report["forecasts"] = profiles.of_network(fitted), profiles.of_one_series(fitted)
        report["prior_coefficients"] = coefficient_rows(prior.without_rows()) if prior else {}
    about = fitted.about.but(advice=tuple(notes), input_names=input_names(data))
    stored = io.stored(fitted.but(about=about), prior)
    outcome.warnings = list(dict.fromkeys([*outcome.warnings, *stored.header.pop("warnings")]))
    outcome.details |= stored.header | {"report": report}
    outcome.arrays |= stored.arrays
    return outcome


def run(settings: Settings, job: Job) -> Outcome:
    (training, testing), method = split_table(settings), None
    if settings.inference.name != "auto":
        from jgprior.runner.recipes.methods import make_method

        method = make_method(settings.inference)
    prior = prior_files.carried(settings, training) or ("wide" if settings.prior.name == "wide" else None)
    fit = fit_table(
        training,
        settings.likelihood,
        prior,
        lam=settings.lam,
        method=method,
        levels=settings.data.levels,
        seed=settings.seed,
        model=settings.model.model_dump() if settings.model.name == "mlp" else "auto",
    )
    fitted = fit.fitted
    tested = assessment.scores(fitted, testing, is_test=True) if len(testing) else {}
    outcome = Outcome(tested | assessment.scores(fitted, fit.data, is_test=False) | fit.metrics)
    outcome.warnings += advice.on_unused({"prior.vague": settings.prior.vague and not fit.prior}, advice.NO_PRIOR)
    if fitted.is_linear and fitted.curve is None:  # draws for `load_run` and the figures of a study
        draws = named_draws(
            fitted.draws(settings.draws, settings.seed), linear_like(fitted.likelihood, fitted.encoding.num_features)
        )
        outcome.arrays = {f"theta/{name}": array for name, array in draws.items()} if fitted.thetas is None else {}
        outcome.details["coefficients"] = largest_weights(
            draws["weight"] * fitted.encoding.target.scale, fitted.encoding
        )
    return record_fit(outcome, settings, fit)
