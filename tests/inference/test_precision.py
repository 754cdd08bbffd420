"""Accelerators round products unless asked not to. A CPU does not, so these read what the compiler is asked for."""

import jax
import jax.numpy as jnp
import pytest
from problems import logistic_loss, logistic_rows

import jgprior as jg
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import devices

ROWS, START = logistic_rows(0, 20), jnp.zeros(2)
CALLS = {
    "nuts": lambda key, posterior: jg.sample_nuts(key, posterior, START, num_warmup=2, num_samples=4, num_chains=1),
    "sgmcmc": lambda key, posterior: jg.sample_sgmcmc(key, posterior, START, batch_size=8, num_samples=4),
    "laplace": lambda key, posterior: jg.fit_laplace(posterior, START),
    "evidence": lambda key, posterior: jg.log_marginal(key, posterior, effort=jg.Annealing(2, 8)),
    "vi": lambda key, posterior: jg.fit_vi(key, posterior, START, num_steps=2),
}


def precisions_seen(call):
    seen = set()

    def loss(theta, batch):
        found = jax.make_jaxpr(lambda: jnp.ones(2) @ jnp.ones(2))().eqns[-1].params["precision"]
        jax.debug.callback(lambda: seen.add(found and found[0]))  # a check of shapes is traced, but never runs
        return logistic_loss(theta, batch)

    jax.block_until_ready(call(loss))
    jax.effects_barrier()
    return seen


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_inference_asks_for_full_precision_itself(key, name):
    posterior = lambda loss: jg.Posterior(loss, jg.priors.Normal(START, 1.0), ROWS)
    trace = lambda loss: CALLS[name](key, posterior(loss))
    assert precisions_seen(trace) == {jax.lax.Precision.HIGHEST}
    assert jax.config.jax_default_matmul_precision is None


def test_a_training_step_keeps_the_users_precision():
    assert precisions_seen(lambda loss: jax.grad(jg.JensenGap(loss, ROWS))(START)) == {None}


def test_float64_is_refused_on_a_tpu(monkeypatch, cli):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(jg.InputError, match="run.x64=false"):
        devices.configure(Run())
