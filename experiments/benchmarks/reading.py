"""`read_table` beside `pandas.read_csv`, on numbers with six decimals."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jgprior as jg
from experiments.benchmarks.common import interleaved, ratio
from experiments.benchmarks.tables import write_table


def main(quick: bool = False) -> None:
    for rows, columns in [(1000, 50)] if quick else [(100_000, 50), (100_000, 500), (1_000_000, 50)]:
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "t.csv"), rows, columns, True)
            calls = {"ours": lambda: len(jg.data.read_table(path, "y")), "pandas": lambda: len(pd.read_csv(path))}
            times = interleaved(calls, 1 if quick else 2)
        share = ratio(times["ours"], times["pandas"])
        print(f"{rows:9,} × {columns:3}: {np.median(times['ours']):.2f} s, {share} pandas' time", flush=True)
