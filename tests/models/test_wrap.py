import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from problems import logistic_rows
from scipy import special

import jgprior as jg

X = np.random.default_rng(0).normal(size=(6, 3)).astype("f")
Y = np.arange(6) % 2


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.BatchNorm(use_running_average=True)(x))


def networks(library, key):
    """The model, its own logits, and the number of parameters to train."""
    if library == "equinox":
        network = eqx.nn.MLP(3, 2, 4, 1, key=key)
        return jg.models.wrap(network, frozen=["layers.0"]), jax.vmap(network)(X), 10
    if library == "linen":
        variables = Normalised().init(key, X)
        return jg.models.wrap(Normalised().apply, variables), Normalised().apply(variables, X), 14
    if library == "nnx":
        rngs = nnx.Rngs(0)
        network = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
        model = jg.models.wrap(network)
        network.eval()
        return model, network(X), 14
    weight = jax.random.normal(key, (3, 2))
    return jg.models.wrap(lambda weight, x: x @ weight, weight), X @ weight, 6


@pytest.mark.parametrize("library", ["equinox", "linen", "nnx", "function"])
def test_any_network_becomes_a_model_without_its_state(library, key):
    model, logits, size = networks(library, key)
    theta = model.init()
    np.testing.assert_allclose(model.loss(theta, (X, Y)), -special.log_softmax(logits, 1)[range(6), Y], atol=1e-5)
    assert sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(theta, eqx.is_inexact_array))) == size
    fit = jg.fit_map(jg.Posterior(model.loss, jg.priors.Normal(theta, 1.0), (X, Y)), theta)
    assert jg.evaluate(model, fit.draws(key, 1), (X, Y)).loss < model.loss(theta, (X, Y)).mean()


def test_what_is_no_model_is_pointed_to_wrap(key):
    class Probabilities(eqx.Module):
        init = lambda self, key: jnp.zeros(3)
        loss = lambda self, theta, batch: (batch[0] @ theta) ** 2
        predict = lambda self, theta, x: jax.nn.sigmoid(x @ theta)

    for model in (lambda theta, batch: batch[0] @ theta, Probabilities()):
        for call in (jg.predict, jg.evaluate):
            with pytest.raises(jg.InputError, match="wrap"):
                call(model, jnp.zeros((1, 3)), X if call is jg.predict else (X, Y))
        with pytest.raises(jg.InputError, match="wrap"):
            jg.certify(key, model, (X, Y))


@pytest.mark.long
def test_fine_tuning_keeps_a_good_source_and_leaves_a_bad_one(key, tmp_path):
    truth = np.random.default_rng(0).normal(size=20).astype("f")
    data, test, source = (logistic_rows(seed, n, truth) for seed, n in enumerate((40, 2000, 200), start=1))
    apply, found = lambda params, x: (x @ params["weight"])[:, 0], {}
    for sign in (1, -1):
        model = jg.models.wrap(apply, {"weight": sign * truth[:, None]})
        found[sign] = jg.fine_tune(key, model, data, source, learning_rate=0.03)
    loss = lambda thetas: jg.evaluate(model, thetas, test).loss
    assert (found[1].source_helps, found[-1].source_helps) == (True, False)
    assert loss(found[1].thetas) < loss({"weight": truth[None, :, None]}) + 0.05
    assert loss(found[-1].thetas) < np.log(2)

    jg.priors.save(tmp_path / "p.npz", found[1].prior)
    prior, theta = jg.priors.load(tmp_path / "p.npz", like=model.init()), model.init()
    slope = jax.grad(prior.log_prob)(theta)
    assert prior.log_prob(theta) == found[1].prior.log_prob(theta)
    assert prior.log_prob(optax.tree.add_scale(theta, 1e-4, slope)) > prior.log_prob(theta)
