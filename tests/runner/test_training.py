"""Configs as training scripts."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jgprior as jg
from jgprior.errors import InputError
from jgprior.runner import config
from jgprior.runner.execution import planning
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import make_batches

INFERENCE = {
    "name": "map",
    "optimizer": {"name": "adamw", "weight_decay": 0.1, "b1": 0.8},
    "schedule": {"name": "warmup_cosine", "warmup_steps": 4},
    "learning_rate": 0.02,
    "batch_size": 16,
    "epochs": 6,
}
STUDY = {
    "data": {"name": "iris", "n": 64, "test": 30, "validation": 30},
    "model": {"name": "mlp", "args": {"width": 8}},
    "prior": {"name": "jensen_gap", "strength": 0.5, "base_scale": 3},
    "inference": INFERENCE,
}
OWN = """
import equinox as eqx, jgprior as jg
from sizes import WIDTH
def model(num_features, num_classes, key):
    return jg.models.wrap(eqx.nn.MLP(num_features, num_classes, WIDTH, 1, key=key))
def note(record):
    with open("noted", "a") as file:
        print(record["status"], *(row["step"] for row in record["history"]), file=file)
"""


def write(**changes):
    Path("c.yaml").write_text(json.dumps(STUDY | changes))


def by_hand(settings):
    batches, model = make_batches(settings), jg.models.MLP(4, 3, width=8)
    theta, rest = eqx.partition(model.init(trial_key(settings, "init")), eqx.is_array)
    key, (x, y) = jax.random.split(trial_key(settings, "fit"))[0], map(jnp.asarray, batches.train)
    rate = optax.warmup_cosine_decay_schedule(0, settings.inference.learning_rate, 4, 24)
    optimizer = optax.adamw(rate, 0.8, weight_decay=0.1)
    losses_of = lambda theta, rows: model.loss(eqx.combine(theta, rest), rows)

    @jax.jit
    def step(theta, state, rows):
        def objective(theta):
            losses = losses_of(theta, (x[rows], y[rows]))
            gap = jnp.log(jnp.mean(jnp.exp(losses.mean() - losses)))
            decay = optax.tree.norm(theta, squared=True) / (2 * 3**2 * 64)
            return losses.mean() + 0.5 * gap + decay, jnp.stack([losses.mean(), gap])

        gradient, figures = jax.grad(objective, has_aux=True)(theta)
        update, state = optimizer.update(gradient, state, theta)
        return optax.apply_updates(theta, update), state, figures

    state, history = optimizer.init(theta), []
    for epoch in range(6):
        total = 0
        for rows in jax.random.permutation(jax.random.fold_in(key, epoch), 64).reshape(4, 16):
            theta, state, figures = step(theta, state, rows)
            total += figures / 4
        history.append([4 * epoch + 4, total[0], losses_of(theta, batches.validation.batch).mean(), total[1]])
    return np.array(history), losses_of(theta, batches.test).mean()


@pytest.mark.long
def test_a_sweep_has_the_losses_of_a_loop_written_by_hand_and_draws_them(cli):
    write(grid={"seed": [0, 1], "inference.learning_rate": [0.02, 0.05]})
    cli("run", "c.yaml")
    run = jg.load_run("runs/c")
    assert len(planning.families(run.config.trials)) == 1
    for trial in run.config.trials[::3]:
        history, test_loss = by_hand(trial.settings)
        np.testing.assert_allclose(run.history.set_index("trial").loc[trial.id], history, rtol=1e-7)
        np.testing.assert_allclose(run.results.test_loss[trial.id], test_loss, rtol=1e-7)
    assert "At step 24: train_loss" in cli("status", "runs/c").out
    assert "Training history" in Path("runs/c/report.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize("method", [{"name": "map"}, {"name": "ensemble", "num_members": 2}, {"name": "vi"}], ids=str)
def test_patience_stops_and_keeps_the_best_parameters(cli, method):
    inference = {"optimizer": "adam", "schedule": "constant", "learning_rate": 0.05, "batch_size": 8, "epochs": 200}
    data = {"name": "breast_cancer", "n": 16, "validation": 100}
    write(data=data, prior={"name": "variance", "strength": 0.01}, inference=inference | method | {"patience": 4})
    cli("run", "c.yaml")
    run = jg.load_run("runs/c")
    losses, result = run.history.validation_loss, run.results.iloc[0]
    assert len(losses) == losses.argmin() + 5 < 200 and result.kept_step == run.history.step[losses.argmin()]
    assert result.test_error < 0.2
    if method["name"] != "vi":  # its loss is over fresh draws
        np.testing.assert_allclose(result.validation_loss, losses.min(), rtol=1e-6)


@pytest.mark.long
def test_two_kills_change_neither_the_history_nor_the_result(cli):
    write(inference=INFERENCE | {"epochs": 10_000, "eval_every": 200}, run={"checkpoint_seconds": 0})
    rows = lambda: sum(path.read_text().count("\n") for path in Path("runs/c").glob("history/*.csv"))
    for _ in range(2):
        before, process = rows(), subprocess.Popen([sys.executable, "-m", "jgprior", "run", "c.yaml"])
        while rows() < before + 3 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert 0 < len(jg.load_run("runs/c").history) < 200
    cli("run", "c.yaml")
    cli("run", "c.yaml", "--out=unbroken")
    resumed, unbroken = jg.load_run("runs/c"), jg.load_run("unbroken")
    assert resumed.history.equals(unbroken.history) and len(resumed.history) == 200
    assert resumed.results.test_loss.equals(unbroken.results.test_loss)
    assert all(record["resumed_at_step"] for record in resumed.records.values())


@pytest.mark.long
def test_live_callbacks_see_each_row_once_and_changed_code_is_refused_by_name(cli):
    Path("own.py").write_text(OWN)
    Path("sizes.py").write_text("WIDTH = 4\n")
    write(model="own.py:model", callbacks=[{"name": "own.py:note", "live": True}])
    cli("run", "c.yaml")
    *running, done = (line.split() for line in Path("noted").read_text().splitlines())
    assert [step for line in running for step in line[1:]] == done[1:] == ["4", "8", "12", "16", "20", "24"]
    Path("sizes.py").write_text("WIDTH = 4  # units\n")
    for options in [], ["--dry-run"]:
        assert "sizes.py has changed" in cli("run", "c.yaml", "grid.seed=[0,1]", *options, status=2).err
    cli("run", "c.yaml", "--accept-code")
    cli("run", "c.yaml")
    manifest = json.loads(Path("runs/c/run.json").read_text())
    del manifest["code_checksums"]
    Path("runs/c/run.json").write_text(json.dumps(manifest))
    Path("sizes.py").write_text("WIDTH = 4\n")
    cli("run", "c.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("inference.optimizer=adamm", "no optimizer 'adamm'"),
        ("inference.optimizer.momentun=0.9", "momentun"),
        ("inference.optimizer.b1=high", "cannot take a step"),
        ("inference.schedule=cosin", "no schedule 'cosin'"),
        ("inference.schedule.warmup_steps=-1", "warmup_steps"),
        ("inference.max_steps=7", "Keep one"),
        ("data.validation=0 inference.patience=2", "needs rows to judge by"),
    ],
)
def test_a_dry_run_catches_a_bad_optimizer_or_schedule(cli, override, message):
    write()
    assert message in cli("run", "c.yaml", "--dry-run", *override.split(), status=2).err


def test_references_follow_the_grid_keep_their_type_and_can_be_escaped():
    study = {
        "name": "c",
        "description": "${data.name} costs $${price}",
        "data": "iris",
        "model": {"name": "mlp", "args": {"width": "${inference.batch_size}"}},
        "inference": {"name": "map", "epochs": 2},
        "prior": "l2",
        "grid": {"inference.batch_size": [8, 16]},
        "slurm": {"setup": ["source ${HOME}/env"]},
    }
    built = config.build(study)
    assert [trial.settings.model.args["width"] for trial in built.trials] == [8, 16]
    assert (built.study.description, built.study.slurm.setup) == ("iris costs ${price}", ["source ${HOME}/env"])
    again = config.build(built.resolved())
    assert (again.study, again.trials) == (built.study, built.trials)
    assert config.build({"name": "c", "data": "iris", "description": "${x}"}, 3).study.description == "${x}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lam": "${lamm}"}, "names no key"), ({"lam": "${temperature}", "temperature": "${lam}"}, "refers to itself")],
)
def test_a_bad_reference_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        config.build({"name": "c", "data": "iris", **changes})
