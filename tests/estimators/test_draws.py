"""A fit is deterministic, but what is drawn from two fits is independent."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
PATIENTS = pd.DataFrame({"patients": [24]})


def arm(events, **options):
    return estimators.Regressor("wide", trials="patients", **options).fit(PATIENTS, [events])


def drawn(model, **options):
    return model.to_arviz(**options).posterior["intercept"].to_numpy().ravel()


def chance_of_more(events, others):
    """Under a flat prior on the log-odds, each rate is Beta(events, failures)."""
    grid = (np.arange(10_000) + 0.5) / 10_000
    return 1 - special.betainc(events, 24 - events, special.betaincinv(others, 24 - others, grid)).mean()


@pytest.mark.parametrize("random_state", [None, 0])
def test_two_arms_compare_as_their_exact_posteriors_do(random_state):
    first, second = (drawn(arm(events), num_draws=20_000, random_state=random_state) for events in (12, 11))
    assert np.mean(first > second) == pytest.approx(chance_of_more(12, 11), abs=0.02)


def test_draws_are_fresh_unless_seeded():
    model = arm(12)
    assert np.mean(drawn(model, num_draws=20_000) > drawn(arm(12), num_draws=20_000)) == pytest.approx(0.5, abs=0.02)
    np.testing.assert_array_equal(drawn(model, random_state=3), drawn(arm(12), random_state=3))


def test_arms_that_differ_only_by_a_shift_share_no_draws():
    y = np.random.default_rng(0).normal(size=20)
    models = (estimators.Regressor().fit(None, y + shift) for shift in (0, 1))
    assert abs(np.corrcoef([drawn(model, num_draws=4000, random_state=0) for model in models])[0, 1]) < 0.06


@pytest.mark.long
def test_a_samplers_key_depends_on_the_rows(cli):
    method = jg.inference.NUTS(num_samples=500, num_chains=2)
    models = [arm(events, method=method) for events in (12, 11, 12)]
    chains = [model.fitted_.thetas["bias"] for model in models]
    np.testing.assert_array_equal(chains[0], chains[2])
    assert abs(np.corrcoef(chains[:2])[0, 1]) < 0.2
    assert np.mean(drawn(models[0]) > drawn(models[2])) == pytest.approx(0.5, abs=0.1)
    assert len(drawn(models[0], num_draws=50)) == 50
    for events in (12, 11):
        PATIENTS.assign(events=events).to_csv(f"{events}.csv", index=False)
        cli("fit", f"{events}.csv", "--target=events", "--trials=patients", f"--out={events}", "inference=nuts")
    assert abs(np.corrcoef([estimators.load(name).fitted_.thetas["bias"] for name in ("12", "11")])[0, 1]) < 0.2


@pytest.mark.parametrize("random_state", [-1, 1.5, "seed"])
def test_a_bad_seed_is_named(random_state):
    for call in (
        lambda: arm(12, random_state=random_state),
        lambda: drawn(arm(12), random_state=random_state),
        lambda: estimators.learn_prior(PATIENTS, [12], trials="patients", random_state=random_state),
    ):
        with pytest.raises(jg.InputError, match="`random_state` must be"):
            call()
