"""How often a prior from few groups covers a new one. Each set's mean and spread are drawn from the hyperprior."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.studies import display
from jgprior.estimators import learn_prior


def run(quick: bool = False) -> Iterator[display.Row]:
    rng = np.random.default_rng(0)
    for count in [3] if quick else [3, 5, 10]:
        for seed in range(60 if quick else 1000):
            effects = rng.normal(rng.normal(0, 2), abs(rng.normal()), count + 1)
            studies = pd.DataFrame({"se": rng.uniform(0.1, 0.5, count)})
            scales = {"center_scale": 2, "spread_scale": 1, "num_draws": 1000, "random_state": seed}
            with warnings.catch_warnings(action="ignore"):  # a set counts whether or not its chains were flagged
                prior = learn_prior(studies, rng.normal(effects[1:], studies.se), stderr="se", **scales)
            found = prior.summary(0.9).loc["intercept"]
            yield {"groups": count, "covered": float(found.lower < effects[0] < found.upper)}


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["groups"], ["covered"])


def draw(results: pd.DataFrame) -> Figure:
    figure, axes = display.panels(1, 1)
    display.dots(axes.item(), results, "covered", "groups")
    return figure
