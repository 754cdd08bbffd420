"""Bytes to text, however the file was saved."""

import codecs

from jgprior.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(content: bytes, name: str, encoding: str | None = None) -> tuple[str, str]:
    """The text with Unix line ends, and the encoding that it was read in."""
    head = content[:2000]
    if encoding is not None:
        candidates = [encoding]
    elif marked := [codec for mark, codec in _MARKS if head.startswith(mark)]:
        candidates = marked[:1]
    elif head.count(0) > len(head) / 4:
        candidates = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    else:
        candidates = ["utf-8", "cp1252"]
    for codec in candidates:
        try:
            text = content.decode(codec)
        except UnicodeError:
            continue
        except LookupError:
            raise InputError(f"There is no text encoding called {codec!r}. Try utf-8, cp1250 or shift_jis.") from None
        if "\0" not in (text := text.rstrip("\0\x1a").lstrip("\ufeff")):
            return text.replace("\r\n", "\n").replace("\r", "\n"), codec
    raise InputError(f"{name} is not text in {' or '.join(candidates)}. Save it again as UTF-8.")
