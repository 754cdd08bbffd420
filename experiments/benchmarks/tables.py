"""`jgprior fit` as a whole process, report included, beside a script that uses pandas and scikit-learn.

The script fits `LogisticRegressionCV` or `BayesianRidge`. Cold runs start with an empty compilation cache. Times are
medians of runs that take turns.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from experiments.benchmarks.common import Row, Timing

PEER = (
    "import sys, pandas, sklearn.linear_model as models; table = pandas.read_csv(sys.argv[1]); y = table.pop('y'); "
    "(models.LogisticRegressionCV() if y.dtype == bool else models.BayesianRidge()).fit(table, y)"
)
# A child's peak memory includes its parent's at the fork, so a small process stands between.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_table(path: Path, rows: int, columns: int, classes: bool) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows)).round(6)
    y = x[:5].sum(0) + rng.logistic(size=rows)
    pyarrow.csv.write_csv(
        pa.table({**{f"x{i}": column for i, column in enumerate(x)}, "y": y > 0 if classes else y}), path
    )


def process(*arguments: object, cache: object = "") -> tuple[float, float]:
    """Seconds and gigabytes."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    command, began = [sys.executable, "-c", MEASURED, sys.executable, *map(str, arguments)], time.perf_counter()
    kilobytes = subprocess.check_output(command, env=environment | {"JGPRIOR_CACHE": str(cache)})
    return time.perf_counter() - began, int(kilobytes) * 1024 / 1e9


def measure(quick: bool) -> Iterator[Row]:
    for rows, classes, repeats in [(500, True, 1)] if quick else [(500, True, 5), (500, False, 5), (10**6, True, 1)]:
        with tempfile.TemporaryDirectory() as folder:
            write_table(table := Path(folder, "t.csv"), rows, 50, classes)
            fit, runs = ("-m", "jgprior", "fit", table, "--target=y"), []
            for index in range(repeats):
                ours = (process(*fit, f"--out={folder}/{index}{i}", cache=f"{folder}/cache{index}") for i in range(2))
                runs.append([process("-c", PEER, table), *ours])
        peer, cold, warm = np.median(runs, axis=0)
        work = f"`jgprior fit` on {rows:,} × 50, {'classes' if classes else 'regression'}, uncached"
        note = f"{cold[1] / peer[1]:.1f} times the memory; {warm[0]:.1f} s once cached"
        yield Row(work, Timing(cold[0]), "pandas and scikit-learn", Timing(peer[0]), note)
