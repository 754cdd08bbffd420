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

mpmath.mp.dps = 60
rng = np.random.default_rng(0)
SHAPES = {
    "exponential": rng.exponential(size=200),
    "heavy": rng.lognormal(0, 2, size=200),
    "one low outlier": np.r_[0.0, 50 + 0.01 * rng.normal(size=199)],
    "narrow": 1e-2 * rng.normal(size=200),
}
value_and_grad = jax.jit(jax.value_and_grad(jg.jensen_gap, argnums=(0, 1)))


def exact(losses, lam):
    """J, ∂J/∂ℓ, ∂J/∂λ and ∂²J/∂λ² in 60 digits."""
    losses, lam, n = [mpmath.mpf(float(x)) for x in losses], mpmath.mpf(float(lam)), len(losses)
    mean = sum(losses) / n
    centred = [mean - x for x in losses]
    terms = [mpmath.exp(lam * d) for d in centred]
    tilted = [t / total for total in [sum(terms)] for t in terms]
    slope = mpmath.fdot(tilted, centred)
    curvature = mpmath.fdot(tilted, [(d - slope) ** 2 for d in centred])
    gradient = np.array([float(lam * (mpmath.mpf(1) / n - p)) for p in tilted])
    return float(mpmath.log(sum(terms) / n)), gradient, float(slope), float(curvature)


@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("shape", SHAPES)
def test_float32_matches_mpmath(shape, offset):
    losses = np.float32(SHAPES[shape] + offset)
    for lam in np.float32(np.logspace(-6, 4, 31)):
        value, gradient, slope, _ = exact(losses, lam)
        found, (found_gradient, found_slope) = value_and_grad(losses, lam)
        assert found.dtype == jnp.float32
        assert found == approx(value, rel=1e-5, abs=0)
        assert np.linalg.norm(found_gradient - gradient) <= 1e-5 * np.linalg.norm(gradient)
        assert found_slope == approx(slope, rel=1e-5, abs=0)


@pytest.mark.parametrize("lam", [1e-6, 0.3, 5.0, 100.0])
def test_float64_and_second_derivatives(x64, lam):
    losses = SHAPES["exponential"][:12]
    value, _, _, curvature = exact(losses, lam)
    tilted = special.softmax(-lam * losses)
    assert jg.jensen_gap(losses, lam) == approx(value, rel=1e-12, abs=0)
    assert jax.jit(jax.hessian(jg.jensen_gap, 1))(losses, lam) == approx(curvature, rel=1e-8)
    hessian = jax.jit(jax.hessian(jg.jensen_gap))(losses, lam)
    np.testing.assert_allclose(hessian / lam**2, np.diag(tilted) - np.outer(tilted, tilted), atol=1e-9)


@pytest.mark.parametrize("lam", [0.5, 50.0])
def test_derivatives_in_weights_match_the_plain_formula(x64, lam):
    losses, weights = SHAPES["exponential"][:6], np.array([1.0, 2, 0, 3, 1, 0.5])
    losses = np.r_[losses[:2], 1.0, losses[3:]]
    plain = lambda l, w: lam * (w @ l) / w.sum() + jnp.log(w @ jnp.exp(-lam * l) / w.sum())
    ours = lambda l, w: jg.jensen_gap(l, lam, weights=w)
    for found, wanted in zip(*(jax.grad(f, (0, 1))(losses, weights) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("lam", [0.0, 1e-30, 1e-15, 1e-8])
def test_gap_per_lam_is_finite_towards_zero(lam):
    losses = jnp.asarray(SHAPES["exponential"])
    value, (gradient, slope) = jax.value_and_grad(lambda l, t: jg.jensen_gap(l, t, per_lam=True), (0, 1))(losses, lam)
    assert value == approx(lam * losses.var() / 2, rel=1e-4, abs=0)
    assert slope == approx(losses.var() / 2, rel=1e-4)
    assert np.isfinite(gradient).all()
    if lam:
        assert np.isfinite(jax.grad(lambda l: jg.jensen_gap(l, lam) / lam)(losses)).all()


@given(
    st.lists(st.floats(-1e4, 1e4, width=32), min_size=5, max_size=5),
    st.floats(1e-6, 1e3),
)
def test_gap_is_non_negative_and_convex_in_lam(losses, lam):
    half, whole = jg.jensen_gap(np.float32(losses), np.float32([lam / 2, lam]))
    assert 0 <= half <= whole / 2 * (1 + 1e-5) + 1e-30


def test_constant_losses_have_no_gap():
    assert jg.jensen_gap(jnp.full(7, 1000.1), 1e4) == 0


STATISTICS = {
    "gap": lambda losses, **keywords: jg.jensen_gap(losses, 0.7, **keywords),
    "variance": jg.loss_variance,
    "rate": lambda losses, **keywords: jg.rate_function(losses, 0.2, **keywords),
    "inverse rate": lambda losses, **keywords: jg.inverse_rate(losses, 0.05, **keywords),
}


@pytest.mark.parametrize("statistic", STATISTICS.values(), ids=STATISTICS)
class TestEveryStatistic:
    def test_masked_entries_reach_nothing(self, statistic):
        clean, dirty = jnp.array([0.3, 1.0, 2.5]), jnp.array([0.3, 1.0, 2.5, jnp.nan, jnp.inf, -jnp.inf])
        masked = jax.jit(jax.value_and_grad(lambda l, where: statistic(l, where=where)))
        value, gradient = masked(dirty, jnp.arange(6) < 3)
        wanted, wanted_gradient = jax.jit(jax.value_and_grad(statistic))(clean)
        assert value == approx(wanted, rel=1e-5)
        np.testing.assert_allclose(gradient, np.r_[wanted_gradient, 0, 0, 0], atol=1e-6)
        assert np.isnan(masked(dirty, jnp.arange(6) < 4)[0])
        assert not masked(dirty, jnp.zeros(6, bool))[1].any()

    def test_weights_repeat_examples_along_any_axis(self, statistic):
        losses, counts = SHAPES["exponential"][:8].reshape(4, 2), np.array([2, 0, 1, 3])
        wanted = statistic(np.repeat(losses, counts, axis=0).T)
        np.testing.assert_allclose(statistic(losses, axis=0, weights=counts), wanted, rtol=1e-4)

    @pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
    def test_half_precision_accumulates_in_float32(self, statistic, dtype):
        losses = jnp.asarray(np.tile(SHAPES["exponential"], 20), dtype)
        assert statistic(losses).dtype == jnp.float32
        assert statistic(losses) == statistic(losses.astype(jnp.float32))

    def test_bad_arguments_are_named(self, statistic):
        with pytest.raises(jg.InputError, match=r"`weights` has shape \(3, 1\)"):
            statistic(jnp.ones(3), weights=jnp.ones((3, 1)))
        with pytest.raises(jg.InputError, match="at least 0"):
            statistic(jnp.ones(3), weights=-jnp.ones(3))


def test_variance_survives_a_large_offset():
    losses = np.float32(SHAPES["narrow"] + 1e3)
    assert jg.loss_variance(losses) == approx(np.float64(losses).var(), rel=1e-5)


def test_rates_of_bernoulli_losses_are_kl_divergences():
    losses, a = jnp.repeat(jnp.array([0.0, 1.0]), np.array([7, 3])) + 100, np.array([1e-3, 0.1, 0.25, 0.2999])
    kl = special.rel_entr(0.3 - a, 0.3) + special.rel_entr(0.7 + a, 0.7)
    np.testing.assert_allclose(jg.rate_function(losses, a), kl, rtol=1e-4)
    np.testing.assert_allclose(jg.inverse_rate(losses, kl), a, rtol=1e-4)
    np.testing.assert_allclose(
        jg.rate_function(losses, jnp.array([-1, 0, 0.3, 0.31])), [0, 0, -np.log(0.7), np.inf], rtol=1e-5
    )
    np.testing.assert_allclose(
        jg.inverse_rate(losses, jnp.array([0, -np.log(0.7), 9, np.inf])), [0, 0.3, 0.3, 0.3], rtol=1e-5
    )


def test_rate_derivatives(x64):
    losses, a = np.repeat([0.0, 1.0], [7, 3]), 0.1
    rate = lambda a: jg.rate_function(losses, a)
    assert jax.grad(rate)(a) == approx(np.log(0.3 / 0.2) + np.log(0.8 / 0.7))
    assert jax.hessian(rate)(a) == approx(1 / 0.2 + 1 / 0.8)


def test_inverse_rate_is_the_bound_at_its_best_lam():
    losses = SHAPES["heavy"]
    bound = lambda t: (special.logsumexp(np.exp(t) * (losses.mean() - losses), b=1 / 200) + 0.02) / np.exp(t)
    assert jg.inverse_rate(losses, 0.02) == approx(optimize.minimize_scalar(bound).fun, rel=1e-5)
