"""`${key}` in a value stands for that key's value, and `$${` for a plain `${`."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from jgprior.errors import InputError, suggest

MAX_CHARACTERS = 10_000
MAX_DEPTH = 20
_TOKEN = re.compile(r"\$\$\{|\$\{([^{}]*)\}")


def _map_text(change: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def escaped(value: Any) -> Any:
    """Text that will be read back as it is."""
    return _map_text(lambda text: text.replace("${", "$${"), value)


def expanded(value: Any, known: Callable[[], Mapping[str, Any]]) -> Any:
    """`known` gives every key's value, by its dotted name. A reference that stands alone keeps that value's type."""
    known, pending, values = functools.cache(known), list[str](), dict[str, Any]()

    def lookup(key: str) -> Any:
        if key not in known():
            raise InputError(
                f"Bad config: ${{{key}}} names no key with one value. {suggest(key, known())} For the text itself, "
                f"write $${{{key}}}."
            )
        if key in pending or len(pending) > MAX_DEPTH:
            raise InputError(f"Bad config: ${{{key}}} refers to itself, or through more than {MAX_DEPTH} keys.")
        if key not in values:
            pending.append(key)
            values[key] = _map_text(of_text, known()[key])
            if len(str(values[key])) > MAX_CHARACTERS:
                raise InputError(f"Bad config: ${{{key}}} is past the limit of {MAX_CHARACTERS:,} characters.")
            pending.pop()
        return values[key]

    def of_text(text: str) -> Any:
        whole = _TOKEN.fullmatch(text)
        if whole and whole[1] is not None:
            return lookup(whole[1])
        return _TOKEN.sub(lambda token: "${" if token[1] is None else str(lookup(token[1])), text)

    return _map_text(of_text, value)
