"""`sample` and `sample_y`: against dense Gaussians, and against each model's own predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from simulated import kernel, visits

import jgprior as jg
from jgprior.estimators import Classifier, GroupedClassifier, GroupedRegressor, Regressor, learn_prior

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
COUNT = 20_000


def table(seed=0, count=20, size=8):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"g": np.repeat(np.arange(count), size), "t": rng.uniform(0, 10, count * size)})
    return x, 5 + 0.3 * x.t + rng.normal(size=count)[x.g] + rng.normal(0, 0.5, len(x))


def assert_moments(draws, mean, covariance, tolerance=0.04):
    sds = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(1) - mean) / sds, 0, atol=tolerance)
    np.testing.assert_allclose((np.cov(draws) - covariance) / np.outer(sds, sds), 0, atol=tolerance)


def assert_like_its_predictions(model, x, tolerance=0.012):
    noisy, (lower, upper) = model.sample_y(x, COUNT, 0, noise=True), model.predict_interval(x, 0.8).T[..., None]
    assert np.all((noisy < lower).mean(1) < 0.1 + tolerance) and np.all((noisy <= lower).mean(1) > 0.1 - tolerance)
    assert np.all((noisy > upper).mean(1) < 0.1 + tolerance) and np.all((noisy >= upper).mean(1) > 0.1 - tolerance)


def kriged(covariance, design, y):
    """The later rows given the first, with a flat prior on the design's coefficients."""
    count, wide = len(y), covariance + 1e6 * design @ design.T
    gain = np.linalg.solve(wide[:count, :count], wide[:count, count:]).T
    return gain @ y, wide[count:, count:] - gain @ wide[:count, count:]


def test_one_table_has_the_draws_of_least_squares():
    x, y = table()
    model, new = Regressor("wide").fit(x[["t"]], y), pd.DataFrame({"t": [0.0, 4, 12]})
    design, other = (np.column_stack([np.ones(len(rows)), rows.t]) for rows in (x, new))
    beta, (squares,), *_ = np.linalg.lstsq(design, y)
    covariance = squares / (len(y) - 4) * np.linalg.inv(design.T @ design)
    assert_moments(model.sample(COUNT, 0)[["intercept", "t"]].T.to_numpy(), beta, covariance)
    assert_moments(model.sample_y(new, COUNT, 0), other @ beta, other @ covariance @ other.T)
    assert_like_its_predictions(model, new)
    np.testing.assert_array_equal(model.sample_y(new, 3, 5), model.sample_y(new, 3, 5))
    assert model.sample_y(new).shape == (3, 1) and not np.any(model.sample_y(new) == model.sample_y(new))


@pytest.mark.parametrize("by", [["g"], ["g", "h"]])
def test_groups_are_drawn_together_as_a_dense_gaussian_has_them(by):
    x, y = table()
    x["h"] = np.random.default_rng(1).integers(0, 12, len(x))
    y += np.sin(x.h) * (len(by) - 1)
    new = pd.DataFrame({"g": [0, 0, 1, 2, 90, 90, 91], "t": [1.0, 9, 5, 5, 0, 8, 8], "h": [0, 1, 1, 70, 70, 2, 71]})
    model, both = GroupedRegressor(by, [], "ml").fit(x[[*by, "t"]], y), pd.concat([x, new])
    same = lambda name: np.equal.outer(*[both[name].to_numpy()] * 2)
    covariance = sum(sd**2 * same(name) for name, sd in zip(by, model.spread().sd, strict=True))
    covariance += np.diag(model.likelihood_parameters_["noise sd"] ** 2 * (np.arange(len(both)) < len(x)))
    wanted = kriged(covariance, np.column_stack([np.ones(len(both)), both.t]), y.to_numpy())
    assert_moments(model.sample_y(new[[*by, "t"]], COUNT, 0), *wanted, 0.06)
    np.testing.assert_allclose(model.sample(COUNT, 0).std(), model.summary().sd, rtol=0.03)


@pytest.mark.long
def test_a_process_is_drawn_along_its_whole_path():
    x, wander = visits(0, 30, 16)
    y = 0.1 * x.t + wander + np.random.default_rng(1).normal(0, 0.3, len(x))
    model = GroupedRegressor("g", [], "ml", time="t").fit(x, y)
    new = pd.DataFrame({"g": [0, 0, 0, 0, 1, 90, 90, 91], "t": [23.0, 3, 21, 21, 21, 2, 3, 3]})
    own, both = model.likelihood_parameters_, pd.concat([x, new])
    amplitudes, lengths = ([own[f"{term} process {key}"] for term in ("rough", "smooth")] for key in ("sd", "length"))
    covariance = kernel(both.t.to_numpy(), amplitudes, lengths) + model.spread().sd[0] ** 2
    covariance *= np.equal.outer(*[both.g.to_numpy()] * 2)
    covariance += np.diag(own["noise sd"] ** 2 * (np.arange(len(both)) < len(x)))
    wanted = kriged(covariance, np.column_stack([np.ones(len(both)), both.t]), y.to_numpy())
    assert_moments(model.sample_y(new, 8000, 0), *wanted, 0.07)
    alone = Regressor(model.prior_).fit(x[x.g == 0][["t"]], y[x.g == 0])
    stretch = (alone.likelihood_parameters_["noise sd"] / own["noise sd"]) ** 2  # alone, it learns its own level
    assert_moments(alone.sample_y(new[:4], 8000, 0), wanted[0][:4], stretch * wanted[1][:4, :4], 0.07)
    assert_like_its_predictions(alone, new[:4])


@pytest.mark.parametrize(
    "likelihood",
    [
        "poisson",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("student_t", "negative_binomial", "binomial", "weibull", "lognormal", "gamma")
        ),
    ],
)
def test_every_likelihood_draws_its_own_noise(likelihood):
    x, y = table()
    roles, x = {"trials": "n"} if likelihood == "binomial" else {}, x[["t"]].assign(n=15)
    model = Regressor(likelihood=likelihood, **roles).fit(x[["t", *roles.values()]], y.round())
    new = x[["t", *roles.values()]][:4]
    assert_like_its_predictions(model, new)
    np.testing.assert_allclose(model.sample_y(new, COUNT, 0).mean(1), model.predict(new), rtol=0.01)


def test_few_groups_and_later_ones_weigh_the_populations_as_predictions_do():
    (x, y), (later, target) = table(count=6), table(1, 2)
    model = GroupedRegressor("g").fit(x, y).partial_fit(later.assign(g=later.g + 5), target + 2)
    new = pd.DataFrame({"g": [0, 5, 6, 90], "t": [1.0, 9, 5, 5]})
    assert_like_its_predictions(model, new)
    held = GroupedRegressor("g", prior=model.prior_).fit(later, target)
    assert_like_its_predictions(held, new)
    with pytest.warns(jg.FitNote, match="new group"):
        assert list(held.sample(5)) == list(held.summary().index)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_flexible_and_warped_models_and_their_doubt_beyond_the_range():
    x, y = table(count=40)
    y = np.exp(y / 3 + np.sin(x.t) / 2)
    model, new = (
        GroupedRegressor("g", flexible=True, time="t").fit(x, y),
        pd.DataFrame({"g": [0, 1, 90, 90], "t": [1.0, 13, 5, 12]}),
    )
    assert model.fitted_.is_flexible and model.fitted_.is_warped
    assert_like_its_predictions(model, new)
    assert_like_its_predictions(Regressor(model.prior_).fit(x[:3][["t"]], y[:3]), new)
    assert list(model.sample(5)) == list(model.summary().index)


@pytest.mark.long
@pytest.mark.optimised
def test_a_curve_is_drawn_for_one_group_or_for_all():
    x, _ = table()
    rng, curve = np.random.default_rng(0), lambda p, x: p["top"] * (1 - jnp.exp(-p["rate"] * x["t"]))
    y = rng.normal(10, 1, 20)[x.g] * (1 - np.exp(-rng.normal(0.4, 0.05, 20)[x.g] * x.t)) + rng.normal(0, 0.2, len(x))
    model = GroupedRegressor("g", curve=curve, start={"top": 8.0, "rate": 0.5}).fit(x, y)
    new = pd.DataFrame({"g": [3, 0, 90, 3, 90, 91], "t": [1.0, 9, 9, 6, 10, 10]})
    assert_like_its_predictions(model, new, 0.02)
    correlations = np.corrcoef(model.sample_y(new, 2000, 0))
    assert correlations[2, 4] > 0.99 and correlations[4, 5] < 0.2
    assert_like_its_predictions(Regressor(model.prior_).fit(x[:3][["t"]], y[:3]), new, 0.02)


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.parametrize("levels", [["yes", "no"], ["low", "mid", "high"]])
def test_classes_come_as_probabilities_or_as_labels(levels):
    x, y = table()
    y = pd.qcut(y + np.random.default_rng(0).logistic(size=len(y)), len(levels), labels=levels)
    options = {"likelihood": "ordinal"} if len(levels) > 2 else {}
    for model in (Classifier("wide", **options).fit(x, y), GroupedClassifier("g", [], **options).fit(x, y)):
        wanted, chances, labels = (
            model.predict_proba(x[::50]),
            *(model.sample_y(x[::50], COUNT, 0, noise) for noise in (False, True)),
        )
        np.testing.assert_allclose(chances.mean(-1), wanted[:, 1] if len(levels) == 2 else wanted, atol=0.01)
        np.testing.assert_allclose(np.mean(labels[..., None] == model.classes_, 1), wanted, atol=0.015)


def test_rows_with_one_unseen_category_share_its_doubt():
    x, y = table()
    model = Regressor().fit(x.assign(g=x.g.map("site {}".format)), y)
    new = pd.DataFrame({"g": ["a", "a", "b"], "t": 5.0})
    draws = model.sample_y(new, 2000, 0)
    np.testing.assert_allclose(draws[0], draws[1])
    assert abs(np.corrcoef(draws)[0, 2]) < 0.1
    assert_like_its_predictions(model, new)


@pytest.mark.long
def test_a_samplers_draws_are_used_and_mere_modes_are_refused():
    x, y = table()
    model = Regressor("wide", method=jg.inference.Laplace()).fit(x[["t"]], y)
    assert_like_its_predictions(model, x[["t"]][:3])
    assert len(model.sample(2500)) == 2500
    with pytest.raises(jg.InputError, match="only modes"):
        Regressor("wide", method=jg.inference.Ensemble(jg.inference.MAP(), 2)).fit(x[["t"]], y).sample_y(x[["t"]])
    with pytest.raises(jg.InputError, match="limit"):
        model.sample_y(x[["t"]], 10**7)


def test_refitting_and_drawing_compile_nothing_after_the_first_step(caplog):
    x, y = table()
    prior = learn_prior(x[["t"]], y, x.g)
    step = lambda count: Regressor(prior).fit(x[["t"]][:count], y[:count]).sample_y(x[["t"]])
    step(1)
    with jax.log_compiles():
        assert all(np.isfinite(step(count)).all() for count in range(2, 9))
    assert not [record for record in caplog.records if record.name.startswith("jax")]
