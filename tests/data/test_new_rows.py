"""A model reads new rows as it read the old: their dates, their zone and their groups' labels."""

import copy
import datetime

import numpy as np
import pandas as pd
import pytest
from simulated import printed_table

import jgprior as jg
from jgprior.estimators import GroupedClassifier, GroupedRegressor, Regressor, learn_prior

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
HOURS = pd.Series(pd.date_range("2024-03-09 12:00", periods=40, freq="h", tz="America/New_York"))
NOISE = np.random.default_rng(0).normal(0, 0.01, 40)


def along(cells):
    """A model whose prediction is the place among these cells."""
    return Regressor().fit(pd.DataFrame({"t": cells}), np.arange(40) + NOISE)


def predicted(model, *cells):
    return model.predict(pd.DataFrame({"t": cells})).round().tolist()


def test_day_and_month_keep_their_order():
    model = along(pd.date_range("2024-10-20", periods=40).strftime("%d/%m/%Y"))
    assert predicted(model, "01/11/2024", "2024-11-02") == [12, 13]
    with pytest.raises(jg.InputError, match="row 1 .*'11/14/2024' is no date in the order dmy"):
        predicted(model, "01/11/2024", "11/14/2024")


@pytest.mark.parametrize("cells", [HOURS, HOURS.astype(object)], ids=["typed", "objects"])
def test_a_time_with_no_zone_is_on_the_models_clock(cells):
    model = along(cells)
    assert predicted(model, *HOURS[[1, 30]].dt.tz_localize(None)) == [1, 30]
    assert predicted(model, "2024-03-09 13:00") == predicted(model, "2024-03-09T18:00Z") == [1]
    with pytest.raises(jg.InputError, match="skip or show twice"):
        predicted(model, "2024-03-10 02:30")


def test_a_clock_that_is_not_known_is_refused():
    with pytest.raises(jg.InputError, match="has no time zone"):
        predicted(along(HOURS.astype(str)), "2024-03-09 13:00")
    with pytest.raises(jg.InputError, match="has a time zone"):
        predicted(along(HOURS.dt.tz_localize(None)), HOURS[1])


@pytest.mark.parametrize("stray", ["unknown", "03/04/2024", 7])
def test_every_cell_among_date_objects_is_checked(stray):
    cells = [*pd.date_range("2024-01-01", periods=150).date, stray]
    with pytest.raises(jg.InputError, match=f"row 150 .*{stray}.* is not a date"):
        Regressor().fit(pd.DataFrame({"t": cells}), np.arange(151.0))


def test_periods_and_coarse_arrays_are_days(tmp_path):
    months, y = pd.period_range("2023-01", periods=14, freq="M"), np.arange(14) + 0.5
    starts = (months.start_time - pd.Timestamp("1970-01-01")).days
    pd.DataFrame({"t": months.where(y > 1), "y": y}).to_parquet(tmp_path / "t.parquet")
    np.testing.assert_equal(jg.data.read_table(tmp_path / "t.parquet", "y").arrays["t"], np.r_[np.nan, starts[1:]])
    waits = (np.arange(14) ** 2).astype("timedelta64[D]")
    np.savez(tmp_path / "t.npz", t=months.start_time.to_numpy("datetime64[M]"), wait=waits, y=y)
    arrays = jg.data.read_table(tmp_path / "t.npz", "y").arrays
    np.testing.assert_equal([arrays["t"], arrays["wait"]], [starts, np.arange(14) ** 2])
    np.savez(tmp_path / "t.npz", wait=np.arange(14).astype("timedelta64[M]"), y=y)
    with pytest.raises(jg.InputError, match="no fixed length"):
        jg.data.read_table(tmp_path / "t.npz", "y")


def grouped(labels):
    x = pd.DataFrame({"g": pd.Series(labels).repeat(6)}).reset_index(drop=True)
    y = 10 * (x.index // 6) + np.random.default_rng(0).normal(size=len(x))
    return x, y, GroupedRegressor("g", prior="ml").fit(x, y)


LABELS = {
    "days": pd.date_range("2024-01-01", periods=3),
    "times": pd.date_range("2024-01-01", periods=3, freq="12h"),
    "zoned": pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo"),
    "months": pd.period_range("2024-01", periods=3, freq="M"),
    "durations": pd.to_timedelta([1, 2, 3], "D"),
    "truths": [False, True],
    "numbers": [1.0, 2.5, 30.0],
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_are_the_same_groups_from_any_file(cli, kind):
    x, _, model = grouped(LABELS[kind])
    model.save("model.npz")
    table, names = x.assign(other=1.5), ["t.csv", "t.parquet"]
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    if kind in ("days", "times", "truths", "numbers"):
        table.to_excel("t.xlsx", index=False)
        names.append("t.xlsx")
    for name in names:
        np.testing.assert_allclose(printed_table(cli("predict", "model.npz", name)).prediction, model.predict(x))


def test_a_date_is_its_timestamp():
    x, _, model = grouped(LABELS["days"])
    np.testing.assert_equal(model.predict(x.assign(g=x.g.dt.date)), model.predict(x))
    assert len(model.partial_fit(pd.DataFrame({"g": [datetime.date(2024, 1, 2)]}), [9.0]).group_summary()) == 3


def test_leading_zeros_do_not_depend_on_the_batch():
    x, y, model = grouped([6, 7, 8])
    later, target = pd.DataFrame({"g": ["077", "77", "007"]}), [3.0, 4.0, 11.0]
    at_once, in_turn = copy.deepcopy(model).partial_fit(later, target), copy.deepcopy(model)
    for row in (1, 0, 2):
        in_turn.partial_fit(later[row : row + 1], target[row : row + 1])
    assert len(at_once.group_summary()) == len(in_turn.group_summary()) == 4
    np.testing.assert_allclose(at_once.predict(later), in_turn.predict(later))
    both, y = pd.concat([x.astype(str), later], ignore_index=True), np.r_[y, target]
    with pytest.warns(jg.FitNote, match="one group: '7' and '007'; '77' and '077'"):
        assert len(model.fit(both, y).group_summary()) == 4
    assert "from 4 groups" in learn_prior(None, y, both.g).description


def test_indexes_that_disagree_are_named():
    x, y = pd.DataFrame({"t": np.arange(40.0) ** 2}), pd.Series(NOISE)
    with pytest.raises(jg.InputError, match=r"another order.*y.loc\[X.index\]"):
        Regressor().fit(x, y[::-1])
    with pytest.warns(jg.FitNote, match="paired by position"):
        Regressor().fit(x, y.set_axis(y.index + 100))


@pytest.mark.long
@pytest.mark.optimised
def test_a_first_batch_may_lack_some_of_the_classes():
    x = pd.DataFrame({"g": np.arange(60) % 6})
    model = GroupedClassifier("g").partial_fit(x, np.arange(60) // 6 % 2, classes=[0, 1, 2])
    before = model.predict_proba(x[:1])[0, 2]
    model.partial_fit(x[:1], [2], classes=[0, 1, 2])
    assert model.classes_.tolist() == [0, 1, 2] and 0 < before < model.predict_proba(x[:1])[0, 2]
    with pytest.raises(jg.InputError, match="`classes` lists"):
        model.partial_fit(x[:1], [0], classes=[0, 1])
