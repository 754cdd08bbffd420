"""Which factors a table has and what varies in each, with all that can be checked before a fit."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.factors import Factor, named_factors
from jgprior.errors import InputError, suggest
from jgprior.estimators.inputs.setting import check_weights, likelihood_name
from jgprior.estimators.populations.plan import Plan, planned, varying_columns
from jgprior.estimators.spec import Option, Spec, check_options, is_auto
from jgprior.models import likelihoods
from jgprior.models.layout import has_noise


def empty_factors(data: Dataset, by: Sequence[str], text_columns: Collection[str]) -> tuple[Factor, ...]:
    named = named_factors(by, list(data.factors))
    return tuple(Factor.empty(name, columns, columns[-1] in text_columns) for name, columns in named.items())


def with_weight(data: Dataset) -> Dataset:
    check_weights(data)
    return data.with_weight()


def with_groups_of(factors: Sequence[Factor], data: Dataset) -> tuple[tuple[Factor, ...], np.ndarray]:
    larger, codes = zip(*(factor.with_groups_of(data.factors, data.locate) for factor in factors), strict=True)
    return larger, np.column_stack(codes)


def on_look_alikes(factors: Sequence[Factor], codes: np.ndarray) -> Iterator[str]:
    for factor, groups in zip(factors, codes.T, strict=True):
        sizes = np.bincount(groups, minlength=len(factor.labels)).tolist()
        yield from oddities.among_labels(dict(zip(factor.shown, sizes, strict=True)))


def _can_tell_rows_apart(data: Dataset, likelihood: str) -> bool:
    """Only counts of a known noise, and estimates with their errors, show an effect of each row."""
    name = likelihood_name(likelihood, data.role, data.target.dtype.kind != "f")
    if likelihoods.family_named(name).has_classes:
        return False
    family = likelihoods.named(name, None, data.role)
    has_one_trial = family.role == "trials" and (data.column is None or data.column.max() <= 1)
    return not (has_noise(family) or has_one_trial)


def _check_factors(data: Dataset, factors: Sequence[Factor], codes: np.ndarray, spec: Spec) -> None:
    for factor in factors:
        if len(factor.labels) < 2 and not (spec.has_scales and len(factors) == 1):
            raise InputError(
                f"The factor {factor.name!r} has only one level, so nothing can differ between its groups. Leave it "
                "out of `by`; for one group alone, use Regressor or Classifier (fit without --by)."
            )
        if len(factor.labels) == len(data) >= data.total_weight and not _can_tell_rows_apart(data, spec.likelihood):
            raise InputError(
                f"The factor {factor.name!r} has a level for each row, so the variation between its groups cannot be "
                "told from the noise. Leave it out of `by`; or, if each row sums up a study, name its trials, exposure "
                "or stderr."
            )
    for (first, one), (second, other) in itertools.combinations(zip(factors, codes.T, strict=True), 2):
        if len(first.labels) == len(second.labels) == len(pd.unique(one * len(second.labels) + other)):
            raise InputError(
                f"The factors {first.name!r} and {second.name!r} coincide: they divide the rows in the same way, so "
                "their sds cannot be told apart. Keep one of them in `by`."
            )


def _asked_by_factor(varying: Any, factors: Sequence[Factor]) -> list[Any]:
    if not isinstance(varying, Mapping):
        return [[] if is_auto(varying) and len(factors) > 1 else varying, *[[]] * (len(factors) - 1)]
    indices = {"/".join(factor.columns): index for index, factor in enumerate(factors)}
    indices |= {factor.name: index for index, factor in enumerate(factors)}
    asked: list[Any] = [[]] * len(factors)
    for name, columns in varying.items():
        if name not in indices:
            raise InputError(
                f"`varying` names the factor {name!r}, which is not in `by`. {suggest(str(name), indices)}"
            )
        asked[indices[name]] = columns
    return asked


def planned_for_factors(data: Dataset, factors: Sequence[Factor], spec: Spec) -> tuple[Plan, tuple[Factor, ...]]:
    """`factors` come with no groups, and go back with the data's."""
    data = with_weight(data)
    factors, codes = with_groups_of(factors, data)
    _check_factors(data, factors, codes, spec)
    check_options(spec.options, [Option.FACTORS] if len(factors) > 1 else ())
    first, *others = (dataclasses.replace(spec, varying=each) for each in _asked_by_factor(spec.varying, factors))
    plan = planned(dataclasses.replace(data, groups=codes[:, 0], factors=None), first, has_checked_groups=True)
    pairs = zip(codes.T[1:], others, strict=True)
    return plan._replace(
        warnings=[*on_look_alikes(factors, codes), *plan.warnings],
        labels=factors[0].shown,
        other_factors=tuple(
            (groups, varying_columns(plan.data, plan.unfitted, groups, each)) for groups, each in pairs
        ),
    ), factors
