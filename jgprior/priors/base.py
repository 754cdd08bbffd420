"""What a prior is, and the flat one."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax.numpy as jnp

from jgprior._core.types import Scalar, Theta


@runtime_checkable
class Prior(Protocol):
    """Anything with `log_prob`. One that also has `sample(key, num_samples)` is taken to be normalised."""

    def log_prob(self, theta: Theta) -> Any:
        """The log density at one θ."""


class Flat(eqx.Module):
    """The improper uniform prior. On separable data it leaves no posterior; prefer a wide `Normal`."""

    def log_prob(self, theta: Theta) -> Scalar:
        return jnp.asarray(0.0)
