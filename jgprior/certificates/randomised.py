"""A Gaussian over θ as a randomised predictor, and its risk on given rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, take_rows
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import precise_jit
from jgprior._core.trees import ravel
from jgprior._core.types import Key, Scalar, Theta, Vector
from jgprior.certificates.risks import Risk
from jgprior.inference.prediction import class_probabilities
from jgprior.models.base import trait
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


def moved(prior: Gaussian, move: Move) -> Gaussian:
    return Gaussian(prior.colour(move.shift), prior.root * jnp.exp(move.log_scale))


def has_closed_form(risk: Risk) -> bool:
    return trait(risk.model, "has_linear_margin") and risk.name == "error"


def _draws_units(risk: Risk, q: Gaussian) -> bool:
    """Can a row's own θ be replaced by draws of the network's units, which are far fewer?"""
    return trait(risk.model, "draws_units") and risk.custom is None and q.root.ndim == 1


def _some_rows(key: Key, rows: Rows, size: int) -> Any:
    """Indices of rows, drawn independently in proportion to their weights."""
    return jax.random.choice(key, rows.count, (size,), p=rows.weights)


def mean_of(values: Any, rows: Rows) -> Scalar:
    return rows.total(values) / rows.total_weight


def _sampled_probabilities(key: Key, model: Any, like: Theta, q: Gaussian, x: Any) -> Any:
    return jax.nn.softmax(model.sample_outputs(key, *map(ravel(like)[1], (q.centre, q.root)), x))


def _exact_error(model: Any, prior: Gaussian, rows: Rows) -> Callable[[Move, Key], Scalar]:
    x, y = rows.batch
    x = jnp.column_stack([jnp.ones(len(x), x.dtype), x]) if model.intercept else x
    signed = x * (2 * y - 1)[:, None]
    margins, projected = signed @ prior.centre, prior.pull_back(signed)
    squared = projected**2

    def error(move: Move, key: Key) -> Scalar:
        variance = squared @ jnp.exp(2 * move.log_scale)
        z = (margins + projected @ move.shift) * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
        return mean_of(jnp.where((variance == 0) | (y < 0), 1, jax.scipy.special.ndtr(-z)), rows)

    return error


def training_risk(risk: Risk, like: Theta, prior: Gaussian, rows: Rows) -> Callable[[Move, Key], Scalar]:
    """The empirical risk where it has a closed form; otherwise a differentiable stand-in from a minibatch."""
    if has_closed_form(risk):
        return _exact_error(risk.model, prior, rows)

    def estimate(move: Move, key: Key) -> Scalar:
        row_key, noise_key = jax.random.split(key)
        q, batch = moved(prior, move), rows.draw(row_key, BATCH_SIZE).batch
        if rows.weights is not None:
            batch = take_rows(rows.batch, _some_rows(row_key, rows, BATCH_SIZE))
        if _draws_units(risk, q):
            probabilities = _sampled_probabilities(noise_key, risk.model, like, q, batch[0])
            losses = risk.of_probabilities(probabilities, batch[1], smooth=True)
        else:
            noise = jax.random.normal(noise_key, (2, len(q.centre)), q.centre.dtype)
            of_noise = lambda each: risk(ravel(like)[1](q.colour(each)), batch, smooth=True)
            losses = jax.vmap(of_noise)(jnp.vstack([noise, -noise]))
        return jnp.clip(losses.mean(), 1e-6, 1)

    return estimate


def risk_by_draws(key: Key, risk: Risk, like: Theta, q: Gaussian, rows: Rows, passes: int) -> tuple[Scalar, Array]:
    """The mean loss with an independent θ for every row of every pass, and whether all lay in [0, 1]."""
    m, by_units, order = rows.count, _draws_units(risk, q), jnp.arange(passes * rows.count) % rows.count
    if rows.weights is not None:  # drawn by weight, so that every term still lies in [0, 1]
        order = _some_rows(jax.random.fold_in(key, passes * m), rows, passes * m)

    def one(index: Any) -> Scalar:
        row, row_key = take_rows(rows.batch, order[index][None]), jax.random.fold_in(key, index)
        if by_units:
            return risk.of_probabilities(_sampled_probabilities(row_key, risk.model, like, q, row[0]), row[1])[0]
        return risk(ravel(like)[1](q.colour(jax.random.normal(row_key, q.centre.shape, q.centre.dtype))), row)[0]

    size = 1024 if by_units else max(1, _ENTRIES_AT_ONCE // len(q.centre))
    values = jax.lax.map(one, jnp.arange(passes * m), batch_size=min(m, size))
    return values.mean(), ((values >= 0) & (values <= 1)).all()


@precise_jit
def randomised_probabilities(key: Key, model: Any, like: Theta, q: Gaussian, x: Any) -> Float[Array, "n classes"]:
    """Each row's class probabilities under a θ of its own."""

    def one(arguments: Any) -> Any:
        theta = ravel(like)[1](q.sample(arguments[0], 1)[0])
        return class_probabilities(model.predict(theta, arguments[1][None]))[0]

    size = max(1, min(len(x), _ENTRIES_AT_ONCE // len(q.centre)))
    return jax.lax.map(one, (jax.random.split(key, len(x)), x), batch_size=size)
