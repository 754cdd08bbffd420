"""Which trials run together."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jgprior.runner.config.building import Trial, digest
from jgprior.runner.config.schema import Run

_VMAPPED_KEYS: Any = {
    "seed": True,
    "lam": True,
    "temperature": True,
    "prior": {"strength"},
    "inference": {"learning_rate"},
}
_CPU_GB = 2.0
_MIN_SHARING = 4
_CPU_CACHE_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Chunk:
    trials: tuple[Trial, ...]
    width: int = 1
    """The batch size of its vmap. All chunks of a family have one width, and so one compilation."""
    same_rows: bool = True


class Widths(NamedTuple):
    """The largest batch for trials that share their rows, and for trials that each have their own."""

    same_rows: int = 1
    own_rows: int = 1


def _memory_bytes(run: Run, devices: Sequence[Any]) -> float:
    if run.memory_gb:
        return run.memory_gb * 2**30
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    return limit / 2 * len(devices) if limit and devices[0].platform != "cpu" else _CPU_GB * 2**30


def widths(run: Run, row_bytes: int, total_bytes: int, devices: Sequence[Any]) -> Widths:
    if run.chunk_size:
        return Widths(run.chunk_size, run.chunk_size)
    backend, num_devices = devices[0].platform, len(devices)
    most = (16 if backend == "cpu" else 256) * num_devices
    fitting = max(1, min(int(_memory_bytes(run, devices) // total_bytes), most))
    # On a CPU, batched trials with rows of their own are slower than a loop once those rows outgrow the cache.
    cached = max(1, _CPU_CACHE_BYTES // row_bytes) * num_devices if backend == "cpu" else fitting
    return Widths(fitting, min(fitting, cached))


def _grouped(trials: Iterable[Trial], key: Callable[[Trial], Any]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return list(groups.values())


def families(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Trials that differ only in seed, λ, temperature, strength or learning rate."""
    return _grouped(trials, lambda trial: digest(trial.settings.model_dump(mode="json", exclude=_VMAPPED_KEYS)))


def chunks(family: list[Trial], widths: Widths, num_devices: int) -> Iterator[Chunk]:
    """The plan covers finished trials too, so that a resumed run repeats the unbroken run's arithmetic."""
    by_seed = _grouped(family, lambda trial: trial.settings.seed)
    same_rows = len(by_seed) == 1 or min(map(len, by_seed)) >= _MIN_SHARING
    groups = by_seed if same_rows else [family]
    max_width = widths.same_rows if same_rows else widths.own_rows
    longest = max(map(len, groups))
    width = -(-longest // -(-longest // max_width))
    if width >= num_devices > 1:
        width = min(-(-width // num_devices), max_width // num_devices) * num_devices
    for group in groups:
        for start in range(0, len(group), width):
            yield Chunk(tuple(group[start : start + width]), width, same_rows)
