"""A prior for the next group, from a table of earlier ones."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.types import Progress
from jgprior.data.dataset import Dataset
from jgprior.errors import FitError
from jgprior.estimators.earlier import curves
from jgprior.estimators.earlier.accounts import accounted
from jgprior.estimators.earlier.curve_order import with_order
from jgprior.estimators.earlier.encoded import encoded
from jgprior.estimators.earlier.groups import Kind, Plan, Request, planned
from jgprior.estimators.earlier.serial import on_serial_residuals
from jgprior.estimators.fits import advice
from jgprior.estimators.inputs.checksums import checksums
from jgprior.estimators.inputs.curves import check_covariates
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.grouped.doubt import Doubt, about_the_mean, doubt_about, without_open_directions
from jgprior.grouped.new_group import prior_for_a_new_group
from jgprior.grouped.optimum import MAX_STEPS
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, OtherFactor, Solution, given_the_process, solve
from jgprior.learning.from_groups import GroupsPrior, Meter, Options, learn_from_groups
from jgprior.models.box_cox import Amounts
from jgprior.priors.features import Member

_MANY_GROUPS = 25


class Learned(NamedTuple):
    prior: CarriedPrior
    warnings: list[str]
    advice: list[str]
    """Options to try."""
    plan: Plan
    table: Table
    solution: Solution
    doubt: Doubt


def _curves(plan: Plan, table: Table, learned: GroupsPrior) -> list[str]:
    places, first = np.unique(learned.held.places, return_index=True)
    column = advice.curved_column(plan.blank.encoding, table.x[places], learned.forecast.residuals[first])
    return [f"Held-out residuals show a curve in {column}. Try a flexible prior: flexible=True, or --flexible."] * bool(
        column
    )


def _on_time(plan: Plan, solution: Solution, table: Table) -> list[str]:
    is_plain = plan.kind is Kind.GROUPS and plan.blank.curve is None and not solution.objective.coordinates.blocks
    return (
        on_serial_residuals(plan.blank.encoding, solution, table)
        if is_plain and plan.blank.time_feature is None
        else []
    )


def _remarks(plan: Plan, learned: GroupsPrior) -> list[str]:
    remarks = []
    if learned.candidates:
        remarks.append(
            "A flexible prior holds no rows, but one that was fitted to few rows may reveal something about them."
            if learned.members[1:]
            else "Held-out groups preferred the linear prior to the flexible one, so it is linear."
        )
    if learned.members[0].box_cox is not None:
        remarks.append("Held-out groups favoured a warp of the target, so all predictions are above 0.")
    return remarks + _on_doubt(plan, learned.solution, learned.doubt)


def _on_doubt(plan: Plan, solution: Solution, doubt: Doubt) -> list[str]:
    count = min(solution.objective.evidence.counts)
    if doubt.is_checked or plan.kind is Kind.POOL or count >= _MANY_GROUPS:
        return []
    if solution.objective.coordinates.blocks:
        return [
            f"With so many rows, the doubt about the factors' spreads is only a Gaussian, so for a factor of {count} "
            "groups the intervals of its sd and of the intercept are rough."
        ]
    return [
        f"With so many coefficients, the doubt about the groups' spread is only a Gaussian, so from {count} groups "
        "the prior may be too sure. Let fewer slopes vary, or use fewer columns."
    ]


def _with_facts(prior: CarriedPrior, plan: Plan, table: Table, solution: Solution, request: Request) -> CarriedPrior:
    encoding = plan.blank.encoding
    units = table.weights @ table.column if encoding.role in ("trials", "exposure") else table.weights.sum()
    prior = prior.with_vague_component(request.vague).with_worth(solution.survey.information / units)
    log_evidence = solution.log_evidence - float(table.weights.sum() * np.log(encoding.target.scale))
    prior = prior.with_record(log_evidence=log_evidence, varying=plan.varying)
    return dataclasses.replace(prior, checksums=tuple(checksums(plan.data, encoding)))


def _on_target(plan: Plan, request: Request) -> list[str]:
    return list(advice.on_target(plan.data)) if request.likelihood == "auto" and not plan.data.role else []


@in_float64()
def learn_by_plan(plan: Plan, request: Request, *, compare: bool = False, progress: Progress | None = None) -> Learned:
    """With `compare`, held-out groups also score no pooling and complete pooling."""
    if request.curve:
        solved = solve_by_plan(plan, request, (), is_ml=False, progress=progress)
        unused = advice.on_unused({"n": request.n != Request.n}, "no groups are held out under a curve")
        return solved._replace(warnings=solved.warnings + unused)
    plan, table, hyperprior, on_levels, on_gaps = encoded(plan, request)
    blank, encoding, likelihood = plan.blank, plan.blank.encoding, plan.blank.likelihood
    target = encoding.target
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
        time=plan.blank.time_feature,
        amounts=Amounts.of(table.y, table.weights, -target.mean / target.scale) if plan.may_warp else None,
        must_warp=request.warp is True,
    )
    learned = learn_from_groups(likelihood, table, hyperprior, options)
    solution, doubt = learned.solution, learned.doubt

    overflowed = any(candidate.overflowed for candidate in learned.candidates)
    one_level = dataclasses.replace(learned.one_level[0], convergence=solution.convergence), learned.one_level[1]
    prior, warnings = accounted(blank, learned.members, *one_level, request, plan.origin, overflowed)
    bends = _curves(plan, table, learned) if request.network is None else []
    bends += _on_time(plan, solution, table)
    is_binary = getattr(likelihood, "log_odds", False)
    prior = _with_facts(prior, plan, table, solution, request).with_record(
        scores=learned.scores.by_name(float(np.log(encoding.target.scale))),
        held_out_error=float(np.mean(learned.forecast.losses > np.log(2))) if is_binary else None,
        notes=(*bends, *_remarks(plan, learned)),
    )
    prior = dataclasses.replace(prior, tilt_weight=learned.tilt_weight)
    is_worse = learned.scores.chosen > (learned.scores.no_pooling or 0) + 0.01
    if compare and plan.codes.max() + 1 >= _MANY_GROUPS and is_worse:
        warnings.append("On held-out groups the prior does worse than no pooling. The groups may be unrelated.")
    notes = [*([] if prior.is_warped else _on_target(plan, request)), *bends, *on_levels, *on_gaps]
    return Learned(prior, plan.warnings + warnings, notes, plan, table, solution, doubt)


def learn_from_table(
    data: Dataset, request: Request, *, compare: bool = False, progress: Progress | None = None
) -> Learned:
    with in_float64():
        plan = planned(data, request)
    return learn_by_plan(plan, request, compare=compare, progress=progress)


@in_float64()
def solve_by_plan(
    plan: Plan, request: Request, others: Sequence[OtherFactor], *, is_ml: bool, progress: Progress | None = None
) -> Learned:
    """A prior with no groups held out: by maximum likelihood, with other factors beside the plan's, or of a curve."""
    plan, table, hyperprior, on_levels, on_gaps = encoded(plan, request, others)
    blank, meter = plan.blank, Meter(progress)
    rng, max_steps = np.random.default_rng(request.seed), request.num_steps or MAX_STEPS
    meter.stage(70)
    if blank.curve is not None:
        check_covariates(blank.curve, blank.encoding, table.x, table.groups, plan.group_of)
        curves.check_start(blank, plan.data, table, plan.group_of)
        blank = blank.but(curve=with_order(blank, plan.data, table, plan.group_of, max(len(plan.varying), 1)))
        try:
            solution, curve = curves.solved(
                blank, table, plan.varying, None if is_ml else hyperprior, max_steps, meter.tick
            )
        except FitError:
            curves.check_derivative(blank, plan.data, table, plan.group_of)
            raise
        blank = blank.but(curve=curve)
        plan = plan._replace(blank=blank)
    else:
        varying = blank.encoding.features_of(plan.varying)
        model = Model.of(
            blank.likelihood,
            table,
            varying,
            None if is_ml else hyperprior,
            False,
            others=others,
            time=plan.blank.time_feature,
        )
        solution = given_the_process(model, solve(model, table, None, max_steps, meter.tick))
    meter.stage(99)
    doubt = about_the_mean(solution, rng) if is_ml else doubt_about(solution, rng, request.num_draws)
    reported = doubt
    if is_ml and blank.curve is None:
        doubt = without_open_directions(solution, doubt, table.x)
    members = [Member(prior_for_a_new_group(solution, doubt), process=solution.objective.coordinates.process)]
    prior, warnings = accounted(blank, members, solution, reported, request, plan.origin)
    prior = _with_facts(prior, plan, table, solution, request).with_record(
        notes=tuple(_on_doubt(plan, solution, doubt))
    )
    notes = [*_on_target(plan, request), *_on_time(plan, solution, table), *on_gaps]
    (warnings if is_ml else notes).extend(on_levels)
    return Learned(prior, plan.warnings + warnings, notes, plan, table, solution, doubt)
