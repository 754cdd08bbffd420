"""What a model is."""

import abc
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.checks import checked_scalar
from jgprior._core.types import Batch, Key, Number, Theta
from jgprior.errors import InputError
from jgprior.models.likelihoods import Classes, Gaussian


@runtime_checkable
class Model(Protocol):
    """Anything with these three methods. Fitting needs only `loss`; metrics and the runner need all."""

    def init(self, key: Key) -> Theta:
        """A starting θ."""

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        """The negative log-likelihood of each row."""

    def predict(self, theta: Theta, x: Any) -> Any:
        """A NumPyro distribution with one entry per row."""


def check_inputs(x: Any, num_features: int) -> None:
    if np.ndim(x) != 2 or np.shape(x)[1] != num_features:
        raise InputError(f"x must have shape (n, {num_features}), one row per example, but has {np.shape(x)}.")


def gaussian_noise(noise_scale: Number | None) -> Gaussian:
    return Gaussian(None if noise_scale is None else checked_scalar("noise_scale", noise_scale, positive=True))


class Conditional(eqx.Module):
    """p(y | x, θ): a function of x, followed by a likelihood. Batches are `(x, y)`."""

    num_features: int = eqx.field(static=True)
    likelihood: Gaussian | Classes

    @abc.abstractmethod
    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        """The mean, the log-odds or the logits of each row."""

    def check_batch(self, batch: Batch) -> None:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"{type(self).__name__} takes batches of the form (x, y).")
        x, y = batch
        check_inputs(x, self.num_features)
        if np.shape(y) != (len(x),):
            raise InputError(f"y must have shape ({len(x)},), but has {np.shape(y)}. For a column, use y[:, 0].")
        self.likelihood.check_labels(y)

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        self.check_batch(batch)
        return self.likelihood.loss(theta, self.outputs(theta, jnp.asarray(batch[0])), jnp.asarray(batch[1]))

    def predict(self, theta: Theta, x: Any) -> Any:
        check_inputs(x, self.num_features)
        return self.likelihood.distribution(theta, self.outputs(theta, jnp.asarray(x)))
