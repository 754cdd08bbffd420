"""One new group under a curve's prior. Draws of the prior are tempered to the posterior, so it need not be Gaussian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.errors import FitError
from jgprior.grouped import curved
from jgprior.grouped.rows import Table
from jgprior.inference.linear import LinearRows, coefficient_places, count_own, own_parameters
from jgprior.inference.tempering import Particles, even_draws, temper
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.gaussians import Gaussians

_PARTICLES, _DRAWS, _PATIENCE = 512, 2048, 16


class Draws(NamedTuple):
    thetas: Float[Any, "draws d"]
    converged: bool


def _losses(likelihood: Likelihood, curve: Curve, thetas: Any, x: Any, y: Any, column: Any, weights: Any) -> Any:
    def loss(theta: Any) -> Any:
        own = own_parameters(likelihood, theta[1 : 1 + count_own(likelihood)[1]])
        outputs = curve(theta[coefficient_places(likelihood, len(theta)).ravel()], x)
        return jnp.sum(weights * likelihood.loss(own, outputs, y, column))

    return jax.vmap(jax.value_and_grad(loss))(thetas)


_compiled = quick_jit(_losses, jax.jit, SHORT_AXES)


def update(likelihood: Likelihood, curve: Curve, prior: Gaussians, rows: LinearRows, rng: np.random.Generator) -> Draws:
    """Every row must have weight."""
    count = len(rows.y)
    x, *others = (leaf[0] for leaf in curved.as_tiles(Table(*rows[:4], np.zeros(count, int)))[:4])
    x[count:] = x[count - 1]
    thetas = lambda z, labels: prior.means[labels] + np.einsum("pij,pj->pi", prior.roots[labels], z)

    def target(z: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, slopes = map(np.asarray, _compiled(likelihood, curve, thetas(z, labels), x, *others))
        return losses + np.sum(z**2, axis=1) / 2, z + np.einsum("pij,pi->pj", prior.roots[labels], slopes)

    labels = np.searchsorted(np.cumsum(prior.weights), (np.arange(_PARTICLES) + 0.5) / _PARTICLES)
    particles = Particles.at(target, even_draws(_PARTICLES, prior.means.shape[1], rng), labels)
    if np.isinf(particles.excess).all():
        raise FitError("The curve is NaN or infinite on these rows, for every draw of the prior. Look for wild values.")
    sample = temper(target, particles, rng, _DRAWS, _PATIENCE)
    return Draws(thetas(sample.z, sample.labels), sample.has_settled)
