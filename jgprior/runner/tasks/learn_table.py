"""The task `learn` through the estimators: a linear or flexible prior from a table's groups."""

import pandas as pd

from jgprior.estimators.earlier.groups import planned
from jgprior.estimators.earlier.portrait import forecasts, old_groups, portrait
from jgprior.estimators.earlier.story import rivals, story
from jgprior.estimators.earlier.tables import learn_from_table
from jgprior.estimators.earlier.trial import losses_of_new_groups
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes.methods import make_request
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import input_names, split_table, table_names

_METRICS = {"chosen": "validation_loss", "no pooling": "no_pooling_loss", "complete pooling": "complete_pooling_loss"}


def check(settings: Settings) -> None:
    planned(split_table(settings)[0], make_request(settings))


def run(settings: Settings, job: Job) -> Outcome:
    (training, testing), request = split_table(settings), make_request(settings)
    # Each stage keeps a checkpoint of its own. One for the whole trial is of an earlier release's descent.
    restarts = [
        "The checkpoint was of an earlier release's descent, so the learning started again."
    ] * job.checkpoint.is_file()
    with job.driving(quiet=True):
        prior, warnings, advice, plan, *_ = learn_from_table(training, request, compare=True, progress=job.progress)
    metrics = {"tilt_weight": prior.tilt_weight, "lam": prior.lam, "worth": prior.worth}
    metrics |= {"converged": bool(prior.converged), "log_evidence": prior.log_evidence}
    metrics |= {metric: score for name, score in (prior.record.scores or {}).items() if (metric := _METRICS.get(name))}
    tried = losses_of_new_groups(prior, training, testing, request) if len(testing) else pd.DataFrame()
    metrics |= tried.mean().to_dict()
    prior = prior.with_record(data=table_names(settings), held_out=metrics, input_names=input_names(plan.data))
    details = {
        "prior_report": portrait(prior, old_groups(plan))
        | {"reading": plan.data.notes, "forecasts": forecasts(prior, plan, request.n)}
        | {"story": story(prior, plan.data, testing, request.n), "rivals": rivals(tried, request.n)},
        "about": {"advice": list(dict.fromkeys([*restarts, *prior.notes, *advice]))},
        "statements": [f"This is {prior.description}."],
    }
    return Outcome(metrics, warnings, details, save_prior=prior.save)
