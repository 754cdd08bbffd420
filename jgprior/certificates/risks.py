"""Losses in [0, 1], which a certificate can cover."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.batches import Rows, take_rows
from jgprior._core.types import Batch, LossFn, Theta
from jgprior.errors import InputError
from jgprior.inference.prediction import class_probabilities
from jgprior.models import Model
from jgprior.models.base import labelled, predicted

Risks = Float[Array, "n"]
_SHARPNESS = 3.0
_MAX_CLASSES = 2**16


def floored(probabilities: Any, floor: float, num_classes: int) -> Any:
    return (1 - num_classes * floor) * probabilities + floor


def majority_error(labels: Any, shares: Any) -> Any:
    """Of always answering the commonest class. A label below 0 is a class that the predictor cannot answer."""
    totals = jnp.bincount(jnp.asarray(labels).astype(int) + 1, shares, length=_MAX_CLASSES)
    return 1 - totals[1:].max() / (len(labels) if shares is None else 1)


class Risk(eqx.Module):
    """The error rate, the bounded log-loss, or the user's own loss. A sequence's is the mean over its tokens."""

    model: Model
    name: str = eqx.field(static=True)
    floor: float = eqx.field(static=True)
    custom: LossFn | None = None

    @classmethod
    def of(cls, model: Model, loss: str | LossFn, floor: float, theta: Theta, data: Batch) -> "Risk":
        if callable(loss):
            return cls(model, "loss", floor, loss)
        if loss not in ("error", "log_loss"):
            raise InputError(f"`loss` must be 'error', 'log_loss' or a function with values in [0, 1], not {loss!r}.")
        shape = jax.eval_shape(lambda: class_probabilities(predicted(model, theta, take_rows(data, slice(1))[0])))
        if shape is None:
            raise InputError(
                f"The {loss} certificate is for classification. For regression, pass your own loss in [0, 1]."
            )
        if shape.ndim > 2 and loss == "error":
            return cls(model, "token_error", floor)
        if not 0 < floor * shape.shape[-1] < 1:
            raise InputError(f"`floor` must lie between 0 and 1/{shape.shape[-1]}, but got {floor}.")
        return cls(model, loss, floor)

    @property
    def unit(self) -> float:
        """What a risk of 1 is in the loss's own units."""
        return -math.log(self.floor) if self.name == "log_loss" else 1.0

    def __call__(self, theta: Theta, batch: Batch, *, smooth: bool = False) -> Risks:
        if self.custom is not None:
            return Rows(batch).losses(self.custom, theta)
        chances = class_probabilities(self.model.predict(theta, batch[0]))
        if chances.ndim == 2:
            return self.of_probabilities(chances, batch[1], smooth=smooth)
        _, y, real = labelled(self.model, batch) or batch
        risks = self.of_probabilities(chances.reshape(y.size, -1), y.ravel(), smooth=smooth).reshape(y.shape)
        return risks.sum(1, where=real) / jnp.maximum(jnp.broadcast_to(real, y.shape).sum(1), 1)

    def of_probabilities(self, probabilities: Float[Any, "n classes"], y: Any, *, smooth: bool = False) -> Risks:
        """With `smooth`, what training descends: the error has no gradient, so a sharpened softmax stands in."""
        truth = jax.nn.one_hot(y, probabilities.shape[1], dtype=bool)
        right = jnp.where(truth, probabilities, 0).sum(1)
        if self.name == "log_loss":
            return jnp.clip(-jnp.log(floored(right, self.floor, truth.shape[1])) / self.unit, 0, 1)
        if self.name == "margin":  # convex in the probabilities, and at least ½ wherever they pick a wrong class
            return jnp.clip((1 - right + jnp.where(truth, 0, probabilities).max(1)) / 2, 0, 1)
        if smooth:
            return jnp.where(truth, 0, jax.nn.softmax(_SHARPNESS * jnp.log(probabilities + 1e-12))).sum(1)
        return (~(right > jnp.where(truth, 0, probabilities).max(1))).astype(right.dtype)  # a tie or NaN is an error
