"""The shipped studies, cut down, each with the finding that it is there to show."""

import json

import pytest

import jgprior as jg
from experiments import mixed_effects, sinusoids
from jgprior.runner import config


def results(cli, *arguments):
    cli("run", *arguments, "--out", "out")
    return jg.load_run("out").results


def test_mushroom_adult(cli, public_data):
    arms = "arms={L2: {prior: l2}, Cov(yx): {prior: cov_yx}, variance: {prior: variance, prior.strength: 10}}"
    found = results(cli, "mushroom_adult", arms, "grid={data: [mushroom], data.n: [50], seed: [0, 1]}")
    loss = found.groupby("arm").test_loss.mean()
    assert loss["L2"] > 0.1 > 0.03 > max(loss["Cov(yx)"], loss["variance"])
    assert "Cov(yx) of the reference rows" in (jg.load_run("out").folder.path / "report.html").read_text("utf-8")


def test_certificates_on_mushroom(cli, public_data):
    found = results(cli, "certificates", "data=mushroom", "seed=10")
    assert found.test_error.item() <= found.risk_bound.item() < 0.005


def test_bound_coverage(cli):
    arms = {name: arm for name, arm in config.load("bound_coverage").study.arms.items() if "certificate" not in name}
    found = results(cli, "bound_coverage", "repeats=40", f"arms={json.dumps(arms)}").set_index("arm")
    assert (found[found.kind != "objective"].failure_rate <= 0.05).all()
    assert found.failure_rate["noise, prior on the same rows"] > 0.9
    assert set(found.kind) == {"certificate", "bound", "objective"}


def test_information_regularization(cli):
    found = results(cli, "information_regularization", "seed=0", "grid.prior.base_scale=[0.03, 0.4, 0.7]")
    assert found.neg_log_marginal.is_monotonic_decreasing
    assert found.overfitting_term.is_monotonic_increasing
    assert found.expectation_bound.argmin() == 1
    assert (found.true_loss < found.expectation_bound).all()


@pytest.mark.parametrize(
    "point",
    [
        "{data: [linear_simulator], model: [{name: linear, args: {noise_scale: 1, intercept: false}}]}",
        "{data: [{name: logistic_simulator, args: {support: 64}}], model: [{name: logistic, args: {intercept: "
        "false}}]}",
    ],
    ids=["linear", "logistic"],
)
def test_both_theorems_hold_on_the_simulators(cli, point):
    arms = "arms={base: {}, informative: {prior.base: informative}, "
    arms += "optimal: {prior: {name: jensen_gap, base: informative}}}"
    found = results(cli, "optimal_prior", arms, f"grid={point}").set_index("arm")
    margin = 2 * found.bound_stderr.max()
    assert found.neg_log_marginal["informative"] < found.neg_log_marginal["base"] - margin
    assert found.expectation_bound["optimal"] < found.expectation_bound["base"] - margin


def test_related_tasks_match_a_mixed_effects_model():
    learned, alone, pooled, mixed = mixed_effects.compare("exam", 0, "learn.tilt_weight=0")
    assert learned < min(alone, pooled) - 0.02
    assert learned < mixed + 0.005


def test_a_network_prior_learns_sinusoids():
    before, after = sinusoids.run(0, num_test_tasks=20)
    assert after < 0.31 < before
