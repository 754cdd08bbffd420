import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

import jgprior as jg
from jgprior.data import sources
from jgprior.data.dataset import split_rows

SHAPES = {
    "adult": (32561, 14, 2),
    "adult_test": (16281, 14, 2),
    "mushroom": (8124, 22, 2),
    "german_credit": (1000, 24, 2),
    "ionosphere": (351, 34, 2),
    "sonar": (208, 60, 2),
    "spambase": (4601, 57, 2),
    "wine_quality_red": (1599, 11, None),
    "wine_quality_white": (4898, 11, None),
    "concrete": (1030, 8, None),
    "energy": (768, 8, None),
    "yacht": (308, 6, None),
}


@pytest.mark.parametrize("name", sources.FILES)
def test_public_files_have_their_published_shapes(name, public_data):
    data = jg.data.load(name)
    encoding = jg.data.Encoding.fit(data)
    assert (*data.features.shape, encoding.classes and len(encoding.classes)) == SHAPES[name]
    assert np.isfinite(encoding.batch(data)[0]).all()


def test_fashion_mnist(fashion_mnist):
    data = jg.data.load("fashion_mnist_test")
    assert (data.features.shape, data.features.max()) == ((10_000, 784), 1)
    assert np.bincount(data.target).tolist() == [1000] * 10


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "rows.txt").write_bytes(b"1,2\n")
    monkeypatch.delenv("JGPRIOR_DATA", raising=False)
    monkeypatch.setenv("JGPRIOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield sources.File(
            "set/rows.txt", f"http://127.0.0.1:{running.server_port}/rows.txt", hashlib.sha256(b"1,2\n").hexdigest()
        )
        running.shutdown()


@pytest.mark.long
def test_a_download_is_checked_and_cached(server, tmp_path):
    with pytest.raises(jg.InputError, match="checksum was wrong"):
        sources.fetch(server._replace(sha256="0" * 64))
    assert not (tmp_path / "cache/data/set/rows.txt").exists()
    assert sources.fetch(server).read_bytes() == b"1,2\n"
    (tmp_path / "rows.txt").unlink()
    assert sources.fetch(server) == tmp_path / "cache/data/set/rows.txt"


@pytest.mark.long
def test_without_the_file_the_error_says_what_to_put_where(server, tmp_path, monkeypatch):
    (tmp_path / "rows.txt").unlink()
    with pytest.raises(jg.InputError, match=r"Fetch http.*cache/data/set/rows.txt.*JGPRIOR_DATA"):
        sources.fetch(server)
    monkeypatch.setenv("JGPRIOR_DATA", str(tmp_path))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/rows.txt").write_text("changed")
    with pytest.raises(jg.InputError, match="sha256 differs"):
        sources.fetch(server)


def test_splits_are_disjoint_nested_and_keep_groups_whole():
    small, large = (split_rows(100, 3, n=n, pool=20, test=30) for n in (10, 50))
    assert sorted(np.concatenate(large)) == list(range(100))
    assert small.train.tolist() == large.train[:10].tolist()
    assert small.test.tolist() == large.test.tolist()
    groups = np.arange(100) % 9
    grouped = split_rows(100, 0, groups=groups)
    assert not set(groups[grouped.train]) & set(groups[grouped.test])
