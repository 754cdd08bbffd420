"""A curve of a trial's success, and one step of refitting and drawing."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import jgprior as jg
from jgprior.decisions import TwoArmTrial
from jgprior.estimators import Regressor, learn_prior


def _milliseconds(call: Callable[[int], Any], count: int) -> float:
    times = []
    for index in range(count + 1):
        began = time.perf_counter()
        call(index)
        times.append(time.perf_counter() - began)
    return 1e3 * float(np.median(times[1:]))


def _curves() -> None:
    placebo = learn_prior(
        pd.DataFrame({"n": [107, 44, 51, 39, 139, 20, 78, 35]}), [23, 12, 19, 9, 39, 6, 9, 10], trials="n"
    )
    errors = pd.DataFrame({"se": 88 / np.sqrt([74, 166, 328, 20, 25, 58])})
    crohn = learn_prior(errors, [-51.0, -49, -36, -47, -90, -54], stderr="se")
    rates, means = np.linspace(0.01, 0.7, 100), np.linspace(-150, 50, 100)
    cases = {
        "binomial, 6 and 24": (TwoArmTrial(placebo, (6, 24)), rates, 0.25),
        "binomial, 300 and 600": (TwoArmTrial(placebo, (300, 600)), rates, 0.05),
        "normal, 20 and 40": (TwoArmTrial(crohn, (20, 40), sigma=88), means, 50),
        "Poisson, 50 and 100": (TwoArmTrial(stats.gamma(20, scale=0.02), (50, 100)), rates, 0.2),
    }
    for name, (trial, control, effect) in cases.items():
        curve = lambda _, trial=trial, control=control, effect=effect: trial.success(control, control + effect)
        print(f"100 points, {name}: {_milliseconds(curve, 5):.0f} ms", flush=True)


def _steps(flexible: bool) -> None:
    data = jg.data.load("chick_weight")
    x, y, is_new = data.features, data.target, data.groups == "1"
    prior = learn_prior(x[~is_new], y[~is_new], data.groups[~is_new], flexible=flexible, likelihood="normal")
    x, y = x[is_new], y[is_new]
    step = lambda index: Regressor(prior).fit(x[: 1 + index % 10], y[: 1 + index % 10]).sample_y(x)
    print(
        f"a step under {'a flexible' if flexible else 'a linear'} prior: {_milliseconds(step, 50):.1f} ms", flush=True
    )


def main(quick: bool = False) -> None:
    warnings.simplefilter("ignore")
    _curves()
    for flexible in [False] if quick else [False, True]:
        _steps(flexible)
