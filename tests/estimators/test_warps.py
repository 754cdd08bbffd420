"""A warp of positive amounts, and the doubt beyond a flexible model's range."""

import copy
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from simulated import printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.estimators import GroupedRegressor, Regressor, learn_prior
from jgprior.inference import predictive
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.likelihoods import Normal

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")]
AMOUNTS = Amounts.of(np.array([0.5, 2.0, 8.0]), np.ones(3), 0.0)


@pytest.mark.parametrize("power", [-0.5, 0.0, 0.3, 1.0])
def test_the_warp_is_box_and_coxs_and_gives_a_density(x64, power):
    box_cox, y = BoxCox(np.array(power), AMOUNTS), np.geomspace(1e-3, 60, 4001)
    within = (y > 0.25) & (y < 16)
    np.testing.assert_allclose(box_cox(y)[0][within], 2 + 2 * special.boxcox(y[within] / 2, power), atol=2e-5)
    np.testing.assert_allclose(box_cox.inverse(box_cox(y)[0]), y, rtol=1e-8)
    np.testing.assert_allclose(jax.vmap(jax.grad(lambda y: box_cox(y)[0]))(y), np.exp(box_cox(y)[1]), rtol=1e-8)
    own, ones = {"log_scale": np.log([0.5])}, np.ones(len(y))
    mixture = predictive.Predictive.of(Normal(), np.zeros(1), 1.5 * ones[None], own, ones).unwarped(box_cox)
    density = np.exp(-mixture.ask(predictive.losses, y))
    below = integrate.cumulative_trapezoid(density, y, initial=0)
    np.testing.assert_allclose(below + mixture.ask(predictive.cdf, y)[0], mixture.ask(predictive.cdf, y), atol=1e-4)
    assert below[-1] == pytest.approx(1, abs=2e-3)
    assert mixture.ask(predictive.mean_and_sd)[0, 0] == pytest.approx(integrate.trapezoid(density * y, y), rel=3e-3)


def doses(seed, count):
    """Concentrations that fall towards zero, with noise in proportion."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"hour": rng.uniform(0, 10, 12 * count), "g": np.arange(count).repeat(12)})
    logs = 3 + rng.normal(0, 0.5, count)[x.g] - 0.4 * x.hour
    return x, np.exp(logs + rng.normal(0, 0.3, len(x))), logs


@pytest.fixture(scope="module")
def warped():
    return GroupedRegressor("g", flexible=True).fit(*doses(0, 50)[:2])


def test_held_out_groups_choose_a_logarithm_and_all_stays_in_the_targets_units(warped, tmp_path):
    assert abs(warped.likelihood_parameters_["warp power"]) < 0.15
    (x, y, logs), is_seen = doses(1, 30), np.arange(360) % 2 == 0
    warped.prior_.save(tmp_path / "prior.npz")
    model = GroupedRegressor("g", prior=tmp_path / "prior.npz").fit(x[is_seen], y[is_seen])
    x, y, truth = x[~is_seen], y[~is_seen], stats.lognorm(0.3, scale=np.exp(logs[~is_seen]))
    assert 0 < np.mean(model.losses(x, y) + truth.logpdf(y)) < 0.16  # six rows leave 0.08 to the truth
    assert np.mean(model.predict(x) / truth.mean()) == pytest.approx(1, abs=0.06)
    lower, upper = model.predict_interval(x).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.06)
    before_any_rows = Regressor(warped.prior_).fit(x[:0][["hour"]], y[:0])
    assert before_any_rows.predict_interval(x, 0.9999).min() > 0


def test_one_group_agrees_with_all_groups_and_is_stored(warped, tmp_path):
    x, y, _ = doses(2, 1)
    Regressor(warped.prior_, vague=0.01).fit(x[:6][["hour"]], y[:6]).save(tmp_path / "one.npz")
    together = GroupedRegressor("g", prior=warped.prior_).fit(x[:6], y[:6]).predict_interval(x[6:])
    np.testing.assert_allclose(estimators.load(tmp_path / "one.npz").predict_interval(x[6:]), together, rtol=0.03)


@pytest.mark.parametrize(("value", "kind"), [(0, jg.FitNote), (-0.5, jg.FitWarning)])
def test_an_update_takes_a_target_that_is_not_positive(warped, value, kind):
    x, y, _ = doses(2, 1)
    x, y[3] = x.assign(g=1000), value
    with pytest.warns(kind, match="row 3.*very small amount"):
        before = warped.losses(x, y)
    with pytest.warns(jg.FitNote, match="row 3"):
        model = copy.deepcopy(warped).partial_fit(x, y)
    with pytest.warns(kind, match="row 3"):
        after = model.losses(x, y)
    assert np.isfinite([*before, model.log_evidence_]).all() and after.mean() < before.mean()


def test_a_zero_is_named(warped):
    x, y, _ = doses(2, 1)
    y[3] = 0
    with pytest.warns(jg.FitWarning) as caught:
        model = Regressor(warped.prior_).fit(x[["hour"]], y)
    assert any("row 3" in str(each.message) and "no warp are used" in str(each.message) for each in caught)
    with pytest.warns(jg.FitWarning):
        assert np.isfinite(model.losses(x, y)).all()
    with pytest.raises(jg.InputError, match="row 3"):
        learn_prior(x, y, np.arange(12) // 4, flexible=True, warp=True)


@pytest.mark.parametrize("warp", ["auto", False])
def test_beyond_the_data_the_uncertainty_grows_and_a_warning_comes_at_once(cli, warp):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"x": rng.uniform(0, 10, 600), "g": np.arange(50).repeat(12)})
    y = 5 + rng.normal(0, 1, 50)[x.g] + 0.2 * x.x**2 + rng.normal(0, 0.5, 600)
    prior = learn_prior(x, y, "g", flexible=True, warp=warp)
    assert "warp power" not in prior.parameters or warp
    rows = pd.DataFrame({"x": np.linspace(0.5, 9.5, 8), "g": 0})
    for model in (
        Regressor(prior).fit(rows[["x"]], 5 + 0.2 * rows.x**2),
        GroupedRegressor("g", prior=prior).fit(rows, 5 + 0.2 * rows.x**2),
    ):
        assert np.ptp(model.predict_interval(rows), axis=1).max() < 3
        beyond = pd.DataFrame({"x": [-5, 10.5, 15, 24], "g": 0})
        with pytest.warns(jg.FitWarning, match="4 value.* outside .* flexible curve is unknown"):
            lower, upper = model.predict_interval(beyond).T
        truth = 5 + 0.2 * beyond.x**2
        assert ((lower < truth) & (truth < upper)).all()
        assert (upper - lower)[1] < 8
    far = pd.DataFrame({"x": [14.9, 15.0, 15.1], "g": 0})
    with warnings.catch_warnings(action="ignore"):  # rows of its own out there settle the doubt
        for model in (Regressor(prior), GroupedRegressor("g", prior=prior)):
            assert np.ptp(model.fit(far, [36.0, 36.4, 36.2]).predict_interval(far), axis=1).max() < 8
    prior.save("prior.npz")
    printed = cli("summary", "prior.npz", "--of=profile")
    curve = printed_table(printed)
    np.testing.assert_allclose(curve["mean"], 5 + 0.2 * curve.value**2, atol=1)  # the best line is off by 3.3
    assert "--of profile" in " ".join(cli("summary", "prior.npz").err.split())
    rows.assign(y=5 + 0.2 * rows.x**2).to_csv("one.csv", index=False)
    cli("fit", "one.csv", "--target=y", "--prior=prior.npz", "--out=one")
    assert "<h2>The curve</h2>" in Path("one/report.html").read_text("utf-8")
