import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from problems import approx, squared_loss
from scipy import stats

import jgprior as jg
from jgprior.inference.widening import student_factor

RNG = np.random.default_rng(0)
X = np.c_[np.ones(60), RNG.normal(3, 1, 60)]
Y = RNG.normal(X[:, 1], 2 * abs(X[:, 1] - 3))


def exact_draws(x=X, y=Y, lam=1.0, count=4000, scale=100.0):
    covariance = np.linalg.inv(lam * x.T @ x + np.eye(x.shape[1]) / scale**2)
    return np.random.default_rng(1).multivariate_normal(covariance @ (lam * x.T @ y), covariance, count)


def posterior_of(x=X, y=Y, lam=1.0, scale=100.0, **keywords):
    return jg.Posterior(squared_loss, jg.priors.Normal(jnp.zeros(x.shape[1]), scale), (x, y), lam, **keywords)


def test_students_factor():
    freedom = np.array([3, 9, 100])
    np.testing.assert_allclose(student_factor(freedom), stats.t.ppf(0.95, freedom) / stats.norm.ppf(0.95), rtol=0.01)


@pytest.mark.parametrize("lam", [0.01, 1.0, 100.0])
def test_it_is_the_jackknife_whatever_the_scale_of_the_loss(lam):
    calibrated = jg.calibrate(posterior_of(lam=lam), exact_draws(lam=lam))
    left_out = [np.linalg.lstsq(np.delete(X, row, 0), np.delete(Y, row))[0] for row in range(60)]
    jackknife = 59 * np.cov(left_out, rowvar=False, ddof=0)
    np.testing.assert_allclose(np.cov(calibrated.thetas.T), student_factor(59) ** 2 * jackknife, rtol=0.08)
    np.testing.assert_allclose(calibrated.ratio, calibrated.thetas.std(0) / exact_draws(lam=lam).std(0), rtol=1e-3)
    assert calibrated.lam == approx(2 / np.trace(X.T @ X @ jackknife), rel=0.08)


def test_draws_that_are_too_narrow_give_the_same_answer():
    draws = exact_draws()
    mean_field = draws.mean(0) + RNG.normal(size=draws.shape) / np.sqrt(np.sum(X**2, axis=0))
    wanted = sm.OLS(Y, X).fit(cov_type="HC3").bse
    np.testing.assert_allclose(jg.calibrate(posterior_of(), mean_field).thetas.std(0), wanted, rtol=0.08)


def test_groups_are_units_and_weights_are_repeats():
    x, y, labels = X.repeat(3, 0), Y.repeat(3), np.array([f"g{row // 3}" for row in range(180)])
    draws = exact_draws(x, y)
    by_rows, by_groups = (jg.calibrate(posterior_of(x, y), draws, groups) for groups in (None, labels))
    np.testing.assert_allclose(by_groups.thetas.std(0), sm.OLS(Y, X).fit(cov_type="HC3").bse, rtol=0.08)
    np.testing.assert_allclose(
        jg.calibrate(posterior_of(weights=np.full(60, 3)), draws).ratio, by_rows.ratio, rtol=1e-3
    )
    assert (by_groups.ratio > 1.6 * by_rows.ratio).all()


def test_what_only_the_prior_informs_keeps_its_width():
    x = np.c_[X, np.zeros(60)]
    calibrated = jg.calibrate(posterior_of(x, scale=7.0), exact_draws(x, scale=7.0))
    assert calibrated.thetas[:, 2].std() == approx(7.0, rel=0.01)


def test_too_few_draws_or_units_are_named():
    with pytest.warns(jg.FitWarning, match="draws are too few"):
        jg.calibrate(posterior_of(), exact_draws(count=40))
    with pytest.warns(jg.FitWarning, match="4 units are too few"):
        jg.calibrate(posterior_of(), exact_draws(), np.arange(60) % 4)
    with pytest.raises(jg.InputError, match="too few"):
        jg.calibrate(posterior_of(), exact_draws(count=3))
    with pytest.raises(jg.FitError, match="modes do not"):
        jg.calibrate(posterior_of(), np.ones((4000, 2)))


@pytest.mark.long
def test_monte_carlo_noise_is_taken_out(x64):
    """Rows of zeros have no influence at the mode, so all that a regression on few draws sees of them is noise."""
    x, y = np.random.default_rng(0).normal(size=(40, 12)), np.zeros(40)
    with pytest.warns(jg.FitWarning, match="Monte Carlo noise"):
        calibrated = jg.calibrate(posterior_of(x, y), exact_draws(x, y, count=500))
    assert calibrated.noise_share > 0.3 and calibrated.ratio.max() < 0.3


@pytest.mark.long
def test_memory_does_not_grow_with_the_draws():
    x = np.zeros((20_000, 2), np.float32)

    def megabytes(count):
        program = jax.jit(lambda thetas: jg.calibrate(posterior_of(x, x[:, 0]), thetas).ratio)
        return program.lower(jnp.zeros((count, 2))).compile().memory_analysis().temp_size_in_bytes / 1e6

    assert megabytes(1000) < 1.1 * megabytes(200) < 40


@pytest.mark.long
@pytest.mark.optimised
def test_cross_validation_keeps_lam_at_one_unless_the_noise_is_wrong(key):
    lams, rng, base = [0.01, 0.1, 1, 10], np.random.default_rng(0), jg.priors.Normal(jnp.zeros(3), 10.0)

    def chosen(noise):
        x = rng.normal(size=(60, 3))
        data = x, rng.normal(x.sum(1), noise)
        return float(jg.cross_validate(key, squared_loss, base, data, jnp.zeros(3), lams=lams, strengths=[]).lam)

    assert np.mean([chosen(1) == 1 for _ in range(40)]) >= 0.8
    assert np.mean([chosen(3) < 1 for _ in range(40)]) >= 0.8


@pytest.mark.long
def test_a_config_asks_for_it_and_the_report_shows_the_ratios(cli):
    np.savetxt("t.csv", np.c_[X[:, 1], Y], delimiter=",", header="dose,y", comments="")
    fit = "fit", "t.csv", "--target=y", "prior=l2"
    cli(*fit, "--out=out", "inference=laplace", "calibrate=true")
    wanted = sm.OLS(Y, X).fit(cov_type="HC3").bse[1]
    # The noise is learned, so a wild row has leverage on it too, which HC3 does not count.
    assert wanted < jg.estimators.load("out").summary().sd["dose"] < 1.25 * wanted
    ratio = re.search(r"over the posterior&#39;s: dose ([\d.]+)", Path("out/report.html").read_text("utf-8"))[1]
    assert 1 < float(ratio) / (wanted / sm.OLS(Y, X).fit().bse[1]) < 1.25
    assert "needs draws" in cli(*fit, "--out=modes", "inference=map", "calibrate=true", status=2).err
