"""The memory of `fine_tune`, over four steps of an MLP on 40 rows, with the source's curvature."""

from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, timed, with_memory


def _four_steps(width: int) -> Row:
    key, rng = jax.random.key(0), np.random.default_rng(0)
    rows = rng.normal(size=(40, 1000)).astype("f"), rng.integers(10, size=40)
    model, fine_tune = jg.models.wrap(eqx.nn.MLP(1000, 10, width, 1, key=key)), jg.fine_tune
    with timed() as timing:
        jax.block_until_ready(fine_tune(key, model, rows, rows, num_steps=4).thetas)
    return Row(f"four steps on {1011 * width + 10:,} parameters", timing, note=timing.memory)


def measure(quick: bool) -> Iterator[Row]:
    for width in [10] if quick else [1000, 10_000]:
        yield with_memory(_four_steps, width, quick=quick)
