"""A loop whose bounds are traced, so that one program serves any part of it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jgprior._core.trees import choose

Step = Callable[[Any, Any], Any]
Logs = Callable[[Any], Any] | None
BLOCK = 32


def in_blocks(begin: Any, end: Any, step: Step, state: Any, size: int = BLOCK, logs: Logs = None) -> Any:
    """The inner loop has a fixed length, and undoes its steps past the end."""

    def masked(index: Any, state: Any) -> Any:
        following = step(index, state)
        kept = choose(index < end, following, state)
        return kept if logs is None else eqx.tree_at(logs, kept, logs(following))

    def block(count: Any, state: Any) -> Any:
        return jax.lax.fori_loop(0, size, lambda offset, state: masked(begin + count * size + offset, state), state)

    return jax.lax.fori_loop(0, (end - begin + size - 1) // size, block, state)


def counted_loop(begin: Any, end: Any, step: Step, state: Any, size: int = BLOCK, logs: Logs = None) -> Any:
    """`lax.fori_loop`. An accelerator waits for the host at each test of a traced bound, so it goes `in_blocks`.

    Args:
        logs: Picks large arrays that need no undoing, since later steps write over what a step past the end wrote.
    """
    step = jax.jit(step, inline=True)  # traced once for both platforms
    return jax.lax.platform_dependent(
        state,
        cpu=lambda state: jax.lax.fori_loop(begin, end, step, state),
        default=lambda state: in_blocks(begin, end, step, state, size, logs),
    )
