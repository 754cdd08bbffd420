"""The default summary's intervals hold where the model's noise is wrong."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

from jgprior.estimators import GroupedRegressor, Regressor, load
from jgprior.inference.widening import student_factor

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def trial(seed, noise=4.0, size=200, treated=20):
    rng, is_treated = np.random.default_rng(seed), np.arange(size) < treated
    x = pd.DataFrame({"arm": np.where(is_treated, "new", "control"), "year": rng.normal(2000, 3, size)})
    return x, rng.normal(2 * is_treated, np.where(is_treated, noise, 1))


def peer(x, y, **options):
    return sm.OLS(y, np.c_[np.ones(len(x)), x.arm == "new", x.year]).fit(**options).bse


def test_a_small_noisy_arm_gets_welchs_error_and_the_draws_agree():
    x, y = trial(0)
    model = Regressor().fit(x, y)
    summary = model.summary()
    residuals = (y - model.predict(x))[:20]
    freedom = 3 * np.sum(residuals**2) ** 2 / np.sum(residuals**4) - 2  # Satterthwaite's, by their own kurtosis
    factor = stats.t.ppf(0.95, freedom) / stats.norm.ppf(0.95) * np.sqrt(1 + 1 / freedom)
    # These are for least squares. This fit's own sd is 6% more, since it is unsure how far to shrink the effect.
    assert summary.sd["arm[new]"] == pytest.approx(factor * peer(x, y, cov_type="HC1")[1], rel=0.06)
    assert summary.attrs["widened"]["arm[new]"] == pytest.approx(summary.sd["arm[new]"] / peer(x, y)[1], rel=0.08)
    np.testing.assert_allclose(model.sample(20_000, 0).std(), summary.sd, rtol=0.03)
    assert model.sample_y(x[-1:], 4000, 0).std() < 0.3  # a control's mean is still well known


def test_groups_are_the_units_unless_they_are_few():
    x, y = trial(1, noise=1.0, size=30, treated=15)
    many, copies = x.loc[x.index.repeat(9)], y.repeat(9)
    summary = Regressor().fit(many, copies, groups=many.index).summary()
    np.testing.assert_allclose(summary.sd, peer(x, y, cov_type="HC2"), rtol=0.12)
    assert not Regressor().fit(many, copies, groups=many.index // 6).summary().attrs["widened"]


def test_overdispersed_counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = rng.geometric(1 / (1 + np.exp(1 + x[:, 0] / 2))) - 1
    wanted = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit(cov_type="HC0").bse
    np.testing.assert_allclose(Regressor(likelihood="poisson").fit(x, y).summary().sd, wanted, rtol=0.1)


@pytest.mark.exhaustive
@pytest.mark.long
@pytest.mark.parametrize(("noise", "least"), [(4.0, 0.84), (1.0, 0.86)])
def test_coverage(noise, least):
    effects = pd.DataFrame([Regressor().fit(*trial(seed, noise)).summary().loc["arm[new]"] for seed in range(200)])
    assert least <= np.mean((effects.lower < 2) & (effects.upper > 2)) <= 0.95


@pytest.mark.long
def test_a_noisy_arm_of_groups_and_its_report(cli):
    x, means = trial(0, size=80, treated=16)
    rows = x.loc[x.index.repeat(6)].rename_axis("site").reset_index().drop(columns="year")
    y = np.random.default_rng(0).normal(means.repeat(6), 0.3)
    model, wanted = GroupedRegressor("site", varying=[]).fit(rows, y), peer(x, means, cov_type="HC2")[1]
    assert model.summary().sd["arm[new]"] == pytest.approx(student_factor(15) * wanted, rel=0.12)
    assert model.sample(20_000, 0)["arm[new]"].std() == pytest.approx(model.summary().sd["arm[new]"], rel=0.05)
    by_ml = GroupedRegressor("site", varying=[], prior="ml").fit(rows, y).summary()
    assert by_ml.sd["arm[new]"] == pytest.approx(peer(x, means)[1], rel=0.05)

    rows.assign(y=y).to_csv("t.csv", index=False)
    for option in ("--by", "--group"):
        cli("fit", "t.csv", "--target=y", option, "site", "--out", option[2:])
        sentence = f"arm[new] by {load(option[2:]).summary().attrs['widened']['arm[new]']:.2f}"
        assert sentence in Path(option[2:], "report.html").read_text("utf-8")
        assert sentence in cli("summary", option[2:]).err
