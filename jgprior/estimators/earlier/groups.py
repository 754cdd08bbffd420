"""What the groups of an earlier table are, and all that can be checked before a prior is learned from it."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jgprior import _defaults
from jgprior._core.checks import check_counts, check_range
from jgprior.data import oddities
from jgprior.data.cells import tidy
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError, suggest
from jgprior.estimators.earlier.curves import under_curve
from jgprior.estimators.fits.fitting import prepared
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.curves import CurveRequest
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.chunks import check_memory
from jgprior.grouped.coordinates import rank_of
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.model import has_noise
from jgprior.inference.linear import count_own

MAX_PARAMETERS = 1000
_MAX_STUDIES_OF_COUNTS = 50
_CURVE_CENTER_SCALE = 5.0


class Kind(enum.Enum):
    GROUPS = enum.auto()
    STUDIES = enum.auto()
    """Each row sums up one group."""
    POOL = enum.auto()
    """The rows are like the next ones, and are dealt into blocks only to be held out."""


def network_of(flexible: Any) -> Any:
    if callable(flexible):
        return flexible
    if np.ndim(flexible) or flexible not in (None, False, True, "default"):
        raise InputError(f"`flexible` must be True, False or a network of your own, but got {flexible!r:.60}.")
    return "default" if flexible else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The choices of `learn_prior`."""

    likelihood: str = "auto"
    n: int = _defaults.Learn.task_rows
    network: Any = None
    """None for a linear prior, `"default"`, or the user's own."""
    varying: Any = "auto"
    """`"auto"`, or the names of columns."""
    center_scale: float | None = None
    spread_scale: float | None = None
    vague: float = 0.0
    tilt_weight: float | Literal["search"] | None = None
    num_steps: int | None = None
    num_draws: int | None = None
    levels: Sequence[str] = ()
    seed: int = 0
    curve: CurveRequest | None = None
    time: Any = None
    time_origin: str = clock.ORIGINS[0]
    warp: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        counts: Any = {"n": self.n, "num_steps": self.num_steps, "num_draws": self.num_draws}
        check_counts(**{name: count for name, count in counts.items() if count is not None or name == "n"})
        check_range("vague", self.vague, 0, 0.99)
        for name in ("center_scale", "spread_scale"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), open_ends=True)
        if isinstance(self.tilt_weight, str) and self.tilt_weight != "search":
            raise InputError(f"`tilt_weight` must be a number or 'search', but got {self.tilt_weight!r}.")
        check_range("tilt_weight", self.tilt_weights)
        if self.curve and (self.network is not None or self.tilt_weight or self.has_scales):
            raise InputError(
                "A curve is the whole of the mean, and sets the hyperprior's scales itself. Leave out flexible, "
                "tilt_weight, center_scale and spread_scale."
            )
        self._check_time_and_warp()

    def _check_time_and_warp(self) -> None:
        if not isinstance(self.time, str | int | np.integer | None) or isinstance(self.time, bool):
            raise InputError(f"`time` must name a column of X, but got {self.time!r:.60}.")
        if not isinstance(self.time_origin, str) or self.time_origin not in clock.ORIGINS:
            raise InputError(f"`time_origin` must be 'calendar' or 'first', but got {self.time_origin!r:.60}.")
        if self.time is None and self.time_origin != Request.time_origin:
            raise InputError("`time_origin` says where the time counts from, so name its column too, with `time`.")
        if self.time is not None and (self.curve or self.tilt_weight):
            raise InputError("`time` cannot go with a curve of your own, nor with a tilt. Leave out one of them.")
        if not isinstance(self.warp, bool | str) or self.warp not in ("auto", True, False):
            raise InputError(f"`warp` must be 'auto', True or False, but got {self.warp!r:.60}.")
        if self.warp is True and (self.network is None or self.tilt_weight):
            raise InputError(
                "A warp is learned by a flexible prior with no tilt. Set flexible=True; or, for a linear model of "
                "positive amounts, use the likelihood lognormal or gamma."
            )

    @property
    def has_scales(self) -> bool:
        return self.center_scale is not None or self.spread_scale is not None

    @property
    def tilt_weights(self) -> tuple[float, ...]:
        return _defaults.Learn.tilt_weights if isinstance(self.tilt_weight, str) else (self.tilt_weight or 0.0,)

    def hyperprior(self, blank: Fitted, intercept: float) -> Hyperprior:
        """For the encoded rows. A scale that is given is in the target's units, and is that of a plain normal."""
        if self.curve:
            return Hyperprior(center_scale=_CURVE_CENTER_SCALE)
        hyperprior, target = Hyperprior.default(blank.likelihood, intercept), blank.encoding.target
        if self.center_scale is not None:
            scale, centre = self.center_scale / target.scale, -target.mean / target.scale
            hyperprior = hyperprior._replace(centre=centre, center_scale=scale, slope_scale=scale, slope_freedom=np.inf)
        if self.spread_scale is not None:
            scale = self.spread_scale / target.scale
            hyperprior = hyperprior._replace(spread_scale=scale, slope_spread_scale=scale, slope_spread_freedom=np.inf)
        return hyperprior

    def named_slopes(self, blank: Fitted) -> tuple[str, ...] | None:
        """The columns in `varying`, or None if they are left to the rows."""
        if isinstance(self.varying, str) and self.varying == "auto":
            return None
        if not isinstance(
            names := [self.varying] if isinstance(self.varying, str) else self.varying, Sequence | np.ndarray | pd.Index
        ):
            raise InputError(f"`varying` must be 'auto' or a list of columns, but got {self.varying!r:.60}.")
        known = blank.encoding.by_name
        names = [f"x{name}" if f"x{name}" in known and str(name) not in known else tidy(str(name)) for name in names]
        if unknown := [name for name in names if name not in known]:
            raise InputError(
                f"`varying` names {unknown[0]!r}, which is not an input. The intercept always varies. "
                f"{suggest(unknown[0], known)}"
            )
        return tuple(name for name in known if name in names)


class Plan(NamedTuple):
    data: Dataset
    """The rows that have weight."""
    blank: Fitted
    kind: Kind
    codes: np.ndarray
    """A number for each row's group."""
    varying: tuple[str, ...]
    warnings: list[str]
    labels: Sequence[str] | None = None
    """Of each code, unless the data's groups are the labels."""
    may_warp: bool = False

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


def _codes(data: Dataset, kind: Kind, request: Request) -> np.ndarray:
    if kind is Kind.STUDIES:
        # By their values, so that the order of the rows changes nothing.
        return np.argsort(np.lexsort((data.column if data.role else np.zeros(len(data)), _as_numbers(data.target))))
    if kind is Kind.POOL:
        count = max(len(data) // max(2 * request.n, 32), 4)
        if len(data) < 2 * count:
            raise InputError(f"A pool of {len(data)} rows is too small to learn a prior from. Use at least 8.")
        return np.random.default_rng(request.seed).permutation(len(data)) % count
    codes = np.unique(np.asarray(data.groups), return_inverse=True)[1]
    if (count := codes.max() + 1) < 2 and not request.has_scales:
        raise InputError(
            "Learning from related tasks needs at least two groups. For one pool, leave out the group column."
        )
    if count == len(data) and data.role in (None, "event") and data.total_weight <= len(data):
        raise InputError(
            "Every row is a group of its own, so the spread between groups cannot be told from the noise. Check the "
            "group column; or, if each row sums up a study, name its trials, exposure or stderr."
        )
    return codes


def _as_numbers(values: Any) -> np.ndarray:
    is_category = isinstance(values.dtype, pd.CategoricalDtype)
    return pd.Categorical(values).codes if is_category else np.nan_to_num(np.asarray(values), nan=np.inf)


def _varies_within(values: Any, leaders: np.ndarray) -> bool:
    """`leaders` has, for each row, one row of its group."""
    numbers = _as_numbers(values)
    return not np.isclose(numbers, numbers[leaders], rtol=1e-12, atol=0).all()


def _leaders(codes: np.ndarray) -> np.ndarray:
    leaders = np.zeros(codes.max() + 1, int)
    leaders[codes] = np.arange(len(codes))
    return leaders[codes]


def varying_columns(data: Dataset, blank: Fitted, codes: np.ndarray, request: Request) -> tuple[str, ...]:
    """Those that the request names, or else all that vary within a group. Under a curve they are its parameters."""
    if request.curve:
        return request.curve.varying(request.varying)
    if (named := request.named_slopes(blank)) is not None:
        return named
    leaders = _leaders(codes)
    return tuple(name for name in blank.encoding.by_name if _varies_within(data.arrays[name], leaders))


def _over_time(data: Dataset, blank: Fitted, kind: Kind, codes: np.ndarray, request: Request) -> tuple[Dataset, Fitted]:
    if kind is not Kind.GROUPS:
        raise InputError("`time` orders the rows within groups. Name their column too, with `groups` or --group.")
    name, origins = clock.time_column(request.time, blank.encoding), None
    clock.check_times(data, name)
    if not _varies_within(data.arrays[name], _leaders(codes)):
        raise InputError(
            f"The time {name!r} is the same in all the rows of each group. Name a column that orders them."
        )
    if request.time_origin == "first":
        origins = clock.first_times(data, name, codes)
        data = clock.counted_from(data, name, origins[codes])
        blank = prepared(data, request.likelihood, None, request.levels)[1]
        blank = blank.but(encoding=clock.as_relative(blank.encoding, name))
    return data, blank.but(
        about=blank.about.but(time=name, origins=None if origins is None else tuple(origins.tolist()))
    )


def _may_warp(data: Dataset, blank: Fitted, request: Request) -> bool:
    is_plain = blank.likelihood.is_normal and has_noise(blank.likelihood)
    if request.warp is True and not is_plain:
        raise InputError(
            "A warp is for normal noise of an unknown size. Leave out `warp`, or the likelihood's keywords."
        )
    if request.warp is True and (is_low := data.target.to_numpy() <= 0).any():
        raise InputError(
            f"A warp is for amounts above 0, but {data.target.name!r} is {data.target.iloc[is_low.argmax()]:g} in "
            f"{data.place(is_low.argmax())}. Leave out `warp`."
        )
    return bool(
        request.warp and request.network is not None and not request.tilt_weight and is_plain and data.target.min() > 0
    )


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


def planned(data: Dataset, request: Request, *, has_checked_groups: bool = False) -> Plan:
    """With `has_checked_groups`, the data's groups are codes already."""
    data = data if has_checked_groups else _without_labels(data)
    data, blank, _ = prepared(data, request.likelihood, None, request.levels)
    kind = _kind_of(data, request.has_scales)
    if request.curve:
        if kind is Kind.POOL:
            raise InputError("A curve's prior is learned from groups. Name their column, with `groups` or --group.")
        data, blank = under_curve(data, blank, request.curve)
    codes = np.asarray(data.groups) if has_checked_groups else _codes(data, kind, request)
    if request.time is not None:
        data, blank = _over_time(data, blank, kind, codes, request)
    if kind is not Kind.POOL:
        blank = blank.but(encoding=blank.encoding.within_groups(data, codes))
    num_groups, (outputs, own) = codes.max() + 1, count_own(blank.likelihood)
    if (size := outputs * (1 + blank.encoding.num_features) + own) > MAX_PARAMETERS:
        raise InputError(
            f"A prior is limited to {MAX_PARAMETERS:,} coefficients, not {size:,}. Drop columns with many categories, "
            "or set learn.family=diagonal."
        )
    if request.network is not None and not codes.any():
        raise InputError("A flexible prior needs at least two groups, so that one can be held out.")
    if kind is Kind.POOL and request.named_slopes(blank):
        raise InputError("`varying` names slopes that differ between groups, but the rows have none. Name the groups.")
    varying = () if kind is Kind.POOL else varying_columns(data, blank, codes, request)
    num_varying = outputs * (1 + int(blank.encoding.features_of(varying).sum()))
    rank = rank_of(num_varying, num_groups)
    check_memory(blank.likelihood, np.bincount(codes), 1 + blank.encoding.num_features, rank, np.float32().itemsize)

    warnings = list(oddities.in_training(data, blank.encoding, not blank.likelihood.has_classes, time=blank.about.time))
    if kind is Kind.POOL and data.role == "exposure":
        warnings.append(
            f"With no group column, these {len(data):,} counts are taken as one pool, in which nothing differs between "
            "rows but their inputs. If each row is a study, add a column that names it, and give that as the groups "
            "(--group COL)."
        )
    if num_groups < len(data) and not _varies_within(data.target, _leaders(codes)):
        if "log_scale" in blank.likelihood.parameters():
            raise InputError(
                f"The target {data.target.name!r} is constant within every group, so a group has no noise to learn. "
                "Keep one row for each group, and fit those."
            )
        warnings.append(
            "The target is constant within every group, so one row of a new group all but settles its others."
        )
    return Plan(data, blank, kind, codes, varying, warnings, may_warp=_may_warp(data, blank, request))
