"""`check`."""

import jax

from jgprior.runner.config.schema import Run
from jgprior.runner.execution import checking, devices
from jgprior.runner.report.console import say, show_table


def check() -> int:
    """The exit status."""
    described = devices.configure(Run(x64=False, matmul_precision="default", compilation_cache=False))
    say(f"JAX {jax.__version__} on {described}.")
    if jax.default_backend() == "cpu":
        say("There is no accelerator here, so this compares the CPU's float32 with its float64.", "yellow")
    results = list(checking.check(jax.local_devices()[0]))
    seconds = lambda timed: f"{timed.seconds:.3g} s ({timed.first_seconds:.3g} s at first)"
    rows = [
        [each.name, f"{each.difference:.0e}", f"{each.tolerance:.0e}", seconds(each.on_device), seconds(each.on_cpu)]
        for each in results
    ]
    show_table(["job", "difference", "allowed", "on the device", "on the CPU, in float64"], rows)
    failed = [each.name for each in results if not each.agrees]
    if failed:
        say(f"These disagree with the CPU: {', '.join(failed)}. Use run.device=cpu until that is mended.", "red")
        return 1
    say("All agree.", "green")
    return 0
