"""How often a prior's 90% interval covers a new group, from 3 to 100 earlier ones of unequal sizes.

Each set's mean is drawn from the hyperprior. So is its spread, or else that is fixed at 0.5.
"""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.studies import display
from jgprior.estimators import learn_prior


def one_set(count: int, spread: str, seed: int) -> display.Row:
    rng = np.random.default_rng([count, spread == "fixed", seed])
    effects = rng.normal(rng.normal(0, 2), 0.5 if spread == "fixed" else abs(rng.normal()), count + 1)
    sizes = np.round(4 * 25 ** rng.random(count))
    studies = pd.DataFrame({"se": sizes**-0.5})
    estimates = rng.normal(effects[1:], studies.se)
    with warnings.catch_warnings(action="ignore"):  # a set counts whether or not it was flagged
        prior = learn_prior(studies, estimates, stderr="se", center_scale=2, spread_scale=1, random_state=seed)
    interval = prior.summary(0.9, of="new group").loc["intercept"]
    is_covered = interval.lower < effects[0] < interval.upper
    return {"spread": spread, "groups": count, "covered": float(is_covered), "converged": float(prior.converged)}


def run(quick: bool = False) -> Iterator[display.Row]:
    full = [3, 10, 25, 100], ["drawn", "fixed"], range(1000)
    return itertools.starmap(one_set, itertools.product(*(([3], ["drawn"], range(40)) if quick else full)))


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    return display.table(results, ["spread", "groups"], ["covered", "converged"])


def draw(results: pd.DataFrame) -> Figure:
    figure, axes = display.panels(1, 1)
    display.lines(axes.item(), results, "groups", "covered", "spread")
    axes.item().legend(title="spread")
    return figure
