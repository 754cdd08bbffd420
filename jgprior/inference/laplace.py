"""The Gaussian that matches the posterior's curvature at its mode."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.derivatives import frozen, with_derivative, without_derivative
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit, precisely
from jgprior._core.trees import count_parameters, flatten, ravel, unflatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference import diagonal, implicit
from jgprior.inference.energy import Energy, Minibatch
from jgprior.inference.geometry import Geometry, dense_geometry
from jgprior.inference.last_layer import LastLayerFit, at_last_layer, last_layer_of
from jgprior.inference.map import MAP, MAPFit, run
from jgprior.inference.method import Fit, Method
from jgprior.inference.posterior import Posterior
from jgprior.models.layers import Layer
from jgprior.models.linearised import linearised
from jgprior.priors import MultivariateNormal, Normal

MAX_FULL_COVARIANCE = 10_000
_MAX_EVIDENCE_ERROR = 10.0
_FOR_LARGE_MODELS = (
    "last_layer=True for a network (in a config, laplace_last_layer), or sample it with sample_mclmc. For a linear "
    "model, use diagonal=True"
)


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

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged}


class LaplaceFit(GaussianFit):
    log_marginal: Scalar
    """Laplace's value of ln ∫ exp(log_density). A tilted prior's normaliser is not divided out."""
    positive_definite: Array
    log_marginal_stderr: Scalar
    """Zero, unless part of a large diagonal had to be estimated."""

    def linearised(self, model: Any) -> Any:
        """The model to predict with: a network to first order at the mode. Draws would wreck the network itself."""
        return linearised(model, self.theta)

    def failure(self) -> str | None:
        if not jnp.isfinite(self.log_marginal) and not self.converged:
            return "The Laplace fit failed: the log density is NaN or infinite. Check the data and `init`."
        if not self.positive_definite:
            return (
                "The Hessian is not positive definite where the optimiser stopped, so no Gaussian fits there. "
                "That point is a saddle or lies on a ridge: start from another `init`, narrow the prior, use "
                "float64, or sample: a network by MCLMC, and anything else by NUTS."
            )
        return None

    def problems(self) -> list[str]:
        problems = []
        if not self.converged:
            problems.append(
                "The Laplace fit is centred on a mode that did not converge. Standardise the features or use float64. "
                "With kinks in the loss or the prior, sample instead; for a network, try last_layer=True."
            )
        if self.log_marginal_stderr > _MAX_EVIDENCE_ERROR:
            problems.append(
                f"The diagonal is a noisy estimate, and the evidence is uncertain by {self.log_marginal_stderr:.0f} "
                "nats. It is exact for the loss of a built-in or wrapped model, under an independent prior."
            )
        return problems


class Laplace(Method):
    """The Gaussian at the mode; see `fit_laplace`."""

    diagonal: bool = eqx.field(static=True, default=False)
    max_steps: int = eqx.field(static=True, default=MAP.max_steps)
    last_layer: bool | str | Layer = eqx.field(static=True, default=False)
    batch_size = None

    def __check_init__(self) -> None:
        check_counts(0 if self.last_layer else 1, max_steps=self.max_steps)
        if self.diagonal and self.last_layer:
            raise InputError("The last layer gets a full covariance. Give `diagonal` or `last_layer`, not both.")

    @property
    def total_steps(self) -> int:
        return 0

    def suited_to(self, posterior: Posterior, init: Theta) -> "Laplace":
        if not self.last_layer or isinstance(self.last_layer, Layer):
            return self
        layer = last_layer_of(posterior, init, self.last_layer if isinstance(self.last_layer, str) else None)
        check_dense(layer.coefficients(init), "diagonal=True, and predict with the fit's `linearised(model)`")
        return dataclasses.replace(self, last_layer=layer)

    def start(self, key: Key, energy: Energy) -> LaplaceFit | LastLayerFit:
        if not (self.diagonal or self.last_layer):
            check_dense(energy.like, _FOR_LARGE_MODELS)
            return _from_geometry(energy, dense_geometry(key, energy, self.max_steps), 0.0)
        layer, search = self.suited_to(energy.posterior, energy.like).last_layer, MAP(max_steps=self.max_steps or 1)
        if self.diagonal:
            return _diagonal_fit(key, energy, search.finish(energy, search.iterate(key, energy)))
        theta = energy.theta(search.position(energy, search.iterate(key, energy))) if self.max_steps else energy.like
        return at_last_layer(energy.posterior, theta, layer)

    def advance(self, energy: Energy, state: Any, begin: Any, end: Any, block: Minibatch | None = None) -> Any:
        return state

    def finish(self, energy: Energy, state: Any) -> Any:
        return state

    def _differentiable(self, solve: Callable[[], Any], energy: Energy, key: Key) -> Any:
        fit = frozen(solve)
        if self.last_layer:
            message = "With last_layer, the network need not be at a mode, so the fit has no derivative. Leave it out."
            return without_derivative(fit, message, energy, flatten(energy.like))
        z, is_good = flatten(fit.theta), fit.converged & fit.positive_definite
        result = z, fit.scale, fit.log_marginal
        if self.diagonal:
            extras = is_good, energy.posterior.has_one_mode, eqx.Partial(diagonal.diagonal, key)
            result = with_derivative(result, implicit.diagonal_laplace, eqx.Partial(diagonal.parts, energy), z, *extras)
        else:
            result = with_derivative(result, implicit.laplace, energy, z, is_good)
        z, scale, log_marginal = result
        return dataclasses.replace(fit, theta=energy.theta(z), scale=scale, log_marginal=log_marginal)


@precise_jit
def _from_geometry(energy: Energy, geometry: Geometry, stderr: Any) -> LaplaceFit:
    scale = jnp.where(geometry.positive_definite, geometry.root, jnp.nan)
    evidence = geometry.log_volume - geometry.value, geometry.positive_definite, jnp.asarray(stderr, scale.dtype)
    return LaplaceFit(energy.theta(geometry.centre), scale, geometry.converged, *evidence)


@precise_jit
def _diagonal_fit(key: Key, energy: Energy, mode: MAPFit) -> LaplaceFit:
    z = flatten(mode.theta)
    curvatures, stderr = diagonal.diagonal_and_error(key, eqx.Partial(diagonal.parts, energy), z)
    scale = jax.lax.rsqrt(jnp.where(curvatures != 0, jnp.abs(curvatures), 1))
    geometry = Geometry(z, scale, scale, -mode.log_density, mode.converged, (curvatures > 0).all())
    return _from_geometry(energy, geometry, stderr)


@precisely
def fit_laplace(
    posterior: Posterior,
    init: Theta,
    *,
    diagonal: bool = Laplace.diagonal,
    last_layer: bool | str = False,
    max_steps: int | None = None,
) -> LaplaceFit | LastLayerFit:
    """N(mode, H⁻¹), where H is the Hessian of −`log_density` at the mode.

    Raises `FitError` if H is not positive definite; under `jit`, `.positive_definite` is false and draws are
    NaN. On nearly separable data the posterior is far from Gaussian, and averaging over this fit can predict
    much worse than its mode does. For a network, predict with `fit.linearised(model)` in place of the model.

    The mean, the covariance, the draws and `.log_marginal` have true derivatives, or NaN if the fit failed.

    Args:
        diagonal: Keep only the diagonal of H. Past 2,048 parameters, a built-in or wrapped model has the exact diagonal
            of its linearised form. That of any other loss is estimated, and `.log_marginal_stderr` gives the error.
        last_layer: For a large network: make only its last layer Gaussian. A name, such as `"head"`, says which.
            This fit has no derivative.
        max_steps: Of the search for the mode. The default is 5,000; but with `last_layer` it is 0, and `init` is taken
            to be trained already.

    >>> from jgprior.priors import Flat
    >>> posterior = Posterior(lambda theta, x: (theta - x) ** 2 / 2, Flat(), jnp.array([1.0, 3.0]))
    >>> round(float(fit_laplace(posterior, jnp.array(0.0)).covariance[0, 0]), 4)
    0.5
    """
    if max_steps is None:
        max_steps = 0 if last_layer else Laplace.max_steps
    return run(
        Laplace(diagonal, max_steps, last_layer).suited_to(posterior, init), jax.random.key(0), posterior, init, None
    )
