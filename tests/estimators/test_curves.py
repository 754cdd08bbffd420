"""Users' own curves: against nlme, quadrature and the linear engine; what they store; and what is refused."""

import itertools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from simulated import FAMILIES, printed_table

import jgprior as jg
from experiments.benchmarks.curve_models import CASES, first_order, logistic
from jgprior import estimators
from jgprior.estimators import GroupedClassifier, GroupedRegressor, Regressor, learn_prior

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
THEOPH, START = CASES["Theoph"].table(), {"lKe": -2.0, "lKa": 0.3, "lCl": -4.0}
X, Y = THEOPH[["Subject", "Dose", "Time"]], THEOPH.conc


@pytest.fixture(scope="module")
def theoph():
    return CASES["Theoph"].as_curve(THEOPH, START)


def test_theoph_is_nlmes_fit(theoph):
    summary, errors = theoph.summary(), np.array([0.052, 0.199, 0.060])
    assert theoph.converged_
    np.testing.assert_allclose((summary["mean"] - [*CASES["Theoph"].means.values()]) / errors, 0, atol=0.1)
    np.testing.assert_allclose(summary.sd, errors, rtol=0.03)
    np.testing.assert_allclose(theoph.spread().set_index("term").sd[["lKa", "lCl"]], [0.644, 0.167], rtol=0.03)
    assert theoph.likelihood_parameters_["noise sd"] == pytest.approx(0.709, rel=0.01)


def soybean_evidence(table, means, sds, correlations, noise):
    """On a fixed grid over each plot's three effects."""
    axis = np.linspace(-4.5, 4.5, 46)
    z = np.array(list(itertools.product(axis, repeat=3)))
    own = means + z @ np.linalg.cholesky(np.outer(sds, sds) * correlations + 1e-9 * np.eye(3)).T
    log_prior, total = stats.norm.logpdf(z).sum(1) + 3 * np.log(axis[1] - axis[0]), 0
    for _, plot in table.groupby("Plot"):
        curves = own[:, :1] * special.expit((plot.Time.to_numpy() - own[:, 1:2]) / own[:, 2:])
        total += special.logsumexp(log_prior + stats.norm.logpdf(plot.weight, curves, noise).sum(1))
    return total


@pytest.mark.long
def test_soybean_from_a_poor_start_has_more_evidence_than_nlmes_fit():
    table = CASES["Soybean"].table()
    model = CASES["Soybean"].as_curve(table, {"Asym": 10, "xmid": 30, "scal": 5})
    fitted = model.summary()["mean"].to_numpy(), model.spread().sd.to_numpy(), model.correlations().to_numpy()
    ours = soybean_evidence(table, *fitted, model.likelihood_parameters_["noise sd"])
    correlations = np.array([[1, 0.721, 0.711], [0.721, 1, 0.959], [0.711, 0.959, 1]])
    assert model.converged_
    assert model.log_evidence_ == pytest.approx(ours, abs=0.05)
    assert ours > soybean_evidence(table, [19.25, 55.02, 8.404], [5.20, 4.20, 1.404], correlations, 1.124) + 0.5


def test_a_new_subject_is_predicted_as_a_grid_would(theoph, tmp_path):
    theoph.prior_.save(path := tmp_path / "prior.npz")
    prior, x, y = estimators.load(path, like=first_order), X[22:33], Y[22:33]
    draws = prior.sample(400_000)
    curves = np.asarray(
        first_order({k: v.to_numpy()[:, None] for k, v in draws.items()}, {k: v.to_numpy() for k, v in x.items()})
    )
    for count in (0, 4):
        weights = stats.norm.pdf(y[:count], curves[:, :count], 0.708).prod(1)
        mean = np.average(curves, 0, weights)
        sd = np.sqrt(np.average((curves - mean) ** 2, 0, weights) + 0.708**2)
        alone = Regressor(prior).fit(x[["Dose", "Time"]][:count], y[:count])
        held = GroupedRegressor("Subject", prior=path, curve=first_order).fit(x[:count], y[:count])
        for model in (alone, held):
            predicted = model.predict(x, return_std=True)
            np.testing.assert_allclose((predicted[0] - mean) / sd, 0, atol=0.12)
            np.testing.assert_allclose(predicted[1], sd, rtol=0.1)
    assert alone.summary()["mean"].lCl == pytest.approx(np.average(draws.lCl, weights=weights), abs=0.02)
    alone.save(tmp_path / "model.npz")
    np.testing.assert_array_equal(
        estimators.load(tmp_path / "model.npz", like=first_order).predict(x), alone.predict(x)
    )


def test_a_file_holds_no_code_and_knows_its_curve(theoph, tmp_path):
    theoph.save(path := tmp_path / "model.npz")
    with pytest.raises(jg.InputError, match="--allow-code"):
        estimators.load(path)
    for other in (lambda p, x: 1.001 * first_order(p, x), logistic):
        with pytest.raises(jg.InputError, match="gives other values"):
            estimators.load(path, like=other)
    whole, parts = estimators.load(path, allow_code=True), estimators.load(path, like=first_order)
    np.testing.assert_allclose(whole.predict(X), theoph.predict(X))
    new = X[:11].assign(Subject=13)
    whole.partial_fit(new, Y[:11])
    parts.partial_fit(new[:5], Y[:5]).partial_fit(new[5:], Y[5:11])
    np.testing.assert_allclose(parts.predict_interval(new), whole.predict_interval(new), rtol=1e-6)
    np.testing.assert_allclose(whole.predict(new), theoph.predict(X[:11]), atol=0.1)


@pytest.mark.parametrize("name", ["grouped", "one_group", "prior"])
def test_a_stored_curve_predicts_the_same(name):
    folder = Path(__file__).parents[1] / "samples" / "curves_3"
    wanted, model = pd.read_csv(folder / "predictions.csv"), estimators.load(folder / f"{name}.npz", like=first_order)
    x = wanted[["Subject", "Dose", "Time", "Wt"][name != "grouped" :]]
    if name == "prior":
        model = Regressor(model).fit(x[:0], np.zeros(0))
    # A prior and a grouped model draw afresh, so they agree only to the Monte Carlo error.
    np.testing.assert_allclose(model.predict(x), wanted[name], rtol=0.02)


def line(p, x):
    return p["level"] + p["slope"] * x["age"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["known errors", "student_t", "binomial", "weibull", "ordinal"])
def test_a_straight_line_with_covariates_is_the_linear_model(name):
    family = FAMILIES[name]
    x, y, _ = family.groups(np.random.default_rng(0), 30, 12)
    x = x.assign(city=np.where(x.site % 2, "Oslo", "Lima"), size=100.0 + x.site % 7)
    kind = GroupedClassifier if name == "ordinal" else GroupedRegressor
    linear = kind("site", [], "ml", **family.keywords).fit(x, y)
    asked = {"curve": line, "start": {"level": 0, "slope": 0}, "covariates": {"level": ["city", "size"]}}
    curved = kind("site", ["level"], "ml", **asked, **family.keywords).fit(x, y)
    assert curved.log_evidence_ == pytest.approx(linear.log_evidence_, abs=0.02)
    ours, wanted = curved.summary().loc[["slope", "level:city[Oslo]", "level:size"]], linear.summary()[-3:]
    np.testing.assert_allclose((ours["mean"].to_numpy() - wanted["mean"]) / wanted.sd, 0, atol=0.1)
    np.testing.assert_allclose(ours.sd, wanted.sd, rtol=0.05)
    assert curved.losses(x, y).mean() == pytest.approx(linear.losses(x, y).mean(), abs=0.01)


@pytest.mark.long
@pytest.mark.optimised
def test_the_commands_take_a_curve(cli):
    Path("pk.py").write_text("from experiments.benchmarks.curve_models import first_order as curve")
    THEOPH[11:].to_csv("old.csv", index=False)
    THEOPH[:11].to_csv("new.csv", index=False)
    flags = (
        "--target=conc",
        "--curve=pk.py:curve",
        "--start=lKe=-2,lKa=0.3,lCl=-4",
        "--varying=lKa,lCl",
        "--covariate=lCl=Wt",
    )
    cli("learn-prior", "old.csv", "--group=Subject", "--out=prior.npz", *flags)
    asked = {"curve": first_order, "start": START, "varying": ["lKa", "lCl"], "covariates": {"lCl": "Wt"}}
    prior = learn_prior(THEOPH[11:][["Dose", "Time", "Wt"]], Y[11:], THEOPH.Subject[11:], **asked)
    printed = printed_table(cli("summary", "prior.npz", "--of=population"), index_col=0)
    assert printed.index.tolist() == ["lKe", "lKa", "lCl", "lCl:Wt"]
    np.testing.assert_allclose(printed, prior.summary(of="population"), rtol=0.01)
    new = "fit", "new.csv", "--target=conc", "--prior=prior.npz", "--out=new"
    assert "--allow-code" in cli(*new, status=2).err
    assert "solver of its own" in cli(*new, "--allow-code", "inference=nuts", status=2).err
    cli(*new, "--allow-code")
    cli("fit", "old.csv", "--by=Subject", "--out=all", *flags)
    cli("update", "all", "new.csv", "--out=all", "--curve=pk.py:curve")
    for folder in ("new", "all"):
        assert "--allow-code" in cli("predict", folder, "new.csv", status=2).err
        assert np.abs(printed_table(cli("predict", folder, "new.csv", "--allow-code")).prediction - Y[:11]).mean() < 1
        assert "lCl:Wt" in Path(folder, "report.html").read_text("utf-8")


@pytest.mark.long
def test_a_curve_may_solve_an_ode():
    from examples import ode_curve

    closed_form = lambda p, x: (
        p["full_size"] / (1 + (p["full_size"] / p["first_size"] - 1) * jnp.exp(-p["rate"] * x["age"] / 365))
    )
    model, wanted = ode_curve.fit(), ode_curve.fit(closed_form)
    assert model.log_evidence_ == pytest.approx(wanted.log_evidence_, abs=0.01)
    np.testing.assert_allclose(model.summary(), wanted.summary(), rtol=0.002)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"curve": lambda p, x: first_order(p, x)[:, None]}, r"one value for each row.*shape \(7, 1\)"),
        ({"start": START | {"lKa": -2.0}}, r"NaN or infinite in the group '1', row 0.*Start 'lKe' or 'lKa' elsewhere"),
        ({"start": START | {"lag": 0.1}}, "ignores the parameter 'lag'"),
        ({"start": START | {"lag": 0.1}, "curve": lambda p, x: first_order(p, x) + 0 * p["lag"]}, "parameter 'lag'"),
        ({"start": {"lKe": -2, "lKa": 0}}, "the parameter 'lCl', which is not in `start`"),
        ({"curve": lambda p, x: first_order(p, x) * x["time"]}, "the column 'time'.*Did you mean 'Time'"),
        ({"curve": lambda p, x: first_order(p, x) * np.exp(p["lKe"])}, "must be written in JAX"),
        ({"curve": lambda p, x: first_order(p, x) + jnp.mean(x["Time"])}, "when a group's last row is repeated"),
        ({"varying": ["Time"]}, "'Time', which is not a parameter"),
        ({"covariates": {"lCl": ["Time"]}}, "'Time' varies within the group '1'"),
        ({"covariates": {"lCl": ["Wt"]}}, "the column 'Wt'"),
        ({"start": None}, "needs a `start`"),
        ({"curve": None}, "Give the `curve` too"),
        ({"flexible": True}, "cannot go with a flexible mean"),
    ],
)
def test_a_faulty_curve_gets_a_message(changes, message):
    with pytest.raises(jg.InputError, match=message):
        GroupedRegressor("Subject", **{"curve": first_order, "start": START} | changes).fit(X, Y)


def test_a_missing_value_is_not_taken_for_the_average(theoph):
    with pytest.raises(jg.InputError, match=r"needs the column 'Dose'.*row 1"):
        theoph.predict(pd.DataFrame({"Subject": 1, "Time": 2.0, "Dose": [4.0, None]}))
