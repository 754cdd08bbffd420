import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import Conjugate, TiltedLogistic, approx, logistic_loss
from scipy import special

import jgprior as jg


def assert_within_three_errors(result, wanted):
    assert result.stderr < 0.2
    assert abs(result.value - wanted) <= 3 * result.stderr


@pytest.mark.optimised
@pytest.mark.parametrize("lam", [0, 0.5, 1, 4])
def test_gaussian_closed_form(key, lam):
    problem = Conjugate()
    wanted = problem.log_marginal(lam) if lam else 0
    result = jg.log_marginal(key, problem.posterior(lam), approximations=True)
    assert_within_three_errors(result, wanted)
    assert result.laplace == approx(wanted, abs=2e-3)
    assert result.elbo == approx(wanted, abs=0.03)


@pytest.mark.long
@pytest.mark.optimised
def test_the_standard_error_is_calibrated(key):
    problem = Conjugate()
    results = [jg.log_marginal(each, problem.posterior()) for each in jax.random.split(key, 30)]
    z = np.array([(result.value - problem.log_marginal()) / result.stderr for result in results])
    assert abs(z.mean()) < 0.6
    assert 0.6 < z.std() < 1.6


class LogGamma:
    """The logarithm of a Gamma(1/2, 1) rate: strongly skewed."""

    def log_prob(self, theta):
        return 0.5 * theta - jnp.exp(theta) - special.gammaln(0.5)

    def sample(self, key, num_samples):
        return jax.random.loggamma(key, 0.5, (num_samples,))


def test_skewed_closed_form(key):
    counts = np.array([0, 0, 1, 0, 0, 0, 0, 0])
    posterior = jg.Posterior(lambda theta, y: jnp.exp(theta) - y * theta, LogGamma(), counts)
    assert_within_three_errors(
        jg.log_marginal(key, posterior), special.gammaln(1.5) - special.gammaln(0.5) - 1.5 * np.log(9)
    )


@pytest.mark.long
@pytest.mark.optimised
def test_a_tilted_prior_is_normalised(key):
    problem = TiltedLogistic()
    assert_within_three_errors(jg.log_marginal(key, problem.posterior()), problem.log_marginal)


def test_annealing_from_a_start_corrects_that_start(key):
    problem, start = Conjugate(), jg.priors.Normal(jnp.array([1.0, -0.5, 2.0]), 0.5)
    assert_within_three_errors(jg.log_marginal(key, problem.posterior(), start=start), problem.log_marginal())


@pytest.mark.long
@pytest.mark.optimised
def test_ionosphere_evidence(public_data, key):
    table = np.loadtxt(public_data / "ionosphere" / "ionosphere.data", delimiter=",", dtype=str)
    x = table[:, :-1].astype(float)
    x = np.column_stack([(x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1), np.ones(len(x))])
    posterior = jg.Posterior(logistic_loss, jg.priors.Normal(jnp.zeros(35), 1.0), (x, 1 * (table[:, -1] == "g")))
    assert jg.log_marginal(key, posterior).value == approx(-111.62, abs=0.3)


def test_improper_priors_are_refused_and_short_runs_warn(key):
    problem = Conjugate()
    with pytest.raises(jg.InputError, match="improper"):
        jg.log_marginal(key, jg.Posterior(logistic_loss, jg.priors.Tilted(jg.priors.Flat(), jnp.sum, 1), problem.data))
    with pytest.warns(jg.FitWarning, match="did not finish"):
        assert np.isnan(jg.log_marginal(key, problem.posterior(), effort=jg.Annealing(max_stages=2)).value)


def test_it_chooses_a_strength_but_never_a_lam(key):
    problem = Conjugate()
    with_precision = lambda strength: jg.Posterior(
        problem.posterior().loss_fn, jg.priors.Normal(jnp.zeros(3), strength**-0.5), problem.data
    )
    # The weights have a mean square of 1.75.
    assert jg.select_by_marginal(key, with_precision, [0.001, 0.5, 50]).strength == 0.5
    with pytest.raises(jg.InputError, match="across λ"):
        jg.select_by_marginal(key, problem.posterior, [0.5, 1])
