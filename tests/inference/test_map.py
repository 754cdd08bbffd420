import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import Conjugate, TiltedLogistic, approx, as_stream, logistic_loss, logistic_rows, squared_loss
from sklearn.linear_model import Lasso, LogisticRegression

import jgprior as jg

FLAT = jg.priors.Flat()


def test_logistic_map_matches_scikit_learn():
    x, y = logistic_rows(0, 300, (1, -2, 0.5, 0))
    fit = jg.fit_map(jg.Posterior(logistic_loss, jg.priors.Normal(0.0, 0.5), (x, y)), jnp.zeros(4))
    wanted = LogisticRegression(C=0.25, fit_intercept=False, tol=1e-10).fit(x, y).coef_[0]
    assert fit.converged
    np.testing.assert_allclose(fit.theta, wanted, atol=1e-4)


@pytest.mark.parametrize(
    "prior",
    [jg.priors.Laplace(jnp.zeros(3), 1 / 60), jg.priors.Tilted(FLAT, jg.priors.L1(), 60.0)],
    ids=["base", "tilt"],
)
def test_l1_matches_the_lasso_and_its_zeros(prior):
    problem = Conjugate()
    wanted = Lasso(60 / 200, fit_intercept=False, tol=1e-12, max_iter=100_000).fit(*problem.data).coef_
    assert (wanted == 0).any()
    np.testing.assert_allclose(
        jg.fit_map(jg.Posterior(squared_loss, prior, problem.data), jnp.zeros(3)).theta, wanted, atol=2e-4
    )


@pytest.mark.parametrize("optimizer", [None, optax.adam(optax.cosine_decay_schedule(0.05, 3000))])
@pytest.mark.parametrize("wrap", [lambda rows: rows, as_stream], ids=["memory", "stream"])
@pytest.mark.long
def test_minibatch_map_finds_the_mode_under_a_minibatched_tilt(optimizer, wrap):
    problem = TiltedLogistic()
    fit = jg.fit_map(problem.posterior(wrap), jnp.zeros(2), batch_size=8, max_steps=3000, optimizer=optimizer)
    np.testing.assert_allclose(fit.theta, problem.mode, atol=0.07)


@pytest.mark.long
def test_an_equinox_network_is_a_theta(key, x64):
    x = np.linspace(-2, 2, 40)[:, None]
    model, y = jg.models.MLP(1, width=8, noise_scale=0.1), np.sin(2 * x[:, 0])
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 3.0), (x, y))
    assert jnp.abs(model.predict(jg.fit_map(posterior, model.init(key)).theta, x).mean - y).max() < 0.1
    ensemble = jg.fit_ensemble(key, posterior, model.init(key), num_members=3, make_init=model.init)
    assert jg.evaluate(model, ensemble.thetas, (x, y)).rmse < 0.05
    assert ensemble.thetas["network"].layers[0].weight.std(0).max() > 0.1


def test_the_jensen_gap_prior_biases_the_fit_as_the_theory_says():
    bernoulli = (np.ones((1000, 1)), np.arange(1000) < 100)
    fitted = lambda **keywords: jax.nn.sigmoid(
        jg.fit_map(
            jg.Posterior.with_jensen_gap(logistic_loss, jg.priors.Normal(0.0, 100.0), bernoulli, bernoulli, **keywords),
            jnp.zeros(1),
        ).theta[0]
    )
    assert fitted() == approx(0.177, abs=1e-3)
    assert fitted(lam=0.01) == approx(0.1, abs=0.005)
    assert fitted(strength=10) == approx(0.1, abs=0.005)


def test_failures_are_reported():
    problem = Conjugate()
    with pytest.warns(jg.FitWarning, match="did not converge"):
        assert not jg.fit_map(problem.posterior(), jnp.zeros(3), max_steps=1).converged
    with pytest.warns(jg.FitWarning, match="NaN"):
        assert not jg.fit_map(problem.posterior(data=(problem.x, problem.y * np.nan)), jnp.zeros(3)).converged
    with pytest.raises(jg.InputError, match="batch_size"):
        jg.fit_map(problem.posterior(data=as_stream(problem.data)), jnp.zeros(3))


FITS = [jg.sample_nuts, jg.fit_vi, jg.sample_sgmcmc, lambda key, *arguments: jg.fit_laplace(*arguments)]


@pytest.mark.parametrize("partly", [False, True])
def test_separable_data_under_a_flat_prior_is_named(key, partly):
    x, y = logistic_rows(0, 80)
    if partly:  # one rare feature predicts its rows perfectly
        x[:, 1] = (y == 1) & (np.arange(80) < 20)
    posterior = jg.Posterior(logistic_loss, FLAT, (x, y if partly else 1 * (x[:, 0] > 0)))
    with pytest.warns(jg.FitWarning, match="separable"):
        assert not jg.fit_map(posterior, jnp.zeros(2)).converged
    for fit in FITS:
        with pytest.raises(jg.FitError, match="separable"):
            fit(key, posterior, jnp.zeros(2))


def test_an_unidentified_direction_is_named_but_overlapping_data_are_fine(key):
    x, y = logistic_rows(0, 80)
    assert jg.fit_laplace(jg.Posterior(logistic_loss, FLAT, (x * [1, 1e-3], y)), jnp.zeros(2)).converged
    for posterior in (
        jg.Posterior(logistic_loss, FLAT, (x[:, [0, 0]], y)),
        jg.Posterior(logistic_loss, FLAT, (x, y), 0.0),
    ):
        with pytest.raises(jg.FitError, match="improper"):
            jg.sample_nuts(key, posterior, jnp.zeros(2))


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_saddle_is_named(diagonal):
    posterior = jg.Posterior(lambda theta, x: (theta[0] ** 2 - x) ** 2, jg.priors.Normal(0.0, 5.0), jnp.ones(3))
    with pytest.raises(jg.FitError, match="not positive definite"):
        jg.fit_laplace(posterior, jnp.zeros(2), diagonal=diagonal)
