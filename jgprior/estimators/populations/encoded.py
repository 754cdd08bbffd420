"""A planned table as the grouped engine takes it: with its readings counted once, and its gaps allowed for."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jgprior._core.resuming import uninterrupted
from jgprior.estimators.diagnostics import estimability
from jgprior.estimators.fits import incomplete
from jgprior.estimators.fits.pilots import Pilot, allowed_for_gaps
from jgprior.estimators.inputs import readings
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.populations.plan import Kind, Plan
from jgprior.estimators.spec import Network, Spec
from jgprior.grouped.fitting.hyperposterior import about_the_mean
from jgprior.grouped.fitting.new_group import prior_for_a_new_group
from jgprior.grouped.fitting.populations import Model
from jgprior.grouped.fitting.solution import given_the_process, solve
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.models.layout import coefficient_indices
from jgprior.models.table import Table
from jgprior.priors.population_gaussians import gaussians_of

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


def model_of(plan: Plan, network: Network = None) -> Model:
    """Without any warp."""
    unfitted = plan.unfitted
    if unfitted.curve is not None:
        is_varying = np.isin(unfitted.curve.names, plan.varying)
        varying = [np.pad(is_varying, (0, len(unfitted.curve.links)))]
    else:
        varying = [
            unfitted.encoding.features_of(names)
            for names in (plan.varying, *(names for _, names in plan.other_factors))
        ]
    directions, is_pool = unfitted.terms.directions, plan.kind is Kind.POOL
    terms = directions[:, coefficient_indices(unfitted.likelihood, directions.shape[1]).ravel()]
    model = Model(unfitted.likelihood, varying, unfitted.curve, network, unfitted.time_index, is_pool=is_pool)
    return model if is_pool else dataclasses.replace(model, terms=terms)


def _as_table(plan: Plan, rows: Table) -> Table:
    codes = np.column_stack([plan.codes, *(codes for codes, _ in plan.other_factors)])
    return incomplete.without_log_noise(plan.unfitted.likelihood, rows)._replace(codes=codes)


def _counted_once(plan: Plan, rows: Table, time: int) -> tuple[Plan, Table]:
    unfitted, counted = plan.unfitted, Readings.of(rows, time, plan.codes)
    rows, typical = counted.without_copies(rows)
    if plan.data.weights is not None:
        unfitted = unfitted.but(encoding=dataclasses.replace(unfitted.encoding, typical_weight=typical))
    plan = plan._replace(unfitted=unfitted, warnings=[*plan.warnings, *counted.on_copies(plan.data)])
    return plan, counted.counted_once(unfitted.likelihood, rows, typical)


def _pilot(plan: Plan, rows: Table, hyperprior: Hyperprior) -> Pilot:
    """A new group's coefficients and a row's noise, from a fit with one level of that."""
    model = model_of(plan)
    table = model.with_time(_as_table(plan, rows))
    if not plan.other_factors:
        table = table.every_nth_group(min(table.num_rows // _PILOT_ROWS, len(table.sizes) // _PILOT_GROUPS))
    (setup,) = model.setups(table, hyperprior, noise_levels=False)
    with uninterrupted():
        solution = given_the_process(setup, solve(setup, table, num_nodes=1))
    draws = about_the_mean(solution, np.random.default_rng(0))
    gaussians = gaussians_of(prior_for_a_new_group(solution, draws, with_other_factors=False))
    return Pilot(plan.unfitted.but(gaussians=gaussians), solution.log_evidence)


def encoded(plan: Plan, spec: Spec) -> Encoded:
    unfitted, time = plan.unfitted, plan.unfitted.time_index
    rows = linear_rows(plan.data, unfitted.encoding, np.float64 if spec.curve or time is not None else None)
    intercept = float(np.average(unfitted.likelihood.link(rows.y, rows.column), weights=rows.weights))
    hyperprior = spec.hyperprior(unfitted.likelihood, unfitted.encoding, intercept)
    if not spec.curve:
        plan = plan._replace(warnings=[*plan.warnings, *estimability.on_aliases(unfitted, rows)])
    on_levels = [] if spec.curve else estimability.on_separation(unfitted, plan.data, rows)
    if time is not None and readings.applies(unfitted.likelihood):
        plan, rows = _counted_once(plan, rows, time)
    if spec.curve:
        return Encoded(plan, _as_table(plan, rows), hyperprior, on_levels)
    pilot = lambda unfitted, rows: _pilot(plan._replace(unfitted=unfitted), rows, hyperprior)
    unfitted, rows, discount, notes = allowed_for_gaps(pilot, plan.unfitted, plan.data, rows)
    table = _as_table(plan, discount.applied(rows) if discount else rows)
    return Encoded(plan._replace(unfitted=unfitted), table, hyperprior, on_levels, notes)
