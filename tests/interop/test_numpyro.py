import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density, potential_energy
from problems import approx
from scipy import stats

import jgprior as jg
from jgprior import interop


def poisson(group, x, exposure, num_groups, y=None):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    with numpyro.plate("groups", num_groups):
        effect = numpyro.deterministic("effect", spread * numpyro.sample("z", dist.Normal(0, 1)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(effect[group] + slope * x)), obs=y)


def rows(seed, n):
    rng = np.random.default_rng(seed)
    group, x, exposure = rng.integers(4, size=n), rng.normal(size=n), rng.uniform(0.5, 2, n)
    return {
        "group": group,
        "x": x,
        "exposure": exposure,
        "y": rng.poisson(exposure * np.exp(np.array([-1, 0, 0.5, 1])[group] + 0.4 * x)),
    }


DATA, REFERENCE, STATIC = rows(0, 40), rows(1, 100), {"num_groups": 4}
THETA = {"spread": jnp.array(-0.3), "slope": jnp.array(0.2), "z": jnp.array([0.1, -0.4, 1.0, 0.3])}


@pytest.fixture(scope="module")
def model():
    return interop.NumPyroModel(poisson, DATA, STATIC)


@pytest.mark.long
def test_the_density_is_numpyros_and_lam_leaves_the_prior_alone(model, key):
    rates = REFERENCE["exposure"] * np.exp(np.exp(-0.3) * THETA["z"][REFERENCE["group"]] + 0.2 * REFERENCE["x"])
    np.testing.assert_allclose(model.loss(THETA, REFERENCE), -stats.poisson.logpmf(REFERENCE["y"], rates), rtol=1e-4)
    density = lambda lam: jg.Posterior(model.loss, model.prior, DATA, lam).log_density(THETA)
    assert density(1) == approx(-potential_energy(poisson, (), DATA | STATIC, THETA), rel=1e-5)
    assert density(0) == approx(
        stats.halfnorm.logpdf(np.exp(-0.3)) - 0.3 + stats.norm.logpdf([0.2, *THETA["z"]]).sum(), rel=1e-5
    )
    assert stats.kstest(model.constrain(model.prior.sample(key, 2000))["spread"], "halfnorm").pvalue > 0.01


@pytest.mark.long
@pytest.mark.parametrize("lam", [0.0, 0.5])
def test_one_line_gives_numpyro_the_same_jensen_gap_posterior(model, lam):
    ours = jg.Posterior.with_jensen_gap(model.loss, model.prior, DATA, REFERENCE, lam)
    tilted = interop.with_jensen_gap(poisson, REFERENCE, lam)
    positional = DATA["group"], DATA["x"], DATA["exposure"], 4
    assert -potential_energy(tilted, positional, {"y": DATA["y"]}, THETA) == approx(ours.log_density(THETA), rel=1e-5)


@pytest.mark.long
def test_both_samplers_export_to_arviz_with_a_plain_log_likelihood(model, key):
    tilted = interop.with_jensen_gap(poisson, REFERENCE, 0.5)
    mcmc = MCMC(NUTS(tilted, target_accept_prob=0.95), num_warmup=400, num_samples=1000, progress_bar=False)
    mcmc.run(key, **DATA, **STATIC)
    posterior = jg.Posterior.with_jensen_gap(model.loss, model.prior, DATA, REFERENCE, 0.5)
    samples = jg.sample_nuts(key, posterior, model.init(), num_chains=2, target_accept=0.99)
    exported = {"theirs": interop.to_arviz(mcmc, model), "ours": interop.to_arviz(samples, model)}
    for each in exported.values():
        effect, slope = (np.asarray(each.posterior[name])[-1, -1] for name in ("effect", "slope"))
        wanted = stats.poisson.logpmf(DATA["y"], DATA["exposure"] * np.exp(effect[DATA["group"]] + slope * DATA["x"]))
        np.testing.assert_allclose(np.asarray(each.log_likelihood["y"])[-1, -1], wanted, rtol=1e-4)
        assert each.posterior["spread"].min() > 0
        assert arviz.loo(each).n_data_points == 40
    assert float(exported["ours"].posterior["slope"].mean()) == approx(
        exported["theirs"].posterior["slope"].mean(), abs=0.02
    )
    assert set(arviz.compare(exported).index) == {"ours", "theirs"}
    assert Predictive(tilted, mcmc.get_samples())(key, **{**DATA, "y": None}, **STATIC)["y"].shape == (1000, 40)


def test_models_that_have_no_per_row_loss_are_refused():
    def latent_per_row(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(jnp.zeros(len(y))))), obs=y)

    def scaled(y):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    for model, message in ((latent_per_row, "for each row"), (scaled, "scaled")):
        with pytest.raises(jg.InputError, match=message):
            interop.NumPyroModel(model, {"y": np.zeros(5)})


def test_a_prior_is_a_numpyro_distribution(key):
    base = jg.priors.Normal({"w": jnp.ones(2)}, 1.0)
    distribution = interop.as_distribution(jg.priors.Tilted(base, lambda theta: theta["w"] @ theta["w"] / 2, 3.0))
    model = lambda: numpyro.sample("theta", distribution)
    assert log_density(model, (), {}, {"theta": jnp.ones(2)})[0] == approx(-np.log(2 * np.pi) - 3)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(key)
    thetas = jax.vmap(distribution.unravel)(mcmc.get_samples()["theta"])["w"]
    np.testing.assert_allclose([thetas.mean(), thetas.std()], [0.25, 0.5], atol=0.04)
    assert interop.as_distribution(base).sample(key, (3, 4)).shape == (3, 4, 2)


def with_hyperparameters(x, y=None):
    spread = numpyro.param("spread", 1.0, constraint=dist.constraints.positive)
    rate = numpyro.sample("rate", dist.LogNormal(numpyro.param("centre", 0.0), spread))
    numpyro.sample("y", dist.Poisson(rate * x), obs=y)


@pytest.mark.long
def test_param_sites_are_learned_by_name_and_exported(key, model):
    rng = np.random.default_rng(0)
    logs = rng.normal(2, 0.4, 80)
    batches = [{"x": np.ones(20), "y": rng.poisson(np.exp(log), 20)} for log in logs]
    wrapped, tasks = interop.NumPyroModel(with_hyperparameters, batches[0]), jg.learning.Tasks.from_batches(batches)
    found = jg.learn_prior(key, wrapped, wrapped.prior, tasks, 20, tilt_weight=0, validation=0)
    assert found.params == pytest.approx({"centre": logs.mean(), "spread": logs.std()}, abs=0.04)
    rates = Predictive(lambda: interop.sample_sites(found), num_samples=2000)(key)["rate"]
    assert stats.kstest(np.log(rates), stats.norm(found.params["centre"], found.params["spread"]).cdf).pvalue > 0.001
    with pytest.raises(jg.InputError, match="nothing to learn"):
        jg.learn_prior(key, model, model.prior, DATA, 10)


def test_a_wrapped_model_predicts_and_draws_unravel_in_batches(model, key):
    thetas, x = jax.tree.map(lambda leaf: leaf[None], THETA), {k: v for k, v in REFERENCE.items() if k != "y"}
    rates = x["exposure"] * np.exp(np.exp(-0.3) * THETA["z"][x["group"]] + 0.2 * x["x"])
    np.testing.assert_allclose(jg.predict(model, thetas, x).mean, rates, rtol=1e-5)
    for given in ({k: v for k, v in x.items() if k != "x"}, {k: v for k, v in REFERENCE.items() if k != "x"}):
        with pytest.raises(jg.InputError, match="needs the argument 'x'"):
            jg.predict(model, thetas, given)
    flat = interop.as_distribution(jg.priors.Normal(THETA, 1.0))
    draws = flat.sample(key, (2, 5))
    np.testing.assert_array_equal(flat.unravel(draws)["z"][1, 3], flat.unravel(draws[1, 3])["z"])


@pytest.mark.long
def test_laplace_survives_a_step_that_overflows():
    def counts(x, y=None):
        weights = numpyro.sample("weights", dist.Normal(jnp.array([6.0, 0.0]), 0.05).to_event(1))
        size = numpyro.sample("size", dist.LogNormal(4.0, 0.02))
        numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(weights[0] + weights[1] * x), size), obs=y)

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(0, 30, 14), "y": rng.poisson(400, 14)}
    model = interop.NumPyroModel(counts, data)
    posterior = jg.Posterior(model.loss, model.prior, data)
    found, wanted = jg.fit_laplace(posterior, model.init()).theta, jg.fit_map(posterior, model.init()).theta
    np.testing.assert_allclose(found["weights"], wanted["weights"], atol=0.003)
