"""A prior as people read it: beside the old groups, and by what it predicts before any data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.estimators.fits import defaults
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.populations.plan import Kind, Plan
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.profiles import typical_rows
from jgprior.grouped.posterior.conditioning import condition
from jgprior.inference.updating import centred_prior, update
from jgprior.runner.report.data import profiles

_MAX_GROUPS = 30
_FORECASTS = 4


def old_groups(plan: Plan) -> dict[str, Fitted]:
    """Some of the groups, each fitted to its series rows under a weak prior."""
    unfitted, data = plan.unfitted, plan.data
    labels = np.arange(1, len(data) + 1) if plan.kind is Kind.STUDIES else data.groups
    fits = {}
    with in_float64():
        for label in [] if labels is None or unfitted.curve else pd.unique(labels)[:_MAX_GROUPS]:
            rows = linear_rows(data.take(labels == label), unfitted.encoding)
            weak = centred_prior(unfitted.likelihood, rows, 1.0, defaults.INTERCEPT_SCALE)
            fits[str(label)] = unfitted.but(gaussians=update(unfitted.likelihood, weak, rows, check=False).gaussians)
    return fits


@in_float64()
def forecasts(prior: CarriedPrior, plan: Plan, n: int) -> list[dict[str, Any]]:
    """Some of the larger old groups, from the lowest to the highest, each forecast from its first n rows."""
    if not profiles.has_series(prior.template):
        return []
    unfitted, rows = prior.template, linear_rows(plan.data, plan.unfitted.encoding)
    sizes = np.bincount(plan.codes)
    larger = np.flatnonzero(sizes >= np.median(sizes))
    ranked = larger[np.argsort((np.bincount(plan.codes, rows.y) / sizes)[larger])]
    drawn = []
    for group in dict.fromkeys(ranked[(np.linspace(0.1, 0.9, _FORECASTS) * len(ranked)).astype(int)]):
        series = profiles.in_time_order(unfitted, rows.take(plan.codes == group))
        seen = series.take(slice(n if len(series.y) > n else max(len(series.y) // 2, 1)))
        fitted = unfitted.but(groups=condition(unfitted.likelihood, prior.submodels, seen))
        label = str(np.asarray(plan.data.groups)[np.argmax(plan.codes == group)])
        drawn.append(profiles.of_series(fitted, label, series, len(seen.y)))
    return drawn


def _before_any_data(fitted: Fitted) -> dict[str, Any]:
    encoding, row = fitted.encoding, typical_rows(fitted, 1)
    values = {
        name: each.shown(each.mean) if each.is_date else row.arrays[name][0] for name, each in encoding.by_name.items()
    }
    example = {"row": values | ({} if row.column is None else {encoding.role: row.column[0]})}
    if encoding.classes:
        return example | {"chances": dict(zip(encoding.classes, fitted.probabilities(row)[0], strict=True))}
    return example | {"intervals": {f"{mass:.0%}": fitted.interval(row, mass)[0] for mass in (0.5, 0.9)}}


def prior_report(prior: CarriedPrior, groups: Mapping[str, Fitted]) -> dict[str, Any]:
    """As plain JSON."""
    fitted = prior.without_rows()
    return {
        "description": prior.description,
        "target": fitted.encoding.target.name,
        "likelihood": fitted.likelihood.name,
        "role": fitted.encoding.role,
        "worth": prior.worth,
        "scores": prior.record.scores or {},
        "coefficients": fitted.summary(MASS).to_dict("index"),
        "groups": {label: each.summary(MASS).iloc[:12].to_dict("index") for label, each in groups.items()},
        "predicts": _before_any_data(fitted),
        "profiles": profiles.of_network(fitted),
        "parameters": fitted.parameters,
    }
