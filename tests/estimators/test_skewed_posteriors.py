"""Single fits where the rows only bound a parameter, so that Laplace's approximation fails. References are grids."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jgprior as jg
from jgprior.estimators import Classifier, Regressor
from jgprior.estimators.fits import defaults, general
from jgprior.models import likelihoods

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def test_all_events_under_the_wide_prior_surely_beat_one_in_six():
    with pytest.warns(jg.FitWarning):
        model = Regressor("wide", trials="n").fit(pd.DataFrame({"n": [24]}), [24])
    log_odds = np.linspace(-20, 600, 20_000)
    chances = special.softmax(24 * special.log_expit(log_odds) + stats.norm.logpdf(log_odds, 4, defaults.WIDE_SCALE))
    intercept = model.summary(0.98).loc["intercept"]
    assert intercept["mean"] == pytest.approx(chances @ log_odds, rel=0.15)
    assert intercept.lower > special.logit(1 / 6)


def censored(num_events):
    days = np.r_[[120.0, 300.0][:num_events], np.linspace(400, 900, 60)]
    return pd.DataFrame({"died": np.arange(len(days)) < num_events}).astype(int), days


def test_survival_after_few_events_matches_a_grid():
    x, days = censored(2)
    with pytest.warns(jg.FitWarning, match="only 2 event"):
        model = Regressor(event="died").fit(x, days)
    level, log_scale = np.meshgrid(np.linspace(5, 45, 400), np.linspace(-3, 3, 200))
    z = (np.log(days) - level[..., None]) / np.exp(log_scale[..., None])
    log_joint = np.sum(x.died.to_numpy() * (z - log_scale[..., None]) - np.exp(z), axis=-1)
    log_joint += stats.norm.logpdf(level, np.log(days).mean(), defaults.INTERCEPT_SCALE)
    log_joint += stats.norm.logpdf(log_scale, 0, likelihoods.named("weibull").prior_scale)
    survival = np.exp(-np.exp((np.log(365) - level) / np.exp(log_scale)))
    wanted = np.sum(special.softmax(log_joint) * survival)
    with pytest.warns(jg.FitWarning):
        assert np.ravel(model.predict_survival(x[:1], 365))[0] == pytest.approx(wanted, abs=0.006)


def test_with_no_event_the_mean_time_comes_with_a_warning():
    with pytest.warns(jg.FitWarning, match="no event seen.*predict_survival"):
        Regressor(event="died").fit(*censored(0))


@pytest.mark.long
@pytest.mark.parametrize("unused", range(4))
def test_a_rating_that_nobody_chose_leaves_the_others_their_shares(unused):
    counts = np.insert([20, 35, 25], unused, 0)
    ratings = pd.Series(pd.Categorical.from_codes(np.arange(4).repeat(counts), list("abcd"), ordered=True))
    x = pd.DataFrame({"x": np.resize([-1.0, 1.0], 80)})
    model = Classifier(likelihood="ordinal").fit(x, ratings)
    shares = pd.Series(model.predict_proba(x).mean(0), model.classes_).reindex(list("abcd"), fill_value=0)
    np.testing.assert_allclose(shares, counts / 80, atol=0.03)


def test_the_shared_scale_of_a_sampler_is_a_student_t_wherever_the_intercept_is_centred():
    centre = {"bias": np.array(7.0), "weight": np.zeros(2)}
    prior = general.shared_scale(jg.priors.Normal(centre, 1e4), centre, 1.0, ["bias"])
    points = np.array([[0.0, 0.0], [0.5, -1.0]])
    values = [float(prior.log_prob(centre | {"weight": point})) for point in points]
    wanted = stats.multivariate_t.logpdf(points, shape=defaults.SHARED_SCALE**2 * np.eye(2), df=2)
    assert np.diff(values) == pytest.approx(np.diff(wanted), abs=1e-3)
