"""A network to first order in θ:  f(θ₀, x) + J(θ₀, x)·(θ − θ₀).

Noise in a trained network's weights wrecks it. Laplace's Gaussian belongs to this model instead (Immer, Korzepa and
Bauer 2021, Improving predictions of Bayesian neural nets via local linearization).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior._core.trees import split_parameters
from jgprior._core.types import Key, Theta
from jgprior.errors import InputError
from jgprior.models.base import Conditional, trait
from jgprior.models.wrapped import Wrapped


def _tangent(function: Callable[[Theta, Any], Any], origin: Theta, theta: Theta, x: Any) -> Any:
    (given, rest), start = split_parameters(theta), split_parameters(origin)[0]
    start = jax.tree.map(lambda start, given: jnp.asarray(start, given.dtype), start, given)
    step = jax.tree.map(jnp.subtract, given, start)
    outputs, change = jax.jvp(lambda parameters: function(eqx.combine(parameters, rest), x), (start,), (step,))
    return outputs + change


class _Linearised(Conditional):
    network: Conditional
    origin: Theta

    def init(self, key: Key | None = None) -> Theta:
        return self.origin

    def outputs(self, theta: Theta, x: Float[Array, "n features"]) -> Float[Array, "n ..."]:
        return _tangent(self.network.outputs, self.origin, theta, x)


def is_network(model: Any) -> bool:
    """Can it be linearised, and would that change it?"""
    return isinstance(model, Conditional | Wrapped) and not trait(model, "is_linear")


def linearised(model: Any, origin: Theta) -> Any:
    """The model whose outputs are linear in θ, and agree with this one's to first order at `origin`."""
    if isinstance(model, Wrapped):
        return dataclasses.replace(model, apply=jax.tree_util.Partial(_tangent, model.apply, model.whole(origin)))
    if not isinstance(model, Conditional):
        raise InputError("Only a built-in model, or one from jg.models.wrap, has outputs to linearise. Wrap it.")
    return model if model.is_linear else _Linearised(model.num_features, model.likelihood, model, origin)
