import io
import json

import numpy as np
import pandas as pd
import pytest

import jgprior as jg
from jgprior.data import Encoding, cells, read_table
from jgprior.data.cells import Layout
from jgprior.data.tables import read_features

CLEAN = "size,city,count,y\n1.5,Köln,1200,yes\n-2.25,Paris,3,no\n,Köln,40,no\n4,,5,yes\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "thousands": SEMICOLONS.replace("1200", "1.200").encode(),
    "quoted thousands": CLEAN.replace("1200", '"1,200"').encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "Windows": CLEAN.encode("cp1252"),
    "padded": CLEAN.replace(",", " , ").encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n").encode(),
    "title": f"Information, 2020\n\n{CLEAN}".encode(),
    "padded title and sep line": f"sep=;\nSurvey;;;\n{SEMICOLONS}".encode(),
    "totals and a footnote": f"{CLEAN}Total,,1248,\nSource: our survey\n".encode(),
    "units": CLEAN.replace("y\n", "y\nm,-,items,-\n", 1).encode(),
    "question marks": CLEAN.replace("\n,", "\n?,").replace(",,", ",?,").encode(),
    "trailing delimiters": CLEAN.replace("\n", ",\n").encode(),
    "other spellings": CLEAN.replace(",Köln,40", ",KO\u0308LN,40")
    .replace("-2", "−2")
    .replace("5,yes", "5,Yes")
    .encode(),
}


def read(tmp_path, content, name="t.csv", **keywords):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, "y", **keywords)


def assert_clean(data):
    np.testing.assert_array_equal(data.features[["size", "count"]].T, [[1.5, -2.25, np.nan, 4], [1200, 3, 40, 5]])
    assert list(data.features) == ["size", "city", "count"]
    assert [city if isinstance(city, str) else None for city in data.features.city] == ["Köln", "Paris", "Köln", None]
    assert data.target.tolist() == ["yes", "no", "no", "yes"]


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert_clean(read(tmp_path, content))


def test_parquet_excel_and_npz_read_as_the_clean_one(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    frame.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="Notes", index=False)
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    np.savez(
        tmp_path / "t.npz",
        **{name: np.array(v if v.dtype.kind in "fi" else v.fillna("").tolist()) for name, v in frame.items()},
    )
    for name in ("t.parquet", "t.xlsx", "t.npz"):
        assert_clean(data := read_table(tmp_path / name, "y"))
        assert data.checksum == read(tmp_path, CLEAN).checksum


REFUSED = {
    "": "is empty",
    "a,y\n": "no rows",
    "a,b\n1,2\n": "no column 'y'",
    "1,2\n3,4\n": "header_row=0",
    "a,a,y\n1,2,3\n": "two columns called 'a'",
    "a,y\n1,u\n2,u\n": "only one class",
    "a,b,y\n1,2,u\n1,v\n1,2,v\n": "row 3 has 2 cells",
    "a,y\n1,u\n2,5,v\n3,v\n": "row 3 has 3 cells",
    "a,y\n1,u\n2,v\n1O,v\n": "row 4, column 'a': '1O' is not a number",
    "a,y\n1,u\n2,v\ninf,v\n": "row 4, column 'a'",
    "a;y\n1;u\n1,234;v\n": "row 3, column 'a': '1,234' could have a decimal mark",
    "a;y\n1.5;u\n2.5;u\n1,5;v\n": "row 4, column 'a'.*decimal mark",
    "a,y\n5%,u\n7,v\n": "row 3, column 'a'.*no %",
    'a,y\n1,u\n2,"v\n' + "3,u\n" * 30: "row 3.*never closed",
    'a,y\n1,u\n2,"v\n3,u\n': "row 3.*never closed",
}


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(jg.InputError, match=message):
        read(tmp_path, content)


def test_overrides_settle_it(tmp_path):
    assert read(tmp_path, "a;y\n1;u\n1,234;v\n", layout=Layout(decimal="comma")).features.a.tolist() == [1, 1.234]
    assert read(tmp_path, "a,y\n-999,u\n2,v\n", layout=Layout(missing=["-999"])).features.a.isna().tolist() == [
        True,
        False,
    ]
    assert read(tmp_path, "a,y\n10,u\n10.0,v\nx,v\n", types={"a": "category"}).features.a.tolist() == ["10", "10", "x"]


def test_a_dash_among_numbered_classes_is_missing(tmp_path):
    assert read(tmp_path, "a,y\n1,0\n2,1\n3,-\n4,1\n").target.tolist() == ["0", "1", "1"]


def test_labels_keep_their_own_spelling_and_a_category_is_not_a_total(tmp_path):
    data = read(tmp_path, "quality,y\naverage,+1\ngood,-1\naverage,+1\n")
    assert data.target.tolist() == ["+1", "-1", "+1"]


def test_limits_are_refused(tmp_path, monkeypatch):
    with pytest.raises(jg.InputError, match="2,000 columns"):
        read(tmp_path, "y," + ",".join(f"c{i}" for i in range(2000)) + "\n" + "1," * 2000 + "1\n")
    monkeypatch.setattr(cells, "MAX_ROWS", 3)
    with pytest.raises(jg.InputError, match="limits"):
        read(tmp_path, CLEAN)


def test_identifiers_are_named_and_the_target_picks_the_task(tmp_path):
    rows = np.arange(30)
    frame = pd.DataFrame({"PatientID": rows * 7 + 100, "name": [f"p{i}" for i in rows], "x": np.sin(rows)})
    for target, task in ((rows % 2, "binary"), (rows % 3, "multiclass"), (rows / 7, "regression")):
        data = read(tmp_path, frame.assign(y=target).to_csv())
        assert list(data.features) == ["x"]
        assert sum("identifier" in note for note in data.notes) == 3
        assert f"({task})" in data.notes[-1]


def test_the_encoding_matches_by_name_and_counts_surprises(tmp_path):
    encoding = Encoding.from_json(json.loads(json.dumps(Encoding.fit(read(tmp_path, CLEAN)).to_json())))
    (tmp_path / "new.csv").write_text("extra,Count,city,size\n0,,Rome,1.5\n0,312,paris,\n")
    features, notes = read_features(tmp_path / "new.csv", encoding)
    sizes = np.array([1.5, -2.25, 4])
    assert encoding.feature_names == [
        "city = Köln",
        "city = Paris",
        "city is missing",
        "count",
        "size",
        "size is missing",
    ]
    wanted = [[0, 0, -0.25, 0, (1.5 - sizes.mean()) / sizes.std(), -0.25], [-0.5, 0.75, -0.25, 0, 0, 0.75]]
    np.testing.assert_allclose(encoding.inputs(features), wanted)
    assert len(notes) == 3
    assert "1 value(s) in unseen categories ('Rome')" in notes[0]
    (tmp_path / "new.csv").write_text("count,city\n1,Paris\n")
    with pytest.raises(jg.InputError, match="lacks 'size'"):
        read_features(tmp_path / "new.csv", encoding)


def test_many_files_are_groups_and_mismatches_are_named(tmp_path):
    for name, content in {
        "a": CLEAN,
        "b": CLEAN.replace("Paris", "Rome"),
        "c": CLEAN.replace("count", "total"),
    }.items():
        (tmp_path / name).write_text(content, "utf-8")
    data = read_table([tmp_path / "a", tmp_path / "b"], "y")
    assert len(set(data.groups)) == 2
    assert any("a has no 'Rome' in column 'city'" in note for note in data.notes)
    with pytest.raises(jg.InputError, match="lacks 'count'; only it has 'total'"):
        read_table([tmp_path / "a", tmp_path / "c"], "y")
