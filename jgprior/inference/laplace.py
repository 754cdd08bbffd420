"""The Gaussian that matches the posterior's curvature at its mode."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.derivatives import frozen, with_derivative
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import count_parameters, flatten, ravel, unflatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference import implicit
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.geometry import Geometry, dense_geometry, diagonal_curvature, diagonal_geometry, with_base
from jgprior.inference.map import MAP, run
from jgprior.inference.method import Fit, Method
from jgprior.inference.posterior import Posterior
from jgprior.priors import MultivariateNormal, Normal

MAX_FULL_COVARIANCE = 10_000


def check_dense(init: Theta, remedy: str) -> None:
    size = count_parameters(init)
    if size > MAX_FULL_COVARIANCE:
        raise InputError(f"A full covariance is limited to {MAX_FULL_COVARIANCE} parameters, not {size}. Use {remedy}.")


def as_prior(gaussian: Gaussian, like: Theta) -> MultivariateNormal | Normal:
    unravel, root = ravel(like)[1], gaussian.root
    loc = unravel(gaussian.centre)
    return MultivariateNormal.from_scale(loc, root) if root.ndim == 2 else Normal(loc, unravel(root))


class GaussianFit(Fit):
    """θ = mean + scale·noise."""

    theta: Theta
    """The mean."""
    scale: Float[Array, "..."]
    """A square root of the covariance of the flattened θ: a matrix, or the vector of a diagonal one."""
    converged: Array

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(flatten(self.theta), self.scale)

    @property
    def covariance(self) -> Float[Array, "d d"]:
        return self.gaussian.covariance

    @property
    def distribution(self) -> MultivariateNormal | Normal:
        """The fit as a prior, for the next data set."""
        return as_prior(self.gaussian, self.theta)

    def sample(self, key: Key, num_samples: int) -> Thetas:
        check_counts(num_samples=num_samples)
        return unflatten_samples(self.gaussian.sample(key, num_samples), self.theta)

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.sample(key, num_samples)


class LaplaceFit(GaussianFit):
    log_marginal: Scalar
    """Laplace's value of ln ∫ exp(log_density). A tilted prior's normaliser is not divided out."""
    positive_definite: Array

    def failure(self) -> str | None:
        if not jnp.isfinite(self.log_marginal) and not self.converged:
            return "The Laplace fit failed: the log density is NaN or infinite. Check the data and `init`."
        if not self.positive_definite:
            return (
                "The Hessian is not positive definite where the optimiser stopped, so no Gaussian fits there. "
                "That point is a saddle or lies on a ridge: start from another `init`, narrow the prior, use "
                "float64, or use VI or NUTS."
            )
        return None

    def problems(self) -> list[str]:
        advice = "Standardise the features or use float64. A loss or prior with kinks needs VI or NUTS."
        return [] if self.converged else [f"The Laplace fit is centred on a mode that did not converge. {advice}"]

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged}


class Laplace(Method):
    """The Gaussian at the mode; see `fit_laplace`."""

    diagonal: bool = eqx.field(static=True, default=False)
    max_steps: int = eqx.field(static=True, default=MAP.max_steps)
    batch_size = None

    @property
    def total_steps(self) -> int:
        return 0

    def start(self, key: Key, energy: Energy) -> Geometry:
        if not self.diagonal:
            check_dense(energy.like, "diagonal=True")
        return (diagonal_geometry if self.diagonal else dense_geometry)(key, energy, self.max_steps)

    def advance(self, energy: Energy, state: Any, begin: Any, end: Any, block: Minibatch | None = None) -> Any:
        return state

    @precise_jit
    def finish(self, energy: Energy, state: Geometry) -> LaplaceFit:
        scale = jnp.where(state.positive_definite, state.root, jnp.nan)
        log_marginal = state.log_volume - state.value
        return LaplaceFit(energy.theta(state.centre), scale, state.converged, log_marginal, state.positive_definite)

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> LaplaceFit:
        fit = frozen(solve)
        z, is_good = flatten(fit.theta), fit.converged & fit.positive_definite
        result = z, fit.scale, fit.log_marginal
        if self.diagonal:
            extras = is_good, energy.posterior.has_one_mode, eqx.Partial(diagonal_curvature, key)
            result = with_derivative(result, implicit.diagonal_laplace, eqx.Partial(with_base, energy), z, *extras)
        else:
            result = with_derivative(result, implicit.laplace, energy, z, is_good)
        z, scale, log_marginal = result
        return LaplaceFit(energy.theta(z), scale, fit.converged, log_marginal, fit.positive_definite)


@precisely
def fit_laplace(
    posterior: Posterior, init: Theta, *, diagonal: bool = Laplace.diagonal, max_steps: int = Laplace.max_steps
) -> LaplaceFit:
    """N(mode, H⁻¹), where H is the Hessian of −`log_density` at the mode.

    Raises `FitError` if H is not positive definite; under `jit`, `.positive_definite` is false and draws are
    NaN. On nearly separable data the posterior is far from Gaussian, and averaging over this fit can predict
    much worse than its mode does.

    The mean, the covariance, the draws and `.log_marginal` have true derivatives, or NaN if the fit failed.

    Args:
        diagonal: Keep only the diagonal of H, for networks. Past 2,048 parameters it is a random estimate,
            floored at the curvature of the base prior.

    >>> from jgprior.priors import Flat
    >>> posterior = Posterior(lambda theta, x: (theta - x) ** 2 / 2, Flat(), jnp.array([1.0, 3.0]))
    >>> round(float(fit_laplace(posterior, jnp.array(0.0)).covariance[0, 0]), 4)
    0.5
    """
    return run(Laplace(diagonal, max_steps), jax.random.key(0), posterior, init, None)
