"""A new group's table beside its prior's: other columns, missing values, few rows, and a vague component."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from simulated import FAMILIES, pairings, printed_table

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
KINDS = Path(__file__).parents[1] / "samples/kinds_2"
NORMAL, POISSON = FAMILIES["normal"], FAMILIES["poisson"]


def steep(family, rng, n, age_shift=0.0):
    """A group whose age matters far more than its noise."""
    x, y, _ = family.table(rng, n, rng.normal(1.5, 0.7), 0.3 if family is NORMAL else 0.1)
    return x.assign(age=x.age + age_shift), y + 0.3 * age_shift


@functools.cache
def prior_for(family):
    rng = np.random.default_rng(0)
    x, y = zip(*(steep(family, rng, 16) for _ in range(60)), strict=True)
    return estimators.learn_prior(pd.concat(x), np.concatenate(y), np.arange(60).repeat(16), **family.keywords)


@pytest.mark.long
def test_a_fit_predicts_with_its_own_exposure_column(cli):
    (prior := prior_for(POISSON)).save("p.npz")
    x, y = steep(POISSON, np.random.default_rng(1), 8)
    wanted = estimators.Regressor(prior).fit(x, y).predict(x)
    renamed = x.assign(person_years=x.extra, extra=x.extra / 10)
    renamed.assign(y=y).to_csv("t.csv", index=False)
    (model := estimators.Regressor(prior, exposure="person_years").fit(renamed, y)).save("m.npz")
    cli("fit", "t.csv", "--target=y", "--exposure=person_years", "--prior=p.npz", "--out=out")
    np.testing.assert_allclose(model.predict(renamed.drop(columns="extra")), wanted)
    for path in ("m.npz", "out"):
        np.testing.assert_allclose(printed_table(cli("predict", path, "t.csv")).prediction, wanted, rtol=1e-6)


def test_a_column_that_the_prior_lacks_is_named():
    x, y = steep(NORMAL, np.random.default_rng(1), 8)
    with pytest.warns(jg.FitNote, match=r"does not have the column\(s\) 'arm', so"):
        estimators.Regressor(prior_for(NORMAL)).fit(x.assign(arm=[0, 1] * 4, ward=3), y, groups="ward")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize(("family", "age_shift"), [(NORMAL, 0), (NORMAL, 10), (POISSON, 0)])
def test_rows_that_lack_an_input_do_no_harm(family, age_shift):
    prior, rng, losses = prior_for(family), np.random.default_rng(2), []
    for _ in range(25):
        x, y = steep(family, rng, 58, age_shift)
        with_ages = lambda value: x[:8].assign(age=x.age[:8].where(np.arange(8) < 4, value))  # noqa: B023
        tables = (with_ages(np.nan), y[:8]), (x[:4], y[:4]), (with_ages(50), y[:8])
        losses.append([estimators.Regressor(prior).fit(*table).losses(x[8:], y[8:]).mean() for table in tables])
    missing, dropped, as_average = np.mean(losses, axis=0)
    assert missing < dropped + 0.02 < as_average - 0.1


@pytest.mark.parametrize("name", ["age", "city"])
def test_a_column_that_is_missing_throughout_leaves_the_other_columns_to_fit(name):
    prior, (x, y) = prior_for(NORMAL), steep(NORMAL, np.random.default_rng(3), 12)
    with pytest.warns(jg.FitNote, match=f"'{name}' in 12"):
        model = estimators.Regressor(prior).fit(x.assign(**{name: None}), y)
    assert model.likelihood_parameters_["noise sd"] == pytest.approx(0.7, rel=0.3)
    assert model.losses(x, y).mean() < estimators.Regressor(prior).fit(x[:0], y[:0]).losses(x, y).mean() + 0.1


def test_a_loaded_model_refits_under_its_own_prior(cli):
    (prior := prior_for(NORMAL)).save("p.npz")
    rng = np.random.default_rng(4)
    (x, y), more = steep(NORMAL, rng, 12), steep(NORMAL, rng, 12)
    x.assign(y=y).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--prior=p.npz", "--out=out", "prior.vague=0.1", "lam=0.5")
    Path("p.npz").unlink()
    for model in (
        estimators.Regressor("wide"),
        estimators.Regressor(),
        estimators.Regressor(prior, vague=0.1, lam=0.5),
    ):
        model.fit(x, y).save("m.npz")
        estimators.load("m.npz").save("again.npz")
        pd.testing.assert_frame_equal(estimators.load("again.npz").fit(*more).summary(), model.fit(*more).summary())
    pd.testing.assert_frame_equal(estimators.load("out").fit(*more).summary(), model.summary())


def test_an_older_model_says_that_it_does_not_hold_its_prior():
    rows = steep(NORMAL, np.random.default_rng(4), 12)
    estimators.load(KINDS / "normal_model.npz").fit(*rows)
    carried = estimators.load(KINDS / "carried_model.npz")
    with pytest.warns(jg.FitWarning, match="which its file does not hold"):
        carried.fit(rows[0], rows[1] if isinstance(carried, estimators.Regressor) else rows[1] > 1.5)


def test_a_vague_component_is_far_wider_than_agreeing_studies_and_lowers_the_worth():
    errors = pd.DataFrame({"se": [10.0, 12, 15, 11, 14]})
    learn = functools.partial(estimators.learn_prior, errors, [-50.0, -49, -51, -50.5, -49.5], stderr="se")
    plain, robust = learn(), learn(vague=0.2)
    sd, mixed_sd = (prior.summary().sd["intercept"] for prior in (plain, robust))
    assert ((mixed_sd**2 - 0.8 * sd**2) / 0.2) ** 0.5 >= 4.999 * max(sd, errors.se.mean())
    assert robust.worth == pytest.approx(plain.worth * (sd / mixed_sd) ** 2, rel=0.01)
    assert plain.with_vague_component(0.2).worth == pytest.approx(robust.worth)
    with pytest.warns(jg.FitWarning, match="conflict"):
        assert estimators.Regressor(robust).fit(errors[:1], [50.0]).summary()["mean"]["intercept"] > 45


def test_the_worth_of_a_robust_rate_is_that_of_its_draws():
    studies = pd.DataFrame({"patients": [107, 44, 51, 39, 139, 20, 78, 35]})
    prior = estimators.learn_prior(studies, [23, 12, 19, 9, 39, 6, 9, 10], trials="patients", vague=0.2)
    rates = special.expit(prior.sample(200_000).intercept)
    assert prior.worth == pytest.approx(np.mean(rates * (1 - rates)) / rates.var(), rel=0.03)


def test_vague_replaces_the_files_own_and_warns_without_a_prior(cli):
    prior, (x, y) = prior_for(NORMAL), steep(NORMAL, np.random.default_rng(5), 12)
    before = lambda prior: estimators.Regressor(prior, vague=0.3).fit(x[:0], y[:0]).summary()
    pd.testing.assert_frame_equal(before(prior.with_vague_component(0.05)), before(prior))
    assert prior.with_vague_component(0.3).worth < prior.with_vague_component(0.05).worth < prior.worth
    with pytest.warns(jg.FitWarning, match="`vague` has no effect"):
        estimators.Regressor(vague=0.1).fit(x, y)
    x.assign(y=y).to_csv("t.csv", index=False)
    assert "has no effect" in "".join(cli("fit", "t.csv", "--target=y", "--out=out", "prior.vague=0.1"))


def test_what_the_priors_data_had_raises_no_alarm():
    rng, days = np.random.default_rng(0), pd.DataFrame({"day": np.tile(np.arange(10.0), 30)})
    levels = 2 + 0.4 * rng.normal(size=30).repeat(10) + 0.6 * rng.normal(size=300)
    model = estimators.Regressor(estimators.learn_prior(days, levels, np.arange(30).repeat(10)))
    assert model.fit(days[:10], levels[:10]).warnings_ == []
    assert model.fit(days[:6], [2.01, 1.98, 2.03, 0.4, 1.95, 2.06]).warnings_ == []
    with pytest.warns(jg.FitWarning) as caught:
        model.fit(days[:10].replace(4.0, -999.0), levels[:10])
    assert any("has -999, far beyond" in str(each.message) for each in caught)


def test_a_model_is_not_taken_for_a_prior(cli):
    x, y = steep(NORMAL, np.random.default_rng(0), 12)
    x.assign(y=y).to_csv("t.csv", index=False)
    for path, kind in {KINDS / "normal_model.npz": "a saved model", KINDS / "descent": "a folder"}.items():
        with pytest.raises(jg.InputError, match=f"is {kind}.* not a prior file"):
            estimators.Regressor(path).fit(x, y)
        assert f"is {kind}" in " ".join(
            cli("fit", "t.csv", "--target=y", "--out=o", f"--prior={path}", status=2).err.split()
        )


def table_for(prior, count):
    """Rows that suit any prior."""
    encoding = prior.encoding
    values = lambda column: column.levels[:1] * count if column.levels else column.mean + 0.1 * np.arange(count)
    table = pd.DataFrame({name: values(column) for name, column in encoding.by_name.items()}, index=range(count))
    if encoding.role:
        table[encoding.extra.name] = 20 if encoding.role == "trials" else 1
    return table.assign(y=encoding.classes[-1] if encoding.classes else [4.0, 2.0][:count])


def fit_and_predict(cli, path):
    prior = estimators.load(path)
    role = [f"--{prior.encoding.role}={prior.encoding.extra.name}"] if prior.encoding.role else []
    for count in (1, 2):
        (table := table_for(prior, count)).to_csv("t.csv", index=False)
        cli("fit", "t.csv", "--target=y", f"--prior={path}", f"--out={count}", *role)
        printed = printed_table(cli("predict", str(count), "t.csv"))
        with warnings.catch_warnings(action="ignore"):
            kind = estimators.Classifier if prior.encoding.classes else estimators.Regressor
            model, x = kind(prior).fit(table.drop(columns="y"), table.y), table.drop(columns="y")
            if prior.encoding.classes:
                np.testing.assert_allclose(printed.iloc[:, 1:].max(axis=1), model.predict_proba(x).max(1), rtol=1e-5)
            else:
                np.testing.assert_allclose(printed.prediction, model.predict(x), rtol=1e-5)
        assert len(printed_table(cli("summary", str(count)))) == len(model.summary())


KINDS_OF_PRIOR = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.long] * (path.stem != "studies_prior"))
    for path in sorted(KINDS.glob("*_prior.npz"))
]


@pytest.mark.parametrize("path", KINDS_OF_PRIOR)
def test_one_or_two_rows_fit_under_every_kind_of_prior(cli, path):
    fit_and_predict(cli, path)


@pytest.mark.long
@pytest.mark.parametrize("name", pairings(FAMILIES, "known errors", "weibull", "ordinal"))
def test_one_or_two_rows_fit_under_every_likelihood(cli, name):
    family = FAMILIES[name]
    x, y, _ = family.table(np.random.default_rng(0), 60)
    encoding = family.estimator().fit(x, y).fitted_.encoding
    like = family.estimator().fit(x, y).fitted_.model.init()
    jg.priors.save(
        "p.npz", jg.priors.Normal(like, 1.0), encoding=encoding.to_json(), source={"likelihood": family.likelihood}
    )
    fit_and_predict(cli, "p.npz")
