"""Each array of θ is N(0, s²), with its own s² ~ InverseGamma(a, b) integrated out. For an array w of m entries,

ln π(w) = ln Γ(a + m/2) − ln Γ(a) − (m/2)·ln 2πb − (a + m/2)·ln(1 + ‖w‖²/2b)
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jgprior._core.checks import check_counts, checked_scalar
from jgprior._core.trees import map_parameters, split_parameters
from jgprior._core.types import Key, Number, Scalar, Theta, Thetas
from jgprior.priors.independent import as_location, check_like


class LayerScales(eqx.Module):
    """Zero-mean normal weights, whose scale in each array is learned from the rows that are fitted.

    Each array is then a multivariate t of 2a degrees. Sample under it: its mode shrinks whole layers to zero.

    Args:
        init: A θ, of which only the shapes are read.
        rate: b. Scales far below √(b/a) are ruled out, and large ones are not.
        shape: a. A large one holds every scale near √(b/a).

    >>> round(float(LayerScales(jnp.zeros(2), rate=1.0).log_prob(jnp.zeros(2))), 4)  # −ln 2π
    -1.8379
    """

    loc: Theta
    rate: Scalar
    shape: Scalar

    def __init__(self, init: Theta, *, rate: Number = 0.02, shape: Number = 1.0) -> None:
        split_parameters(init)
        self.loc = map_parameters(jnp.zeros_like, as_location(init))
        self.rate = checked_scalar("rate", rate, positive=True)
        self.shape = checked_scalar("shape", shape, positive=True)

    def _of_array(self, array: Any) -> Scalar:
        half, wide = array.size / 2, array.astype(jnp.promote_types(array.dtype, jnp.float32))
        constant = gammaln(self.shape + half) - gammaln(self.shape) - half * jnp.log(2 * math.pi * self.rate)
        return constant - (self.shape + half) * jnp.log1p(jnp.sum(wide**2) / (2 * self.rate))

    def log_prob(self, theta: Theta) -> Scalar:
        check_like(theta, self.loc)
        return sum(map(self._of_array, jax.tree.leaves(split_parameters(theta)[0])), jnp.asarray(0.0))

    def sample(self, key: Key, num_samples: int) -> Thetas:
        check_counts(num_samples=num_samples)
        parameters, rest = split_parameters(self.loc)
        leaves, structure = jax.tree.flatten(parameters)

        def draws(like: Any, keys: Key) -> Any:
            precisions = jax.random.gamma(keys[0], self.shape, (num_samples, *[1] * like.ndim)) / self.rate
            return (jax.random.normal(keys[1], (num_samples, *like.shape)) / jnp.sqrt(precisions)).astype(like.dtype)

        arrays = map(draws, leaves, jax.random.split(key, (len(leaves), 2)))
        return eqx.combine(jax.tree.unflatten(structure, arrays), rest)
