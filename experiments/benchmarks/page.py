"""The manual's page of benchmarks. Its prose holds no figure, so that every figure on it is from one run."""

import importlib
import os
import platform
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from experiments.benchmarks.common import HAS_R, Row, Timing, rscript


class Section(NamedTuple):
    title: str
    names: tuple[str, ...]
    remarks: str = ""


SECTIONS = (
    Section(
        "Regularizers",
        ("jensen_gap", "network_step"),
        "J must compute the mean loss too, so that pass is its floor. `RunningGap` reweighs every group in each step.",
    ),
    Section(
        "Inference",
        ("nuts", "marginal", "networks", "derivatives", "calibration", "selection"),
        "NUTS is timed for each 1,000 effective draws of its slowest coordinate, and the evidence for an error of 0.1"
        " nats. By default the evidence starts from Laplace's fit, which the rival cannot. The networks' losses are"
        " from single runs, and do not rank the samplers.",
    ),
    Section(
        "Configs",
        ("sweep", "training"),
        "Unlike a loop, the runner also encodes the rows, checks convergence, and scores and stores every trial.",
    ),
    Section(
        "Tables",
        ("tables", "estimators", "reading"),
        "The command spends much of its time on imports. A fit also encodes its rows, looks for wild values and checks"
        " held-out residuals. The reader also checks the whole file's encoding, and looks for totals, repeated headers"
        " and stray quotes.",
    ),
    Section(
        "Learned priors",
        ("mixed_models", "groups", "group_sizes", "few_groups", "learning"),
        "In `mixed_models` every slope varies and is correlated. `learn_prior` is the default call: to the rivals'"
        " maximum likelihood it adds a hyperprior, noise levels, quadrature, the population's uncertainty and held-out"
        " scores. The other two calls find the maximum likelihood alone. Slopes that do not in fact vary slow the"
        " search, so leave them out of `varying`.",
    ),
    Section("Every group at once", ("all_groups", "decisions")),
    Section(
        "Time and curves",
        ("over_time", "curves"),
        "These tables have normal noise. With other likelihoods, a prior over time takes several times as long to"
        " compile. A poor start has each parameter off by up to a factor of two.",
    ),
    Section("Size and start-up", ("scaling", "fine_tuning", "start_up")),
)
NAMES = tuple(name for section in SECTIONS for name in section.names)
_PYTHON_RIVALS = "blackjax", "numpyro", "scikit-learn", "pandas", "glmm", "gpboost"
_R_VERSIONS = 'for (name in c("lme4", "glmmTMB", "nlme")) cat(name, format(packageVersion(name)), "\\n")'
_OPENING = """# Benchmarks

This page is the output of one run of `./with-env python -m experiments.benchmarks`, which takes over an hour. Name
benchmarks to run only those. Each has a file in `experiments/benchmarks/` that states its method. The rivals in R run
if `Rscript` has them.

A time is for running, with compiling in brackets. A ratio is jgprior's time over its rival's, so **below 1, jgprior is
faster**; in brackets, it includes compiling. ± is half the interquartile range of calls that took turns. Times vary by
a third between runs, so compare only within a row.
"""


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    rivals = [f"{name} {version(name)}" for name in _PYTHON_RIVALS]
    if HAS_R:
        rivals += [line.strip() for line in rscript("-e", _R_VERSIONS).splitlines()]
    return (
        f"It ran on {os.cpu_count()} cores of {processor}, with Python {platform.python_version()} and JAX "
        f"{jax.__version__} ({jax.local_devices()[0].device_kind}), beside {', '.join(rivals)}."
    )


def _rounded(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def _time(timing: Timing) -> str:
    running = f"{_rounded(timing.running)} s" if timing.running >= 0.1 else f"{_rounded(1000 * timing.running)} ms"
    return f"{running} ({_rounded(timing.compiling)} s)" if timing.compiling else running


def _ratio(ours: Timing, theirs: Timing) -> str:
    if ours.turns is not None and theirs.turns is not None:
        low, median, high = np.percentile(ours.turns / theirs.turns, [25, 50, 75])
        return f"{median:.2f} ± {(high - low) / 2:.2f}"
    running = _rounded(ours.running / theirs.running)
    return f"{running} ({_rounded(ours.seconds / theirs.seconds)})" if ours.compiling or theirs.compiling else running


def table_line(row: Row) -> str:
    work = f"{row.work}: {row.note}" if row.note else row.work
    if row.theirs is None:
        return f"| {work} | {_time(row.ours)} |"
    return f"| {work} | {_time(row.ours)} | {row.rival}, {_time(row.theirs)} | {_ratio(row.ours, row.theirs)} |"


def rows(name: str, quick: bool) -> Iterator[Row]:
    return importlib.import_module(f"experiments.benchmarks.{name}").measure(quick)


def lines(names: Sequence[str], quick: bool) -> Iterator[str]:
    """Each line comes as soon as it is measured."""
    yield _OPENING
    yield _machine() + (" **These are quick sizes, whose times mean nothing.**" if quick else "")
    for section in SECTIONS:
        if not (chosen := [name for name in section.names if name in names]):
            continue
        yield f"\n## {section.title}\n\n| work | jgprior | rival | ratio |\n| --- | --- | --- | --- |"
        for name in chosen:
            for index, row in enumerate(rows(name, quick)):
                yield table_line(row if index else row._replace(work=f"**{name}.** {row.work}"))
        if section.remarks:
            yield f"\n{section.remarks}"
