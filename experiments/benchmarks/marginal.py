"""Seconds to reach ±0.1 nats on the logistic evidence of Ionosphere, beside BlackJAX's tempered SMC.

The error is the RMS distance of repeated estimates from the published −111.62, and time is scaled by
(error/0.1)². BlackJAX gets HMC moves whose dense mass matrix and step size adapt to its particles, in the best
settings of those tried. It has no option to start from a Laplace fit, so only the second row is like for like.
"""

import functools
from collections.abc import Iterator
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, Timing, rows_of, timed

EVIDENCE = -111.62
NUM_PARTICLES = 1280
MODEL = jg.models.Logistic(35, intercept=False)


def logistic_loss(theta: Any, batch: Any) -> Any:
    return MODEL.loss({"weight": theta}, batch)


def by_default(key: Any, posterior: jg.Posterior) -> Any:
    """The built-in model declares that it has one mode, so the default starts from Laplace's fit."""
    return jg.log_marginal(key, jg.Posterior(MODEL.loss, jg.priors.Normal(MODEL.init(), 1.0), posterior.data)).value


def from_prior(key: Any, posterior: jg.Posterior) -> Any:
    return jg.log_marginal(key, posterior).value


@jax.jit(static_argnames=["target_ess", "num_moves"])
def with_blackjax(key: Any, posterior: jg.Posterior, target_ess: float, num_moves: int) -> Any:
    def stage(carry: Any) -> Any:
        key, state, step_size, total = carry
        key, step_key = jax.random.split(key)
        covariance = jnp.cov(state.particles.T, aweights=state.weights)
        moves = {"step_size": step_size, "inverse_mass_matrix": covariance}
        smc = blackjax.adaptive_tempered_smc(
            posterior.prior.log_prob,
            lambda theta: -posterior.total_loss(theta),
            functools.partial(blackjax.hmc.build_kernel(), num_integration_steps=4),
            blackjax.hmc.init,
            blackjax.smc.extend_params(moves),
            blackjax.smc.resampling.systematic,
            target_ess,
            num_mcmc_steps=num_moves,
        )
        state, info = smc.step(step_key, state)
        step_size *= jnp.exp(info.update_info.acceptance_rate.mean() - 0.75)
        return key, state, jnp.minimum(step_size, 0.4), total + info.log_likelihood_increment

    prior_key, key = jax.random.split(key)
    first = blackjax.adaptive_tempered_smc.init(posterior.prior.sample(prior_key, NUM_PARTICLES))
    return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, stage, (key, first, 0.4, 0.0))[-1]


PEERS = (
    functools.partial(with_blackjax, target_ess=0.5, num_moves=4),
    functools.partial(with_blackjax, target_ess=0.8, num_moves=3),
)


def _to_reach_the_error(estimate: Any, posterior: jg.Posterior, num_runs: int) -> Timing:
    with timed() as timing:
        values = np.array([float(estimate(key, posterior)) for key in jax.random.split(jax.random.key(0), num_runs)])
    running = timing.running / num_runs * np.mean((values - EVIDENCE) ** 2) / 0.1**2
    return Timing(running + timing.compiling, timing.compiling)


def measure(quick: bool) -> Iterator[Row]:
    x, y = rows_of("ionosphere")
    x = np.column_stack([x, np.ones(len(x), x.dtype)])
    posterior = jg.Posterior(logistic_loss, jg.priors.Normal(jnp.zeros(x.shape[1]), 1.0), (x, y))
    cost = functools.partial(_to_reach_the_error, posterior=posterior, num_runs=1 if quick else 40)
    peer = min(map(cost, PEERS[:1] if quick else PEERS), key=lambda timing: timing.running)
    yield Row("the evidence of Ionosphere", cost(by_default), "BlackJAX's tempered SMC", peer)
    if not quick:
        yield Row("for a model not known to have one mode", cost(from_prior), "the same", peer)
