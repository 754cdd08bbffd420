"""A trial of a treated arm against a control, each with its prior."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

from jgprior import _defaults
from jgprior._core.checks import as_numbers, check_numbers, check_range
from jgprior.decisions.arms import Arm, Posteriors, chance_above
from jgprior.decisions.beliefs import beliefs_of
from jgprior.decisions.outcomes import Outcome
from jgprior.decisions.rule import Rule
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import announce
from jgprior.estimators.results.terms import with_mass

MAX_SIZE = 100_000
"""Of the larger arm, in a search for the sample size."""
_SMALL_SIZES = 25
_PRIOR_LEVELS = (np.arange(1000) + 0.5) / 1000


class Sizes(NamedTuple):
    """In subjects, or in units of exposure."""

    control: float
    treated: float


class Analysis(NamedTuple):
    probability: float
    """That the treated arm is better by the margin."""
    success: bool
    summary: pd.DataFrame
    """The mean, sd, lower and upper of the control's value, the treated arm's, and their difference."""


def _checked_sizes(sizes: Any, outcome: Outcome) -> Sizes:
    if as_numbers("sizes", sizes).shape != (2,):
        raise InputError(f"`sizes` must be two numbers, the control's and the treated arm's, but got {sizes!r:.60}.")
    check_range("sizes", sizes)
    if outcome.name != "poisson" and any(size % 1 for size in sizes):
        raise InputError(f"`sizes` count subjects, so they must be whole numbers, but got {tuple(sizes)}.")
    return Sizes(*sizes)


def _summary(outcome: Outcome, control: Posteriors, treated: Posteriors, mass: float) -> pd.DataFrame:
    levels, rows = [(1 - mass) / 2, (1 + mass) / 2], {}
    for name, arm in {"control": control, "treated": treated}.items():
        values, masses = outcome.value(arm.middles[0]), arm.masses[0]
        mean = masses @ values
        rows[name] = [mean, np.sqrt(masses @ (values - mean) ** 2), *outcome.value(arm.quantiles(levels)[0])]
    mean, sd = rows["treated"][0] - rows["control"][0], np.hypot(rows["treated"][1], rows["control"][1])
    reach = 2 * sd / np.sqrt(levels[0])  # twice what Chebyshev's inequality allows
    excess = lambda margin, level: 1 - chance_above(outcome, control, treated, margin)[0] - level
    ends = [optimize.brentq(excess, mean - reach, mean + reach, (level,), xtol=1e-8 * sd) for level in levels]
    rows["difference"] = [mean, sd, *ends]
    return with_mass(pd.DataFrame.from_dict(rows, "index", columns=["mean", "sd", "lower", "upper"]), mass)


@dataclasses.dataclass(frozen=True, eq=False)
class TwoArmTrial:
    """It succeeds if the posterior probability that the treated arm is better by `margin` ends above `threshold`.

    Values and margins are rates or means, not on the link scale. Every chance is summed or integrated, not simulated.

    Args:
        control_prior, treated_prior: What `learn_prior` returns, its file, or a frozen SciPy distribution of the rate
            or mean. None is flat in the rate or mean.
        sizes: The control's and the treated arm's, in subjects or exposure. With a prior, the control's may be 0.
        margin: A negative one tests for non-inferiority.
        better: `"higher"` or `"lower"`.
        sigma: One subject's sd, for a normal outcome. A prior that was learned from subjects' rows has its own.
        likelihood: binomial, poisson or normal. `"auto"` is a learned prior's; normal if `sigma` is given; and else
            binomial for a SciPy prior within [0, 1], and Poisson for any other that is positive.
        at: The values of a learned prior's covariates.

    >>> from scipy import stats
    >>> trial = TwoArmTrial(stats.beta(11, 32), sizes=(6, 24))
    >>> trial.success(0.25, [0.25, 0.6]).round(2).tolist(), trial.analyse(1, 14).success
    ([0.02, 0.94], True)
    """

    control_prior: Any
    sizes: tuple[float, float]
    threshold: float = _defaults.Trial.threshold
    margin: float = _defaults.Trial.margin
    better: str = _defaults.Trial.better
    treated_prior: Any = None
    sigma: float | None = None
    _: dataclasses.KW_ONLY
    likelihood: str = "auto"
    at: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_numbers(threshold=self.threshold, margin=self.margin, sigma=1 if self.sigma is None else self.sigma)
        check_range("threshold", self.threshold, 0, 1, open_ends=True)
        if self.better not in ("higher", "lower"):
            raise InputError(f"`better` must be 'higher' or 'lower', but got {self.better!r:.60}.")
        low, high = self._rule(self.sizes).control.outcome.values
        if not abs(self.margin) < high - low:
            raise InputError(f"`margin` is a difference of rates or means, so it cannot be {self.margin:g}.")

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, so that it can be sent to another process."""
        return {name: value for name, value in vars(self).items() if name != "_beliefs"}

    @functools.cached_property
    def _beliefs(self) -> Any:
        return beliefs_of(self.control_prior, self.treated_prior, self.likelihood, self.sigma, self.at)

    @property
    def outcome(self) -> Outcome:
        return self._beliefs[0]

    @property
    def sign(self) -> int:
        """Of a difference that is better."""
        return 1 if self.better == "higher" else -1

    def _rule(self, sizes: Any) -> Rule:
        (outcome, control, treated), sizes = self._beliefs, _checked_sizes(sizes, self.outcome)
        if not sizes.treated or not (sizes.control or self.control_prior is not None):
            raise InputError(
                f"`sizes` must be above 0, but for a control arm that has a prior. They are {tuple(sizes)}."
            )
        arms = Arm(outcome, control, sizes.control), Arm(outcome, treated, sizes.treated)
        return Rule(*arms, self.threshold, self.margin, self.sign)

    def _values(self, control: Any, treated: Any) -> list[np.ndarray]:
        self.outcome.check_values("control", control)
        self.outcome.check_values("treated", treated)
        try:
            return list(np.broadcast_arrays(np.asarray(control, float), np.asarray(treated, float)))
        except ValueError:
            raise InputError(
                f"`control` has shape {np.shape(control)} and `treated` {np.shape(treated)}. Give them one shape, or "
                "make one a column to get a table."
            ) from None

    def success(self, control: Any, treated: Any) -> Any:
        """The chance of success at these true values, which broadcast: the type I error where they are equal."""
        control, treated = self._values(control, treated)
        if not control.size:
            return np.zeros(control.shape)
        return self._rule(self.sizes).success(control.ravel(), treated.ravel()).reshape(control.shape)[()]

    def control_values(self, levels: Any) -> np.ndarray:
        """Quantiles of the control's prior."""
        quantiles = self._beliefs[1].quantiles
        if quantiles is None:
            raise InputError("A flat prior on an unbounded value has no average. Give the control a proper prior.")
        return self.outcome.value(quantiles(np.asarray(levels, float)))

    def assurance(self, effect: Any) -> Any:
        """`success(c, c + effect)`, averaged over the control's prior. A rate that is out of range is clipped."""
        if not np.isfinite(as_numbers("effect", effect)).all():
            raise InputError(f"`effect` must be finite, but got {effect!r:.60}.")
        control = self.control_values(_PRIOR_LEVELS)
        treated = control + np.expand_dims(effect, -1)
        possible = np.clip(treated, *self.outcome.values)
        share = np.mean(possible != treated, axis=-1).max()
        note = (
            f"For {share:.0%} of the prior, that effect takes the treated rate out of range, so it is held at the end."
        )
        announce(([note] if share > 0.5 else []), ([note] if 0.01 < share <= 0.5 else []))
        return self.success(control, possible).mean(-1)

    def sample_size(self, control: float, treated: float, power: float = _defaults.Trial.power) -> Sizes:
        """The least whole sizes, in the ratio of `sizes`, at which `success` reaches `power`.

        The smaller arm's is rounded up. With counts, power rises in a sawtooth, so a slightly larger trial can fall
        short again. Every size up to 25 is tried; past those, it steps down from a crossing until 25 in a row fail.
        """
        check_numbers(power=power)
        check_range("power", power, 0, 1, open_ends=True)
        if np.ndim(control) or np.ndim(treated):
            raise InputError("`sample_size` takes one true value for each arm.")
        values = [value[None] for value in self._values(control, treated)]
        sizes_at = lambda size: Sizes(*(math.ceil(size * planned / max(self.sizes) - 1e-9) for planned in self.sizes))
        power_at = functools.cache(lambda size: self._rule(sizes_at(size)).success(*values)[0])
        advantage = self.sign * (treated - control)
        if advantage <= self.margin or math.isclose(advantage, self.margin):
            raise InputError(
                f"No size reaches a power of {power:g}: a treated value of {treated:g} is not {self.better} than "
                f"{control:g} by more than the margin, {self.margin:g}, so any success would be a type I error."
            )
        small = next((size for size in range(1, _SMALL_SIZES + 1) if power_at(size) >= power), None)
        if small:
            return sizes_at(small)
        short, enough = _SMALL_SIZES, 2 * _SMALL_SIZES
        while power_at(enough) < power:
            if enough == MAX_SIZE:
                raise InputError(
                    f"No size up to {MAX_SIZE:,} reaches a power of {power:g}; there it is {power_at(enough):.3f}. Ask "
                    "for less power, or plan for a larger effect."
                )
            short, enough = enough, min(2 * enough, MAX_SIZE)
        while enough - short > 1:
            middle = (short + enough) // 2
            short, enough = (short, middle) if power_at(middle) >= power else (middle, enough)
        while short > max(enough - _SMALL_SIZES, _SMALL_SIZES):
            short, enough = short - 1, short if power_at(short) >= power else enough
        return sizes_at(enough)

    def analyse(
        self, control_result: Any, treated_result: Any, *, sizes: Any = None, mass: float = _defaults.MASS
    ) -> Analysis:
        """Of the finished trial. A result is the arm's count of events, or its mean.

        Args:
            sizes: Those that were enrolled, if not as planned. An empty control arm's result is 0.
        """
        check_numbers(mass=mass)
        check_range("mass", mass, 0, 1, open_ends=True)
        rule = self._rule(self.sizes if sizes is None else sizes)
        self.outcome.check_result("control_result", control_result, rule.control.size)
        self.outcome.check_result("treated_result", treated_result, rule.treated.size)
        control = rule.control.posteriors(np.array([control_result], float))
        treated = rule.treated.posteriors(np.array([treated_result], float))
        probability = float(rule.probability(control, treated)[0])
        return Analysis(probability, bool(rule.is_met(probability)), _summary(self.outcome, control, treated, mass))
