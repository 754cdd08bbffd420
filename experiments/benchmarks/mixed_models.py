"""Mixed models beside lme4, glmmTMB, glmm and a bare fit in JAX, with every slope varying and correlated.

Each time is of one fit in a new process, after its imports, with nothing compiled or cached, unless it says so. The R
peers run if `Rscript` is on the PATH with both packages, which conda-forge has as r-lme4 and r-glmmtmb. A peer is
stopped after five minutes.
"""

import multiprocessing
import shutil
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import glmm
import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks import bare_mixed_model
from experiments.benchmarks.common import Timing, timed
from jgprior.models import likelihoods

_REAL = {"hsb82": ["minrty", "sx", "ses"], "contraception": ["age", "urban"], "verbagg": ["btype", "situ", "mode"]}
_METHODS = "bare JAX", "glmm", "grouped.fit", "learn_prior", "estimator", "estimator, compiled"
_PEER_SECONDS = 300
_REPEATS = 3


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
    y = outputs + rng.normal(size=len(x)) if name == "large normal" else (outputs > rng.logistic(size=len(x))) * 1
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(y=y, g=groups)


def _ours(table: pd.DataFrame, method: str) -> tuple[Timing, float]:
    inputs, is_binary = table.drop(columns=["y", "g"]), table.y.nunique() == 2
    x, y, groups = np.column_stack([np.ones(len(table)), inputs]), table.y.to_numpy(), table.g.to_numpy()
    fit, learn_prior = jg.grouped.fit, jg.estimators.learn_prior
    kind = jg.estimators.GroupedClassifier if is_binary else jg.estimators.GroupedRegressor
    estimator, is_cold = lambda: kind("g", prior="ml"), method != "estimator, compiled"
    if not is_cold:
        _ours(table, "estimator")
    with warnings.catch_warnings(action="ignore", category=jg.FitNote), timed(cold=is_cold) as timing:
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
        elif method.startswith("estimator"):
            log_evidence = estimator().fit(table.drop(columns="y"), y).log_evidence_
        else:
            log_evidence = learn_prior(inputs, y, groups).log_evidence
    return timing, log_evidence


def ours(table: pd.DataFrame, method: str, repeats: int) -> tuple[Timing, float]:
    """The run with the median time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(_ours, [table] * repeats, [method] * repeats))
    return sorted(runs, key=lambda run: run[0].seconds)[repeats // 2]


def peer(table: pd.DataFrame, package: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False)
        family = "binomial" if table.y.nunique() == 2 else "gaussian"
        command = "Rscript", str(Path(__file__).with_suffix(".R")), str(path), package, family
        try:
            printed = subprocess.run(command, capture_output=True, text=True, timeout=_PEER_SECONDS, check=True).stdout
        except subprocess.TimeoutExpired:
            return _PEER_SECONDS, np.nan
    seconds, log_evidence = map(float, printed.split())
    return seconds, log_evidence


def main(quick: bool = False) -> None:
    for name in ["hsb82"] if quick else [*_REAL, "large normal", "large binary"]:
        table, seconds = table_of(name), {}
        print(name)
        for method in _METHODS[:4] if quick else _METHODS:
            timing, log_evidence = ours(table, method, 1 if quick else _REPEATS)
            seconds[method] = timing.seconds
            print(f"  {method:20} {timing.seconds:6.2f} s: {timing}; ln evidence {log_evidence:.2f}", flush=True)
        print(f"  learn_prior takes {seconds['learn_prior'] / seconds['bare JAX']:.1f}× the bare fit's time")
        for method in [method for method in seconds if method not in _METHODS[:2]]:
            print(f"  {method} takes {seconds[method] / seconds['glmm']:.2g}× glmm's time")
        if shutil.which("Rscript") and not quick:
            for package in ("lme4", "glmmTMB"):
                seconds[package], log_evidence = peer(table, package)
                print(f"  {package:20} {seconds[package]:6.2f} s; ln evidence {log_evidence:.2f}", flush=True)
            ratio = min(seconds["lme4"], seconds["glmmTMB"]) / seconds["grouped.fit"]
            print(f"  grouped.fit is {ratio:.2g}× as fast as the faster R peer")
