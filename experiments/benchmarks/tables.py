"""Time and peak memory of `jgprior fit` in a new process with an empty compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv


def write_table(path: Path, rows: int, columns: int, classes: bool) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows)).round(6)
    y = x[:5].sum(0) + rng.logistic(size=rows)
    pyarrow.csv.write_csv(
        pa.table({**{f"x{i}": column for i, column in enumerate(x)}, "y": y > 0 if classes else y}), path
    )


def main(quick: bool = False) -> None:
    for rows, classes in [(500, True), (500, False), (1_000_000, True)][: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "t.csv"), rows, 50, classes)
            command = [sys.executable, "-m", "jgprior", "fit", f"{folder}/t.csv", "--target=y", f"--out={folder}/out"]
            began, quiet = time.perf_counter(), subprocess.DEVNULL
            process = subprocess.Popen(command, env={**os.environ, "JGPRIOR_CACHE": folder}, stdout=quiet, stderr=quiet)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise RuntimeError(f"jgprior fit failed on {rows} rows")
            kind = "classification" if classes else "regression"
            seconds, gigabytes = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
            print(f"{rows:9,} × 50, {kind:14} {seconds:6.1f} s {gigabytes:.2f} GB", flush=True)
