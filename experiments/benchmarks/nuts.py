"""Minimum ESS per second of `sample_nuts` beside NumPyro and BlackJAX, with set-up included.

Each draws 4 chains of 500 + 1,000 from logistic regression with N(0, 1) priors, in float32. The peers run their
chains one after another; BlackJAX does so inside one compiled program.
"""

import functools
import importlib
from typing import Any

import blackjax
import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jgprior as jg
from experiments.benchmarks.common import min_ess, numpyro_logistic, rows_of, timed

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


SAMPLERS = {
    "jgprior": ours,
    "NumPyro": with_numpyro,
    "NumPyro, dense mass": functools.partial(with_numpyro, dense=True),
    "BlackJAX": with_blackjax,
    "BlackJAX, dense mass": functools.partial(with_blackjax, dense=True),
}


def main(quick: bool = False) -> None:
    for module in ("jgprior.inference", "scipy.stats"):  # loaded on first use; no sampler is timed on its imports
        importlib.import_module(module)
    for name, n in list(TABLES.items())[: 1 if quick else None]:
        rows, found = rows_of(name, n), {}
        for label, sampler in list(SAMPLERS.items())[: None if name in WITH_EVERY_PEER else 2 : 2 if quick else 1]:
            with timed() as timing:
                thetas = jax.block_until_ready(sampler(jax.random.key(0), *rows))
            # The least ESS is noisy, so on the small table it is the mean of five keys.
            more = (sampler(jax.random.key(seed), *rows) for seed in range(1, 1 if n or quick else 5))
            ess = np.mean([min_ess(each, SIZES["num_chains"]) for each in (thetas, *more)])
            found[label] = ess / timing.seconds, ess / timing.running
            in_all, running = (first / second for first, second in zip(found["jgprior"], found[label], strict=True))
            lead = f"; jgprior is {in_all:.1f}× in all, {running:.1f}× without compiling" * (sampler is not ours)
            print(f"{name:14} {label:20} ESS {ess:5.0f} in {timing}{lead}", flush=True)
