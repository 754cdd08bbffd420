"""A prior as people read it: beside the old groups, and by what it predicts before any data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.data.dataset import Dataset
from jgprior.estimators.earlier.groups import Kind, Plan
from jgprior.estimators.fits import defaults
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.inference.updating import centred_prior, update

_MAX_GROUPS = 30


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


def _before_any_data(fitted: Fitted) -> dict[str, Any]:
    """For a row with every number at its mean and every category at its commonest."""
    encoding = fitted.encoding
    values = {
        name: [c.mean] if c.levels is None else pd.Categorical([c.levels[np.argmax(c.shares)] if c.levels else None])
        for name, c in encoding.by_name.items()
    }
    size = (
        None
        if encoding.extra is None
        else encoding.extra.mean
        if encoding.role == "stderr"
        else max(round(encoding.extra.mean), 1)
    )
    column = None if size is None or encoding.role == "event" else pd.Series([float(size)])
    row = Dataset(pd.DataFrame(values, index=[0]), None, column=column, role=encoding.role)
    found = {
        "row": {name: each[0] for name, each in values.items()} | ({} if column is None else {encoding.role: size})
    }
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
    }
