"""What has no estimate is named, and predictions stay sensible."""

import numpy as np
import pandas as pd
import pytest

import jgprior as jg
from jgprior.estimators import Classifier, GroupedClassifier, GroupedRegressor, Regressor

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")]
ROWS = pd.DataFrame({"g": np.arange(16).repeat(9), "year": list("abc") * 48})
EFFECTS = np.random.default_rng(0).normal(0, 0.4, 16)[ROWS.g]


@pytest.mark.parametrize("empty", ["a", "c"], ids=["the first level", "another"])
def test_a_level_of_zeros_predicts_next_to_nothing(empty):
    counts = np.random.default_rng(1).poisson(3 * np.exp(EFFECTS)) * (ROWS.year != empty)
    with pytest.warns(jg.FitWarning, match=rf"no finite estimate: 'year\[{empty}\]' has only zeros in its 48"):
        model = GroupedRegressor("g", [], "ml", likelihood="poisson").fit(ROWS, counts)
        predicted = [pd.Series(model.predict(rows)).groupby(ROWS.year).mean() for rows in (ROWS, ROWS.assign(g=-1))]
    for by_year in predicted:
        np.testing.assert_allclose(by_year, counts.groupby(ROWS.year).mean(), rtol=0.1, atol=0.01)
    assert model.summary().sd["year[c]"] > 10
    notes = Regressor(likelihood="poisson").fit(ROWS[["year"]], counts).notes_
    assert any(f"'year[{empty}]' has only zeros" in note for note in notes)


def test_a_level_of_only_events_predicts_them():
    x = ROWS.assign(treated=(ROWS.year == "c") * 1.0).drop(columns="year")
    y = np.where((np.random.default_rng(1).logistic(size=len(x)) < EFFECTS) | (x.treated == 1), "yes", "no")
    with pytest.warns(jg.FitWarning, match="'treated = 1' has only the class 'yes'"):
        chances = GroupedClassifier("g", [], "ml").fit(x, y).predict_proba(x)[:, 1]
    assert chances[x.treated == 1].min() > 0.99
    assert any("'treated = 1' has only the class 'yes'" in note for note in Classifier().fit(x[["treated"]], y).notes_)


@pytest.mark.parametrize("prior", [None, "ml"])
def test_a_copy_is_named_and_the_pair_has_the_effect_of_one(prior):
    x = ROWS[["g"]].assign(arm=ROWS.g % 2)
    y = 2 * x.arm + EFFECTS + np.random.default_rng(1).normal(size=len(x))
    alone = GroupedRegressor("g", [], prior).fit(x, y).summary().loc["arm"]
    with pytest.warns(jg.FitWarning, match=r"'wave\[late\]' is a copy of 'arm'"):
        model = GroupedRegressor("g", [], prior).fit(x.assign(wave=np.where(x.arm, "late", "early")), y)
    both = model.sample(4000, 0)[["arm", "wave[late]"]].sum(axis=1)
    assert [both.mean(), both.std()] == pytest.approx([alone["mean"], alone.sd], abs=0.03)


def test_a_sum_is_named_and_a_near_one_is_not():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(200, 3)) * [1, 1e4, 1], columns=["a", "b", "c"])
    notes = lambda total: " ".join(Regressor().fit(x.assign(total=total), rng.normal(size=200)).notes_)
    assert "'total' is a weighted sum of 'a', 'b'." in notes(1e4 * x.a + x.b + 3)
    assert "no estimate" not in notes(x.a + x.c + (x.index == 1))
