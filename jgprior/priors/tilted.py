"""A prior times a penalty."""

from collections.abc import Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import checked_scalar
from jgprior._core.trees import as_pytree, flatten, select_named, split_parameters
from jgprior._core.types import Number, Penalty, Scalar, Theta
from jgprior.errors import InputError
from jgprior.priors.base import Prior


def _names(spare: Iterable[str]) -> tuple[str, ...]:
    return (spare,) if isinstance(spare, str) else tuple(spare)


class Tilted(eqx.Module):
    """base(θ)·exp(−strength·regularizer(θ)), not normalised. `Tilted(base, JensenGap(...), n)` is π_J.

    π_J biases the fit however large n is, because its strength grows with n: at λ = 1 it turns a true
    probability of 10% into 17.7%. A smaller λ, or a strength below n, shrinks the bias; `cross_validate`
    chooses both.

    Args:
        spare: Names of parameters, such as `"bias"`, that keep the base as their prior. The regularizer
            sees them fixed at the base's `loc` (zero if it has none), so the tilt does not depend on them.

    >>> from jgprior.priors import Flat
    >>> float(Tilted(Flat(), jnp.sum, 2.0).log_prob(jnp.ones(3)))
    -6.0
    """

    base: Prior
    regularizer: Penalty
    strength: Scalar
    spare: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, base: Prior, regularizer: Penalty, strength: Number, *, spare: Iterable[str] = ()) -> None:
        if not isinstance(base, Prior):
            raise InputError(f"`base` must be a prior, with a log_prob method, but got {type(base).__name__}.")
        self.base = base
        self.regularizer = as_pytree(regularizer)
        self.strength = checked_scalar("strength", strength)
        self.spare = _names(spare)

    def without_spared(self, theta: Theta) -> Theta:
        """θ as the regularizer sees it."""
        if not self.spare:
            return theta
        parameters, rest = split_parameters(theta)
        loc = split_parameters(getattr(untilted(self), "loc", jnp.zeros(())))[0]
        anchors = jax.tree.map(lambda _: loc, parameters) if eqx.is_array(loc) else loc
        hold = lambda spared, leaf, anchor: jnp.full_like(leaf, anchor) if spared else leaf
        return eqx.combine(jax.tree.map(hold, select_named(parameters, self.spare), parameters, anchors), rest)

    def penalty(self, theta: Theta) -> Scalar:
        """strength·regularizer(θ)."""
        value = jnp.asarray(self.regularizer(self.without_spared(theta)))
        if value.shape != ():
            raise InputError(f"The regularizer must return one number, but returned shape {value.shape}.")
        return self.strength * value

    def log_prob(self, theta: Theta) -> Scalar:
        return self.base.log_prob(theta) - self.penalty(theta)


def tilts(prior: Prior) -> tuple[Tilted, ...]:
    """The nested tilts of a prior, outermost first."""
    return (prior, *tilts(prior.base)) if isinstance(prior, Tilted) else ()


def untilted(prior: Prior) -> Any:
    return untilted(prior.base) if isinstance(prior, Tilted) else prior


def total_penalty(prior: Prior, theta: Theta) -> Any:
    return sum(tilt.penalty(theta) for tilt in tilts(prior))


def is_proper(prior: Prior) -> bool:
    """Is the prior known to have finite mass? Penalties are taken to be bounded below."""
    return hasattr(untilted(prior), "sample")


def has_kinks(prior: Prior) -> bool:
    parts = untilted(prior), *(tilt.regularizer for tilt in tilts(prior))
    return any(getattr(part, "has_kinks", False) for part in parts)


def spared_entries(theta: Theta, spare: Iterable[str]) -> np.ndarray:
    """Which entries of the flattened θ are spared."""
    parameters = split_parameters(theta)[0]
    selected = jax.tree.leaves(select_named(parameters, _names(spare)))
    return np.repeat(selected, [leaf.size for leaf in jax.tree.leaves(parameters)])


class L1(eqx.Module):
    """θ ↦ Σ|θ|, as a regularizer for `Tilted`. `fit_map` knows it, and handles its kinks exactly."""

    has_kinks: ClassVar[bool] = True

    def __call__(self, theta: Theta) -> Scalar:
        return jnp.abs(flatten(theta)).sum()
