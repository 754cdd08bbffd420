import os
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest

from jgprior.runner.execution import cache

COMPILE = """
import warnings, jax
from jgprior.runner.config.schema import Run
from jgprior.runner.execution import devices
warnings.simplefilter("error")
devices.configure(Run())
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.mark.parametrize("compress", [zlib.compress, lambda content: pa.compress(content, "zstd", asbytes=True)])
def test_entries_that_are_cut_short_go(tmp_path, compress):
    whole = compress(os.urandom(300_000))
    for size in (0, 3, len(whole) // 2, len(whole) - 1, len(whole)):
        (tmp_path / f"{size}-cache").write_bytes(whole[:size])
        cache.tidy(tmp_path)
    assert [entry.name for entry in tmp_path.glob("*-cache")] == [f"{len(whole)}-cache"]


def test_the_entries_used_longest_ago_go_first(tmp_path):
    for day in range(1, 6):
        (entry := tmp_path / f"{day}-cache").write_bytes(zlib.compress(os.urandom(1000)))
        os.utime(entry, (86_400 * (9 if day == 1 else day), 86_400 * day))
    cache.tidy(tmp_path, 3500)
    assert sorted(entry.name for entry in tmp_path.glob("*-cache")) == ["1-cache", "4-cache", "5-cache"]


@pytest.mark.long
def test_a_run_after_a_kill_mends_the_cache_in_silence(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    run = lambda: subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment | {"JGPRIOR_CACHE": str(tmp_path)}, check=True
    )
    run()
    (entry,) = tmp_path.glob("compiled/*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    run()
    assert entry.stat().st_size > 100
