"""What a model is."""

import abc
from typing import Any, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jgprior._core.batches import count_rows
from jgprior._core.checks import checked_mask
from jgprior._core.types import Batch, Key, Theta
from jgprior.errors import InputError
from jgprior.models.likelihoods import Likelihood


@runtime_checkable
class Model(Protocol):
    """Anything with these three methods. Fitting needs only `loss`; metrics and the runner need all."""

    def init(self, key: Key) -> Theta:
        """A starting θ."""

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        """The negative log-likelihood of each row."""

    def predict(self, theta: Theta, x: Any) -> Any:
        """A NumPyro distribution with one entry per row."""


def model_of(loss_fn: Any) -> Any:
    """The model whose `loss` this is, if it has outputs under a likelihood; else None."""
    model = getattr(loss_fn, "__self__", None)
    return model if hasattr(model, "observed") and loss_fn.__name__ == "loss" else None


def trait(model: Any, name: str) -> bool:
    """What a model, or the model whose `loss` this is, declares about itself. Silence means no."""
    return bool(getattr(getattr(model, "__self__", model), name, False))


def labelled(model: Any, batch: Batch) -> tuple[Any, Any, Any] | None:
    """x, y and which of y's entries are real; or None if the batch has no such form."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 2 + trait(model, "takes_sequences")):
        return None
    return batch[0], batch[1], checked_mask("mask", batch[2]) if len(batch) == 3 else True


def check_model(model: Any, *methods: str) -> None:
    missing = [name for name in methods if not hasattr(model, name)]
    if missing:
        raise InputError(
            f"A Model is needed here, but {getattr(model, '__name__', type(model).__name__)} has no `{missing[0]}`. "
            "Make one from a network or a function with jg.models.wrap(apply, params)."
        )


def predicted(model: Model, theta: Theta, x: Any) -> Any:
    """`model.predict`, checked to be a distribution."""
    check_model(model, "predict")
    prediction = model.predict(theta, x)
    if not hasattr(prediction, "log_prob"):
        raise InputError(
            f"The model's `predict` must return a NumPyro distribution, but returned {type(prediction).__name__}. "
            "jg.models.wrap(apply, params) makes such a model from a function that returns logits or means."
        )
    return prediction


def noise_of(model: Any) -> Any:
    """Its one noise scale, or None if it has no set one."""
    return getattr(getattr(model, "likelihood", None), "noise_scale", None)


def with_noise(model: Any, noise_scale: Any) -> Any:
    """With that noise, if the model has a set one."""
    if noise_scale is None or noise_of(model) is None:
        return model
    return eqx.tree_at(lambda each: each.likelihood.noise_scale, model, jnp.asarray(noise_scale))


def check_inputs(x: Any, num_features: int) -> None:
    if np.ndim(x) != 2 or np.shape(x)[1] != num_features:
        raise InputError(f"x must have shape (n, {num_features}), one row per example, but has {np.shape(x)}.")


class Conditional(eqx.Module):
    """p(y | x, θ): a function of x, followed by a likelihood. Batches are `(x, y)`."""

    num_features: int = eqx.field(static=True)
    likelihood: Likelihood

    is_linear: ClassVar[bool] = False
    """The outputs are x·θ["weight"] + θ["bias"]."""
    draws_units: ClassVar[bool] = False
    """It has `sample_outputs`."""

    starts_afresh: ClassVar[bool] = False
    """`init` gives zeros or random numbers, never trained weights."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # Certificates rest on these traits, so a subclass that changes the function must claim them afresh.
        if vars(cls).keys() & {"outputs", "loss", "predict"}:
            for name in {"is_linear", "draws_units"} - vars(cls).keys():
                setattr(cls, name, False)
        if "init" in vars(cls) and "starts_afresh" not in vars(cls):
            cls.starts_afresh = False

    @property
    def is_convex(self) -> bool:
        return self.is_linear and self.likelihood.is_convex

    @property
    def is_quadratic(self) -> bool:
        return self.is_convex and self.likelihood.is_normal

    @property
    def has_linear_margin(self) -> bool:
        """It picks between two classes by the sign of a linear function."""
        return self.is_linear and getattr(self.likelihood, "log_odds", False)

    @abc.abstractmethod
    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        """The mean, the log-odds or the logits of each row."""

    def first_dispersion(self) -> dict[str, Any]:
        return {name: jnp.asarray(value) for name, value in self.likelihood.parameters().items()}

    def split(self, x: Any) -> tuple[Any, Any]:
        """The inputs, and the likelihood's column."""
        check_inputs(x, self.num_features + self.likelihood.has_column)
        return (x[:, :-1], x[:, -1]) if self.likelihood.has_column else (x, 1.0)

    def check_batch(self, batch: Batch) -> None:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"{type(self).__name__} takes batches of the form (x, y).")
        x, y = batch
        column = self.split(x)[1]
        count = count_rows(x, "x")
        if np.shape(y) != (count,):
            raise InputError(f"y must have shape ({count},), but has {np.shape(y)}. For a column, use y[:, 0].")
        self.likelihood.check_labels(y, column)

    def observed(self, theta: Theta, x: Any) -> tuple[Likelihood, Any, Any]:
        """The likelihood, and the outputs and the column that it reads."""
        inputs, column = self.split(x if isinstance(x, dict | tuple) else jnp.asarray(x))
        return self.likelihood, self.outputs(theta, inputs), column

    def loss(self, theta: Theta, batch: Batch) -> Float[Array, "n"]:
        self.check_batch(batch)
        likelihood, outputs, column = self.observed(theta, batch[0])
        return likelihood.checked_loss(theta, outputs, batch[1], column)

    def predict(self, theta: Theta, x: Any) -> Any:
        likelihood, outputs, column = self.observed(theta, x)
        return likelihood.distribution(theta, outputs, column)
