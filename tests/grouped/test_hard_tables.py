"""Ordinary tables on which a fixed number of steps, or a model that changes with the size, goes wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jgprior as jg
from jgprior.estimators import Regressor, learn_prior

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def layout(rng, sizes):
    groups = np.arange(len(sizes)).repeat(sizes)
    return pd.DataFrame({"x": rng.normal(size=len(groups))}), groups


def exactly(rng, count, mean, sd):
    """Draws with just this mean and sd."""
    drawn = rng.normal(size=count)
    return mean + sd * (drawn - drawn.mean()) / drawn.std()


@pytest.mark.optimised
def test_large_counts(rng):
    x, groups = layout(rng, [10] * 40)
    y = rng.poisson(np.exp(exactly(rng, 40, 11, 0.3)[groups] + 0.2 * x.x))
    summary = learn_prior(x, y, groups, likelihood="poisson").summary()
    np.testing.assert_allclose(summary[["mean", "sd"]], [[11, 0.31], [0.2, 0]], atol=0.02)


@pytest.mark.optimised
def test_many_trials(rng):
    x, groups = layout(rng, [10] * 40)
    y = rng.binomial(10**6, special.expit(exactly(rng, 40, -2, 0.4)[groups] + 0.3 * x.x))
    summary = learn_prior(x.assign(n=10**6), y, groups, trials="n").summary()
    np.testing.assert_allclose(summary[["mean", "sd"]], [[-2, 0.42], [0.3, 0]], atol=0.025)


def test_groups_that_differ_by_far_more_than_the_noise(rng):
    x, groups = layout(rng, [10] * 40)
    y = exactly(rng, 40, 0, 1000)[groups] + 2 * x.x + rng.normal(size=len(x))
    summary = learn_prior(x, y, groups).summary()
    assert summary.sd.intercept == pytest.approx(1050, rel=0.08)
    assert summary["mean"].x == pytest.approx(2, abs=0.15)
    assert summary.sd.x < 0.3


@pytest.mark.parametrize("flexible", [False, True])
def test_a_large_group_counts_as_one(rng, flexible):
    x, groups = layout(rng, [4] * 80 + [3000])
    intercepts, slopes = np.r_[exactly(rng, 80, 0, 1), 2.5], np.r_[exactly(rng, 80, 1, 0.4), 2]
    y = intercepts[groups] + slopes[groups] * x.x + rng.normal(0, 0.5, len(x))
    np.testing.assert_allclose(learn_prior(x, y, groups, 2, flexible).summary()["mean"], [0, 1], atol=0.15)


def test_columns_that_are_nearly_alike(rng):
    age, groups = rng.uniform(40, 70, 600), np.arange(60).repeat(10)
    y = rng.normal(size=60)[groups] - 0.03 * (age - 55) ** 2 + rng.normal(0, 0.5, 600)
    summary = learn_prior(pd.DataFrame({"age": age, "square": age**2}), y, groups).summary()
    assert summary["mean"].square == pytest.approx(-0.03, abs=0.001)


def test_groups_that_start_alike_and_no_jump_at_the_25th(rng):
    groups, time = np.arange(26).repeat(10), np.tile(np.arange(10.0), 26)
    y = np.r_[exactly(rng, 24, 0, 1), 1, -1][groups] + np.r_[exactly(rng, 24, 0, 2), 2, -2][groups] * time
    x, y = pd.DataFrame({"time": time}), y + rng.normal(0, 0.3, len(y))
    sds = np.array([learn_prior(x[: 10 * k], y[: 10 * k], groups[: 10 * k]).summary().sd for k in (24, 25, 26)])
    assert (sds[:, 0] < 1.6).all()
    np.testing.assert_allclose(sds[:, 1], 2.1, rtol=0.12)
    np.testing.assert_allclose(sds[1:], sds[:-1], rtol=0.1)


@pytest.mark.optimised
def test_enough_columns_to_fit_some_groups_exactly(rng):
    """The evidence would otherwise grow without bound as those groups' noise shrank."""
    groups, x = np.arange(20).repeat(12), rng.normal(size=(240, 40))
    y = exactly(rng, 20, 0, 1)[groups] + x[:, 0] + rng.normal(size=240)
    prior = learn_prior(x, y, groups)
    assert prior.converged
    assert 0.5 < Regressor(prior).fit(x[:0], []).likelihood_parameters_["noise sd"] < 1.3


def test_groups_with_fewer_rows_than_varying_coefficients(rng):
    groups, x = np.arange(3).repeat(2), rng.normal(size=(6, 2))
    prior = learn_prior(x, x[:, 0] + rng.normal(size=6), groups)
    assert prior.converged
    assert (prior.summary().sd > 0.3).all()


@pytest.mark.parametrize("role", ["trials", "stderr"])
@pytest.mark.parametrize("count", [50, 51, 400])
def test_rows_that_sum_up_studies_are_studies_however_many(rng, role, count):
    effects = exactly(rng, count, -1, 0.5)
    y = rng.binomial(2000, special.expit(effects)) if role == "trials" else rng.normal(effects, 0.05)
    column = np.full(count, 2000 if role == "trials" else 0.05)
    prior = learn_prior(pd.DataFrame({"size": column}), y, **{role: "size"})
    assert prior.summary().sd.intercept == pytest.approx(0.51, abs=0.04)


def test_many_counts_without_groups_are_a_pool_and_the_warning_says_how_to_declare_studies(rng):
    x, y = pd.DataFrame({"years": np.full(60, 100.0)}), rng.poisson(100 * np.exp(exactly(rng, 60, 0, 0.5)))
    with pytest.warns(jg.FitWarning, match="one pool.*--group"):
        pool = learn_prior(x, y, exposure="years")
    assert pool.summary().sd.intercept == pytest.approx(y.sum() ** -0.5, rel=0.1)
    assert learn_prior(x, y, np.arange(60), exposure="years").summary().sd.intercept == pytest.approx(0.52, abs=0.06)


def test_rare_events_conflict_with_the_hyperprior_and_the_advice_mends_it():
    studies, events = pd.DataFrame({"n": [300_000, 250_000, 400_000]}), [20, 19, 31]
    with pytest.warns(jg.FitWarning, match="conflict with the hyperprior.*center_scale=") as caught:
        learn_prior(studies, events, trials="n")
    advised = float(str(caught[0].message).split("center_scale=")[1].split()[0])
    rates = special.expit(learn_prior(studies, events, trials="n", center_scale=advised).sample(10_000).intercept)
    assert np.median(rates) == pytest.approx(70 / 950_000, rel=0.1)


def test_estimates_that_agree_are_no_surer_than_their_errors_allow(rng):
    errors = rng.uniform(1, 2, 12)
    model = Regressor(stderr="se").fit(pd.DataFrame({"se": errors}), rng.normal(20, 0.001, 12))
    assert model.summary().sd.intercept == pytest.approx(np.sum(errors**-2) ** -0.5, rel=0.05)
