"""A prior for the next group, from a table of earlier ones."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.types import Progress
from jgprior.data.dataset import Dataset
from jgprior.estimators.earlier.accounts import accounted
from jgprior.estimators.earlier.groups import Kind, Plan, Request, planned
from jgprior.estimators.fits import advice
from jgprior.estimators.inputs.checksums import checksums
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.grouped.rows import Table
from jgprior.learning.from_groups import GroupsPrior, Options, learn_from_groups

_MANY_GROUPS = 25


class Learned(NamedTuple):
    prior: CarriedPrior
    warnings: list[str]
    advice: list[str]
    """Options to try."""
    plan: Plan


def _curves(plan: Plan, table: Table, learned: GroupsPrior) -> list[str]:
    places, first = np.unique(learned.held.places, return_index=True)
    column = advice.curved_column(plan.blank.encoding, table.x[places], learned.forecast.residuals[first])
    return [f"Held-out residuals show a curve in {column}. Try a flexible prior: flexible=True, or --flexible."] * bool(
        column
    )


def _remarks(plan: Plan, learned: GroupsPrior) -> list[str]:
    remarks = []
    if learned.flexible is not None:
        remarks.append(
            "A flexible prior holds no rows, but one that was fitted to few rows may reveal something about them."
            if learned.members[1:]
            else "Held-out groups preferred the linear prior to the flexible one, so it is linear."
        )
    if not learned.doubt.is_checked and plan.kind is not Kind.POOL and (count := plan.codes.max() + 1) < _MANY_GROUPS:
        remarks.append(
            f"With so many coefficients, the doubt about the groups' spread is only a Gaussian, so from {count} groups "
            "the prior may be too sure. Let fewer slopes vary, or use fewer columns."
        )
    return remarks


@in_float64()
def learn_from_table(
    data: Dataset, request: Request, *, compare: bool = False, progress: Progress | None = None
) -> Learned:
    """With `compare`, held-out groups also score no pooling and complete pooling."""
    plan = planned(data, request)
    data, blank, encoding, likelihood = plan.data, plan.blank, plan.blank.encoding, plan.blank.likelihood
    seen = tuple(checksums(data, encoding))
    rows = linear_rows(data, encoding, None)
    table = Table(rows.x, rows.y, rows.column, rows.weights, plan.codes)
    options = Options(
        n=request.n,
        network=request.network,
        varying=encoding.features_of(plan.varying),
        is_pool=plan.kind is Kind.POOL,
        tilt_weights=request.tilt_weights,
        num_steps=request.num_steps,
        num_draws=request.num_draws,
        seed=request.seed,
        compare=compare,
        progress=progress,
    )
    intercept = float(np.average(likelihood.link(rows.y, rows.column), weights=rows.weights))
    learned = learn_from_groups(likelihood, table, request.hyperprior(blank, intercept), options)

    overflowed = learned.flexible is not None and learned.flexible.overflowed
    prior, warnings = accounted(
        blank, learned.members, learned.solution, learned.doubt, request, plan.origin, overflowed
    )
    curves = _curves(plan, table, learned) if request.network is None else []
    log_unit, is_binary = float(np.log(encoding.target.scale)), getattr(likelihood, "log_odds", False)
    units = rows.weights @ rows.column if encoding.role in ("trials", "exposure") else rows.weights.sum()
    prior = prior.with_vague_component(request.vague).with_worth(learned.solution.survey.information / units)
    prior = prior.with_record(
        log_evidence=learned.solution.log_evidence - data.total_weight * log_unit,
        varying=plan.varying,
        scores=learned.scores.by_name(log_unit),
        held_out_error=float(np.mean(learned.forecast.losses > np.log(2))) if is_binary else None,
        notes=(*curves, *_remarks(plan, learned)),
    )
    prior = dataclasses.replace(prior, tilt_weight=learned.tilt_weight, checksums=seen)
    if (
        compare
        and plan.codes.max() + 1 >= _MANY_GROUPS
        and learned.scores.chosen > (learned.scores.no_pooling or 0) + 0.01
    ):
        warnings.append("On held-out groups the prior does worse than no pooling. The groups may be unrelated.")
    on_target = advice.on_target(data) if request.likelihood == "auto" and not data.role else ()
    return Learned(prior, plan.warnings + warnings, [*on_target, *curves], plan)
