"""A missing input is filled from the others, so that it biases no coefficient."""

import numpy as np
import pandas as pd
import pytest
from simulated import printed_table

from jgprior import estimators
from jgprior.data import imputation
from jgprior.data.imputation import Imputation
from jgprior.estimators import Classifier, GroupedRegressor, Regressor, learn_prior

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def confounded(seed, count=60, size=10, spread=1.0):
    """y follows x alone. z only correlates with it, and decides how often it is missing."""
    rng, groups = np.random.default_rng(seed), np.arange(count).repeat(size)
    z = rng.normal(size=len(groups))
    x = 0.8 * z + 0.6 * rng.normal(size=len(z))
    y = 2 * x + spread * rng.normal(size=count)[groups] + rng.normal(0, 0.5, len(z))
    is_missing = rng.random(len(z)) < np.where(z > 0, 0.5, 0.1)
    return pd.DataFrame({"g": groups, "x": np.where(is_missing, np.nan, x), "z": z}), y


def test_fills_and_their_errors_are_a_gaussians_conditionals():
    rng = np.random.default_rng(0)
    covariance = np.cov(rng.normal(size=(4, 6)))
    x = rng.multivariate_normal(np.zeros(4), covariance, 20_000)
    is_missing = (rng.random(x.shape) < 0.6 * (x[:, :1] > 0)) & (np.arange(4) > 0)
    fitted = Imputation.fit(np.where(is_missing, 0, x), is_missing, np.ones(len(x)), np.arange(4))
    row, lacks, slopes = x[:1].copy(), np.array([[False, True, False, True]]), np.arange(4.0)
    gain = covariance[1::2, ::2] @ np.linalg.inv(covariance[::2, ::2])
    fitted.fill(row, lacks)
    np.testing.assert_allclose(row[0, 1::2], gain @ x[0, ::2], atol=0.05)
    left = covariance[1::2, 1::2] - gain @ covariance[::2, 1::2]
    wanted = slopes[1::2] @ left @ slopes[1::2]
    assert fitted.variances(lacks, np.outer(slopes, slopes))[0] == pytest.approx(wanted, rel=0.05)


def test_a_wide_table_keeps_the_inputs_that_tell_most(monkeypatch):
    monkeypatch.setattr(imputation, "MAX_FEATURES", 2)
    x = np.random.default_rng(0).normal(size=(300, 8))
    x[:, 5] += 2 * x[:, 2]
    is_missing = np.outer(np.arange(300) % 4 == 0, np.arange(8) == 5)
    assert Imputation.fit(np.where(is_missing, 0, x), is_missing, np.ones(300), np.arange(8)).features == (2, 5)


@pytest.mark.parametrize(
    "model", [GroupedRegressor("g", []), GroupedRegressor("g", [], "ml"), Regressor()], ids=["groups", "ml", "pooled"]
)
def test_a_confounder_stays_at_zero_and_each_row_has_its_own_noise(model, tmp_path):
    (x, y), (later, target) = (confounded(seed, spread=0.0) for seed in (0, 1))
    summary = model.fit(x if hasattr(model, "by") else x[["x", "z"]], y).summary()
    assert summary["mean"][["x", "z"]].tolist() == pytest.approx([2, 0], abs=0.12)
    assert model.likelihood_parameters_["noise sd"] == pytest.approx(0.5, rel=0.1)
    model.save(tmp_path / "model.npz")
    mean, sd = estimators.load(tmp_path / "model.npz").predict(later, return_std=True)
    by_kind = pd.DataFrame({"stated": sd, "real": (target - mean) ** 2}).groupby(later.x.isna()).mean()
    np.testing.assert_allclose([by_kind.stated, by_kind.real**0.5], [[0.5, 1.3]] * 2, rtol=0.15)


@pytest.mark.parametrize("way", [(), ("--by=g", "--varying=")], ids=["pooled", "groups"])
def test_a_gap_that_means_does_not_apply_is_not_filled(cli, way):
    def table(seed):
        (x, y), rng = confounded(seed, spread=0.0), np.random.default_rng([1, seed])
        w = 0.8 * x.z + 0.6 * rng.normal(size=len(y))  # its gaps do hide values
        y = np.where(x.x.isna(), rng.normal(1, 0.5, len(y)), y) + w
        return x.assign(w=w.mask(rng.random(len(y)) < 0.3), y=y).drop(columns=[] if way else "g")

    table(0).to_csv("t.csv", index=False)
    assert "The rows that lack 'x' behave as if" in cli("fit", "t.csv", "--target=y", "--out=out", *way).err
    model, later = estimators.load("out"), table(1)
    assert model.summary()["mean"][["x", "w", "z"]].tolist() == pytest.approx([2, 1, 0], abs=0.12)
    mean, sd = model.predict(later.drop(columns="y"), return_std=True)
    by_kind = pd.DataFrame({"stated": sd, "real": (later.y - mean) ** 2})[later.x.isna()].groupby(later.w.isna()).mean()
    np.testing.assert_allclose([by_kind.stated, by_kind.real**0.5], [[0.5, 0.78]] * 2, rtol=0.2)


def test_rows_that_are_merely_quiet_keep_their_fills():
    x, y = confounded(0, count=200, spread=0.0)
    y = y + np.random.default_rng(1).normal(0, np.where(x.z > 0, 0, 4))
    assert Regressor().fit(x[["x", "z"]], y).summary()["mean"]["z"] == pytest.approx(0, abs=0.3)


def test_a_missing_category_is_filled_too():
    x, _ = confounded(0)
    rng = np.random.default_rng(1)
    is_high = x.z + 0.6 * rng.normal(size=len(x)) > 0
    frame = pd.DataFrame({"x": np.where(rng.random(len(x)) < 0.3, None, np.where(is_high, "b", "a")), "z": x.z})
    summary = Regressor().fit(frame, 3 * is_high + rng.normal(0, 0.3, len(x))).summary()
    assert summary["mean"][["x[b]", "z"]].tolist() == pytest.approx([3, 0], abs=0.1)


def test_classes_are_not_misled():
    x, y = confounded(0, count=400, spread=0.0)
    summary = Classifier().fit(x[["x", "z"]], y > np.random.default_rng(1).logistic(size=len(y))).summary()
    assert summary["mean"][["x", "z"]].tolist() == pytest.approx([1.85, 0], abs=0.2)


def test_an_idle_columns_gaps_leave_separable_classes_sure():
    rng = np.random.default_rng(0)
    is_high, idle = rng.random(200) < 0.5, rng.choice(["a", "b", "c", None], 200)
    x = pd.DataFrame({"clue": np.where(is_high, "p", "q"), "idle": idle})
    losses = Classifier().fit(x[:60], is_high[:60]).losses(x[60:], is_high[60:])
    by_kind = pd.Series(losses).groupby(pd.isna(idle[60:])).mean()
    assert by_kind[True] == pytest.approx(by_kind[False], rel=0.25)


@pytest.mark.long
def test_a_new_group_and_an_update_are_not_misled():
    (x, y), (later, target) = confounded(0), confounded(1, count=1, size=300)
    rng = np.random.default_rng(2)
    y = y + rng.normal(0, 0.5, 60)[x.g] * x.z  # so that the prior leaves a group's own slope open
    own = Regressor(learn_prior(x[["x", "z"]], y, x.g)).fit(later[["x", "z"]], target).summary()
    model = GroupedRegressor("g").fit(x, y).partial_fit(later.assign(g=99), target)
    for slopes in (own["mean"], model.group_summary().query("group == 99").set_index("term")["mean"]):
        assert slopes[["x", "z"]].tolist() == pytest.approx([2, 0], abs=0.15)


def test_what_a_whole_group_lacks_is_no_noise_of_its_rows():
    x, y = confounded(0, count=80, size=1)
    rows = x.loc[x.index.repeat(6)].reset_index(drop=True)
    model = GroupedRegressor("g").fit(rows, y.repeat(6) + np.random.default_rng(1).normal(0, 0.2, len(rows)))
    sds = pd.Series(model.predict(rows, return_std=True)[1]).groupby(rows.x.isna()).mean()
    assert sds.tolist() == pytest.approx([0.2 * (7 / 6) ** 0.5] * 2, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize("way", [(), ("inference=laplace",)], ids=["default", "study"])
def test_the_command_fills_them_too(cli, way):
    x, y = confounded(0, spread=0.0)
    x[["x", "z"]].assign(y=y).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", *way)
    assert printed_table(cli("summary", "out"), index_col=0)["mean"]["z"] == pytest.approx(0, abs=0.15)
    sds = printed_table(cli("predict", "out", "t.csv")).sd
    assert np.mean(sds**2) == pytest.approx(0.5**2 + x.x.isna().mean() * 1.2**2, rel=0.2)  # the noise is counted once
