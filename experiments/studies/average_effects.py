"""Whether the default estimates the average treatment effect where noise goes with the outcome.

Each trial has 60 subjects an arm, with 5 rows each. The rival is the same model by maximum likelihood, as in lme4.

| design | the treated arm |
| --- | --- |
| responders | 30% improve by 10, and have 2.5 times the noise |
| skewed | has the same mean, of far more skewed amounts; noise is 30% of a subject's own level |
| rising | is 5 higher; a subject's noise grows exponentially with their level |
"""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.studies import display
from jgprior.estimators import GroupedRegressor

TRUTHS = {"responders": -3.0, "skewed": 0.0, "rising": 5.0}
_SUBJECTS, _ROWS = 120, 5


def trial(design: str, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng, arm = np.random.default_rng([list(TRUTHS).index(design), seed]), np.arange(_SUBJECTS) % 2
    if design == "responders":
        responds = arm * (rng.random(_SUBJECTS) < 0.3)
        levels, noise = rng.normal(-10 * responds, 2), np.where(responds, 5, 2)
    elif design == "skewed":
        sds = np.where(arm, 1, 0.3)
        levels = 10 * rng.lognormal(-(sds**2) / 2, sds)
        noise = 0.3 * levels
    else:
        levels = rng.normal(5 * arm, 4)
        noise = 2 * np.exp(levels / 6)
    subjects = np.arange(_SUBJECTS).repeat(_ROWS)
    return pd.DataFrame({"subject": subjects, "arm": arm[subjects]}), rng.normal(levels[subjects], noise[subjects])


def one_trial(design: str, prior: str, seed: int) -> display.Row:
    with warnings.catch_warnings(action="ignore"):  # a trial counts whether or not it was flagged
        model = GroupedRegressor("subject", prior=None if prior == "default" else prior).fit(*trial(design, seed))
    effect, truth = model.summary().loc["arm"], TRUTHS[design]
    figures = {"error": effect["mean"] - truth, "sd": effect.sd, "covered": float(effect.lower < truth < effect.upper)}
    return {"design": design, "prior": prior, **figures, "converged": float(model.converged_)}


def run(quick: bool = False) -> Iterator[display.Row]:
    return itertools.starmap(one_trial, itertools.product(TRUTHS, ["default", "ml"], range(4 if quick else 1000)))


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["design", "prior"], ["error", "sd", "covered", "converged"])


def draw(results: pd.DataFrame) -> Figure:
    figure, axes = display.panels(1, 1)
    display.lines(axes.item(), results, "design", "covered", "prior")
    axes.item().legend(title="prior")
    return figure
