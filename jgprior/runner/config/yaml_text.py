"""YAML in and out: version 1.2, so that `1e-3` is a number and `no` is a word. It never builds objects."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError

from jgprior.data.text import read_utf8
from jgprior.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 200_000


def parse(text: str, name: str) -> Any:
    try:
        documents = [document for document in YAML(typ="safe", pure=True).load_all(text) if document is not None]
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).split(" with value")[0]
        advice = "Keep one." if isinstance(error, DuplicateKeyError) else "Indent with spaces, and quote odd text."
        raise InputError(f"{name}{f', line {mark.line + 1}' if mark else ''}: {problem}. {advice}") from None
    except RecursionError:
        raise InputError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.") from None
    if len(documents) > 1:
        raise InputError(f"{name} holds {len(documents)} YAML documents. Keep one config to a file.")
    return _plain(documents[0] if documents else None, name, 0, [MAX_VALUES])


def _plain(value: Any, name: str, depth: int, budget: list[int]) -> Any:
    """A copy made of JSON's types. Aliases are expanded, so the limits hold for what they expand to."""
    budget[0] -= 1
    if depth > MAX_DEPTH or budget[0] < 0:
        raise InputError(f"{name} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values.")
    if isinstance(value, dict):
        return {str(key): _plain(item, name, depth + 1, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name, depth + 1, budget) for item in value]
    return value if value is None or isinstance(value, int | float | str) else str(value)


def read(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB for a config. Is it a config?")
    return parse(read_utf8(path)[0].decode().replace("\xa0", " "), str(path))


def dump(value: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = None, False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(value, text)
    return text.getvalue()
