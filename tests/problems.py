"""Small problems whose answers are known independently of the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jgprior as jg


def approx(wanted, **tolerances):
    """`pytest.approx` for a JAX scalar too."""
    return pytest.approx(float(wanted), **tolerances)


def squared_loss(theta, batch):
    x, y = batch
    return 0.5 * (y - x @ theta) ** 2 + 0.5 * np.log(2 * np.pi)


def logistic_loss(theta, batch):
    x, y = batch
    return jax.nn.softplus((1 - 2 * y) * (x @ theta))


class Conjugate:
    """Linear-Gaussian regression on a strongly correlated design, under N(loc, 2²)."""

    def __init__(self, n=200):
        rng = np.random.default_rng(0)
        self.x = rng.multivariate_normal(np.zeros(3), 0.1 * np.eye(3) + 0.9, n) * [1, 3, 0.5]
        self.y = self.x @ [1.0, -0.5, 2.0] + rng.normal(size=n)
        self.loc = np.array([0.5, 0.0, -0.5])
        self.data = (self.x, self.y)

    def posterior(self, lam=1.0, data=None, **keywords):
        prior = jg.priors.Normal(self.loc, 2.0)
        return jg.Posterior(squared_loss, prior, self.data if data is None else data, lam, **keywords)

    def moments(self, lam=1.0):
        covariance = np.linalg.inv(np.eye(3) / 4 + lam * self.x.T @ self.x)
        return covariance @ (self.loc / 4 + lam * self.x.T @ self.y), covariance

    def log_marginal(self, lam=1.0):
        n = len(self.y)
        evidence = stats.multivariate_normal(self.x @ self.loc, 4 * self.x @ self.x.T + np.eye(n) / lam)
        return evidence.logpdf(self.y) + n / 2 * np.log(2 * np.pi / lam) - lam * n / 2 * np.log(2 * np.pi)

    def check(self, lam, mean, covariance=None, *, mean_error=0.12, covariance_error=0.15):
        """Compare in whitened coordinates, so that the narrow directions count."""
        true_mean, true_covariance = self.moments(lam)
        whiten = np.linalg.inv(np.linalg.cholesky(true_covariance))
        np.testing.assert_allclose(whiten @ (mean - true_mean), 0, atol=mean_error)
        if covariance is not None:
            np.testing.assert_allclose(whiten @ covariance @ whiten.T, np.eye(3), atol=covariance_error)


def logistic_rows(seed, n, weight=(1.5, -1.0)):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, len(weight)))
    return x, (rng.random(n) < special.expit(x @ weight)).astype(int)


class TiltedLogistic:
    """A two-parameter π_J posterior, integrated on a grid with NumPy."""

    def __init__(self):
        self.data, self.reference = logistic_rows(0, 60), logistic_rows(1, 400)
        axis = np.linspace(-4, 4, 161)
        self.grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
        losses = lambda rows: np.logaddexp(0, (1 - 2 * rows[1]) * (self.grid @ rows[0].T))
        reference = losses(self.reference)
        gap = reference.mean(1) + np.log(np.exp(-reference).mean(1))
        log_prior = stats.norm.logpdf(self.grid).sum(1) - 60 * gap
        log_density = log_prior - losses(self.data).sum(1)
        shares = special.softmax(log_density)
        self.mean = shares @ self.grid
        self.sd = np.sqrt(shares @ (self.grid - self.mean) ** 2)
        self.mode = self.grid[log_density.argmax()]
        self.log_marginal = special.logsumexp(log_density) - special.logsumexp(log_prior)

    def posterior(self, wrap=lambda rows: rows):
        base = jg.priors.Normal(jnp.zeros(2), 1.0)
        return jg.Posterior.with_jensen_gap(logistic_loss, base, wrap(self.data), wrap(self.reference))


def as_stream(batch, size=37):
    n = len(batch[0])
    return jg.Stream([tuple(leaf[i : i + size] for leaf in batch) for i in range(0, n, size)], n)
