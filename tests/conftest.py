import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def public_data(monkeypatch):
    """The folder of public data sets. CI must have it; elsewhere its tests skip."""
    folder = Path(os.environ.get("JGPRIOR_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not (folder / "mushroom").is_dir():
        (pytest.fail if os.environ.get("JGPRIOR_REQUIRE_DATA") else pytest.skip)(
            "needs the public data sets: set JGPRIOR_DATA to their folder"
        )
    monkeypatch.setenv("JGPRIOR_DATA", str(folder))
    return folder


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("JGPRIOR_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
