"""A progress bar for an estimator's long loop."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console
from rich.progress import track

from jgprior._core.resuming import Advance, Start, driver

_UPDATES = 25


@contextlib.contextmanager
def showing_progress(label: str) -> Iterator[None]:
    """Of the `resumable` loops inside, on a terminal or in a notebook. A batch job shows its own."""
    console = Console(stderr=True)
    if driver.get() is not None or not (console.is_terminal or console.is_jupyter):
        yield
        return

    def drive(name: str, start: Start, advance: Advance, total: int) -> Any:
        state, stride = start(), max(total // _UPDATES, 1)
        for begin in track(range(0, total, stride), label, console=console, transient=True):
            state = jax.block_until_ready(advance(state, jnp.asarray(begin), jnp.asarray(min(begin + stride, total))))
        return state

    token = driver.set(drive)
    try:
        yield
    finally:
        driver.reset(token)
