"""What borrowing gains and costs: one design under a prior, its robust form, and no prior."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from jgprior import _defaults
from jgprior.decisions.trial import TwoArmTrial
from jgprior.errors import InputError

VAGUE = 0.2
"""The weight that is tried, if the prior has no vague component of its own."""
_POINTS = 101


class Comparison(NamedTuple):
    effect: float
    trials: dict[str, TwoArmTrial]
    curves: pd.DataFrame
    """With the columns prior, control, type_1_error and power. There is no power where the effect is impossible."""


def _variants(trial: TwoArmTrial) -> dict[str, TwoArmTrial]:
    prior = trial.control_prior
    learned, robust = prior.without_vague_component(), prior.with_vague_component(prior.record.vague or VAGUE)
    trials = {
        "learned": dataclasses.replace(trial, control_prior=learned),
        f"with {robust.record.vague:.0%} vague": dataclasses.replace(trial, control_prior=robust),
    }
    if trial.sizes[0]:
        name, sigma = trial.outcome.name, getattr(trial.outcome, "sigma", None)
        trials["flat"] = dataclasses.replace(trial, control_prior=None, at=None, likelihood=name, sigma=sigma)
    return trials


def _control_values(learned: TwoArmTrial) -> np.ndarray:
    """Well past the prior, since a conflict with it is where borrowing costs."""
    low, high = learned.control_values([0.01, 0.99])
    outcome, size, reach = learned.outcome, learned.sizes[0], (high - low) / 2
    if size:
        error = outcome.results((low + high) / 2, size).std() / (size if outcome.is_count else 1)
        reach = max(reach, 2 * error)
    return np.linspace(max(low - reach, outcome.values[0]), min(high + reach, outcome.values[1]), _POINTS)


def _chances(trial: TwoArmTrial, control: np.ndarray, differences: np.ndarray) -> np.ndarray:
    treated = control + differences[:, None]
    possible = np.clip(treated, *trial.outcome.values)
    return np.where(possible == treated, trial.success(control, possible), np.nan)


def _detectable_effect(trial: TwoArmTrial, width: float) -> float:
    """To two digits: the least with the usual power at the prior's median, or else the greatest that is possible."""
    effects = trial.sign * (trial.margin + width * np.geomspace(1e-3, 10, 400))
    effects = np.array([float(f"{effect:.2g}") for effect in effects])
    chances = _chances(trial, trial.control_values([0.5]), effects)[:, 0]
    if np.isnan(chances).all():
        raise InputError("At the prior's median, no rate is better by that margin. Give a smaller one.")
    return effects[np.nanargmax(np.minimum(chances, _defaults.Trial.power))]


def compare(trial: TwoArmTrial, effect: float | None) -> Comparison:
    """The control's prior is a learned one. `effect` is the true treated value less the control's."""
    trials = _variants(trial)
    control = _control_values(trials["learned"])
    effect = _detectable_effect(trial, np.ptp(control)) if effect is None else effect
    low, high = trial.outcome.values
    if not (trial.sign * effect > trial.margin and abs(effect) < high - low):
        raise InputError(
            f"The effect is the treated value less the control's. With {trial.better} values better by a margin of "
            f"{trial.margin:g}, {effect:g} is no possible benefit."
        )
    curves = []
    for name, each in trials.items():
        errors, powers = _chances(each, control, np.array([trial.sign * trial.margin, effect]))
        curves.append(pd.DataFrame({"prior": name, "control": control, "type_1_error": errors, "power": powers}))
    return Comparison(float(effect), trials, pd.concat(curves, ignore_index=True))
