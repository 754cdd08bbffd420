"""What `learn_prior` makes of the engine: its record, its options, and what its answer may not depend on."""

import logging
import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from simulated import FAMILIES

import jgprior as jg
from jgprior import estimators
from jgprior.estimators import learn_prior
from jgprior.models import likelihoods

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")


def schools(seed=0, count=60):
    """The slope of `hours` differs between schools, that of `age` does not, and `budget` is the school's own."""
    rng = np.random.default_rng(seed)
    school = np.arange(count).repeat(rng.integers(6, 20, count))
    x = pd.DataFrame(rng.normal(size=(len(school), 2)), columns=["hours", "age"])
    x = x.assign(budget=rng.normal(size=count)[school], school=school)
    y = rng.normal(size=count)[school] + rng.normal(1, 0.7, count)[school] * x.hours + 0.5 * (x.age + x.budget)
    return x, y + rng.normal(size=len(x))


@pytest.fixture(scope="module")
def prior():
    return learn_prior(*schools(), "school")


def assert_alike(summary, wanted):
    np.testing.assert_allclose((summary["mean"] - wanted["mean"]) / wanted.sd, 0, atol=0.05)
    np.testing.assert_allclose(summary.sd, wanted.sd, rtol=0.05)


def test_the_record_is_typed_and_comes_back_from_the_file(prior, tmp_path):
    prior.save(tmp_path / "p.npz")
    loaded = estimators.load(tmp_path / "p.npz")
    assert loaded.converged
    assert loaded.record == prior.record
    assert loaded.convergence.gradient < 0.1
    assert jg.priors.describe(tmp_path / "p.npz")["source"]["log_evidence"] == prior.log_evidence


def test_the_evidence_is_just_below_that_of_maximum_likelihood(prior):
    x, y = schools()
    best = jg.grouped.fit(likelihoods.Normal(), x.drop(columns="school"), y, x.school, noise_levels=True)
    assert best.log_evidence - 4 < prior.log_evidence < best.log_evidence + 0.01


def test_order_units_and_offsets_change_nothing(prior):
    x, y = schools()
    order = np.random.default_rng(1).permutation(len(y))
    other = learn_prior(x.assign(age=12 * x.age + 500).iloc[order], (1000 * y + 10**6).iloc[order], "school")
    assert other.log_evidence + len(y) * np.log(1000) == pytest.approx(prior.log_evidence, abs=0.01)
    units = pd.Series({"age": 1000 / 12, "budget": 1000, "hours": 1000})
    assert_alike(other.summary()[1:].div(units, axis=0), prior.summary()[1:])


@pytest.mark.long
def test_a_weight_of_k_is_k_rows():
    x, y = schools()
    weights = np.random.default_rng(1).integers(0, 4, len(y))
    copies = np.arange(len(y)).repeat(weights)
    weighted = learn_prior(x, y, "school", sample_weight=weights)
    repeated = learn_prior(x.iloc[copies], y.iloc[copies], "school")
    assert weighted.log_evidence == pytest.approx(repeated.log_evidence, abs=0.01)
    assert_alike(weighted.summary(), repeated.summary())


def test_varying_chooses_the_slopes_that_differ(prior):
    assert prior.record.varying == ("age", "hours")
    assert prior.summary().sd.hours == pytest.approx(0.7, abs=0.15)
    fixed = learn_prior(*schools(), "school", varying=["age"])
    assert fixed.summary().sd.hours < 0.2  # only the uncertainty of its mean is left, of about 0.7/√60
    assert fixed.log_evidence < prior.log_evidence - 50
    with pytest.raises(jg.InputError, match="'hour'.*hours"):
        learn_prior(*schools(), "school", varying=["hour"])


@pytest.mark.long
def test_the_command_takes_varying_and_learns_the_same_prior(cli):
    x, y = schools()
    x.assign(y=y).to_csv("t.csv", index=False)
    cli("learn-prior", "t.csv", "--target=y", "--group=school", "--varying=hours", "--out=p.npz")
    loaded = estimators.load("p.npz")
    assert (loaded.record.varying, loaded.converged) == (("hours",), True)
    assert_alike(loaded.summary(), learn_prior(x, y, "school", varying=["hours"]).summary())


def test_too_few_steps_are_never_silent():
    with pytest.warns(jg.FitWarning, match="did not converge in 2 step"):
        assert learn_prior(*schools(), "school", num_steps=2).converged is False


@pytest.mark.long
def test_the_tilt_is_searched_for_only_when_asked(prior):
    tilts = lambda prior: [name for name in prior.record.scores if name.startswith("tilt")]
    assert (prior.tilt_weight, tilts(prior)) == (0, [])
    assert len(tilts(learn_prior(*schools(), "school", tilt_weight="search"))) == 3


@pytest.mark.long
def test_a_second_table_of_a_similar_size_compiles_nothing(prior, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        learn_prior(*schools(1, 67), "school")
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
        assert caplog.records


@pytest.mark.optimised
@pytest.mark.long
@pytest.mark.parametrize("count", [2, 300])
def test_two_groups_or_many_under_one_model(count):
    family = FAMILIES["poisson"]
    x, y, _ = family.groups(np.random.default_rng(0), count, 20)
    prior = learn_prior(x, y, "site", **family.keywords)
    drawn = prior.sample(20_000)
    assert prior.converged
    sd = (drawn.intercept + 50 * drawn.age).std()
    assert 0.7 < sd < 2 if count == 2 else sd == pytest.approx(0.7, abs=0.09)


@pytest.mark.optimised
@pytest.mark.long
def test_groups_shared_among_devices_give_the_same_evidence(tmp_path):
    x, y = schools(count=6000)
    x.assign(y=y).to_pickle(tmp_path / "t.pickle")
    code = (
        "import jax, pandas as pd, jgprior as jg; t = pd.read_pickle('t.pickle'); "
        "p = jg.estimators.learn_prior(t.drop(columns='y'), t.y, 'school'); print(p.log_evidence)"
    )
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert float(printed) == pytest.approx(learn_prior(x, y, "school").log_evidence, abs=0.01)
