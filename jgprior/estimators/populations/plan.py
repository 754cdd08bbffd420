"""What the groups of an earlier table are, and all that can be checked before a prior is learned from it."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.fits.fitting import prepared
from jgprior.estimators.inputs import clock
from jgprior.estimators.populations.curves import under_curve
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.spec import Spec, named_slopes
from jgprior.grouped.evidence.packing import linear_layout
from jgprior.grouped.evidence.total import check_predictor
from jgprior.grouped.model.parameters import rank_of
from jgprior.models.layout import has_normal_noise, layout_of

MAX_PARAMETERS = 1000
_MAX_STUDIES_OF_COUNTS = 50


class Kind(enum.Enum):
    GROUPS = enum.auto()
    STUDIES = enum.auto()
    """Each row sums up one group."""
    POOL = enum.auto()
    """The rows are like the next ones, and are dealt into blocks only to be held out."""


class Plan(NamedTuple):
    data: Dataset
    """The rows that have weight."""
    unfitted: Fitted
    kind: Kind
    codes: np.ndarray
    """A number for each row's group."""
    varying: tuple[str, ...]
    warnings: list[str]
    labels: Sequence[str] | None = None
    """Of each code, unless the data's groups are the labels."""
    may_warp: bool = False
    other_factors: tuple[tuple[np.ndarray, tuple[str, ...]], ...] = ()
    """For each, its codes and its varying columns."""

    def group_of(self, row: int) -> str:
        if self.data.groups is None:
            return "a study"
        return f"the group {str(self.data.groups[row] if self.labels is None else self.labels[self.codes[row]])!r}"

    @property
    def origin(self) -> str:
        return {
            Kind.GROUPS: f"{self.codes.max() + 1:,} groups ({len(self.data):,} rows)",
            Kind.STUDIES: f"{len(self.data):,} studies of one row each",
            Kind.POOL: f"one pool of {len(self.data):,} rows",
        }[self.kind]


def _kind_of(data: Dataset, has_scales: bool) -> Kind:
    if data.groups is not None:
        return Kind.GROUPS
    is_summary = data.role == "stderr" or (data.role == "trials" and data.column.max() > 1)
    is_few = data.role in ("trials", "exposure") and len(data) <= _MAX_STUDIES_OF_COUNTS
    return Kind.STUDIES if has_scales or is_summary or is_few else Kind.POOL


def _codes(data: Dataset, kind: Kind, spec: Spec) -> np.ndarray:
    if kind is Kind.STUDIES:
        # By their values, so that the order of the rows changes nothing.
        return np.argsort(np.lexsort((data.column if data.role else np.zeros(len(data)), _as_numbers(data.target))))
    if kind is Kind.POOL:
        count = max(len(data) // max(2 * spec.n, 32), 4)
        if len(data) < 2 * count:
            raise InputError(f"A pool of {len(data)} rows is too small to learn a prior from. Use at least 8.")
        return np.random.default_rng(spec.seed).permutation(len(data)) % count
    codes = np.unique(np.asarray(data.groups), return_inverse=True)[1]
    count = codes.max() + 1
    if count < 2 and not spec.has_scales:
        raise InputError(
            "Learning from related tasks needs at least two groups. For one pool, leave out the group column."
        )
    if count == len(data) and data.role in (None, "event") and data.total_weight <= len(data):
        raise InputError(
            "Every row is a group of its own, so the variation between groups cannot be told from the noise. Check the "
            "group column; or, if each row sums up a study, name its trials, exposure or stderr."
        )
    return codes


def _as_numbers(values: Any) -> np.ndarray:
    is_category = isinstance(values.dtype, pd.CategoricalDtype)
    return pd.Categorical(values).codes if is_category else np.nan_to_num(np.asarray(values), nan=np.inf)


def _varies_within(values: Any, first_rows: np.ndarray) -> bool:
    """`first_rows` has, for each row, the first of its group."""
    numbers = _as_numbers(values)
    return not np.isclose(numbers, numbers[first_rows], rtol=1e-12, atol=0).all()


def _first_rows(codes: np.ndarray) -> np.ndarray:
    return np.unique(codes, return_index=True)[1][codes]


def varying_columns(data: Dataset, unfitted: Fitted, codes: np.ndarray, spec: Spec) -> tuple[str, ...]:
    """Those that the spec names, or else all that vary within a group. Under a curve they are its parameters."""
    if spec.curve:
        return spec.curve.varying(spec.varying)
    named = named_slopes(spec.varying, unfitted.encoding)
    if named is not None:
        return named
    first_rows = _first_rows(codes)
    return tuple(name for name in unfitted.encoding.by_name if _varies_within(data.arrays[name], first_rows))


def _over_time(data: Dataset, unfitted: Fitted, kind: Kind, codes: np.ndarray, spec: Spec) -> tuple[Dataset, Fitted]:
    if kind is not Kind.GROUPS:
        raise InputError("`time` orders the rows within groups. Name their column too, with `groups` or --group.")
    name, origins = clock.time_column(spec.time, unfitted.encoding), None
    clock.check_times(data, name)
    if not _varies_within(data.arrays[name], _first_rows(codes)):
        raise InputError(
            f"The time {name!r} is the same in all the rows of each group. Name a column that orders them."
        )
    if spec.time_origin == "first":
        origins = clock.first_times(data, name, codes)
        data = clock.counted_from(data, name, origins[codes])
        unfitted = prepared(data, spec.likelihood, None, spec.levels)[1]
        unfitted = under_curve(data, unfitted, spec.curve, name)[1] if spec.curve else unfitted
        unfitted = unfitted.but(encoding=clock.as_relative(unfitted.encoding, name))
    return data, unfitted.but(
        about=unfitted.about.but(time=name, origins=None if origins is None else tuple(origins.tolist()))
    )


def _may_warp(data: Dataset, unfitted: Fitted, spec: Spec) -> bool:
    is_plain = has_normal_noise(unfitted.likelihood)
    if spec.warp is True and not is_plain:
        raise InputError(
            "A warp is for normal noise of an unknown size. Leave out `warp`, or the likelihood's keywords."
        )
    if spec.warp is True and data.target.min() <= 0:
        is_low = data.target.to_numpy() <= 0
        raise InputError(
            f"A warp is for amounts above 0, but {data.target.name!r} is {data.target.iloc[is_low.argmax()]:g} in "
            f"{data.locate(is_low.argmax())}. Leave out `warp`."
        )
    is_asked = spec.warp is True or (spec.warp and spec.network is not None and not spec.tilt_weight)
    return bool(is_asked and is_plain and data.target.min() > 0)


def _without_labels(data: Dataset) -> Dataset:
    """An input that repeats the groups' labels says nothing of a new group, and would put them in the prior's file."""
    categories = {name: values for name, values in data.arrays.items() if isinstance(values, pd.Categorical)}
    if data.groups is None or not categories:
        return data
    first = set(np.asarray(data.groups[:1], str))
    candidates = [name for name, values in categories.items() if first <= set(values.categories)]
    names = [name for name in candidates if (np.asarray(categories[name], str) == np.asarray(data.groups, str)).all()]
    notes = [f"Column {name!r} is ignored, because it holds the groups' labels." for name in names]
    return dataclasses.replace(data, features=data.features.drop(columns=names), notes=(*data.notes, *notes))


def planned(data: Dataset, spec: Spec, *, has_checked_groups: bool = False) -> Plan:
    """With `has_checked_groups`, the data's groups are codes already."""
    data = data if has_checked_groups else _without_labels(data)
    data, unfitted, _ = prepared(data, spec.likelihood, None, spec.levels)
    kind = _kind_of(data, spec.has_scales)
    if spec.curve:
        if kind is Kind.POOL:
            raise InputError("A curve's prior is learned from groups. Name their column, with `groups` or --group.")
        data, unfitted = under_curve(data, unfitted, spec.curve, spec.time)
        assert unfitted.curve is not None
        check_predictor(unfitted.likelihood, unfitted.curve, has_time=spec.time is not None)
    codes = np.asarray(data.groups) if has_checked_groups else _codes(data, kind, spec)
    if spec.time is not None:
        data, unfitted = _over_time(data, unfitted, kind, codes, spec)
    if kind is not Kind.POOL:
        unfitted = unfitted.but(encoding=unfitted.encoding.within_groups(data, codes))
    num_groups, layout = codes.max() + 1, layout_of(unfitted.likelihood)
    size = layout.size(unfitted.encoding.num_features)
    if size > MAX_PARAMETERS:
        raise InputError(
            f"A prior is limited to {MAX_PARAMETERS:,} coefficients, not {size:,}. Drop columns with many categories, "
            "or set learn.family=diagonal."
        )
    if spec.network is not None and not codes.any():
        raise InputError("A flexible prior needs at least two groups, so that one can be held out.")
    if kind is Kind.POOL and named_slopes(spec.varying, unfitted.encoding):
        raise InputError("`varying` names slopes that differ between groups, but the rows have none. Name the groups.")
    varying = () if kind is Kind.POOL else varying_columns(data, unfitted, codes, spec)
    num_varying = layout.outputs * (1 + int(unfitted.encoding.features_of(varying).sum()))
    rank = rank_of(num_varying, num_groups)
    linear_layout(
        unfitted.likelihood, np.bincount(codes), 1 + unfitted.encoding.num_features, rank, np.float32().itemsize
    )

    warnings = list(
        oddities.in_training(data, unfitted.encoding, not unfitted.likelihood.has_classes, time=unfitted.about.time)
    )
    if kind is Kind.POOL and data.role == "exposure":
        warnings.append(
            f"With no group column, these {len(data):,} counts are taken as one pool, in which nothing differs between "
            "rows but their inputs. If each row is a study, add a column that names it, and give that as the groups "
            "(--group COL)."
        )
    if num_groups < len(data) and not _varies_within(data.target, _first_rows(codes)):
        if "log_scale" in unfitted.likelihood.parameters():
            raise InputError(
                f"The target {data.target.name!r} is constant within every group, so a group has no noise to learn. "
                "Keep one row for each group, and fit those."
            )
        warnings.append(
            "The target is constant within every group, so one row of a new group all but settles its others."
        )
    return Plan(data, unfitted, kind, codes, varying, warnings, may_warp=_may_warp(data, unfitted, spec))
