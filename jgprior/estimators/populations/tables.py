"""A prior for the next group, from a table of earlier ones."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.types import Progress
from jgprior.data.dataset import Dataset
from jgprior.errors import FitError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.diagnostics.autocorrelation import on_serial_residuals
from jgprior.estimators.inputs.checksums import checksums
from jgprior.estimators.inputs.curves import check_covariates
from jgprior.estimators.populations import curves
from jgprior.estimators.populations.curve_order import with_order
from jgprior.estimators.populations.encoded import encoded, model_of
from jgprior.estimators.populations.plan import Kind, Plan, planned
from jgprior.estimators.populations.provenance import recorded
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.spec import Spec
from jgprior.grouped.fitting.populations import (
    PopulationFit,
    fit_populations,
)
from jgprior.models.box_cox import Amounts
from jgprior.models.table import Table

_MANY_GROUPS = 25


class Learned(NamedTuple):
    prior: CarriedPrior
    warnings: list[str]
    advice: list[str]
    """Options to try."""
    plan: Plan
    table: Table
    fit: PopulationFit


def _on_residuals(plan: Plan, table: Table, fit: PopulationFit, spec: Spec) -> list[str]:
    notes, encoding = [], plan.unfitted.encoding
    if fit.validation is not None and spec.network is None:
        indices, first = np.unique(fit.validation.held.indices, return_index=True)
        column = advice.curved_column(encoding, table.x[indices], fit.validation.forecast.residuals[first])
        if column:
            notes.append(
                f"Held-out residuals show a curve in {column}. Try a flexible prior: flexible=True, or --flexible."
            )
    if plan.kind is Kind.GROUPS and not (spec.curve or plan.other_factors) and spec.time is None:
        notes += on_serial_residuals(encoding, fit.fitted.solution, fit.table)
    return notes


def _on_choices(fit: PopulationFit, spec: Spec) -> Iterator[str]:
    if spec.network is not None and len(fit.prior) > 1:
        yield "A flexible prior holds no rows, but one that was fitted to few rows may reveal something about them."
    elif spec.network is not None:
        yield "Held-out groups preferred the linear prior to the flexible one, so it is linear."
    if fit.prior[0].box_cox is not None and spec.network is not None:
        yield "Held-out groups favoured a warp of the target, so all predictions are above 0."
    elif fit.prior[0].box_cox is not None:
        yield "The coefficients are those of the warped target, whose units are the target's near its geometric mean."


def _on_uncertainty(plan: Plan, fit: PopulationFit) -> Iterator[str]:
    count = min(fit.fitted.solution.objective.evidence.counts)
    if fit.fitted.draws.is_checked or plan.kind is Kind.POOL or count >= _MANY_GROUPS:
        return
    if plan.other_factors:
        yield (
            "With so many rows, the uncertainty about the factors' sds is only a Gaussian, so for a factor of "
            f"{count} groups the intervals of its sd and of the intercept are rough."
        )
    else:
        yield (
            "With so many coefficients, the uncertainty about the groups' sds is only a Gaussian, so from "
            f"{count} groups the prior may be too sure. Let fewer slopes vary, or use fewer columns."
        )


def _with_facts(prior: CarriedPrior, plan: Plan, table: Table, fit: PopulationFit, spec: Spec) -> CarriedPrior:
    encoding = plan.unfitted.encoding
    log_unit = float(np.log(encoding.target.scale))
    units = table.weights @ table.column if encoding.role in ("trials", "exposure") else table.weights.sum()
    prior = prior.with_vague_component(spec.vague).with_worth(fit.fitted.solution.information.of_rows / units)
    prior = prior.with_record(
        log_evidence=fit.log_evidence - float(table.weights.sum()) * log_unit, varying=plan.varying
    )
    if fit.validation is not None:
        prior = prior.with_record(scores={name: float(loss + log_unit) for name, loss in fit.validation.scores.items()})
        if getattr(plan.unfitted.likelihood, "log_odds", False):
            prior = prior.with_record(held_out_error=float(np.mean(fit.validation.forecast.losses > np.log(2))))
    return dataclasses.replace(prior, tilt_weight=fit.tilt_weight, checksums=tuple(checksums(plan.data, encoding)))


def _checked_curve(plan: Plan, table: Table) -> Plan:
    unfitted = plan.unfitted
    assert unfitted.curve is not None
    check_covariates(unfitted.curve, unfitted.encoding, table, plan.group_of)
    curves.check_start(unfitted, plan.data, table, plan.group_of)
    curve = with_order(unfitted, plan.data, table, plan.group_of, np.asarray(model_of(plan).varying[0]))
    return plan._replace(unfitted=unfitted.but(curve=curve))


@in_float64()
def learn_by_plan(plan: Plan, spec: Spec, *, compare: bool = False, progress: Progress | None = None) -> Learned:
    """With `compare`, held-out groups also score no pooling and complete pooling."""
    plan, table, hyperprior, on_levels, on_gaps = encoded(plan, spec)
    plan = _checked_curve(plan, table) if spec.curve else plan
    model, target = model_of(plan, spec.network), plan.unfitted.encoding.target
    if plan.may_warp:
        amounts = Amounts.of(table.y, table.weights, -target.mean / target.scale)
        model = dataclasses.replace(model, amounts=amounts, must_warp=spec.warp is True)
    try:
        fit = fit_populations(
            model,
            table,
            None if spec.is_ml else hyperprior,
            n=spec.n,
            tilt_weights=spec.tilt_weights,
            num_steps=spec.num_steps,
            num_draws=spec.num_draws,
            seed=spec.seed,
            compare=compare,
            progress=progress,
        )
    except FitError:
        if spec.curve:
            curves.check_derivative(plan.unfitted, plan.data, table, plan.group_of)
        raise
    if spec.curve:  # on the scale of the fit's coefficients
        plan = plan._replace(unfitted=plan.unfitted.but(curve=fit.prior[0].predictor))

    prior, warnings = recorded(plan.unfitted, fit.prior, fit.reported, fit.convergence, spec, plan.origin)
    on_residuals = _on_residuals(plan, table, fit, spec)
    prior = _with_facts(prior, plan, table, fit, spec)
    prior = prior.with_record(notes=(*on_residuals, *_on_choices(fit, spec), *_on_uncertainty(plan, fit)))
    scores = fit.validation.scores if fit.validation else {}
    if plan.codes.max() + 1 >= _MANY_GROUPS and scores.get("chosen", 0) > scores.get("no pooling", np.inf) + 0.01:
        warnings.append("On held-out groups the prior does worse than no pooling. The groups may be unrelated.")
    if spec.curve:
        warnings += advice.on_unused({"n": spec.n != Spec.n}, "no groups are held out under a curve")
    is_unnamed = spec.likelihood == "auto" and not (plan.data.role or prior.is_warped)
    notes = [*(advice.on_target(plan.data) if is_unnamed else ()), *on_residuals]
    (warnings if spec.is_ml else notes).extend(on_levels)
    return Learned(prior, plan.warnings + warnings, [*notes, *on_gaps], plan, table, fit)


@in_float64()
def learn_from_table(data: Dataset, spec: Spec, *, compare: bool = False, progress: Progress | None = None) -> Learned:
    return learn_by_plan(planned(data, spec), spec, compare=compare, progress=progress)
