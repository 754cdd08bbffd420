"""Laplace's approximation of a network's last layer alone, in which the outputs are linear already.

See Kristiadi, Hein and Hennig (2020), Being Bayesian, even just a bit, fixes overconfidence in ReLU networks.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts, is_concrete
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit
from jgprior._core.trees import parameter_axis
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.inference.curvature import Spectrum, quadratic_model
from jgprior.inference.method import Fit
from jgprior.inference.posterior import Posterior
from jgprior.models.base import model_of
from jgprior.models.layers import Layer, candidate_layers, find_last

_MAX_SHORTFALL = 0.1
"""Nats a row. Training that stops early leaves far less, and an untrained network far more."""
_ROUNDING = 100
"""Floors by which an eigenvalue may be negative: only the prior holds a shift of all the logits."""


def last_layer_of(posterior: Posterior, theta: Theta, name: str | None) -> Layer:
    """Where the model's outputs cannot be tried, it goes by the names and the shapes."""
    layers, model = candidate_layers(theta, name), model_of(posterior.loss_fn)
    if not layers:
        raise InputError("`last_layer` needs a network's θ with a dense last layer. Leave it out.")
    can_be_tried = model is not None and is_concrete(posterior, theta) and jnp.ndim(posterior.data[1]) == 1
    return find_last(layers, model, theta, posterior.data[0]) if can_be_tried else layers[0]


class LastLayerFit(Fit):
    """The last layer is Gaussian, and the rest of θ stays as it was trained."""

    theta: Theta
    scale: Float[Array, "... k k"]
    """A root of the covariance of the layer's coefficients: by input, then the bias; and within those by output."""
    log_marginal: Scalar
    """Laplace's value of ln ∫ exp(log_density) over that layer alone."""
    shortfall: Scalar
    """The nats a row that the layer could still gain."""
    positive_definite: Array
    layer: Layer = eqx.field(static=True)

    @property
    def converged(self) -> Array:
        return self.shortfall <= _MAX_SHORTFALL

    @property
    def covariance(self) -> Float[Array, "k k"]:
        return self.scale @ self.scale.T

    @property
    def log_marginal_stderr(self) -> Scalar:
        return jnp.zeros_like(self.log_marginal)

    def linearised(self, model: Any) -> Any:
        """The model itself, since it is linear in what these draws vary."""
        return model

    def sample(self, key: Key, num_samples: int) -> Thetas:
        """Whole networks. They come in opposite pairs about the trained one."""
        check_counts(num_samples=num_samples)
        centre = self.layer.coefficients(self.theta)
        draws = Gaussian(centre.ravel(), self.scale).in_pairs(key, num_samples).reshape(-1, *centre.shape)
        return eqx.filter_vmap(lambda each: self.layer.set(self.theta, each), out_axes=parameter_axis)(draws)

    def draws(self, key: Key, num_samples: int) -> Thetas:
        return self.sample(key, num_samples)

    def failure(self) -> str | None:
        if self.positive_definite:
            return None
        return "The last layer's Hessian is NaN or not positive definite. Check the data, and train the network first."

    def problems(self) -> list[str]:
        if self.converged:
            return []
        return [
            f"The network is not trained: its last layer alone could gain {self.shortfall:.2g} nats a row. Pass "
            "trained parameters, such as fit_map's, or raise max_steps."
        ]

    def summary(self) -> dict[str, Any]:
        return {"converged": self.converged}


@precise_jit
def at_last_layer(posterior: Posterior, theta: Theta, layer: Layer) -> LastLayerFit:
    centre = layer.coefficients(theta)
    centre = centre.astype(jnp.promote_types(centre.dtype, jnp.float32))
    energy = lambda z: -posterior.log_density(layer.set(theta, z.reshape(centre.shape))).astype(z.dtype)
    value, gradient, hessian = quadratic_model(energy, centre.ravel())
    spectrum = Spectrum.of(hessian)
    root, is_positive = spectrum.inverse_root(), spectrum.values[0] > -_ROUNDING * spectrum.floor
    shortfall = jnp.sum((gradient @ root) ** 2) / 2
    log_marginal = Gaussian(centre.ravel(), root).log_volume - value + shortfall
    rows = posterior.rows.total_weight * posterior.lam / posterior.temperature
    scale = jax.lax.select(is_positive, root, jnp.full_like(root, jnp.nan))
    return LastLayerFit(theta, scale, log_marginal, shortfall / jnp.maximum(rows, 1), is_positive, layer)
