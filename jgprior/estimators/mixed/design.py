"""Which factors a table has and what varies in each, with all that can be checked before a fit."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.factors import Factor, named_factors
from jgprior.errors import InputError, suggest
from jgprior.estimators.earlier.groups import Plan, Request, planned, varying_columns
from jgprior.estimators.inputs.setting import check_weights, likelihood_name
from jgprior.grouped.model import has_noise
from jgprior.models import likelihoods


class Design(NamedTuple):
    plan: Plan
    """Of the first factor."""
    request: Request
    """With that factor's slopes."""
    factors: tuple[Factor, ...]
    codes: np.ndarray
    """[rows, factors]."""
    varying: tuple[tuple[str, ...], ...]
    """The columns whose slopes vary, for each factor."""


def empty_factors(data: Dataset, by: Sequence[str], text_columns: Collection[str]) -> tuple[Factor, ...]:
    named = named_factors(by, list(data.factors))
    return tuple(Factor.empty(name, columns, columns[-1] in text_columns) for name, columns in named.items())


def with_weight(data: Dataset) -> Dataset:
    check_weights(data)
    return data.with_weight()


def with_groups_of(factors: Sequence[Factor], data: Dataset) -> tuple[tuple[Factor, ...], np.ndarray]:
    larger, codes = zip(*(factor.with_groups_of(data.factors, data.place) for factor in factors), strict=True)
    return larger, np.column_stack(codes)


def on_look_alikes(factors: Sequence[Factor], codes: np.ndarray) -> list[str]:
    counts = (np.bincount(own, minlength=len(factor.labels)) for factor, own in zip(factors, codes.T, strict=True))
    by_factor = (
        dict(zip(factor.shown, own.tolist(), strict=True)) for factor, own in zip(factors, counts, strict=True)
    )
    return [warning for each in by_factor for warning in oddities.among_labels(each)]


def _can_tell_rows_apart(data: Dataset, likelihood: str) -> bool:
    """Only counts of a known noise, and estimates with their errors, show an effect of each row."""
    name = likelihood_name(likelihood, data.role, data.target.dtype.kind != "f")
    if likelihoods.family_named(name).has_classes:
        return False
    family = likelihoods.named(name, None, data.role)
    has_one_trial = family.role == "trials" and (data.column is None or data.column.max() <= 1)
    return not (has_noise(family) or has_one_trial)


def _check_factors(data: Dataset, factors: Sequence[Factor], codes: np.ndarray, request: Request) -> None:
    for factor in factors:
        if len(factor.labels) < 2 and not (request.has_scales and len(factors) == 1):
            raise InputError(
                f"The factor {factor.name!r} has only one level, so nothing can differ between its groups. Leave it "
                "out of `by`; for one group alone, use Regressor or Classifier (fit without --by)."
            )
        if len(factor.labels) == len(data) >= data.total_weight and not _can_tell_rows_apart(data, request.likelihood):
            raise InputError(
                f"The factor {factor.name!r} has a level for each row, so the spread between its groups cannot be told "
                "from the noise. Leave it out of `by`; or, if each row sums up a study, name its trials, exposure or "
                "stderr."
            )
    for (first, one), (second, other) in itertools.combinations(zip(factors, codes.T, strict=True), 2):
        if len(first.labels) == len(second.labels) == len(pd.unique(one * len(second.labels) + other)):
            raise InputError(
                f"The factors {first.name!r} and {second.name!r} coincide: they divide the rows in the same way, so "
                "their spreads cannot be told apart. Keep one of them in `by`."
            )


def _asked_by_factor(varying: Any, factors: Sequence[Factor]) -> list[Any]:
    if not isinstance(varying, Mapping):
        is_auto = isinstance(varying, str) and varying == "auto"
        return [[] if is_auto and len(factors) > 1 else varying, *[[]] * (len(factors) - 1)]
    places = {"/".join(factor.columns): index for index, factor in enumerate(factors)}
    places |= {factor.name: index for index, factor in enumerate(factors)}
    asked: list[Any] = [[]] * len(factors)
    for name, columns in varying.items():
        if name not in places:
            raise InputError(f"`varying` names the factor {name!r}, which is not in `by`. {suggest(str(name), places)}")
        asked[places[name]] = columns
    return asked


def designed(data: Dataset, factors: Sequence[Factor], varying: Any, request: Request) -> Design:
    """`factors` have no groups yet."""
    data = with_weight(data)
    factors, codes = with_groups_of(factors, data)
    _check_factors(data, factors, codes, request)
    if len(factors) > 1 and request.network is not None:
        raise InputError(
            f"A flexible model takes one factor, but `by` has {len(factors)}. Keep the main one and use the others as "
            "inputs, or fit a linear model."
        )
    if len(factors) > 1 and request.curve:
        raise InputError(f"A curve takes one factor, but `by` has {len(factors)}. Use the others as its covariates.")
    if len(factors) > 1 and request.time is not None:
        raise InputError(
            f"`time` takes one factor, but `by` has {len(factors)}. Keep the one whose groups are followed in time, "
            "and use the others as inputs."
        )
    first, *others = (dataclasses.replace(request, varying=each) for each in _asked_by_factor(varying, factors))
    plan = planned(dataclasses.replace(data, groups=codes[:, 0], factors=None), first, has_checked_groups=True)
    slopes = [varying_columns(plan.data, plan.blank, own, each) for own, each in zip(codes.T[1:], others, strict=True)]
    plan = plan._replace(warnings=[*on_look_alikes(factors, codes), *plan.warnings], labels=factors[0].shown)
    return Design(plan, first, factors, codes, (plan.varying, *slopes))
