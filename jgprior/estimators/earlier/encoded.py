"""A planned table as the grouped engine takes it: with its readings counted once, and its gaps allowed for."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jgprior.estimators.earlier.groups import Kind, Plan, Request
from jgprior.estimators.fits import estimability, incomplete
from jgprior.estimators.fits.pilots import Pilot, allowed_for_gaps
from jgprior.estimators.inputs import readings
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.grouped.doubt import about_the_mean
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.new_group import prior_for_a_new_group
from jgprior.grouped.optimum import MAX_STEPS
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, OtherFactor, given_the_process, solve
from jgprior.inference.linear import LinearRows
from jgprior.priors.features import Member

_PILOT_ROWS, _PILOT_GROUPS = 10_000, 100
"""Enough of each."""


class Encoded(NamedTuple):
    plan: Plan
    """With what the rows showed."""
    table: Table
    hyperprior: Hyperprior
    on_levels: list[str]
    """Those that have no finite estimate."""
    notes: tuple[str, ...] = ()


def _as_table(plan: Plan, rows: LinearRows) -> Table:
    rows = incomplete.without_log_noise(plan.blank.likelihood, rows)
    return Table(rows.x, rows.y, rows.column, rows.weights, plan.codes)


def _counted_once(plan: Plan, rows: LinearRows, time: int) -> tuple[Plan, LinearRows]:
    blank, own = plan.blank, Readings.of(rows, time, plan.codes)
    rows, typical = own.without_copies(rows)
    if plan.data.weights is not None:
        blank = blank.but(encoding=dataclasses.replace(blank.encoding, typical_weight=typical))
    plan = plan._replace(blank=blank, warnings=[*plan.warnings, *own.on_copies(plan.data)])
    return plan, own.counted_once(blank.likelihood, rows, typical)


def _pilot(plan: Plan, rows: LinearRows, hyperprior: Hyperprior, others: Sequence[OtherFactor]) -> Pilot:
    """A new group's coefficients and a row's own noise, from a fit with one level of that."""
    blank, table = plan.blank, _as_table(plan, rows)
    stride = min(len(table.y) // _PILOT_ROWS, len(table.sizes) // _PILOT_GROUPS)
    if stride > 1 and not others:
        table = table.take(table.groups % stride == 0)
    varying, is_pool = blank.encoding.features_of(plan.varying), plan.kind is Kind.POOL
    model = Model.of(blank.likelihood, table, varying, hyperprior, False, is_pool, others, blank.time_feature)
    solution = given_the_process(model, solve(model, table, 1, MAX_STEPS, lambda: None))
    doubt = about_the_mean(solution, np.random.default_rng(0))
    member = Member(prior_for_a_new_group(solution, doubt, with_other_factors=False))
    return Pilot(blank.with_results(members=(member,)), solution.log_evidence)


def encoded(plan: Plan, request: Request, others: Sequence[OtherFactor] = ()) -> Encoded:
    blank, time = plan.blank, plan.blank.time_feature
    rows = linear_rows(plan.data, blank.encoding, np.float64 if request.curve or time is not None else None)
    intercept = float(np.average(blank.likelihood.link(rows.y, rows.column), weights=rows.weights))
    hyperprior = request.hyperprior(blank, intercept)
    if request.curve:
        return Encoded(plan, _as_table(plan, rows), hyperprior, [])
    plan = plan._replace(warnings=[*plan.warnings, *estimability.on_aliases(blank, rows)])
    on_levels = estimability.on_separation(blank, plan.data, rows)
    if time is not None and readings.applies(blank.likelihood):
        plan, rows = _counted_once(plan, rows, time)
    pilot = lambda blank, rows: _pilot(plan._replace(blank=blank), rows, hyperprior, others)
    blank, rows, discount, notes = allowed_for_gaps(pilot, plan.blank, plan.data, rows)
    table = _as_table(plan, discount.applied(rows) if discount else rows)
    return Encoded(plan._replace(blank=blank), table, hyperprior, on_levels, notes)
