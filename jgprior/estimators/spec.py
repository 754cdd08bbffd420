"""What is asked of a grouped model, from Python or from a config; and what does not combine."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from jgprior import _defaults
from jgprior._core.checks import check_counts, check_range
from jgprior.data.cells import tidy
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError, suggest
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.curves import CurveSpec
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.models.likelihoods import Likelihood

_CURVE_CENTER_SCALE = 5.0
Network = Literal["default"] | Callable[..., Any] | None
Varying = str | Sequence[str] | Mapping[str, Sequence[str]]


class Option(enum.Enum):
    """Each as a message names it."""

    FACTORS = "several factors in `by`"
    CURVE = "a curve"
    FLEXIBLE = "a flexible mean"
    TIME = "`time`"
    WARP = "a warp"
    TILT = "a tilt"
    SCALES = "center_scale or spread_scale"
    ML = "maximum likelihood"
    HELD = "a prior that is held fixed"
    METHOD = "a method of your choice"
    PAC_BAYES = "a PAC-Bayes certificate"
    HOLD_OUT = "a hold-out certificate"


_ONE_FACTOR = "It takes one factor. Keep the main one, and use the others as inputs."
_ITS_SOLVER = (
    "Such a prior has a solver of its own. Leave out `method` and the keys of model, prior and inference, or learn a "
    "linear prior."
)
_HOLD_OUT = "PAC-Bayes needs a linear prior. Use the method hold_out."
REFUSED: Mapping[tuple[Option, Option], str] = {
    (Option.FLEXIBLE, Option.FACTORS): _ONE_FACTOR,
    (Option.TIME, Option.FACTORS): _ONE_FACTOR,
    (Option.HELD, Option.FACTORS): _ONE_FACTOR,
    (Option.CURVE, Option.FACTORS): "It takes one factor. Use the others as its covariates.",
    (Option.CURVE, Option.FLEXIBLE): "A curve is the whole of the mean. Leave out one of them.",
    (Option.CURVE, Option.WARP): "Use the likelihood lognormal or gamma instead.",
    (Option.CURVE, Option.SCALES): "A curve sets the hyperprior's scales itself. Leave them out.",
    (Option.CURVE, Option.TILT): "Leave out tilt_weight.",
    (Option.TIME, Option.TILT): "Leave out tilt_weight.",
    (Option.WARP, Option.TILT): "Leave out tilt_weight.",
    (Option.FLEXIBLE, Option.ML): "Leave out one of them.",
    **{(option, Option.METHOD): _ITS_SOLVER for option in (Option.CURVE, Option.FLEXIBLE, Option.TIME, Option.WARP)},
    **{(option, Option.PAC_BAYES): _HOLD_OUT for option in (Option.FLEXIBLE, Option.TIME, Option.WARP)},
    (Option.CURVE, Option.PAC_BAYES): "A certificate is for a linear model or a network. Use another prior.",
    (Option.CURVE, Option.HOLD_OUT): "A certificate is for a linear model or a network. Use another prior.",
}
"""Every pair that does not combine, with what to do instead."""


def check_options(*options: Collection[Option]) -> None:
    chosen = set(itertools.chain(*options))
    for (first, second), remedy in REFUSED.items():
        if {first, second} <= chosen:
            raise InputError(f"{first.value[0].upper()}{first.value[1:]} cannot go with {second.value}. {remedy}")


def network_of(flexible: Any) -> Network:
    if callable(flexible):
        return flexible
    if np.ndim(flexible) or flexible not in (None, False, True, "default"):
        raise InputError(f"`flexible` must be True, False or a network of your own, but got {flexible!r:.60}.")
    return "default" if flexible else None


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The arguments of `learn_prior` and of the grouped estimators."""

    by: tuple[str, ...] = ()
    """The factors of a model of all groups."""
    is_ml: bool = False
    likelihood: str = "auto"
    n: int = _defaults.Learn.task_rows
    network: Network = None
    varying: Varying = "auto"
    center_scale: float | None = None
    spread_scale: float | None = None
    vague: float = 0.0
    tilt_weight: float | str | None = None
    num_steps: int | None = None
    num_draws: int | None = None
    levels: Sequence[str] = ()
    seed: int = 0
    curve: CurveSpec | None = None
    time: str | int | None = None
    time_origin: str = clock.ORIGINS[0]
    warp: bool | str = "auto"

    def __post_init__(self) -> None:
        optional = {"num_steps": self.num_steps, "num_draws": self.num_draws}
        check_counts(n=self.n, **{name: count for name, count in optional.items() if count is not None})
        check_range("vague", self.vague, 0, 0.99)
        for name, scale in {"center_scale": self.center_scale, "spread_scale": self.spread_scale}.items():
            if scale is not None:
                check_range(name, scale, open_ends=True)
        if isinstance(self.tilt_weight, str) and self.tilt_weight != "search":
            raise InputError(f"`tilt_weight` must be a number or 'search', but got {self.tilt_weight!r}.")
        check_range("tilt_weight", self.tilt_weights)
        if not isinstance(self.time, str | int | np.integer | None) or isinstance(self.time, bool):
            raise InputError(f"`time` must name a column of X, but got {self.time!r:.60}.")
        if not isinstance(self.time_origin, str) or self.time_origin not in clock.ORIGINS:
            raise InputError(f"`time_origin` must be 'calendar' or 'first', but got {self.time_origin!r:.60}.")
        if self.time is None and self.time_origin != Spec.time_origin:
            raise InputError("`time_origin` says where the time counts from, so name its column too, with `time`.")
        if not (isinstance(self.warp, bool) or is_auto(self.warp)):
            raise InputError(f"`warp` must be 'auto', True or False, but got {self.warp!r:.60}.")
        check_options(self.options)

    @property
    def options(self) -> set[Option]:
        chosen = {
            Option.CURVE: self.curve is not None,
            Option.FLEXIBLE: self.network is not None,
            Option.TIME: self.time is not None,
            Option.WARP: self.warp is True,
            Option.TILT: bool(self.tilt_weight),
            Option.SCALES: self.has_scales,
            Option.ML: self.is_ml,
        }
        return {option for option, is_chosen in chosen.items() if is_chosen}

    @property
    def has_scales(self) -> bool:
        return self.center_scale is not None or self.spread_scale is not None

    @property
    def tilt_weights(self) -> tuple[float, ...]:
        return _defaults.Learn.tilt_weights if isinstance(self.tilt_weight, str) else (self.tilt_weight or 0.0,)

    def hyperprior(self, likelihood: Likelihood, encoding: Encoding, intercept: float) -> Hyperprior:
        """For the encoded rows. A scale that is given is in the target's units, and is that of a plain normal."""
        if self.curve:
            return Hyperprior(center_scale=_CURVE_CENTER_SCALE)
        hyperprior, target = Hyperprior.default(likelihood, intercept), encoding.target
        if self.center_scale is not None:
            scale, centre = self.center_scale / target.scale, -target.mean / target.scale
            hyperprior = hyperprior._replace(centre=centre, center_scale=scale, slope_scale=scale, slope_freedom=np.inf)
        if self.spread_scale is not None:
            scale = self.spread_scale / target.scale
            hyperprior = hyperprior._replace(spread_scale=scale, slope_spread_scale=scale, slope_spread_freedom=np.inf)
        return hyperprior


def named_slopes(varying: Varying, encoding: Encoding) -> tuple[str, ...] | None:
    """One factor's columns, or None if they are left to the rows."""
    if is_auto(varying):
        return None
    listed = [varying] if isinstance(varying, str) else varying
    if not isinstance(listed, Sequence | np.ndarray | pd.Index):
        raise InputError(f"`varying` must be 'auto' or a list of columns, but got {varying!r:.60}.")
    known = encoding.by_name
    names = [f"x{name}" if f"x{name}" in known and str(name) not in known else tidy(str(name)) for name in listed]
    for name in names:
        if name not in known:
            raise InputError(
                f"`varying` names {name!r}, which is not an input. The intercept always varies. {suggest(name, known)}"
            )
    return tuple(name for name in known if name in names)
