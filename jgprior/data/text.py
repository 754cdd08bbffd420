"""Bytes to text, however the file was saved."""

import codecs
from pathlib import Path

from jgprior.errors import InputError

_SAVED_AS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    from charset_normalizer import from_bytes

    try:
        allowed = [codecs.lookup(encoding).name.removesuffix("-sig")] if encoding else _SAVED_AS
    except LookupError:
        raise InputError(f"There is no text encoding called {encoding!r}. Try utf-8, cp1250 or shift_jis.") from None
    # No text is too odd to be a table, so the library's limit on oddness is lifted.
    found = from_bytes(path.read_bytes(), cp_isolation=allowed, threshold=100, enable_fallback=False).best()
    if found is None:
        raise InputError(
            f"{path} is not text in {encoding or 'a usual encoding'}. Save it again as UTF-8, or set data.read.encoding."
        )
    return str(found).rstrip("\0\x1a"), found.encoding
