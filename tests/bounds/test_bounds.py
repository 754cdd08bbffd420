import finite
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from finite import CHANCES, DATASETS, EMPIRICAL, LOSSES, RISK, WEIGHTS, N
from problems import Conjugate, approx, logistic_loss
from scipy import integrate, stats

import jgprior as jg
from jgprior import bounds
from jgprior.models.simulators import Draw


@pytest.mark.parametrize("lam", [0.3, 2.0])
@pytest.mark.parametrize("strength", [0, 2, N], ids=["base", "weak tilt", "π_J"])
def test_every_inequality_holds_exactly_on_the_finite_model(x64, key, lam, strength):
    simulator, weights, delta = finite.simulator(), finite.tilted(WEIGHTS, lam, strength), 0.2
    gap = simulator.gap(finite.loss, lam)
    prior = jg.priors.Tilted(finite.prior(), gap, strength)
    assert bounds.overfitting_term(key, prior, gap, N).value == approx(finite.overfitting(weights, lam), abs=1e-12)

    first = bounds.prior_deviation_bound(key, finite.loss, prior, simulator, N, lam, delta=delta)
    assert first.kind == "bound"
    assert first.value == approx((finite.overfitting(weights, lam) - np.log(delta)) / (lam * N))
    assert CHANCES @ (float(first.value) < RISK - EMPIRICAL) @ weights <= delta

    distinct, which = np.unique(np.sort(DATASETS), axis=0, return_inverse=True)
    posteriors = [
        jg.Posterior(finite.loss, prior, Draw.tree_unflatten(simulator.source, [rows]), lam) for rows in distinct
    ]
    marginals = np.array([jg.log_marginal(key, posterior).value for posterior in posteriors])[which]
    np.testing.assert_allclose(marginals, finite.log_marginals(weights, lam), atol=1e-12)
    found = [bounds.high_probability_bound(key, posterior, simulator, delta=delta) for posterior in posteriors]
    values, true = np.array([bound.value for bound in found])[which], finite.true_losses(weights, lam)
    assert {bound.kind for bound in found} == {"bound"}
    assert ("one_run" in found[0].terms) == (strength == N)
    np.testing.assert_allclose(values, (finite.overfitting(weights, lam) - marginals - np.log(delta)) / (lam * N))
    assert CHANCES @ (true > values) <= delta
    assert CHANCES @ true <= finite.expectation_bound(weights, lam)

    expected = bounds.expectation_bound(key, finite.loss, prior, simulator, N, lam, num_datasets=2000)
    assert expected.value == approx(finite.expectation_bound(weights, lam), abs=4 * float(expected.stderr))
    assert expected.true_losses.mean() == approx(CHANCES @ true, abs=0.01)


def test_the_bound_for_one_theta_holds_and_its_best_lam_is_best(x64):
    for theta, deviations in zip(LOSSES, (RISK - EMPIRICAL).T, strict=True):
        values = [
            float(bounds.deviation_bound(finite.loss, theta, finite.simulator(), N, lam, delta=0.2).value)
            for lam in (None, 0.1, 1, 10)
        ]
        assert values[0] <= min(values[1:])
        assert CHANCES @ (deviations > values[0] + 1e-12) <= 0.2


def test_annealing_matches_the_finite_model(key):
    prior, gap = jg.priors.Normal(jnp.zeros(()), 1.0), finite.simulator().gap(finite.binned_loss, 1.0)
    term = bounds.overfitting_term(key, prior, gap, N)
    marginal = jg.log_marginal(key, jg.Posterior(finite.binned_loss, prior, (DATASETS[100],)))
    assert term.value == approx(finite.overfitting(WEIGHTS, 1.0), abs=3 * float(term.stderr))
    assert marginal.value == approx(finite.log_marginals(WEIGHTS, 1.0)[100], abs=3 * float(marginal.stderr))


class TestLinearGaussian:
    """With n = 20, λ = 0.5 and ‖Σ‖ = 2, R is finite only for a prior variance under 1/20."""

    covariance = 1 / 3 * np.ones((3, 3)) + np.eye(3)
    model = jg.models.LinearGaussian(3, noise_scale=1.0, intercept=False)

    def term(self, key, variance, tilt=0):
        gap = jg.models.LinearGaussianSimulator(np.zeros(3), self.covariance).gap(self.model.loss, 0.5)
        base = jg.priors.Normal(self.model.init(), variance**0.5)
        return bounds.overfitting_term(key, jg.priors.Tilted(base, gap, tilt) if tilt else base, gap, 20)

    @pytest.mark.parametrize("share", [0.2, 0.95])
    def test_finite_side(self, key, share):
        # (1 + a)^(−n/2) is a Gamma mixture of exp(−t·a), and E exp(c·v) is a product over Σ's eigenvalues.
        moment = lambda c: np.exp(c) * np.prod(1 - 2 * c * share / 20 * np.array([2, 1, 1])) ** -0.5
        wanted = np.log(integrate.quad(lambda t: stats.gamma.pdf(t, 10) * moment(0.5 * (10 - t)), 0, 200)[0])
        term = self.term(key, share / 20)
        assert term.reason is None
        assert term.value == approx(wanted, abs=max(3 * float(term.stderr), 0.01))

    @pytest.mark.parametrize("share", [1.0, 1.02, 100])
    def test_infinite_side(self, key, share):
        term = self.term(key, share / 20)
        assert term.value == np.inf
        assert "diverges" in term.reason

    def test_a_full_tilt_makes_it_finite_and_a_weak_one_does_not(self, key):
        assert np.isfinite(self.term(key, 1.0, tilt=20).value)
        assert self.term(key, 1.0, tilt=15).value == np.inf

    def test_a_learned_noise_scale_diverges(self, key):
        model = jg.models.LinearGaussian(3)
        gap = jg.models.LinearGaussianSimulator(np.zeros(3), self.covariance).gap(model.loss, 0.01)
        assert bounds.overfitting_term(key, jg.priors.Normal(model.init(), 0.1), gap, 20).value == np.inf


def test_kinds_follow_from_how_the_bound_was_built(key):
    simulator, other = finite.simulator(), jg.models.FiniteSimulator((np.arange(3),), [0.2, 0.3, 0.5])
    data = simulator.sample(key, N)
    kind = lambda data, reference, **keywords: (
        bounds.high_probability_bound(
            key, jg.Posterior.with_jensen_gap(finite.loss, finite.prior(), data, reference), **keywords
        ).kind
    )
    assert kind(data, simulator) == "bound"
    assert kind(tuple(data), simulator) == kind(other.sample(key, N), simulator) == "estimate"
    assert kind((np.zeros(N, int),), (np.array([0, 1, 2] * 3),)) == "estimate"
    assert kind(data, data) == kind(data, simulator, saw_data=True) == "objective"
    annealed = jg.Posterior(finite.binned_loss, jg.priors.Normal(jnp.zeros(()), 1.0), data)
    assert bounds.high_probability_bound(key, annealed, simulator).kind == "estimate"


def test_the_one_run_form_needs_the_posteriors_own_lam_and_a_grid_is_paid_for(key):
    simulator = finite.simulator()
    prior = jg.priors.Tilted(finite.prior(), simulator.gap(finite.loss, 0.5), N)
    posterior = jg.Posterior(finite.loss, prior, simulator.sample(key, N), 2.0)
    with pytest.raises(jg.InputError, match="reference"):
        bounds.high_probability_bound(key, posterior)
    once, picked = (bounds.high_probability_bound(key, posterior, simulator, choices=k) for k in (1, 8))
    assert once.terms["overfitting"] * 2 * N == approx(finite.overfitting(finite.tilted(WEIGHTS, 0.5), 2.0), rel=1e-4)
    assert picked.value - once.value == approx(np.log(8) / (2 * N), rel=1e-4)


def test_the_variational_form_is_tight_at_the_posterior(key):
    problem = Conjugate()
    mean, covariance = problem.moments(0.5)
    nothing = bounds.overfitting_term(key, finite.prior(), lambda theta: 0 * theta[0], 200)

    def value(loc):
        q = jg.priors.MultivariateNormal(loc, precision=np.linalg.inv(covariance))
        return bounds.variational_bound(key, q, posterior, nothing, num_samples=4000).value

    posterior = problem.posterior(0.5)
    assert value(mean) == approx((np.log(20) - problem.log_marginal(0.5)) / 100, abs=1e-3)
    np.testing.assert_allclose(
        jax.jit(jax.grad(value))(mean + 1), np.linalg.solve(covariance, np.ones(3)) / 100, rtol=0.01
    )


@pytest.mark.long
def test_the_variational_form_of_a_jensen_gap_prior_lies_above_the_annealed_bound(key):
    simulator, base = jg.models.logistic_simulator(key, [1.5, -1.0], support=64), jg.priors.Normal(jnp.zeros(2), 1.0)
    posterior = jg.Posterior.with_jensen_gap(logistic_loss, base, simulator.sample(key, 50), simulator, 0.5)
    q = jg.fit_laplace(posterior, jnp.zeros(2)).distribution
    variational = jax.jit(lambda q: bounds.variational_bound(key, q, posterior, num_samples=2000))(q)
    assert variational.kind == "bound"
    assert -0.004 < variational.value - bounds.high_probability_bound(key, posterior).value < 0.01
    with pytest.raises(jg.InputError, match="strength exactly n"):
        bounds.variational_bound(
            key, q, jg.Posterior.with_jensen_gap(logistic_loss, base, posterior.data, simulator, strength=10)
        )
