"""The task `learn` through the estimators: a linear or flexible prior from a table's groups."""

import pandas as pd

from jgprior.estimators.populations.new_groups import losses_of_new_groups
from jgprior.estimators.populations.plan import planned
from jgprior.estimators.populations.tables import learn_from_table
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.recipes.methods import make_spec
from jgprior.runner.report.data.new_group import example, rivals
from jgprior.runner.report.data.prior import forecasts, old_groups, prior_report
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import input_names, split_table, table_names

_METRICS = {"chosen": "validation_loss", "no pooling": "no_pooling_loss", "complete pooling": "complete_pooling_loss"}


def check(settings: Settings) -> None:
    planned(split_table(settings)[0], make_spec(settings))


def run(settings: Settings, job: Job) -> Outcome:
    (training, testing), spec = split_table(settings), make_spec(settings)
    # Each stage keeps a checkpoint of its own. One for the whole trial is of an earlier release's descent.
    restart = "The checkpoint was of an earlier release's descent, so the learning started again."
    restarts = [restart] if job.checkpoint.is_file() else []
    with job.driving(quiet=True):
        prior, warnings, advice, plan, *_ = learn_from_table(training, spec, compare=True, progress=job.progress)
    metrics = {"tilt_weight": prior.tilt_weight, "lam": prior.lam, "worth": prior.worth}
    metrics |= {"converged": bool(prior.converged), "log_evidence": prior.log_evidence}
    metrics |= {metric: score for name, score in (prior.record.scores or {}).items() if (metric := _METRICS.get(name))}
    tried = losses_of_new_groups(prior, training, testing, spec) if len(testing) else pd.DataFrame()
    metrics |= tried.mean().to_dict()
    prior = prior.with_record(data=table_names(settings), held_out=metrics, input_names=input_names(plan.data))
    details = {
        "prior_report": prior_report(prior, old_groups(plan))
        | {"reading": plan.data.notes, "forecasts": forecasts(prior, plan, spec.n)}
        | {"story": example(prior, plan.data, testing, spec.n), "rivals": rivals(tried, spec.n)},
        "about": {"advice": list(dict.fromkeys([*restarts, *prior.notes, *advice]))},
        "statements": [f"This is {prior.description}."],
    }
    return Outcome(metrics, warnings, details, save_prior=prior.save)
