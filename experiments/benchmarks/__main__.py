"""python -m experiments.benchmarks [NAME ...] [--quick] prints the manual's page of benchmarks, or those named."""

import argparse

from experiments.benchmarks import page

parser = argparse.ArgumentParser(description="Run benchmarks on the default JAX device, and print them as Markdown.")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(page.NAMES)}; the default is all")
parser.add_argument("--quick", action="store_true", help="small sizes, to check that they run")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(page.NAMES):
    parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(page.NAMES)}")
for line in page.lines(arguments.names or page.NAMES, arguments.quick):
    print(line, flush=True)
