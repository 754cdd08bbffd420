"""A network's prior: the body is shared, and each output's coefficients in the last layer are N(mean, root·rootᵀ)."""

import copy
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.trees import parameter_axis
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError
from jgprior.models.layers import Coefficients, Layer, candidate_layers

_SCALE_FOR_CLASSES = 3.0
_SD_OF_A_CLASS_BIAS = 10.0
"""Wide, so that it does not matter where the features are centred."""


class LastLayer(eqx.Module):
    """A family for `jg.learn_prior`: the body is shared and learned, and the last layer has a learned Gaussian.

    A task's posterior then has one mode. With several classes the Gaussian treats them all alike, so they may be new
    in each task, and their number may differ. See Harrison, Sharma and Pavone (2018), Meta-learning priors for
    efficient online Bayesian regression.

    Args:
        init: The network's θ, as `model.init(key)` gives it. The body starts there.
        same_classes: A label means the same in every task, so each class gets a learned mean.
        head: The last layer's name, such as `"layers.2"`. `learn_prior` finds it without one.
    """

    body: Theta
    """Its own last layer is not read."""
    mean: Coefficients
    mixing: Float[Array, "features features"]
    log_scale: Scalar
    layer: Layer = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    """Of `mean` and the root, so that one learning rate suits any target."""
    same_classes: bool = eqx.field(static=True)
    head: str | None = eqx.field(static=True)

    def __init__(self, init: Theta, *, same_classes: bool = False, head: str | None = None) -> None:
        layers = candidate_layers(init, head)
        if not layers:
            raise InputError("LastLayer needs a network's θ with a dense last layer, such as `model.init(key)`.")
        self.body = jax.tree.map(lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, init)
        self.same_classes, self.head = same_classes, head
        for name, value in self._start(layers[0], 1.0).items():
            setattr(self, name, value)

    def _start(self, layer: Layer, unit: float) -> dict[str, Any]:
        coefficients = layer.coefficients(self.body)
        coefficients = coefficients.astype(jnp.promote_types(coefficients.dtype, jnp.float32))
        size, num_outputs = coefficients.shape
        scale = (_SCALE_FOR_CLASSES if num_outputs > 1 else 1.0) / size**0.5
        mixing = jnp.eye(size, dtype=coefficients.dtype)
        if num_outputs > 1 and layer.bias is not None:
            mixing = mixing.at[-1, -1].set(_SD_OF_A_CLASS_BIAS / scale)
        return {
            "mean": coefficients / unit,
            "mixing": mixing,
            "log_scale": jnp.log(jnp.asarray(scale, coefficients.dtype)),
            "layer": layer,
            "unit": unit,
        }

    def restarted(self, layer: Layer, unit: float = 1.0) -> "LastLayer":
        """With an unlearned Gaussian on that layer."""
        family = copy.copy(self)
        for name, value in self._start(layer, unit).items():
            object.__setattr__(family, name, value)
        return family

    @property
    def is_exchangeable(self) -> bool:
        """Over classes. They then have no mean."""
        return self.mean.shape[1] > 1 and not self.same_classes

    @property
    def root(self) -> Float[Array, "features features"]:
        return self.unit * jnp.exp(self.log_scale) * self.mixing

    @property
    def centre(self) -> Coefficients:
        return jnp.zeros_like(self.mean) if self.is_exchangeable else self.unit * self.mean

    @property
    def loc(self) -> Theta:
        """The network at the prior's mean."""
        return self.layer.set(self.body, self.centre)

    def sample(self, key: Key, num_samples: int) -> Thetas:
        """Whole networks, which differ only in their last layer."""
        check_counts(num_samples=num_samples)
        noise = jax.random.normal(key, (num_samples, *self.mean.shape), self.mean.dtype)
        network = lambda noise: self.layer.set(self.body, self.centre + self.root @ noise)
        return eqx.filter_vmap(network, out_axes=parameter_axis)(noise)
