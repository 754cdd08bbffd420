"""A prior for the next group: its outputs are m(x) + φ(x)ᵀθ, with θ ~ N(0, I) and both m and φ learned."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.types import Scalar, Theta
from jgprior.errors import InputError
from jgprior.models.box_cox import BoxCox
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.priors.gaussians import Gaussians, lower_root

WIDTH = 32
NUM_FEATURES = 4
RANK = 4
OWN_SPREAD = 0.1
"""Of a likelihood's other parameters, which groups share, so that a large new group can still move them."""


def noise_grid(freedom: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Narrow normals in ln σ that stand for an inverse-gamma σ²: their means, their chances, and their one sd."""
    freedom = np.asarray(freedom, float)[..., None]
    step = (2 * freedom - 2) ** -0.5
    levels = np.arange(-3, 8) * step
    chances = np.exp(-freedom * (levels + np.expm1(-2 * levels) / 2))
    return levels, chances / chances.sum(-1, keepdims=True), step / 2


class FeatureNetwork(eqx.Module):
    """The default network, from one encoded row to hidden units."""

    first: Float[Any, "inputs width"]
    second: Float[Any, "width width"]
    biases: Float[Any, "2 width"]

    def __init__(self, num_inputs: int, *, seed: Any = 0, width: int = WIDTH) -> None:
        rng = np.random.default_rng(seed)
        self.first = rng.normal(0, 0.3 * max(num_inputs, 1) ** -0.5, (num_inputs, width)).astype(np.float32)
        self.second = rng.normal(0, width**-0.5, (width, width)).astype(np.float32)
        self.biases = rng.normal(0, 0.5, (2, width)).astype(np.float32)

    def __call__(self, x: Float[Array, "inputs"]) -> Float[Array, "width"]:
        hidden = jnp.tanh(3 * (x @ self.first + self.biases[0]))  # the factor lets thresholds sharpen in few steps
        return hidden + jnp.tanh(hidden @ self.second + self.biases[1])

    def penalty(self, moved: "FeatureNetwork") -> Scalar:
        """−2·ln of its hyperprior, given how far it has `moved`. Heavy tails let a unit read a few inputs sharply."""
        return jnp.log1p(100 * self.first**2).sum() + 0.3 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(moved))


class Warped(NamedTuple):
    inputs: Float[Any, "n inputs"]
    """The rows' own inputs, then the learned ones."""
    offset: Float[Any, "n outputs"]
    log_noise: Float[Any, "n"]


def _bounded(log_scale: Any) -> Any:
    """A user's network may be unbounded, and a scale that runs away costs without limit."""
    return 3 * jnp.tanh(log_scale / 3)


class Warp(eqx.Module):
    """What a network adds to a linear model: more inputs, a mean, and a noise level for each row."""

    network: Any
    head: Float[Any, "width heads"]
    amplitudes: Float[Any, "width 2"] | None = None
    """A head for those of a process in time, as a multiple of the noise."""

    @classmethod
    def start(cls, network: Any, num_inputs: int, num_outputs: int, *, wanders: bool = False) -> "Warp":
        """One that adds nothing yet."""
        try:
            width = eqx.filter_eval_shape(lambda: network(jnp.zeros(num_inputs, jnp.float32))).size
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The network must map one row of {num_inputs} inputs to an array: {error}") from None
        head = np.zeros((width, NUM_FEATURES + num_outputs + 1), np.float32)
        return cls(network, head, np.zeros((width, 2), np.float32) if wanders else None)

    def with_amplitudes(self, x: Float[Array, "n inputs"]) -> tuple[Warped, Float[Array, "n 2"] | None]:
        """And what each row adds to ln of the amplitudes of any process."""
        hidden = jax.vmap(self.network)(x).reshape(len(x), -1)
        features, offset, noise = jnp.split(hidden @ self.head, [NUM_FEATURES, self.head.shape[1] - 1], axis=1)
        added = None if self.amplitudes is None else _bounded(noise + hidden @ self.amplitudes)
        return Warped(jnp.hstack([x, features]), offset, _bounded(noise[:, 0])), added

    def __call__(self, x: Float[Array, "n inputs"]) -> Warped:
        return self.with_amplitudes(x)[0]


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
    log_level: Float[Any, ""]
    """ln of the standard deviation, between groups, of the log noise scale."""
    warp: Warp | None
    tie: Float[Any, ""] | None = None
    """For normal noise: a group's effects scale with this power of its noise. None is 1."""

    @classmethod
    def start(
        cls, likelihood: Likelihood, num_inputs: int, network: Any = None, *, intercept: float = 0, seed: Any = 0
    ) -> "FeaturePrior":
        rng, outputs = np.random.default_rng(seed), math.prod(likelihood.output_shape)
        warp = None if network is None else Warp.start(network, num_inputs, outputs)
        mean = np.zeros((1 + num_inputs + NUM_FEATURES * (warp is not None), outputs))
        log_spread, factor = mean + math.log(0.15), rng.normal(0, 0.05, (*mean.shape, RANK))
        mean[0], log_spread[0] = intercept, math.log(0.5)
        if warp is not None:  # each learned input starts as the loading of one factor
            factor[-NUM_FEATURES:] += 0.5 * np.eye(NUM_FEATURES, RANK)[:, None]
        own = likelihood.parameters()
        arrays = jax.tree.map(lambda each: np.asarray(each, np.float32), (mean, log_spread, factor, own, math.log(0.2)))
        return cls(jax.tree.map(float, likelihood), *arrays, warp=warp)  # type: ignore[misc]

    @property
    def freedom(self) -> Any:
        """Of the inverse-gamma factor on a normal group's noise variance."""
        return 2 + math.e ** (-2 * self.log_level) / 2

    def __call__(
        self, x: Float[Array, "n inputs"]
    ) -> tuple[Float[Array, "n outputs"], Float[Array, "n outputs effects"], dict[str, Any]]:
        """m(x), φ(x), and the likelihood's parameters at each row."""
        inputs, offset, log_noise = (x, 0.0, jnp.zeros(len(x), x.dtype)) if self.warp is None else self.warp(x)
        design, outputs = jnp.column_stack([jnp.ones(len(x), x.dtype), inputs]), self.mean.shape[1]
        own = design[:, None, :, None] * jnp.exp(self.log_spread) * np.eye(outputs, dtype=np.float32)[:, None]
        features = jnp.concatenate([own.reshape(len(x), outputs, -1), jnp.tensordot(design, self.factor, 1)], -1)
        noise = {"log_scale": self.own["log_scale"] + log_noise} if "log_scale" in self.own else {}
        return design @ self.mean + offset, features, self.own | noise

    def member(self, like: Theta) -> "Member":
        """The same prior, as Gaussians over the θ of a linear model of the warped inputs."""
        arrays = (np.asarray(each, float) for each in (self.mean, self.log_spread, self.factor))
        (mean, log_spread, factor), outputs = arrays, self.mean.shape[1]
        own = [np.ravel(self.own[name]).astype(float) for name in sorted(self.own)]
        centre = np.concatenate([mean[0], *own, mean[1:].ravel()])
        count = len(centre) - mean.size
        spreads = np.insert(
            np.hstack([np.diag(np.exp(log_spread.ravel())), factor.reshape(mean.size, -1)]),
            [outputs] * count,
            0,
            axis=0,
        )
        own_spreads = OWN_SPREAD * np.eye(len(centre), count, -outputs)
        levels, log_weights, tie = np.zeros(1), np.zeros(1), 1.0 if self.tie is None else float(self.tie)
        if "log_scale" in self.own and self.likelihood.is_normal:
            levels, chances, (own_spreads[outputs, 0],) = noise_grid(self.freedom)
            log_weights = np.log(chances)
        elif "log_scale" in self.own:
            own_spreads[outputs, 0] = math.exp(self.log_level)
        roots = np.stack([lower_root(np.hstack([spreads * math.exp(tie * level), own_spreads])) for level in levels])
        means = centre + levels[:, None] * (np.arange(len(centre)) == outputs)
        return Member(Gaussians(log_weights, means, roots, like).weighted(1), self.warp)


class Member(eqx.Module):
    """One part of a prior or a posterior: Gaussians over the coefficients of [1, x, any learned inputs]."""

    gaussians: Gaussians
    warp: Warp | None = None
    projection: Float[Any, "coefficients learned"] | None = None
    """The least-squares fit, on the old rows, of the learned inputs and the learned mean by [1, x]."""
    process: Process | None = None
    box_cox: BoxCox | None = None
    """If one member of a mixture has one, all do."""

    @property
    def is_plain(self) -> bool:
        """Its Gaussians are all there is to it."""
        return self.warp is None and self.process is None and self.box_cox is None

    @property
    def num_known(self) -> int:
        """The inputs that its network reads."""
        return 0 if self.projection is None else len(self.projection) - 1


class FlexiblePrior(eqx.Module):
    """A mixture of members, each of which may have a network, a process in time and a warp of the target.

    They share no θ, so it has no `log_prob`.
    """

    members: tuple[Member, ...]
