"""Linear models. θ is a dict with `weight` and, by default, `bias`."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.types import Key, Number, Theta
from jgprior.models.base import Conditional
from jgprior.models.likelihoods import Classes, Likelihood, Normal


class Linear(Conditional):
    """A generalized linear model: any likelihood, with the output x·weight + bias.

    >>> from jgprior.models.likelihoods import Poisson
    >>> model = Linear(2, Poisson())
    >>> float(model.loss(model.init(), (jnp.ones((1, 2)), jnp.array([0])))[0].round(3))  # P(0) = 1/e
    1.0
    """

    intercept: bool = eqx.field(static=True)
    is_linear: ClassVar[bool] = True
    starts_afresh: ClassVar[bool] = True

    def __init__(self, num_features: int, likelihood: Likelihood, *, intercept: bool = True) -> None:
        super().__init__(num_features, likelihood)
        self.intercept = intercept

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.likelihood.output_shape

    def init(self, key: Key | None = None) -> Theta:
        bias = {"bias": jnp.zeros(self.output_shape)} if self.intercept else {}
        weight = jnp.zeros((self.num_features, *self.output_shape))
        return {"weight": weight, **bias, **self.first_dispersion()}

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        return x @ theta["weight"] + theta["bias"] if self.intercept else x @ theta["weight"]


class LinearGaussian(Linear):
    """y ~ N(x·weight + bias, σ²). With `noise_scale=None`, ln σ is the parameter `log_scale`."""

    def __init__(self, num_features: int, *, noise_scale: Number | None = None, intercept: bool = True) -> None:
        super().__init__(num_features, Normal(noise_scale), intercept=intercept)


class Logistic(Linear):
    """y ~ Bernoulli(sigmoid(x·weight + bias)), with labels 0 and 1.

    >>> model = Logistic(num_features=3)
    >>> round(float(model.loss(model.init(), (jnp.ones((1, 3)), jnp.array([1])))[0]), 4)  # ln 2
    0.6931
    """

    def __init__(self, num_features: int, *, intercept: bool = True) -> None:
        super().__init__(num_features, Classes(2, log_odds=True), intercept=intercept)


class Softmax(Linear):
    """y ~ Categorical(softmax(x·weight + bias)), with labels 0 … `num_classes` − 1."""

    def __init__(self, num_features: int, num_classes: int, *, intercept: bool = True) -> None:
        super().__init__(num_features, Classes(num_classes), intercept=intercept)
