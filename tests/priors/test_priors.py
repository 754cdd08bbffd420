import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx, logistic_rows
from scipy import stats

import jgprior as jg
from jgprior import priors

LOC = {"a": jnp.array([1.0, -1.0]), "b": jnp.array(0.5), "f": jnp.tanh}
THETA = {"a": jnp.array([0.2, 0.3]), "b": jnp.array(-1.0), "f": jnp.tanh}
MEAN, POINT, SCALES = [1, -1, 0.5], [0.2, 0.3, -1], np.array([2, 2, 0.5])
PRECISION = np.array([[2, 0.9, 0], [0.9, 1, 0.2], [0, 0.2, 3]])
SCALE = {"a": 2.0, "b": 0.5, "f": None}
CASES = {
    "normal": (priors.Normal(LOC, SCALE), stats.norm.logpdf(POINT, MEAN, SCALES).sum(), np.diag(SCALES**2)),
    "laplace": (priors.Laplace(LOC, SCALE), stats.laplace.logpdf(POINT, MEAN, SCALES).sum(), np.diag(2 * SCALES**2)),
    "multivariate": (
        priors.MultivariateNormal(LOC, precision=PRECISION),
        stats.multivariate_normal.logpdf(POINT, MEAN, np.linalg.inv(PRECISION)),
        np.linalg.inv(PRECISION),
    ),
    "mixture": (
        priors.Mixture([priors.Normal(LOC, 1.0), priors.Normal(LOC, 2.0)], [3, 1]),
        np.log(0.75 * stats.norm.pdf(POINT, MEAN, 1).prod() + 0.25 * stats.norm.pdf(POINT, MEAN, 2).prod()),
        1.75 * np.eye(3),
    ),
}


@pytest.mark.parametrize(("prior", "log_prob", "covariance"), CASES.values(), ids=CASES)
def test_density_and_draws_match_scipy(prior, log_prob, covariance, key):
    assert prior.log_prob(THETA) == approx(log_prob, rel=1e-5)
    thetas = prior.sample(key, 50_000)
    draws = np.column_stack([thetas["a"], thetas["b"]])
    assert thetas["f"] is jnp.tanh
    np.testing.assert_allclose(draws.mean(0), MEAN, atol=0.05)
    np.testing.assert_allclose(np.cov(draws.T), covariance, rtol=0.05, atol=0.1)
    with pytest.raises(jg.InputError, match="shapes"):
        prior.log_prob({**THETA, "a": jnp.zeros((2, 1))})


def test_bad_parameters_are_refused():
    with pytest.raises(jg.InputError, match="scale"):
        priors.Normal(LOC, 0.0)
    with pytest.raises(jg.InputError, match="not positive definite"):
        priors.MultivariateNormal(jnp.zeros(2), precision=jnp.ones((2, 2)))


@pytest.mark.long
def test_cov_yx_is_the_curvature_of_the_jensen_gap_prior_at_zero():
    rows, model = logistic_rows(0, 200), jg.models.Logistic(2)
    base = priors.Normal(model.init(), 10.0)
    exact = priors.Tilted(base, jg.JensenGap(model.loss, rows, 0.5), 40)
    hessian = jax.hessian(lambda z: -exact.log_prob({"bias": z[0], "weight": z[1:]}))(jnp.zeros(3))
    np.testing.assert_allclose(priors.cov_yx(base, rows, 40 * 0.5**2 / 4).precision, hessian, atol=1e-5)


def test_singular_cov_yx_stays_proper_in_float32():
    x = np.eye(3)[np.arange(30) % 3] - 1 / 3
    prior = priors.cov_yx(priors.Normal(jnp.zeros(3), 10.0), (x, np.arange(30) % 2), 1e7)
    assert np.ones(3) @ prior.covariance @ np.ones(3) / 3 == approx(100, rel=0.01)


def test_g_prior_is_the_product_of_two_gaussians():
    x = np.random.default_rng(0).normal(size=(50, 2)) + 1
    base = priors.Normal({"weight": jnp.ones(2), "bias": jnp.array(3.0)}, 2.0)
    prior, precision = priors.g_prior(base, x, 5.0, spare=["bias"]), 5 * x.T @ x / 50 + np.eye(2) / 4
    np.testing.assert_allclose(
        prior.precision, np.block([[0.25, np.zeros(2)], [np.zeros((2, 1)), precision]]), atol=1e-5
    )
    np.testing.assert_allclose(prior.loc["weight"], np.linalg.solve(precision, np.ones(2) / 4), atol=1e-6)
    assert prior.loc["bias"] == approx(3)


def test_a_spared_parameter_keeps_the_base():
    model = jg.models.Logistic(2)
    base, gap = priors.Normal(model.init(), 2.0), jg.JensenGap(model.loss, logistic_rows(0, 50))
    theta = {"weight": jnp.ones(2), "bias": jnp.array(1.0)}
    gradient = jax.grad(priors.Tilted(base, gap, 50, spare=["bias"]).log_prob)(theta)
    assert gradient["bias"] == approx(-0.25)
    assert abs(gradient["weight"][0] + 0.25) > 1
    with pytest.raises(jg.InputError, match="Did you mean 'bias'"):
        priors.Tilted(base, gap, 50, spare=["biass"]).log_prob(theta)
