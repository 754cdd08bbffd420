"""Learning a full-covariance logistic prior from tasks of 50 rows × 20 features, with default settings."""

import jax
import numpy as np
from scipy import special

import jgprior as jg
from experiments.benchmarks.common import timed


def main(quick: bool = False) -> None:
    rng, model = np.random.default_rng(0), jg.models.Logistic(20)
    for count in (20,) if quick else (200, 400):
        x, weights = rng.normal(size=(count, 50, 20)), rng.normal(0.5, 0.3, (count, 20, 1))
        y = rng.random((count, 50)) < special.expit(x @ weights)[..., 0]
        with timed() as timing:
            tasks = jg.learning.Tasks.from_batches(list(zip(x, y, strict=True)))
            learned = jg.learn_prior(jax.random.key(0), model, jg.priors.FullGaussian(model.init()), tasks, 25)
        losses = ", ".join(f"{name} {value:.3f}" for name, value in learned.held_out._asdict().items())
        print(f"{count} tasks: {timing}; {losses}", flush=True)
