"""A model of all groups as people read it: the variation between its groups, and each one's coefficients."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import labels_of
from jgprior.estimators.records import Grouping
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.overview import as_frame
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.terms import LinearTerms, with_mass
from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.predict.coefficients import coefficients
from jgprior.models.layout import coefficient_indices


class AllGroups(NamedTuple):
    """The fields of a `Fitted` that a model of all groups always has."""

    posterior: GroupPosterior
    grouping: Grouping
    prior: CarriedPrior


def all_groups(fit: Fitted) -> AllGroups:
    assert fit.groups is not None and fit.grouping is not None and fit.prior is not None
    return AllGroups(fit.groups, fit.grouping, fit.prior)


def converged(fit: Fitted) -> bool:
    posterior, _, prior = all_groups(fit)
    return prior.converged is not False and not posterior.num_failed


def spread(fit: Fitted, mass: float) -> pd.DataFrame:
    pairs = zip(fit.factors, all_groups(fit).prior.overview.spreads, strict=False)
    frames = [as_frame(sds, mass).drop(columns="sd").reset_index().assign(factor=factor.name) for factor, sds in pairs]
    table = pd.concat(frames, ignore_index=True).rename(columns={"mean": "sd"})
    table = table[["factor", "term", "sd", "lower", "upper"]].copy()
    return with_mass(fit.terms.with_units(table, table.term), mass)


def correlations(fit: Fitted) -> pd.DataFrame:
    overview = all_groups(fit).prior.overview
    names = pd.Index(overview.spreads[0].names, name="term")
    if overview.correlations is None:
        raise InputError(f"With {len(names)} varying terms, their correlations are not kept. Let fewer vary.")
    return pd.DataFrame(np.reshape(overview.correlations, (len(names),) * 2), names, names.rename(None), float)


def _terms_by_group(fit: Fitted, linear: LinearTerms, chosen: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Their directions and constants, with a leading axis of groups or of 1. A curve's follow their covariates."""
    weights = np.eye(len(chosen))[None]
    if fit.curve is not None and fit.curve.links:
        rows, weights = all_groups(fit).posterior.history.rows, weights.repeat(count, axis=0)
        for slope, (parameter, feature) in enumerate(fit.curve.links, len(fit.curve.names)):
            weights[rows.groups, parameter, slope] = rows.x[:, feature]
    return weights[:, chosen] @ linear.directions, weights[:, chosen] @ linear.constants


def _of_factor(fit: Fitted, index: int, mass: float) -> pd.DataFrame:
    posterior, grouping, prior = all_groups(fit)
    factor, linear, blocks = fit.factors[index], fit.terms.linear(), grouping.blocks
    count = len(factor.labels)
    chosen = np.isin(linear.names, prior.overview.spreads[index].names or linear.names)
    directions, constants = _terms_by_group(fit, linear, chosen, count)
    directions = directions[..., coefficient_indices(fit.likelihood, directions.shape[-1])]
    codes = np.full((count, len(fit.factors)), -1)
    codes[:, index] = np.arange(count)
    columns, is_shift = slice(sum(blocks[:index]), sum(blocks[: index + 1]) or None), linear.is_shift[chosen]
    values = coefficients(
        posterior, codes, np.broadcast_to(directions, (count, *directions.shape[1:])), columns, mass, is_shift
    )
    constants = constants - is_shift * (linear.directions[chosen] @ fit.coefficients.mean)
    if grouping.prior == "ml":  # they are centred on the modes, as in lme4
        constants = constants + values.mode - values.mean
    labels = np.array(factor.shown, object) if factor.is_text else labels_of(factor.shown, {})
    keys = {
        "factor": factor.name,
        "group": labels.repeat(chosen.sum()),
        "term": np.tile(np.array(linear.names)[chosen], count),
    }
    mean, lower, upper = ((leaf + constants).ravel() for leaf in (values.mean, values.lower, values.upper))
    table = pd.DataFrame(keys | {"mean": mean, "sd": values.sd.ravel(), "lower": lower, "upper": upper})
    return table.sort_values("group", kind="stable")


@in_float64()
def group_summary(fit: Fitted, mass: float) -> pd.DataFrame:
    check_range("mass", mass, 0, 1, open_ends=True)
    if not len(fit.factors[0].labels):
        return pd.DataFrame(columns=["factor", "group", "term", "mean", "sd", "lower", "upper"])
    table = pd.concat([_of_factor(fit, index, mass) for index in range(len(fit.factors))], ignore_index=True)
    return with_mass(fit.terms.with_units(table, table.term), mass)
