"""`read_table` beside `pandas.read_csv`, on numbers with six decimals.

From version 3.1 on pandas reads with several threads, so it is timed on one as well.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import jgprior as jg
from experiments.benchmarks.common import Row, interleaved
from experiments.benchmarks.tables import write_table


def with_pandas(path: Path, threads: int | None) -> int:
    with pd.option_context("mode.max_threads", threads):
        return len(pd.read_csv(path))


def measure(quick: bool) -> Iterator[Row]:
    for rows, columns in [(1000, 50)] if quick else [(100_000, 50), (100_000, 500), (1_000_000, 50)]:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "t.csv"), rows, columns, True)
            calls = {
                "ours": lambda: len(jg.data.read_table(path, "y")),
                "pandas": lambda: with_pandas(path, None),
                "one thread": lambda: with_pandas(path, 1),
            }
            times = interleaved(calls, 1 if quick else 3)
        note = f"pandas takes {times['one thread'].seconds:.2g} s on one thread"
        yield Row(f"`read_table`, {rows:,} × {columns}", times["ours"], "pandas", times["pandas"], note)
