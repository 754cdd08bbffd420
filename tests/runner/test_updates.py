"""Updates lose nothing and count nothing twice, and what is to be shared holds no labels."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.runner.report import page
from jgprior.store.models import claimed

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")]
FIT = "fit", "old.csv", "--target=y", "--by=site", "--varying=", "--prior=ml", "--out=out"


@pytest.fixture
def table(cli):
    rng, sites = np.random.default_rng(0), np.arange(120) % 12
    frame = pd.DataFrame({"site": [f"patient{each:02}" for each in sites], "age": rng.normal(50, 10, 120)})
    frame = frame.assign(y=frame.age / 10 + rng.normal(size=12)[sites] + rng.normal(size=120)).round(3)
    frame[:96].to_csv("old.csv", index=False)
    frame[96:].to_csv("new.csv", index=False)
    return frame


def num_rows(path):
    return estimators.load(path).fitted_.about.rows


def test_a_file_that_is_being_updated_is_refused(cli, table):
    cli(*FIT)
    estimators.load("out").save("m.npz")
    with claimed(Path("m.npz")):
        assert "Another jgprior is writing" in cli("update", "m.npz", "new.csv", "--out=./m.npz", status=2).err
    cli("update", "m.npz", "new.csv", "--out=m.npz")
    assert num_rows("m.npz") == 120


@pytest.mark.parametrize(("rows", "count"), [(slice(None), 96), (slice(None, 70, -1), 25)], ids=["whole", "a window"])
def test_an_export_that_holds_earlier_rows_is_refused(cli, table, rows, count):
    cli(*FIT)
    table[rows].to_csv("export.csv", index=False)
    assert f"already has {count} of these" in cli("update", "out", "export.csv", "--out=out", status=2).err
    assert num_rows("out") == 96
    cli("update", "out", "export.csv", "--out=out", "--again")
    assert num_rows("out") == 96 + len(table[rows])


def test_classes_that_repeat_by_chance_are_taken_but_an_export_is_not():
    rng, x = np.random.default_rng(0), pd.DataFrame({"g": np.arange(400) % 20})
    y, again = rng.random((2, 400)) < rng.beta(2, 2, 20)[x.g]
    model = estimators.GroupedClassifier("g", prior="ml").fit(x[:300], y[:300])
    with pytest.raises(jg.InputError, match="already has 300 of these 400"):
        model.partial_fit(x, y)
    assert model.partial_fit(x, again).fitted_.about.rows == 700


def test_a_file_remembers_weights_and_missing_codes_as_its_folder_does(cli, table):
    table = table.assign(w=1 + table.index % 3, age=table.age.where(table.index % 10 > 0, -999))
    table[:96].to_csv("old.csv", index=False)
    table[96:].to_csv("new.csv", index=False)
    cli(*FIT, "--weight=w", "data.read.missing=[-999]")
    estimators.load("out").save("m.npz")
    in_python = estimators.load("m.npz").partial_fit(table[96:], table.y[96:])
    wanted = in_python.predict(table[96:].replace(-999, np.nan))
    assert in_python.fitted_.about.weight == table.w.sum()
    for path in ("out", "m.npz"):
        cli("update", path, "new.csv", "--out", path)
        np.testing.assert_allclose(printed_table(cli("predict", path, "new.csv")).prediction, wanted)


def test_a_read_only_folder_gives_a_copy_that_can_be_written(cli, table):
    cli(*FIT)
    for path in (Path("out"), *Path("out").rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = sorted(Path("out").rglob("*"))
    cli("update", "out", "new.csv", "--out=next")
    assert all(path.stat().st_mode & 0o200 for path in (Path("next"), *Path("next").rglob("*")))
    assert num_rows("next") == 120 and sorted(Path("out").rglob("*")) == before
    for path in (Path("out"), *before):
        path.chmod(0o755)


@pytest.mark.parametrize("out", ["out", "next"])
def test_a_failed_report_is_said_and_a_rerun_mends_it(cli, table, monkeypatch, out):
    cli(*FIT)
    with monkeypatch.context() as patched:
        patched.setattr(page, "write_whole", lambda *_: Path("/dev/null/full").touch())
        assert "The rows were added" in cli("update", "out", "new.csv", "--out", out, status=1).err
    cli("update", "out", "new.csv", "--out", out)
    assert num_rows(out) == 120 and "120 rows" in Path(out, "report.html").read_text("utf-8")
    cli("update", "out", "new.csv", "--out", out, status=2)


def has_labels(path):
    return b"atient0" in Path(path).read_bytes().lower()


def test_a_sites_model_holds_no_labels(cli, table):
    table.loc[2, "site"] = "PATIENT02"
    table.to_csv("t.csv", index=False)
    assert "PATIENT02" in cli("fit", "t.csv", "--target=y", "--group=site", "--out=out").err
    estimators.load("out").save("from_folder.npz")
    with pytest.warns(jg.FitWarning, match="PATIENT02"):
        estimators.Regressor().fit(table[["age", "site"]], table.y, groups="site").save("from_python.npz")
    for path in ("from_folder.npz", "from_python.npz"):
        assert not has_labels(path) and "kept apart" in estimators.load(path).warnings_[0]


def test_a_prior_holds_no_labels_and_its_report_says_that_it_does(cli, table):
    for label, rows in table[table.site < "patient04"].groupby("site"):
        rows.drop(columns="site").to_csv(f"{label}.csv", index=False)
    cli("learn-prior", *sorted(Path().glob("patient*.csv")), "--target=y", "--out=prior.npz")
    top = Path("prior.npz.run/report.html").read_text("utf-8").partition("<h2>")[0]
    assert not has_labels("prior.npz") and "names the old groups" in top
    estimators.learn_prior(table[["age", "site"]], table.y, table.site).save("prior.npz")
    assert not has_labels("prior.npz")


def test_every_interval_says_its_mass(cli, table):
    cli(*FIT)
    model = estimators.load("out")
    for frame in (model.summary(), model.spread(), model.group_summary(), model.profile(), model.prior_.summary()):
        assert "90% intervals" in str(frame.round(2)) and {"lower", "upper"} <= set(frame)
    for of in ("population", "spread", "groups", "new-group", "profile"):
        assert "97.5% interval" in cli("summary", "out", f"--of={of}", "--mass=0.975").err
    assert "80% interval" in cli("predict", "out", "new.csv", "--interval=0.8").err


def test_a_folder_of_format_3_keeps_its_settings_in_a_file(cli):
    shutil.copytree(Path(__file__).parents[1] / "samples" / "weights_3", "old")
    estimators.load("old/folder").save("m.npz")
    assert cli("predict", "m.npz", "old/new.csv").out == cli("predict", "old/folder", "old/new.csv").out
    assert estimators.load("m.npz").fitted_.encoding.reading.weight == "w"
