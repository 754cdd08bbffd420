"""`fit --by`, `update`, and what they store."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import FAMILIES, printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.store import folder

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
FIT = "fit", "old.csv", "--target=y", "--by=site", "--varying=age", "--prior=ml", "--out=out"


@pytest.fixture
def table(cli):
    x, y, _ = FAMILIES["normal"].groups(np.random.default_rng(0), 14, 12)
    frame = x.assign(y=y, site=[f"=site <b>{each}" for each in x.site]).round(4)
    frame[:150].to_csv("old.csv", index=False)
    frame[150:].to_csv("new.csv", index=False, sep=";", decimal=",")
    return frame


def test_the_commands_give_what_python_gives(cli, table):
    x, y = table.drop(columns="y"), table.y
    model = estimators.GroupedRegressor("site", ["age"], "ml").fit(x[:150], y[:150])
    assert "keeps its rows" in cli(*FIT).err
    printed = cli("predict", "out", "new.csv", "--interval=0.9")
    assert "1 unseen group(s) of 'site'" in printed.err
    np.testing.assert_allclose(printed_table(printed)[["lower", "upper"]], model.predict_interval(x[150:]), rtol=1e-6)
    pd.testing.assert_frame_equal(printed_table(cli("summary", "out"), index_col=0), model.summary())
    pd.testing.assert_frame_equal(printed_table(cli("summary", "out", "--of=spread")), model.spread())
    assert "a new group's coefficients" in cli("summary", "out", "--of=new-group").err
    assert "Choose --of from: population" in cli("summary", "out", "--of=other", status=2).err

    model.save("model.npz")
    model.partial_fit(x[150:], y[150:])
    for old, new in (("out", "next"), ("out", "out"), ("model.npz", "next.npz")):
        assert "Added 18 row(s) and 1 new group(s)" in cli("update", old, "new.csv", "--out", new).err
        np.testing.assert_allclose(estimators.load(new).predict(x), model.predict(x), rtol=1e-6)
    groups = printed_table(cli("summary", "next", "--of=groups"))
    assert groups.group[0] == "'=site <b>0"
    np.testing.assert_allclose(groups["mean"], model.group_summary()["mean"], rtol=1e-6)
    page = Path("next/report.html").read_text("utf-8")
    assert "18 arrived later" in page
    assert "<b>0" not in page
    assert "already has the rows" in cli("update", "next", "new.csv", "--out=next", status=2).err
    assert "already exists" in cli("update", "out", "new.csv", "--out=next", "--again", status=2).err
    cli(*FIT)  # the same command resumes, and keeps the update
    assert jg.load_run("out").results.groups.item() == 14


@pytest.mark.parametrize("out", ["out", "next"])
def test_an_update_that_is_killed_leaves_the_old_model_whole(cli, table, monkeypatch, out):
    cli(*FIT)
    wanted = cli("predict", "out", "new.csv").out

    def fail(*_):  # by now the new arrays are on the disk
        raise OSError("No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(folder, "write_whole", fail)
        cli("update", "out", "new.csv", "--out", out, status=1)
    assert cli("predict", "out", "new.csv").out == wanted
    assert not Path("next").exists()
    cli("update", "out", "new.csv", "--out", out)
    assert cli("predict", out, "new.csv").out != wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by=sit"], "Did you mean 'site'"),
        (["--by=y"], "is the target"),
        (["--by=site", "--varying=height"], "`varying` names 'height'"),
        (["--by=site", "--by=city", "--flexible"], "takes one factor"),
        (["--by=site", "--group=city"], "data.group has no effect"),
        (["--by=site", "--certify"], "is for fitting"),
        (["--by=site", "inference=nuts"], "inference has no effect"),
        (["--flexible"], "with --by COL"),
        (["--prior=ml"], "with --by"),
    ],
)
def test_bad_flags_get_a_message(cli, table, flags, message):
    assert message in cli("fit", "old.csv", "--target=y", "--out=out", *flags, status=2).err
    assert not Path("out").exists()


def test_group_says_that_it_pools(cli, table):
    printed = cli("fit", "old.csv", "--target=y", "--group=site", "--out=out")
    assert "--group pools" in printed.err
    assert "use --by" in printed.err
    assert "Fit one with --by" in cli("update", "out", "new.csv", "--out=next", status=2).err
