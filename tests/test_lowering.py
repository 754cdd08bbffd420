"""What a GPU or a TPU would be given, read without one."""

import re

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import logistic_loss, logistic_rows

import jgprior as jg
from jgprior._core.batches import Rows
from jgprior._core.loops import in_blocks
from jgprior.inference import MAP, MCLMC, NUTS, SGMCMC, VI, Ensemble, Laplace
from jgprior.inference.energy import Energy
from jgprior.inference.training import Training

ROWS = logistic_rows(0, 16)
ADAM = MAP(optax.adam(0.1), 100, 8)
PRECISE = {
    "L-BFGS": MAP(),
    "Laplace": Laplace(),
    "VI": VI(batch_size=8),
    "NUTS": NUTS(),
    "MCLMC": MCLMC(),
    "SG-MCMC": SGMCMC(batch_size=8),
}
TRAINING = {
    "Adam": ADAM,
    "ensemble": Ensemble(ADAM, 2),
    "VI": PRECISE["VI"],
    "SG-MCMC": PRECISE["SG-MCMC"],
    "a config's loop": Training(ADAM, 10, True, Rows(ROWS), 2),
}


def energy_of(method, rows):
    posterior = jg.Posterior.with_jensen_gap(logistic_loss, jg.priors.Normal(0.0, 1.0), rows, rows)
    return Energy(posterior, jnp.zeros(2), method.batch_size)


def whole_fit(method):
    def fit(key, rows):
        energy = energy_of(method, rows)
        return eqx.filter(method.finish(energy, method.iterate(key, energy)), eqx.is_array)

    return lambda *arguments: jax.tree.leaves(fit(*arguments))


def lowered(function, platform):
    return jax.export.export(jax.jit(function), platforms=[platform])(jax.random.key(0), ROWS).mlir_module()


def imprecise_products(text):
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line and "HIGHEST" not in line]


def evidence(key, rows):
    posterior = jg.Posterior.with_jensen_gap(logistic_loss, jg.priors.Normal(jnp.zeros(2), 1.0), rows, rows)
    return jg.log_marginal(key, posterior).value


def penalties_and_bounds(key, rows):
    gap, thetas = jg.JensenGap(logistic_loss, rows), jax.random.normal(key, (3, 2))
    gradient = jax.grad(lambda thetas: jg.map_samples(gap, thetas).sum())(thetas)
    return gradient, jg.bounds.kl_inverse(0.1, jg.inverse_rate(logistic_loss(thetas[0], rows), 0.1))


@pytest.mark.long
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", [*(PRECISE | TRAINING), "evidence", "penalties"])
def test_hot_paths_stay_on_the_device_and_keep_their_precision(name, platform):
    others = {"evidence": evidence, "penalties": penalties_and_bounds}
    text = lowered(others.get(name) or whole_fit((PRECISE | TRAINING)[name]), platform)
    assert not re.search("lapack|callback", text), "it would leave the device"
    if name in PRECISE or name == "evidence":
        assert not imprecise_products(text)


def test_a_product_of_default_precision_would_be_found():
    assert imprecise_products(lowered(lambda key, rows: logistic_loss(jnp.ones(2), rows), "cuda"))


def loops_around_products(jaxpr, platform, around=()):
    """For each matrix product, the loops that it is in, from the outside in."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jax.extend.core.jaxprs_in_params(equation.params))
        if name == "dot_general":
            yield around
        if platforms := equation.params.get("branches_platforms"):
            inner = [next(each for each, at in zip(inner, platforms, strict=True) if at is None or platform in at)]
        for each in inner:
            yield from loops_around_products(each, platform, around + (name,) * (name in ("while", "scan")))


@pytest.mark.parametrize("name", TRAINING)
def test_the_inner_loop_of_training_has_a_fixed_length(name, key):
    method = TRAINING[name]
    energy = energy_of(method, ROWS)
    state = eqx.filter_eval_shape(method.start, key, energy)
    jaxpr = eqx.filter_make_jaxpr(method.advance)(energy, state, jnp.asarray(0), jnp.asarray(5))[0].jaxpr
    innermost = lambda platform: max(loops_around_products(jaxpr, platform), key=len)[-1]
    assert [innermost(platform) for platform in ("cuda", "tpu", "cpu")] == ["scan", "scan", "while"]


@pytest.mark.parametrize(("begin", "end"), [(0, 0), (3, 4), (2, 10), (5, 18)])
def test_blocks_take_exactly_the_steps_that_were_asked_for(begin, end):
    step = lambda index, state: (state[0] * 2 + index, state[1].at[index].set(state[0]))
    first = jnp.asarray(1), jnp.zeros(32, int)
    wanted = jax.lax.fori_loop(begin, end, step, first)
    np.testing.assert_equal(*jax.device_get([in_blocks(begin, end, step, first, 4), wanted]))
    found = in_blocks(begin, end, step, first, 4, lambda state: state[1])
    np.testing.assert_equal(*jax.device_get([(found[0], found[1][:end]), (wanted[0], wanted[1][:end])]))
