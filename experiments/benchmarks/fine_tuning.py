"""The memory of `fine_tune`, over four steps of an MLP on 40 rows, with the source's curvature."""

from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, timed


def measure(quick: bool) -> Iterator[Row]:
    key, rng = jax.random.key(0), np.random.default_rng(0)
    rows = rng.normal(size=(40, 1000)).astype("f"), rng.integers(10, size=40)
    for width in [10] if quick else [1000, 10_000]:
        model = jg.models.wrap(eqx.nn.MLP(1000, 10, width, 1, key=key))
        with timed() as timing:
            jax.block_until_ready(jg.fine_tune(key, model, rows, rows, num_steps=4).thetas)
        yield Row(f"four steps on {1011 * width + 10:,} parameters", timing, note=timing.memory)
