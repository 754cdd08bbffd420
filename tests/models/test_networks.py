"""The MLP and the CNN, with every way of fitting them."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

import jgprior as jg
from jgprior._core.trees import take_sample


def images(seed, n):
    """Noise, with a bright top row in one class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return np.float32(rng.normal(0, 0.5, (n, 9)) + np.outer(2 * y - 1, np.arange(9) < 3)), y


def learned(key, model, posterior, init):
    family, options = jg.priors.LayerwiseGaussian(init), {"tilt_weight": 0, "validation": 0, "num_tasks": 4}
    return jg.learn_prior(key, model, family, posterior.data, 10, num_steps=100, **options).base.sample(key, 20)


METHODS = {
    "map": lambda key, m, p, init: jg.fit_map(p, init, batch_size=32).draws(key, 1),
    "laplace": lambda key, m, p, init: jg.fit_laplace(p, init).sample(key, 20),
    "vi": lambda key, m, p, init: jg.fit_vi(key, p, init, batch_size=32, num_steps=300).sample(key, 20),
    "ensemble": lambda key, m, p, init: jg.fit_ensemble(key, p, init, num_members=2, batch_size=32).thetas,
    "sgmcmc": lambda key, m, p, init: jg.sample_sgmcmc(key, p, init, batch_size=32, num_samples=20).thetas,
    "learned prior": learned,
    "certificate": lambda key, m, p, init: jg.certify(key, m, p.data, num_steps=20, num_draws=500).sample(key, 20),
}


@pytest.mark.long
def test_every_method_fits_a_network(key):
    model = jg.models.CNN(9, 2, channels=[2], width=3, activation="tanh")  # its head is an MLP
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 0.7), images(0, 200))
    for name, method in METHODS.items():
        with warnings.catch_warnings(action="ignore", category=jg.FitWarning):  # the runs are cut short
            thetas = method(key, model, posterior, model.init(key))
        assert jg.model_average_loss(model.loss, thetas, images(1, 200)) < 0.35, name


def test_the_cnn_matches_scipy(key):
    model = jg.models.CNN(30, image_shape=(5, 3, 2), channels=[1], activation="tanh")
    theta, x = model.init(key), np.random.default_rng(0).normal(size=(5, 3, 2))
    layer = theta["convolutions"][0]
    summed = sum(signal.correlate2d(x[..., colour], layer.weight[0, colour], "same") for colour in range(2))
    wanted = theta["network"](np.tanh(summed[::2, ::2] + layer.bias[0]).ravel())
    np.testing.assert_allclose(model.outputs(theta, x.reshape(1, 30))[0], wanted, rtol=1e-4)
    with pytest.raises(jg.InputError, match="image_shape"):
        jg.models.CNN(30)


def test_drawing_units_is_drawing_a_network_per_row(key):
    model, x = jg.models.MLP(3, 2, width=2, depth=2, activation="relu"), jnp.array([[2.0, -1.0, 0.5]])
    q = jg.priors.Normal(model.init(key), 0.6)
    by_units = eqx.filter_jit(model.sample_outputs)(key, q.loc, q.scale, jnp.tile(x, (20_000, 1)))
    thetas = q.sample(jax.random.key(1), 20_000)
    by_weights = eqx.filter_jit(jax.vmap(lambda index: model.outputs(take_sample(thetas, index), x)[0]))(
        jnp.arange(20_000)
    )
    for direction in ([1, 0], [1, -1], [1, 1]):
        assert stats.ks_2samp(np.dot(by_units, direction), np.dot(by_weights, direction)).pvalue > 0.01
