"""The task `fit` with `data.by`: a model of every group at once."""

import dataclasses

from jgprior.data.dataset import Dataset
from jgprior.estimators.earlier.groups import Request
from jgprior.estimators.fits import assessment, blas
from jgprior.estimators.mixed.design import designed, empty_factors, with_groups_of, with_weight
from jgprior.estimators.mixed.fitting import check_held, fit_groups
from jgprior.estimators.mixed.portrait import portrait
from jgprior.estimators.results.mixed import MixedFit
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.methods import make_request
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import input_names, split_table


def _request(settings: Settings) -> Request:
    return dataclasses.replace(make_request(settings), varying="auto", vague=settings.prior.vague)


def check(settings: Settings) -> None:
    training = split_table(settings)[0]
    factors = empty_factors(training, settings.data.by, ())
    if prior := prior_files.carried(settings, training):
        check_held(training, factors, settings.likelihood, prior)
        with_groups_of(factors, with_weight(training))
    else:
        designed(training, factors, settings.learn.varying, _request(settings))


def with_table(fit: MixedFit, data: Dataset) -> MixedFit:
    """So that an update can tell if it is given the same table again."""
    return fit.but(grouping=fit.grouping.but(checksums=(*fit.grouping.checksums, data.checksum)))


def outcome_of(fit: MixedFit) -> Outcome:
    header, arrays = fit.stored()
    metrics = {
        "log_evidence": fit.grouping.log_evidence,
        "converged": fit.converged,
        "groups": len(fit.factors[0].labels),
    }
    statement = "This model keeps its rows, so that `jgprior update` is exact. Share it only as you would share them."
    details = {"mixed_report": portrait(fit), "statements": [statement]}
    return Outcome(metrics, list(header.pop("warnings")), header | details, arrays)


def run(settings: Settings, job: Job) -> Outcome:
    training, testing = split_table(settings)
    prior = prior_files.carried(settings, training) or ("ml" if settings.prior.name == "ml" else None)
    with job.driving(quiet=True), blas.for_table(training.features.size):
        fit = fit_groups(
            training, settings.data.by, settings.learn.varying, prior, _request(settings), progress=job.progress
        )
    names = input_names(training)
    fit = fit.but(
        about=fit.about.but(input_names=(*names, *fit.label_columns)), prior=fit.prior.with_record(input_names=names)
    )
    outcome = outcome_of(with_table(fit, training))
    outcome.metrics |= assessment.scores(fit, testing, is_test=True) if len(testing) else {}
    return outcome
