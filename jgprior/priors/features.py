"""A prior for the next group: its outputs are m(x) + φ(x)ᵀθ, with θ ~ N(0, I) and both m and φ learned."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.models.likelihoods import Likelihood

WIDTH = 32
NUM_FEATURES = 4
RANK = 4
_MAX_INPUT = 5.0


class FeatureNetwork(eqx.Module):
    """The default network, from one encoded row to hidden units."""

    first: Float[Any, "inputs width"]
    second: Float[Any, "width width"]
    biases: Float[Any, "2 width"]

    def __init__(self, num_inputs: int, *, seed: Any = 0, width: int = WIDTH) -> None:
        rng = np.random.default_rng(seed)
        self.first = np.float32(rng.normal(0, O.get("first",1) * max(num_inputs, 1) ** -0.5, (num_inputs, width)))
        self.second = np.float32(rng.normal(0, O.get("second",1) * width**-0.5, (width, width)))
        self.biases = np.float32(rng.normal(0, O.get("bias",0.5), (2, width)))

    def __call__(self, x: Float[Array, "inputs"]) -> Float[Array, "width"]:
        hidden = jnp.tanh(x @ self.first + self.biases[0])
        return hidden + jnp.tanh(O.get("gain",1) * (hidden @ self.second + self.biases[1]))

O = {}

class Warped(NamedTuple):
    inputs: Float[Any, "n inputs"]
    """The rows' own inputs, then the learned ones."""
    offset: Float[Any, "n outputs"]
    log_noise: Float[Any, "n"]


class Warp(eqx.Module):
    """What a network adds to a linear model: more inputs, a mean, and a noise level for each row."""

    network: Any
    head: Float[Any, "width heads"]

    def __call__(self, x: Float[Array, "n inputs"]) -> Warped:
        found = jax.vmap(self.network)(x).reshape(len(x), -1) @ self.head
        features, offset, noise = jnp.split(found, [NUM_FEATURES, found.shape[1] - 1], axis=1)
        # A user's network may be unbounded, and a noise level that runs away costs without limit.
        return Warped(jnp.hstack([x, features]), offset, 3 * jnp.tanh(noise[:, 0] / 3))


class FeaturePrior(eqx.Module):
    """The trainable form of a prior over groups.

    The coefficients of [1, x, learned inputs] are `mean`, plus an independent effect each, plus a few shared
    factors. Each group also has its own level of noise. Without a network it is a linear mixed model.
    """

    likelihood: Likelihood = eqx.field(static=True)
    mean: Float[Any, "coefficients outputs"]
    log_spread: Float[Any, "coefficients outputs"]
    factor: Float[Any, "coefficients outputs rank"]
    own: dict[str, Any]
    """The likelihood's parameters."""
    log_level: Scalar
    """ln of the standard deviation, between groups, of the log noise scale."""
    warp: Warp | None

    @classmethod
    def start(cls, likelihood: Likelihood, num_inputs: int, network: Any = None, *, intercept: float = 0, seed: Any = 0) -> "FeaturePrior":
        rng, outputs, warp = np.random.default_rng(seed), math.prod(likelihood.output_shape), None
        if network is not None:
            try:
                width = eqx.filter_eval_shape(lambda: network(jnp.zeros(num_inputs, jnp.float32))).size
            except (TypeError, ValueError, AttributeError) as error:
                raise InputError(f"The network must map one row of {num_inputs} inputs to an array: {error}") from None
            warp = Warp(network, np.zeros((width, NUM_FEATURES + outputs + 1), np.float32))
        mean = np.zeros((1 + num_inputs + NUM_FEATURES * (warp is not None), outputs))
        log_spread, factor = mean + math.log(0.15), rng.normal(0, 0.05, (*mean.shape, RANK))
        mean[0], log_spread[0] = intercept, math.log(0.5)
        if warp is not None:  # each learned input starts as the loading of one factor
            factor[-NUM_FEATURES:] += 0.5 * np.eye(NUM_FEATURES, RANK)[:, None]
        own = {name: np.float32(value) + np.zeros((), np.float32) for name, value in likelihood.parameters().items()}
        arrays = (np.asarray(each, np.float32) for each in (mean, log_spread, factor))
        return cls(likelihood, *arrays, jax.tree.map(np.asarray, own), np.asarray(math.log(0.2), np.float32), warp)

    @property
    def freedom(self) -> Any:
        """Of the inverse-gamma factor on a normal group's noise variance and on its effects' covariance."""
        return 2 + math.e ** (-2 * self.log_level) / 2

    def __call__(self, x: Float[Array, "n inputs"]) -> tuple[Float[Array, "n outputs"], Float[Array, "n outputs effects"], dict[str, Any]]:
        """m(x), φ(x), and the likelihood's parameters at each row."""
        inputs, offset, log_noise = (x, 0.0, jnp.zeros(len(x), x.dtype)) if self.warp is None else self.warp(x)
        design, outputs = jnp.column_stack([jnp.ones(len(x), x.dtype), inputs]), self.mean.shape[1]
        own = design[:, None, :, None] * jnp.exp(self.log_spread) * np.eye(outputs, dtype=np.float32)[:, None]
        features = jnp.concatenate([own.reshape(len(x), outputs, -1), jnp.tensordot(design, self.factor, 1)], -1)
        noise = {"log_scale": self.own["log_scale"] + log_noise} if "log_scale" in self.own else {}
        return design @ self.mean + offset, features, self.own | noise
