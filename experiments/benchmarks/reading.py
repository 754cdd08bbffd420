"""`read_table` beside `pandas.read_csv`, on numbers with six decimals.

From version 3.1 on pandas reads with several threads, so it is timed on one as well.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks.common import interleaved, ratio
from experiments.benchmarks.tables import write_table


def with_pandas(path: Path, threads: int | None) -> int:
    with pd.option_context("mode.max_threads", threads):
        return len(pd.read_csv(path))


def main(quick: bool = False) -> None:
    for rows, columns in [(1000, 50)] if quick else [(100_000, 50), (100_000, 500), (1_000_000, 50)]:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "t.csv"), rows, columns, True)
            calls = {
                "ours": lambda: len(jg.data.read_table(path, "y")),
                "pandas": lambda: with_pandas(path, None),
                "one thread": lambda: with_pandas(path, 1),
            }
            times = interleaved(calls, 1 if quick else 3)
        print(f"{rows:9,} × {columns:3}: {np.median(times['ours']):.2f} s", flush=True)
        for name in ("pandas", "one thread"):
            print(f"  {ratio(times['ours'], times[name])} the time of {name}, {np.median(times[name]):.2f} s")
