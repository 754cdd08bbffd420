"""The shipped studies, cut down, each with the finding that it is there to show."""

import json

import numpy as np
import pandas as pd
import pytest

import jgprior as jg
from experiments import mixed_effects, sinusoids
from experiments.studies import __main__ as studies
from experiments.studies import regression, taylor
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


def test_g_prior(cli):
    arms = "arms={ridge: {prior: l2}, Zellner: {prior: {name: g_prior, reference: unlabelled}}, "
    arms += "pool: {prior: {name: jensen_gap, reference: pool}}}"
    found = results(cli, "g_prior", arms, "select.strength=[]", "grid={data.n: [20], seed: [0, 1]}")
    loss = found.groupby("arm").test_loss.mean()
    assert max(loss["ridge"], loss["pool"]) < loss["Zellner"]


def test_misspecification(cli):
    arms = "arms={Bayes: {}, PAC2: {inference.objective: pac2_tight}}"
    found = results(cli, "misspecification", arms, "grid={data.args.noise_scale: [1.0, 3.0]}")
    right, wrong = (found.test_loss[found.arm == "Bayes"].to_numpy() - found.test_loss[found.arm == "PAC2"]).tolist()
    assert abs(right) < 0.01 < 1 < wrong


def test_ensembles(cli):
    arms = "arms={two: {inference.num_members: 2}, PAC2: {inference.num_members: 8, inference.objective: pac2_tight}}"
    small = "data={name: digits, n: 100, test: 300}", "inference.max_steps=500", "grid={}"
    found = results(cli, "ensembles", arms, *small).set_index("arm")
    assert 0 < found.diversity["two"] < found.diversity["PAC2"]
    assert (found.gibbs_loss - found.diversity).tolist() == pytest.approx(found.test_loss.tolist())


def test_generative(cli):
    arms = "arms={base: {}, pool: {prior: {name: jensen_gap, strength: 0.3, reference: pool}}}"
    loss = results(cli, "generative", arms, "prior.base_scale=0.5").groupby("arm").test_loss.mean()
    assert loss["pool"] < loss["base"] - 0.3


def test_network_certificate(cli, fashion_mnist):
    small = "data={name: fashion_mnist_test, test: 2000}", "model.args.width=16", "certify.num_steps=20"
    found = results(cli, "network_certificate", *small, "certify.num_draws=20000", "seed=0")
    assert found.test_risk.item() < found.risk_bound.item() < 0.25


def quick_study(name, folder):
    studies.main([name, "--quick", "--out", str(folder)])
    assert "<svg" in (folder / f"{name}.svg").read_text("utf-8")
    return pd.read_csv(folder / f"{name}.csv")


def test_taylor(tmp_path):
    ratio = quick_study("taylor", tmp_path).set_index(["axis", "form", "position"]).ratio.sort_index()[taylor.AXES[0]]
    for form in ("variance", "Cov(yx)"):
        assert ratio[form].iloc[0] == pytest.approx(1, abs=0.02)
        assert ratio[form].iloc[-1] > 10


def test_the_studies_of_training(tmp_path):
    """In one test, so that they share their compiled training loops."""
    found = quick_study("input_gradients", tmp_path)
    assert found[found.spread == 0.01].ratio.tolist() == pytest.approx([1, 1], abs=0.1)
    found = quick_study("overfitting", tmp_path)
    assert found.J.corr(found.gap) > 0.8
    found = quick_study("regularizers", tmp_path).set_index("method")
    assert found.error.max() < 0.1 < found["worst error"]["J"]


def test_regression(tmp_path, public_data):
    assert quick_study("regression", tmp_path)["log-likelihood"].item() > regression.MC_DROPOUT["yacht"]
    for index, (_, test) in enumerate(regression.standard_splits(308)):
        assert test.tolist() == np.loadtxt(public_data / f"yacht/splits/index_test_{index}.txt").tolist()


def test_cold_posterior(tmp_path):
    loss = quick_study("cold_posterior", tmp_path).set_index(["λ", "temperature"])["test loss"]
    assert loss[3, 1] < loss[1, 0.3] < loss[1, 1]
