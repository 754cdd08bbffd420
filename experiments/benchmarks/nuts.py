"""Minimum ESS per second of `sample_nuts` beside NumPyro and BlackJAX, with set-up included.

Each draws 4 chains of 500 + 1,000 from logistic regression with N(0, 1) priors, in float32. The peers run their
chains one after another; BlackJAX does so inside one compiled program.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import blackjax
import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jgprior as jg
from experiments.benchmarks.common import Row, Timing, min_ess, numpyro_logistic, rows_of, timed

TABLES = {"german_credit": None, "adult": 4000, "spambase": 4000, "mushroom": 4000}
WITH_EVERY_PEER = ("german_credit", "adult")
SIZES = {"num_warmup": 500, "num_samples": 1000, "num_chains": 4}


def posterior_of(x: Any, y: Any) -> tuple[jg.Posterior, Any]:
    model = jg.models.Logistic(x.shape[1])
    return jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), (x, y)), model.init()


def ours(key: Any, x: Any, y: Any) -> Any:
    return jg.sample_nuts(key, *posterior_of(x, y), **SIZES).thetas


def with_numpyro(key: Any, x: Any, y: Any, dense: bool = False) -> Any:
    sampler = MCMC(NUTS(numpyro_logistic, dense_mass=dense), **SIZES, chain_method="sequential", progress_bar=False)
    sampler.run(key, x, y)
    return sampler.get_samples()


@jax.jit(static_argnames="dense")
def with_blackjax(key: Any, x: Any, y: Any, dense: bool = False) -> Any:
    posterior, init = posterior_of(x, y)

    def chain(key: Any) -> Any:
        warmup_key, key = jax.random.split(key)
        warmup = blackjax.window_adaptation(blackjax.nuts, posterior.log_density, is_mass_matrix_diagonal=not dense)
        state, parameters = warmup.run(warmup_key, init, SIZES["num_warmup"])[0]
        kernel = blackjax.nuts(posterior.log_density, **parameters)
        step = lambda state, key: ((following := kernel.step(key, state)[0]), following.position)
        return jax.lax.scan(step, state, jax.random.split(key, SIZES["num_samples"]))[1]

    return jax.tree.map(jax.numpy.concatenate, jax.lax.map(chain, jax.random.split(key, SIZES["num_chains"])))


PEERS = {
    "NumPyro": with_numpyro,
    "NumPyro, dense mass": functools.partial(with_numpyro, dense=True),
    "BlackJAX": with_blackjax,
    "BlackJAX, dense mass": functools.partial(with_blackjax, dense=True),
}


def _per_1000_draws(sampler: Any, rows: Any, num_keys: int) -> Timing:
    with timed() as timing:
        thetas = jax.block_until_ready(sampler(jax.random.key(0), *rows))
    more = (sampler(jax.random.key(seed), *rows) for seed in range(1, num_keys))
    thousands = np.mean([min_ess(each, SIZES["num_chains"]) for each in (thetas, *more)]) / 1000
    return Timing(timing.seconds / thousands, timing.compiling / thousands)


def measure(quick: bool) -> Iterator[Row]:
    for module in ("jgprior.inference", "scipy.stats"):  # loaded on first use; no sampler is timed on its imports
        importlib.import_module(module)
    for name, n in {"breast_cancer": 20}.items() if quick else TABLES.items():
        x, y = rows_of(name, n)
        rows = x[:, :2] if quick else x, y
        num_keys = 1 if n else 5  # the least ESS is noisy, and the small table can afford a mean
        if quick:
            labels = ["NumPyro, dense mass", "BlackJAX, dense mass"]
        else:
            labels = list(PEERS) if name in WITH_EVERY_PEER else ["NumPyro"]
        timing = _per_1000_draws(ours, rows, num_keys)
        for label in labels:
            yield Row(f"`{name}`", timing, label, _per_1000_draws(PEERS[label], rows, num_keys))
