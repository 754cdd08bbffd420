"""Each array of θ is N(0, s²), with its own s² ~ InverseGamma(1, b) integrated out. For an array w of m entries,

ln π(w) = ln Γ(1 + m/2) + ln b − (m/2)·ln 2π − (1 + m/2)·ln(b + ‖w‖²/2)
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jgprior._core.checks import check_counts, checked_scalar
from jgprior._core.trees import map_parameters, split_parameters
from jgprior._core.types import Key, Number, Scalar, Theta, Thetas
from jgprior.priors.independent import Normal, as_location, check_like


class LayerScales(eqx.Module):
    """Zero-mean normal weights, whose scale in each array is learned from the rows that are fitted.

    Each array is then a multivariate t of 2 degrees. Sample under it: its mode shrinks whole layers to zero.

    Args:
        init: A θ, of which only the shapes are read.
        rate: b. Scales far below √b are ruled out, and large ones are not.

    >>> round(float(LayerScales(jnp.zeros(2), rate=1.0).log_prob(jnp.zeros(2))), 4)  # −ln 2π
    -1.8379
    """

    loc: Theta
    rate: Scalar

    def __init__(self, init: Theta, *, rate: Number = 0.02) -> None:
        split_parameters(init)
        self.loc = map_parameters(jnp.zeros_like, as_location(init))
        self.rate = checked_scalar("rate", rate, positive=True)

    def at_typical_scale(self) -> Normal:
        """The normal whose precision is this prior's mean one."""
        return Normal(self.loc, jnp.sqrt(self.rate))

    def _of_array(self, array: Any) -> Scalar:
        half, wide = array.size / 2, array.astype(jnp.promote_types(array.dtype, jnp.float32))
        constant = math.lgamma(1 + half) - half * math.log(2 * math.pi)
        return constant + jnp.log(self.rate) - (1 + half) * jnp.log(self.rate + jnp.sum(wide**2) / 2)

    def log_prob(self, theta: Theta) -> Scalar:
        check_like(theta, self.loc)
        return sum(map(self._of_array, jax.tree.leaves(split_parameters(theta)[0])), jnp.asarray(0.0))

    def sample(self, key: Key, num_samples: int) -> Thetas:
        check_counts(num_samples=num_samples)
        parameters, rest = split_parameters(self.loc)
        leaves, structure = jax.tree.flatten(parameters)

        def draws(like: Any, keys: Key) -> Any:
            precisions = jax.random.exponential(keys[0], (num_samples, *[1] * like.ndim)) / self.rate
            return (jax.random.normal(keys[1], (num_samples, *like.shape)) / jnp.sqrt(precisions)).astype(like.dtype)

        arrays = map(draws, leaves, jax.random.split(key, (len(leaves), 2)))
        return eqx.combine(jax.tree.unflatten(structure, arrays), rest)
