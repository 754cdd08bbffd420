"""`check`."""

import jax

from jgprior._core.hardware import default_platform, local_devices
from jgprior.errors import InputError
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import checking, devices
from jgprior.runner.report.console import say, show_table


def check(on_cpu: bool) -> int:
    """The exit status."""
    run = Run(device="cpu" if on_cpu else "auto", x64=False, matmul_precision="default", compilation_cache=False)
    say(f"JAX {jax.__version__} on {devices.configure(run)}.")
    if default_platform() == "cpu" and not on_cpu:
        raise InputError(
            "No accelerator was found, so none was checked. Install jgprior's `cuda`, `cuda12` or `tpu` extra on a "
            "machine that has one; or add --cpu, to compare the CPU's float32 with its float64."
        )
    results = list(checking.check(local_devices()[0]))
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
