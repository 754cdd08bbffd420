"""Mixed models beside lme4, glmmTMB, glmm and a bare fit in JAX, with every slope varying and correlated.

Each time is of one fit in a new process, after its imports, with nothing compiled or cached. The R peers run if
`Rscript` is on the PATH with both packages, which conda-forge has as r-lme4 and r-glmmtmb. The faster of the two is the
rival, so lme4 is stopped once it has taken clearly longer than glmmTMB.
"""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import glmm
import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks import bare_mixed_model
from experiments.benchmarks.common import HAS_R, Row, Timing, median_fit, rscript, timed
from jgprior.models import likelihoods

_REAL = {"hsb82": ["minrty", "sx", "ses"], "contraception": ["age", "urban"], "verbagg": ["btype", "situ", "mode"]}
_SIMULATED = "normal", "binary"
_METHODS = "bare JAX", "glmm", "grouped.fit", "learn_prior", "estimator"
_STARTING_R = 20
"""Seconds that are allowed for R to start and read the table."""


def table_of(name: str) -> pd.DataFrame:
    """Standardised inputs, the target y and the group g."""
    if name in _REAL:
        data = jg.data.load(name)
        x = pd.get_dummies(data.features[_REAL[name]], drop_first=True).astype(float)
        y = data.target if data.target.dtype.kind == "f" else data.target.cat.codes
        return ((x - x.mean()) / x.std()).assign(y=y, g=pd.factorize(data.groups)[0])
    rng, groups = np.random.default_rng(0), np.arange(4000).repeat(50)
    x = rng.normal(size=(len(groups), 3))
    covariance = np.outer(*[[1, 0.5, 0.5, 0.3]] * 2) * (0.3 + 0.7 * np.eye(4))
    effects = rng.multivariate_normal([0.2, 0.8, -0.5, 0.3], covariance, 4000)[groups]
    outputs = effects[:, 0] + np.sum(x * effects[:, 1:], axis=1)
    y = outputs + rng.normal(size=len(x)) if name == "normal" else (outputs > rng.logistic(size=len(x))) * 1
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(y=y, g=groups)


def _fit(table: pd.DataFrame, method: str) -> tuple[Timing, float]:
    inputs, is_binary = table.drop(columns=["y", "g"]), table.y.nunique() == 2
    x, y, groups = np.column_stack([np.ones(len(table)), inputs]), table.y.to_numpy(), table.g.to_numpy()
    fit, learn_prior = jg.grouped.fit, jg.estimators.learn_prior
    kind = jg.estimators.GroupedClassifier if is_binary else jg.estimators.GroupedRegressor
    with timed() as timing:
        if method == "bare JAX":
            log_evidence = bare_mixed_model.fit(x, y, groups, is_binary=is_binary)
        elif method == "grouped.fit":
            likelihood = likelihoods.named("classes" if is_binary else "normal", 2)
            log_evidence = fit(likelihood, x[:, 1:], y, groups, num_nodes=1).log_evidence
        elif method == "glmm":
            terms = " + ".join(f"x{index}" for index in range(inputs.shape[1]))
            columns = {f"x{index}": values for index, values in enumerate(x.T[1:])} | {"y": y, "g": groups}
            options = {"family": "binomial"} if is_binary else {"reml": False}
            log_evidence = glmm.fit(columns, f"y ~ {terms} + (1 + {terms} | g)", **options).loglik
        elif method == "estimator":
            log_evidence = kind("g", prior="ml").fit(table.drop(columns="y"), y).log_evidence_
        else:
            log_evidence = learn_prior(inputs, y, groups).log_evidence
    return timing, log_evidence


def _in_r(table: pd.DataFrame, package: str, timeout: float | None = None) -> tuple[Timing, float]:
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False)
        family = "binomial" if table.y.nunique() == 2 else "gaussian"
        printed = rscript(Path(__file__).with_suffix(".R"), path, package, family, timeout=timeout)
    seconds, log_evidence = map(float, printed.split())
    return Timing(seconds), log_evidence


def _faster_in_r(table: pd.DataFrame) -> tuple[str, Timing, float]:
    """Its name and time, and the better ln evidence."""
    fits = {"glmmTMB": _in_r(table, "glmmTMB")}
    with contextlib.suppress(subprocess.TimeoutExpired):
        fits["lme4"] = _in_r(table, "lme4", fits["glmmTMB"][0].seconds + _STARTING_R)
    faster = min(fits, key=lambda package: fits[package][0].seconds)
    return faster, fits[faster][0], max(log_evidence for _, log_evidence in fits.values())


def measure(quick: bool) -> Iterator[Row]:
    for name in ["hsb82"] if quick else [*_REAL, *_SIMULATED]:
        table, times, evidences = table_of(name), {}, {}
        for method in _METHODS:
            times[method], evidences[method] = median_fit(_fit, table, method, quick=quick)
        package, in_r, its_evidence = _faster_in_r(table) if HAS_R and not quick else ("", None, np.nan)
        label = f"`{name}`" if name in _REAL else f"4,000 groups of 50, {name}"
        yield Row(f"{label}, by `learn_prior`", times["learn_prior"], package, in_r)
        yield Row('by `prior="ml"`', times["estimator"], "glmm", times["glmm"])
        note = f"ln evidence {evidences['grouped.fit'] - its_evidence:+.2f} on R's" if in_r else ""
        yield Row("by `jg.grouped.fit`", times["grouped.fit"], "bare JAX", times["bare JAX"], note)
