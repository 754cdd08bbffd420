"""From a table to a model of all its groups: with the population learned, or under a prior that is held fixed."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.types import Progress
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.factors import Factor
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import advice
from jgprior.estimators.diagnostics.residuals import on_residuals
from jgprior.estimators.fits.fitting import on_lost_warp, prepared
from jgprior.estimators.groups.factors import empty_factors, planned_for_factors, with_weight
from jgprior.estimators.groups.updating import updated
from jgprior.estimators.populations.tables import learn_by_plan
from jgprior.estimators.records import Grouping
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.stored_curves import curve_of
from jgprior.estimators.spec import Option, Spec, check_options, is_auto
from jgprior.grouped.fitting.components import as_gaussians, components_of
from jgprior.grouped.posterior.conditioning import condition, problems
from jgprior.models.table import Table

_METHODS = {
    None: "the posterior, with the uncertainty about the population",
    "ml": "maximum likelihood",
    "held": "each group's posterior under that prior",
}


def _grouping(spec: Spec, is_held: bool) -> Grouping:
    keywords = {
        "varying": spec.varying,
        "flexible": spec.network is not None,
        "warp": spec.warp,
        "start": spec.curve and spec.curve.start,
        "covariates": spec.curve and (spec.curve.covariates or None),
        "center_scale": spec.center_scale,
        "spread_scale": spec.spread_scale,
    }
    return Grouping(by=spec.by, prior="held" if is_held else "ml" if spec.is_ml else None, keywords=keywords)


def _of_learned(data: Dataset, factors: Sequence[Factor], spec: Spec, progress: Progress | None) -> Fitted:
    plan, factors = planned_for_factors(data, factors, spec)
    prior, warnings, notes, plan, table, learned = learn_by_plan(
        plan, dataclasses.replace(spec, vague=0.0), progress=progress
    )
    unfitted, likelihood = plan.unfitted, plan.unfitted.likelihood
    is_flexible, blocks = Option.FLEXIBLE in prior.options, learned.fitted.solution.objective.coordinates.factors
    submodels = prior.submodels if is_flexible else [learned.for_its_groups()]
    posterior = condition(likelihood, submodels, table, are_training_rows=True, blocks=blocks)
    log_evidence = prior.log_evidence
    if is_flexible:
        log_evidence = posterior.log_evidence - float(table.weights.sum() * np.log(unfitted.encoding.target.scale))
    kind = "curve's" if unfitted.curve else "flexible" if is_flexible else "linear"
    fit = unfitted.but(
        gaussians=as_gaussians(likelihood, components_of(*learned.fitted)),
        groups=posterior,
        factors=factors,
        grouping=_grouping(spec, False).but(blocks=blocks, log_evidence=log_evidence),
        prior=prior,
    )
    about = prior.without_rows().about.but(
        rows=len(plan.data),
        weight=plan.data.total_weight,
        prior=f"a {kind} population learned from these rows",
        origins=unfitted.about.origins,
        widened=prior.record.widened,
        notes=plan.data.notes,
        advice=tuple(dict.fromkeys([*notes, *prior.notes, *on_residuals(fit)])),
    )
    scales = {"center_scale": spec.center_scale, "spread_scale": spec.spread_scale} if spec.is_ml else {}
    warnings += problems(posterior) + advice.on_unused(scales, "maximum likelihood has no hyperprior")
    warnings += advice.on_unused({"vague": spec.vague}, advice.NO_PRIOR)
    return fit.but(about=about, warnings=tuple(warnings))


def _on_unused_with(prior: CarriedPrior, spec: Spec) -> list[str]:
    encoding = prior.template.encoding
    given = {
        "varying": not is_auto(spec.varying),
        "flexible": spec.network is not None,
        "start": spec.curve is not None,
        "time": spec.time is not None and str(spec.time) != prior.record.time,
        "time_origin": spec.time_origin != Spec.time_origin and encoding.relative is None,
        "warp": not is_auto(spec.warp),
        "center_scale": spec.center_scale,
        "spread_scale": spec.spread_scale,
        "levels": spec.levels and tuple(spec.levels) != encoding.classes,
    }
    warnings = advice.on_unused(given, "the prior is held fixed")
    if prior.converged is False:
        warnings.append("This prior did not converge when it was learned. Learn it again, and heed its warnings.")
    return warnings


def check_is_its_curve(prior: CarriedPrior, function: Callable[..., Any]) -> None:
    if prior.record.curve is None:
        raise InputError("This prior was not learned with a curve. Leave out `curve`, or learn the prior with it.")
    curve_of(prior.record.curve, prior.template.encoding, prior.template.likelihood, "the prior", function, False)


def check_held(data: Dataset, factors: Sequence[Factor], likelihood: str, prior: CarriedPrior) -> CarriedPrior:
    """The prior as it applies to these rows."""
    check_options([Option.HELD], [Option.FACTORS] if len(factors) > 1 else ())
    adapted = prepared(data, likelihood, prior)[2]
    if adapted is None or not adapted.submodels:
        raise InputError(
            "Every group at once needs a prior from learn_prior, or Gaussians over a linear model. Learn one, or fit "
            "each group with Regressor or Classifier."
        )
    return adapted


def _of_held(data: Dataset, factors: Sequence[Factor], prior: CarriedPrior, spec: Spec) -> Fitted:
    data = with_weight(data)
    adapted = check_held(data, factors, spec.likelihood, prior.with_vague_component(spec.vague))
    before = adapted.without_rows()
    no_rows = Table.of(np.zeros((0, before.encoding.num_features)))
    fit = before.but(
        gaussians=None,
        groups=condition(before.likelihood, adapted.submodels, no_rows, lam=adapted.lam, tilt=adapted.tilt_weight),
        factors=tuple(factors),
        grouping=_grouping(spec, True),
        prior=adapted,
        about=before.about.but(rows=0, weight=0.0, prior=prior.description, prior_kind="carried", notes=data.notes),
    )
    shifts = oddities.shifts(fit.counted(data), prior.template.encoding) if len(data) else ()
    return updated(
        fit.but(warnings=(*_on_unused_with(prior, spec), *on_lost_warp(data, prior, adapted), *shifts)), data
    )


@in_float64()
def fit_groups(
    data: Dataset,
    spec: Spec,
    prior: CarriedPrior | None = None,
    *,
    text_columns: Collection[str] = (),
    progress: Progress | None = None,
) -> Fitted:
    """A `prior` is held fixed. Without one, the population is learned.

    Args:
        text_columns: Those of `data.factors` whose labels are given back as text, even if they look like numbers.
    """
    factors = empty_factors(data, spec.by, text_columns)
    fit = _of_learned(data, factors, spec, progress) if prior is None else _of_held(data, factors, prior, spec)
    method = _METHODS[all_groups(fit).grouping.prior]
    return fit.but(about=fit.about.but(method=method, levels=tuple(spec.levels) or None))
