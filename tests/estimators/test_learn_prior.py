"""Priors from many groups: linear and flexible ones, and what a new group makes of them."""

import dataclasses
import warnings

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from simulated import FAMILIES, patients, printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.grouped.fitting.trainable import Frame, Trainable
from jgprior.models import likelihoods
from jgprior.models.features import FeatureMap, FeatureNetwork
from jgprior.models.table import Table

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
NORMAL = FAMILIES["normal"]


def waves(seed, count, size=16):
    """Each group has its own height of one curve, and noise of sd 0.2."""
    rng, site = np.random.default_rng(seed), np.arange(count).repeat(size)
    x = rng.uniform(-2, 2, len(site))
    y = rng.normal(2, 0.5, count)[site] * np.sin(2 * x) + rng.normal(0, 0.2, len(site))
    return pd.DataFrame({"x": x, "site": site}), y


def new_loss(prior):
    with warnings.catch_warnings(action="ignore", category=jg.FitWarning):
        new = [waves(seed, 1, 60) for seed in range(1, 21)]
        return np.mean([estimators.Regressor(prior).fit(x[:5], y[:5]).losses(x[5:], y[5:]) for x, y in new])


@pytest.fixture(scope="module")
def linear():
    return estimators.learn_prior(*NORMAL.groups(np.random.default_rng(0), 150, 16)[:2], "site")


@pytest.fixture(scope="module")
def flexible():
    return estimators.learn_prior(*waves(0, 60), "site", 5, flexible=True)


def test_a_linear_prior_finds_the_groups_mean_and_spread(linear):
    drawn = linear.sample(20_000)
    level = drawn.intercept + 50 * drawn.age
    # Three standard errors of a mean, and of a standard deviation, of 150 groups.
    assert level.mean() == pytest.approx(0.5, abs=3 * 0.7 / 150**0.5)
    assert level.std() == pytest.approx(0.7, abs=3 * 0.7 / 300**0.5)
    np.testing.assert_allclose(drawn.mean(), linear.summary()["mean"], atol=0.03)
    assert drawn.age.mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.long
def test_a_flexible_prior_learns_a_curve_that_a_linear_one_points_to(flexible):
    plain = estimators.learn_prior(*waves(0, 60), "site", 5, tilt_weight=0)
    assert "flexible=True" in " ".join(plain.notes)
    assert "may reveal" in " ".join(flexible.notes)
    # Knowing the curve, five rows would leave the height a doubt that costs about 0.1 nats.
    assert new_loss(flexible) < stats.norm(0, 0.2).entropy() + 0.25 < new_loss(plain) - 1


@pytest.mark.long
def test_a_group_with_no_rows_is_predicted_from_the_prior_file(flexible, cli):
    flexible.save("p.npz")
    x = pd.DataFrame({"x": [-0.8, 0.0, 0.8]})
    x.to_csv("new.csv", index=False)
    mean, sd = estimators.Regressor("p.npz").fit(x[:0], []).predict(x, return_std=True)
    assert (abs(mean - 2 * np.sin(2 * x.x)) < 0.6 * sd).all()
    assert (sd < waves(0, 60)[1].std() / 1.5).all()
    np.testing.assert_allclose(printed_table(cli("predict", "p.npz", "new.csv")).prediction, mean, atol=0.02)


@pytest.mark.long
@pytest.mark.parametrize("library", ["equinox", "flax"])
def test_your_own_feature_network_loads_with_like(tmp_path, key, library):
    from flax import nnx

    def network(seed):
        if library == "flax":
            return nnx.Sequential(nnx.Linear(1, 16, rngs=nnx.Rngs(seed)), jax.numpy.sin)
        return eqx.nn.MLP(1, 16, 16, 1, jax.numpy.sin, key=jax.random.key(seed))

    prior = estimators.learn_prior(*waves(0, 60), "site", 5, flexible=network(0), tilt_weight=0)
    prior.save(path := tmp_path / "p.npz")
    with pytest.raises(jg.InputError, match="like="):
        estimators.load(path)
    assert new_loss(estimators.load(path, like=network(1))) == pytest.approx(loss := new_loss(prior))
    assert loss < 0.5


@pytest.mark.parametrize("name", ["normal", "classes"])
def test_a_networks_gradient_matches_finite_differences(x64, name):
    rng, likelihood = np.random.default_rng(0), likelihoods.named(name, 2)
    feature_map = FeatureMap.start(FeatureNetwork(2, width=3), 2, 1)
    start = Trainable(np.zeros(7), np.eye(7, 3), likelihood.parameters(), -2.0, None, feature_map)
    flat, unravel = jax.flatten_util.ravel_pytree(jax.tree.map(np.float64, start))
    frame = Frame(likelihood, np.eye(7), np.eye(7), start, 1)
    rows = Table.of(rng.normal(size=(12, 2)), rng.random(12) < 0.5).take(np.arange(12)[None])
    energy = jax.jit(jax.value_and_grad(lambda flat: -frame.fits(unravel(flat), rows).log_evidence.sum()))
    point, direction = flat + rng.normal(0, 0.3, len(flat)), rng.normal(size=len(flat))
    difference = (energy(point + 1e-5 * direction)[0] - energy(point - 1e-5 * direction)[0]) / 2e-5
    assert float(energy(point)[1] @ direction) == pytest.approx(float(difference), rel=1e-5)


def test_conflict_and_shift_are_named_and_a_vague_component_lets_go(linear):
    x, y, _ = NORMAL.table(np.random.default_rng(1), 40, slope=-0.3)
    with pytest.warns(jg.FitWarning, match="conflict with the prior.*'age'"):
        found = estimators.Regressor(linear, vague=0.05).fit(x, y).summary().loc["age"]
    assert abs(found["mean"] + 0.3) < 3 * found.sd
    x, y, _ = NORMAL.table(np.random.default_rng(1), 40)
    with pytest.warns(jg.FitWarning) as caught:
        estimators.Regressor(linear).fit(x.assign(age=12 * x.age), y)
    assert any("'age'" in str(each.message) and "unit" in str(each.message) for each in caught)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_the_conflict_warning_is_rare_when_wrong_and_usual_when_right(linear):
    """The shift is in predictive sds: those of a group's own estimate under the prior."""
    rng, prior, alarms = np.random.default_rng(2), dataclasses.replace(linear, tilt_weight=0.0), {0: 0, 4: 0}
    slope = prior.summary().loc["age"]
    for shift in alarms:
        for _, drawn in prior.sample(100, shift).iterrows():
            x, noise, _ = NORMAL.table(rng, 30, 0, 0, 0)
            design = np.column_stack([np.ones(30), x.age - 50, x.city == "Oslo"])
            coefficients = np.array([drawn.intercept + 50 * drawn.age, drawn.age, drawn["city[Oslo]"]])
            if shift:
                inverse = np.linalg.inv(design.T @ design)
                target = slope["mean"] + shift * np.hypot(slope.sd, 0.7 * inverse[1, 1] ** 0.5)
                coefficients[1] = target - (inverse @ design.T @ noise)[1]
            model = estimators.Regressor(prior).fit(x, design @ coefficients + noise)
            alarms[shift] += any("conflict" in line for line in model.warnings_)
    assert stats.binomtest(alarms[0], 100, 0.05, alternative="greater").pvalue > 0.01
    assert alarms[4] >= 90


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.zeros(40), "at least two groups"),
        (np.arange(40), "group of its own"),
        (np.r_[np.nan, np.arange(39) % 4], "missing"),
        (np.arange(40) % 2, "constant within every group"),
    ],
)
def test_bad_groups_get_a_message(groups, message):
    with pytest.raises(jg.InputError, match=message):
        estimators.learn_prior(patients(0, 40)[0], np.arange(40) % 2 + 0.5, groups, likelihood="normal")


@pytest.mark.long
def test_the_command_learns_the_same_flexible_prior(cli, flexible):
    x, y = waves(0, 60)
    x.assign(y=y, site=x.site.astype(str)).to_csv("t.csv", index=False)
    printed = cli(
        "learn-prior", "t.csv", "--target=y", "--group=site", "--flexible", "--out=p.npz", "learn.task_rows=5"
    )
    assert "no_pooling_loss" in printed.out
    predict = lambda prior: estimators.Regressor(prior).fit(x[:5], y[:5]).predict(x[5:16])
    np.testing.assert_allclose(predict("p.npz"), predict(flexible), atol=1e-3)
