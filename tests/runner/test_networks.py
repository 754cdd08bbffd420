"""`model=mlp` from the estimators and the commands, and a user's own network in a config."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jgprior as jg
from jgprior.estimators import Classifier, Regressor
from jgprior.estimators.fits import defaults

pytestmark = pytest.mark.long
OWN = """
import equinox as eqx, jax, jgprior as jg
def keyed(num_features, num_classes, key):
    return jg.models.wrap(eqx.nn.MLP(num_features, num_classes, 8, 1, jax.nn.tanh, key=key), frozen="layers.0.bias")
def fixed(num_features, num_classes):
    return keyed(num_features, num_classes, jax.random.key(0))
def deaf(num_features, num_classes, key):
    return fixed(num_features, num_classes)
"""


def fan(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, n)
    truth = stats.norm(50 + 10 * np.sin(2 * x), np.exp(0.8 * x))
    return pd.DataFrame({"x": x, "y": truth.rvs(random_state=rng)}), truth


@pytest.mark.optimised
def test_the_default_network_learns_a_curve_and_its_noise_alike_from_python_and_the_command(cli):
    (train, _), (test, truth) = fan(200, 0), fan(1000, 1)
    model = Regressor(model="mlp").fit(train[["x"]], train.y)
    assert np.mean(model.losses(test[["x"]], test.y) + truth.logpdf(test.y)) < 0.1  # one noise level would lose 0.39
    low, high = model.predict_interval(test[["x"]]).T
    assert 0.86 < np.mean((low < test.y) & (test.y < high)) < 0.95
    train.to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", "model=mlp")
    model.save("m.npz")
    for path in "out", "m.npz":
        loaded = jg.estimators.load(path)
        np.testing.assert_allclose(loaded.predict(test[["x"]]), model.predict(test[["x"]]), atol=0.3)
        assert (loaded.model["name"], loaded.fitted_.about.method) == ("mlp", "MCLMC")


@pytest.mark.optimised
def test_many_rows_of_classes_get_an_ensemble_and_say_so(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_ROWS_FOR_MCLMC", 100)
    x = np.random.default_rng(0).normal(size=(900, 2))
    y, small = np.where(np.hypot(*x.T) > 1.2, "out", "in"), {"name": "mlp", "args": {"width": 8}}
    with pytest.warns(jg.FitNote, match="Above 100 rows.*minibatches"):
        assert Classifier(model=small).fit(x[:600], y[:600]).score(x[600:], y[600:]) > 0.93
    with pytest.raises(jg.InputError, match="learns its own prior"):
        Classifier("wide", model="mlp").fit(x, y)


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ([], ("auto", "auto", None)),
        (["inference.num_chains=2", "model.args.width=4"], ("auto", "mclmc", 4)),
        (["inference=map"], ("l2", "map", None)),
        (["prior=jensen_gap"], ("jensen_gap", "mclmc", 16)),
        (["temperature=0.5"], ("layer_scales", "mclmc", 16)),
    ],
)
def test_the_command_samples_unless_it_is_told_otherwise(cli, monkeypatch, overrides, wanted):
    from jgprior.cli import studies

    seen = []
    monkeypatch.setattr(studies, "run", lambda config, folder: seen.append(config.trials[0].settings) or 0)
    fan(30, 0)[0].to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", "model=mlp", *overrides)
    assert (seen[0].prior.name, seen[0].inference.name, seen[0].model.args.get("width")) == wanted


def test_members_and_seeds_of_a_wrapped_network_start_apart(cli):
    Path("own.py").write_text(OWN)
    Path("c.yaml").write_text(
        "data: {name: iris, n: 30}\ninference: {name: ensemble, num_members: 3, optimizer: sgd, learning_rate: 1e-9, "
        "max_steps: 1}\ngrid: {model: ['own.py:keyed', 'own.py:fixed'], seed: [0, 1]}"
    )
    cli("run", "c.yaml")
    run = jg.load_run("runs/c")
    keyed, fixed = np.reshape([run.thetas(index)["layers.0.weight"] for index in range(4)], (2, 6, -1))
    assert np.abs(np.corrcoef(keyed) - np.eye(6)).max() < 0.7
    assert 0.97 < np.corrcoef(fixed)[np.triu_indices(6, 1)].min() < np.corrcoef(fixed)[0, 1:].max() < 0.999
    assert "identical" in cli("run", "c.yaml", "grid={model: ['own.py:deaf']}", "--out=deaf", status=2).err


@pytest.mark.parametrize(
    ("model", "method"), [("own.py:keyed", "laplace_diagonal"), ("mlp", "laplace"), ("mlp", "laplace_last_layer")]
)
def test_a_stored_laplace_fit_predicts_as_it_was_scored_and_nearly_as_its_mode(cli, model, method):
    Path("own.py").write_text(OWN)
    data = jg.data.load("iris")
    data.features.assign(y=data.target.astype(str).radd("kind ")).to_csv("t.csv", index=False)
    small = ["model.args.width=4"] if model == "mlp" else []
    cli("fit", "t.csv", "--target=y", "--out=out", f"model={model}", f"inference={method}", "seed=3", *small)
    table, loaded = pd.read_csv("t.csv"), jg.estimators.load("out", allow_code=True)
    losses = loaded.losses(table.drop(columns="y"), table.y)
    assert losses.mean() == pytest.approx(jg.load_run("out").results.train_loss.item(), rel=1e-3)
    assert loaded.score(table.drop(columns="y"), table.y) > 0.96


@pytest.mark.parametrize(
    "training", ["", ", inference: {epochs: 40, batch_size: 32, learning_rate: 0.02}"], ids=["mode", "loop"]
)
def test_a_config_penalises_across_a_column_and_reports_the_worst_group(cli, training):
    rng = np.random.default_rng(0)
    site, x = rng.choice(["large", "small"], 3000, p=[0.9, 0.1]), rng.normal(size=3000)
    table = pd.DataFrame(
        {"site": site, "x": x, "y": x + np.where(site == "small", 1.5, 0) > rng.logistic(size=3000) / 4}
    )
    table.to_csv("t.csv", index=False)
    Path("c.yaml").write_text(
        "data: {name: t.csv, target: y, group: site, split_groups: true, test: 0.5}\n"
        "arms: {plain: {}, worst: {prior: {name: jensen_gap, across_groups: true, lam: -20, strength: 0.05}"
        + training
        + "}}"
    )
    cli("run", "c.yaml")
    plain, worst = (row for _, row in jg.load_run("runs/c").results.iterrows())
    assert worst.worst_group_loss < plain.worst_group_loss - 0.25
    assert worst.worst_group_error < plain.worst_group_error - 0.05
    assert worst.worst_group_loss == pytest.approx(worst.test_loss, abs=0.1)  # the groups' losses are levelled
    assert "prior.lam has no effect" in cli("run", "c.yaml", "arms={}", "prior.lam=-1", status=2).err
