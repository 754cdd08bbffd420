import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from simulated import FAMILIES, patients, printed_table
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize("kind", [estimators.Classifier, estimators.Regressor])
def test_scikit_learns_checks(kind):
    from unittest import SkipTest

    failed, count = {}, 0
    for count, (estimator, check) in enumerate(estimator_checks_generator(kind())):  # noqa: B007
        try:
            check(estimator)
        except SkipTest:
            continue
        except Exception as error:
            failed[check.func.__name__] = repr(error)[:600]
    assert count > 45
    assert failed == {}


def test_pandas_polars_clones_and_pickles_agree():
    x, y = patients(0, 120)
    x.loc[::9, "age"], x.loc[::11, "city"] = np.nan, None
    model = estimators.Classifier().fit(x, y)
    wanted, polars = model.predict_proba(x), pl.from_pandas(x)
    others = clone(model).fit(polars, pl.Series(y)), pickle.loads(pickle.dumps(model))
    for other in (*others, clone(model).fit(x.astype({"city": "category"}), y.to_numpy())):
        np.testing.assert_allclose(other.predict_proba(polars), wanted, atol=1e-12)
    np.testing.assert_array_equal(model.predict_proba(x[["city", "age"]].assign(more=1)), wanted)
    assert model.classes_.tolist() == ["no", "yes"]
    assert not jax.config.jax_enable_x64


def test_pipelines_and_searches():
    x, y = patients(0, 150)
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame.drop(columns="note")), estimators.Classifier())
    scores = cross_val_score(pipeline, noted := x.assign(note=y), y, scoring="neg_log_loss", cv=3)
    np.testing.assert_allclose(scores, cross_val_score(pipeline[-1], x, y, scoring="neg_log_loss", cv=3), atol=1e-6)
    search = GridSearchCV(pipeline, {"classifier__lam": [0.001, 1.0]}, scoring="neg_log_loss", cv=3).fit(noted, y)
    assert search.best_params_ == {"classifier__lam": 1.0}


@pytest.mark.parametrize("is_classifier", [True, False])
def test_the_command_line_and_python_agree_and_open_each_others_files(cli, is_classifier):
    x, y = patients(0, 120) if is_classifier else FAMILIES["normal"].table(np.random.default_rng(0), 120)[:2]
    x.assign(y=y).to_csv("t.csv", index=False)
    model = (estimators.Classifier() if is_classifier else estimators.Regressor()).fit(x, y)
    ask = lambda model: model.predict_proba(x)[:, 1] if is_classifier else model.predict(x)
    model.save("model.npz")
    cli("fit", "t.csv", "--target", "y", "--out", "out")
    for path in ("out", "model.npz"):
        np.testing.assert_allclose(ask(estimators.load(path)), ask(model), atol=1e-9)
        found = printed_table(cli("predict", path, "t.csv"))
        np.testing.assert_allclose(found["p_yes" if is_classifier else "prediction"], ask(model), atol=1e-9)
        pd.testing.assert_frame_equal(printed_table(cli("summary", path), index_col=0), model.summary(), atol=1e-8)


def test_a_refit_on_a_similar_number_of_rows_compiles_nothing():
    estimators.Classifier().fit(*(rows := patients(0, 200))).predict_proba(rows[0])
    events = []
    jax.monitoring.register_event_duration_secs_listener(note := lambda event, *_, **__: events.append(event))
    try:
        for n in (170, 231):
            estimators.Classifier().fit(*(rows := patients(n, n))).predict_proba(rows[0])
        assert not events
        jax.jit(lambda x: x + 1)(1.0)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.long
def test_the_prior_file_owns_lam_and_the_tilt(cli):
    prior, table = (Path(__file__).parents[1] / "samples/version_1" / name for name in ("prior.npz", "classes.csv"))
    x, y = (frame := pd.read_csv(table)).drop(columns="y"), frame.y
    assert (jg.priors.describe(prior)["lam"], jg.priors.describe(prior)["tilt_weight"]) == (0.5, 1.0)
    found = {}
    for lam in (None, 1):
        cli("fit", table, "--target=y", f"--prior={prior}", f"--out={lam}", *[f"lam={lam}"] * bool(lam))
        settings = jg.load_run(str(lam)).config.trials[0].settings
        assert (settings.lam, settings.prior.tilt_weight) == (lam or 0.5, 1.0)
        found[lam] = estimators.Classifier(prior, lam=lam).fit(x, y).summary()
        pd.testing.assert_frame_equal(estimators.load(str(lam)).summary(), found[lam])
    assert (found[1].sd < found[None].sd).all()


@pytest.mark.long
def test_a_key_selects_its_method(cli):
    x, y, _ = FAMILIES["normal"].table(np.random.default_rng(0), 60)
    x.assign(y=y).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", "inference.num_samples=800")
    assert jg.load_run("out").config.trials[0].settings.inference.name == "nuts"
    sampled, exact = estimators.load("out").summary(), estimators.Regressor().fit(x, y).summary()
    np.testing.assert_allclose((sampled["mean"] - exact["mean"]) / exact.sd, 0, atol=0.15)
    np.testing.assert_allclose(sampled.sd, exact.sd, rtol=0.1)


def test_a_flagged_fit_warns_again_when_it_predicts():
    x, y = patients(0, 6)
    with pytest.warns(jg.FitWarning, match="only 6 rows"):
        model = estimators.Classifier().fit(x, y)
    with pytest.warns(jg.FitWarning, match="was flagged"):
        model.predict(x)


@pytest.mark.long
def test_arviz_gets_the_terms_and_a_loo_near_the_true_loss():
    import arviz

    x, y, losses = FAMILIES["poisson"].table(np.random.default_rng(0), 200)
    exported = (model := FAMILIES["poisson"].estimator().fit(x, y)).to_arviz(x, y)
    assert list(exported.posterior.data_vars) == model.summary().index.tolist()
    found = arviz.loo(exported)
    # With 3 parameters, the total differs from the truth's by 3 − χ²₃/2.
    assert -(found.elpd if hasattr(found, "elpd") else found.elpd_loo) == pytest.approx(losses.sum(), abs=5)
