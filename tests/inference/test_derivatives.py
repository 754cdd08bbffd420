"""Fits' derivatives, against closed forms, finite differences and quadrature."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from problems import approx, as_stream, logistic_loss, logistic_rows
from scipy import optimize, special

import jgprior as jg
from jgprior import priors

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)) + 0.5, RNG.normal(1, 1, 12)
HELD = {
    "loc": np.array([0.5, 0.0, -0.5]),
    "scale": np.array(0.7),
    "lam": np.array(0.8),
    "noise": np.array(1.3),
    "weights": np.r_[0.0, RNG.uniform(0.5, 1.5, 11)],
    "x": X,
    "y": Y,
}
MIX = np.array([1.0, -2.0, 0.5])
PRECISIONS = pytest.mark.parametrize("is_x64", [False, pytest.param(True, marks=pytest.mark.long)], ids=["32", "64"])


def conjugate(held):
    loss = lambda theta, batch: ((batch[1] - batch[0] @ theta) / held["noise"]) ** 2 / 2  # it closes over an array
    prior = priors.Normal(held["loc"], held["scale"])
    return jg.Posterior(loss, prior, (held["x"], held["y"]), held["lam"], weights=held["weights"])


def closed_form(held):
    """The mean, the covariance and the log-marginal."""
    x, precisions = held["x"], held["lam"] * held["weights"] / held["noise"] ** 2
    covariance = jnp.linalg.inv(jnp.eye(3) / held["scale"] ** 2 + x.T * precisions @ x)
    residuals = held["y"] - x @ held["loc"]
    score = x.T @ (precisions * residuals)
    log_determinant = jnp.linalg.slogdet(covariance / held["scale"] ** 2)[1]
    log_marginal = (log_determinant + score @ covariance @ score - precisions @ residuals**2) / 2
    return held["loc"] + covariance @ score, covariance, log_marginal


def jacobian(function, transform=jax.jacrev):
    flat, unravel = ravel_pytree(jax.tree.map(jnp.asarray, HELD))
    return np.asarray(jax.jit(transform(lambda flat: ravel_pytree(function(unravel(flat)))[0]))(flat))


@PRECISIONS
@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd], ids=["reverse", "forward"])
def test_the_mode_and_laplaces_fit_have_the_conjugate_derivatives(is_x64, transform):
    def fitted(held):
        warm = jax.lax.stop_gradient(closed_form(held)[0])
        starts = jnp.stack([jnp.zeros(3), warm])
        modes = jax.vmap(lambda start: jg.fit_map(conjugate(held), start).theta)(starts)
        fit = jg.fit_laplace(conjugate(held), warm)
        return modes, fit.theta, fit.covariance, fit.log_marginal

    def wanted(held):
        mean, covariance, log_marginal = closed_form(held)
        return jnp.stack([mean, mean]), mean, covariance, log_marginal

    with jax.enable_x64(is_x64):
        np.testing.assert_allclose(jacobian(fitted, transform), jacobian(wanted), atol=1e-6 if is_x64 else 1e-3)


@pytest.mark.long
@PRECISIONS
def test_the_elbo_the_log_marginal_and_an_expectation_have_the_conjugate_derivatives(is_x64, key):
    def estimated(held):
        posterior, start = conjugate(held), jnp.zeros(3)
        thetas = jg.sample_nuts(key, posterior, start, num_samples=2000, num_warmup=200).thetas
        elbo = jg.fit_vi(key, posterior, start, full_rank=True).elbo
        return elbo, jg.log_marginal(key, posterior).value, jg.expectation(posterior, thetas, lambda t: MIX @ t)

    def wanted(held):
        mean, _, log_marginal = closed_form(held)
        return log_marginal, log_marginal, MIX @ mean

    with jax.enable_x64(is_x64):
        np.testing.assert_allclose(jacobian(estimated), jacobian(wanted), rtol=0.08, atol=0.1)


DATA, REFERENCE = logistic_rows(0, 40), logistic_rows(1, 100)
POINT = np.array([1.5, 0.7, 15.0, 1.0])


def tilted(point):
    """Of the base's scale, λ, the strength, and a factor on the reference's inputs."""
    scale, lam, strength, stretch = point
    base, reference = priors.Normal(jnp.zeros(2), scale), (stretch * jnp.array(REFERENCE[0].tolist()), REFERENCE[1])
    return jg.Posterior.with_jensen_gap(logistic_loss, base, DATA, reference, lam, strength=strength)


def differences(function, point=POINT, step=1e-4):
    steps = step * np.eye(len(point))
    return np.stack(
        [(np.asarray(function(point + h)) - np.asarray(function(point - h))) / (2 * step) for h in steps], -1
    )


@pytest.mark.long
@PRECISIONS
def test_modes_and_laplace_fits_under_a_jensen_gap_prior_match_differences(is_x64, key):
    def fitted(point, start):
        posterior = tilted(point)
        mode, full = jg.fit_map(posterior, start), jg.fit_laplace(posterior, start)
        diagonal = jg.fit_laplace(posterior, start, diagonal=True)
        gaussians = [(fit.theta, fit.scale, fit.log_marginal) for fit in (full, diagonal)]
        return ravel_pytree((mode.theta, mode.log_density, gaussians))[0]

    with jax.enable_x64(True):
        value = jax.jit(fitted)
        wanted = differences(lambda point: value(point, np.zeros(2)), step=1e-3)
        warm = np.asarray(value(POINT, np.zeros(2))[:2])
    with jax.enable_x64(is_x64):
        derivative = jax.jit(jax.jacrev(fitted))
        for start in (np.zeros(2), warm):
            np.testing.assert_allclose(derivative(POINT, start), wanted, rtol=2e-3, atol=1e-4 if is_x64 else 1e-3)


def by_quadrature(point):
    """The log-marginal, the posterior's mean of θ₀², and the high-probability bound."""
    scale, lam, strength, stretch = point
    axis = np.linspace(-9, 9, 181)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    losses = lambda x, y: np.logaddexp(0, (1 - 2 * y) * (grid @ x.T))
    reference, n = losses(stretch * REFERENCE[0], REFERENCE[1]), len(DATA[1])
    gap = lam * reference.mean(1) + np.log(np.exp(-lam * reference).mean(1))
    log_prior = special.log_softmax(-(grid**2).sum(1) / (2 * scale**2) - strength * gap)
    log_joint = log_prior - lam * losses(*DATA).sum(1)
    log_marginal = special.logsumexp(log_joint)
    bound = (special.logsumexp(log_prior + n * gap) - log_marginal - np.log(0.05)) / (lam * n)
    return log_marginal, special.softmax(log_joint) @ grid[:, 0] ** 2, bound


@pytest.mark.long
@pytest.mark.parametrize("is_x64", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["32", "64"])
def test_estimates_under_a_jensen_gap_prior_match_quadrature(is_x64, key):
    point = np.array([0.8, 0.7, 30.0, 1.0])
    with jax.enable_x64(is_x64):
        thetas = jg.sample_nuts(key, tilted(point), jnp.zeros(2), num_samples=3000).thetas

        def estimated(point):
            posterior = tilted(point)
            square = jg.expectation(posterior, thetas, lambda theta: theta[0] ** 2)
            bound = jg.bounds.high_probability_bound(key, posterior, delta=0.05)
            return jnp.stack([-bound.terms["neg_log_marginal"] * point[1] * 40, square, bound.value])

        given = np.asarray(jax.jit(jax.jacfwd(estimated))(point)) * point
    wanted = differences(by_quadrature, point) * point
    for row, tolerance in enumerate([0.15, 0.03, 0.01]):
        np.testing.assert_allclose(given[row], wanted[row], rtol=0.08, atol=tolerance)


def location(scale, data=None, loss=lambda theta, x: (theta - x) ** 2 / 2):
    """With rows 1 and 3, the mode is 4s²/(1 + 2s²)."""
    return jg.Posterior(loss, priors.Normal(jnp.array(0.0), scale), jnp.array([1.0, 3.0]) if data is None else data)


def test_derivatives_need_no_jit_and_can_be_differentiated_again():
    mode = lambda scale: jg.fit_map(location(scale), jnp.array(0.0)).theta
    exact = lambda scale: 4 * scale**2 / (1 + 2 * scale**2)
    assert jax.grad(mode)(0.7) == approx(jax.grad(exact)(0.7), rel=1e-4)
    assert jax.jit(jax.hessian(mode))(0.7) == approx(jax.hessian(exact)(0.7), rel=1e-3)


@pytest.mark.long
def test_any_optimizer_and_an_ensemble_give_the_modes_derivative(key):
    def modes(scale):
        by_sgd = jg.fit_map(location(scale), jnp.array(0.0), optimizer=optax.sgd(0.3), max_steps=100).theta
        return jnp.append(jg.fit_ensemble(key, location(scale), jnp.array(0.0), num_members=2).thetas, by_sgd)

    np.testing.assert_allclose(jax.jit(jax.jacrev(modes))(1.0), 8 / 9, rtol=1e-3)


@pytest.mark.long
def test_a_large_model_needs_no_dense_hessian(x64):
    size = 30_000
    targets = np.linspace(1, 2, size)
    loss = lambda theta, batch: jnp.sum(targets * (theta - batch[:, None]) ** 2, axis=1) / 2

    def total(scale):
        posterior = jg.Posterior(loss, priors.Normal(jnp.zeros(size), scale), jnp.ones(1))
        return jg.fit_map(posterior, jnp.zeros(size)).theta.sum()

    compiled = jax.jit(jax.grad(total)).lower(1.0).compile()
    assert compiled(1.0) == approx(np.sum(2 * targets / (1 + targets) ** 2), rel=1e-6)
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 8 * size


@pytest.mark.long
def test_a_lasso_keeps_its_zeros(x64):
    def fitted(point):
        loss = lambda theta, batch: (batch[1] - batch[0] @ theta) ** 2 / 2
        fit = jg.fit_map(jg.Posterior(loss, priors.Laplace(jnp.full(3, point[1]), point[0]), (X, Y)), jnp.zeros(3))
        return jnp.append(fit.theta, fit.log_density)

    point, value = np.array([0.25, 0.05]), jax.jit(fitted)
    assert 0 < np.sum(abs(value(point)[:3] - 0.05) < 1e-6) < 3
    np.testing.assert_allclose(jax.jit(jax.jacrev(fitted))(point), differences(value, point, 1e-3), atol=2e-3)


def saddle(scale, size):
    loss = lambda theta, y: (y - theta[0] * theta[1]) ** 2 / 2 + (theta[2] - 1) ** 2
    return jg.fit_map(jg.Posterior(loss, priors.Normal(jnp.zeros(size), scale), jnp.full(4, 3.0)), jnp.zeros(size))


WITHOUT_DERIVATIVE = {
    "a saddle": lambda scale: saddle(scale, 3).theta[2],
    "a large saddle": lambda scale: saddle(scale, 300).theta[2],
    "too few steps": lambda scale: (
        jg.fit_map(location(scale), jnp.array(9.0), optimizer=optax.sgd(1e-3), max_steps=2).theta
    ),
    "a kink": lambda scale: (
        jg.fit_map(location(scale, jnp.array([0.01]), lambda t, x: abs(t - x)), jnp.array(1.0)).theta
    ),
    "VI's mean": lambda scale: jg.fit_vi(jax.random.key(0), location(scale), jnp.array(0.0), num_steps=200).theta,
    "unfinished annealing": lambda scale: (
        jg.log_marginal(jax.random.key(0), location(300 * scale), effort=jg.Annealing(2, 16, max_stages=1)).value
    ),
    "an infinite R": lambda scale: (
        jg.bounds.overfitting_term(
            jax.random.key(0),
            priors.Normal(jnp.array(0.0), scale),
            jnp.square,
            100,
            effort=jg.Annealing(2, 16, max_stages=2),
        ).value
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.long if index else ()) for index, name in enumerate(WITHOUT_DERIVATIVE)],
)
def test_where_there_is_no_derivative_it_is_nan(name):
    assert np.isnan(jax.jit(jax.grad(WITHOUT_DERIVATIVE[name]))(1.0))


@pytest.mark.long
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda f: jax.jit(jax.jacfwd(f))])
@pytest.mark.parametrize("sampler", [jg.sample_nuts, jg.sample_sgmcmc])
def test_differentiating_a_sampler_names_it(key, sampler, transform):
    mean = lambda scale: sampler(key, location(scale), jnp.array(0.0), num_samples=4, num_warmup=0).thetas.mean()
    with pytest.raises(jg.InputError, match=rf"{sampler.__name__} .* jg\.expectation"):
        transform(mean)(1.0)


@pytest.mark.long
def test_a_stream_is_refused():
    loss = lambda theta, batch: (theta - batch[0]) ** 2 / 2
    with pytest.raises(jg.InputError, match="stream"):
        jax.grad(lambda s: jg.fit_laplace(location(s, as_stream((Y,)), loss), jnp.array(0.0)).theta)(1.0)
    fit = lambda s: jg.fit_map(location(s, as_stream((Y,)), loss), jnp.array(0.0), batch_size=4, max_steps=32).theta
    with pytest.raises(jg.InputError, match="stream has no derivative"):
        jax.grad(fit)(1.0)


@pytest.mark.long
def test_an_expectation_takes_any_tree_and_what_its_function_holds():
    thetas = 4 / 3 + special.ndtri((np.arange(4000) + 0.5) / 4000) / 3**0.5

    def expected(scale):
        f = lambda theta: {"chance": theta > 1, "scaled": scale * jnp.stack([theta, theta])}
        return jg.expectation(location(scale), jnp.asarray(thetas), f)

    chance = lambda s: special.ndtr((4 - 2 - 1 / s**2) / (2 + 1 / s**2) ** 0.5)
    derivative = jax.jacrev(expected)(1.0)
    assert expected(1.0)["chance"] == approx(chance(1.0), abs=1e-3)
    assert derivative["chance"] == approx(optimize.approx_fprime(1.0, chance).item(), abs=2e-3)
    np.testing.assert_allclose(derivative["scaled"], 4 / 3 + 8 / 9, rtol=2e-3)


@pytest.mark.long
def test_a_module_and_an_exposure_can_be_differentiated_through(x64, key):
    model = jg.models.MLP(1, width=2, likelihood=jg.models.likelihoods.Poisson(has_column=True))

    def evidence(point):
        x = jnp.column_stack([X[:, 0], jnp.full(12, point[0])])
        prior = priors.Normal(model.init(key), point[1])
        return jg.fit_laplace(jg.Posterior(model.loss, prior, (x, np.arange(12) % 4)), model.init(key)).log_marginal

    point = np.array([2.0, 0.5])
    np.testing.assert_allclose(
        eqx.filter_jit(jax.grad(evidence))(point), differences(jax.jit(evidence), point), rtol=1e-4
    )
