import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import approx, logistic_rows
from scipy import stats

import jgprior as jg
from jgprior import priors

KEY, MODEL = jax.random.key(0), jg.models.Logistic(2)
THETA = {"weight": jnp.array([0.3, -0.2]), "bias": jnp.array(0.1)}


def perturbed(family):
    flat, unravel = jax.flatten_util.ravel_pytree(family)
    return unravel(flat + 0.3 * np.random.default_rng(0).normal(size=len(flat)).astype(flat.dtype))


FAMILIES = {
    "diagonal": lambda: perturbed(priors.DiagonalGaussian(THETA)),
    "layerwise": lambda: perturbed(priors.LayerwiseGaussian(THETA, 1.0)),
    "full": lambda: perturbed(priors.FullGaussian(THETA)),
    "low rank": lambda: perturbed(priors.LowRankGaussian(THETA, rank=2, key=KEY)),
}
OTHERS = {
    "laplace": lambda: priors.Laplace(THETA, 2.0),
    "multivariate": lambda: priors.MultivariateNormal(THETA, precision=np.eye(3) + 0.5),
    "mixture": lambda: priors.gaussian_mixture(THETA, key=KEY),
    "stacked": lambda: priors.Mixture(
        jax.vmap(lambda s: priors.MultivariateNormal(THETA, root=s * jnp.eye(3)))(jnp.array([1.0, 2.0]))
    ),
    "discrete": lambda: priors.Discrete(jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), THETA), [1, 3]),
}


@pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
def test_a_family_draws_from_its_own_density(make):
    family, flat = make(), lambda thetas: np.column_stack([thetas["bias"], thetas["weight"]])
    draws = flat(family.sample(KEY, 200_000))
    wanted = stats.multivariate_normal.logpdf([0.1, 0.3, -0.2], draws.mean(0), np.cov(draws.T))
    assert family.log_prob(THETA) == approx(wanted, abs=0.02)
    assert family.as_gaussian().log_prob(THETA) == approx(family.log_prob(THETA), rel=1e-5)


@pytest.mark.parametrize("make", (FAMILIES | OTHERS).values(), ids=FAMILIES | OTHERS)
def test_a_saved_prior_is_the_same(make, tmp_path):
    priors.save(tmp_path / "p", prior := make())
    loaded = priors.load(tmp_path / "p")
    assert loaded.log_prob(THETA) == approx(prior.log_prob(THETA), rel=1e-6)
    assert eqx.tree_equal(loaded.sample(KEY, 3), prior.sample(KEY, 3))


@pytest.mark.long
def test_a_tilt_needs_its_reference_and_works_in_a_new_process(tmp_path):
    rows, path = logistic_rows(0, 30), tmp_path / "tilted.npz"
    prior = priors.Tilted(priors.Normal(THETA, 2.0), jg.JensenGap(MODEL.loss, rows, 0.5), 30, spare=["bias"])
    priors.save(path, prior, encoding={"any": ["json"]})
    assert priors.describe(path)["encoding"] == {"any": ["json"]}
    with pytest.raises(jg.InputError, match="reference"):
        priors.load(path)
    script = f"""
import jgprior as jg, numpy as np
rows = np.array({rows[0].tolist()}), np.array({rows[1].tolist()})
model = jg.models.Logistic(2)
prior = jg.priors.load({str(path)!r}, loss_fn=model.loss, reference=rows)
print(prior.log_prob({{"weight": np.ones(2), "bias": np.ones(())}}))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert float(printed) == approx(prior.log_prob({"weight": jnp.ones(2), "bias": jnp.ones(())}), rel=1e-6)


def test_a_network_prior_loads_with_like_and_serves_an_optax_loop(tmp_path):
    model = jg.models.MLP(1, width=3)
    priors.save(tmp_path / "p", priors.LayerwiseGaussian(model.init(KEY), 1.0))
    with pytest.raises(jg.InputError, match="like="):
        priors.load(tmp_path / "p")
    with pytest.raises(jg.InputError, match="shapes"):
        priors.load(tmp_path / "p", like=jg.models.MLP(1, width=4).init(KEY))
    theta = model.init(jax.random.key(1))
    prior, optimizer = priors.load(tmp_path / "p", like=theta), optax.sgd(1.0)
    update, _ = optimizer.update(eqx.filter_grad(lambda each: -prior.log_prob(each))(theta), optimizer.init(None))
    np.testing.assert_allclose(
        eqx.apply_updates(theta, update)["network"].layers[0].weight,
        model.init(KEY)["network"].layers[0].weight,
        atol=1e-6,
    )


def test_foreign_damaged_and_future_files_are_named(tmp_path):
    header = lambda **fields: np.frombuffer(json.dumps(fields).encode(), np.uint8)
    np.savez(tmp_path / "pickle", header=np.array([{}], object))
    np.savez(tmp_path / "other", x=np.zeros(2))
    np.savez(tmp_path / "future", header=header(format_version=99))
    np.savez(tmp_path / "hollow", header=header(format_version=1))
    for name, message in {
        "pickle": "never loaded",
        "other": "not a prior",
        "future": "Upgrade",
        "hollow": "damaged",
        "absent": "not exist",
    }.items():
        with pytest.raises(jg.InputError, match=message):
            priors.load(tmp_path / f"{name}.npz")


def test_the_stored_sample_of_format_1_loads():
    prior = priors.load(Path(__file__).parents[1] / "samples" / "prior_v1.npz", base_only=True)
    point = [0.1, 0.3, -0.2]
    densities = [
        stats.multivariate_normal.pdf(point, np.zeros(3), np.linalg.inv(np.eye(3) + 0.5)),
        stats.norm.pdf(point, 0, 3).prod(),
    ]
    assert prior.log_prob(THETA) == approx(np.log(np.dot([0.9, 0.1], densities)), rel=1e-5)
