"""`estimators.learn_prior` on real tables with nothing compiled, and on simulated groups of 100 rows."""

from collections.abc import Iterator

import numpy as np

from experiments.benchmarks.common import Row, in_new_process, timed
from experiments.grouped.ours import new_groups
from experiments.grouped.tables import TABLES, split
from jgprior.estimators import learn_prior


def _simulated(count: int) -> Row:
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(100 * count, 5)), np.arange(count).repeat(100)
    y = np.sin(x[:, 0]) + rng.normal(size=count)[groups] * x[:, 1] + rng.normal(size=len(x))
    with timed() as timing:
        learn_prior(x, y, groups, flexible=True)
    return Row(f"{count:,} groups of 100 rows, flexible", timing, note=timing.memory)


def measure(quick: bool) -> Iterator[Row]:
    for name in ["milk"] if quick else ["london_exam", "guns", "verbagg", "churn"]:
        rows = split(name, 0)
        for flexible in [False] if quick else [False, True]:
            with timed() as timing:
                prior = learn_prior(
                    rows.x.iloc[rows.old], rows.y[rows.old], rows.groups[rows.old], TABLES[name].n, flexible
                )
            milliseconds = new_groups(rows, prior).milliseconds[1:].median()
            kind = "flexible" if flexible else "linear"
            yield Row(f"`{name}`, {kind}", timing, note=f"{milliseconds:.0f} ms a new group")
    for count in [] if quick else [1000, 10_000]:
        yield in_new_process(_simulated, count)
