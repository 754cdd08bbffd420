"""A sweep of 8 λ × 8 seeds of logistic regression, beside NumPyro loops, with compilation included.

Each seed draws 300 training rows of German credit. The plain loop builds a new optimiser or sampler for each
trial; the other compiles once. jgprior's time includes scoring every trial and writing the run folder.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import jgprior as jg
from experiments.benchmarks.common import Row, min_ess, numpyro_logistic, run_sweep, timed
from jgprior.runner.recipes.problem import make_batches

SIZES = {"num_warmup": 300, "num_samples": 500, "num_chains": 1}


def numpyro_map(key: Any, x: Any, y: Any, lam: Any) -> dict[str, Any]:
    guide = autoguide.AutoDelta(numpyro_logistic)
    svi = SVI(numpyro_logistic, guide, numpyro.optim.Adam(0.03), Trace_ELBO())
    found = guide.median(svi.run(key, 1000, x, y, lam, progress_bar=False).params)
    return jax.tree.map(lambda leaf: leaf[None], found)


def numpyro_nuts(key: Any, x: Any, y: Any, lam: Any) -> dict[str, Any]:
    sampler = MCMC(NUTS(numpyro_logistic), **SIZES, progress_bar=False)
    sampler.run(key, x, y, lam)
    return sampler.get_samples()


def measure(quick: bool) -> Iterator[Row]:
    grid = {"lam": np.geomspace(0.1, 2, 1 if quick else 8).tolist(), "seed": "0..0" if quick else "0..7"}
    for inference, one_trial in (({"name": "map"}, numpyro_map), ({"name": "nuts", **SIZES}, numpyro_nuts)):
        settings = {
            "data": {"name": "breast_cancer", "n": 20} if quick else {"name": "german_credit", "n": 300},
            "prior.base_scale": 1,
            "inference": inference,
            "grid": grid,
        }
        with tempfile.TemporaryDirectory() as folder:
            timings, sweep = {"jgprior": run_sweep(settings, folder)}, (run := jg.load_run(folder)).config
            fits = {"jgprior": [run.thetas(trial.id) for trial in sweep.trials]}
        rows = [make_batches(trial.settings) for trial in sweep.trials]
        for label, fit in (("a loop that compiles once", jax.jit(one_trial)), ("a plain NumPyro loop", one_trial)):
            with timed() as timings[label]:
                trials = zip(sweep.trials, rows, strict=True)
                fits[label] = jax.block_until_ready(
                    [fit(jax.random.key(t.settings.seed), *r.train, t.settings.lam) for t, r in trials]
                )
        model = jg.models.Logistic(rows[0].train[0].shape[1])
        qualities = {}
        for label, thetas in fits.items():
            losses = [jg.model_average_loss(model.loss, each, r.test) for each, r in zip(thetas, rows, strict=True)]
            qualities[label] = f"{np.mean(losses):.3f}"
            if inference["name"] == "nuts":
                qualities[label] += f" (ESS {np.median([min_ess(each, 1) for each in thetas]):.0f})"
        ours = timings.pop("jgprior")
        for label, timing in timings.items():
            note = f"loss {qualities['jgprior']} against {qualities[label]}"
            yield Row(f"{len(rows)} trials of {inference['name'].upper()}", ours, label, timing, note)
