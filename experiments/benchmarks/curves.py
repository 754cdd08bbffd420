"""Users' curves and NumPyro programs beside nlme: time, and how often a poor start reaches the optimum.

A time is of one fit in a new process, after its imports, with nothing compiled. Each of 20 starts has every parameter
off by up to a factor of two. nlme runs if `Rscript` is on the PATH.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks.common import HAS_R, Row, Timing, median_fit, rscript, timed
from experiments.benchmarks.curve_models import CASES, first_order

_NUM_STARTS = 20
_REACHED = 0.2
"""Nats below the fit from nlme's own answer."""


def _fit(name: str, form: str, table: pd.DataFrame, start: dict[str, float]) -> tuple[float, bool]:
    """The ln evidence, and whether it says that it converged."""
    try:
        fit: Any = (CASES[name].as_curve if form == "curve" else CASES[name].as_program)(table, start)
    except (jg.FitError, jg.InputError):
        return np.nan, False
    return (fit.log_evidence_, fit.converged_) if form == "curve" else (fit.log_evidence, fit.converged)


def _timed(name: str, form: str, table: pd.DataFrame) -> tuple[Timing, float]:
    _ = jg.learn_prior, jg.interop.NumPyroModel  # these are imported on first use
    with timed() as timing:
        log_evidence, _ = _fit(name, form, table, CASES[name].means)
    return timing, log_evidence


def _nlme(name: str, table: pd.DataFrame, starts: pd.DataFrame) -> np.ndarray:
    """The seconds and the ln evidence from each start."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(table_path := Path(folder, "table.csv"), index=False)
        starts.to_csv(starts_path := Path(folder, "starts.csv"), index=False)
        printed = rscript(Path(__file__).with_suffix(".R"), table_path, starts_path, name)
    return np.loadtxt(printed.splitlines(), ndmin=2)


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


def _from_poor_starts(name: str, form: str) -> str:
    means, table = CASES[name].means, CASES[name].table()
    factors = 2 ** np.random.default_rng(0).uniform(-1, 1, (_NUM_STARTS, 3))
    starts = pd.DataFrame(np.vstack([np.ones(3), factors]) * [*means.values()], columns=list(means))
    (best, _), *fits = (_fit(name, form, table, start) for start in starts.to_dict("records"))
    reached = sum(evidence > best - _REACHED for evidence, _ in fits)
    silent = sum(converged and not evidence > best - _REACHED for evidence, converged in fits)
    note = f"{reached} of {_NUM_STARTS} poor starts reach the optimum"
    if silent:
        note += f", and {silent} miss it in silence"
    if HAS_R and form == "curve":
        best, *evidences = _nlme(name, table, starts)[:, 1]
        note += f", against {np.sum(np.array(evidences) > best - _REACHED)}"
    return note


def measure(quick: bool) -> Iterator[Row]:
    if quick:
        yield Row("Theoph as a curve", _timed("Theoph", "curve", CASES["Theoph"].table())[0])
        return
    tables = [(name, name, case.table()) for name, case in CASES.items()]
    for label, name, table in [*tables, ("2,000 subjects", "Theoph", _many_subjects(2000))]:
        nlme = Timing(np.median(_nlme(name, table, pd.DataFrame([CASES[name].means] * 3))[:, 0])) if HAS_R else None
        for form in ("curve", "NumPyro program"):
            timing, _ = median_fit(_timed, name, form, table, quick=False)
            note = _from_poor_starts(name, form) if label in CASES else ""
            yield Row(f"{label} as a {form}", timing, "nlme", nlme, note)
