"""Which trials run together."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jgprior.runner.config import Trial, digest

_VMAPPED_KEYS: Any = {"seed": True, "lam": True, "temperature": True, "prior": {"strength"}}
_MIN_SHARING = 4


@dataclasses.dataclass(frozen=True)
class Chunk:
    trials: tuple[Trial, ...]
    width: int = 1
    """The lanes of its vmap. All chunks of a family have one width, and so one compilation."""
    same_rows: bool = True


def _grouped(trials: Iterable[Trial], key: Callable[[Trial], Any]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return list(groups.values())


def families(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Trials that differ only in seed, λ, temperature or strength."""
    return _grouped(trials, lambda trial: digest(trial.settings.model_dump(mode="json", exclude=_VMAPPED_KEYS)))


def chunks(family: list[Trial], max_width: int, num_devices: int) -> Iterator[Chunk]:
    """The plan covers finished trials too, so that a resumed run repeats the unbroken run's arithmetic."""
    by_seed = _grouped(family, lambda trial: trial.settings.seed)
    same_rows = len(by_seed) == 1 or min(map(len, by_seed)) >= _MIN_SHARING
    groups = by_seed if same_rows else [family]
    longest = max(map(len, groups))
    width = -(-longest // -(-longest // max_width))
    if width >= num_devices > 1:
        width = min(-(-width // num_devices), max_width // num_devices) * num_devices
    for group in groups:
        for start in range(0, len(group), width):
            yield Chunk(tuple(group[start : start + width]), width, same_rows)
