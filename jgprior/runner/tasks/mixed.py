"""The task `fit` with `data.by`: a model of every group at once."""

import dataclasses

from jgprior.data.dataset import Dataset
from jgprior.estimators.fits import assessment, blas
from jgprior.estimators.groups.factors import empty_factors, planned_for_factors, with_groups_of, with_weight
from jgprior.estimators.groups.fitting import check_held, fit_groups
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups, converged
from jgprior.estimators.results.io import stored
from jgprior.estimators.spec import Spec
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.methods import make_spec
from jgprior.runner.report.data.groups import groups_report
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import input_names, split_table


def _spec(settings: Settings) -> Spec:
    is_ml = settings.prior.name == "ml" and not settings.prior.file
    return dataclasses.replace(make_spec(settings), by=tuple(settings.data.by), is_ml=is_ml, vague=settings.prior.vague)


def check(settings: Settings) -> None:
    training = split_table(settings)[0]
    factors = empty_factors(training, settings.data.by, ())
    prior = prior_files.carried(settings, training)
    if prior:
        check_held(training, factors, settings.likelihood, prior)
        with_groups_of(factors, with_weight(training))
    else:
        planned_for_factors(training, factors, _spec(settings))


def with_table(fit: Fitted, data: Dataset) -> Fitted:
    """So that an update can tell if it is given the same table again."""
    grouping = all_groups(fit).grouping
    return fit.but(grouping=grouping.but(checksums=(*grouping.checksums, data.checksum)))


def outcome_of(fit: Fitted) -> Outcome:
    header, arrays = stored(fit)
    metrics = {
        "log_evidence": all_groups(fit).grouping.log_evidence,
        "converged": converged(fit),
        "groups": len(fit.factors[0].labels),
    }
    statement = "This model keeps its rows, so that `jgprior update` is exact. Share it only as you would share them."
    details = {"mixed_report": groups_report(fit), "statements": [statement]}
    return Outcome(metrics, list(header.pop("warnings")), header | details, arrays)


def run(settings: Settings, job: Job) -> Outcome:
    training, testing = split_table(settings)
    prior = prior_files.carried(settings, training)
    with job.driving(quiet=True), blas.for_table(training.features.size):
        fit = fit_groups(training, _spec(settings), prior, progress=job.progress)
    names = input_names(training)
    fit = fit.but(
        about=fit.about.but(input_names=(*names, *fit.label_columns)),
        prior=all_groups(fit).prior.with_record(input_names=names),
    )
    outcome = outcome_of(with_table(fit, training))
    outcome.metrics |= assessment.scores(fit, testing, is_test=True) if len(testing) else {}
    return outcome
