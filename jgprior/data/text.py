"""Bytes to text, however the file was saved."""

from pathlib import Path

import chardet

from jgprior.errors import InputError

_SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def read_utf8(path: Path, encoding: str | None = None) -> tuple[bytes, str]:
    """The text as UTF-8, and the name of the encoding that it was saved in."""
    raw = path.read_bytes().removesuffix(b"\x1a")  # DOS's mark of the end
    if encoding is None and raw.isascii() and b"\0" not in raw:  # converting would cost more than parsing
        return raw, "ascii"
    name = encoding or chardet.detect(raw, include_encodings=_SAVED_AS, max_bytes=len(raw) + 1)["encoding"] or "utf-8"
    try:
        return raw.decode(name).removeprefix("\ufeff").rstrip("\0").encode(), name
    except LookupError:
        raise InputError(f"There is no text encoding called {name!r}. Try utf-8, cp1250 or shift_jis.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in {name}. Save it again as UTF-8, or set data.read.encoding.") from None
