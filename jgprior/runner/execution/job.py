"""Long computations that report progress, save checkpoints and stop when they are told to."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.resuming import Advance, Start, driver
from jgprior._core.types import Progress
from jgprior._files import read_arrays, write_arrays
from jgprior.errors import InputError
from jgprior.runner.execution.stopping import Stop
from jgprior.store.folder import FORMAT_VERSION

_SEGMENT_SECONDS = 1.0


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class Job:
    def __init__(self, checkpoint: Path, interval: float, stop: Stop, progress: Progress) -> None:
        self.checkpoint, self.interval, self.stop, self.progress = checkpoint, interval, stop, progress
        self.resumed_at: int | None = None
        self.note_history: Callable[[int, list[dict[str, float]]], None] = lambda index, rows: None
        """Of the trial with that index, so far."""
        self._parts: Counter[str] = Counter()

    @contextlib.contextmanager
    def driving(self, *, quiet: bool = False) -> Iterator[None]:
        """While entered, the library's `resumable` loops keep checkpoints beside this job's own.

        They are `quiet` where their caller reports the progress of the whole.
        """
        token = driver.set(functools.partial(self._run_part, (lambda done, total: None) if quiet else self.progress))
        try:
            yield
        finally:
            driver.reset(token)

    def _run_part(self, progress: Progress, name: str, start: Start, advance: Advance, total: int) -> Any:
        self._parts[name] += 1
        path = self.checkpoint.with_suffix(f".{name}-{self._parts[name]}.npz")
        part, began = Job(path, self.interval, self.stop, progress), time.monotonic()
        state = part.iterate(start, advance, total)
        self.resumed_at = self.resumed_at or part.resumed_at
        if time.monotonic() - began > _SEGMENT_SECONDS:  # a later part may be the one that is interrupted
            part._save(state, total)
        return state

    @functools.cached_property
    def resumes_version_1(self) -> bool:
        return self.checkpoint.is_file() and "format_version" not in read_arrays(self.checkpoint)

    def iterate(self, start: Start, advance: Advance, total: int) -> Any:
        """The state after `total` steps of `advance(state, begin, end)`, continued from any checkpoint."""
        state, done = self._restore(start) or (start(), 0)
        stride, saved_at = max(total // 200, 1), time.monotonic()
        while done < total:
            began, end = time.monotonic(), min(done + stride, total)
            state, done = jax.block_until_ready(advance(state, jnp.asarray(done), jnp.asarray(end))), end
            now = time.monotonic()
            stride = int(np.clip(stride * _SEGMENT_SECONDS / max(now - began, 1e-6), max(stride // 2, 1), 8 * stride))
            self.progress(done, total)
            if self.stop.requested or now - saved_at >= self.interval:
                self._save(state, done)
                saved_at = time.monotonic()
                self.stop.check()
        return state

    def _save(self, state: Any, done: int) -> None:
        leaves = jax.tree.leaves(eqx.filter(state, eqx.is_array))
        arrays = {str(i): jax.random.key_data(leaf) if _is_key(leaf) else leaf for i, leaf in enumerate(leaves)}
        write_arrays(
            self.checkpoint,
            {**arrays, "done": done, **({} if self.resumes_version_1 else {"format_version": FORMAT_VERSION})},
        )

    def _restore(self, start: Start) -> tuple[Any, int] | None:
        if not self.checkpoint.is_file():
            return None
        stored = read_arrays(self.checkpoint)
        stored.pop("format_version", None)
        if "done" not in stored:
            raise InputError(f"{self.checkpoint} is damaged. Delete it to start that part again.")
        done = self.resumed_at = int(stored.pop("done"))
        shapes, rest = eqx.partition(eqx.filter_eval_shape(start), lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
        wanted, structure = jax.tree.flatten(shapes)
        leaves = [
            jax.random.wrap_key_data(jnp.asarray(array)) if _is_key(like) else jnp.asarray(array)
            for array, like in zip(stored.values(), wanted, strict=False)
        ]
        if len(stored) != len(wanted) or [leaf.shape for leaf in leaves] != [like.shape for like in wanted]:
            raise InputError(
                f"{self.checkpoint} does not fit this model or these library versions. Delete it to start that part "
                "again."
            )
        return eqx.combine(jax.tree.unflatten(structure, leaves), rest), done

    def discard_checkpoint(self) -> None:
        for path in self.checkpoint.parent.glob(f"{self.checkpoint.stem}.*npz"):
            path.unlink(missing_ok=True)
