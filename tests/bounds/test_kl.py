import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from problems import approx
from scipy import stats

import jgprior as jg
from jgprior.bounds import gaussian_kl, holdout_bound, kl_inverse, pac_bayes_kl

mpmath.mp.dps = 60


def exact_inverse(q, budget):
    low, high, q = mpmath.mpf(q), mpmath.mpf(1), mpmath.mpf(q)
    for _ in range(150):
        p = (low + high) / 2
        if p in (q, 1):
            break
        kl = (q * mpmath.log(q / p) if q else 0) + (1 - q) * mpmath.log((1 - q) / (1 - p))
        low, high = (p, high) if kl <= budget else (low, p)
    return low


@pytest.mark.parametrize("double", [False, True])
def test_the_inverse_is_never_below_mpmath_and_barely_above(double):
    rng = np.random.default_rng(0)
    edges = [(q, c) for q in (0, 1e-9, 0.1, 0.5, 0.999999, 1) for c in (0, 1e-12, 1e-6, 1e-3, 1, 20, 1e6)]
    cases = np.array([*edges, *zip(rng.random(100) ** 4, 10 ** rng.uniform(-8, 1, 100), strict=True)])
    with jax.enable_x64(double):
        found = np.asarray(kl_inverse(*cases.T), float)
    for (q, budget), value in zip(cases, found, strict=True):
        wanted = exact_inverse(q, budget)
        assert wanted <= value <= min(1, wanted * (1 + (1e-13 if double else 2e-5)) + 1e-25), (q, budget)


def test_derivatives_match_differences_and_stay_finite(x64):
    gradient = jax.grad(kl_inverse, (0, 1))
    differences = [
        (exact_inverse(0.1 + a, 0.05 + b) - exact_inverse(0.1 - a, 0.05 - b)) / 2e-6 for a, b in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(gradient(0.1, 0.05), np.array(differences, float), rtol=1e-6)
    assert np.isfinite([gradient(q, c) for q in (0.0, 0.3, 1.0) for c in (0.0, 0.1, 1e6)]).all()


def test_pac_bayes_kl_has_its_closed_form_at_zero_risk_and_pays_for_choices():
    assert pac_bayes_kl(0.0, 3.0, 400, 0.05, choices=7) == approx(
        1 - np.exp(-(3 + np.log(7 * 40 / 0.05)) / 400), rel=1e-4
    )
    assert pac_bayes_kl(0.2, np.inf, 400, 0.05) == 1


@pytest.mark.parametrize(
    "arguments", [(1.1, 1, 9, 0.05), (0.1, -1, 9, 0.05), (0.1, 1, 0, 0.05), (0.1, 1, 9, 1), (np.nan, 1, 9, 0.05)]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(jg.InputError):
        pac_bayes_kl(*arguments)


def test_the_holdout_bound_is_the_binomial_tail():
    assert stats.binom.cdf(12, 100, holdout_bound(12, 100, 0.05)) == approx(0.05)


def test_gaussian_kl_matches_the_textbook_formula():
    precision, loc, scale = np.array([[2.0, 0.8], [0.8, 1.0]]), np.array([1.0, -1.0]), np.array([0.5, 2.0])
    full, diagonal = jg.priors.MultivariateNormal(jnp.zeros(2), precision=precision), jg.priors.Normal(loc, scale)
    formula = lambda s0, s1: (
        (
            np.trace(np.linalg.solve(s1, s0))
            + loc @ np.linalg.solve(s1, loc)
            - 2
            + np.log(np.linalg.det(s1) / np.linalg.det(s0))
        )
        / 2
    )
    assert gaussian_kl(diagonal, full) == approx(formula(np.diag(scale**2), np.linalg.inv(precision)), rel=1e-5)
    assert gaussian_kl(full, diagonal) == approx(formula(np.linalg.inv(precision), np.diag(scale**2)), rel=1e-5)
