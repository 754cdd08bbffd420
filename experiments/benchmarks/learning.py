"""Learning a full-covariance logistic prior from tasks of 50 rows × 20 features, with default settings."""

from collections.abc import Iterator

import jax
import numpy as np
from scipy import special

import jgprior as jg
from experiments.benchmarks.common import Row, timed


def measure(quick: bool) -> Iterator[Row]:
    count, size = (20, 2) if quick else (200, 20)
    rng, model = np.random.default_rng(0), jg.models.Logistic(size)
    x, weights = rng.normal(size=(count, 50, size)), rng.normal(0.5, 0.3, (count, size, 1))
    y = rng.random((count, 50)) < special.expit(x @ weights)[..., 0]
    with timed() as timing:
        tasks = jg.learning.Tasks.from_batches(list(zip(x, y, strict=True)))
        jg.learn_prior(jax.random.key(0), model, jg.priors.FullGaussian(model.init()), tasks, 25)
    yield Row(f"`jg.learn_prior`, full covariance, {count} tasks of 50 × {size}", timing)
