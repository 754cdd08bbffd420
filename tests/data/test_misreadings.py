"""Tables that invite a wrong reading, or a fit that misleads."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.data.tables import read_new_rows

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")

RNG = np.random.default_rng(0)
N = 36
BASE = pd.DataFrame({"firm": ["Acme", "Brio", "Cobalt"] * 12, "a": RNG.normal(9, 2, N).round(2)})
BASE = BASE.assign(b=RNG.integers(1, 50, N), y=RNG.normal(5, 1, N).round(2))


def read(tmp_path, frame, **options):
    frame.to_csv(tmp_path / "t.csv", index=False)
    return jg.data.read_table(tmp_path / "t.csv", "y", **options)


def new_rows(tmp_path, text, frame=BASE):
    (tmp_path / "new.csv").write_text(text)
    return read_new_rows(tmp_path / "new.csv", jg.data.Encoding.fit(read(tmp_path, frame))).features


@pytest.mark.parametrize(
    ("body", "a"),
    [
        ("Acme,1,2\n,,\nBrio,3,4\n", [1, np.nan, 3]),
        ("Acme,NA,?\nBrio,1,2\nBrio,2,2\nAcme,3,2\nBrio,4,2\n", [np.nan, 1, 2, 3, 4]),
        ("Acme,1,2\nDelta,,\n", [1, np.nan]),
        ("Acme,1,2\nBrio,3,4\nTotal,4,6\n", [1, 3, 4]),
        ("Acme,1,2\nAcme,1,2\n", [1, 1]),
    ],
    ids=["empty", "like units", "like a footnote", "like a total", "repeated"],
)
def test_predict_keeps_every_row_in_its_place(tmp_path, body, a):
    np.testing.assert_array_equal(new_rows(tmp_path, "firm,a,b\n" + body).a, a)


def test_ditto_marks_stop_with_the_line_and_an_unused_column_may_repeat(tmp_path):
    with pytest.raises(jg.InputError, match=r"row 3, column 1.*data\.read\.quotes"):
        new_rows(tmp_path, 'firm,a,b\nAcme,1,2\n",3,4\n",5,6\nBrio,7,8\n')
    assert new_rows(tmp_path, "firm,a,b,note,note\nAcme,1,2,x,z\n").a.tolist() == [1]


def test_only_real_totals_are_left_out(tmp_path):
    assert len(read(tmp_path, BASE.assign(firm=["Good", "Average", "Poor"] * 12))) == N
    parts = [pd.concat([part, part.sum().to_frame().T.assign(firm="Subtotal")]) for part in (BASE[:20], BASE[20:])]
    found = read(tmp_path, pd.concat(parts))
    np.testing.assert_allclose(found.target, BASE.y)
    assert any("22, 39" in note for note in found.notes)


def test_the_model_remembers_units_and_spellings(tmp_path):
    frame = BASE.assign(a=[f"{value}%" for value in range(1, N + 1)], b=[True, False] * 18)
    first, second = (new_rows(tmp_path, f"firm,a,b\nAcme,{cells}\n", frame) for cells in ("12%,True", "12%,1"))
    encoding = jg.data.Encoding.fit(read(tmp_path, frame))
    np.testing.assert_array_equal(encoding.inputs(first), encoding.inputs(second))
    with pytest.raises(jg.InputError, match="%"):
        new_rows(tmp_path, "firm,a,b\nAcme,12,True\n", frame)
    with pytest.raises(jg.InputError, match="€"):
        read(tmp_path, BASE.assign(a=["$10", "€10", "$12"] * 12))


@pytest.mark.parametrize(
    ("values", "types", "wanted"),
    [
        (["GG", "Gg", "gg"], {}, ["GG", "Gg", "gg"]),
        (["2.1", "2.10", "2.2"], {"c": "category"}, ["2.1", "2.10", "2.2"]),
        (["01234", "90210", "10001"], {}, ["01234", "90210", "10001"]),
        (["2.375", "1.500", "3.125"], {}, [2.375, 1.5, 3.125]),
        (["x\n" * 30 + "x", "u", "v"], {}, None),
    ],
)
def test_a_column_keeps_its_distinctions(tmp_path, values, types, wanted):
    found = read(tmp_path, BASE.assign(c=values * 12, choices=["1,3", "2", "1,2,3"] * 12), types=types).features.c
    assert found.nunique() == 3
    assert wanted is None or found[:3].tolist() == wanted


def test_days_are_used_and_serial_numbers_are_not(tmp_path):
    found = read(tmp_path, BASE.assign(day=np.arange(1, N + 1), customer_no=np.arange(N) * 3 + 50_000))
    assert list(found.features) == ["firm", "a", "b", "day"]


def test_declared_types_are_final_and_r_row_names_are_read(tmp_path):
    BASE.astype({"b": str}).assign(b=["1", "2"] * 18).astype({"b": "category"}).to_parquet(tmp_path / "t.parquet")
    assert jg.data.read_table(tmp_path / "t.parquet", "y").features.b.dtype == "category"
    BASE.rename(str).to_csv(tmp_path / "t.tsv", sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    np.testing.assert_array_equal(jg.data.read_table(tmp_path / "t.tsv", "y").features.a, BASE.a)


def test_a_frame_is_pointed_to_the_estimators():
    for call in (lambda: jg.data.read_table(BASE, "y"), lambda: jg.data.Encoding.fit(BASE)):
        with pytest.raises(jg.InputError, match="estimators"):
            call()


WORDS = ["Åse", "b;c", "d,e", 'say "hi"', "Total", "tab\there", "x|y", "Mean Machine", "two\nlines"]


@pytest.mark.long
@settings(max_examples=150)
@given(
    rows=st.lists(
        st.tuples(st.none() | st.sampled_from(WORDS), st.none() | st.integers(-(10**6), 10**6), st.integers(0, 99)),
        min_size=1,
        max_size=12,
    ),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.booleans(),
)
def test_any_table_in_any_dialect_reads_back_cell_for_cell(
    tmp_path_factory, rows, delimiter, decimal, encoding, ending, quoting, title
):
    def save(rows):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\r\n", quoting=quoting)
        writer.writerows([["Quarterly figures"], []] * title + [["word", "amount", "y"]])
        number = lambda value: "" if value is None else f"{value / 100:.2f}".replace(".", decimal)
        writer.writerows([word or "", number(amount), number(101 + y)] for word, amount, y in rows)
        path.write_bytes(text.getvalue().replace("\r\n", ending).encode(encoding))
        return path

    def check(found, rows):
        tidy = lambda word: None if pd.isna(word) else " ".join(word.split())
        assert list(map(tidy, found.word)) == [tidy(row[0]) for row in rows]
        np.testing.assert_allclose(found.amount, np.array([row[1] for row in rows], float) / 100)

    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    training = [(word, 7919 * index % 1000, index**2) for index, word in enumerate(WORDS * 3)]
    data = jg.data.read_table(save(training), "y")
    check(data.features, training)
    check(read_new_rows(save(rows), jg.data.Encoding.fit(data)).features, rows)


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_a_nearly_constant_column_counts_as_constant():
    x = BASE[["a"]].assign(c=[0.3, 0.1 + 0.2] * 18)
    model = estimators.Regressor().fit(x, BASE.y)
    np.testing.assert_allclose(model.predict(x.assign(c=0.31)), model.predict(x))


def test_a_prior_is_vague_about_a_column_that_was_constant():
    rng = np.random.default_rng(0)
    old = pd.DataFrame({"x": rng.normal(size=400), "treated": 0.0})
    prior = estimators.learn_prior(old, old.x + rng.normal(size=400), tilt_weight=0)
    new = pd.DataFrame({"x": rng.normal(size=60), "treated": [0.0, 1.0] * 30})
    with pytest.warns(jg.FitWarning, match="'treated'"):
        found = estimators.Regressor(prior).fit(new, new.x + 4 * new.treated + rng.normal(size=60)).summary()
    assert abs(found["mean"].treated - 4) < 3 * found.sd.treated < 1


def test_copies_share_a_fold(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 50)).round(2)).assign(y=rng.choice(["a", "b"], 60))
    pd.concat([frame, frame]).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out")
    assert jg.load_run("out").results.validation_error.item() > 0.5 - 3 * 0.5 / 60**0.5


def test_unseen_categories_and_far_values_bring_doubt():
    x = pd.DataFrame({"site": ["a", "b"] * 30, "x": RNG.normal(size=60)})
    model = estimators.Regressor().fit(x, 4.0 * (x.site == "a") + RNG.normal(0, 0.3, 60))
    known, unseen = model.predict(pd.DataFrame({"site": ["a", "z"], "x": 0.0}), return_std=True)[1]
    assert known < 0.5 < 1.5 < unseen
    with pytest.warns(jg.FitWarning, match="far outside"):
        model.predict(x.assign(x=500.0))


def test_a_sentinel_is_named_and_two_rows_prove_little(cli):
    BASE.assign(a=BASE.a.mask(BASE.index == 4, 99999)).to_csv("t.csv", index=False)
    message = cli("fit", "t.csv", "--target=y", "--out=out").err
    assert all(part in message for part in ("row 6", "99999", "data.read.missing"))
    Path("two.csv").write_text("x,y\n1.5,no\n7.25,yes\n")
    cli("fit", "two.csv", "--target=y", "--out=two")
    assert printed_table(cli("predict", "two", "two.csv")).p_yes.max() < 0.9


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitWarning")
def test_dropping_rare_categories_is_said():
    x = pd.DataFrame({"shop": [f"s{index % 230}" for index in range(2300)]})
    model = estimators.Regressor().fit(x, RNG.normal(size=2300))
    assert "200 commonest" in " ".join(model.notes_ + model.warnings_)


@pytest.mark.parametrize(("city", "is_noted"), [("Oslo", False), ("Malmö", True)])
def test_only_a_file_that_is_not_utf_8_is_said_to_be_windows(tmp_path, city, is_noted):
    (path := tmp_path / "t.csv").write_text(f"city,y\n{city},1.5\nBergen,2.5\nBergen,3.5\n", "cp1252")
    assert any("Windows-1252" in note for note in jg.data.read_table(path, "y").notes) == is_noted
