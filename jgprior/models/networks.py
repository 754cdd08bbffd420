"""Neural networks."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.types import Key, Number, Theta
from jgprior.errors import InputError, suggest
from jgprior.models.base import Conditional
from jgprior.models.likelihoods import Classes, Likelihood, Normal
from jgprior.models.likelihoods.normal import VaryingNormal

_ACTIVATIONS = {"tanh": jax.nn.tanh, "relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}
_NOISE_RANGE = 3.0
"""Of its logarithm. Unbounded, it would vanish at a repeated row and overflow at a far one."""


def _likelihood(num_classes: int | None, noise_scale: Number | None, given: Likelihood | None) -> Likelihood:
    return given or (Normal(noise_scale) if num_classes is None else Classes(num_classes))


class _Network(Conditional):
    width: int = eqx.field(static=True)
    activation: str = eqx.field(static=True)

    def __check_init__(self) -> None:
        check_counts(width=self.width)
        if self.activation not in _ACTIVATIONS:
            raise InputError(f"There is no activation {self.activation!r}. {suggest(self.activation, _ACTIVATIONS)}")

    @property
    def has_varying_noise(self) -> bool:
        return isinstance(self.likelihood, VaryingNormal)

    def _dense(self, key: Key, num_inputs: int, depth: int) -> eqx.nn.MLP:
        num_outputs: Any = "scalar" if self.has_varying_noise else (*self.likelihood.output_shape, "scalar")[0]
        return eqx.nn.MLP(num_inputs, num_outputs, self.width, depth, _ACTIVATIONS[self.activation], key=key)


class MLP(_Network):
    """A multilayer perceptron: a classifier if `num_classes` is given, otherwise a regression or any `likelihood`.

    θ is `{"network": equinox.nn.MLP}`, with `log_scale` beside it when the noise scale is learned.
    `depth` counts hidden layers. L-BFGS, Laplace and NUTS do best with a smooth activation.

    Args:
        varying_noise: Let a regression's noise depend on the inputs. The last hidden layer then adds up to ±3 to its
            logarithm, through the weights θ["noise"].
    """

    depth: int = eqx.field(static=True)
    starts_afresh: ClassVar[bool] = True

    @property
    def draws_units(self) -> bool:  # type: ignore[override]
        return bool(self.likelihood.output_shape) and not self.has_varying_noise

    def __init__(
        self,
        num_features: int,
        num_classes: int | None = None,
        *,
        width: int = 32,
        depth: int = 1,
        activation: str = "tanh",
        noise_scale: Number | None = None,
        likelihood: Likelihood | None = None,
        varying_noise: bool = False,
    ) -> None:
        check_counts(depth=depth)
        likelihood = _likelihood(num_classes, noise_scale, likelihood)
        if varying_noise and not (likelihood.is_normal and likelihood.parameters()):
            raise InputError("varying_noise is for a normal regression whose noise is learned. Leave it out.")
        super().__init__(num_features, VaryingNormal() if varying_noise else likelihood, width, activation)
        self.depth = depth

    def init(self, key: Key) -> Theta:
        theta = {"network": self._dense(key, self.num_features, self.depth), **self.first_dispersion()}
        return theta | {"noise": jnp.zeros(self.width)} if self.has_varying_noise else theta

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        if not self.has_varying_noise:
            return jax.vmap(theta["network"])(x)
        *hidden, last = theta["network"].layers
        for layer in hidden:
            x = _ACTIVATIONS[self.activation](jax.vmap(layer)(x))
        mean, log_noise = x @ last.weight[0] + last.bias[0], x @ theta["noise"]
        return jnp.stack([mean, _NOISE_RANGE * jnp.tanh(log_noise / _NOISE_RANGE)], axis=-1)

    def sample_outputs(
        self, key: Key, mean: Theta, sd: Theta, x: Float[Array, "n features"]
    ) -> Float[Array, "n outputs"]:
        """The outputs under a fresh θ ~ N(mean, sd²) for every row, without drawing θ.

        Given a layer's inputs, its units are independent Gaussians, so drawing them is exact.
        """
        for index, (layer, spread) in enumerate(zip(mean["network"].layers, sd["network"].layers, strict=True)):
            x = _ACTIVATIONS[self.activation](x) if index else x
            centre = x @ layer.weight.T + layer.bias
            variance = x**2 @ jnp.broadcast_to(spread.weight**2, layer.weight.shape).T + spread.bias**2
            x = centre + jnp.sqrt(variance) * jax.random.normal(jax.random.fold_in(key, index), centre.shape, x.dtype)
        return x


def _convolve(convolution: Any, image: Float[Array, "height width colours"]) -> Float[Array, "rows columns channels"]:
    """As a product with the 3 × 3 patches. Inside a loop on a CPU, XLA's own has a gradient ten times as slow."""
    height, width, _ = image.shape
    padded = jnp.pad(image.astype(convolution.weight.dtype), ((1, 1), (1, 1), (0, 0)))
    shifted = [padded[down : down + height : 2, right : right + width : 2] for down, right in np.ndindex(3, 3)]
    kernel = convolution.weight.transpose(2, 3, 1, 0).reshape(-1, convolution.out_channels)
    return jnp.concatenate(shifted, axis=-1) @ kernel + convolution.bias.ravel()


class CNN(_Network):
    """A small convolutional network: 3 × 3 convolutions of stride 2, then one dense hidden layer.

    Each row of x is an image, flattened from `image_shape` = (height, width) or (height, width, colours);
    the default is a grey square. θ has `convolutions` and `network`, and otherwise this is like `MLP`.

    >>> model = CNN(28 * 28, num_classes=10)
    >>> model.outputs(model.init(jax.random.key(0)), jnp.zeros((5, 28 * 28))).shape
    (5, 10)
    """

    image_shape: tuple[int, ...] = eqx.field(static=True)
    channels: tuple[int, ...] = eqx.field(static=True)
    starts_afresh: ClassVar[bool] = True

    def __init__(
        self,
        num_features: int,
        num_classes: int | None = None,
        *,
        image_shape: Sequence[int] | None = None,
        channels: Sequence[int] = (8, 16),
        width: int = 32,
        activation: str = "gelu",
        noise_scale: Number | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        shape = (math.isqrt(num_features),) * 2 if image_shape is None else tuple(image_shape)
        if len(shape) not in (2, 3) or math.prod(shape) != num_features:
            raise InputError(
                f"{num_features} features are not an image of shape {shape}. Set image_shape to (height, width) or "
                "(height, width, colours)."
            )
        for count in channels:
            check_counts(channels=count)
        super().__init__(num_features, _likelihood(num_classes, noise_scale, likelihood), width, activation)
        self.image_shape, self.channels = (*shape, 1)[:3], tuple(channels)

    def init(self, key: Key) -> Theta:
        (height, width, depth), convolutions = self.image_shape, []
        dense_key, *keys = jax.random.split(key, len(self.channels) + 1)
        for count, layer_key in zip(self.channels, keys, strict=True):
            convolutions.append(eqx.nn.Conv2d(depth, count, 3, stride=2, padding=1, key=layer_key))
            height, width, depth = -(-height // 2), -(-width // 2), count
        network = self._dense(dense_key, height * width * depth, 1)
        return {"convolutions": convolutions, "network": network, **self.first_dispersion()}

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        def of_image(row: Float[Array, "features"]) -> Float[Array, "..."]:
            image = row.reshape(self.image_shape)
            for convolution in theta["convolutions"]:
                image = _ACTIVATIONS[self.activation](_convolve(convolution, image))
            return theta["network"](jnp.moveaxis(image, -1, 0).ravel())

        return jax.vmap(of_image)(x)
