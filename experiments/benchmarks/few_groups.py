"""RBesT's two examples as whole processes with nothing cached."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from experiments.benchmarks.common import Row, Timing
from experiments.benchmarks.tables import process
from jgprior import estimators

EXAMPLES = {
    "normal": (
        {"y": [-51, -49, -36, -47, -90, -54], "se": 88 / np.sqrt([74, 166, 328, 20, 25, 58])},
        ("--stderr=se", "learn.center_scale=88", "learn.spread_scale=44"),
    ),
    "binomial": (
        {"y": [23, 12, 19, 9, 39, 6, 9, 10], "n": [107, 44, 51, 39, 139, 20, 78, 35]},
        ("--trials=n", "learn.center_scale=2", "learn.spread_scale=1"),
    ),
}


def example(name: str) -> Row:
    studies, options = EXAMPLES[name]
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(studies).to_csv(table := Path(folder, "t.csv"), index=False)
        command = "-m", "jgprior", "learn-prior", table, "--target=y", f"--out={folder}/p.npz", *options
        seconds, _ = process(*command, cache=f"{folder}/cache")
        prior = estimators.load(f"{folder}/p.npz")
    drawn = prior.sample(10**6).intercept
    drawn = special.expit(drawn) if name == "binomial" else drawn
    note = f"mean {drawn.mean():.4g}, sd {drawn.std():.3g}, worth {prior.worth:.3g}"
    return Row(f"`jgprior learn-prior` on {len(studies['y'])} {name} studies, uncached", Timing(seconds), note=note)


def measure(quick: bool) -> Iterator[Row]:
    for name in ["normal"] if quick else EXAMPLES:
        yield example(name)
