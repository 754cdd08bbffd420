"""A curve of a trial's success, and one step of refitting and drawing."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import jgprior as jg
from experiments.benchmarks.common import Row, median_time
from jgprior.decisions import TwoArmTrial
from jgprior.estimators import Regressor, learn_prior


def _curves(quick: bool) -> Iterator[Row]:
    placebo = learn_prior(
        pd.DataFrame({"n": [107, 44, 51, 39, 139, 20, 78, 35]}), [23, 12, 19, 9, 39, 6, 9, 10], trials="n"
    )
    errors = pd.DataFrame({"se": 88 / np.sqrt([74, 166, 328, 20, 25, 58])})
    crohn = learn_prior(errors, [-51.0, -49, -36, -47, -90, -54], stderr="se")
    rates, means = np.linspace(0.01, 0.7, 100), np.linspace(-150, 50, 100)
    cases = {
        "binomial, with arms of 6 and 24": (TwoArmTrial(placebo, (6, 24)), rates, 0.25),
        "binomial, 300 and 600": (TwoArmTrial(placebo, (300, 600)), rates, 0.05),
        "normal, 20 and 40": (TwoArmTrial(crohn, (20, 40), sigma=88), means, 50),
        "Poisson, 50 and 100": (TwoArmTrial(stats.gamma(20, scale=0.02), (50, 100)), rates, 0.2),
    }
    for index, (name, (trial, control, effect)) in enumerate(cases.items()):
        timing = median_time(functools.partial(trial.success, control, control + effect), 1 if quick else 5)
        yield Row(name if index else f"a trial's success at 100 true values, {name}", timing)


def _step(flexible: bool, repeats: int) -> Row:
    data = jg.data.load("chick_weight")
    x, y, is_new = data.features, data.target, data.groups == "1"
    prior = learn_prior(x[~is_new], y[~is_new], data.groups[~is_new], flexible=flexible, likelihood="normal")
    x, y = x[is_new], y[is_new]
    sizes = itertools.cycle(range(1, 11))

    def step() -> Any:
        size = next(sizes)
        return Regressor(prior).fit(x[:size], y[:size]).sample_y(x)

    kind = "flexible" if flexible else "linear"
    return Row(f"refitting a group and drawing once, under a {kind} prior", median_time(step, repeats))


def measure(quick: bool) -> Iterator[Row]:
    yield from _curves(quick)
    for flexible in [False] if quick else [False, True]:
        yield _step(flexible, 2 if quick else 50)
