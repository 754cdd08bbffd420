"""The shipped studies, cut down, each with the finding that it is there to show."""

import json
import os

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jgprior as jg
from examples import pretrained_resnet
from experiments import sinusoids
from experiments.grouped import ours, rivals, tables
from experiments.studies import __main__ as studies
from experiments.studies import gradient_search, omniglot, regression, taylor
from jgprior.runner import config
from jgprior.runner.recipes.problem import make_batches

pytestmark = pytest.mark.long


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
    # Wu and Seldin certify 0.0147. The test error is itself a mean of 1,625 rows.
    assert found.risk_bound.item() < 0.0147
    assert stats.binom.sf(round(1625 * found.test_error.item()) - 1, 1625, found.risk_bound.item()) > 0.001
    assert found.kind.item() == "certificate"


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


def test_both_theorems_hold_on_a_simulator(cli):
    point = "{data: [linear_simulator], model: [{name: linear, args: {noise_scale: 1, intercept: false}}]}"
    arms = "arms={base: {}, informative: {prior.base: informative}, "
    arms += "optimal: {prior: {name: jensen_gap, base: informative}}}"
    found = results(cli, "optimal_prior", arms, f"grid={point}").set_index("arm")
    margin = 2 * found.bound_stderr.max()
    assert found.neg_log_marginal["informative"] < found.neg_log_marginal["base"] - margin
    assert found.expectation_bound["optimal"] < found.expectation_bound["base"] - margin


def is_clearly_positive(gains):
    return np.mean(gains) > 3 * stats.sem(gains)


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_a_flexible_prior_beats_a_mixed_model_on_growth_curves():
    split = tables.split("chick_weight", 0)
    prior = jg.estimators.learn_prior(split.x.iloc[split.old], split.y[split.old], split.groups[split.old], 4, True)
    assert is_clearly_positive(rivals.correlated(split) - ours.new_groups(split, prior).loss)


@pytest.mark.optimised
def test_a_network_prior_learns_sinusoids():
    before, after = sinusoids.run(0, num_test_tasks=20)
    assert is_clearly_positive(before - after)
    assert not is_clearly_positive(after - 0.309)  # PACOH's published figure


@pytest.mark.optimised
def test_a_gradient_finds_the_best_of_a_grid_in_fewer_fits(public_data):
    grid, gradient = gradient_search.run(quick=True)
    assert gradient["held-out loss"] <= grid["held-out loss"] + 1e-4
    assert gradient["fits"] < grid["fits"] / 3


@pytest.mark.exhaustive
@pytest.mark.optimised
def test_every_method_learns_new_characters(public_data):
    errors = {row["method"]: row["error"] for row in omniglot.run(quick=True)}
    assert errors["LastLayer"] < 0.75 and errors["prototypical"] < 0.75
    assert errors["MAML"] < 0.9  # it learns slowly. Chance is 0.95 ± 0.01


def test_g_prior(cli):
    arms = "arms={ridge: {prior: l2}, Zellner: {prior: {name: g_prior, reference: unlabelled}}, "
    arms += "pool: {prior: {name: jensen_gap, reference: pool}}}"
    found = results(cli, "g_prior", arms, "select.strength=[]", "grid={data.n: [20], seed: [0, 1]}")
    loss = found.groupby("arm").test_loss.mean()
    assert max(loss["ridge"], loss["pool"]) < loss["Zellner"]


@pytest.mark.optimised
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
    run = jg.load_run("out")
    settings, thetas = (trial := run.config.trials[0]).settings, run.thetas(trial.id)
    x, y = make_batches(settings).test
    for layer in range(len(thetas) // 2):  # the members' own probabilities, by hand
        x = jax.nn.gelu(x) if layer else x
        x = x @ thetas[f"network.layers.{layer}.weight"].mT + thetas[f"network.layers.{layer}.bias"][:, None]
    p = np.asarray(jax.nn.softmax(x))[:, np.arange(len(y)), y]
    assert found.diversity["two"] == pytest.approx(np.mean(np.log(p.mean(0)) - np.log(p).mean(0)), abs=1e-5)


def test_generative(cli):
    arms = "arms={base: {}, pool: {prior: {name: jensen_gap, strength: 0.3, reference: pool}}}"
    loss = results(cli, "generative", arms, "prior.base_scale=0.5").groupby("arm").test_loss.mean()
    assert loss["pool"] < loss["base"] - 0.3


@pytest.mark.optimised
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


@pytest.mark.optimised
def test_regression(tmp_path, public_data):
    scores = quick_study("regression", tmp_path).set_index("method")["log-likelihood"]
    assert scores["mlp"] > max(0, scores["Gaussian process"]) and scores["linear"] < -3
    for index, (_, test) in enumerate(regression.standard_splits(308)):
        assert test.tolist() == np.loadtxt(public_data / f"yacht/splits/index_test_{index}.txt").tolist()


@pytest.mark.exhaustive
@pytest.mark.optimised
def test_the_studies_of_sampled_images_and_of_groups(tmp_path, public_data, fashion_mnist):
    assert quick_study("sampled_images", tmp_path).error.item() < 0.25
    accuracy = quick_study("across_groups", tmp_path).set_index("method").accuracy
    assert accuracy["RunningGap"] > accuracy["plain"] + 0.1


@pytest.mark.exhaustive
@pytest.mark.optimised
def test_the_small_form_of_the_gpu_study(cli, fashion_mnist):
    assert results(cli, "fashion_cnn_small").test_error.max() < 0.2


def test_cold_posterior(tmp_path):
    loss = quick_study("cold_posterior", tmp_path).set_index(["λ", "temperature"])["test loss"]
    assert loss[3, 1] < loss[1, 0.3] < loss[1, 1]


@pytest.mark.optimised
def test_few_groups_cover_within_monte_carlo_error(tmp_path):
    covered = quick_study("few_groups", tmp_path).covered
    assert stats.binomtest(int(covered.sum()), len(covered), 0.9).pvalue > 0.001


@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote", "ignore::jgprior.errors.FitWarning")
def test_a_prior_for_counts_beats_both_kinds_of_pooling(tmp_path):
    assert quick_study("counts_and_ratings", tmp_path).set_index("method").loss.idxmin() == "learned"


def test_the_studies_of_transfer_and_wrong_labels_learn_the_digits(tmp_path):
    """At their quick sizes they cannot rank the methods. Guessing errs 90% of the time."""
    assert quick_study("transfer", tmp_path).set_index("method").error["fine_tune"] < 0.45
    assert quick_study("weak_source", tmp_path).fine_tune.max() < np.log(5)
    assert quick_study("noisy_labels", tmp_path)["error, %"].max() < 45


def test_the_study_of_text_learns_the_commonest_characters(tmp_path):
    assert quick_study("text", tmp_path)["scaled loss"].max() < np.log(29) - 0.2


def test_the_studies_of_decisions(tmp_path):
    regret = quick_study("next_try", tmp_path).groupby(["method", "tries"]).regret.mean().unstack()
    assert regret.shape == (5, 5) and regret[5].mean() < regret[1].mean()
    assert quick_study("design", tmp_path).groupby("prior").type_1_error.max().idxmax() == "learned"


@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_a_prior_on_the_head_of_a_pretrained_resnet(fashion_mnist):
    if not os.environ.get("JGPRIOR_DOWNLOAD_MODELS"):
        pytest.skip("downloads ResNet-18: set JGPRIOR_DOWNLOAD_MODELS=1")
    try:
        weights = pretrained_resnet.download()
    except (ImportError, OSError) as error:
        pytest.skip(f"the model cannot be had: {error}")
    losses = pretrained_resnet.compare(weights)
    assert is_clearly_positive(losses["no pooling"] - losses["learned prior"])
