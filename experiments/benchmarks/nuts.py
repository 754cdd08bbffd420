"""Minimum ESS per second of `sample_nuts` beside stock NumPyro, with set-up and compilation included.

Both draw 4 chains of 500 + 1,000 from logistic regression with N(0, 1) priors, in float32.
"""

import jax
from numpyro.infer import MCMC, NUTS

import jgprior as jg
from experiments.benchmarks.common import cold, min_ess, numpyro_logistic, rows_of

TABLES = {"german_credit": None, "adult": 4000, "spambase": 4000, "mushroom": 4000}


def main(quick: bool = False) -> None:
    for name, n in list(TABLES.items())[: 1 if quick else None]:
        x, y = rows_of(name, n)
        model, key = jg.models.Logistic(x.shape[1]), jax.random.key(0)
        sizes = {"num_warmup": 500, "num_samples": 1000, "num_chains": 4}
        with cold() as ours:
            posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), (x, y))
            samples = jax.block_until_ready(jg.sample_nuts(key, posterior, model.init(), **sizes))
        with cold() as stock:
            sampler = MCMC(NUTS(numpyro_logistic), **sizes, chain_method="sequential", progress_bar=False)
            sampler.run(key, x, y)
            draws = jax.block_until_ready(sampler.get_samples())
        rates = []
        for label, timing, thetas in (("jgprior", ours, samples.thetas), ("NumPyro", stock, draws)):
            rates.append((ess := min_ess(thetas, 4)) / timing.seconds)
            print(f"{name:14} {label}  ESS {ess:5.0f} in {timing.seconds:5.1f} s (compiling {timing.compiling:.1f} s)")
        print(f"{name:14} {rates[0] / rates[1]:.1f}× the ESS per second; {samples.diagnostics.coordinates}", flush=True)
