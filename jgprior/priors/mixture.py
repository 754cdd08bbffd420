"""Mixtures of priors, and priors on finitely many θ."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jgprior._core.checks import as_float, check_range
from jgprior._core.trees import (
    count_samples,
    flatten,
    flatten_samples,
    map_parameters,
    parameter_axis,
    take_sample,
)
from jgprior._core.types import Key, Scalar, Theta, Thetas
from jgprior.errors import InputError


def _logits(weights: Any, count: int) -> Float[Array, "components"]:
    if weights is None:
        return jnp.zeros(count)
    check_range("weights", weights)
    if jnp.shape(as_float(weights)) != (count,):
        raise InputError(f"`weights` needs one entry for each of {count} components, not {as_float(weights).shape}.")
    return jnp.log(as_float(weights))


class Mixture(eqx.Module):
    """Σₖ weightₖ·componentₖ(θ), for normalised priors.

    `components` is a list of priors, or one prior whose arrays carry a leading component axis, as `vmap`
    makes it. `weights` need not sum to one.
    """

    components: Any
    logits: Float[Array, "components"]

    def __init__(self, components: Sequence[Any] | Any, weights: ArrayLike | Sequence[float] | None = None) -> None:
        listed = isinstance(components, Sequence)
        if not all(hasattr(each, "sample") for each in (components if listed else [components])):
            raise InputError("A mixture's components must be normalised priors. Tilt the mixture instead.")
        self.components = tuple(components) if listed else components
        self.logits = _logits(weights, len(components) if listed else count_samples(components))

    def over_components(self, fn: Any) -> Any:
        """`fn(component)` for each, stacked."""
        if isinstance(self.components, tuple):
            return map_parameters(lambda *leaves: jnp.stack(leaves), *map(fn, self.components))
        return eqx.filter_vmap(fn, in_axes=parameter_axis, out_axes=parameter_axis)(self.components)

    def log_prob(self, theta: Theta) -> Scalar:
        return jax.nn.logsumexp(
            self.over_components(lambda prior: prior.log_prob(theta)) + jax.nn.log_softmax(self.logits)
        )

    def sample(self, key: Key, num_samples: int) -> Thetas:
        choice_key, draw_key = jax.random.split(key)
        chosen = jax.random.categorical(choice_key, self.logits, shape=(num_samples,))
        return take_sample(
            self.over_components(lambda prior: prior.sample(draw_key, num_samples)), (chosen, jnp.arange(num_samples))
        )


class Discrete(eqx.Module):
    """A prior on finitely many θ, the leading axis of `atoms`. The log-marginal and R are then exact sums."""

    atoms: Thetas
    logits: Float[Array, "atoms"]

    def __init__(self, atoms: Thetas, weights: ArrayLike | None = None) -> None:
        self.atoms = map_parameters(jnp.asarray, atoms)
        self.logits = _logits(weights, count_samples(atoms))

    def log_prob(self, theta: Theta) -> Scalar:
        matches = (flatten_samples(self.atoms) == flatten(theta)).all(axis=1)
        return jax.nn.logsumexp(jax.nn.log_softmax(self.logits), where=matches)

    def sample(self, key: Key, num_samples: int) -> Thetas:
        return take_sample(self.atoms, jax.random.categorical(key, self.logits, shape=(num_samples,)))
