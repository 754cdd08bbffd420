"""RBesT's two examples as whole processes with nothing cached, and a prior from fitted sites beside their rows."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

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


def example(name: str) -> None:
    studies, options = EXAMPLES[name]
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(studies).to_csv(table := Path(folder, "t.csv"), index=False)
        command = "-m", "jgprior", "learn-prior", table, "--target=y", f"--out={folder}/p.npz", *options
        seconds, _ = process(*command, cache=f"{folder}/cache")
        prior = estimators.load(f"{folder}/p.npz")
    drawn = prior.sample(10**6).intercept
    drawn = special.expit(drawn) if name == "binomial" else drawn
    print(f"{name:8} {seconds:.1f} s: mean {drawn.mean():.4g}, sd {drawn.std():.4g}, worth {prior.worth:.3g}")


def sites_beside_rows(count: int = 6, rows: int = 100) -> dict[str, pd.DataFrame]:
    """The summaries of both priors, for counts with steep slopes."""
    rng, site = np.random.default_rng(0), np.arange(count).repeat(rows)
    x = pd.DataFrame(rng.normal(size=(len(site), 2)), columns=["a", "b"])
    effects = rng.normal([1, 0.5, -0.3], 0.3, (count, 3))[site]
    y = rng.poisson(np.exp(effects[:, 0] + (x * effects[:, 1:]).sum(axis=1)))
    fits = [estimators.Regressor(likelihood="poisson").fit(x[site == each], y[site == each]) for each in range(count)]
    found, pooled = estimators.learn_prior(fits), estimators.learn_prior(x, y, site, likelihood="poisson")
    return {"fitted sites": found.summary(), "their rows": pooled.summary()}


def main(quick: bool = False) -> None:
    example("normal")
    if not quick:
        example("binomial")
        print(pd.concat(sites_beside_rows())[["mean", "sd"]].round(3))
