import json
import shutil
import struct
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from problems import approx
from sklearn.linear_model import LogisticRegression

import jgprior as jg
from jgprior.runner import config
from jgprior.runner.execution import execute
from jgprior.runner.execution.folder import RunFolder
from jgprior.runner.recipes.problem import make_batches, make_problem
from jgprior.runner.tasks import fit

ROOT = Path(__file__).parents[2]
SWEEP = "data: {name: breast_cancer, n: 40}\nprior: {name: l2, base_scale: 100}\ngrid: {seed: [0, 1], lam: [0.5, 2]}\n"
OWN_CODE = """
import equinox as eqx, jax.numpy as jnp, numpy as np, numpyro.distributions as dist, jgprior as jg

class Counts(eqx.Module):
    def init(self, key): return {"log_rate": jnp.zeros(())}
    def predict(self, theta, x): return dist.Poisson(jnp.exp(theta["log_rate"]) * jnp.ones(len(x)))
    def loss(self, theta, batch): return -self.predict(theta, batch[0]).log_prob(batch[1])

def model(): return Counts()
def data(value): return np.zeros((20, 1)), np.full(20, value)
def prior(init, strength, scale):
    if float(strength) == 13 and not __import__("os").path.exists("mended"):
        raise RuntimeError("unlucky")
    return jg.priors.Normal(init, scale)
def rate(thetas): return jnp.exp(thetas["log_rate"]).mean()
"""


@pytest.mark.long
def test_a_sweep_matches_scikit_learn_resumes_grows_and_is_never_overwritten(cli):
    Path("c.yaml").write_text(SWEEP)
    assert "test_loss" in cli("run", "c.yaml").out
    run = jg.load_run("runs/c")
    for trial in run.config.trials:
        rows = make_batches(trial.settings).train
        peer = LogisticRegression(C=trial.settings.lam / 1.0001, fit_intercept=False, tol=1e-10).fit(
            np.c_[rows[0], np.ones(40)], rows[1]
        )
        np.testing.assert_allclose(run.thetas(trial.id)["weight"][0], peer.coef_[0, :-1], atol=1e-4)
    stored = json.loads(Path("runs/c/results.json").read_text())
    assert (stored["format_version"], len(stored["trials"]), list(stored["data_checksums"])) == (
        4,
        4,
        ["breast_cancer"],
    )

    stamps = lambda: {path: path.stat().st_mtime_ns for path in Path("runs/c/trials").iterdir()}
    before = stamps()
    cli("run", "runs/c/config.yaml", "run.chunk_size=2")
    assert "prior.strength was 1.0 and is now 3.0" in cli("run", "c.yaml", "prior.strength=3", status=2).err
    assert "run.x64" in cli("run", "c.yaml", "run.x64=false", status=2).err
    assert stamps() == before
    assert "[2/2]" in cli("run", "c.yaml", "grid.seed=0..2").err
    assert before.items() < stamps().items()
    assert len(pd.read_csv("runs/c/results.csv")) == len(Path("runs/c/metrics.jsonl").read_text().splitlines()) == 6
    assert "holds other files" in cli("run", "c.yaml", "--out", ".", status=2).err


@pytest.mark.long
def test_a_sweep_traces_its_model_as_often_as_a_smaller_one_and_keys_do_not_depend_on_company(cli):
    Path("m.py").write_text(
        "import jgprior as jg\nclass Model(jg.models.Logistic):\n"
        "    def outputs(self, theta, x):\n        print('traced'); return super().outputs(theta, x)\n"
    )
    Path("c.yaml").write_text(
        SWEEP
        + "model: m.py:Model\nrun: {chunk_size: 2}\n"
        + "inference: {name: ensemble, num_members: 1, optimizer: adam, batch_size: 8, max_steps: 20}"
    )
    few, many = (
        cli("run", "c.yaml", f"grid.seed={seeds}", "--out", name).out.count("traced")
        for name, seeds in (("few", "[3]"), ("many", "0..5"))
    )
    assert few == many > 0
    cli("run", "c.yaml", "seed=3", "lam=2", "--out", "alone")
    (trial,) = (alone := jg.load_run("alone")).results.index
    np.testing.assert_allclose(alone.thetas(trial)["weight"], jg.load_run("many").thetas(trial)["weight"], atol=1e-10)


@pytest.mark.long
def test_own_code_runs_from_outside_and_a_failed_trial_spares_the_rest(cli):
    Path("study").mkdir()
    Path("study/own.py").write_text(OWN_CODE)
    Path("study/c.yaml").write_text(
        "data: {name: 'own:data', args: {value: 3}}\nmodel: own.py:model\nprior: {name: 'own.py:prior', args: "
        "{scale: 1000}}\n"
        "metrics: [own.py:rate]\ngrid: {prior.strength: [1, 13, 2]}\n"
        f"callbacks: [{{name: '{ROOT}/examples/tensorboard_callback.py:log_trial', args: {{folder: logs}}}}]"
    )
    assert "unlucky" in cli("run", "study/c.yaml", status=1).err
    assert "2 done, 1 failed, 0 pending" in cli("status", "runs/c").out
    Path("mended").touch()
    assert "[1/1]" in cli("run", "study/c.yaml").err
    results = jg.load_run("runs/c").results
    np.testing.assert_allclose(results.rate, 3, rtol=1e-5)
    (events,) = Path("logs", results.index[0]).iterdir()
    assert b"rate" in events.read_bytes()
    assert struct.pack("<f", results.rate.iloc[0]) in events.read_bytes()


def test_bad_input_is_refused_before_a_folder_is_made(cli):
    for overrides, message in {
        "model=logistic data=iris": "Labels must be",
        "model=mlp model.args.widht=3": "Did you mean 'width'",
        "prior.spare=[biass]": "Did you mean 'bias'",
        "data.n=5000": "too few",
        "model=absent.py:f": "does not exist",
    }.items():
        Path("c.yaml").write_text("data: breast_cancer\nprior: l2")
        assert message in cli("run", "c.yaml", *overrides.split(), status=2).err
        assert not Path("runs").exists()
    if jax.default_backend() != "gpu":
        assert "found only the" in cli("run", "c.yaml", "run.device=gpu", status=2).err


SIMULATED = """
data: {name: linear_simulator, n: 30, pool: 200}
model: {name: linear, args: {noise_scale: 1, intercept: false}}
"""


@pytest.mark.long
def test_every_inference_method_is_one_word_and_bad_chains_are_flagged(cli):
    Path("c.yaml").write_text(
        SIMULATED + "grid: {inference: [map, ensemble, laplace, laplace_diagonal, vi, vi_full_rank, nuts, sgmcmc]}"
    )
    cli("run", "c.yaml")
    run = jg.load_run("runs/c")
    x, y = make_batches(run.config.trials[0].settings).train
    assert (run.results.warnings == "").all()
    for trial in run.results.index:
        np.testing.assert_allclose(
            run.thetas(trial)["weight"].mean(0), np.linalg.solve(x.T @ x + np.eye(2) / 100, x.T @ y), atol=0.03
        )
    Path("d.yaml").write_text(SIMULATED + "inference: {name: sgmcmc, num_samples: 10, thinning: 1}")
    assert "Warning: The chains have not mixed" in cli("run", "d.yaml").err


@pytest.mark.long
def test_priors_and_references_give_their_closed_forms(cli):
    Path("c.yaml").write_text(
        SIMULATED + "prior: {strength: 5}\ninference: laplace\narms:\n"
        "  flat: {prior: flat}\n  unlabelled: {prior: {name: g_prior, reference: unlabelled}}\n"
        "  held_out: {prior: {name: g_prior, reference: held_out}}\n  train: {prior: g_prior}\n"
        "  matrix: {prior: {name: multivariate_normal, args: {precision: [[2, 1], [1, 2]]}}}\n"
        "  same_labels: {prior: l2, data.train_on_pool: true}\n"
        "  marginal: {prior: l2, select: {by: marginal, strength: [2, 1000]}, log_marginal: true}\n"
    )
    cli("run", "c.yaml", "inference=map")
    run = jg.load_run("runs/c")
    batches = make_batches(run.config.trials[0].settings)
    (x, y), (pool_x, pool_y), base = map(np.asarray, batches.train), batches.pool, np.eye(2) / 100
    ridge = lambda x, y, precision: np.linalg.solve(x.T @ x + precision, x.T @ y)
    wanted = [
        ridge(x, y, 0),
        ridge(x, y, base + 5 * pool_x.T @ pool_x / 200),
        ridge(x[:15], y[:15], base + 5 * x[15:].T @ x[15:] / 15),
        ridge(x, y, base + 5 * x.T @ x / 30),
        ridge(x, y, base + 5 * (np.eye(2) + 1)),
        ridge(np.r_[x, pool_x], np.r_[y, pool_y], base + 5 * np.eye(2)),
        ridge(x, y, base + 2 * np.eye(2)),
    ]
    np.testing.assert_allclose([run.thetas(trial)["weight"][0] for trial in run.results.index], wanted, atol=1e-5)
    assert run.results.log_marginal.iloc[-1] == approx(run.results.log_marginal_laplace.iloc[-1], abs=0.15)


@pytest.mark.long
def test_shards_merge_and_the_report_names_what_is_missing(cli):
    Path("c.yaml").write_text(SWEEP.replace("lam: [0.5, 2]}", "data.n: [40]}\narms: {a_1: {}, b&c: {lam: 2}}"))
    cli("run", "c.yaml", "--shard", "0/2")
    assert "Missing: b&c seed=0" in cli("report", "runs/c").err
    cli("run", "c.yaml", "--shard", "1/2")
    assert "Missing" not in cli("report", "runs/c").err
    losses = jg.load_run("runs/c").results.pivot(index="seed", columns="arm", values="test_loss")
    paired = Path("runs/c/tables/results.md").read_text().splitlines()[-1].split(" | ")[-2]
    np.testing.assert_allclose(
        [float(part) for part in paired.split("±")], (losses["b&c"] - losses["a_1"]).agg(["mean", "sem"]), rtol=0.1
    )
    assert r"b\&c" in Path("runs/c/tables/results.tex").read_text()
    assert Path("runs/c/figures/results.pdf").read_bytes().startswith(b"%PDF")
    assert "I/N" in cli("run", "c.yaml", "--shard", "2/2", status=2).err


def test_init_copies_and_never_overwrites(cli):
    cli("init", "quickstart")
    assert config.load("./quickstart.yaml").trials == config.load("quickstart").trials
    assert {(trial.arm, trial.settings.seed) for trial in config.load("quickstart", (), 2).trials} == {
        (arm, seed) for arm in ("linear", "flexible") for seed in (0, 1)
    }
    assert "already exists" in cli("init", "quickstart", status=2).err


def test_the_stored_sample_of_format_1_opens_whole(cli):
    shutil.copytree(ROOT / "tests/samples/run_v1", "old")
    assert "1 done" in cli("status", "old").out
    before = json.loads(Path("old/results.json").read_text())
    cli("report", "old")
    assert json.loads(Path("old/results.json").read_text()) == before
    assert "[1/" not in cli("run", "old/config.yaml", "--out", "old").err
    iris = jg.data.load("iris")
    iris.features.to_csv("iris.csv", index=False)
    predictions = [line.split(",")[0] for line in cli("predict", "old", "iris.csv").out.splitlines()[1:]]
    assert np.mean(np.array(predictions) == iris.target.to_numpy()) > 0.95


def test_a_folds_l2_prior_takes_its_share_of_the_strength():
    document = {
        "name": "c",
        "data": {"name": "logistic_simulator", "n": 20},
        "prior": {"name": "l2", "base_scale": 1e6},
    }
    settings = config.build(document).trials[0].settings
    problem = make_problem(settings, make_batches(settings))
    fold = problem.prior(1.0, 8.0, np.arange(20) < 15)
    np.testing.assert_allclose(fold.flat_parameters()[1] ** -2, 8 * 15 / 20, rtol=1e-5)


def test_an_error_in_a_built_in_check_is_not_swallowed(cli, monkeypatch):
    monkeypatch.setattr(fit, "check", lambda settings: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        execute(config.build({"name": "c", "data": "iris"}), RunFolder("out"))
