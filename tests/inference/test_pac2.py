import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import approx
from scipy import optimize, special

import jgprior as jg

both = jax.jit(lambda losses: (jg.diversity(losses), jg.diversity(losses, tight=True)))


@given(st.integers(0, 1000), st.sampled_from([1e-4, 0.01, 0.3, 1.0, 30.0]))
def test_diversity_matches_mpmath_and_never_exceeds_the_gap_over_members(seed, spread):
    losses = np.float32(5 + spread * np.random.default_rng(seed).gamma(1.0, size=6))
    with mpmath.workdps(60):
        p = [mpmath.exp(-mpmath.mpf(float(loss))) for loss in losses]
        mean, r = sum(p) / 6, sum(p) / 6 / max(p)
        variance = sum((each - mean) ** 2 for each in p) / 6 / max(p) ** 2
        wanted = variance / 2, variance * (mpmath.log(r) / (1 - r) ** 2 + 1 / (r * (1 - r)))
        gap = float(mpmath.log(mean) - sum(map(mpmath.log, p)) / 6)
    plain, tight = both(losses)
    assert (plain, tight) == tuple(approx(each, rel=2e-5) for each in wanted)
    assert plain <= tight <= gap * (1 + 2e-5)


def test_no_gradient_flows_through_the_maximum_or_the_factor():
    losses = np.array([0.5, 1.0, 3.0])
    p = np.exp(losses.min() - losses)
    factor = np.log(p.mean()) / (1 - p.mean()) ** 2 + 1 / (p.mean() * (1 - p.mean()))
    slope = jax.jit(jax.grad(lambda losses: jg.diversity(losses, tight=True)))
    np.testing.assert_allclose(slope(losses), -2 * factor * (p - p.mean()) * p / 3, rtol=1e-5)
    assert not slope(np.ones(3)).any()


def location_loss(theta, y):
    return 0.5 * (y - theta[0]) ** 2 + 0.5 * np.log(2 * np.pi)


def rows(scale):
    return scale * special.ndtri((np.arange(200) + 0.5) / 200)


@pytest.mark.parametrize("as_data", [lambda y: y, lambda y: jg.Stream([y[::2], y[1::2]], 200)], ids=["rows", "stream"])
def test_an_ensemble_reaches_the_stationary_point_of_pac2(as_data, key):
    y = rows(3.0)

    def slope(position):
        """Of the objective in one member, with the members at ±position."""
        p = np.exp(-0.5 * (y - np.array([[position], [-position]])) ** 2)
        p /= p.max(0)
        r = p.mean(0)
        factor = np.log(r) / (1 - r) ** 2 + 1 / (r * (1 - r))
        return (position - y).sum() + position / 100 - 2 * (factor * (p[0] - r) * p[0] * (y - position)).sum()

    posterior = jg.Posterior(location_loss, jg.priors.Normal(0.0, 10.0), as_data(y))
    size = 200 if posterior.rows.is_stream else None
    fit = jg.fit_ensemble(key, posterior, jnp.zeros(1), num_members=2, objective="pac2_tight", batch_size=size)
    wanted = optimize.brentq(slope, 0.05, 5)
    np.testing.assert_allclose(np.sort(fit.thetas[:, 0]), [-wanted, wanted], rtol=1e-2)


def test_vi_widens_only_where_the_model_is_wrong(key):
    def fitted(scale):
        posterior = jg.Posterior(location_loss, jg.priors.Normal(0.0, 10.0), rows(scale))
        return jg.fit_vi(key, posterior, jnp.zeros(1), objective="pac2_tight", num_draws=32)

    right, wrong = fitted(1.0), fitted(3.0)
    assert right.scale < 0.25 < 1 < wrong.scale
    bayes = location_loss([0.0], rows(3.0)).mean()
    assert jg.model_average_loss(location_loss, wrong.sample(key, 500), rows(3.0)) < bayes - 2


def test_one_member_has_no_diversity(key):
    posterior = jg.Posterior(location_loss, jg.priors.Flat(), rows(1.0))
    with pytest.raises(jg.InputError, match="at least 2"):
        jg.fit_ensemble(key, posterior, jnp.zeros(1), num_members=1, objective="pac2")
