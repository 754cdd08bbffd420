"""A Gaussian over θ as a randomised predictor, and its risk on given rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, count_rows, take_rows
from jgprior._core.trees import flatten, ravel
from jgprior._core.types import Batch, Key, Scalar, Theta, Vector
from jgprior.inference.laplace import gaussian
from jgprior.learning.risks import Risk
from jgprior.models import MLP, Logistic
from jgprior.priors import MultivariateNormal, Normal
from jgprior.regularizers.statistics import exp_remainder

BATCH_SIZE = 256
_ENTRIES_AT_ONCE = 2**20


class Move(NamedTuple):
    """A posterior, in the coordinates in which its prior is a standard normal."""

    shift: Vector
    log_scale: Vector

    @property
    def kl(self) -> Scalar:
        return jnp.sum(self.shift**2 + exp_remainder(2 * self.log_scale)) / 2


class Gaussian(NamedTuple):
    """centre + root·noise. `root` is a matrix, or the vector of a diagonal one."""

    centre: Vector
    root: Float[Array, "..."]

    @classmethod
    def of(cls, prior: Normal | MultivariateNormal, like: Theta) -> "Gaussian":
        if isinstance(prior, Normal):
            return cls(*prior.flat_parameters(like))
        return cls(flatten(prior.loc), prior.colour(jnp.eye(len(prior.root), dtype=prior.root.dtype)))

    def colour(self, noise: Vector) -> Vector:
        return self.centre + (self.root @ noise if self.root.ndim == 2 else self.root * noise)

    def moved(self, move: Move) -> "Gaussian":
        return Gaussian(self.colour(move.shift), self.root * jnp.exp(move.log_scale))

    def as_prior(self, like: Theta) -> Any:
        return gaussian(ravel(like)[1](self.centre), self.root)


def has_closed_form(risk: Risk) -> bool:
    return type(risk.model) is Logistic and risk.name == "error"


def _draws_units(risk: Risk, q: Gaussian) -> bool:
    """Can a row's own θ be replaced by draws of the network's units, which are far fewer?"""
    return type(risk.model) is MLP and risk.own is None and q.root.ndim == 1


def _sampled_probabilities(key: Key, model: Any, like: Theta, q: Gaussian, x: Any) -> Any:
    return jax.nn.softmax(model.sample_outputs(key, *map(ravel(like)[1], q), x))


def _exact_error(model: Any, prior: Gaussian, rows: Batch) -> Callable[[Move, Key], Scalar]:
    x = jnp.column_stack([jnp.ones(len(rows[0]), rows[0].dtype), rows[0]]) if model.intercept else rows[0]
    signed = x * (2 * rows[1] - 1)[:, None]
    margins, projected = signed @ prior.centre, signed @ prior.root if prior.root.ndim == 2 else signed * prior.root
    squared = projected**2

    def error(move: Move, key: Key) -> Scalar:
        variance = squared @ jnp.exp(2 * move.log_scale)
        z = (margins + projected @ move.shift) * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
        return jnp.where(variance == 0, 1, jax.scipy.special.ndtr(-z)).mean()

    return error


def training_risk(risk: Risk, like: Theta, prior: Gaussian, rows: Batch) -> Callable[[Move, Key], Scalar]:
    """The empirical risk where it has a closed form; otherwise a differentiable stand-in from a minibatch."""
    if has_closed_form(risk):
        return _exact_error(risk.model, prior, rows)

    def estimate(move: Move, key: Key) -> Scalar:
        row_key, noise_key = jax.random.split(key)
        batch, q = Rows(rows).draw(row_key, BATCH_SIZE).batch, prior.moved(move)
        if _draws_units(risk, q):
            probabilities = _sampled_probabilities(noise_key, risk.model, like, q, batch[0])
            losses = risk.of_probabilities(probabilities, batch[1], smooth=True)
        else:
            noise = jax.random.normal(noise_key, (2, len(q.centre)), q.centre.dtype)
            of_noise = lambda each: risk(ravel(like)[1](q.colour(each)), batch, smooth=True)
            losses = jax.vmap(of_noise)(jnp.vstack([noise, -noise]))
        return jnp.clip(losses.mean(), 1e-6, 1)

    return estimate


def risk_by_draws(key: Key, risk: Risk, like: Theta, q: Gaussian, rows: Batch, passes: int) -> tuple[Scalar, Array]:
    """The mean loss with an independent θ for every row of every pass, and whether all lay in [0, 1]."""
    m, by_units = count_rows(rows), _draws_units(risk, q)

    def one(index: Any) -> Scalar:
        row, row_key = take_rows(rows, index[None] % m), jax.random.fold_in(key, index)
        if by_units:
            return risk.of_probabilities(_sampled_probabilities(row_key, risk.model, like, q, row[0]), row[1])[0]
        return risk(ravel(like)[1](q.colour(jax.random.normal(row_key, q.centre.shape, q.centre.dtype))), row)[0]

    size = 1024 if by_units else max(1, _ENTRIES_AT_ONCE // len(q.centre))
    values = jax.lax.map(one, jnp.arange(passes * m), batch_size=min(m, size))
    return values.mean(), ((values >= 0) & (values <= 1)).all()
