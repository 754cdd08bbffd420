"""A group's Gaussian process in time: the sum of a rough one and a smooth one.

    Cov(f(s), f(t)) = a₁²·exp(−d/ℓ₁) + a₂²·(1 + √3·d/ℓ₂)·exp(−√3·d/ℓ₂),        d = |s − t|

These are Matérn's kernels of roughness ½ and 3/2.
"""

from typing import Any, NamedTuple

from jaxtyping import Float

TERMS = "rough", "smooth"


class Process(NamedTuple):
    """The sum of two Matérn processes in time, of roughness ½ and 3/2, which each group adds to its outputs.

    Under normal noise the amplitudes are multiples of the group's σ. Otherwise they are on the link scale.
    """

    log_amplitudes: Float[Any, "*batch 2"]
    log_lengths: Float[Any, "*batch 2"]
