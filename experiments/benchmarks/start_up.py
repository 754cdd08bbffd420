"""Start-up in a new process: importing jgprior after JAX and Equinox, and `jgprior --help`."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from experiments.benchmarks.common import Row, Timing, median_time

TIMED = """import time, jax, equinox
began = time.perf_counter()
import jgprior
jgprior.jensen_gap
print(time.perf_counter() - began)"""


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def measure(quick: bool) -> Iterator[Row]:
    repeats = 1 if quick else 7
    seconds = np.median([float(python("-c", TIMED)) for _ in range(repeats)])
    yield Row("importing `jensen_gap`, after JAX and Equinox", Timing(seconds))
    yield Row("`jgprior --help`", median_time(lambda: python("-m", "jgprior", "--help"), repeats))
