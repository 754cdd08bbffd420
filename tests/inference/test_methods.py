import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import Conjugate, TiltedLogistic, approx, as_stream, logistic_loss, squared_loss

import jgprior as jg

START = np.zeros(3)


def of_draws(samples):
    return samples.thetas.mean(0), np.cov(samples.thetas.T)


def of_gaussian(fit):
    return fit.theta, fit.covariance


METHODS = {
    "map": lambda key, p: (jg.fit_map(p, START).theta,),
    "minibatch map": lambda key, p: (jg.fit_map(p, START, batch_size=150, max_steps=20_000).theta,),
    "ensemble": lambda key, p: (jg.fit_ensemble(key, p, START, num_members=3).thetas.mean(0),),
    "laplace": lambda key, p: of_gaussian(jg.fit_laplace(p, START)),
    "diagonal laplace": lambda key, p: (jg.fit_laplace(p, START, diagonal=True).theta,),
    "mean-field vi": lambda key, p: (jg.fit_vi(key, p, START).theta,),
    "full-rank vi": lambda key, p: of_gaussian(jg.fit_vi(key, p, START, full_rank=True)),
    "minibatch vi": lambda key, p: of_gaussian(jg.fit_vi(key, p, START, full_rank=True, batch_size=32)),
    "nuts": lambda key, p: of_draws(jg.sample_nuts(key, p, START)),
    "sgmcmc": lambda key, p: of_draws(jg.sample_sgmcmc(key, p, START, batch_size=32)),
}


@pytest.mark.optimised
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, id=name, marks=pytest.mark.long if name in ("sgmcmc", "minibatch map") else ())
        for name, method in METHODS.items()
    ],
)
def test_every_method_finds_the_conjugate_posterior(method, key):
    problem = Conjugate()
    for lam in (0, 0.5, 1, 4):
        problem.check(lam, *method(key, problem.posterior(lam)))


@pytest.mark.parametrize("name", ["minibatch vi", "sgmcmc"])
@pytest.mark.long
def test_streams_find_it_too(name, key):
    problem = Conjugate()
    problem.check(1, *METHODS[name](key, problem.posterior(data=as_stream(problem.data))))


def test_an_ensemble_reads_a_stream(key):
    problem = Conjugate()
    fit = jg.fit_ensemble(key, problem.posterior(data=as_stream(problem.data)), START, num_members=2, batch_size=50)
    problem.check(1, fit.thetas.mean(0))


@pytest.mark.long
def test_float64(x64, key):
    problem = Conjugate()
    problem.check(1, *METHODS["laplace"](key, problem.posterior()), mean_error=1e-8, covariance_error=1e-8)
    samples = jg.sample_nuts(key, problem.posterior(), START)
    assert samples.thetas.dtype == jnp.float64
    problem.check(1, *of_draws(samples))


def test_temperature_scales_the_covariance_and_keeps_the_mean():
    problem = Conjugate()
    fit = jg.fit_laplace(problem.posterior(0.01, temperature=0.25), START)
    problem.check(0.01, fit.theta, 4 * fit.covariance, mean_error=1e-3, covariance_error=1e-3)


def test_weights_count_rows():
    problem, counts = Conjugate(), np.arange(200) % 3
    repeated = problem.posterior(data=tuple(np.repeat(leaf, counts, axis=0) for leaf in problem.data))
    assert problem.posterior(weights=counts).log_density(START) == approx(repeated.log_density(START), rel=1e-5)


def test_diagonal_fits_have_the_conditional_variances(key):
    problem = Conjugate()
    wanted = np.diag(np.linalg.inv(problem.moments()[1])) ** -0.5
    np.testing.assert_allclose(jg.fit_laplace(problem.posterior(), START, diagonal=True).scale, wanted, rtol=1e-4)
    np.testing.assert_allclose(jg.fit_vi(key, problem.posterior(), START).scale, wanted, rtol=0.05)


TILTED = {
    "nuts": lambda key, p: jg.sample_nuts(key, p, jnp.zeros(2)).thetas,
    "sgmcmc": lambda key, p: (
        jg.sample_sgmcmc(key, p, jnp.zeros(2), batch_size=8, step_size=0.05, num_samples=3000).thetas
    ),
    "vi": lambda key, p: jg.fit_vi(key, p, jnp.zeros(2), full_rank=True, batch_size=8, num_steps=6000).sample(
        key, 20_000
    ),
}


@pytest.mark.parametrize("method", TILTED.values(), ids=TILTED)
@pytest.mark.long
@pytest.mark.optimised
def test_a_jensen_gap_posterior_matches_quadrature(method, key):
    problem = TiltedLogistic()
    thetas = method(key, problem.posterior())
    np.testing.assert_allclose((thetas.mean(0) - problem.mean) / problem.sd, 0, atol=0.1)
    np.testing.assert_allclose(thetas.std(0), problem.sd, rtol=0.06)


def test_progress_does_not_change_the_draws(key):
    posterior, seen = Conjugate().posterior(), []
    watched = jg.sample_nuts(key, posterior, START, progress=lambda done, total: seen.append((done, total)))
    np.testing.assert_array_equal(watched.thetas, jg.sample_nuts(key, posterior, START).thetas)
    assert len(seen) == 20
    assert seen[-1] == (1500, 1500)
    assert watched.diagnostics.whitened


def test_nuts_falls_back_openly_and_bad_chains_warn(key):
    two_modes = jg.Posterior(lambda theta, x: 5 * (theta[0] ** 2 - x) ** 2, jg.priors.Normal(0.0, 5.0), jnp.ones(8))
    with pytest.warns(jg.FitWarning, match="not mixed|effective sample size|diverged"):
        samples = jg.sample_nuts(key, two_modes, jnp.zeros(1), num_samples=100, num_chains=8)
    assert "not positive definite" in samples.diagnostics.coordinates
    assert samples.diagnostics.r_hat.max() > 1.3


@pytest.mark.long
def test_noisy_sgmcmc_and_short_vi_warn(key):
    posterior = Conjugate().posterior()
    with pytest.warns(jg.FitWarning, match="heated"):
        jg.sample_sgmcmc(key, posterior, START, batch_size=2, step_size=0.3)
    with pytest.warns(jg.FitWarning, match="VI did not converge"):
        jg.fit_vi(key, posterior, START, num_steps=5)


def test_large_networks_use_diagonal_geometry(key):
    x = np.random.default_rng(0).normal(size=(30, 2100))
    posterior = jg.Posterior(squared_loss, jg.priors.Normal(0.0, 0.05), (x, x[:, 0]))
    wanted = ((x**2).sum(0) + 400) ** -0.5
    np.testing.assert_allclose(jg.fit_laplace(posterior, jnp.zeros(2100), diagonal=True).scale, wanted, rtol=0.06)


def normal_loss(theta, batch):
    return -jax.scipy.stats.norm.logpdf(batch[1], batch[0] @ theta["beta"], jnp.exp(theta["log_sigma"]))


class Kidiq:
    def log_prob(self, theta):
        return theta["log_sigma"] - jnp.log1p(jnp.exp(2 * theta["log_sigma"]) / 2.5**2)


class Sblrc:
    def log_prob(self, theta):
        return theta["log_sigma"] - (jnp.exp(2 * theta["log_sigma"]) + theta["beta"] @ theta["beta"]) / 200


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["german_credit_logistic", "kidiq", "sblrc"])
@pytest.mark.parametrize("sampler", ["nuts", "mclmc"])
@pytest.mark.long
def test_samplers_reproduce_published_posteriors(sampler, name, public_data, key):
    read = lambda part: json.loads((public_data / "reference" / f"{name}_{part}.json").read_text())
    if name == "german_credit_logistic":
        table = np.loadtxt(public_data / "german_credit" / "german.data-numeric")
        x = np.column_stack([(table[:, :-1] - table[:, :-1].mean(0)) / table[:, :-1].std(0), np.ones(1000)])
        posterior, init = jg.Posterior(logistic_loss, jg.priors.Normal(0.0, 1.0), (x, table[:, -1] - 1)), jnp.zeros(25)
    else:
        data = read("data")
        x, y = (
            (np.column_stack([np.ones(434), data["mom_iq"]]), data["kid_score"])
            if name == "kidiq"
            else (data["X"], data["y"])
        )
        posterior = jg.Posterior(normal_loss, Kidiq() if name == "kidiq" else Sblrc(), (np.array(x), np.array(y)))
        init = {"beta": jnp.zeros(len(x[0])), "log_sigma": jnp.zeros(())}
    sample = functools.partial(jg.sample_nuts, num_samples=2500) if sampler == "nuts" else jg.sample_mclmc
    samples, wanted = sample(key, posterior, init), read("posterior")
    thetas = samples.thetas
    draws = (
        np.column_stack([thetas["beta"], np.exp(thetas["log_sigma"])])
        if isinstance(thetas, dict)
        else np.asarray(thetas)
    )
    if sampler == "mclmc":
        np.testing.assert_allclose((np.float64(draws).mean(0) - wanted["mean"]) / wanted["sd"], 0, atol=0.1)
        np.testing.assert_allclose(draws.std(0), wanted["sd"], rtol=0.1)
        return
    error = np.hypot(draws.std(0) / np.sqrt(samples.diagnostics.ess), wanted["mean_standard_error"])
    assert samples.diagnostics.whitened
    np.testing.assert_array_less(np.abs(np.float64(draws).mean(0) - wanted["mean"]), 4 * error)
    np.testing.assert_allclose(draws.std(0), wanted["sd"], rtol=0.05)


@pytest.mark.long
def test_nuts_runs_inside_a_users_jit(key):
    problem = Conjugate()
    thetas = jax.jit(lambda key: jg.sample_nuts(key, problem.posterior(1), START).thetas)(key)
    problem.check(1, thetas.mean(0), np.cov(thetas.T))
