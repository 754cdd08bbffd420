"""Users' curves and NumPyro programs beside nlme: time, and how often a poor start reaches the optimum.

A time is of one fit in a new process, after its imports, with nothing compiled. Each of 20 starts has every parameter
off by up to a factor of two. nlme runs if `Rscript` is on the PATH.
"""

import multiprocessing
import shutil
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks.common import timed
from experiments.benchmarks.curve_models import CASES, first_order

_NUM_STARTS = 20
_REACHED = 0.2
"""Nats below the fit from nlme's own answer."""


def _fit(name: str, form: str, table: pd.DataFrame, start: dict[str, float]) -> tuple[float, bool]:
    """The ln evidence, and whether it says that it converged."""
    with warnings.catch_warnings(action="ignore"):
        try:
            fit: Any = (CASES[name].as_curve if form == "curve" else CASES[name].as_program)(table, start)
        except (jg.FitError, jg.InputError):
            return np.nan, False
    return (fit.log_evidence_, fit.converged_) if form == "curve" else (fit.log_evidence, fit.converged)


def _timed(name: str, form: str, table: pd.DataFrame) -> tuple[float, str]:
    _ = jg.learn_prior, jg.interop.NumPyroModel  # these are imported on first use
    with timed() as timing:
        log_evidence, _ = _fit(name, form, table, CASES[name].means)
    return timing.seconds, f"{timing.seconds:.1f} s: {timing}; ln evidence {log_evidence:.2f}"


def _nlme(name: str, table: pd.DataFrame, starts: pd.DataFrame) -> np.ndarray:
    """The seconds and the ln evidence from each start."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(paths := Path(folder, "table.csv"), index=False)
        starts.to_csv(starts_path := Path(folder, "starts.csv"), index=False)
        command = "Rscript", str(Path(__file__).with_suffix(".R")), str(paths), str(starts_path), name
        return np.loadtxt(
            subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines(), ndmin=2
        )


def _many_subjects(count: int) -> pd.DataFrame:
    rng, real = np.random.default_rng(0), CASES["Theoph"].table()
    table = real.iloc[np.arange(11 * count) % len(real)].assign(Subject=np.arange(count).repeat(11))
    own = {
        "lKe": -2.455,
        "lKa": rng.normal(0.466, 0.644, count).repeat(11),
        "lCl": rng.normal(-3.227, 0.167, count).repeat(11),
    }
    return table.assign(
        conc=rng.normal(first_order(own, {name: table[name].to_numpy() for name in ("Dose", "Time")}), 0.709)
    )


def _from_poor_starts(name: str) -> None:
    means, table = CASES[name].means, CASES[name].table()
    starts = pd.DataFrame(
        2 ** np.random.default_rng(0).uniform(-1, 1, (_NUM_STARTS, 3)) * [*means.values()], columns=list(means)
    )
    for form in ("curve", "program"):
        (best, _), *fits = (_fit(name, form, table, start) for start in (means, *starts.to_dict("records")))
        silent = sum(converged and not evidence > best - _REACHED for evidence, converged in fits)
        reached = sum(evidence > best - _REACHED for evidence, _ in fits)
        print(
            f"  {form:8} reaches the optimum from {reached} of {_NUM_STARTS} starts; {silent} miss it in silence",
            flush=True,
        )
    if shutil.which("Rscript"):
        best, *evidences = _nlme(name, table, pd.concat([pd.DataFrame([means]), starts]))[:, 1]
        print(f"  nlme     reaches its own from {np.sum(np.array(evidences) > best - _REACHED)}", flush=True)


def main(quick: bool = False) -> None:
    if quick:
        print(_timed("Theoph", "curve", CASES["Theoph"].table())[1])
        return
    tables = [(name, name, case.table()) for name, case in CASES.items()] + [
        ("2,000 subjects", "Theoph", _many_subjects(2000))
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for label, name, table in tables:
            print(label)
            for form in ("curve", "program"):
                print(
                    f"  {form:8} {sorted(pool.map(_timed, *zip(*[(name, form, table)] * 3, strict=True)))[1][1]}",
                    flush=True,
                )
            if shutil.which("Rscript"):
                seconds, log_evidence = np.median(_nlme(name, table, pd.DataFrame([CASES[name].means] * 3)), axis=0)
                print(f"  nlme     {seconds:.1f} s; ln evidence {log_evidence:.2f}", flush=True)
    for name in CASES:
        print(name)
        _from_poor_starts(name)
