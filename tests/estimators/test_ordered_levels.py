"""Ordinal levels keep their order, while `classes_` is sorted as scikit-learn assumes."""

import numpy as np
import pandas as pd
import pytest
from simulated import FAMILIES, printed_table
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_predict

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
LEVELS = ["none", "low", "some", "high"]
X, NUMBERS, _ = FAMILIES["ordinal"].table(np.random.default_rng(0), 200, 1.0, 0.15)
WORDS = np.array(LEVELS)[NUMBERS - 1]
SORTED = np.argsort(LEVELS)


def ordinal(**options):
    return estimators.Classifier(likelihood="ordinal", **options)


@pytest.mark.parametrize("is_declared", [True, False])
def test_words_fit_as_their_numbers_do_and_score_rightly(is_declared):
    y = pd.Series(pd.Categorical(WORDS, LEVELS, ordered=True)) if is_declared else WORDS
    with pytest.warns(jg.FitNote, match="sorted, as scikit-learn needs"):
        model = ordinal(levels=None if is_declared else LEVELS).fit(X, y)
    numbered = ordinal().fit(X, NUMBERS)
    assert (model.classes_.tolist(), model.levels_.tolist()) == (sorted(LEVELS), LEVELS)
    assert not any("sorted" in note for note in numbered.notes_)
    np.testing.assert_allclose(model.predict_proba(X), numbered.predict_proba(X)[:, SORTED], atol=1e-9)
    assert -get_scorer("neg_log_loss")(model, X, y) == pytest.approx(model.losses(X, y).mean())
    np.testing.assert_array_equal(model.predict(X), np.array(LEVELS)[numbered.predict(X) - 1])
    np.testing.assert_array_equal(model.predict_interval(X), np.array(LEVELS)[numbered.predict_interval(X) - 1])


def test_levels_hold_inside_a_meta_estimator_that_numbers_the_labels():
    predict = lambda model, y: cross_val_predict(
        model,
        X,
        y,
        cv=[
            (np.arange(150), np.arange(150, 200)),
            (np.arange(50, 200), np.arange(50)),
            (np.r_[:50, 150:200], np.arange(50, 150)),
        ],
        method="predict_proba",
    )
    np.testing.assert_allclose(
        predict(ordinal(levels=LEVELS), WORDS), predict(ordinal(), NUMBERS)[:, SORTED], atol=1e-9
    )


@pytest.mark.long
def test_a_saved_model_and_the_command_keep_the_levels_order(cli):
    (model := ordinal(levels=[*LEVELS, "extreme"]).fit(X, WORDS)).save("m.npz")
    X.to_csv("x.csv", index=False)
    printed, loaded = printed_table(cli("predict", "m.npz", "x.csv")), estimators.load("m.npz")
    assert list(printed)[1:] == [f"p_{level}" for level in model.levels_]
    np.testing.assert_allclose(printed[[f"p_{each}" for each in loaded.classes_]], loaded.predict_proba(X), atol=1e-9)
    np.testing.assert_allclose(loaded.fit(X, WORDS).predict_proba(X), model.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    ("levels", "y", "message"),
    [
        (LEVELS[:3], WORDS, "'high', which is not among the levels"),
        ([*LEVELS, "low"], WORDS, "each once"),
        ("low", WORDS, "must list the classes"),
        (LEVELS, np.minimum(NUMBERS - 1, 2), "not among the levels"),
    ],
)
def test_levels_that_do_not_fit_are_refused(levels, y, message):
    with pytest.raises(jg.InputError, match=message):
        ordinal(levels=levels).fit(X, y)
