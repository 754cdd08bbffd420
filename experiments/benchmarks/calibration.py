"""`jg.calibrate` beside the default NUTS run that it follows, for a logistic regression."""

from collections.abc import Iterator
from typing import Any

import jax

import jgprior as jg
from experiments.benchmarks.common import Row, rows_of, timed


def _sampled(posterior: jg.Posterior, init: Any, quick: bool) -> Any:
    options = {"num_warmup": 50, "num_samples": 100} if quick else {}
    return jax.block_until_ready(jg.sample_nuts(jax.random.key(0), posterior, init, **options).thetas)


def measure(quick: bool) -> Iterator[Row]:
    for name in ["german_credit"] if quick else ["german_credit", "spambase"]:
        x, y = rows_of(name)
        x = x[:, :3] if quick else x
        model = jg.models.Logistic(x.shape[1])
        posterior = jg.Posterior(model.loss, jg.priors.Normal(model.init(), 1.0), (x, y))
        with timed() as sampling:
            thetas = _sampled(posterior, model.init(), quick)
        with timed(cold=False) as ours:
            jax.block_until_ready(jg.calibrate(posterior, thetas))
        yield Row(f"`jg.calibrate` on `{name}`", ours, "the sampling before it", sampling)
