"""Check a machine: compare its accelerator's numbers with the CPU's, then run the tests and the benchmarks.

Run: python -m experiments.hardware [--compare-only]
"""

import os
import subprocess
import sys
from typing import Any

import numpy as np

TOLERANCES = {
    "Jensen gap": 1e-2,
    "its gradient": 1e-2,
    "MAP": 1e-3,
    "Laplace covariance": 1e-2,
    "NUTS mean": 0.05,
    "log-marginal": 0.01,
    "kl inverse": 1e-5,
}
"""Relative, in norm. The first two are part of a user's training step, so they run at the device's default precision.
The samplers' are Monte Carlo error, because rounding sends their chains apart."""


def numbers(device: Any) -> dict[str, np.ndarray]:
    import jax

    import jgprior as jg

    data = jg.data.load("breast_cancer")
    with jax.default_device(device):
        rows, model, key = jg.data.Encoding.fit(data).batch(data), jg.models.Logistic(30), jax.random.key(0)
        prior, gap = jg.priors.Normal(model.init(), 1.0), jg.JensenGap(model.loss, rows)
        posterior = jg.Posterior(model.loss, prior, rows)
        value, gradient = jax.value_and_grad(lambda thetas: jg.map_samples(gap, thetas).sum())(prior.sample(key, 256))
        found = (
            value,
            gradient["weight"],
            jg.fit_map(posterior, model.init()).theta["weight"],
            jg.fit_laplace(posterior, model.init()).covariance,
            jg.sample_nuts(key, posterior, model.init()).thetas["weight"].mean(0),
            jg.log_marginal(key, posterior).value,
            jg.bounds.kl_inverse(np.linspace(0, 1, 50), 1e-3),
        )
    return dict(zip(TOLERANCES, map(np.asarray, found), strict=True))


def disagreements(found: dict[str, np.ndarray], wanted: dict[str, np.ndarray]) -> list[str]:
    errors = {name: np.linalg.norm(found[name] - wanted[name]) / np.linalg.norm(wanted[name]) for name in found}
    for name, error in errors.items():
        print(f"{name:20} differs by {error:.1e}; allowed {TOLERANCES[name]:.0e}")
    return [name for name, error in errors.items() if not error <= TOLERANCES[name]]


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests need the device too
    import jax

    device = jax.devices()[0]
    print(f"JAX {jax.__version__} on {device.device_kind}")
    if device.platform == "cpu":
        print("There is no accelerator here, so there is nothing to compare with the CPU.")
    elif failed := disagreements(numbers(device), numbers(jax.devices("cpu")[0])):
        print(f"These disagree with the CPU: {', '.join(failed)}")
        return 1
    modules = () if "--compare-only" in sys.argv else ("pytest", "experiments.benchmarks")
    return max(
        (subprocess.run([sys.executable, "-m", module], check=False).returncode for module in modules), default=0
    )


if __name__ == "__main__":
    sys.exit(main())
