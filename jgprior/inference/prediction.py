"""Prediction by averaging over θ, in memory that does not grow with the number of draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.batches import Rows
from jgprior._core.precision import precise_jit
from jgprior._core.trees import as_pytree, count_samples, split_parameters, take_sample
from jgprior._core.types import Batch, LossFn, Scalar, Theta, Thetas
from jgprior.models import Model
from jgprior.models.base import check_model, labelled, predicted
from jgprior.models.likelihoods.base import distributions

_NUM_BINS = 10
_ENTRIES_AT_ONCE = 2**21


def _average(fn: Callable[[Theta], tuple[Any, Any]], thetas: Thetas, num_rows: int) -> tuple[Any, Any]:
    """For `fn(theta) = (a, b)`: ln mean exp(a), and the mean of the tree b."""
    count, (parameters, rest) = count_samples(thetas), split_parameters(thetas)
    size = max(1, min(count, 64, _ENTRIES_AT_ONCE // num_rows))
    chunk = lambda rows: jax.vmap(lambda p: fn(eqx.combine(p, rest)))(take_sample(parameters, rows))

    def add(totals: Any, start: Any) -> tuple[Any, None]:
        rows = start + jnp.arange(size)
        logs, values = chunk(jnp.minimum(rows, count - 1))
        real = lambda array: (rows < count).reshape(-1, *[1] * (array.ndim - 1))
        log_total = jnp.logaddexp(totals[0], jax.nn.logsumexp(jnp.where(real(logs), logs, -jnp.inf), axis=0))
        sums = jax.tree.map(lambda total, new: total + jnp.where(real(new), new, 0).sum(0), totals[1], values)
        return (log_total, sums), None

    logs, values = jax.tree.map(lambda s: jnp.zeros(s.shape[1:], s.dtype), jax.eval_shape(chunk, jnp.arange(size)))
    (log_total, sums), _ = jax.lax.scan(jax.checkpoint(add), (logs - jnp.inf, values), jnp.arange(0, count, size))
    return log_total - jnp.log(count), jax.tree.map(lambda total: total / count, sums)


@precise_jit
def row_losses(loss_fn: LossFn, thetas: Thetas, rows: Rows) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Each row's loss under the model average, and its mean loss under one draw."""

    def both(theta: Theta) -> tuple[Any, Any]:
        losses = rows.losses(loss_fn, theta)
        return -losses, losses

    log_likelihoods, losses = _average(both, thetas, rows.count)
    return -log_likelihoods, losses


@precise_jit
def _loss_totals(loss_fn: LossFn, thetas: Thetas, rows: Rows) -> Float[Array, "2"]:
    return jnp.stack([rows.total(losses) for losses in row_losses(loss_fn, thetas, rows)])


def _mean_losses(loss_fn: LossFn, thetas: Thetas, rows: Rows) -> Float[Array, "2"]:
    return sum(_loss_totals(as_pytree(loss_fn), thetas, part) for part in rows.parts()) / rows.total_weight


def model_average_loss(
    loss_fn: LossFn, thetas: Thetas, data: Batch, *, weights: ArrayLike | None = None, where: ArrayLike | None = None
) -> Scalar:
    """CE = mean over rows of −ln mean over θ of exp(−ℓ): the loss of the model average. `data` may stream.

    >>> thetas = jnp.array([0.0, jnp.inf])  # likelihoods 1 and 0
    >>> round(float(model_average_loss(lambda theta, x: theta * x, thetas, jnp.ones(3))), 4)
    0.6931
    """
    return _mean_losses(loss_fn, thetas, Rows.checked("data", loss_fn, data, weights, where))[0]


class Prediction(NamedTuple):
    """`probabilities` for a classifier; `mean` and `sd`, noise included, for a regression."""

    probabilities: Float[Array, "n ... classes"] | None = None
    mean: Float[Array, "..."] | None = None
    sd: Float[Array, "..."] | None = None


def class_probabilities(distribution: Any) -> Any:
    dist = distributions()
    if isinstance(distribution, dist.BernoulliLogits | dist.BernoulliProbs):
        return jax.nn.sigmoid(distribution.logits[:, None] * jnp.array([-1, 1]))
    return distribution.probs if isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs) else None


@eqx.filter_jit
def predict(model: Model, thetas: Thetas, x: Any) -> Prediction:
    """The model average's class probabilities, or its mean and standard deviation."""
    x = jax.tree.map(jnp.asarray, x)
    first, num_rows = predicted(model, take_sample(thetas, 0), x), Rows(x).count
    chances = class_probabilities(first)
    if chances is not None:
        size = chances.size if chances.ndim > 2 else num_rows
        return Prediction(
            _average(lambda t: (jnp.zeros(()), class_probabilities(model.predict(t, x))), thetas, size)[1]
        )

    def moments(theta: Theta) -> tuple[Any, Any]:
        distribution = model.predict(theta, x)
        shift = distribution.mean - first.mean  # measured from one draw, so that the variance does not cancel
        return jnp.zeros(()), (shift, shift**2 + distribution.variance)

    shift, square = _average(moments, thetas, num_rows)[1]
    return Prediction(mean=first.mean + shift, sd=jnp.sqrt(square - shift**2))


class Evaluation(NamedTuple):
    loss: Scalar
    """CE, the loss of the model average."""
    gibbs_loss: Scalar
    """The mean loss of a single draw; never below CE."""
    error: Scalar | None = None
    rmse: Scalar | None = None
    calibration_error: Scalar | None = None
    """The mean distance of `reliability` from the diagonal; for a classifier, the ECE over 10 bins."""
    reliability: Float[Array, "3 bins"] | None = None
    """Stated probability, observed frequency and share of rows: of the predicted class being right, or of
    y falling below each decile."""


def _class_totals(probabilities: Any, y: Any, weights: Any) -> dict[str, Any]:
    """Of rows, or of tokens."""
    confidence = jnp.where(weights > 0, probabilities.max(-1), 0).ravel()
    right, weights = (probabilities.argmax(-1) == y).ravel(), weights.ravel()
    bins = jnp.minimum((confidence * _NUM_BINS).astype(int), _NUM_BINS - 1)
    table = jnp.stack([confidence, right, jnp.ones_like(confidence)]) * weights @ jax.nn.one_hot(bins, _NUM_BINS)
    return {"error": weights @ (~right + 0 * confidence), "labels": weights.sum(), "table": table}


@precise_jit
def _prediction_totals(model: Model, thetas: Thetas, rows: Rows) -> dict[str, Any]:
    batch, weights = rows.batch, jnp.ones(rows.count) if rows.weights is None else rows.weights
    parts = labelled(model, batch)
    if parts is None:
        return {}
    x, y, real = parts
    first = predicted(model, take_sample(thetas, 0), x)
    if first.batch_shape != jnp.shape(y):  # a density model
        return {}
    prediction = predict(model, thetas, x)
    if prediction.probabilities is not None:
        return _class_totals(prediction.probabilities, y, jnp.where(real, jnp.broadcast_to(weights.T, y.T.shape).T, 0))
    if getattr(getattr(model, "likelihood", None), "is_censored", False):  # such a time is no outcome to compare with
        return {}
    totals = {"squares": jnp.sum(weights * ((prediction.mean - y) ** 2).T)}
    if not first.is_discrete and type(first).cdf is not distributions().Distribution.cdf:
        ranks = _average(lambda theta: (jnp.zeros(()), model.predict(theta, x).cdf(y)), thetas, len(y))[1]
        levels = jnp.arange(1, _NUM_BINS) / _NUM_BINS
        below = weights @ (ranks.reshape(len(y), -1, 1) <= levels).mean(1)
        totals["table"] = jnp.stack([levels * weights.sum(), below, jnp.full_like(levels, weights.sum())])
    return totals


def evaluate(model: Model, thetas: Thetas, data: Batch, *, weights: ArrayLike | None = None) -> Evaluation:
    """Losses, error or RMSE, and calibration of the model average on `(x, y)`, or on a stream of them.

    For sequences, the losses are per sequence, and the error and the calibration are over the real tokens.
    """
    check_model(model, "loss", "predict")
    rows = Rows.checked("data", model.loss, data, weights)
    totals: dict[str, Any] = {}
    for part in rows.parts():
        new = {
            "losses": _loss_totals(as_pytree(model.loss), thetas, part),
            **_prediction_totals(model, thetas, part),
        }
        totals = jax.tree.map(jnp.add, totals, new) if totals else new
    return _from_totals(totals, rows.total_weight)


@jax.jit
def _from_totals(totals: dict[str, Any], weight: Any) -> Evaluation:
    result = Evaluation(*(totals["losses"] / weight))
    if "error" in totals:
        result = result._replace(error=totals["error"] / totals["labels"])
    if "squares" in totals:
        result = result._replace(rmse=jnp.sqrt(totals["squares"] / weight))
    if "table" in totals:
        stated, observed, counts = totals["table"]
        reliability = jnp.stack(
            [stated / jnp.maximum(counts, 1), observed / jnp.maximum(counts, 1), counts / counts.sum()]
        )
        result = result._replace(
            calibration_error=jnp.abs(stated - observed).sum() / counts.sum(), reliability=reliability
        )
    return result
