"""A machine's accelerator beside its CPU: the same jobs on both, their difference, and their times."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
from scipy import special

import jgprior as jg

_ROWS, _FEATURES, _GROUPS = 2000, 20, 200
_LAYERS = (_FEATURES, 256), (256, 2)


def _rows() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_ROWS, _FEATURES))
    shifts = rng.normal(size=_GROUPS)[np.arange(_ROWS) % _GROUPS]
    return x, 1 * (rng.random(_ROWS) < special.expit(x @ np.linspace(-1, 1, _FEATURES) + shifts))


def _jensen_gap() -> Callable[[], Any]:
    model, rng = jg.models.Logistic(_FEATURES), np.random.default_rng(1)
    thetas = {"weight": rng.normal(0, 0.3, (256, _FEATURES)), "bias": np.zeros(256)}
    gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda theta, gap: gap(theta)), (0, None)))
    gap = jg.JensenGap(model.loss, _rows())
    return lambda: np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients(thetas, gap))])


def _sampler(sample: Any) -> Callable[[], Any]:
    model = jg.models.Logistic(_FEATURES)
    posterior = jg.Posterior(model.loss, jg.priors.Normal(model.init(), 1.0), _rows())

    def moments() -> Any:
        weights = np.asarray(sample(jax.random.key(0), posterior, model.init()).thetas["weight"])
        return np.r_[weights.mean(0), weights.std(0)]

    return moments


def _training_step() -> Callable[[], Any]:
    rng, rows, penalty, optimizer = np.random.default_rng(1), _rows(), jg.RunningGap(), optax.sgd(0.1, momentum=0.9)
    model = jg.models.wrap(lambda w, x: jax.nn.tanh(x @ w[0]) @ w[1], [rng.normal(0, 0.2, shape) for shape in _LAYERS])

    @jax.jit
    def step(theta: Any, rows: Any) -> Any:
        gradient = jax.grad(lambda theta: penalty(model.loss(theta, rows), penalty.init())[0].mean())(theta)
        return optimizer.update(gradient, optimizer.init(theta))[0]

    return lambda: np.concatenate([np.ravel(leaf) for leaf in step(model.init(), rows)])


def _grouped_evidence() -> Callable[[], Any]:
    x, y = _rows()
    table = pd.DataFrame({"x": x[:, 0], "group": np.arange(_ROWS) % _GROUPS})
    return lambda: jg.estimators.GroupedClassifier("group", [], "ml").fit(table, y).log_evidence_


class Job(NamedTuple):
    prepare: Callable[[], Callable[[], Any]]
    tolerance: float
    """Relative, in norm."""


JOBS = {
    "J and its gradient": Job(_jensen_gap, 1e-2),  # as in a training step, at the device's default precision
    "a training step": Job(_training_step, 1e-2),
    "MCLMC": Job(lambda: _sampler(functools.partial(jg.sample_mclmc, thinning=8, descent_steps=200)), 2e-2),
    "NUTS": Job(lambda: _sampler(jg.sample_nuts), 1e-2),  # Monte Carlo error, since rounding sends the chains apart
    "grouped evidence": Job(_grouped_evidence, 1e-6),  # always in float64, and so on the CPU beside a TPU
}


class Timed(NamedTuple):
    values: np.ndarray
    first_seconds: float
    """With compiling."""
    seconds: float


class Checked(NamedTuple):
    name: str
    difference: float
    tolerance: float
    on_device: Timed
    on_cpu: Timed

    @property
    def agrees(self) -> bool:
        return bool(self.difference <= self.tolerance)


def _timed(job: Job, device: Any, *, x64: bool) -> Timed:
    """The settings are the process's own for the while, since worker threads must see them."""
    before = {name: jax.config.values[name] for name in ("jax_default_device", "jax_enable_x64")}
    try:
        jax.config.update("jax_default_device", device)
        jax.config.update("jax_enable_x64", x64)
        with warnings.catch_warnings(action="ignore", category=jg.FitNote):
            call, times = job.prepare(), [time.perf_counter()]
            for _ in range(2):
                values = np.asarray(call(), float)
                times.append(time.perf_counter())
        return Timed(values, *np.diff(times))
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def check(device: Any) -> Iterator[Checked]:
    """In float32 on the device, against float64 on the CPU."""
    for name, job in JOBS.items():
        on_device, on_cpu = _timed(job, device, x64=False), _timed(job, jax.devices("cpu")[0], x64=True)
        difference = np.linalg.norm(on_device.values - on_cpu.values) / np.linalg.norm(on_cpu.values)
        yield Checked(name, float(difference), job.tolerance, on_device, on_cpu)
