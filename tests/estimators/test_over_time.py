"""`time=`: each group's own Gaussian process, from learning to forecasts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import signal, special, stats
from simulated import CUTS, FAMILIES, kernel, pairings, printed_table, visits

import jgprior as jg
from jgprior import estimators
from jgprior.estimators import GroupedClassifier, GroupedRegressor, Regressor, learn_prior

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def patients(seed, count, size=16):
    """A rising line, an intercept of sd 1, a smooth process of sd 1 and length 3, and noise of sd 0.3."""
    (x, wander), rng = visits(seed, count, size), np.random.default_rng([seed, 1])
    return x, 2 + 0.1 * x.t + rng.normal(size=count)[x.g] + wander + rng.normal(0, 0.3, len(x))


def oracle(x, y, seen):
    """The true predictive distribution of one group's other rows."""
    covariance, mean = kernel(x.t.to_numpy(), (0, 1), (1, 3)) + 1 + 0.09 * np.eye(len(x)), 2 + 0.1 * x.t.to_numpy()
    gain = covariance[~seen][:, seen] @ np.linalg.inv(covariance[seen][:, seen])
    variances = np.diag(covariance[~seen][:, ~seen] - gain @ covariance[seen][:, ~seen])
    return stats.norm(mean[~seen] + gain @ (y.to_numpy() - mean)[seen], variances**0.5)


@pytest.fixture(scope="module")
def grouped():
    return GroupedRegressor("g", time="t").fit(*patients(0, 80))


def test_it_learns_the_amplitude_and_the_length(grouped):
    parameters = grouped.prior_.parameters
    assert grouped.converged_
    assert parameters["smooth process sd"] == pytest.approx(1, rel=0.2)
    assert parameters["smooth process length"] == pytest.approx(3, rel=0.25)
    assert parameters["noise sd"] == pytest.approx(0.3, rel=0.2)
    slope = grouped.summary().loc["t"]
    assert slope.lower - 0.005 < 0.1 < slope.upper + 0.005


@pytest.mark.parametrize("seen", [np.arange(16) < 6, np.arange(16) % 3 == 0], ids=["first rows", "scattered rows"])
def test_new_groups_are_predicted_nearly_as_by_the_truth(grouped, seen):
    (x, y), excess = patients(1, 40), []
    for _, own in x.groupby("g"):
        model = Regressor(grouped.prior_).fit(own[["t"]][seen], y[own.index][seen])
        later = y[own.index][~seen]
        excess.append(np.mean(model.losses(own[~seen], later) + oracle(own, y[own.index], seen).logpdf(later)))
    assert abs(np.mean(excess)) < 0.03


def test_the_evidence_by_maximum_likelihood_is_the_dense_gaussians():
    x, y = patients(0, 80)
    model = GroupedRegressor("g", [], "ml", time="t").fit(x, y)
    own, (intercept, slope) = model.likelihood_parameters_, model.summary()["mean"]
    amplitudes, lengths = ([own[f"{term} process {key}"] for term in ("rough", "smooth")] for key in ("sd", "length"))
    covariance = lambda t: (
        kernel(t, amplitudes, lengths) + model.spread().sd[0] ** 2 + own["noise sd"] ** 2 * np.eye(16)
    )
    groups = [(own.t.to_numpy(), y[own.index]) for _, own in x.groupby("g")]
    wanted = sum(stats.multivariate_normal(intercept + slope * t, covariance(t)).logpdf(y) for t, y in groups)
    assert model.log_evidence_ == pytest.approx(wanted, abs=0.1)
    designs = [(np.column_stack([np.ones(16), t]), covariance(t)) for t, _ in groups]
    errors = np.diag(np.linalg.inv(sum(d.T @ np.linalg.solve(c, d) for d, c in designs))) ** 0.5
    np.testing.assert_allclose(model.summary().sd, errors, rtol=0.03)


@pytest.mark.long
def test_every_group_at_once_agrees_with_one_at_a_time_in_any_order(grouped, tmp_path):
    x, y = patients(2, 3)
    seen, order = np.arange(48) % 2 == 0, np.random.default_rng(0).permutation(24)
    held = GroupedRegressor("g", prior=grouped.prior_).fit(x[seen].iloc[order[:9]], y[seen].iloc[order[:9]])
    held.partial_fit(x[seen].iloc[order[9:]], y[seen].iloc[order[9:]]).save(tmp_path / "held.npz")
    together = estimators.load(tmp_path / "held.npz").predict_interval(x[~seen])
    for group in range(3):
        Regressor(grouped.prior_).fit(x[seen & (x.g == group)][["t"]], y[seen & (x.g == group)]).save(
            tmp_path / "one.npz"
        )
        alone = estimators.load(tmp_path / "one.npz").predict_interval(x[~seen & (x.g == group)])
        np.testing.assert_allclose(together[x.g[~seen] == group], alone, atol=0.03)


def test_a_weight_counts_as_copies_and_lam_as_weights(grouped):
    x, y = patients(3, 1)
    predicted = lambda *rows, **options: Regressor(grouped.prior_, **options).fit(*rows).predict_interval(x)
    twice = predicted(pd.concat([x[:8]] * 2)[["t"]], np.tile(y[:8], 2))
    np.testing.assert_allclose(predicted(x[:8][["t"]], y[:8], np.full(8, 2)), twice, atol=1e-6)
    np.testing.assert_allclose(predicted(x[:8][["t"]], y[:8], lam=2), twice, atol=1e-6)


def autoregression(seed, count, size):
    """With a correlation of 0.9 between neighbours, under noise of sd 0.3."""
    rng = np.random.default_rng(seed)
    wander = signal.lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(count, size))).ravel()
    x = pd.DataFrame({"t": np.tile(np.arange(size, dtype=float), count), "g": np.arange(count).repeat(size)})
    return x, rng.normal(size=count)[x.g] + wander + rng.normal(0, 0.3, len(x))


@pytest.mark.optimised
@pytest.mark.long
def test_series_of_10000_rows():
    x, y = autoregression(0, 4, 10_000)
    prior = learn_prior(x, y, "g", time="t", varying=[])
    assert prior.converged
    assert prior.parameters["rough process length"] == pytest.approx(-1 / np.log(0.9), rel=0.2)
    x, y = autoregression(1, 1, 10_000)
    is_seen = np.arange(10_000) % 10 != 5
    lower, upper = Regressor(prior).fit(x[["t"]][is_seen], y[is_seen]).predict_interval(x[~is_seen]).T
    assert np.mean((lower < y[~is_seen]) & (y[~is_seen] < upper)) == pytest.approx(0.9, abs=0.03)
    assert np.mean(upper - lower) < 1.7  # 3.4 without the neighbours


@pytest.mark.long
def test_a_note_says_when_residuals_follow_each_other():
    x, y = patients(0, 80)
    assert any("follow each other along 't'" in note for note in GroupedRegressor("g").fit(x, y).notes_)
    rng = np.random.default_rng(0)
    independent = np.sin(x.t) + rng.normal(size=80)[x.g] * (1 + x.t / 10) + rng.normal(0, 0.3, len(x))
    assert not any("follow" in note for note in learn_prior(x, independent, "g").notes)


@pytest.mark.long
def test_dates_count_from_the_calendar_or_from_each_groups_first_row(tmp_path):
    x, y = patients(0, 80)
    since, starts = x.t - x.groupby("g").t.transform("min"), np.random.default_rng(0).integers(0, 900, 80)[x.g]
    dated = x.assign(t=pd.Timestamp("2020-01-01") + pd.to_timedelta(starts + since, "D"))
    model = GroupedRegressor("g", time="t", time_origin="first").fit(dated, y)
    plain = GroupedRegressor("g", time="t").fit(x.assign(t=since), y)
    model.save(tmp_path / "model.npz")
    loaded = estimators.load(tmp_path / "model.npz")
    assert (loaded.time, loaded.time_origin) == ("t", "first")
    assert loaded.summary().unit.tolist() == ["at the group's first row", "per day"]
    np.testing.assert_allclose(loaded.predict(dated[5::7]), plain.predict(x.assign(t=since)[5::7]), atol=0.02)
    own, unseen = dated[:16], dated[:16].assign(g=999)
    np.testing.assert_allclose(model.predict(unseen), plain.predict(unseen.assign(t=since[:16])), atol=0.02)
    one, other = (
        Regressor(each.prior_).fit(rows[:6][["t"]], y[:6]) for each, rows in ((model, own), (plain, x.assign(t=since)))
    )
    np.testing.assert_allclose(one.predict(own[6:]), other.predict(x.assign(t=since)[6:16]), atol=0.02)
    with pytest.raises(jg.InputError, match="before its group's first row"):
        model.partial_fit(own[:1].assign(t=pd.Timestamp("2019-01-01")), [1.0])
    assert abs(GroupedRegressor("g", time="t").fit(dated, y).summary()["mean"].t) < 0.02  # the calendar has no trend


def outcomes(name, outputs, rng):
    """Any column of the likelihood, and y."""
    if name in ("classes", "3 classes"):
        logits = np.column_stack([0 * outputs, 2 * outputs, -2 * outputs])[:, : 2 + (name != "classes")]
        return {}, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    if name == "ordinal":
        return {}, np.searchsorted(CUTS, 1 + 2 * outputs + rng.logistic(size=len(outputs)))
    family = FAMILIES[name]
    extra = np.full(len(outputs), {"trials": 8.0, "exposure": 3.0, "stderr": 0.5}.get(family.role, 1.0))
    return {"extra": extra} if family.role else {}, family.truth(outputs, extra).rvs(random_state=rng)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", pairings([*list(FAMILIES)[1:], "classes", "3 classes"], "known errors", "weibull", "classes")
)
def test_every_likelihood_gains_by_it(name):
    (x, wander), rng = visits(0, 60, 32), np.random.default_rng(1)
    columns, y = outcomes(name, wander + rng.normal(0, 0.4, 60)[x.g], rng)
    x, keywords = x.assign(**columns), FAMILIES[name].keywords if name in FAMILIES else {}
    has_classes, is_seen = "classes" in name or name == "ordinal", np.arange(len(x)) % 4 != 1
    kind, one_kind = (GroupedClassifier, estimators.Classifier) if has_classes else (GroupedRegressor, Regressor)
    model = kind("g", [], "ml", time="t", **keywords).fit(x[is_seen], y[is_seen])
    assert model.converged_
    assert 1.5 < model.likelihood_parameters_["smooth process length"] < 6
    assert model.likelihood_parameters_["rough process sd"] < 0.6 * model.likelihood_parameters_["smooth process sd"]
    losses = model.losses(x[~is_seen], y[~is_seen])
    without = kind("g", [], "ml", **keywords).fit(x[is_seen], y[is_seen]).losses(x[~is_seen], y[~is_seen])
    assert np.mean(without - losses) > 3 * stats.sem(without - losses)
    first = x.g == 0
    alone = one_kind(model.prior_).fit(x[first & is_seen].drop(columns="g"), y[first & is_seen])
    np.testing.assert_allclose(alone.losses(x[first & ~is_seen], y[first & ~is_seen]), losses[:8], atol=0.15)


@pytest.mark.long
def test_rows_that_the_mean_nearly_decides_do_not_inflate_the_process_and_the_slope():
    (x, wander), rng = visits(0, 60, 32), np.random.default_rng(1)
    x["dose"] = rng.normal(size=len(x))
    y = rng.random(len(x)) < special.expit(4 * x.dose + 2 * wander)
    slope = GroupedClassifier("g", [], "ml", time="t").fit(x, y).summary().loc["dose"]
    assert abs(slope["mean"] - 4) < min(3 * slope.sd, 0.8)


@pytest.mark.long
@pytest.mark.parametrize("name", pairings(["normal", "classes"], "normal"))
def test_a_flexible_prior_learns_the_curve_that_groups_wander_around(name):
    (x, wander), rng = visits(0, 90, 16), np.random.default_rng(1)
    outputs = 2 * np.sin(x.t / 2) + wander
    y = outputs + rng.normal(0, 0.3, len(x)) if name == "normal" else (rng.random(len(x)) < special.expit(2 * outputs))
    is_seen = (x.g < 60) | (np.arange(len(x)) % 2 == 0)
    kind = GroupedRegressor if name == "normal" else GroupedClassifier
    fits = [kind("g", flexible=flexible, time="t").fit(x[is_seen], y[is_seen]) for flexible in (True, False)]
    gains = np.subtract(*(fit.losses(x[~is_seen], y[~is_seen]) for fit in fits[::-1]))
    assert gains.mean() > 2 * stats.sem(gains)
    curve = fits[0].profile()
    assert np.corrcoef(curve["mean"], np.sin(curve.value / 2))[0, 1] > 0.93


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        (lambda x: x, {"time": "tt"}, "not an input.*'t'"),
        (lambda x: x.assign(t=["early", "late"] * 20), {}, "holds categories"),
        (lambda x: x.assign(t=x.t.mask(x.index == 7)), {}, r"missing in row 7\b"),
        (lambda x: x.assign(t=x.g), {}, "the same in all the rows"),
        (lambda x: x, {"time_origin": "start"}, "'calendar' or 'first'"),
        (lambda x: x, {"time": None, "time_origin": "first"}, "name its column"),
        (lambda x: x, {"groups": None}, "orders the rows within groups"),
        (lambda x: x, {"tilt_weight": 0.3}, "cannot go with a tilt"),
    ],
)
def test_what_cannot_be_a_time_is_refused(change, keywords, message):
    x, y = patients(0, 5, 8)
    with pytest.raises(jg.InputError, match=message):
        learn_prior(change(x), y, **{"groups": "g", "time": "t", **keywords})


@pytest.mark.long
def test_the_commands_take_a_time_and_draw_forecasts(cli):
    x, y = patients(0, 80)
    x = x.assign(t=(pd.Timestamp("2024-01-01") + pd.to_timedelta(x.t, "D")).dt.round("s"))
    x.assign(y=y).to_csv("all.csv", index=False)
    x.assign(y=y)[:8].drop(columns="g").to_csv("one.csv", index=False)
    cli("fit", "all.csv", "--target=y", "--by=g", "--time=t", "--out=all")
    wanted = GroupedRegressor("g", time="t").fit(x, y).predict(x)
    np.testing.assert_allclose(printed_table(cli("predict", "all", "all.csv")).prediction, wanted, atol=0.01)
    cli(
        "learn-prior",
        "all.csv",
        "--target=y",
        "--group=g",
        "--time=t",
        "--time-origin=first",
        "--flexible",
        "--out=p.npz",
    )
    cli("fit", "one.csv", "--target=y", "--prior=p.npz", "--out=one")
    wanted = Regressor("p.npz").fit(x[:8][["t"]], y[:8]).predict(x[:8])
    np.testing.assert_allclose(printed_table(cli("predict", "one", "one.csv")).prediction, wanted, atol=1e-6)
    for folder in ("all", "p.npz.run", "one"):
        page = Path(folder, "report.html").read_text("utf-8")
        assert "Fits and forecasts" in page
        assert 'fill="#d08a00"' in page
    assert "2024-01-" in Path("all/report.html").read_text("utf-8")
    assert "--by" in cli("fit", "all.csv", "--target=y", "--time=t", "--out=none", status=2).err
    assert (
        "`time` cannot go with"
        in cli("fit", "one.csv", "--target=y", "--prior=p.npz", "--out=nuts", "inference=nuts", status=2).err
    )
