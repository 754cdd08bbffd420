"""A prior as people read it: beside the old groups, and by what it predicts before any data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.estimators.earlier.groups import Kind, Plan
from jgprior.estimators.fits import defaults
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results import pictures
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.series_update import update
from jgprior.inference.updating import centred_prior

_MAX_GROUPS = 30
_FORECASTS = 4


def old_groups(plan: Plan) -> dict[str, Fitted]:
    """Some of the groups, each fitted to its own rows under a weak prior."""
    blank, data = plan.blank, plan.data
    labels = np.arange(1, len(data) + 1) if plan.kind is Kind.STUDIES else data.groups
    found = {}
    with in_float64():
        for label in [] if labels is None or blank.curve else pd.unique(labels)[:_MAX_GROUPS]:
            rows = linear_rows(data.take(labels == label), blank.encoding)
            weak = centred_prior(blank.likelihood, rows, 1.0, defaults.INTERCEPT_SCALE)
            found[str(label)] = dataclasses.replace(
                blank, members=update(blank.likelihood, [weak], rows, check=False).members
            )
    return found


@in_float64()
def forecasts(prior: CarriedPrior, plan: Plan, n: int) -> list[dict[str, Any]]:
    """Some of the larger old groups, from the lowest to the highest, each forecast from its first n rows."""
    if prior.record.time is None:
        return []
    blank, rows = prior.template, linear_rows(plan.data, plan.blank.encoding)
    sizes = np.bincount(plan.codes)
    larger = np.flatnonzero(sizes >= np.median(sizes))
    ranked = larger[np.argsort((np.bincount(plan.codes, rows.y) / sizes)[larger])]
    drawn = []
    for group in dict.fromkeys(ranked[(np.linspace(0.1, 0.9, _FORECASTS) * len(ranked)).astype(int)]):
        own = pictures.in_time_order(blank, rows.take(plan.codes == group))
        seen = own.take(slice(n if len(own.y) > n else max(len(own.y) // 2, 1)))
        fitted = blank.with_results(members=update(blank.likelihood, prior.members, seen).members, series=seen)
        label = str(np.asarray(plan.data.groups)[np.argmax(plan.codes == group)])
        drawn.append(pictures.series_picture(fitted, fitted.ask_encoded, label, own, len(seen.y)))
    return drawn


def _before_any_data(fitted: Fitted) -> dict[str, Any]:
    encoding, row = fitted.encoding, pictures.typical_rows(fitted, 1)
    values = {
        name: each.shown(each.mean) if each.is_date else row.arrays[name][0] for name, each in encoding.by_name.items()
    }
    found = {"row": values | ({} if row.column is None else {encoding.role: row.column[0]})}
    if encoding.classes:
        return found | {"chances": dict(zip(encoding.classes, fitted.probabilities(row)[0], strict=True))}
    return found | {"intervals": {f"{mass:.0%}": fitted.interval(row, mass)[0] for mass in (0.5, 0.9)}}


def portrait(prior: CarriedPrior, groups: Mapping[str, Fitted]) -> dict[str, Any]:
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
        "profiles": pictures.profile_pictures(fitted),
        "parameters": fitted.parameters,
    }
