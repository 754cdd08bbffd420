"""From a table to a model of all its groups: with the population learned, or under a prior that is held fixed."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.types import Progress
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.factors import Factor
from jgprior.errors import InputError
from jgprior.estimators.earlier.groups import Request
from jgprior.estimators.earlier.tables import Learned, learn_by_plan, solve_by_plan
from jgprior.estimators.fits import advice
from jgprior.estimators.fits.fitting import on_lost_warp, prepared
from jgprior.estimators.mixed.design import Design, designed, empty_factors, with_weight
from jgprior.estimators.mixed.residuals import on_residuals
from jgprior.estimators.mixed.updating import updated
from jgprior.estimators.records import Grouping
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.mixed import MixedFit
from jgprior.estimators.results.stored_curves import curve_of
from jgprior.grouped.cells import population_effects
from jgprior.grouped.history import Batch, History
from jgprior.grouped.parts import part_of_fit
from jgprior.grouped.solution import OtherFactor
from jgprior.priors.features import Member

_METHODS = {
    None: "the posterior, with the doubt about the population",
    "ml": "maximum likelihood",
    "held": "each group's posterior under that prior",
}


def _learned(design: Design, is_ml: bool, progress: Progress | None) -> Learned:
    if len(design.factors) == 1 and not is_ml:
        return learn_by_plan(design.plan, design.request, progress=progress)
    features_of = design.plan.blank.encoding.features_of
    others = [
        OtherFactor(codes, features_of(names)) for codes, names in zip(design.codes.T, design.varying, strict=True)
    ]
    return solve_by_plan(design.plan, design.request, others[1:], is_ml=is_ml, progress=progress)


def _of_learned(design: Design, grouping: Grouping, progress: Progress | None) -> MixedFit:
    learned = _learned(design, grouping.prior == "ml", progress)
    plan = learned.plan
    prior, solution, blank = learned.prior, learned.solution, plan.blank
    is_linear = all(member.warp is None for member in prior.members)
    fit = MixedFit.of(
        dataclasses.replace(blank, members=(Member(population_effects(solution, learned.doubt, blank.likelihood)),)),
        factors=design.factors,
        history=History(Batch(*learned.table[:-1], design.codes).by_group()),
        prior=prior,
        part=part_of_fit(solution, learned.doubt) if is_linear else None,
        grouping=grouping.but(blocks=solution.objective.coordinates.blocks),
    )
    log_unit = float(np.log(blank.encoding.target.scale))
    log_evidence = (
        prior.log_evidence if is_linear else fit.posterior.log_evidence - learned.table.weights.sum() * log_unit
    )
    kind = "curve's" if blank.curve else "linear" if is_linear else "flexible"
    about = prior.without_rows().about.but(
        rows=len(plan.data),
        weight=plan.data.total_weight,
        prior=f"a {kind} population learned from these rows",
        origins=blank.about.origins,
        notes=plan.data.notes,
        advice=tuple(dict.fromkeys([*learned.advice, *prior.notes, *on_residuals(fit)])),
    )
    warnings = (*learned.warnings, *fit.problems())
    return fit.but(about=about, warnings=warnings, grouping=fit.grouping.but(log_evidence=log_evidence))


def _on_unused_with(prior: CarriedPrior, grouping: Grouping, request: Request) -> list[str]:
    levels = request.levels
    given = {
        "varying": grouping.varying != "auto",
        "flexible": grouping.flexible,
        "start": grouping.start,
        "time": request.time is not None and str(request.time) != prior.record.time,
        "time_origin": request.time_origin != Request.time_origin and prior.template.encoding.relative is None,
        "warp": grouping.warp is not None,
        "center_scale": grouping.center_scale,
        "spread_scale": grouping.spread_scale,
        "levels": levels and tuple(levels) != prior.template.encoding.classes,
    }
    warnings = advice.on_unused(given, "the prior is held fixed")
    if prior.converged is False:
        warnings.append("This prior did not converge when it was learned. Learn it again, and heed its warnings.")
    return warnings


def check_is_its_curve(prior: CarriedPrior, function: Any) -> None:
    if prior.record.curve is None:
        raise InputError("This prior was not learned with a curve. Leave out `curve`, or learn the prior with it.")
    curve_of(prior.record.curve, prior.template.encoding, prior.template.likelihood, "the prior", function, False)


def check_held(data: Dataset, factors: Sequence[Factor], likelihood: str, prior: CarriedPrior) -> CarriedPrior:
    """The prior as it applies to these rows."""
    if len(factors) > 1:
        raise InputError(
            "A prior is for the groups of one factor, but `by` has several. Keep one, or leave `prior` out."
        )
    adapted = prepared(data, likelihood, prior)[2]
    if adapted is None or not adapted.members or adapted.lam != 1 or adapted.tilt_weight:
        raise InputError(
            "Every group at once needs a linear or flexible prior with λ = 1 and no tilt, as learn_prior gives by "
            "default. Learn one, or fit each group with Regressor or Classifier."
        )
    return adapted


def _of_held(
    data: Dataset, factors: Sequence[Factor], prior: CarriedPrior, request: Request, grouping: Grouping
) -> MixedFit:
    data = with_weight(data)
    adapted = check_held(data, factors, request.likelihood, prior.with_vague_component(request.vague))
    blank = adapted.without_rows()
    no_rows = Batch._make([np.zeros((0, blank.encoding.num_features)), *np.zeros((3, 0)), np.zeros((0, 1), int)])
    warnings = [*_on_unused_with(prior, grouping, request), *on_lost_warp(data, prior, adapted)]
    about = blank.about.but(rows=0, weight=0.0, prior=prior.description, prior_kind="carried", notes=data.notes)
    blank = dataclasses.replace(blank, about=about, warnings=tuple(warnings))
    fit = MixedFit.of(
        blank, factors=tuple(factors), history=History(no_rows), prior=adapted, part=None, grouping=grouping
    )
    shifts = oddities.shifts(fit.counted(data), prior.template.encoding) if len(data) else ()
    return updated(fit.but(warnings=(*fit.warnings, *shifts)), data)


@in_float64()
def fit_groups(
    data: Dataset,
    by: Sequence[str],
    varying: Any,
    prior: CarriedPrior | str | None,
    request: Request,
    *,
    text_columns: Collection[str] = (),
    progress: Progress | None = None,
) -> MixedFit:
    """`prior` is None to learn the population, "ml" to learn it by maximum likelihood, or one to hold fixed.

    Args:
        text_columns: Those of `data.factors` whose labels are given back as text, even if they look like numbers.
    """
    factors = empty_factors(data, by, text_columns)
    grouping = Grouping(
        by=tuple(by),
        prior="held" if isinstance(prior, CarriedPrior) else "ml" if prior else None,
        varying=varying,
        flexible=request.network is not None,
        warp=None if isinstance(request.warp, str) else request.warp,
        start=request.curve.start if request.curve else None,
        covariates=(request.curve.covariates or None) if request.curve else None,
        center_scale=request.center_scale,
        spread_scale=request.spread_scale,
    )
    if isinstance(prior, CarriedPrior):
        fit = _of_held(data, factors, prior, request, grouping)
    else:
        if prior and grouping.flexible:
            raise InputError("A flexible model cannot be fitted by maximum likelihood. Leave out one of the two.")
        fit = _of_learned(designed(data, factors, varying, dataclasses.replace(request, vague=0.0)), grouping, progress)
        scales = {"center_scale": prior and request.center_scale, "spread_scale": prior and request.spread_scale}
        unused = advice.on_unused(scales, "maximum likelihood has no hyperprior")
        unused += advice.on_unused({"vague": request.vague}, advice.NO_PRIOR)
        fit = fit.but(warnings=(*fit.warnings, *unused))
    about = fit.about.but(method=_METHODS[grouping.prior], levels=tuple(request.levels) or None)
    return fit.but(about=about)
