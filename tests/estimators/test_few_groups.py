"""Priors from few groups. The references are RBesT's examples, by quadrature."""

from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from scipy import special
from simulated import FAMILIES, printed_table

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
TRIALS = pd.DataFrame({"n": [107, 44, 51, 39, 139, 20, 78, 35], "events": [23, 12, 19, 9, 39, 6, 9, 10]})


def test_the_binomial_reference(cli):
    TRIALS.to_csv("t.csv", index=False)
    scales = "learn.center_scale=2", "learn.spread_scale=1"
    cli("learn-prior", "t.csv", "--target=events", "--trials=n", "--out=p.npz", *scales)
    prior = estimators.load("p.npz")
    rate = special.expit(prior.sample(200_000).intercept)
    assert rate.mean() == pytest.approx(0.2583, abs=0.05 * 0.0874)
    assert rate.std() == pytest.approx(0.0874, rel=0.1)
    assert prior.worth == pytest.approx(24.1, rel=0.1)
    printed = cli("summary", "p.npz", "--mass=0.95")
    assert "integrating" in printed.err
    np.testing.assert_allclose(
        special.expit(printed_table(printed)[["lower", "upper"]]), [[0.1109, 0.4714]], atol=0.015
    )
    assert "<svg" in Path("p.npz.run/report.html").read_text("utf-8")


@pytest.mark.long
def test_studies_with_no_events_give_a_low_finite_rate():
    with pytest.warns(jg.FitWarning, match="conflict with the hyperprior"):  # which alone keeps the rate from zero
        prior = estimators.learn_prior(TRIALS[["n"]], np.zeros(8), trials="n")
    assert 1e-4 < np.median(special.expit(prior.sample(10_000).intercept)) < 3 / TRIALS.n.sum() * 2
    assert np.isfinite(prior.worth)


@pytest.mark.long
def test_the_normal_reference_and_its_export_to_numpyro():
    studies = pd.DataFrame({"se": 88 / np.sqrt([74, 166, 328, 20, 25, 58])})
    y = [-51, -49, -36, -47, -90, -54]
    prior = estimators.learn_prior(studies, y, stderr="se", center_scale=88, spread_scale=44)
    found = prior.summary(0.95).loc["intercept"]
    assert found["mean"] == pytest.approx(-49.82, abs=0.05 * 19.42)
    assert found.sd == pytest.approx(19.42, rel=0.1)
    np.testing.assert_allclose([found.lower, found.upper], [-92.02, -11.48], atol=0.2 * 19.42)
    drawn = numpyro.infer.Predictive(lambda: jg.interop.sample_sites(prior), num_samples=4000)(jax.random.key(0))
    assert float(drawn["intercept"].mean()) == pytest.approx(found["mean"], abs=3 * found.sd / 4000**0.5)


@pytest.mark.long
@pytest.mark.optimised
def test_fitted_sites_teach_what_their_rows_do(cli):
    family = FAMILIES["poisson"]
    x, y, _ = family.groups(np.random.default_rng(0), 6, 100)
    for site, rows in x.assign(y=y).groupby("site"):
        rows.drop(columns="site").to_csv(f"{site}.csv", index=False)
        cli("fit", f"{site}.csv", "--target=y", f"--out=site{site}", *family.flags)
    cli("learn-prior", *(f"site{site}" for site in range(6)), "--out=p.npz")
    found, pooled = (
        estimators.load("p.npz").summary(),
        estimators.learn_prior(x, y, "site", **family.keywords).summary(),
    )
    np.testing.assert_allclose((found["mean"] - pooled["mean"]) / pooled.sd, 0, atol=0.1)
    np.testing.assert_allclose(found.sd, pooled.sd, rtol=0.1)


@pytest.mark.long
@pytest.mark.optimised
def test_steep_slopes_do_not_widen_the_intercept_that_fitted_sites_teach():
    rng, site = np.random.default_rng(0), np.arange(6).repeat(100)
    x = pd.DataFrame(rng.normal(size=(600, 2)), columns=["a", "b"])
    effects = rng.normal([1, 0.5, -0.3], 0.3, (6, 3))[site]
    y = rng.poisson(np.exp(effects[:, 0] + (x * effects[:, 1:]).sum(axis=1)))
    fits = [estimators.Regressor(likelihood="poisson").fit(x[site == each], y[site == each]) for each in range(6)]
    found, pooled = estimators.learn_prior(fits), estimators.learn_prior(x, y, site, likelihood="poisson")
    np.testing.assert_allclose(found.summary().sd, pooled.summary().sd, rtol=0.1)
