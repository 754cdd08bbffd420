"""python -m experiments.benchmarks [NAME ...] [--quick]"""

import argparse
import importlib

import jax

NAMES = (
    "jensen_gap",
    "nuts",
    "networks",
    "marginal",
    "derivatives",
    "calibration",
    "sweep",
    "training",
    "selection",
    "network_step",
    "scaling",
    "start_up",
    "learning",
    "mixed_models",
    "groups",
    "all_groups",
    "curves",
    "over_time",
    "group_sizes",
    "few_groups",
    "decisions",
    "fine_tuning",
    "reading",
    "estimators",
    "tables",
)

parser = argparse.ArgumentParser(description="Run benchmarks on the default JAX device.")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; the default is all")
parser.add_argument("--quick", action="store_true", help="small sizes, to check that they run")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
print(f"JAX {jax.__version__} on {jax.local_device_count()} × {jax.local_devices()[0].device_kind}")
for name in arguments.names or NAMES:
    module = importlib.import_module(f"experiments.benchmarks.{name}")
    print(f"\n{(module.__doc__ or name).splitlines()[0]}", flush=True)
    module.main(arguments.quick)
