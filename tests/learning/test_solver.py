"""`jg.learn_prior` on small models of related tasks: converged, readable, and on the rows' own scale."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats
from simulated import printed_table

import jgprior as jg
from experiments.benchmarks.curve_models import CASES, logistic
from jgprior.interop import NumPyroModel
from jgprior.learning import Tasks, solver
from jgprior.models.likelihoods import Normal

PLAIN = {"tilt_weight": 0, "validation": 0}


def positive(name):
    return numpyro.param(name, 1.0, constraint=dist.constraints.positive)


def centred(w, y=None):
    effect = numpyro.sample("e", dist.Normal(numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * w, positive("s")))
    numpyro.sample("y", dist.Normal(effect, positive("noise")), obs=y)


def not_centred(w, y=None):
    mean = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * w[0]
    numpyro.sample(
        "y", dist.Normal(mean + positive("s") * numpyro.sample("z", dist.Normal()), positive("noise")), obs=y
    )


def sites():
    rng = np.random.default_rng(0)
    return [{"w": w, "y": rng.normal(rng.normal(1 + 2 * w, 0.2), 0.3, rng.integers(4, 9))} for w in rng.normal(size=60)]


@pytest.mark.long
@pytest.mark.parametrize("program", [centred, not_centred])
def test_a_prior_reads_each_tasks_own_covariate_and_the_noise_is_shared(key, program, tmp_path):
    def minus_evidence(p):
        covariance = lambda n: p[2] ** 2 + p[3] ** 2 * np.eye(n)
        return -sum(
            stats.multivariate_normal.logpdf(t["y"] - p[0] - p[1] * t["w"], cov=covariance(len(t["y"])))
            for t in batches
        )

    batches = sites()
    best, tasks = optimize.minimize(minus_evidence, [1, 2, 0.2, 0.3], method="Powell"), Tasks.from_batches(batches)
    model = NumPyroModel(program, batches[0] if program is centred else {k: v[0] for k, v in tasks.rows.items()})
    learned = jg.learn_prior(key, model, model.prior, tasks, 4, **PLAIN)
    assert learned.converged
    assert learned.log_evidence == pytest.approx(-best.fun, abs=0.01)
    summary = learned.summary().loc[["a", "b", "s", "noise"]]
    np.testing.assert_allclose(summary["mean"], np.abs(best.x), atol=0.003)
    design = np.array([[1, t["w"]] for t in batches]) / np.sqrt(
        [[best.x[2] ** 2 + best.x[3] ** 2 / len(t["y"])] for t in batches]
    )
    np.testing.assert_allclose(summary.sd[:2], np.sqrt(np.diag(np.linalg.inv(design.T @ design))), rtol=0.03)

    learned.save(tmp_path / "prior.npz")
    assert all(array.ndim == 0 for name, array in np.load(tmp_path / "prior.npz").items() if name != "header")
    loaded = jg.learning.load(tmp_path / "prior.npz", model)
    pd.testing.assert_frame_equal(loaded.summary(), learned.summary())
    predicted = loaded.predict({"w": np.full(1, 3.0)})
    np.testing.assert_allclose(
        [predicted.mean[0], predicted.sd[0]], [best.x[0] + 3 * best.x[1], np.hypot(*best.x[2:])], atol=0.02
    )


@pytest.mark.long
def test_a_descent_reads_each_tasks_covariate_too(key):
    model = NumPyroModel(centred, sites()[0])
    learned = jg.learn_prior(key, model, model.prior, Tasks.from_batches(sites()), 4, inner="variational", **PLAIN)
    assert learned.params == pytest.approx({"a": 1, "b": 2, "s": 0.2, "noise": 0.3}, abs=0.08)
    assert learned.summary().sd.isna().all()


def test_latents_start_at_their_medians_and_what_cannot_work_is_named(key):
    def textbook(y):
        absorption, elimination = numpyro.sample("ka", dist.LogNormal(0.5)), numpyro.sample("ke", dist.LogNormal(-2.0))
        numpyro.sample("y", dist.Normal(1 / (absorption - elimination)), obs=y)

    def reads_rows(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("e", dist.Normal(numpyro.param("a", 1.0) * y.mean()))), obs=y)

    assert NumPyroModel(textbook, {"y": np.zeros(3)}).init() == pytest.approx({"ka": 0.5, "ke": -2}, abs=1e-5)
    model, tasks = NumPyroModel(reads_rows, {"y": np.zeros(3)}), Tasks.from_batches([{"y": t["y"]} for t in sites()])
    with pytest.raises(jg.InputError, match="The prior reads 'y', which varies within a task"):
        jg.learn_prior(key, model, model.prior, tasks, 4)


@pytest.mark.long
@pytest.mark.parametrize(("name", "log_evidence"), [("Theoph", -177.74), ("Soybean", -739.32)])
def test_programs_reach_the_fit_of_their_curves(name, log_evidence):
    """The tests of curves hold those against nlme and quadrature."""
    case = CASES[name]
    learned = case.as_program(case.table(), {name: 0.55 * mean for name, mean in case.means.items()})
    assert learned.converged
    assert learned.log_evidence == pytest.approx(log_evidence, abs=0.05)


def growth(key, **options):
    table = CASES["Soybean"].table()
    start = {"Asym": jnp.array(10.0), "xmid": jnp.array(30.0), "scal": jnp.array(5.0)}
    model = jg.models.wrap(lambda p, x: logistic(p, {"Time": x[:, 0]}), start, Normal(1.0))
    tasks = Tasks.from_groups((table[["Time"]].to_numpy(float), table.weight.to_numpy()), table.Plot.to_numpy())
    return jg.learn_prior(
        key, model, jg.priors.FullGaussian(start), tasks, 4, learn_noise=True, tilt_weight=0, **options
    )


@pytest.mark.long
def test_a_poor_start_converges_or_says_that_it_did_not(key, tmp_path):
    learned = growth(key, inner="laplace", validation=0)
    wanted = {"Asym": 19.82, "xmid": 55.75, "scal": 8.83, "sd(Asym)": 5.5, "noise": 1.12}
    assert learned.summary()["mean"][list(wanted)].tolist() == pytest.approx(list(wanted.values()), rel=0.01)
    plot = CASES["Soybean"].table()[:10]
    x, y = plot[["Time"]].to_numpy(float), plot.weight.to_numpy()
    fit = learned.fit((x[::2], y[::2]))
    assert fit.predict(x).sd[0] == pytest.approx(1.12, abs=0.02)  # a seedling's weight is all noise
    assert fit.losses((x[1::2], y[1::2])).mean() < 2 < learned.predict(x).sd[-1]
    for options in ({"inner": "variational"}, {"num_steps": 2}):
        with pytest.warns(jg.FitWarning, match="did not converge"):
            assert not growth(key, validation=0, **options).converged


@pytest.mark.long
@pytest.mark.parametrize("inner", ["auto", "variational"])
def test_complete_pooling_learns_its_own_noise(key, inner):
    rng = np.random.default_rng(0)
    tasks = Tasks.from_batches([(np.ones((10, 1)), rng.normal(mean, 0.3, 10)) for mean in rng.normal(0, 1.2, 200)])
    model = jg.models.LinearGaussian(1, noise_scale=1.0, intercept=False)
    family = jg.priors.DiagonalGaussian(model.init())
    learned = jg.learn_prior(key, model, family, tasks, 3, tilt_weight=0, learn_noise=True, inner=inner)
    assert learned.held_out.complete_pooling == pytest.approx(stats.norm(0, np.hypot(1.2, 0.3)).entropy(), abs=0.2)
    assert learned.held_out.learned == pytest.approx(stats.norm(0, 0.3 * (4 / 3) ** 0.5).entropy(), abs=0.1)


@pytest.mark.long
def test_a_users_model_gets_a_files_columns_in_their_own_units(cli, key):
    Path("pk.py").write_text(
        "import jax.numpy as jnp, jgprior as jg\n"
        "from experiments.benchmarks.curve_models import first_order\n"
        "START = {'lKe': jnp.array(-2.0), 'lKa': jnp.array(0.0), 'lCl': jnp.array(-3.0)}\n"
        "apply = lambda p, x: first_order(p, {'Time': x[:, 0], 'Dose': x[:, 1]})\n"
        "def model(): return jg.models.wrap(apply, START, 'normal')\n"
    )
    table = CASES["Theoph"].table()[["Time", "Dose", "conc", "Subject"]]
    table[11:].to_csv("old.csv", index=False)
    table[:11].drop(columns="Subject").to_csv("new.csv", index=False)
    model = jg._catalog.resolve("pk.py:model")()
    tasks = Tasks.from_groups((table[11:].to_numpy()[:, :2], table.conc[11:].to_numpy()), table.Subject[11:].to_numpy())
    jg.learn_prior(key, model, jg.priors.DiagonalGaussian(model.init()), tasks, 4, learn_noise=True, **PLAIN).save(
        "arrays.npz"
    )
    own = "model=pk.py:model", "learn.family=diagonal", "learn.learn_noise=true", "learn.tilt_weight=0"
    cli("learn-prior", "old.csv", "--target=conc", "--group=Subject", "--out=table.npz", *own, "data.standardise=false")
    for prior in ("arrays.npz", "table.npz"):
        cli("fit", "new.csv", "--target=conc", "--prior", prior, "--out", f"{prior}.fit", own[0])
        predicted = printed_table(cli("predict", f"{prior}.fit", "new.csv", "--allow-code"))
        assert np.abs(predicted.prediction - table.conc[:11]).mean() < 1
        assert predicted.sd[0] == pytest.approx(0.68, abs=0.05)  # the learned noise
    refused = cli("fit", "new.csv", "--target=conc", "--prior=table.npz", "--out=no", "data.standardise=true", status=2)
    assert "in their own units" in refused.err


def test_a_run_does_not_drop_a_programs_learned_parameters(cli):
    Path("m.py").write_text(
        "import numpy as np, jgprior as jg\n"
        "from experiments.benchmarks.curve_models import CASES, theoph_program\n"
        "rows = dict.fromkeys(['Dose', 'Time', 'y'], np.ones(3))\n"
        "def model(): return jg.interop.NumPyroModel(theoph_program(CASES['Theoph'].means), rows)\n"
    )
    model = jg._catalog.resolve("m.py:model")()
    jg.priors.save("prior.npz", jg.priors.DiagonalGaussian(model.init()), source={"params": {"lKe": -2.0}})
    CASES["Theoph"].table()[["Time", "Dose", "conc"]].to_csv("t.csv", index=False)
    refused = cli("fit", "t.csv", "--target=conc", "--prior=prior.npz", "--out=no", "model=m.py:model", status=2)
    assert "jg.learning.load" in refused.err


@np.errstate(invalid="ignore", divide="ignore")
def test_a_pooled_minimum_is_found_beside_where_the_loss_is_undefined():
    def loss(point):
        return np.sum(20 * point - np.log(point)), 20 - 1 / point

    assert solver._minimum(loss, np.array([0.25])) == pytest.approx([0.05], rel=1e-3)
