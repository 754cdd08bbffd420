"""What a certificate of a table says, and the predictions that it is about."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from problems import logistic_rows
from scipy import stats
from simulated import patients, printed_table

import jgprior as jg
from jgprior import estimators

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
FIT = "fit", "t.csv", "--target=y", "--certify", "certify.base_scale=3"


def certificate(folder):
    return json.loads(Path(folder, "results.json").read_text())["certificate"]


def save_patients(n=300):
    x, y = patients(0, n)
    x.assign(y=y).to_csv("t.csv", index=False)


@pytest.mark.long
def test_repeated_subjects_are_the_unit_or_refused(cli):
    rng, subject = np.random.default_rng(0), np.arange(60).repeat(10)
    frame = pd.DataFrame(rng.normal(size=(60, 70))[subject] + rng.normal(0, 0.01, (600, 70))).round(3)
    frame.assign(patient_id=subject, y=rng.choice(["a", "b"], 60)[subject]).to_csv("t.csv", index=False)
    assert "--group patient_id" in cli(*FIT, "--out=no", status=2).err
    for method in ("pac_bayes", "hold_out"):
        assert "new groups" in cli(*FIT, f"--out={method}", "--group=patient_id", f"certify.method={method}").err
        assert certificate(method)["risk_bound"] > 0.5
        assert certificate(method)["m"] <= 42


@pytest.mark.long
def test_copied_rows_are_pointed_out_beside_the_figure(cli):
    x, y = patients(0, 30)
    pd.concat([x.assign(y=y)] * 10).to_csv("t.csv", index=False)
    assert "100% of the certified rows equal other rows" in cli(*FIT, "--out=out").err


@pytest.mark.long
@pytest.mark.parametrize("classes", [2, 3])
def test_the_printed_predictions_meet_the_printed_bounds(cli, classes):
    def table(seed, n):
        x = (rng := np.random.default_rng(seed)).normal(size=(n, classes))
        return pd.DataFrame(x).add_prefix("x").assign(y=(6 * x + rng.gumbel(size=x.shape)).argmax(1))

    table(0, 1500).to_csv("t.csv", index=False)
    (new := table(1, 4000)).to_csv("new.csv", index=False)
    for method, flags in (("pac_bayes", []), ("pac_bayes", ["--randomised", "--seed=0"]), ("hold_out", [])):
        cli(*FIT, f"--out={method}", f"certify.method={method}")
        printed = cli("predict", method, "new.csv", *flags)
        bound, predictor = re.search(r"at most ([\d.]+) for the (\w+)", " ".join(printed.err.split())).groups()
        assert predictor == ("randomised" if flags else "averaged" if method == "pac_bayes" else "fixed")
        assert np.mean(printed_table(printed).prediction != new.y) < float(bound) < 1 - 1 / classes


def test_the_estimator_certifies_as_the_command_does(cli):
    save_patients()
    cli(*FIT[:-1], "--out=out", "certify.method=hold_out")
    model = estimators.Classifier(certify="hold_out").fit(*patients(0, 300))
    found = model.certificate_
    assert found.risk_bound == certificate("out")["risk_bound"]
    assert stats.binom.cdf(round(found.empirical_risk * found.m), found.m, found.risk_bound) == pytest.approx(0.05)


@pytest.mark.parametrize("grid", ["seed=[0,1]", "data.n=[200,250]", "data.types.age=[number,ignore]"])
def test_a_grid_over_the_same_rows_is_paid_for(cli, grid):
    save_patients()
    cli(*FIT[:-1], "--out=out", "certify.method=hold_out", f"grid.{grid}")
    assert [record["details"]["certificate"]["choices"] for record in jg.load_run("out").records.values()] == [2, 2]


@pytest.mark.long
def test_words(cli, key):
    save_patients()
    message = cli(*FIT, "--out=reused", "certify.reuse_rows=true").err
    assert "no bound" in message
    assert "hold-out bound" not in message
    assert "probability 0.99999," in " ".join(cli(*FIT, "--out=sure", "delta=1e-5").err.split())


@pytest.mark.long
def test_a_trained_network_is_certified_on_other_rows_only(key):
    seen, new = logistic_rows(0, 200), logistic_rows(1, 500)
    model = jg.models.wrap(lambda weight, x: x @ weight, np.float32([1.5, -1]), trained_on=seen)
    errors = np.sum((new[0] @ [1.5, -1] > 0) != new[1])
    found = jg.certify_hold_out(model, model.init(), new, 0.01)
    assert (found.kind, found.risk_bound) == (
        "certificate",
        pytest.approx(stats.beta.isf(0.01, errors + 1, 500 - errors)),
    )
    for call in (lambda: jg.certify_hold_out(model, model.init(), seen), lambda: jg.certify(key, model, seen)):
        with pytest.raises(jg.InputError, match="trained on"):
            call()
    quick = {"num_steps": 10, "num_draws": 1000, "scales": [0.1]}
    assert jg.certify(key, model, seen, saw_data=True, **quick).kind == "objective"
    assert "starting weights" in str(jg.certify(key, model, new, **quick))


def test_a_priors_own_rows_are_refused_in_python_too(cli):
    save_patients(120)
    cli("learn-prior", "t.csv", "--target=y", "--out=p.npz", "learn.num_steps=20", "learn.tilt_weight=0")
    encoding = estimators.load("p.npz").encoding
    rows = encoding.batch(jg.data.read_table("t.csv", "y"))
    with pytest.raises(jg.InputError, match="these very rows"):
        jg.certify(jax.random.key(0), jg.models.Logistic(encoding.num_features), rows, prior="p.npz")
