import itertools
import warnings

import equinox as eqx
import finite
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from finite import CHANCES, WEIGHTS, N
from problems import approx, logistic_loss, logistic_rows
from scipy import optimize, stats

import jgprior as jg
from jgprior import learning, priors


@pytest.mark.parametrize("lam", [0.3, 2.0])
def test_both_theorems_hold_exactly_on_the_finite_model(x64, key, lam):
    arguments = key, finite.loss, finite.prior(), finite.simulator(), N, lam
    informative = np.asarray(jax.nn.softmax(learning.informative_prior(*arguments).logits))
    np.testing.assert_allclose(informative, CHANCES @ finite.posteriors(WEIGHTS, lam))
    assert CHANCES @ finite.log_marginals(informative, lam) > CHANCES @ finite.log_marginals(WEIGHTS, lam)

    weights_of = lambda prior: np.asarray(jax.nn.softmax(jax.vmap(prior.log_prob)(finite.LOSSES)))
    np.testing.assert_allclose(weights_of(learning.optimal_prior(*arguments)), finite.tilted(informative, lam))
    history = learning.iterate_prior(*arguments, num_iterations=25).history
    values = [finite.expectation_bound(weights, lam) for weights in (WEIGHTS, *map(weights_of, history))]
    assert values[1] < values[0]
    assert all(after <= before + 1e-12 for before, after in itertools.pairwise(values))
    best = optimize.minimize(
        lambda logits: finite.expectation_bound(np.exp(logits) / np.exp(logits).sum(), lam), np.zeros(4)
    ).fun
    assert values[-1] == approx(best, abs=2e-3)


@pytest.mark.parametrize("form", ["gaussian", "mixture"])
@pytest.mark.long
def test_the_informative_prior_has_the_moments_of_the_average_posterior(key, form):
    # A mean under N(0, 1) from n = 4 draws of N(2, 1): posteriors N(4ȳ/5, 1/5), with ȳ ~ N(2, 1/4).
    pool = (np.random.default_rng(0).normal(2, 1, 20_000),)
    loss = lambda theta, batch: (batch[0] - theta[0]) ** 2 / 2
    prior = learning.informative_prior(
        key, loss, priors.Normal(jnp.zeros(1), 1.0), pool, 4, num_datasets=1000, form=form
    )
    draws = prior.sample(key, 5000)
    np.testing.assert_allclose([draws.mean(), draws.var()], [1.6, 0.2 + 0.16], atol=0.04)
    posterior = jg.Posterior(loss, prior, (np.array([1.0]),))
    assert jg.fit_vi(key, posterior, jnp.zeros(1)).theta[0] == approx((1.6 / 0.36 + 1) / (1 / 0.36 + 1), abs=0.05)


@pytest.mark.long
def test_iterating_on_a_pool_stops_at_the_best_held_out_loss(key):
    pool = logistic_rows(0, 24, np.full(8, 0.2))
    found = learning.iterate_prior(
        key, logistic_loss, priors.Normal(jnp.zeros(8), 1.0), pool, 30, num_iterations=30, num_datasets=16
    )
    assert len(found.history) < 30
    assert found.prior is found.history[found.validation_loss.argmin()]


def hierarchy(count=60):
    """Tasks of unequal sizes, whose two weights are N((1, −1), diag(0.5², 1))."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(size, 2)) for size in rng.integers(3, 12, count)]
    return [(x, x @ rng.normal([1, -1], [0.5, 1]) + 0.5 * rng.normal(size=len(x))) for x in inputs]


def evidence(batches, loc, scale, noise):
    return sum(
        stats.multivariate_normal.logpdf(y, x @ loc, (x * scale**2) @ x.T + noise**2 * np.eye(len(x)))
        for x, y in batches
    )


LINEAR = jg.models.LinearGaussian(2, noise_scale=1.0, intercept=False)


@pytest.mark.parametrize(("inner", "tolerance"), [("conjugate", 0.002), ("variational", 0.04)])
@pytest.mark.long
def test_no_tilt_recovers_empirical_bayes(key, inner, tolerance):
    batches = hierarchy()
    best = optimize.minimize(lambda p: -evidence(batches, p[:2], np.exp(p[2:4]), np.exp(p[4])), np.zeros(5)).x
    tasks, family = learning.Tasks.from_batches(batches), priors.DiagonalGaussian(LINEAR.init())
    found = jg.learn_prior(
        key, LINEAR, family, tasks, 5, tilt_weight=0, validation=0, inner=inner, learn_noise=True, num_steps=2000
    )
    learned = [*found.base.loc["weight"], *found.base.log_scale, np.log(found.model.likelihood.noise_scale)]
    np.testing.assert_allclose(learned, best, atol=tolerance)


@pytest.mark.parametrize("tilt_weight", [0.0, 1.0], ids=["conjugate", "particles"])
def test_gradients_match_finite_differences(x64, key, tilt_weight):
    batches = hierarchy(5)
    tasks, (start, unravel) = (
        learning.Tasks.from_batches(batches),
        jax.flatten_util.ravel_pytree(priors.FullGaussian(LINEAR.init())),
    )
    objective = jax.jit(
        lambda flat: learning.prior_objective(key, LINEAR, unravel(flat), tasks, tilt_weight=tilt_weight)
    )
    if not tilt_weight:
        assert objective(start) == approx(-evidence(batches, np.zeros(2), 1, 1) / 5)
    point = start + 0.1 * np.arange(len(start))
    differences = [(objective(point + step) - objective(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(start))]
    np.testing.assert_allclose(jax.grad(objective)(point), differences, atol=1e-6)


@pytest.mark.long
@pytest.mark.optimised
def test_held_out_tasks_choose_the_tilt_and_the_prior_beats_both_baselines(key):
    model, tasks = (
        jg.models.LinearGaussian(2, noise_scale=0.5, intercept=False),
        learning.Tasks.from_batches(hierarchy(160)),
    )
    found = jg.learn_prior(key, model, priors.FullGaussian(model.init()), tasks, 2, tilt_weight=[0, 30], num_steps=500)
    assert found.tilt_weight == 0
    assert found.held_out.learned < min(found.held_out.no_pooling, found.held_out.complete_pooling) - 0.05
    # The groups' weights have an sd of at most 1, and 160 were seen.
    np.testing.assert_allclose(found.base.loc["weight"], [1, -1], atol=3 / 160**0.5)


@pytest.mark.long
def test_the_laplace_inner_step_has_implicit_gradients_and_is_exact_for_a_normal(x64, key):
    batches, family = hierarchy(5), priors.FullGaussian(LINEAR.init())
    exact = learning.prior_objective(
        key, LINEAR, family, learning.Tasks.from_batches(batches), tilt_weight=0, inner="laplace"
    )
    assert exact == approx(-evidence(batches, np.zeros(2), 1, 1) / 5)
    model, tasks = jg.models.Logistic(2), learning.Tasks.from_batches([(x, y > 0) for x, y in batches])
    start, unravel = jax.flatten_util.ravel_pytree(priors.FullGaussian(model.init()))
    objective = jax.jit(
        lambda flat: learning.prior_objective(key, model, unravel(flat), tasks, tilt_weight=0, inner="laplace")
    )
    point = start + 0.1 * np.arange(len(start))
    differences = [(objective(point + step) - objective(point - step)) / 2e-5 for step in 1e-5 * np.eye(len(start))]
    np.testing.assert_allclose(jax.grad(objective)(point), differences, atol=1e-6)


class OwnFamily(eqx.Module):
    centre: jax.Array

    def log_prob(self, theta):
        return jax.scipy.stats.norm.logpdf(theta["weight"], self.centre).sum()

    def sample(self, key, num_samples):
        return {"weight": self.centre + jax.random.normal(key, (num_samples, 2))}


def test_a_users_own_family_is_learned_and_saved(key, tmp_path):
    tasks = learning.Tasks.from_batches(hierarchy())
    found = jg.learn_prior(
        key, LINEAR.loss, OwnFamily(jnp.zeros(2)), tasks, 5, tilt_weight=0, validation=0, num_steps=500
    )
    np.testing.assert_allclose(found.base.centre, [1, -1], atol=0.3)
    priors.save(tmp_path / "own", found.base)
    assert eqx.tree_equal(priors.load(tmp_path / "own", like=OwnFamily(jnp.zeros(2))), found.base)
    with pytest.raises(jg.InputError, match="like="):
        priors.load(tmp_path / "own")


@pytest.mark.parametrize("inner", ["variational", "particles"])
@pytest.mark.long
def test_a_mixture_finds_two_clusters_of_tasks(key, inner):
    rng, loss = np.random.default_rng(0), lambda theta, batch: (batch[0] - theta[0]) ** 2 / 2
    tasks = learning.Tasks.from_batches([(rng.normal(mean, 1, 8),) for mean in [-2] * 30 + [2] * 10])
    family = priors.Mixture([priors.DiagonalGaussian(jnp.array([start])) for start in (-0.5, 0.5)])
    found = jg.learn_prior(key, loss, family, tasks, 8, tilt_weight=0, validation=0, inner=inner).base
    np.testing.assert_allclose([component.loc[0] for component in found.components], [-2, 2], atol=0.3)
    np.testing.assert_allclose(jax.nn.softmax(found.logits), [0.75, 0.25], atol=0.05)


@pytest.mark.long
def test_learning_lam_lowers_the_bound_towards_the_best_true_loss(key):
    simulator = jg.models.LinearGaussianSimulator([1.0, -1.0], np.eye(2))
    options = {"tilt_weight": 1, "validation": 0, "learn_lam": True, "num_tasks": 256}
    found = jg.learn_prior(key, LINEAR, priors.DiagonalGaussian(LINEAR.init()), simulator, 20, **options)
    assert found.lam < 0.5
    assert found.objective[0, -1] == approx(np.log(2 * np.pi * np.e) / 2, abs=0.05)
    assert jg.bounds.high_probability_bound(key, found.posterior(simulator.sample(key, 20))).kind == "bound"
    with pytest.raises(jg.InputError, match="tilt_weight=1"):
        jg.learn_prior(key, LINEAR, found.base, simulator, 20, learn_lam=True)


def test_a_vague_component_rescues_a_conflicting_task():
    prior = learning.with_vague_component(priors.Normal(jnp.array([2.0, 2.0]), 0.05))
    alike, opposed = (jg.Posterior(logistic_loss, prior, logistic_rows(0, 100, (w, w))) for w in (2, -2))
    assert learning.check_conflict(alike, jnp.zeros(2)).vague_probability < 0.05
    with pytest.warns(jg.FitWarning, match="conflict"):
        assert (learning.check_conflict(opposed, jnp.array([2.0, 2.0])).init < -1).all()


@pytest.mark.long
def test_no_pooling_trains_a_users_network(key):
    """All-zero weights are a saddle of a network, from which a baseline would score at chance, ln 2."""
    model = jg.models.wrap(eqx.nn.MLP(2, 2, 4, 1, activation=jnp.tanh, use_final_bias=False, key=key))
    x = np.random.default_rng(0).normal(size=(16, 80, 2))
    tasks = learning.Tasks.from_batches([(each, (each[:, 0] > 0).astype(int)) for each in x])
    family = priors.LayerwiseGaussian(model.init(), 0.5)
    with warnings.catch_warnings(action="ignore"):
        found = jg.learn_prior(key, model, family, tasks, 40, tilt_weight=0, num_steps=25, inner="particles")
    assert found.held_out.no_pooling < 0.5
