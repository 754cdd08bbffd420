"""Tables drawn from each likelihood by NumPy, with SciPy's densities as the reference."""

import io
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from jgprior import estimators

CUTS = np.array([-np.inf, 0.0, 1.0, 2.5, np.inf])


class Family(NamedTuple):
    likelihood: str
    role: str | None = None

    @property
    def keywords(self):
        if self.likelihood == "classes":  # what a classifier has by default
            return {}
        return {"likelihood": self.likelihood, **({self.role: "extra"} if self.role else {})}

    @property
    def flags(self):
        return [f"--{key}={value}" for key, value in self.keywords.items()]

    def estimator(self, **options):
        kind = estimators.Classifier if self.likelihood in ("ordinal", "classes") else estimators.Regressor
        return kind(**self.keywords, **options)

    def truth(self, outputs, extra):
        """A SciPy distribution of the rows; None for the ordinal, which SciPy lacks."""
        return {
            "normal": lambda: stats.norm(outputs, extra if self.role else 0.7),
            "student_t": lambda: stats.t(4, outputs, 0.7),
            "poisson": lambda: stats.poisson(extra * np.exp(outputs)),
            "negative_binomial": lambda: stats.nbinom(2, 2 / (2 + extra * np.exp(outputs))),
            "binomial": lambda: stats.binom(extra.astype(int), special.expit(outputs)),
            "weibull": lambda: stats.weibull_min(1.5, scale=np.exp(outputs)),
            "lognormal": lambda: stats.lognorm(0.7, scale=np.exp(outputs)),
            "gamma": lambda: stats.gamma(3, scale=np.exp(outputs) / 3),
            "classes": lambda: stats.bernoulli(special.expit(outputs)),
            "ordinal": lambda: None,
        }[self.likelihood]()

    def table(self, rng, n, intercept=0.5, slope=0.05, contrast=-0.4):
        """X, y, and each row's loss under the truth. The intercept is at an age of 50."""
        x = pd.DataFrame({"age": rng.normal(50, 10, n), "city": rng.choice(["Lima", "Oslo"], n)})
        outputs = (intercept + slope * (x.age - 50) + contrast * (x.city == "Oslo")).to_numpy()
        extra = rng.integers(3, 12, n).astype(float) if self.role == "trials" else rng.uniform(0.5, 2, n)
        if (truth := self.truth(outputs, extra)) is None:
            y = np.searchsorted(CUTS, outputs + rng.logistic(size=n))
            return x, y, -np.log(special.expit(CUTS[y] - outputs) - special.expit(CUTS[y - 1] - outputs))
        y = truth.rvs(random_state=rng)
        losses = -(truth.logpmf if hasattr(truth.dist, "pmf") else truth.logpdf)(y)
        if self.role == "event":
            limit = rng.exponential(5, n)
            extra, y = (y <= limit).astype(float), np.minimum(y, limit)
            losses = np.where(extra, losses, -truth.logsf(y))
        return x.assign(extra=extra) if self.role else x, y, losses

    def groups(self, rng, count, size):
        """As `table`, with a column `site`, whose intercepts and slopes differ."""
        parts = [self.table(rng, size, rng.normal(0.5, 0.7), rng.normal(0.05, 0.01)) for _ in range(count)]
        x = pd.concat([part[0].assign(site=index) for index, part in enumerate(parts)], ignore_index=True)
        return x, np.concatenate([part[1] for part in parts]), np.concatenate([part[2] for part in parts])


FAMILIES = {
    "normal": Family("normal"),
    "known errors": Family("normal", "stderr"),
    "student_t": Family("student_t"),
    "poisson": Family("poisson", "exposure"),
    "negative_binomial": Family("negative_binomial", "exposure"),
    "binomial": Family("binomial", "trials"),
    "weibull": Family("weibull", "event"),
    "lognormal": Family("lognormal"),
    "gamma": Family("gamma"),
    "ordinal": Family("ordinal"),
}


def pairings(names, *in_ci):
    """Every likelihood is tested by itself, and CI pairs each with at least one kind of grouped model."""
    assert set(in_ci) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in in_ci)) for name in names]


def patients(seed, n, shift=0.0):
    """X and a yes-or-no y."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"age": rng.normal(50, 10, n).round(2), "city": rng.choice(["Lima", "Oslo", "Pune"], n)})
    logits = shift + (x.age - 50) / 6 + (x.city == "Oslo") - 0.3
    return x, pd.Series(np.where(logits + rng.logistic(size=n) > 0, "yes", "no"), name="y")


def kernel(times, amplitudes, lengths):
    """Of a rough and a smooth Matérn process."""
    gaps = np.abs(times[:, None] - times)
    reach = 3**0.5 * gaps / lengths[1]
    return amplitudes[0] ** 2 * np.exp(-gaps / lengths[0]) + amplitudes[1] ** 2 * (1 + reach) * np.exp(-reach)


def visits(seed, count, size, amplitudes=(0.0, 1.0), lengths=(1.0, 3.0), span=20):
    """Irregular times `t` of `count` groups `g`, and the process at each row."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, span, (count, size)))
    roots = np.linalg.cholesky([kernel(each, amplitudes, lengths) + 1e-9 * np.eye(size) for each in times])
    frame = pd.DataFrame({"t": times.ravel(), "g": np.arange(count).repeat(size)})
    return frame, (roots @ rng.normal(size=(count, size, 1))).ravel()


def printed_table(printed, **options):
    """A summary's mass is said beside it, where Python has it in the header."""
    table, said = pd.read_csv(io.StringIO(printed.out), **options), re.search(r"(\S+%) interval. --mass", printed.err)
    return table.rename_axis(columns=f"{said[1]} intervals") if said else table


def within_chance(count, total, chance, level=0.001):
    """Could `count` of `total` come from this chance? Two-sided."""
    return stats.binomtest(int(count), total, chance).pvalue > level
