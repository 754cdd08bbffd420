"""What each release stored still opens, predicts what it did then, and resumes. Damage gets a message."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import patients, printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.runner import config
from jgprior.runner.recipes import sources

SAMPLES = Path(__file__).parents[1] / "samples"
PREDICTED = [
    pytest.param(path, id=f"{path.parent.name}/{path.name}", marks=pytest.mark.long if "_4" in path.parent.name else ())
    for path in sorted(SAMPLES.glob("*/*.predicted.csv"))
]


def assert_predicts_the_same(given, wanted):
    """To a hundredth of each row's sd."""
    assert list(given.columns) == list(wanted.columns)
    for name, values in wanted.items():
        if name.startswith("p_"):
            assert (abs(given[name] - values) <= 0.01 * np.sqrt(values * (1 - values))).all(), name
        elif "sd" in wanted and values.dtype.kind == "f":
            assert (abs(given[name] - values) <= 0.01 * wanted.sd).all(), name
        else:
            pd.testing.assert_series_equal(given[name], values)


@pytest.mark.parametrize("path", PREDICTED)
def test_a_stored_model_predicts_the_same(cli, path):
    stored = shutil.copytree(path.parent, "copy") / Path(path.name.removesuffix(".predicted.csv"))
    assert_predicts_the_same(printed_table(cli("predict", stored, "copy/new.csv")), pd.read_csv(path))
    assert estimators.load(stored).summary().index.str.endswith("age").any()
    if stored.is_dir():
        assert "Report:" in cli("report", stored).err


def test_a_stored_model_gives_back_the_prior_that_it_holds():
    held = estimators.load(SAMPLES / "holding_1" / "model.npz").prior
    wanted = estimators.load(SAMPLES / "kinds_2" / "linear_prior.npz").with_vague_component(0.05)
    pd.testing.assert_frame_equal(held.summary(), wanted.summary(), rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("version_*")), ids=lambda path: path.name)
def test_checkpoints_resume_to_the_unbroken_result(cli, sample):
    shutil.copytree(sample / "paused", "paused")
    cli("run", sample / "paused.yaml", "--out", "paused")
    wanted = json.loads((sample / "paused.metrics.json").read_text())
    records = {record["arm"]: record for record in jg.load_run("paused").records.values()}
    assert all(records[arm]["resumed_at_step"] > 0 for arm in wanted)
    assert records["map"]["metrics"]["test_loss"] == pytest.approx(wanted["map"]["test_loss"], rel=1e-6)
    # Rounding sends chains apart, so the draws agree only to their Monte Carlo error.
    assert records["nuts"]["metrics"]["test_loss"] == pytest.approx(wanted["nuts"]["test_loss"], abs=0.15)


@pytest.mark.long
def test_a_run_that_stopped_in_the_earlier_descent_starts_again_and_says_so(cli):
    shutil.copytree(SAMPLES / "kinds_2" / "descent", "paused")
    cli("run", SAMPLES / "kinds_2" / "descent.yaml", "--out", "paused")
    (record,) = jg.load_run("paused").records.values()
    assert record["metrics"]["converged"]
    assert record["metrics"]["validation_loss"] < record["metrics"]["no_pooling_loss"]
    assert "the learning started again" in Path("paused/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("trials/*.json", "{}"),
        ("trials/*.json", "[1"),
        ("trials/*.npz", None),
        ("trials/*.npz", "PK"),
        ("run.json", '{"format_version": 2}'),
        ("run.json", '{"format_v'),
    ],
)
def test_damage_names_the_file_and_the_advice_repairs_it(cli, pattern, content):
    x, y = patients(0, 60)
    x.assign(y=y).to_csv("t.csv", index=False)
    cli(*(fit := ("fit", "t.csv", "--target=y", "--out=out")))
    wanted, path = cli("predict", "out", "t.csv").out, next(Path("out").glob(pattern))
    path.unlink() if content is None else path.write_text(content)
    message = cli("predict", "out", "t.csv", status=2).err
    assert path.name in message
    assert "again" in message
    if "Delete it" in message:
        path.unlink()
    cli(*fit)
    assert cli("predict", "out", "t.csv").out == wanted


def test_dotted_keys_count_towards_the_nesting_limit(cli):
    Path("c.yaml").write_text("data: iris\n? model.args" + ".a" * 2000 + "\n: 1")
    assert "limit of 20 levels" in cli("run", "c.yaml", status=2).err
    assert "limit of 20 levels" in cli("run", "quickstart", "model.args" + ".a" * 2000 + "=1", status=2).err


@pytest.mark.long
def test_output_in_an_ascii_locale(cli):
    Path("c.yaml").write_text("data: {name: iris, n: 30}\narms: {π: {prior: l2}}", "utf-8")
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-m", "jgprior", "run", "c.yaml"], env=environment, capture_output=True, check=True)
    assert "π" in Path("runs/c/report.html").read_text("utf-8")


def test_own_code_needs_consent_and_several_trials_need_a_choice(cli):
    Path("m.py").write_text(
        "import pathlib, jgprior as jg\npathlib.Path('ran').touch()\n"
        "def model(num_features): return jg.models.Logistic(num_features)\n"
    )
    x, y = patients(0, 60)
    x.assign(y=y).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", "model=m.py:model", "grid.prior.strength=[1, 1000000]")
    Path("ran").unlink()
    weak, strong = (trial.id for trial in jg.load_run("out").config.trials)
    assert "--trial" in cli("predict", "out", "t.csv", status=2).err
    assert "--allow-code" in cli("predict", "out", "t.csv", "--trial", weak, status=2).err
    assert not Path("ran").exists()
    spread = lambda trial: printed_table(cli("predict", "out", "t.csv", "--trial", trial, "--allow-code")).p_yes.std()
    assert spread(strong) < 0.001 < 0.1 < spread(weak)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote", "ignore::jgprior.errors.FitWarning")
def test_stored_models_over_time_predict_the_same():
    table, wanted = pd.read_csv(SAMPLES / "dates_2" / "table.csv"), pd.read_csv(SAMPLES / "time_4" / "predictions.csv")
    refitted = estimators.Regressor(SAMPLES / "time_4" / "prior.npz").fit(table[["day"]][:3], table.y[:3])
    models = [estimators.load(SAMPLES / "time_4" / name) for name in ("one_group.npz", "run")]
    for model, name in zip([refitted, *models], ["one_group", "one_group", "run"], strict=True):
        sd = model.predict(table[:6], return_std=True)[1]
        np.testing.assert_array_less(abs(model.predict_interval(table[:6])[:, 1] - wanted[name]), 0.01 * sd)


def test_what_was_stored_before_dates_were_numbers_reads_them_as_it_did(cli):
    sample = SAMPLES / "dates_2"
    table, wanted = pd.read_csv(sample / "table.csv"), pd.read_csv(sample / "predictions.csv")
    model = estimators.load(sample / "model.npz")
    assert model.predict(table.assign(day=pd.to_datetime(table.day))[:6]) == pytest.approx(wanted.model)
    assert printed_table(cli("predict", sample / "run", sample / "table.csv")).prediction[:6].tolist() == pytest.approx(
        wanted.run
    )
    # A folder resumes only if its data's checksum is what it was.
    manifest = json.loads((sample / "run" / "run.json").read_text())
    manifest["config"]["data"]["name"] = str(sample / "table.csv")
    for version, is_same in ((manifest["format_version"], True), (3, False)):
        checksums = sources.checksums(config.build(manifest["config"], version).trials[0].settings)
        assert (list(checksums.values()) == list(manifest["data_checksums"].values())) == is_same
