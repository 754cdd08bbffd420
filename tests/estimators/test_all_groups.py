"""The grouped estimators: their predictions against exact ones, their updates, and their place in scikit-learn."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars
import pytest
from scipy import special, stats
from simulated import FAMILIES, pairings
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jgprior as jg
from jgprior import estimators
from jgprior.estimators import GroupedClassifier, GroupedRegressor, Regressor
from jgprior.grouped.posterior import independent

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def sites(seed, count=12, size=8, first=0, shift=0.0):
    rng = np.random.default_rng(seed)
    site = np.arange(count).repeat(size)
    x = pd.DataFrame(
        {"dose": rng.normal(5, 2, len(site)), "site": site + first, "item": rng.integers(5, size=len(site))}
    )
    y = rng.normal(shift, 2, count)[site] + rng.normal(1, 0.5, count)[site] * x.dose + rng.normal(size=len(x))
    return x, y + np.array([-1, 0, 1, 0.5, 2])[x.item]


@pytest.fixture(scope="module")
def learned():
    x, y = sites(0)
    return GroupedRegressor("site").fit(x[["dose", "site"]], y)


def kernel(model, left, right):
    """The covariance that the fitted spreads give to two sets of rows."""
    sds = model.spread().set_index("factor").sd
    own = np.atleast_1d(sds["site"])
    between = np.outer(own, own) * model.correlations().to_numpy()
    design = lambda rows: np.column_stack([np.ones(len(rows)), rows.dose])
    same = lambda name: left[name].to_numpy()[:, None] == right[name].to_numpy()
    return design(left) @ between @ design(right).T * same("site") + sds.get("item", 0) ** 2 * same("item")


@pytest.mark.parametrize("by", ["site", ["site", "item"]], ids=["one factor", "crossed"])
def test_predictions_are_those_of_kriging_with_an_estimated_mean(by):
    (x, y), new = sites(0), sites(1, count=14, size=2)[0]  # two of its sites are unseen
    new.loc[::5, "item"] = 9
    model = GroupedRegressor(by, ["dose"], "ml").fit(x[["dose", *np.atleast_1d(by)]], y)
    noise = model.likelihood_parameters_["noise sd"]
    old_design, new_design = (np.column_stack([np.ones(len(rows)), rows.dose]) for rows in (x, new))
    precision, across = np.linalg.inv(kernel(model, x, x) + noise**2 * np.eye(len(x))), kernel(model, new, x)
    doubt = np.linalg.inv(old_design.T @ precision @ old_design)
    effects, left = doubt @ old_design.T @ precision @ y, new_design - across @ precision @ old_design
    mean = new_design @ effects + across @ precision @ (y - old_design @ effects)
    sd = np.sqrt(np.diag(kernel(model, new, new) - across @ precision @ across.T + left @ doubt @ left.T) + noise**2)

    with pytest.warns(jg.FitNote, match=r"2 unseen group\(s\) of 'site' \('12', '13'\), with 4 row"):
        np.testing.assert_allclose(model.predict(new), mean, atol=0.002)
    np.testing.assert_allclose(model.predict(new, return_std=True), [mean, sd], atol=0.002)
    np.testing.assert_allclose(model.predict_interval(new).T, stats.norm.interval(0.9, mean, sd), atol=0.005)
    np.testing.assert_allclose(model.losses(new, new.dose), -stats.norm.logpdf(new.dose, mean, sd), atol=0.01)
    np.testing.assert_allclose(model.summary().sd, np.sqrt(np.diag(doubt)), rtol=1e-4)
    # The prior for a new site counts new items as noise.
    alone = Regressor(model.prior_).fit(x[["dose"]][:0], y[:0]).predict(new[-4:], return_std=True)
    np.testing.assert_allclose(alone, model.predict(new[-4:].assign(item=9), return_std=True), rtol=0.02)


def test_a_groups_counts_against_quadrature():
    """Its posterior is skewed, and a new group's likelihood is far narrower than its prior."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"ward": np.arange(400).repeat(2), "years": 1.0})
    y = rng.poisson(np.exp(rng.normal(size=400))[x.ward])
    model = GroupedRegressor("ward", prior="ml", exposure="years").fit(x, y)
    grid = np.linspace(-7, 7, 20_001)
    prior = stats.norm.pdf(grid, model.summary()["mean"].item(), model.spread().sd.item())
    for ward in (np.argmin(y[::2] + y[1::2]), np.argmax(y[::2] + y[1::2])):
        weights = prior * stats.poisson.pmf(y[x.ward == ward, None], np.exp(grid)).prod(0)
        assert model.predict(x[x.ward == ward])[0] == pytest.approx(np.average(np.exp(grid), weights=weights), rel=0.05)
    wanted = -np.log(np.average(stats.poisson.pmf(777, 500 * np.exp(grid)), weights=prior))
    assert model.losses(pd.DataFrame({"ward": [-1], "years": 500}), [777])[0] == pytest.approx(wanted, abs=0.01)


def test_the_summaries_tell_the_population_from_a_new_group(learned):
    with pytest.warns(jg.FitNote, match="a new group's coefficients"):
        new_group = learned.prior_.summary()
    population = learned.summary()
    pd.testing.assert_frame_equal(learned.prior_.summary(of="population"), population)
    np.testing.assert_allclose(new_group["mean"], population["mean"], atol=1e-6)
    assert (new_group.sd > 2.5 * population.sd).all()
    own = learned.group_summary().query("term == 'dose'")
    assert own.group.tolist() == list(range(12))
    assert own["mean"].mean() == pytest.approx(population["mean"].dose, abs=0.03)
    at = lambda dose: learned.predict(pd.DataFrame({"site": own.group, "dose": dose}))
    np.testing.assert_allclose(at(1) - at(0), own["mean"], atol=1e-9)


def test_intervals_include_the_doubt_about_the_population():
    """With known errors, the posterior of every group follows from a grid over the mean and the spread."""
    y, errors = (
        np.array([28, 8, -3, 7, -1, 1, 18, 12.0]),
        np.array([15, 10, 16, 11, 9, 11, 10, 18.0]),
    )  # Rubin's schools
    model = GroupedRegressor("school", stderr="se", center_scale=50, spread_scale=10)
    model.fit(pd.DataFrame({"school": range(8), "se": errors}), y)
    mean, spread = (
        each.ravel()[:, None] for each in np.meshgrid(np.linspace(-40, 50, 200), np.linspace(0.05, 50, 200))
    )
    weights = (
        stats.norm.pdf(y, mean, np.hypot(spread, errors)).prod(1)
        * stats.norm.pdf(np.hypot(mean / 50, spread / 10))[:, 0]
    )
    shrinkage, average = errors**2 / (errors**2 + spread**2), lambda values: np.average(values, 0, weights)
    centres = shrinkage * mean + (1 - shrinkage) * y
    sds = np.sqrt(average(shrinkage * spread**2 + (centres - average(centres)) ** 2))
    np.testing.assert_allclose(model.group_summary()["mean"], average(centres), atol=0.25)
    np.testing.assert_allclose(model.group_summary().sd, sds, rtol=0.04)
    assert model.summary().sd.item() == pytest.approx(average((mean - average(mean)) ** 2).item() ** 0.5, rel=0.04)


@pytest.mark.parametrize("by", ["site", ["site", "item"]], ids=["one factor", "crossed"])
def test_updates_do_not_depend_on_the_batches_and_leave_the_population(by, learned, tmp_path):
    (x, y), (more, later) = sites(0), sites(1, count=6, size=4, first=9)
    whole = copy.deepcopy(learned) if by == "site" else GroupedRegressor(by, prior="ml").fit(x, y)
    before, parts = whole.summary(), copy.deepcopy(whole)
    loss = whole.losses(more, later).mean()
    whole.partial_fit(more, later)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(more)), 5):
        parts.partial_fit(more.iloc[rows], later[rows]).save(tmp_path / "model.npz")
        parts = estimators.load(tmp_path / "model.npz")
    assert whole.losses(more, later).mean() < loss - 0.5
    np.testing.assert_allclose(parts.predict_interval(more), whole.predict_interval(more), rtol=1e-7)
    pd.testing.assert_frame_equal(parts.group_summary(), whole.group_summary())
    pd.testing.assert_frame_equal(parts.summary(), before)
    assert parts.log_evidence_ == pytest.approx(whole.log_evidence_)
    assert parts.get_params() == whole.get_params() | {"likelihood": "normal"}


def test_an_update_fits_only_the_groups_that_it_touches(learned, monkeypatch):
    tables, states_of = [], independent.states_of
    monkeypatch.setattr(independent, "states_of", lambda *given: tables.append(given[-1]) or states_of(*given))
    x, y = sites(2, count=2, size=1, first=11)
    copy.deepcopy(learned).partial_fit(x, y)
    assert [table.sizes.tolist() for table in tables] == [[9, 1]]


def test_a_failed_update_leaves_the_model_whole(learned):
    model, (x, y) = copy.deepcopy(learned), sites(1, count=3, first=20)
    for bad in ((x.assign(site=x.site.where(x.index > 0)), y), (x, y.where(y.index > 0)), (x[["dose"]], y)):
        with pytest.raises(jg.InputError, match=r"missing|lacks the column 'site'"):
            model.partial_fit(*bad)
    pd.testing.assert_frame_equal(model.group_summary(), learned.group_summary())


def test_notes_say_when_to_learn_again():
    x, y = sites(0, count=100)
    model = GroupedRegressor("site", prior="ml").fit(x[["dose", "site"]], y)
    notes = lambda *rows: " ".join(copy.deepcopy(model).partial_fit(*rows).notes_)
    assert not any(notes(*sites(seed, count=30, first=100)) for seed in range(1, 6))
    assert "Enough has arrived" in notes(*sites(1, count=60, first=100))
    assert "run higher than the population predicts" in notes(*sites(1, count=30, first=100, shift=6))


def agree(grouped, alone, x, y):
    np.testing.assert_allclose(grouped.losses(x, y), alone.losses(x, y), atol=0.12, rtol=0.04)
    assert grouped.losses(x, y).mean() == pytest.approx(alone.losses(x, y).mean(), abs=0.03)


@pytest.mark.long
@pytest.mark.parametrize("name", pairings(FAMILIES, "poisson", "negative_binomial", "lognormal", "gamma"))
def test_every_likelihood_beats_pooling_and_agrees_with_its_prior(name, tmp_path):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    x, y, truth = family.groups(rng, 31, 60)
    is_seen, is_new = np.arange(len(x)) % 2 == 0, (x.site == 30).to_numpy()
    kind = GroupedClassifier if name == "ordinal" else GroupedRegressor
    prior = (
        None if name in ("normal", "lognormal", "poisson", "weibull") else "ml"
    )  # sampling is slow, and tested elsewhere
    model = kind("site", [], prior, **family.keywords).fit(x[is_seen & ~is_new], y[is_seen & ~is_new])
    scored = ~is_seen & ~is_new
    pooled = family.estimator().fit(x[is_seen].drop(columns="site"), y[is_seen]).losses(x[scored], y[scored]).mean()
    assert model.converged_
    assert truth[scored].mean() < model.losses(x[scored], y[scored]).mean() < (pooled + truth[scored].mean()) / 2

    shown, rest = np.flatnonzero(is_new)[:10], np.flatnonzero(is_new)[10:]
    alone = family.estimator(prior=model.prior_).fit(x.iloc[shown].drop(columns="site"), y[shown])
    model.prior_.save(tmp_path / "prior.npz")
    held = kind("site", prior=tmp_path / "prior.npz", **family.keywords).fit(x.iloc[shown], y[shown])
    for grouped in (held, model.partial_fit(x.iloc[shown], y[shown])):
        agree(grouped, alone, x.iloc[rest], y[rest])
    pd.testing.assert_frame_equal(held.spread(), model.spread())

    items = rng.integers(6, size=len(x))
    crossed = kind(["site", "item"], prior="ml", **family.keywords).fit(x.assign(item=items)[is_seen], y[is_seen])
    assert crossed.converged_
    assert crossed.spread().sd.tolist() == pytest.approx([model.spread().sd[0], 0], abs=0.3)


@pytest.mark.long
@pytest.mark.parametrize("likelihood", pairings(["normal", "student_t"], "student_t"))
def test_a_flexible_model_bends_and_agrees_with_its_prior(likelihood, tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"site": np.arange(41).repeat(30), "dose": rng.uniform(-2, 2, 1230)})
    y = rng.normal(size=41)[x.site] + 2 * np.sin(2 * x.dose) + rng.normal(0, 0.3 * np.exp(x.dose / 2))
    model = GroupedRegressor("site", flexible=True, likelihood=likelihood).fit(x[:1200], y[:1200])
    model.partial_fit(x[1200:1206], y[1200:1206]).save(tmp_path / "model.npz")
    alone = Regressor(model.prior_).fit(x[["dose"]][1200:1206], y[1200:1206])
    agree(estimators.load(tmp_path / "model.npz"), alone, x[1206:], y[1206:])
    assert model.losses(x[1206:], y[1206:]).mean() < 0.7  # a line would lose 1.7
    own = model.group_summary().query("group == 40").set_index("term")
    np.testing.assert_allclose(own["mean"], alone.summary()["mean"], atol=0.03)


@pytest.mark.long
@pytest.mark.optimised
def test_three_classes():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"site": np.arange(40).repeat(60), "dose": rng.normal(size=2400)})
    chances = special.softmax(rng.normal(size=(40, 3))[x.site] + np.outer(x.dose, [0, 1, -1]), axis=1)
    y = np.array(list("abc"))[(rng.random((2400, 1)) > chances.cumsum(1)).sum(1)]
    model = GroupedClassifier("site", []).fit(x, y)
    assert np.abs(model.predict_proba(x) - chances).mean() < 0.045
    assert model.spread().term.tolist() == ["b: intercept", "c: intercept"]
    assert model.summary()["mean"][["b: dose", "c: dose"]].tolist() == pytest.approx([1, -1], abs=0.15)


def test_it_is_a_scikit_learn_estimator(learned):
    x, y = sites(0)
    x, model = x[["dose", "site"]], GroupedRegressor("site", prior="ml")
    wanted = clone(model).fit(x, y).predict(x)
    scaled = make_column_transformer((StandardScaler(), ["dose"]), remainder="passthrough")
    piped = make_pipeline(scaled, GroupedRegressor(1, prior="ml")).fit(x, y)
    np.testing.assert_allclose(piped.predict(x), wanted, atol=0.005)
    as_text = polars.from_pandas(x.astype({"site": str}))
    np.testing.assert_allclose(model.fit(as_text, y).predict(x), wanted, atol=1e-6)
    assert model.group_summary().group[0] == "0"
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(learned)).predict(x), learned.predict(x))
    unseen, known = (cross_val_score(model, x, y, groups=g, cv=GroupKFold(3)).mean() for g in (x.site, x.index % 3))
    assert unseen < 0.5 < known
    doubled = clone(model).fit(pd.concat([x, x[:9]]), pd.concat([y, y[:9]]))
    np.testing.assert_allclose(model.fit(x, y, 1 + (x.index < 9)).predict(x), doubled.predict(x), atol=0.005)


def test_labels_match_however_they_were_saved(learned):
    x = pd.DataFrame({"dose": 5.0, "site": ["7", "007", 7.0, " 7 ", None, "seven"]})
    with pytest.warns(jg.FitNote, match="'site' is missing in 1 row"):
        predictions = learned.predict(x)
    assert len(set(predictions[:4])) == len(set(predictions[4:])) == 1 != len(set(predictions))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"by": "sit"}, "`by` names 'sit', which is not a column. Did you mean 'site'"),
        ({"by": np.zeros(96)}, "`by` must name a column of X"),
        ({"by": []}, "at least one column"),
        ({"by": ["site", "site"]}, "twice"),
        ({"by": "gaps"}, r"'gaps' is missing in row 3 \(from 0\)"),
        ({"by": ["site", "one"]}, "'one' has only one level"),
        ({"by": ["site", "row"]}, "'row' has a level for each row"),
        ({"by": ["site", "twin"]}, "'site' and 'twin' coincide"),
        ({"by": "site", "varying": ["dos"]}, "Did you mean 'dose'"),
        ({"by": ["site", "item"], "varying": {"items": []}}, "the factor 'items', which is not in `by`"),
        ({"by": ["site", "item"], "flexible": True}, "A flexible mean cannot go with several factors"),
        ({"by": "site", "flexible": True, "prior": "ml"}, "cannot go with maximum likelihood"),
        ({"by": "site", "prior": "wide"}, "None, 'ml', or a learned prior"),
    ],
)
def test_bad_requests_get_a_message(keywords, message):
    x, y = sites(0)
    x = x.assign(one="a", row=x.index, twin=-x.site, gaps=x.site.where(x.index != 3))
    with pytest.raises(jg.InputError, match=message):
        GroupedRegressor(**keywords).fit(x, y)


def test_keywords_that_a_held_prior_overrules_are_named(learned):
    x, y = sites(1)
    with pytest.warns(jg.FitWarning, match="`varying` has no effect"):
        GroupedRegressor("site", [], learned.prior_).fit(x[["dose", "site"]], y)
    with pytest.raises(jg.InputError, match="held fixed cannot go with several factors"):
        GroupedRegressor(["site", "item"], prior=learned.prior_).fit(x, y)
