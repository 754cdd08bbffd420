"""One group and many are the same model, and its predictors, structures and observation models combine."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from simulated import kernel, visits

import jgprior as jg
from jgprior import estimators, grouped
from jgprior.estimators import Classifier, GroupedClassifier, GroupedRegressor, Regressor, learn_prior
from jgprior.estimators.spec import REFUSED, Option
from jgprior.models.likelihoods import Normal

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
SAMPLES = Path(__file__).parents[1] / "samples"


def wave(p, x):
    """Linear in its parameters, so that a dense Gaussian is the exact answer."""
    return p["level"] + p["height"] * jnp.sin(x["t"] / 4)


WAVE = {"curve": wave, "start": {"level": 1.0, "height": 1.0}}


def series(seed, count, size=12, amplitude=0.0, level_sd=0.0):
    """Columns t and g; a target about `wave`; and each group's noise."""
    x, process = visits(seed, count, size, (0.0, amplitude))
    rng = np.random.default_rng([seed, 1])
    levels, heights = rng.normal([[3], [2]], [[0.6], [0.4]], (2, count))
    noise = 0.3 * np.exp(rng.normal(0, level_sd, count))
    y = levels[x.g] + heights[x.g] * np.sin(x.t / 4) + process + noise[x.g] * rng.normal(size=len(x))
    return x, y.to_numpy(), noise


def kind(keywords=None, target=lambda y: y, marks=(pytest.mark.long, pytest.mark.optimised)):
    return pytest.param(keywords or {}, target, marks=marks)


KINDS = {
    "linear": kind(marks=()),
    "vague": kind({"vague": 0.1}, marks=()),
    "warp": kind({"warp": True}, np.exp),
    "time": kind({"time": "t"}),
    "flexible": kind({"flexible": True, "num_steps": 60}),
    "curve": kind(WAVE),
    "curve with time": kind(WAVE | {"time": "t"}),
    "classes": kind(target=lambda y: y > 3),
    "tilt": kind({"tilt_weight": 0.3}, lambda y: y > 3),
    "counts": kind({"likelihood": "poisson"}, lambda y: np.abs(y).round()),
}


def assert_one_group_is_as_all(prior, x, y):
    has_classes = y.dtype == bool
    one, many = (Classifier, GroupedClassifier) if has_classes else (Regressor, GroupedRegressor)
    is_shown = (np.arange(len(x)) % 12 < 2 + 3 * x.g).to_numpy()
    together = many("g", prior=prior).fit(x[is_shown], y[is_shown])
    for is_in_group in (x.g.to_numpy() == group for group in x.g.unique()):
        alone = one(prior).fit(x.drop(columns="g")[is_in_group & is_shown], y[is_in_group & is_shown])
        rows = x[is_in_group], y[is_in_group]
        np.testing.assert_allclose(alone.losses(*rows), together.losses(*rows), atol=1e-7)
        np.testing.assert_allclose(alone.predict(rows[0]), together.predict(rows[0]), atol=1e-7)


@pytest.mark.parametrize(("keywords", "target"), KINDS.values(), ids=KINDS)
def test_one_group_is_fitted_as_all_groups_are(keywords, target, tmp_path):
    (x, y, _), (new_x, new_y, _) = series(0, 16, amplitude=0.3), series(1, 2, amplitude=0.3)
    learn_prior(x, target(y), "g", **keywords).save(tmp_path / "prior.npz")
    new_x["t"] = new_x.t.clip(x.t.min(), x.t.max())
    assert_one_group_is_as_all(
        estimators.load(tmp_path / "prior.npz", like=keywords.get("curve")), new_x, target(new_y)
    )


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
@pytest.mark.parametrize("name", ["time_prior", "warp_prior"])
@pytest.mark.long
def test_that_holds_under_a_prior_of_an_earlier_format(name):
    x, y, _ = series(1, 2)
    prior = estimators.load(SAMPLES / "kinds_4" / f"{name}.npz")
    assert_one_group_is_as_all(prior, x.assign(t=x.t / 2, age=50 + np.cos(x.t)), np.abs(y) / 2)


def design_of(t):
    return np.column_stack([np.ones(len(t)), np.sin(np.asarray(t) / 4)])


@pytest.mark.long
def test_a_curve_with_time_is_the_dense_gaussian():
    x, y, _ = series(0, 30, 16, amplitude=0.7)
    model = GroupedRegressor("g", prior="ml", time="t", **WAVE).fit(x, y)
    mean, sds, learned = model.summary()["mean"].to_numpy(), model.spread().sd.to_numpy(), model.likelihood_parameters_
    between = np.outer(sds, sds) * model.correlations().to_numpy()
    process = [[learned[f"{term} process {key}"] for term in ("rough", "smooth")] for key in ("sd", "length")]
    covariance = lambda t: design_of(t) @ between @ design_of(t).T + kernel(t, *process)
    noisy = lambda t: covariance(t) + learned["noise sd"] ** 2 * np.eye(len(t))
    times, targets = x.t.to_numpy().reshape(30, 16), y.reshape(30, 16)
    wanted = sum(
        stats.multivariate_normal(design_of(t) @ mean, noisy(t)).logpdf(seen)
        for t, seen in zip(times, targets, strict=True)
    )
    assert model.converged_ and model.log_evidence_ == pytest.approx(wanted, abs=0.01)
    assert (learned["noise sd"], np.hypot(*process[0])) == pytest.approx((0.3, 0.7), rel=0.2)

    later = np.array([5.0, times[0, -1] + 0.3, 23.0])
    joint = noisy(np.r_[times[0], later])
    gain = joint[16:, :16] @ np.linalg.inv(joint[:16, :16])
    wanted_sd = np.sqrt(np.diag(joint[16:, 16:] - gain @ joint[:16, 16:]))
    wanted_mean = design_of(later) @ mean + gain @ (targets[0] - design_of(times[0]) @ mean)
    rows = pd.DataFrame({"t": later, "g": 0})
    predicted, sd = model.predict(rows, return_std=True)
    np.testing.assert_allclose((predicted - wanted_mean) / wanted_sd, 0, atol=0.02)
    np.testing.assert_allclose(sd, wanted_sd, rtol=0.03)
    np.testing.assert_allclose(model.sample_y(rows, 4000, 0, noise=True).std(1), wanted_sd, rtol=0.06)


class Wave(grouped.Predictor):
    period: float = eqx.field(static=True, default=4.0)

    def __call__(self, coefficients, x):
        return coefficients[0] + coefficients[1] * jnp.sin(x[:, 0] / self.period)


ROOT = np.array([[0.6, 0], [0.1, 0.4]])
POPULATION = grouped.Population(np.array([3.0, 2.0]), ROOT, {"log_scale": np.log(0.3)})


def dense_evidence(x, y, population, level=0.0):
    """Of each group, at one level of noise."""
    evidence = []
    for _, group in x.groupby("g"):
        design, unit = design_of(group.t), np.eye(len(group))
        if population.process is not None:
            unit = unit + kernel(group.t.to_numpy(), *np.exp(population.process))
        covariance = design @ population.root @ population.root.T @ design.T
        covariance += np.exp(2 * (population.own["log_scale"] + level)) * unit
        evidence.append(stats.multivariate_normal(design @ population.mean, covariance).logpdf(y[group.index]))
    return np.array(evidence)


@pytest.mark.long
def test_the_evidence_of_a_curve_with_time_and_its_gradient(x64):
    x, y, _ = series(0, 5, amplitude=0.5)
    population = POPULATION._replace(process=grouped.Process(np.log([0.4, 1.5]), np.log([1.0, 3.0])))
    rows = grouped.Rows.of(x[["t"]], y, x.g, time=x.t)
    evidence = lambda population: grouped.log_evidence(Normal(), population, rows, predictor=Wave())
    value, gradient = jax.jit(jax.value_and_grad(evidence))(population)
    assert value == pytest.approx(dense_evidence(x, y, population).sum(), abs=1e-4)
    flat, unravel = jax.flatten_util.ravel_pytree(population)
    wanted = optimize.approx_fprime(flat, lambda at: dense_evidence(x, y, jax.device_get(unravel(at))).sum(), 1e-6)
    np.testing.assert_allclose(jax.flatten_util.ravel_pytree(gradient)[0], wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.long
def test_the_evidence_of_a_curve_with_noise_levels_is_a_sum_over_them(x64):
    x, y, _ = series(0, 5, level_sd=0.4)
    population, levels = POPULATION._replace(levels=grouped.NoiseLevels(np.array(0.4))), np.linspace(-2, 2, 81)
    by_level = np.array([dense_evidence(x, y, population, level) for level in levels])
    wanted = special.logsumexp(by_level.T + stats.norm.logpdf(levels, 0, 0.4) + np.log(0.05), axis=1).sum()
    rows = grouped.Rows.of(x[["t"]], y, x.g)
    evidence = lambda population: grouped.log_evidence(Normal(), population, rows, predictor=Wave(), num_nodes=512)
    assert jax.jit(evidence)(population) == pytest.approx(wanted, abs=0.01)


@pytest.mark.long
@pytest.mark.optimised
def test_under_a_curve_each_group_has_its_own_noise():
    x, y, noise = series(0, 30, 30, level_sd=0.6)
    model, one_level = (GroupedRegressor("g", prior=prior, **WAVE).fit(x, y) for prior in (None, "ml"))
    sds = model.predict(pd.DataFrame({"t": 10.0, "g": range(30)}), return_std=True)[1]
    assert model.converged_ and np.std(np.log(sds / noise)) < 0.18
    assert np.log(sds / noise).mean() == pytest.approx(0.05, abs=0.08)
    np.testing.assert_allclose(model.summary()["mean"], one_level.summary()["mean"], atol=0.01)


@pytest.mark.long
def test_a_warp_with_a_linear_mean_maximises_the_dense_likelihood():
    rng, groups = np.random.default_rng(0), np.arange(25).repeat(8)
    dose = rng.normal(size=200)
    y = special.inv_boxcox(4 + rng.normal(0, 0.8, 25)[groups] + dose + rng.normal(0, 0.4, 200), 0.3)
    x = pd.DataFrame({"dose": dose, "g": groups})
    model = GroupedRegressor("g", varying=[], prior="ml", warp=True).fit(x, y)

    def energy(at):
        power, intercept, slope, sd, noise = at
        residuals = (special.boxcox(y, power) - intercept - slope * dose).reshape(25, 8)
        dense = stats.multivariate_normal(np.zeros(8), sd**2 + noise**2 * np.eye(8))
        return -dense.logpdf(residuals).sum() - (power - 1) * np.log(y).sum()

    best = optimize.minimize(energy, [0.3, 4, 1, 0.8, 0.4])
    assert model.likelihood_parameters_["warp power"] == pytest.approx(best.x[0], abs=0.01)
    assert model.log_evidence_ == pytest.approx(-best.fun, abs=0.02)
    power, intercept, slope, sd, noise = best.x
    ends = special.inv_boxcox(stats.norm(intercept + slope, np.hypot(sd, noise)).ppf([0.05, 0.95]), power)
    np.testing.assert_allclose(model.predict_interval(pd.DataFrame({"dose": [1.0], "g": -1}))[0], ends, rtol=0.03)


KEYWORDS = {
    Option.FACTORS: {"by": ["g", "h"]},
    Option.CURVE: WAVE,
    Option.FLEXIBLE: {"flexible": True},
    Option.TIME: {"time": "t"},
    Option.WARP: {"warp": True},
    Option.SCALES: {"spread_scale": 1.0},
    Option.ML: {"prior": "ml"},
}


@pytest.mark.parametrize("pair", [pair for pair in REFUSED if {*pair} <= {*KEYWORDS}], ids=str)
def test_what_does_not_combine_is_refused_with_a_remedy(pair):
    x, y, _ = series(0, 4)
    with pytest.raises(jg.InputError, match="cannot go with") as caught:
        GroupedRegressor(**{"by": "g"} | KEYWORDS[pair[0]] | KEYWORDS[pair[1]]).fit(x.assign(h=x.index % 3), np.exp(y))
    assert REFUSED[pair] in str(caught.value)
