"""Start-up in a new process: importing jgprior after JAX and Equinox, and `jgprior --help`."""

import subprocess
import sys

import numpy as np

from experiments.benchmarks.common import interleaved

IMPORTS = {"import jgprior": "import jgprior", "and using jensen_gap": "import jgprior; jgprior.jensen_gap"}
TIMED = "import time, jax, equinox; began = time.perf_counter(); {}; print(time.perf_counter() - began)"


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def main(quick: bool = False) -> None:
    repeats = 1 if quick else 7
    for label, code in IMPORTS.items():
        print(f"{label:22} {np.median([float(python('-c', TIMED.format(code))) for _ in range(repeats)]):.3f} s")
    times = interleaved({"jgprior --help": lambda: python("-m", "jgprior", "--help")}, repeats)
    print(f"{'jgprior --help':22} {np.median(times['jgprior --help']):.3f} s")
