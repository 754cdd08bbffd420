"""The task `learn` through the estimators: a linear or flexible prior from a table's groups."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from jgprior import _defaults as defaults
from jgprior.data.dataset import Dataset
from jgprior.estimators import advice
from jgprior.estimators.carried import CarriedPrior
from jgprior.estimators.fitting import fit_table, shared_scale_prior
from jgprior.estimators.learning import learn_from_table, planned
from jgprior.estimators.members import update
from jgprior.estimators.portrait import old_groups, portrait
from jgprior.estimators.setting import in_float64, linear_rows
from jgprior.runner.config.schema import Settings
from jgprior.runner.execution.job import Job
from jgprior.runner.tasks import Outcome
from jgprior.runner.tasks.table import split_table

_MAX_SCORED_ROWS = 50


def _rows_of_a_task(settings: Settings) -> int:
    return settings.learn.task_rows or defaults.Learn.task_rows


def check(settings: Settings) -> None:
    has_scales = bool(settings.learn.center_scale or settings.learn.spread_scale)
    planned(
        split_table(settings)[0],
        settings.likelihood,
        _rows_of_a_task(settings),
        has_scales,
        settings.data.levels,
        settings.seed,
    )


@in_float64()
def _test_losses(settings: Settings, prior: CarriedPrior, training: Dataset, testing: Dataset) -> dict[str, float]:
    """Each test group is fitted to some of its rows, as a user would, and scored on others."""
    n, losses = _rows_of_a_task(settings), []
    pooled = fit_table(
        dataclasses.replace(training, groups=None), settings.likelihood, levels=settings.data.levels
    ).fitted
    groups = np.zeros(len(testing)) if testing.groups is None else testing.groups
    for group in np.unique(groups):
        if len(rows := np.flatnonzero(groups == group)) > n:
            seen, scored = (
                dataclasses.replace(testing.take(part), groups=None) for part in (rows[:n], rows[n:][:_MAX_SCORED_ROWS])
            )
            rows_seen, blank = linear_rows(seen, prior.template.encoding), prior.template
            alone = update(blank.likelihood, [shared_scale_prior(blank.likelihood, rows_seen)], rows_seen).members
            fits = {
                "test_loss": fit_table(seen, prior=prior).fitted,
                "test_no_pooling_loss": dataclasses.replace(blank, members=alone),
                "test_complete_pooling_loss": pooled,
            }
            losses.append({name: np.average(fit.losses(scored), weights=scored.weights) for name, fit in fits.items()})
    return pd.DataFrame(losses).mean().to_dict()


def run(settings: Settings, job: Job) -> Outcome:
    (training, testing), options = split_table(settings), settings.learn
    prior, warnings = learn_from_table(
        training,
        settings.likelihood,
        _rows_of_a_task(settings),
        network="default" if options.flexible else None,
        center_scale=options.center_scale,
        spread_scale=options.spread_scale,
        vague=options.vague,
        levels=settings.data.levels,
        seed=settings.seed,
        compare=True,
        num_steps=options.num_steps if options.method == "descent" else None,
        tilt_weights=defaults.Learn.tilt_weights if options.tilt_weight is None else [options.tilt_weight],
        iterate=job.iterate,
    )
    scores, names = (
        prior.source.get("scores", {}),
        {"chosen": "validation", "no pooling": "no_pooling", "complete pooling": "complete_pooling"},
    )
    metrics = {"tilt_weight": prior.tilt_weight, "lam": prior.lam, "worth": prior.worth}
    metrics |= {f"{name}_loss": scores[key] for key, name in names.items() if key in scores}
    metrics |= _test_losses(settings, prior, training, testing) if len(testing) else {}
    if scores and scores["chosen"] > scores["no pooling"] + 0.01:
        warnings.append(
            "On held-out groups the prior does worse than no pooling. The groups may be unrelated, or too few."
        )
    inputs = [*map(str, training.features.columns), *([] if training.column is None else [str(training.column.name)])]
    files = [Path(name).name for name in (settings.data.name, *settings.data.files)]
    prior = dataclasses.replace(
        prior, source=prior.source | {"data": files, "held_out": metrics, "input_names": inputs}
    )
    notes = [*prior.notes, *(advice.on_target(training) if settings.likelihood == "auto" and not training.role else ())]
    details = {
        "prior_report": portrait(prior, old_groups(prior, training)) | {"reading": training.notes},
        "about": {"advice": notes},
    }
    details["statements"] = [f"This is {prior.description}."]
    return Outcome(metrics, warnings, details, save_prior=prior.save)
