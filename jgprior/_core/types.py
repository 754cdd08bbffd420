"""Names for the things that are passed around."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jaxtyping import Array, ArrayLike, Float, Shaped

Theta: TypeAlias = Any
"""Any pytree. Its floating-point array leaves are the parameters; other leaves pass through."""

Thetas: TypeAlias = Any
"""A `Theta` whose parameters have a leading sample axis."""

Batch: TypeAlias = Any
"""Any pytree whose leaves share the leading axis n."""

Key: TypeAlias = Shaped[Array, "..."]
Scalar: TypeAlias = Float[Array, ""]
Vector: TypeAlias = Float[Array, "_"]
Number: TypeAlias = ArrayLike
LossFn: TypeAlias = Callable[[Theta, Batch], Any]
Penalty: TypeAlias = Callable[[Theta], Any]
Progress: TypeAlias = Callable[[int, int], Any]
"""Called with the steps done and the steps in all."""
