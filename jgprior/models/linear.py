"""Linear, logistic and softmax regression. θ is a dict with `weight` and, by default, `bias`."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.checks import check_counts
from jgprior._core.types import Key, Number, Theta
from jgprior.models.base import Conditional, gaussian_noise
from jgprior.models.likelihoods import Classes


class Linear(Conditional):
    intercept: bool = eqx.field(static=True)
    output_shape: tuple[int, ...] = eqx.field(static=True)

    def init(self, key: Key | None = None) -> Theta:
        bias = {"bias": jnp.zeros(self.output_shape)} if self.intercept else {}
        weight = jnp.zeros((self.num_features, *self.output_shape))
        return {"weight": weight, **bias, **self.likelihood.parameters()}

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        return x @ theta["weight"] + theta["bias"] if self.intercept else x @ theta["weight"]


class LinearGaussian(Linear):
    """y ~ N(x·weight + bias, σ²). With `noise_scale=None`, ln σ is the parameter `log_scale`."""

    def __init__(self, num_features: int, *, noise_scale: Number | None = None, intercept: bool = True) -> None:
        super().__init__(num_features, gaussian_noise(noise_scale), intercept, ())


class Logistic(Linear):
    """y ~ Bernoulli(sigmoid(x·weight + bias)), with labels 0 and 1.

    >>> model = Logistic(num_features=3)
    >>> round(float(model.loss(model.init(), (jnp.ones((1, 3)), jnp.array([1])))[0]), 4)  # ln 2
    0.6931
    """

    def __init__(self, num_features: int, *, intercept: bool = True) -> None:
        super().__init__(num_features, Classes(2), intercept, ())


class Softmax(Linear):
    """y ~ Categorical(softmax(x·weight + bias)), with labels 0 … `num_classes` − 1."""

    def __init__(self, num_features: int, num_classes: int, *, intercept: bool = True) -> None:
        check_counts(2, num_classes=num_classes)
        super().__init__(num_features, Classes(num_classes), intercept, (num_classes,))
