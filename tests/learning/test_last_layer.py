import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from problems import approx
from scipy import stats

import jgprior as jg
from jgprior import learning, priors
from jgprior.learning import heads

Tasks = learning.Tasks


def lines(count, size=8, seed=0):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=(size - index % 3, 1)) for index in range(count)]
    return [(x, rng.normal(rng.normal(50, 2) + rng.normal(0, 10) * x[:, 0], 1)) for x in inputs]


def clusters(counts, seed=0, size=6):
    """Each task has its own classes, which only the first two inputs tell apart."""
    rng = np.random.default_rng(seed)
    labels = [np.arange(count).repeat(size) for count in counts]
    centres = [rng.normal(0, [1, 1, 0, 0], (count, 4)) for count in counts]
    return [(rng.normal(at[y], [0.1, 0.1, 2, 2]), y) for at, y in zip(centres, labels, strict=True)]


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=jg.FitWarning):
        return jg.learn_prior(*arguments, **options)


@pytest.mark.parametrize("width", [3, 80])
def test_the_objective_is_a_dense_gaussians_and_so_is_its_gradient(x64, key, width):
    model, batches = jg.models.MLP(1, width=width), lines(3)

    def dense(family):
        def of_task(x, y):
            features = jnp.c_[jnp.tanh(jax.vmap(family.body["network"].layers[0])(x)), jnp.ones(len(x))]
            loadings, noise = features @ family.root, jnp.exp(2 * family.body["log_scale"])
            covariance = loadings @ loadings.T + noise * jnp.eye(len(x))
            return jax.scipy.stats.multivariate_normal.logpdf(y, features @ family.centre[:, 0], covariance)

        return -sum(of_task(*batch) for batch in batches) / 3

    ours = lambda family: learning.prior_objective(key, model, family, Tasks.from_batches(batches))
    given, wanted = (
        eqx.filter_jit(eqx.filter_value_and_grad(f))(priors.LastLayer(model.init(key))) for f in (ours, dense)
    )
    assert eqx.tree_equal(given, wanted, rtol=1e-7, atol=1e-7)


class Named(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(3, name="a")(jnp.tanh(linen.Dense(3, name="z")(x)))


@pytest.mark.long
def test_the_last_layer_is_found_whatever_its_name_and_shape(key):
    tasks, square = Tasks.from_batches(clusters([3, 3])), jax.random.normal(key, (4, 4))
    plain = {"w": square, "last": jnp.ones((4, 4)), "b": jnp.ones(4)}
    networks = {
        ("params.a.kernel", "params.a.bias", False): jg.models.wrap(Named(), Named().init(key, jnp.ones((1, 4)))),
        ("w", None, True): jg.models.wrap(lambda p, x: jnp.tanh(x @ p["last"] + p["b"]) @ p["w"].T, plain),
        ("layers.1.weight", "layers.1.bias", True): jg.models.wrap(eqx.nn.MLP(4, 4, 4, 1, key=key)),
    }
    for layer, model in networks.items():
        assert heads.prepared(model, priors.LastLayer(model.init()), tasks).layer == layer
    squashed = jg.models.wrap(lambda p, x: jnp.tanh(x @ p["w"]), plain)
    with pytest.raises(jg.InputError, match="no dense layer"):
        jg.learn_prior(key, squashed, priors.LastLayer(plain), tasks, 3)


def test_an_episode_shows_each_class_that_it_scores_and_no_row_twice(key):
    labels = [np.array([7, 7, 7, 2, 2, 40, 40, 40, 9, 9]), np.array([1, 0, 1, 0])]
    tasks = Tasks.from_batches([(np.c_[np.arange(len(y)), y], y) for y in labels])
    support, query = jax.device_get(heads.OfLastLayer(3, 3, True).cut(key, tasks, 3))
    for index in range(len(support.mask)):
        (shown, numbers), (scored, others) = (
            [leaf[index][each.mask[index]] for leaf in each.rows] for each in (support, query)
        )
        names = dict(zip(numbers, shown[:, 1], strict=True))
        assert len(shown) == 3 and sorted(names) == list(range(2 if index % 2 else 3))
        assert [names[number] for number in others] == scored[:, 1].tolist()
        assert sorted([*shown[:, 0], *scored[:, 0]]) == np.flatnonzero(np.isin(labels[index % 2], shown[:, 1])).tolist()


@pytest.mark.parametrize("family", [priors.LastLayer, priors.LayerwiseGaussian])
def test_one_task_is_refused(key, family):
    model = jg.models.MLP(1, width=3)
    with pytest.raises(jg.InputError, match="memorise"):
        jg.learn_prior(
            key, model, family(model.init(key)), Tasks.from_batches(lines(1)), 3, validation=0, tilt_weight=0
        )


@pytest.mark.long
def test_new_tasks_have_the_dense_posterior_alone_together_and_from_a_file(key, tmp_path):
    model, new = jg.models.MLP(1, width=80), lines(4, seed=1)
    learned = quietly(key, model, priors.LastLayer(model.init(key)), Tasks.from_batches(lines(40)), 3, num_steps=300)
    assert learned.held_out.learned < min(learned.held_out[1:]) - 0.2
    family, grid, (x, y) = learned.base, np.linspace(-1, 1, 5)[:, None], new[1]
    hidden = jnp.tanh(jax.vmap(family.body["network"].layers[0])(np.r_[x, grid]))
    features = np.c_[hidden, np.ones(len(hidden))].astype(float)
    mean, loadings = features @ family.centre[:, 0], features @ np.asarray(family.root, float)
    covariance = loadings @ loadings.T + np.exp(2 * family.body["log_scale"]) * np.eye(len(features))
    weights = np.linalg.solve(covariance[:-5, :-5], covariance[:-5, -5:])
    centre, sd = (
        mean[-5:] + (y - mean[:-5]) @ weights,
        np.diag(covariance[-5:, -5:] - covariance[-5:, :-5] @ weights) ** 0.5,
    )

    learned.save(tmp_path / "prior.npz")
    fits = learned.fit(Tasks.from_batches(new))
    together = jax.tree.map(lambda leaf: leaf[1], fits.predict(np.stack([grid] * 4)))
    loaded = learning.load(tmp_path / "prior.npz", model)
    by_laplace = learned.fit((x, y), method=jg.inference.Laplace()).predict(grid)
    for given in (
        learned.predict(grid, (x, y)),
        together,
        fits[1].predict(grid),
        loaded.predict(grid, (x, y)),
        by_laplace,
    ):
        np.testing.assert_array_less(abs(given.mean - centre), 0.08 * sd)
        np.testing.assert_allclose(given.sd, sd, rtol=0.06)
    losses = fits.losses(Tasks.from_batches([(grid, centre)] * 4))[1]
    np.testing.assert_allclose(losses, -stats.norm.logpdf(0, 0, sd), atol=0.06)
    np.testing.assert_allclose(learned.predict(grid).mean, mean[-5:], atol=1)
    assert learned.summary().loc["noise sd", "mean"] == approx(np.exp(family.body["log_scale"]))
    assert jg.predict(model, family.sample(key, 2000), grid).sd == pytest.approx(
        np.diag(covariance)[-5:] ** 0.5, rel=0.06
    )


@pytest.mark.long
@pytest.mark.optimised
def test_classes_may_be_new_and_of_any_number(key):
    model = jg.models.wrap(eqx.nn.MLP(4, 2, 16, 1, key=key))
    tasks = Tasks.from_batches(clusters([2, 3, 4] * 40))
    learned = quietly(key, model, priors.LastLayer(model.init()), tasks, 4, num_steps=400)
    assert learned.held_out.learned < learned.held_out.no_pooling - 0.2

    new = clusters([2, 5] * 20, seed=1)
    fits = learned.fit(Tasks.from_batches([(x[::6], y[::6]) for x, y in new]))
    everything = Tasks.from_batches(new)
    chances = fits.predict(everything.rows[0]).probabilities
    assert not chances[::2, :, 2:].any()
    assert np.mean(chances.argmax(-1) == everything.rows[1], where=everything.mask) > 0.7
    (x, y), order = new[1], np.array([3, 0, 4, 1, 2])
    np.testing.assert_allclose(
        learned.predict(x, (x[::6], order[y[::6]])).probabilities[:, order], chances[1], atol=0.01
    )
    assert learned.fit((x[:2], y[:2]), num_classes=7).predict(x).probabilities.shape == (30, 7)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (jg.models.MLP(1, width=4, likelihood=jg.models.likelihoods.Poisson()), {}),
        pytest.param(jg.models.MLP(1, 3, width=4), {}, marks=pytest.mark.exhaustive),
        pytest.param(
            jg.models.MLP(1, width=4, noise_scale=1),
            {"tilt_weight": 0.3, "learn_noise": True},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_what_all_tasks_share_is_learned_under_other_likelihoods(key, model, options):
    x = np.random.default_rng(0).normal(size=(24, 10, 1))
    tasks = Tasks.from_batches([(each, np.digitize(each[:, 0], [-0.5, 0.5])) for each in x])
    family = priors.LastLayer(model.init(key), same_classes=True)
    learned = quietly(key, model, family, tasks, 2, num_steps=300, learning_rate=0.03, **options)
    assert learned.held_out.learned < learned.held_out.no_pooling - 0.05


@pytest.mark.long
def test_laplaces_objective_for_a_network_is_the_public_fits(x64, key):
    from sklearn.datasets import load_iris

    x, y = load_iris(return_X_y=True)
    model, rows = jg.models.MLP(4, 3, width=4), ((x - x.mean(0)) / x.std(0), y)
    zeros = jax.tree.map(lambda leaf: 0 * leaf if eqx.is_array(leaf) else leaf, model.init(key))
    fit = eqx.filter_jit(lambda s, init: jg.fit_laplace(jg.Posterior(model.loss, priors.Normal(zeros, s), rows), init))
    cold = fit(jnp.array(1.0), model.init(key))
    fitted = lambda scale: -fit(jnp.array(scale), cold.theta).log_marginal

    def objective(scale):
        family = priors.LayerwiseGaussian(zeros, scale)
        return learning.prior_objective(key, model, family, Tasks.from_batches([rows]), inner="laplace")

    value, derivative = jax.jit(jax.value_and_grad(objective))(1.0)
    assert value == approx(fitted(1.0), rel=1e-6)
    assert derivative == approx((fitted(1.0001) - fitted(0.9999)) / 2e-4, rel=1e-3)


@pytest.mark.long
def test_many_tasks_are_one_call_under_any_family(key):
    model, batches = jg.models.LinearGaussian(1, noise_scale=1.0), lines(12)
    options = {"tilt_weight": 0, "validation": 0}
    learned = quietly(key, model, priors.DiagonalGaussian(model.init()), Tasks.from_batches(batches), 3, **options)
    fits = learned.fit(Tasks.from_batches(batches), method=jg.inference.Laplace())
    alone = learned.fit(batches[4], method=jg.inference.Laplace())
    assert eqx.tree_equal(fits[4].fit.theta, alone.fit.theta, rtol=1e-4)
