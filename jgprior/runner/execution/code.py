"""Checksums of the code that a config names, so that resuming never mixes two versions of it."""

import ast
import contextlib
import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jgprior import _catalog as catalog
from jgprior.runner.config.building import Config
from jgprior.runner.config.schema import Settings

_LIBRARY = Path(__file__).resolve().parents[2]


def named_by(settings: Settings) -> list[str]:
    """The import paths that decide a trial's result."""
    parts = settings.data, settings.model, settings.prior, settings.learn.family, *settings.metrics
    calls: list[Any] = [getattr(settings.inference, key, None) for key in ("optimizer", "schedule")]
    names = [*(part.name for part in parts), settings.certify.loss, settings.learn.curve]
    names += [call["name"] if isinstance(call, dict) else call for call in calls]
    return [name for name in names if name and catalog.is_import_path(name)]


def _file_and_root(name: str) -> tuple[Path, Path] | None:
    """The root is the folder from which the file's own imports start."""
    where = name.rpartition(":")[0]
    if where.endswith(".py"):
        return Path(where), Path(where).parent
    with contextlib.suppress(ImportError, ValueError):
        origin = getattr(importlib.util.find_spec(where), "origin", None) or ""
        if origin.endswith(".py"):
            path = Path(origin).resolve()
            return path, path.parents[where.count(".") + (path.name == "__init__.py")]
    return None


def _imported(path: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that it imports, as far as its text shows."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        start = path.parents[min(level, len(path.parents)) - 1] if level else root
        for alias in node.names:
            module = start
            for part in filter(None, f"{getattr(node, 'module', None) or ''}.{alias.name}".split(".")):
                module = module / part
                yield from filter(Path.is_file, (module.with_name(f"{part}.py"), module / "__init__.py"))


def checksums(config: Config) -> dict[str, str]:
    """Of each file that is named, and of those beside it that it imports. An installed package is not followed."""
    names = {name for trial in config.trials for name in named_by(trial.settings)}
    pending, by_path = [pair for name in sorted(names) if (pair := _file_and_root(name))], dict[str, str]()
    while pending:
        path, root = pending.pop()
        if str(path) in by_path or not path.is_file() or path.is_relative_to(_LIBRARY):
            continue
        by_path[str(path)] = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        if root.name not in ("site-packages", "dist-packages"):
            pending += [(other, root) for other in _imported(path, root)]
    return by_path
