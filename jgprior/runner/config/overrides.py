"""Dotted keys: how the command line, arms and grids change a config."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jgprior.errors import InputError
from jgprior.runner.config.yaml_text import MAX_DEPTH

_NAMED_SECTIONS = ("data", "model", "prior", "inference")
_CALLS = ("optimizer", "schedule")
"""Each is a name, or a name beside its arguments."""
_MAX_RANGE = 100_000


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"prior": "l2", "data": {"n": 5}}` as `{"prior.name": "l2", "data.n": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in _leaves(settings, prefix):
        if key in flat:
            raise InputError(f"The key {key!r} is given twice. Keep one.")
        flat[key] = value
    return flat


def _leaves(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        elif value != {} or prefix or key not in _NAMED_SECTIONS:
            yield (f"{key}.name" if not prefix and key in _NAMED_SECTIONS else f"{prefix}{key}"), value


def overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with the changes made. A new name drops the arguments that belonged to the old one."""
    result = dict(settings)
    for key, value in sorted(flattened(changes).items(), key=lambda change: not change[0].endswith(".name")):
        *path, last = _split(key)
        section = result
        for part in path:
            inner = section.get(part) or {}
            if part in _CALLS and isinstance(inner, str):
                inner = {"name": inner}
            if not isinstance(inner, dict):
                raise InputError(f"{key} cannot be set, because {part} is a value, not a section.")
            section[part] = section = dict(inner)
        if last == "name" and len(path) == 1 and section.get("name", value) != value:
            section.clear() if path == ["inference"] else section.pop("args", None)
        if last == "name" and path[1:] and path[-1] in _CALLS and section.get("name", value) != value:
            section.clear()
        section[last] = value
    return result


def _split(key: str) -> list[str]:
    if key.count(".") >= MAX_DEPTH and not key.startswith("data.types."):
        raise InputError(f"The key {key[:40]}… is past the limit of {MAX_DEPTH} levels.")
    # A column's name may itself hold dots.
    return key.split(".", 2) if key.startswith("data.types.") else key.split(".")


def normalised_grids(grids: Any) -> list[dict[str, list[Any]]]:
    grids = grids if isinstance(grids, list) else [grids] if grids else []
    if not all(isinstance(grid, dict) for grid in grids):
        raise InputError("`grid` must map keys to lists of values, as in `grid: {seed: [0, 1]}`.")
    return [{key: _axis(key, values) for key, values in flattened(grid).items()} for grid in grids]


def _axis(key: str, values: Any) -> list[Any]:
    if isinstance(values, str) and (match := re.fullmatch(r"(\d+)\.\.(\d+)", values)):
        if int(match[2]) - int(match[1]) > _MAX_RANGE:
            raise InputError(f"The range {values} of {key} is past the limit of {_MAX_RANGE:,} values.")
        return list(range(int(match[1]), int(match[2]) + 1))
    return values if isinstance(values, list) else [values]


def grid_point(point: Mapping[str, Any]) -> dict[str, Any]:
    """A value on an axis such as `prior` may be a whole section."""
    return flattened({key.removesuffix(".name") if isinstance(v, dict) else key: v for key, v in point.items()})
