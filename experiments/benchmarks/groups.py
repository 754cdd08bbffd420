"""`estimators.learn_prior` on real tables with nothing compiled, and on simulated groups of 100 rows."""

import warnings

import numpy as np

from experiments.benchmarks.common import timed
from experiments.grouped.ours import new_groups
from experiments.grouped.tables import TABLES, split
from jgprior.estimators import learn_prior


def main(quick: bool = False) -> None:
    warnings.simplefilter("ignore")
    for name in ["milk"] if quick else ["london_exam", "guns", "verbagg", "churn"]:
        rows = split(name, 0)
        for flexible in [False] if quick else [False, True]:
            with timed() as timing:
                prior = learn_prior(
                    rows.x.iloc[rows.old], rows.y[rows.old], rows.groups[rows.old], TABLES[name].n, flexible
                )
            milliseconds = new_groups(rows, prior).milliseconds[1:].median()
            print(f"{name:12} flexible={flexible!s:5} {timing}; a new group {milliseconds:.0f} ms", flush=True)
    rng = np.random.default_rng(0)
    for count in [] if quick else [100, 1000, 10_000]:
        x, groups = rng.normal(size=(100 * count, 5)), np.arange(count).repeat(100)
        y = np.sin(x[:, 0]) + rng.normal(size=count)[groups] * x[:, 1] + rng.normal(size=len(x))
        with timed() as timing:
            learn_prior(x, y, groups, flexible=True)
        print(f"{count:6,} groups, flexible: {timing}", flush=True)
