"""python -m experiments.hardware [--compare-only]: `jgprior check`, then the tests and the benchmarks."""

import subprocess
import sys


def main() -> int:
    commands = [["jgprior", "check"], *[["pytest"], ["experiments.benchmarks"]] * ("--compare-only" not in sys.argv)]
    return max(subprocess.run([sys.executable, "-m", *command], check=False).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())
