"""A group's own wandering in time: the sum of a rough Gaussian process and a smooth one.

    Cov(f(s), f(t)) = a₁²·exp(−d/ℓ₁) + a₂²·(1 + √3·d/ℓ₂)·exp(−√3·d/ℓ₂),        d = |s − t|

These are Matérn's kernels of roughness ½ and 3/2. Under normal noise the amplitudes are multiples of the group's σ, so
a noisy group also wanders more. Under any other likelihood they are on the link scale.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

TERMS = "rough", "smooth"


class Process(NamedTuple):
    """It is a pytree of floats, so that a population can hold it."""

    log_amplitudes: Float[Any, "*lanes 2"]
    log_lengths: Float[Any, "*lanes 2"]
    clock: Float[Any, "*lanes"]
    """The place of the time among [1, x]."""
    slopes: Float[Any, "*lanes inputs 2"] | None = None
    """Of `log_amplitudes` in [1, x]."""

    @property
    def feature(self) -> int:
        """The place of the time among x."""
        return round(float(np.ravel(self.clock)[0])) - 1
