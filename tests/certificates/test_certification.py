import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import approx, logistic_rows
from scipy import optimize, special, stats

import jgprior as jg
from jgprior.certificates.certification import split_for_certificate

MODEL, DATA = jg.models.Logistic(2), logistic_rows(0, 1000, (3, -2))
flat = lambda tree: np.float64(jax.flatten_util.ravel_pytree(tree)[0])


def moments(gaussian):
    diagonal = isinstance(gaussian, jg.priors.Normal)
    return flat(gaussian.loc), np.diag(flat(gaussian.scale) ** 2) if diagonal else np.float64(gaussian.covariance)


def recomputed(certificate, x, y):
    """The bound again, from the two Gaussians that were returned, with SciPy alone."""
    (mean, covariance), (centre, spread) = moments(certificate.posterior), moments(certificate.prior)
    x, m = np.column_stack([np.ones(len(x)), x]), len(x)
    risk = stats.norm.cdf(-(2 * y - 1) * (x @ mean) / np.sqrt(np.einsum("ni,ij,nj->n", x, covariance, x))).mean()
    ratio = np.linalg.solve(spread, covariance)
    kl = (
        np.trace(ratio) - 3 - np.linalg.slogdet(ratio)[1] + (mean - centre) @ np.linalg.solve(spread, mean - centre)
    ) / 2
    budget = (kl + np.log(2 * m**0.5 * certificate.choices / 0.05)) / m
    return optimize.brentq(lambda p: special.rel_entr([risk, 1 - risk], [p, 1 - p]).sum() - budget, risk, 1 - 1e-12)


@pytest.mark.long
@pytest.mark.parametrize("shape", ["isotropic", "cov_yx", "jensen_gap"])
def test_the_bound_belongs_to_the_returned_predictor(key, shape):
    found = jg.certify(key, MODEL, DATA, shape=shape, base_scale=3.0)
    rows = np.asarray(split_for_certificate(jax.random.split(key, 3)[0], 1000, 0.3)[1])
    assert (found.kind, found.m, found.choices) == ("certificate", 700, 2)
    assert 0 <= found.risk_bound - recomputed(found, DATA[0][rows], DATA[1][rows]) < 1e-4
    x, y = logistic_rows(1, 20_000, (3, -2))
    assert jg.evaluate(MODEL, found.sample(key, 50), (x, y)).error < found.risk_bound < 0.25


def test_the_prior_never_sees_the_certified_rows_and_noise_beats_no_baseline(key):
    rows = np.asarray(split_for_certificate(jax.random.split(key, 3)[0], 1000, 0.3)[1])
    y = DATA[1].copy()
    y[rows] = np.random.default_rng(0).integers(2, size=700)
    clean, noisy = (jg.certify(key, MODEL, data, base_scale=3.0) for data in (DATA, (DATA[0], y)))
    np.testing.assert_array_equal(flat(clean.prior.loc), flat(noisy.prior.loc))
    assert noisy.risk_bound > 0.5
    assert "beats neither" in str(noisy)
    assert "randomised predictor" in str(clean)


def brier(theta, batch):
    return (jax.nn.sigmoid(MODEL.outputs(theta, batch[0])) - batch[1]) ** 2


def mixed_log_loss(theta, batch):
    return -jnp.log(0.98 * jnp.exp(-MODEL.loss(theta, batch)) + 0.01)


@pytest.mark.parametrize(
    ("model", "loss"),
    [(jg.models.Softmax(2, 2), "error"), (jg.models.MLP(2, 2, width=4), "error"), (MODEL, "log_loss"), (MODEL, brier)],
)
@pytest.mark.long
def test_draws_are_corrected_and_the_true_risk_is_covered(key, model, loss):
    found = jg.certify(key, model, DATA, loss=loss, floor=0.01, base_scale=3.0, num_draws=20_000, num_steps=100)
    error = lambda theta, batch: 1.0 * (model.outputs(theta, batch[0]).argmax(1) != batch[1])
    risk_of = {"error": error, "log_loss": mixed_log_loss}.get(loss, loss)
    mean_risk = lambda batch: jg.map_samples(lambda theta: risk_of(theta, batch).mean(), found.sample(key, 500)).mean()
    rows = np.asarray(split_for_certificate(jax.random.split(key, 3)[0], 1000, 0.3)[1])
    assert 0 < found.empirical_risk - mean_risk((DATA[0][rows], DATA[1][rows])) < 0.015 * found.unit
    wanted = jg.bounds.pac_bayes_kl(found.empirical_risk / found.unit, found.kl, 700, 0.04, choices=found.choices)
    assert found.risk_bound == approx(found.unit * wanted, rel=1e-5)
    assert mean_risk(logistic_rows(1, 5000, (3, -2))) < found.risk_bound < 0.3 * found.unit


def test_a_prior_from_elsewhere_certifies_all_rows_unless_it_saw_them(key, tmp_path):
    prior = jg.priors.Normal({"weight": jnp.array([3.0, -2.0]), "bias": jnp.zeros(())}, 0.3)
    jg.priors.save(tmp_path / "other", prior, data=[logistic_rows(5, 10)])
    found = jg.certify(key, MODEL, DATA, prior=tmp_path / "other")
    assert found.m == 1000
    assert found.risk_bound == approx(recomputed(found, *DATA), abs=1e-4)
    assert "none of these rows" in str(found)
    jg.priors.save(tmp_path / "same", prior, data=[tuple(leaf[::-1] for leaf in DATA)])
    with pytest.raises(jg.InputError, match="these very rows"):
        jg.certify(key, MODEL, DATA, prior=tmp_path / "same")
    with pytest.raises(jg.InputError, match="exact KL"):
        jg.certify(key, MODEL, DATA, prior=jg.priors.Tilted(prior, jg.priors.L1(), 1.0))


def test_an_unbounded_loss_is_refused(key):
    prior = jg.priors.Normal(MODEL.init(), 1.0)
    with pytest.raises(jg.FitError, match=r"left \[0, 1\]"):
        jg.certify(key, MODEL, DATA, loss=MODEL.loss, prior=prior, num_steps=1, num_draws=1000)
    with pytest.raises(jg.InputError, match="for classification"):
        jg.certify(key, jg.models.LinearGaussian(2), DATA)
