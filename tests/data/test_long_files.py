"""In a long file Arrow reads the plainly numeric columns. That may change nothing but the time."""

import numpy as np
import pandas as pd
import pytest

import jgprior as jg
from jgprior.data.cells import Layout, is_numbers
from jgprior.data.formats import read_cells
from jgprior.data.locating import Wanted
from jgprior.data.records import Records

ROWS = 600
NUMBERS = np.random.default_rng(0).normal(size=(ROWS, 3)).round(2)
LINES = ["a,dose,site,y", *(f"{a},{1 + i % 12 / 10:.2f},s{i % 3},{y}" for i, (a, _, y) in enumerate(NUMBERS))]
TOTAL = f",{sum(1 + i % 12 / 10 for i in range(ROWS)):.2f},,{NUMBERS[:, 2].sum():.2f}"
LATE_ROWS = [
    "1.5,1.1,s0,2",
    ",,,",
    "",
    ",1.10,s0,",
    "NA,1.10,s0,2",
    "nan,1.10,s0,2",
    "1e999,1.10,s0,2",
    "oops,1.10,s0,2",
    " 1.5 ,1.10,s0,2",
    '"1,5",1.10,s0,2',
    '"1.5",1.10,"s\n0",2',
    '1.5,1.10,",2',
    '1.5,1.10, "s0",2',
    "5%,1.10,s0,2",
    "1.5,1.10,s0",
    "1.5,1.10,s0,2,7",
    "1.5,1.10,sí,2",
    "-99,1.10,s0,2",
    "# a comment",
    LINES[0],
    TOTAL,
]
OPTIONS = [
    {},
    {"types": {"dose": "category"}},
    {"group": "dose"},
    {"layout": Layout(missing=["-99"])},
    {"layout": Layout(header_row=0)},
]


def outcome(path, options):
    try:
        data = jg.data.read_table(path, "c4" if options.get("layout") == Layout(header_row=0) else "y", **options)
    except jg.InputError as error:
        return str(error)
    groups = None if data.groups is None else data.groups.tolist()
    return data.features.assign(y=data.target).to_csv(), data.notes, data.lines.tolist(), data.formats, groups


def assert_as_text(path, monkeypatch, every_option=OPTIONS):
    quickly = [outcome(path, options) for options in every_option]
    with monkeypatch.context() as patch:
        patch.setattr(Records, "with_numbers", Records.as_text)
        assert quickly == [outcome(path, options) for options in every_option]


def test_decimals_are_read_as_numbers_and_keep_their_spelling_as_labels(tmp_path):
    (path := tmp_path / "t.csv").write_text("\n".join([*LINES, "1.5,1.1,s0,2"]))
    assert list(map(is_numbers, read_cells(path, Layout(), Wanted(["y"])).arrays)) == [True, True, False, True]
    np.testing.assert_array_equal(jg.data.read_table(path, "y").features["a"], pd.read_csv(path)["a"])
    assert jg.data.read_table(path, "y", group="dose").groups[[1, -1]].tolist() == ["1.10", "1.1"]


@pytest.mark.long
@pytest.mark.parametrize("row", LATE_ROWS)
def test_a_late_surprise_is_met_as_in_a_short_file(tmp_path, monkeypatch, row):
    for lines in ([*LINES, row], [*LINES[:500], row, *LINES[500:]]):
        (path := tmp_path / "t.csv").write_text("\n".join(lines) + "\n")
        assert_as_text(path, monkeypatch)


@pytest.mark.parametrize(
    "top", [['"a","dose","site","y"'], ['"a\nb",dose,site,y'], ["sep=,", LINES[0]], ["p,q,r,s", "0.50,1.50,site,y"]]
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_kind_of_header_is_met_as_in_a_short_file(tmp_path, monkeypatch, top, end):
    (path := tmp_path / "t.csv").write_bytes(end.join([*top, *LINES[1:], top[-1], ",1.10,s0,"]).encode())
    assert_as_text(path, monkeypatch, OPTIONS[:1])


def test_a_column_of_decimals_settles_the_mark_of_another(tmp_path):
    (path := tmp_path / "t.csv").write_text("a;b;y\n" + "".join(f"{a};1.234;{y}\n" for a, _, y in NUMBERS))
    assert set(jg.data.read_table(path, "y").features["b"]) == {1.234}


def test_names_with_backslashes_match_only_themselves(tmp_path):
    (path := tmp_path / "t.csv").write_text("\\alpha,\\Eta\n1,2.5\n\\alpha,\\Eta\n3,4.5\n5,6.5\n")
    assert jg.data.read_table(path, "\\Eta").lines.tolist() == [2, 4, 5]
