"""A model with four θ and three outcomes, with every data set of five rows enumerated in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jgprior as jg

N = 5
TRUTH = np.array([0.6, 0.3, 0.1])
LOSSES = -np.log([[1 / 3, 1 / 3, 1 / 3], [0.55, 0.3, 0.15], [0.2, 0.5, 0.3], [0.9, 0.08, 0.02]])
WEIGHTS = np.array([0.3, 0.2, 0.3, 0.2])
DATASETS = np.array(list(itertools.product(range(3), repeat=N)))
CHANCES = TRUTH[DATASETS].prod(1)
RISK, EMPIRICAL = LOSSES @ TRUTH, LOSSES[:, DATASETS].mean(-1).T


def overfitting(weights, lam):
    """From its definition, over θ and data sets: no Jensen gap is involved."""
    return np.log(CHANCES @ np.exp(lam * N * (RISK - EMPIRICAL)) @ weights)


def log_marginals(weights, lam):
    return np.log(np.exp(-lam * N * EMPIRICAL) @ weights)


def posteriors(weights, lam):
    return special.softmax(np.log(weights) - lam * N * EMPIRICAL, axis=1)


def true_losses(weights, lam):
    return -np.log(posteriors(weights, lam) @ np.exp(-LOSSES)) @ TRUTH


def expectation_bound(weights, lam):
    return (overfitting(weights, lam) - CHANCES @ log_marginals(weights, lam)) / (lam * N)


def tilted(weights, lam, strength=N):
    gaps = np.log(np.exp(lam * (RISK[:, None] - LOSSES)) @ TRUTH)
    return special.softmax(np.log(weights) - strength * gaps)


def loss(theta, batch):
    return theta[batch[0]]


def simulator():
    return jg.models.FiniteSimulator((np.arange(3),), TRUTH)


def prior(weights=WEIGHTS):
    return jg.priors.Discrete(LOSSES, weights)


def binned_loss(theta, batch):
    """The same model on the real line: under N(0, 1), the four bins have the prior's weights."""
    # A copy, because JAX 0.12 would hand this array's float32 form to later float64 tests.
    table = jnp.asarray(LOSSES.copy())
    return table[jnp.sum(jax.lax.stop_gradient(theta) > stats.norm.ppf(np.cumsum(WEIGHTS)[:-1])), batch[0]]
