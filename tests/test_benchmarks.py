"""That the benchmarks run, and that their page says what they measured. No test here judges a time."""

import gc
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments.benchmarks import page
from experiments.benchmarks.common import Row, Timing


def test_a_line_keeps_compiling_apart():
    row = Row("a fit", Timing(seconds=4.0, compiling=3.0), "a rival", Timing(2.0), "0.1 GB")
    assert page.table_line(row) == "| a fit: 0.1 GB | 1 s (3 s) | a rival, 2 s | 0.5 (2) |"
    assert page.table_line(row._replace(ours=Timing(0.01234), theirs=None, note="")) == "| a fit | 12 ms |"


def test_calls_that_took_turns_are_compared_in_pairs():
    ours, theirs = (Timing(np.median(turns), turns=np.array(turns)) for turns in ([1.0, 4, 30], [1.0, 2, 10]))
    assert page.table_line(Row("a step", ours, "without", theirs)).endswith("| 2.00 ± 0.50 |")


def test_the_manual_holds_a_whole_run_at_full_size():
    text = (Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text("utf-8")
    assert [name for name in page.NAMES if f"**{name}.**" not in text] == []
    assert "quick sizes" not in text
    assert all(section.remarks in text for section in page.SECTIONS)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", page.NAMES)
def test_each_benchmark_gives_its_lines(name, monkeypatch, public_data, fashion_mnist):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # later tests would compile everything again
    monkeypatch.setattr(gc, "collect", lambda: 0)  # which would then walk all that they have compiled
    lines = [line for line in page.lines([name], quick=True) if line.startswith(f"| **{name}.**")]
    assert len(lines) == 1 and "nan" not in lines[0]
