"""Priors under which the parameters are independent."""

import abc
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import as_float, check_counts, check_range
from jgprior._core.gaussian import Gaussian
from jgprior._core.trees import flatten, split_parameters, unflatten_samples
from jgprior._core.types import Key, Scalar, Theta, Thetas, Vector
from jgprior.errors import InputError


def as_location(loc: Any) -> Theta:
    if isinstance(loc, int | float):
        return as_float(loc)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, loc)


def check_like(theta: Theta, loc: Theta) -> None:
    shapes = [jax.tree.map(np.shape, split_parameters(tree)[0]) for tree in (theta, loc)]
    described = [jax.tree.leaves_with_path(tree, is_leaf=lambda node: type(node) is tuple) for tree in shapes]
    if described[0] != described[1]:
        got, wanted = ({jax.tree_util.keystr(path): shape for path, shape in each} for each in described)
        raise InputError(f"The prior is over parameters of shapes {wanted}, but theta has {got}. Match `loc` to theta.")


class LocationScale(eqx.Module):
    loc: Theta
    scale: Any

    def __init__(self, loc: Theta, scale: Any) -> None:
        self.loc = as_location(loc)
        parameters = split_parameters(self.loc)[0]
        if eqx.is_array_like(scale):
            scale = jax.tree.map(lambda _: scale, parameters)
        try:
            self.scale = jax.tree.map(
                lambda leaf, each: None if leaf is None else as_float(each),
                parameters,
                scale,
                is_leaf=lambda node: node is None,
            )
            jax.tree.map(lambda leaf, each: jnp.broadcast_to(each, leaf.shape), parameters, self.scale)
        except (ValueError, TypeError) as error:
            raise InputError(f"`scale` must be one number, or a tree that broadcasts to `loc`: {error}") from None
        for leaf in jax.tree.leaves(self.scale):
            check_range("scale", leaf, open_ends=True)

    def _leaves(self, theta: Theta) -> Iterator[tuple[Any, Any, Any]]:
        leaves = jax.tree.leaves(split_parameters(theta)[0])
        if eqx.is_array(self.loc) and self.loc.ndim == 0:
            return ((leaf, self.loc, self.scale) for leaf in leaves)
        check_like(theta, self.loc)
        return zip(leaves, jax.tree.leaves(split_parameters(self.loc)[0]), jax.tree.leaves(self.scale), strict=True)

    def flat_parameters(self, like: Theta | None = None) -> tuple[Vector, Vector]:
        """The location and the scale of every parameter, in the order of the flattened θ."""
        pairs = [
            (jnp.broadcast_to(loc, leaf.shape), jnp.broadcast_to(scale, leaf.shape))
            for leaf, loc, scale in self._leaves(self.loc if like is None else like)
        ]
        return flatten([loc for loc, _ in pairs]), flatten([scale for _, scale in pairs])

    def log_prob(self, theta: Theta) -> Scalar:
        wide = lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))
        terms = (
            jnp.sum(self._standard_log_prob((wide(leaf) - loc) / scale) - jnp.log(scale))
            for leaf, loc, scale in self._leaves(theta)
        )
        return sum(terms, jnp.asarray(0.0))

    def sample(self, key: Key, num_samples: int) -> Thetas:
        check_counts(num_samples=num_samples)
        loc, scale = self.flat_parameters()
        return unflatten_samples(loc + scale * self._noise(key, (num_samples, len(loc)), loc.dtype), self.loc)

    @abc.abstractmethod
    def _standard_log_prob(self, z: Any) -> Any: ...

    @abc.abstractmethod
    def _noise(self, key: Key, shape: tuple[int, ...], dtype: Any) -> Any: ...


class Normal(LocationScale):
    """Independent N(loc, scale²): the L2 penalty.

    `loc` is shaped like θ. `scale` is one number or a tree like `loc`. A single number as `loc` serves any θ
    in `log_prob`, but cannot say what shape to sample.

    >>> round(float(Normal(jnp.zeros(2), 1.0).log_prob(jnp.zeros(2))), 4)  # −ln 2π
    -1.8379
    """

    is_log_concave: ClassVar[bool] = True

    def flat_gaussian(self, like: Theta | None = None) -> Gaussian:
        """Priors with this method are one Gaussian, so a KL to them is exact."""
        return Gaussian(*self.flat_parameters(like))

    def _standard_log_prob(self, z: Any) -> Any:
        return -0.5 * (z * z + math.log(2 * math.pi))

    def _noise(self, key: Key, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.random.normal(key, shape, dtype)


class Laplace(LocationScale):
    """Independent exp(−|θ − loc|/scale)/(2·scale): the L1 penalty. Arguments as in `Normal`."""

    has_kinks: ClassVar[bool] = True

    def _standard_log_prob(self, z: Any) -> Any:
        return -jnp.abs(z) - math.log(2)

    def _noise(self, key: Key, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.random.laplace(key, shape, dtype)
