"""MCLMC, the starts of members and chains, and Laplace's approximation of a network."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import Conjugate, TiltedLogistic, approx
from scipy import special, stats

import jgprior as jg
from jgprior._core.trees import flatten, flatten_samples, ravel, take_sample
from jgprior.inference import curvature

SHORT = {"num_warmup": 40, "num_samples": 250, "thinning": 8, "descent_steps": 200}


def test_mclmc_finds_a_correlated_conjugate_posterior(key):
    problem = Conjugate()
    samples = jg.sample_mclmc(key, problem.posterior(0.5), jnp.zeros(3), **SHORT | {"thinning": 24})
    problem.check(0.5, samples.thetas.mean(0), np.cov(samples.thetas.T))
    assert 0.5e-3 < samples.diagnostics.energy_error.mean() < 3e-3  # the tuning discounts rare, large errors


@pytest.mark.long
@pytest.mark.optimised
def test_mclmc_samples_a_tilted_posterior_alike_on_threads_vmapped_and_in_pieces(key, x64):
    problem, method = TiltedLogistic(), jg.inference.MCLMC(**SHORT)
    thetas = jg.sample_mclmc(key, problem.posterior(), jnp.zeros(2), **SHORT).thetas
    np.testing.assert_allclose((thetas.mean(0) - problem.mean) / problem.sd, 0, atol=0.12)
    np.testing.assert_allclose(thetas.std(0), problem.sd, rtol=0.1)
    np.testing.assert_array_equal(method.fit(key, problem.posterior(), jnp.zeros(2), lambda *_: None).thetas, thetas)
    vmapped = jax.jit(lambda key: method.fit(key, problem.posterior(), jnp.zeros(2)).thetas)(key)
    np.testing.assert_allclose((vmapped.mean(0) - problem.mean) / problem.sd, 0, atol=0.12)


@pytest.mark.long
def test_mclmc_takes_one_parameter_and_names_chains_that_predict_differently(key):
    two_modes = lambda theta, x: -jnp.logaddexp(-200 * (theta - 1) ** 2, -200 * (theta + 1) ** 2 - 3) + 0 * x
    posterior, spread = jg.Posterior(two_modes, jg.priors.Normal(0.0, 9.0), jnp.ones(1)), jax.random.normal
    with pytest.warns(jg.FitWarning, match="disagree in their predictions"):
        thetas = jg.sample_mclmc(key, posterior, jnp.zeros(()), make_init=spread, num_chains=8, **SHORT).thetas
    assert abs(thetas).std() == approx(0.05, rel=0.1)


@pytest.mark.parametrize("fit", [jg.fit_ensemble, jg.sample_mclmc])
def test_identical_starts_are_an_error(key, fit):
    model = jg.models.wrap(lambda w, x: x @ w, jnp.ones((2, 3)))
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), (jnp.ones((4, 2)), jnp.arange(4) % 3))
    with pytest.raises(jg.InputError, match="identical"):
        fit(key, posterior, model.init(), make_init=model.init)


def test_layer_scales_is_a_t_for_each_array(key):
    theta = {"a": jnp.array([[0.3, -1.0], [2.0, 0.1]]), "b": jnp.array(-0.4)}
    prior = jg.priors.LayerScales(theta)
    wanted = stats.multivariate_t(shape=0.02 * np.eye(4), df=2).logpdf(theta["a"].ravel())
    assert prior.log_prob(theta) == approx(wanted + stats.t(2, scale=0.02**0.5).logpdf(-0.4), rel=1e-5)
    radii = np.mean(prior.sample(key, 4000)["a"] ** 2, axis=(1, 2)) / 0.02
    assert stats.kstest(radii, stats.f(4, 2).cdf).pvalue > 0.01


def test_varying_noise_is_a_normal_whose_scale_follows_the_inputs(key):
    model, (x, y) = jg.models.MLP(3, width=4, varying_noise=True), Conjugate(20).data
    theta = model.init(key) | {"noise": jnp.array([1.0, -2, 0.5, 0]), "log_scale": jnp.array(0.3)}
    first = theta["network"].layers[0]
    sds = np.exp(0.3 + 3 * np.tanh(np.tanh(x @ first.weight.T + first.bias) @ theta["noise"] / 3))
    wanted = -stats.norm.logpdf(y, jax.vmap(theta["network"])(x), sds)
    np.testing.assert_allclose(model.loss(theta, (x, y)), wanted, rtol=1e-4)
    np.testing.assert_allclose(model.predict(theta, x).scale, sds, rtol=1e-4)
    with pytest.raises(jg.InputError, match="varying_noise"):
        jg.models.MLP(3, 2, varying_noise=True)


@pytest.fixture(scope="module")
def trained():
    x = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    rows, model = (x, (x[:, 0] > 0) + 1 * (x[:, 1] > x[:, 0])), jg.models.MLP(2, 3, width=5)
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), rows)
    return model, posterior, jg.fit_map(posterior, model.init(jax.random.key(0))).theta


def gauss_newton(model, theta, x):
    z, unravel = ravel(theta)
    jacobian, chances = (
        jax.jacobian(lambda z: model.outputs(unravel(z), x))(z),
        special.softmax(model.outputs(theta, x), 1),
    )
    hessians = chances[:, :, None] * (np.eye(3) - chances[:, None])
    return np.einsum("nai,nab,nbj->ij", jacobian, hessians, jacobian), jacobian


@pytest.mark.long
def test_the_last_layers_gaussian_has_its_exact_curvature_and_leaves_the_body(key, trained):
    model, posterior, theta = trained
    fit = jg.fit_laplace(posterior, theta, last_layer=True)
    order = 15 + np.r_[np.arange(15).reshape(3, 5).T.ravel(), 15:18]
    precision = gauss_newton(model, theta, posterior.data[0])[0][np.ix_(order, order)] + np.eye(18)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(precision), atol=1e-3)
    wanted = posterior.log_density(theta) + 9 * np.log(2 * np.pi) - np.linalg.slogdet(precision)[1] / 2
    assert fit.log_marginal == approx(wanted, abs=0.01)
    draws = flatten_samples(fit.sample(key, 4))
    assert (draws[:, :15] == flatten(theta)[:15]).all()
    np.testing.assert_allclose(draws.mean(0), flatten(theta), atol=1e-5)
    with pytest.warns(jg.FitWarning, match="not trained"):
        jg.fit_laplace(posterior, model.init(key), last_layer=True)


@pytest.mark.long
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_large_diagonal_is_exact_and_predicts_through_the_linearised_network(key, trained, wrapped, monkeypatch):
    monkeypatch.setattr(curvature, "MAX_EXACT_DIAGONAL", 10)
    built_in, posterior, theta = trained
    model, x = jg.models.wrap(built_in.outputs, theta) if wrapped else built_in, posterior.data[0][:50]
    fit = jg.fit_laplace(jg.Posterior(model.loss, posterior.prior, (x, posterior.data[1][:50])), theta, diagonal=True)
    matrix, jacobian = gauss_newton(built_in, fit.theta, x)
    np.testing.assert_allclose(fit.scale, (np.diag(matrix) + 1) ** -0.5, rtol=1e-3)
    assert fit.log_marginal_stderr < 1e-4
    draw = take_sample(fit.sample(key, 1), 0)
    wanted = model.outputs(fit.theta, x) + jacobian @ (flatten(draw) - flatten(fit.theta))
    np.testing.assert_allclose(fit.linearised(model).predict(draw, x).logits, wanted, atol=1e-4)


def test_an_estimated_evidence_is_within_its_stated_error(key):
    x = np.random.default_rng(0).normal(size=(30, 2100))
    posterior = jg.Posterior(lambda theta, x: (x @ theta) ** 2 / 2, jg.priors.Normal(0.0, 0.1), x)
    fit = jg.fit_laplace(posterior, jnp.zeros(2100), diagonal=True)
    wanted = -np.log1p((x**2).sum(0) / 100).sum() / 2
    assert 0 < abs(fit.log_marginal - wanted) < 3 * fit.log_marginal_stderr < 20


def test_the_size_error_recommends_the_last_layer(key):
    model = jg.models.wrap(eqx.nn.MLP(200, 2, 64, 1, key=key))
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 1.0), (jnp.ones((2, 200)), jnp.arange(2)))
    with pytest.raises(jg.InputError, match="last_layer=True for a network"):
        jg.fit_laplace(posterior, model.init())
