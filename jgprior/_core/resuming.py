"""Long loops inside the library, which a batch job can take over to save checkpoints."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

from jgprior._core.checks import is_concrete
from jgprior._core.compiling import is_outermost

Start = Callable[[], Any]
Advance = Callable[[Any, Any, Any], Any]
driver: contextvars.ContextVar[Callable[[str, Start, Advance, int], Any] | None] = contextvars.ContextVar(
    "driver", default=None
)


def resumable(name: str, inputs: Any, start: Start, advance: Advance, total: int) -> Any:
    """The state after `total` steps of `advance(state, begin, end)`. If `inputs` are traced, it cannot pause."""
    drive = driver.get()
    if drive is None or not (is_outermost() and is_concrete(inputs)):
        return advance(start(), jnp.asarray(0), jnp.asarray(total))
    return drive(name, start, advance, total)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For preliminary fits, whose loops would otherwise meet the checkpoints of the main one."""
    token = driver.set(None)
    try:
        yield
    finally:
        driver.reset(token)
