"""Distributions of data that are known, so that the true loss and Jensen gap are too."""

import abc
import hashlib
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.batches import count_rows, take_rows
from jgprior._core.checks import as_float, check_counts, check_range, checked_scalar, is_concrete
from jgprior._core.trees import as_pytree
from jgprior._core.types import Batch, Key, LossFn, Number, Penalty, Scalar, Theta
from jgprior.errors import InputError
from jgprior.models.base import trait
from jgprior.models.linear import LinearGaussian
from jgprior.regularizers import JensenGap
from jgprior.regularizers.statistics import exp_remainder


@jax.tree_util.register_pytree_node_class
class Draw(tuple):
    """A batch `(x, y)` that remembers its simulator. Bounds read this to decide what they may claim."""

    source: str

    def tree_flatten(self) -> tuple[tuple[Any, ...], str]:
        return tuple(self), self.source

    @classmethod
    def tree_unflatten(cls, source: str, leaves: Any) -> "Draw":
        draw = cls(leaves)
        draw.source = source
        return draw


class SimulatedGap(eqx.Module):
    """θ ↦ J(θ, λ) under a simulator's own distribution."""

    gap: Penalty
    loss_fn: LossFn
    lam: Scalar
    source: str = eqx.field(static=True)

    __hash__ = object.__hash__

    def __call__(self, theta: Theta) -> Scalar:
        return self.gap(theta)


class Simulator(eqx.Module):
    """A known distribution ν. To add one, subclass this and write `draw`."""

    source: str = eqx.field(static=True, init=False)

    def __post_init__(self) -> None:
        if not is_concrete(vars(self)):
            raise InputError("Build a simulator outside jit and vmap: its numbers identify its draws.")
        numbers = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(vars(self)) if eqx.is_array_like(leaf))
        self.source = f"{type(self).__name__}-{hashlib.sha256(b''.join(numbers)).hexdigest()[:12]}"

    @abc.abstractmethod
    def draw(self, key: Key, n: int) -> tuple[Any, ...]:
        """n independent rows, as a tuple of arrays."""

    def sample(self, key: Key, n: int) -> Draw:
        """n independent rows, marked as coming from this simulator."""
        check_counts(n=n)
        return Draw.tree_unflatten(self.source, self.draw(key, n))

    def population(self) -> tuple[Batch, Any]:
        """Rows and weights whose averages are expectations under ν: here 20,000 fixed Monte Carlo draws."""
        return self.draw(jax.random.key(2**31 - 1), 20_000), None

    def gap(self, loss_fn: LossFn, lam: Number = 1.0) -> SimulatedGap:
        """The true Jensen gap of `loss_fn`."""
        lam = checked_scalar("lam", lam)
        return SimulatedGap(self._gap(loss_fn, lam), as_pytree(loss_fn), lam, self.source)

    def _gap(self, loss_fn: LossFn, lam: Scalar) -> Penalty:
        rows, weights = self.population()
        return JensenGap(loss_fn, rows, lam, weights=weights)


class FiniteSimulator(Simulator):
    """ν puts `probabilities` on the rows of the tuple `outcomes`, so expectations are exact sums."""

    outcomes: tuple[Any, ...] = eqx.field(converter=lambda outcomes: jax.tree.map(jnp.asarray, outcomes))
    probabilities: Float[Array, "outcomes"] = eqx.field(converter=as_float)

    def __check_init__(self) -> None:
        check_range("probabilities", self.probabilities)
        if not isinstance(self.outcomes, tuple) or self.probabilities.shape != (count_rows(self.outcomes),):
            raise InputError("`outcomes` must be a tuple of arrays, with one row for each probability.")

    def draw(self, key: Key, n: int) -> tuple[Any, ...]:
        rows = jax.random.choice(key, len(self.probabilities), (n,), p=self.population()[1])
        return take_rows(self.outcomes, rows)

    def population(self) -> tuple[Batch, Any]:
        return self.outcomes, self.probabilities / self.probabilities.sum()


def logistic_simulator(
    key: Key, weight: ArrayLike, covariance: ArrayLike | None = None, *, support: int = 512
) -> FiniteSimulator:
    """y ~ Bernoulli(sigmoid(x·weight)), with x uniform on `support` points drawn once from N(0, covariance).

    The finite support makes every risk and Jensen gap exact. A weight of zero gives pure-noise labels.
    """
    weight = as_float(weight)
    covariance = jnp.eye(len(weight)) if covariance is None else as_float(covariance)
    x = jax.random.multivariate_normal(key, jnp.zeros_like(weight), covariance, (support,))
    margins = jnp.concatenate([-x @ weight, x @ weight])
    return FiniteSimulator((jnp.tile(x, (2, 1)), jnp.repeat(jnp.arange(2), support)), jax.nn.sigmoid(margins))


class LinearGaussianSimulator(Simulator):
    """x ~ N(0, covariance) and y = x·weight + N(0, noise_scale²). J of `LinearGaussian` is in closed form."""

    weight: Float[Array, "features"] = eqx.field(converter=as_float)
    covariance: Float[Array, "features features"] = eqx.field(converter=as_float)
    noise_scale: Scalar = eqx.field(converter=as_float, default=1.0)

    def __check_init__(self) -> None:
        check_range("noise_scale", self.noise_scale)
        if self.covariance.shape != 2 * self.weight.shape or np.linalg.eigvalsh(self.covariance)[0] <= 0:
            raise InputError(f"`covariance` must be positive definite, of shape {2 * self.weight.shape}.")

    def draw(self, key: Key, n: int) -> tuple[Any, ...]:
        input_key, noise_key = jax.random.split(key)
        x = jax.random.multivariate_normal(input_key, jnp.zeros_like(self.weight), self.covariance, (n,))
        return x, x @ self.weight + self.noise_scale * jax.random.normal(noise_key, (n,))

    def risk(self, model: LinearGaussian, theta: Theta) -> Scalar:
        """The true loss L(θ)."""
        variance, offset, log_scale = self._residual(model, theta)
        return (variance + offset) / 2 + log_scale + math.log(2 * math.pi) / 2

    def _residual(self, model: Any, theta: Theta) -> tuple[Scalar, Any, Scalar]:
        """The variance and the squared mean of the residual, in units of the model's σ², and ln σ."""
        error, log_scale = theta["weight"] - self.weight, model.likelihood.log_scale(theta)
        precision = jnp.exp(-2 * log_scale)
        variance = self.noise_scale**2 + error @ self.covariance @ error
        return variance * precision, theta.get("bias", 0.0) ** 2 * precision, log_scale

    def _gap(self, loss_fn: LossFn, lam: Scalar) -> Penalty:
        model = getattr(loss_fn, "__self__", None)
        if model is None or not (trait(model, "is_linear") and model.likelihood.is_normal):
            return super()._gap(loss_fn, lam)
        return jax.tree_util.Partial(_linear_gaussian_gap, self, model, lam)


def _linear_gaussian_gap(simulator: Any, model: LinearGaussian, lam: Scalar, theta: Theta) -> Scalar:
    variance, offset, _ = simulator._residual(model, theta)
    a = lam * variance
    # a − ln(1 + a), through the series that does not cancel when a is small.
    excess = jnp.where(a < 1, exp_remainder(jnp.log1p(jnp.minimum(a, 2))), a - jnp.log1p(a))
    return (excess + lam * offset * (a / (1 + a))) / 2


def gap_under(reference: Batch | Simulator, loss_fn: LossFn, lam: Number, weights: Any = None) -> Any:
    """J under a simulator, or under a batch that stands in for one. It serves bounds, so λ may not be negative."""
    if isinstance(reference, Simulator):
        return reference.gap(loss_fn, lam)
    return JensenGap(loss_fn, reference, checked_scalar("lam", lam), weights=weights)


def draw_rows(key: Key, source: Batch | Simulator, n: int) -> Batch:
    """A data set from a simulator, or from a pool with replacement."""
    if isinstance(source, Simulator):
        return source.sample(key, n)
    return take_rows(jax.tree.map(jnp.asarray, source), jax.random.randint(key, (n,), 0, count_rows(source)))
