import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx
from scipy import special, stats

import jgprior as jg
from jgprior import models

rng = np.random.default_rng(0)
X = rng.normal(size=(20, 3))
CASES = {
    "linear": (models.LinearGaussian(3), rng.normal(size=20)),
    "logistic": (models.Logistic(3), rng.integers(2, size=20)),
    "softmax": (models.Softmax(3, 4), rng.integers(4, size=20)),
    "mlp classifier": (models.MLP(3, 4, width=5), rng.integers(4, size=20)),
    "mlp regression": (models.MLP(3, width=5, noise_scale=0.5), rng.normal(size=20)),
}


def random_theta(model, key):
    thetas = jg.priors.Normal(model.init(key), 1.0).sample(key, 1)
    return jax.tree.map(lambda leaf: leaf[0] if isinstance(leaf, jax.Array) else leaf, thetas)


@pytest.mark.parametrize(("model", "y"), CASES.values(), ids=CASES)
def test_loss_is_numpyros_negative_log_likelihood(model, y, key):
    theta = random_theta(model, key)
    np.testing.assert_allclose(model.loss(theta, (X, y)), -model.predict(theta, X).log_prob(y), rtol=1e-4, atol=1e-6)
    with pytest.raises(jg.InputError, match=r"y must have shape \(20,\)"):
        model.loss(theta, (X, y[:, None]))


@pytest.mark.parametrize("label", [-1, 4, 0.5, np.nan])
@pytest.mark.parametrize("name", ["logistic", "softmax"])
def test_labels_out_of_range_are_refused_or_nan_when_traced(name, label):
    model, y = CASES[name]
    y = np.r_[y[:5], label, y[6:]]
    with pytest.raises(jg.InputError, match="row 5"):
        jg.Posterior(model.loss, jg.priors.Flat(), (X, y))
    assert np.flatnonzero(np.isnan(jax.jit(lambda y: model.loss(model.init(), (X, y)))(y))).tolist() == [5]


def test_mixture_density_matches_scipy(key):
    model = models.GaussianMixture(3, 2)
    theta = random_theta(model, key)
    components = stats.norm.logpdf(X[:, None], theta["loc"], np.exp(theta["log_scale"])).sum(-1)
    wanted = -special.logsumexp(components + special.log_softmax(theta["logits"]), axis=1)
    np.testing.assert_allclose(model.loss(theta, X), wanted, rtol=1e-5)
    np.testing.assert_allclose(-model.predict(theta).log_prob(X), wanted, rtol=1e-5)


def test_linear_gaussian_closed_forms_match_monte_carlo(key):
    simulator = models.LinearGaussianSimulator([1.0, -1.0], [[1.0, 0.6], [0.6, 2.0]], 0.5)
    model, theta = (
        models.LinearGaussian(2),
        {"weight": jnp.array([0.5, -0.8]), "bias": jnp.array(0.4), "log_scale": jnp.array(-0.2)},
    )
    losses = np.float64(model.loss(theta, simulator.sample(key, 400_000)))
    assert simulator.risk(model, theta) == approx(losses.mean(), rel=0.005)
    for lam in (0.01, 0.5, 4.0):
        wanted = lam * losses.mean() + np.log(np.exp(-lam * losses).mean())
        assert simulator.gap(model.loss, lam)(theta) == approx(wanted, rel=0.02)


def test_logistic_simulator_draws_from_its_population(key):
    simulator = models.logistic_simulator(key, [2.0, 0.0], support=50)
    (x, y), ((support, labels), weights) = simulator.sample(key, 100_000), simulator.population()
    np.testing.assert_allclose((x * y[:, None]).mean(0), weights @ (support * labels[:, None]), atol=0.01)
    assert y[x[:, 0] > 1].mean() > 0.85


def test_the_logistic_loss_and_its_derivatives_have_float32s_precision():
    z = np.float32(np.r_[np.linspace(-80, 80, 2001), 0, 1e-8])
    loss = lambda z: models.Logistic(1, intercept=False).loss({"weight": z[None]}, (np.ones((1, 1)), np.zeros(1)))[0]
    found = jax.jit(jax.vmap(lambda z: (loss(z), jax.grad(loss)(z), jax.hessian(loss)(z))))(z)
    exact = np.float64(z)
    np.testing.assert_allclose(found[:2], [np.logaddexp(0, exact), special.expit(exact)], rtol=5e-7)
    np.testing.assert_allclose(found[2], special.expit(exact) * special.expit(-exact), rtol=1e-6, atol=2e-7)
