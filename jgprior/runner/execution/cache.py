"""The upkeep of the folder of compiled programs.

JAX writes an entry in place and never replaces one, so an entry that a kill cut short would stay for good. Its own
size limit is not used: that fails on every write once any entry lacks its record of last use, as a kill can cause too.
"""

import contextlib
import os
import time
from pathlib import Path

import pyarrow as pa

MAX_BYTES = 2**30
_CLOCK_SLACK = 2
"""Seconds by which a file system may round the time of a write."""
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _is_whole(entry: Path) -> bool:
    """JAX compresses with zstd if that is installed and else with zlib, and both streams mark their end."""
    content = entry.read_bytes()
    codec = "zstd" if content.startswith(_ZSTD_MAGIC) else "gzip"
    try:
        return bool(pa.input_stream(pa.py_buffer(content), compression=codec).read())
    except OSError:
        return False


def tidy(folder: Path, max_bytes: int = MAX_BYTES) -> None:
    """Delete the entries that are cut short, and those that were used longest ago until the rest fit."""
    stamp, began = folder / "checked", time.time()
    # The folder may be absent or read-only, or another process may be at the same work.
    with contextlib.suppress(OSError):
        checked_until = stamp.stat().st_mtime - _CLOCK_SLACK if stamp.exists() else 0
        entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
        total = 0
        for entry, facts in sorted(entries.items(), key=lambda item: -max(item[1].st_atime, item[1].st_mtime)):
            total += facts.st_size
            if total > max_bytes or (facts.st_mtime >= checked_until and not _is_whole(entry)):
                entry.unlink(missing_ok=True)
        stamp.touch()
        os.utime(stamp, (began, began))
