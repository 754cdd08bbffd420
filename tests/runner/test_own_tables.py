import html.parser
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from problems import approx
from scipy import special

import jgprior as jg
from jgprior.runner.recipes.methods import make_plan
from jgprior.runner.report import escaping

HOSTILE = "<script>$\\x^$[/b]\x1b[2J"


def classes(seed, n):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({HOSTILE: rng.normal(50, 10, n).round(3), "kind": rng.choice(["a", "b", "c"], n)})
    chance = special.expit((frame[HOSTILE] - 50) / 5 + 2 * (frame.kind == "a") - 1)
    return frame.assign(y=np.where(rng.random(n) < chance, "=yes()", "no")), chance


def predictions(cli, folder, frame):
    frame.to_csv("new.csv", index=False)
    printed = cli("predict", folder, "new.csv")
    return pd.read_csv(io.StringIO(printed.out)), printed.err


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_fit_and_predict_are_calibrated_and_text_stays_text(cli):
    classes(0, 400)[0].to_csv("t.csv", index=False)
    printed = cli("fit", "t.csv", "--target", "y", "--out", "out", f"description='{HOSTILE[:-4]}'")
    assert "\x1b" not in printed.err
    assert "[/b]" in printed.err
    assert "the target (binary)" in printed.err
    new, chance = classes(1, 200)
    found, _ = predictions(cli, "out", new[["y", "kind", HOSTILE]].assign(extra=1))
    assert list(found) == ["prediction", "p_=yes()", "p_no"]
    assert set(found.prediction) == {"'=yes()", "no"}
    assert np.abs(found["p_=yes()"] - chance).mean() < 0.04
    assert jg.load_run("out").results.validation_loss.item() == approx(
        special.entr([chance, 1 - chance]).sum(0).mean(), abs=0.07
    )

    found, warnings = predictions(cli, "out", pd.DataFrame({HOSTILE: [np.nan, 50], "kind": ["a", "z"]}))
    assert len(found.dropna()) == 2
    assert "1 missing" in warnings
    assert "unseen categories ('z')" in warnings
    new[[HOSTILE]].to_csv("new.csv", index=False)
    assert "lacks 'kind'" in cli("predict", "out", "new.csv", status=2).err

    tags = Tags(Path("out/report.html").read_text("utf-8")).found
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert "&lt;script&gt;$" in Path("out/report.html").read_text("utf-8")

    classes(2, 400)[0].to_csv("t.csv", index=False)
    assert (
        "has changed"
        in cli("fit", "t.csv", "--target", "y", "--out", "out", f"description='{HOSTILE[:-4]}'", status=2).err
    )


def test_regression_is_in_the_targets_units(cli):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    pd.DataFrame({"x": x, "price": 5000 + 300 * x + rng.normal(0, 100, 300)}).to_excel("t.xlsx", index=False)
    cli("fit", "t.xlsx", "--target", "price", "--out", "out")
    found, _ = predictions(cli, "out", pd.DataFrame({"x": [0.0, 1.5]}))
    np.testing.assert_allclose(found[["prediction", "sd"]], [[5000, 100], [5450, 100]], atol=20)
    assert (
        "is for classification"
        in cli("fit", "t.xlsx", "--target", "price", "--out", "other", "--certify", status=2).err
    )


@pytest.mark.long
def test_the_certified_rows_change_neither_the_prior_nor_the_encoding(cli):
    frame, fit = classes(0, 300)[0], ["--target", "y", "--certify", "certify.base_scale=3"]
    frame.to_csv("a.csv", index=False)
    assert "randomised predictor" in cli("fit", "a.csv", *fit, "--out", "a").err
    settings = jg.load_run("a").config.trials[0].settings
    certified = make_plan(settings).split(300, None).certified
    frame.loc[certified, HOSTILE] *= -3
    frame.loc[certified[:9], "kind"] = "new"
    frame.loc[certified[:50], "y"] = "no"
    frame.to_csv("b.csv", index=False)
    cli("fit", "b.csv", *fit, "--out", "b")
    runs = [jg.load_run(name) for name in "ab"]
    encodings = [next(iter(run.records.values()))["details"]["encoding"] for run in runs]
    priors = [
        {name: array.tolist() for name, array in run.arrays().items() if name.startswith("prior/loc")} for run in runs
    ]
    assert encodings[0] == encodings[1]
    assert priors[0] == priors[1] != {}
    first, second = (json.loads(Path(name, "results.json").read_text())["certificate"] for name in "ab")
    assert (first["delta"], first["m"], first["kind"]) == (0.05, 210, "certificate")
    assert first["risk_bound"] < 0.45 < second["risk_bound"]


@pytest.mark.long
@pytest.mark.optimised
def test_a_prior_is_carried_to_a_table_with_one_class(cli):
    for index in range(4):
        classes(index, 100)[0].to_csv(f"{index}.csv", index=False)
    learn = [
        "learn-prior",
        *(f"{index}.csv" for index in range(4)),
        "--target",
        "y",
        "--out",
        "p.npz",
        "learn.num_steps=200",
        "learn.tilt_weight=0",
    ]
    assert "complete_pooling_loss" in cli(*learn).out
    small = classes(9, 12)[0].query("y == 'no'")
    small.to_csv("small.csv", index=False)
    fit = ["fit", "small.csv", "--target", "y", "--out", "out"]
    assert "only one class" in cli(*fit, status=2).err
    cli(*fit, "--prior", "p.npz")
    new, chance = classes(1, 200)
    # Rows picked for their label pull the level down, but only the prior can supply the pattern.
    assert np.corrcoef(special.logit([predictions(cli, "out", new)[0]["p_=yes()"], chance]))[0, 1] > 0.9
    assert "none of these rows" in cli(*fit[:-1], "certified", "--prior", "p.npz", "--certify").err
    assert (
        "these very rows"
        in cli("fit", "2.csv", "--target", "y", "--out", "no", "--prior", "p.npz", "--certify", status=2).err
    )
    small.rename(columns={"kind": "sort"}).to_csv("small.csv", index=False)
    assert "made for other columns" in cli(*fit[:-1], "no", "--prior", "p.npz", status=2).err
    assert "already exists" in cli(*learn, "seed=1", status=2).err


@pytest.mark.long
@pytest.mark.optimised
def test_a_prior_from_2000_mushrooms_serves_50_new_ones(cli, public_data):
    data = jg.data.load("mushroom")
    frame = pd.concat([data.features, data.target], axis=1).sample(frac=1, random_state=0)
    frame[:2000].to_csv("large.csv", index=False)
    frame[2000:2050].to_csv("small.csv", index=False)
    cli("learn-prior", "large.csv", "--target", "class", "--out", "p.npz", "learn.tilt_weight=0", "learn.num_steps=300")
    cli("fit", "small.csv", "--target", "class", "--prior", "p.npz", "--out", "out")
    found, _ = predictions(cli, "out", frame[2050:])
    assert -np.log(np.where(frame["class"][2050:] == "p", found.p_p, found.p_e)).mean() < 0.03


@pytest.mark.parametrize(
    ("cell", "safe"),
    [("=1+1", "'=1+1"), ("@a", "'@a"), ("-2+3", "'-2+3"), ("-1", "-1"), ("+", "+"), ("<=50K", "<=50K")],
)
def test_only_formulas_are_marked_as_text(cell, safe):
    assert escaping.for_spreadsheet(cell) == safe
