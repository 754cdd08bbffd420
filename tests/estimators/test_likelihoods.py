"""One suite for every likelihood."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from simulated import FAMILIES, Family, pairings, printed_table, within_chance

import jgprior as jg
from jgprior import estimators
from jgprior.inference import MAP, NUTS, SGMCMC, VI, Ensemble, Laplace, Newton, predictive
from jgprior.models import likelihoods

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
ALL = FAMILIES | {"classes": Family("classes")}
every = pytest.mark.parametrize("family", ALL.values(), ids=ALL)
FLEXIBLE = {"flexible": True, "num_steps": 200}
OWN = {
    "normal": {"log_scale": np.log(0.7)},
    "student_t": {"log_scale": np.log(0.7), "log_tail": np.log(0.5)},
    "negative_binomial": {"log_scale": -np.log(2) / 2},
    "weibull": {"log_scale": -np.log(1.5)},
    "lognormal": {"log_scale": np.log(0.7)},
    "gamma": {"log_scale": -np.log(3) / 2},
    "ordinal": {"log_gaps": np.log([1, 1.5])},
}


def with_options(count, options, cases):
    return [pytest.param(*case.values, count, options, marks=case.marks) for case in cases]


def as_model(family, n):
    """The model, its rows, the true θ, and SciPy's losses."""
    x, y, losses = family.table(np.random.default_rng(0), n)
    likelihood = likelihoods.named(family.likelihood, 4 if family.likelihood == "ordinal" else 2, family.role)
    x = x.assign(age=(x.age - 50) / 10, city=x.city == "Oslo").to_numpy(float)
    own = {name: np.asarray(OWN[family.likelihood][name]) for name in likelihood.parameters()}
    theta = {"bias": np.array(0.5), "weight": np.array([0.5, -0.4]), **own}
    return jg.models.Linear(2, likelihood), (x, y - (family.likelihood == "ordinal")), theta, losses


@every
@pytest.mark.parametrize("is_double", [False, True])
def test_losses_are_scipys(family, is_double):
    model, rows, theta, losses = as_model(family, 50)
    with jax.enable_x64(is_double):
        np.testing.assert_allclose(eqx.filter_jit(model.loss)(theta, rows), losses, atol=1e-10 if is_double else 2e-5)


@every
@pytest.mark.long
def test_the_estimator_and_the_command_line_find_the_truth(cli, family):
    x, y, losses = family.table(np.random.default_rng(0), 1200)
    model = family.estimator().fit(x[:600], y[:600])
    found = model.summary().loc[["age", "city[Oslo]"]]
    assert (abs(found["mean"] - [0.05, -0.4]) < 3.5 * found.sd).all()
    excess = model.losses(x[600:], y[600:]) - losses[600:]
    assert abs(excess.mean()) < 0.005 + 3 * stats.sem(excess)
    x.assign(y=y)[:600].to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", *family.flags)
    pd.testing.assert_frame_equal(estimators.load("out").summary(), model.summary(), atol=1e-6)
    (new := x[:96]).to_csv("new.csv", index=False)
    if family.likelihood == "classes":
        np.testing.assert_allclose(printed_table(cli("predict", "out", "new.csv")).p_1, model.predict_proba(new)[:, 1])
        return
    ends = printed_table(cli("predict", "out", "new.csv", "--interval=0.8"))[["lower", "upper"]]
    np.testing.assert_allclose(ends, model.predict_interval(new, 0.8), atol=1e-6)
    if truth := family.truth(0.5 + 0.05 * (new.age - 50) - 0.4 * (new.city == "Oslo"), x.get("extra", y)[:96]):
        wanted = np.column_stack([truth.ppf(0.1), truth.ppf(0.9)])
        assert np.mean(np.abs(ends.to_numpy() - wanted) / truth.std()[:, None]) < 0.2


@pytest.mark.long
@every
def test_a_weight_counts_as_copies(family):
    x, y, _ = family.table(rng := np.random.default_rng(0), 80)
    weights = rng.integers(0, 4, 80)
    weighted = family.estimator().fit(x, y, weights).summary()
    copied = family.estimator().fit(x.loc[x.index.repeat(weights)], y.repeat(weights)).summary()
    pd.testing.assert_frame_equal(weighted, copied, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [
        ("poisson", "y", -1),
        ("poisson", "extra", 0),
        ("negative_binomial", "y", 1.5),
        ("binomial", "y", 99),
        ("weibull", "y", 0),
        ("weibull", "extra", 2),
        ("lognormal", "y", 0),
        ("gamma", "y", -1),
        ("known errors", "extra", -1),
    ],
)
def test_a_value_out_of_range_is_refused_with_its_row(cli, name, column, value):
    x, y, _ = FAMILIES[name].table(np.random.default_rng(0), 20)
    frame = x.assign(y=np.float64(y))
    frame.loc[7, column] = value
    with pytest.raises(jg.InputError, match=r"row 7\b"):
        FAMILIES[name].estimator().fit(frame.drop(columns="y"), frame.y)
    frame.to_csv("t.csv", index=False)
    assert "row 9" in cli("fit", "t.csv", "--target=y", "--out=out", *FAMILIES[name].flags, status=2).err


@pytest.mark.long
@every
@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_intervals_cover(family, count):
    rng, held = np.random.default_rng(1), 0
    for _ in range(count):
        x, y, _ = family.table(rng, 150)
        found = family.estimator(prior="wide").fit(x, y).summary(0.9).loc["age"]
        held += found.lower < 0.05 < found.upper
    assert within_chance(held, count, 0.9)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize("name", pairings(ALL, "weibull"))
def test_the_general_methods_and_both_tilts(name, key):
    family = ALL[name]
    model, rows, theta, losses = as_model(family, 300)
    base, flat = jg.priors.Normal(0.0, 3.0), lambda thetas: np.asarray(thetas["weight"]).reshape(-1, 2).mean(0)
    tilted = lambda tilt: jg.Posterior(model.loss, jg.priors.Tilted(base, tilt(model.loss, rows), 10), rows)
    posterior = jg.Posterior(model.loss, base, rows)
    reference = Laplace().fit(key, posterior, model.init())
    sd = np.asarray(reference.draws(key, 1000)["weight"]).std(0)
    assert jg.evaluate(model, reference.draws(key, 50), rows).loss == pytest.approx(losses.mean(), abs=0.04)
    assert (abs(flat(reference.theta) - theta["weight"]) < 4 * sd).all()
    for tilt in (jg.JensenGap, jg.LossVariance):
        mode = Newton().fit(key, steadier := tilted(tilt), reference.theta).theta
        assert steadier.prior.regularizer(mode) < steadier.prior.regularizer(reference.theta)
        assert (abs(flat(mode) - theta["weight"]) < 4 * sd).all()
    # A method sees a likelihood only through its losses, so the families share them out. An ensemble fits by `MAP`.
    methods = VI(500), NUTS(200, 100, 1), SGMCMC(100, 400, num_chains=1), Ensemble(MAP(), 2)
    for method in methods if name == "weibull" else [methods[list(ALL).index(name) % 4]]:
        found = flat(method.fit(key, posterior, model.init()).draws(key, 400))
        assert (abs(found - flat(reference.theta)) < sd / 2).all(), method


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        *with_options(60, {}, pairings(ALL, "normal", "binomial", "ordinal")),
        *with_options(40, FLEXIBLE, pairings(["known errors", "weibull", "ordinal"], "known errors")),
        *with_options(8, {"num_draws": 400}, pairings(["student_t", "binomial"], "student_t")),
    ],
)
def test_a_learned_prior_finds_the_population_and_ten_rows_improve_on_it(name, count, options):
    family, rng = ALL[name], np.random.default_rng(0)
    x, y, _ = family.groups(rng, count, 16)
    prior = estimators.learn_prior(x, y, "site", varying=[], **options, **family.keywords)
    slopes = prior.summary(of="population").loc[["age", "city[Oslo]"]]
    assert (abs(slopes["mean"] - [0.05, -0.4]) < 3.5 * slopes.sd).all() and slopes.sd["age"] < 0.015
    gains = []
    for _ in range(60 if name in ("classes", "ordinal") else 20):
        x, y, _ = family.groups(rng, 1, 110)
        before, after = (family.estimator(prior=prior).fit(x[:seen], y[:seen]) for seen in (0, 10))
        gains.append(np.mean(before.losses(x[10:], y[10:]) - after.losses(x[10:], y[10:])))
    assert np.mean(gains) > 2 * stats.sem(gains)


@pytest.mark.parametrize(
    "name", ["student_t", "poisson", "negative_binomial", "binomial", "weibull", "lognormal", "gamma"]
)
def test_quantiles_are_scipys(x64, name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    likelihood = likelihoods.named(name, None, family.role)
    outputs, levels = rng.uniform(-4, 8, 64), rng.choice([0.0005, 0.05, 0.4, 0.95, 0.9995], 64)
    extra = np.float64(rng.integers(1, 200, 64))
    own = {key: np.atleast_1d(OWN[name][key]) for key in likelihood.parameters()}
    found = predictive.Predictive.of(likelihood, np.zeros(1), outputs[None], own, extra).ask(
        predictive.quantile, levels
    )
    np.testing.assert_allclose(found, family.truth(outputs, extra).ppf(levels), rtol=1e-5)


def test_survival_is_the_weibulls():
    x, y, _ = FAMILIES["weibull"].table(np.random.default_rng(0), 3000)
    new = pd.DataFrame({"age": [50, 70], "city": ["Lima", "Oslo"]})
    found = FAMILIES["weibull"].estimator().fit(x, y).predict_survival(new, 2.0)
    np.testing.assert_allclose(found, stats.weibull_min(1.5, scale=np.exp([0.5, 1.1])).sf(2), atol=0.03)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda x, rng: rng.poisson(np.exp(1 + x / 2)), "poisson"),
        (lambda x, rng: x + rng.standard_t(2, len(x)), "student_t"),
        (lambda x, rng: x**2 + rng.normal(size=len(x)), "curve in 'x'"),
        (lambda x, rng: x + rng.normal(size=len(x)), None),
    ],
)
def test_notes_name_the_option_to_try(make, advice):
    x = (rng := np.random.default_rng(0)).normal(size=400)
    notes = " ".join(estimators.Regressor().fit(pd.DataFrame({"x": x}), make(x, rng)).notes_)
    assert advice in notes if advice else not notes
