"""`log_evidence` against SciPy's densities and plain sums over a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import jgprior as jg
from jgprior.grouped import NoiseLevels, Population, Rows, log_evidence
from jgprior.models import likelihoods

pytestmark = pytest.mark.usefixtures("x64")
NORMAL, BINARY, POISSON = likelihoods.Normal(), likelihoods.named("classes", 2), likelihoods.named("poisson")
SIZES = [1, 3, 8, 21]
GROUPS = np.repeat(np.arange(len(SIZES)), SIZES)
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(len(GROUPS)), RNG.normal(size=len(GROUPS))])
MEAN, ROOT = np.array([0.3, -0.5]), np.array([[1.2, 0.0], [0.3, 0.6]])
REALS, COUNTS = RNG.normal(0, 1.5, len(X)), RNG.poisson(1.0, len(X))
NOISE = {"log_scale": np.log(0.7)}

compiled = jax.jit(log_evidence, static_argnames="num_nodes")


def by_group(y):
    return [(X[group == GROUPS], y[group == GROUPS]) for group in range(len(SIZES))]


def covariance(x, factor=1.0, noise=0.7):
    return factor * x @ ROOT @ ROOT.T @ x.T + noise**2 * np.eye(len(x))


def on_a_grid(log_density, y):
    axis = np.linspace(-7, 7, 281)
    effects = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    log_cells = stats.norm.logpdf(effects).sum(1) + 2 * np.log(axis[1] - axis[0])
    coefficients = MEAN + effects @ ROOT.T
    return sum(special.logsumexp(log_density(y, coefficients @ x.T).sum(1) + log_cells) for x, y in by_group(y))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_normal_noise_is_exact(dtype, tolerance):
    wanted = sum(stats.multivariate_normal.logpdf(y, x @ MEAN, covariance(x)) for x, y in by_group(REALS))
    population = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), Population(MEAN, ROOT, NOISE))
    value = compiled(NORMAL, population, Rows.of(X, REALS, GROUPS))
    assert value.dtype == dtype
    assert float(value) == pytest.approx(wanted, rel=tolerance)


def test_tied_noise_levels_give_a_student_t():
    levels = NoiseLevels(0.3)
    wanted = sum(stats.multivariate_t.logpdf(y, x @ MEAN, covariance(x), levels.freedom) for x, y in by_group(REALS))
    value = compiled(NORMAL, Population(MEAN, ROOT, NOISE, levels), Rows.of(X, REALS, GROUPS))
    assert float(value) == pytest.approx(wanted, abs=1e-6)


def test_partly_tied_noise_levels_match_a_sum_over_the_level():
    levels, grid = NoiseLevels(0.3, 0.4), np.linspace(-2, 3, 201)
    log_cells = stats.gamma.logpdf(np.exp(-2 * grid), levels.freedom / 2, scale=2 / levels.freedom) - 2 * grid
    log_cells -= special.logsumexp(log_cells)
    at = lambda x, y, level: stats.multivariate_normal.logpdf(
        y, x @ MEAN, covariance(x, np.exp(2 * levels.tie * level), 0.7 * np.exp(level))
    )
    wanted = sum(special.logsumexp(log_cells + [at(x, y, level) for level in grid]) for x, y in by_group(REALS))
    value = compiled(NORMAL, Population(MEAN, ROOT, NOISE, levels), Rows.of(X, REALS, GROUPS))
    assert float(value) == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize(
    ("likelihood", "y", "log_density"),
    [
        (BINARY, COUNTS > 0, lambda y, outputs: stats.bernoulli.logpmf(y, special.expit(outputs))),
        (POISSON, COUNTS, lambda y, outputs: stats.poisson.logpmf(y, np.exp(outputs))),
    ],
    ids=["binary", "poisson"],
)
def test_quadrature_removes_the_bias_of_laplace(likelihood, y, log_density):
    wanted, arguments = on_a_grid(log_density, y), (likelihood, Population(MEAN, ROOT, {}), Rows.of(X, y, GROUPS))
    assert float(compiled(*arguments)) == pytest.approx(wanted, abs=1e-3)
    assert 0.005 < abs(float(compiled(*arguments, num_nodes=1)) - wanted) < 0.2


def test_importance_sampling_serves_many_effects():
    """Five effects that span the same two directions have the same evidence."""
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(5, 5)))[0][:2]
    value = compiled(POISSON, Population(MEAN, ROOT @ turn, {}), Rows.of(X, COUNTS, GROUPS), num_nodes=1024)
    wanted = on_a_grid(lambda y, outputs: stats.poisson.logpmf(y, np.exp(outputs)), COUNTS)
    assert float(value) == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize(
    ("likelihood", "y", "rest"),
    [(NORMAL, REALS, (NOISE, NoiseLevels(0.3, 0.4))), (POISSON, COUNTS, ({},))],
    ids=["normal", "poisson"],
)
def test_two_derivatives_match_finite_differences(likelihood, y, rest):
    point, unravel = ravel_pytree(Population(MEAN, ROOT, *rest))
    rows, direction = Rows.of(X, y, GROUPS), np.random.default_rng(2).normal(size=len(point))
    along = jax.value_and_grad(lambda t: log_evidence(likelihood, unravel(point + t * direction), rows, num_nodes=16))
    with_bend = jax.jit(lambda t: jax.jvp(along, (t,), (jnp.ones(()),)))
    below, above = (np.array(with_bend(t)[0]) for t in (-1e-4, 1e-4))
    (_, slope), (_, bend) = with_bend(0.0)
    np.testing.assert_allclose([slope, bend], (above - below) / 2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "y", "rest"),
    [(NORMAL, REALS, (NOISE, NoiseLevels(0.3))), (POISSON, COUNTS, ({},))],
    ids=["normal", "poisson"],
)
def test_a_weight_of_k_is_k_rows_in_any_order(likelihood, y, rest):
    rng, population = np.random.default_rng(3), Population(MEAN, ROOT, *rest)
    weights = np.r_[2, rng.integers(0, 4, len(y) - 1)]
    copies = rng.permutation(np.arange(len(y)).repeat(weights))
    weighted = compiled(likelihood, population, Rows.of(X, y, GROUPS, weights=weights))
    repeated = compiled(likelihood, population, Rows.of(X[copies], y[copies], GROUPS[copies]))
    assert float(weighted) == pytest.approx(float(repeated), rel=1e-9)


@pytest.mark.parametrize(
    ("likelihood", "population", "message"),
    [
        (NORMAL, Population(MEAN[:1], ROOT, NOISE), "`mean` must have shape"),
        (NORMAL, Population(MEAN, ROOT, {}), "`own` must have"),
        (POISSON, Population(MEAN, ROOT, {}, NoiseLevels(0.3)), "no noise scale"),
    ],
)
def test_a_population_that_does_not_suit_the_rows_gets_a_message(likelihood, population, message):
    with pytest.raises(jg.InputError, match=message):
        log_evidence(likelihood, population, Rows.of(X, COUNTS, GROUPS))
