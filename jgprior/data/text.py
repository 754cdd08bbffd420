"""Bytes to text, however the file was saved."""

import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jgprior.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _candidates(head: bytes) -> list[str]:
    if marked := [codec for mark, codec in _MARKS if head.startswith(mark)]:
        return marked[:1]
    if head.count(0) > len(head) / 4:
        return ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    return ["utf-8-sig", "cp1252"]


def find_encoding(path: Path, given: str | None = None) -> str:
    """The first likely encoding that the whole file is valid in."""
    with path.open("rb") as file:
        candidates = [given] if given else _candidates(file.read(2000))
    for codec in candidates:
        try:
            with path.open(encoding=codec) as text:
                if not any("\0" in block.rstrip("\0") for block in iter(partial(text.read, 2**22), "")):
                    return codec
        except UnicodeError:
            continue
        except LookupError:
            raise InputError(f"There is no text encoding called {codec!r}. Try utf-8, cp1250 or shift_jis.") from None
    raise InputError(f"{path} is not text in {' or '.join(candidates)}. Save it again as UTF-8, or name its encoding.")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """With Unix line ends, and without stray byte-order or end-of-file marks."""
    with path.open(encoding=encoding) as file:
        for line in file:
            yield line.lstrip("\ufeff").rstrip("\0\x1a")
