"""Dates and durations are numbers of days, in frames and in files alike."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import printed_table

import jgprior as jg
from jgprior import estimators
from jgprior.data.cells import Layout

pytestmark = pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
DATES = pd.Series(pd.date_range("2023-01-06", periods=40, freq="9D"), name="day")
DAYS = (DATES - pd.Timestamp("1970-01-01")).dt.days.to_numpy(float)
SALES = 5 + 0.1 * (DAYS - DAYS[0]) + np.random.default_rng(0).normal(0, 0.5, 40)


def read(cells, **layout):
    pd.DataFrame({"day": cells, "y": np.arange(len(cells)) + 0.5}).to_csv("t.csv", index=False)
    return jg.data.read_table("t.csv", "y", layout=Layout(**layout))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%-m/%-d/%y",
        "%d-%b-%y",
        "%B %-d, %Y",
        "%-d %b %Y",
        " %F 00:00:00 ",
    ],
)
def test_spellings_of_a_date(form):
    np.testing.assert_array_equal(read(DATES.dt.strftime(form)).features.day, DAYS)


@pytest.mark.parametrize(
    ("cell", "hours"),
    [
        ("1970-01-02T06:30:00Z", 30.5),
        ("1970-01-02 06:30:00.000+02:00", 28.5),
        ("1970-01-02T06:30-0330", 34),
        ("1/13/1970 12:15 AM", 288.25),
        ("13.01.1970, 1:00 pm", 301),
        ("1970-02", 744),
        ("Feb 1970", 744),
        ("3 days 04:30:00", 76.5),
        ("-1 days +18:00:00", -6),
        ("1 day, 2:00:00", 26),
        ("100:15:00", 100.25),
        ("2 weeks", 336),
        ("90 min", 1.5),
    ],
)
def test_clocks_zones_months_and_durations(cell, hours):
    np.testing.assert_allclose(read([cell, "NA", cell]).features.day, [hours / 24, np.nan, hours / 24])


@pytest.mark.parametrize(
    "cells",
    [
        ["1:10", "1:20"],
        ["1.2.10", "1.3.0"],
        ["2010-11", "2011-12"],
        ["12-3-4", "7-1-2"],
        ["May", "June"],
        ["1/2", "3/4"],
    ],
)
def test_look_alikes_stay_categories(cells):
    assert set(read(cells * 3).features.day.cat.categories) == set(cells)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], r"row 3.*could be 2024-02-01 or 2024-01-02.*data.read.dates"),
        (["25/12/23", "26/12/23"], "could be 2025-12-23 or 2023-12-25"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 4.*is not a date"),
        (["2023-02-28", "2023-02-29"], "row 3.*is not a date"),
        (["2023-02-28", "soon", "2023-02-27"], "row 3.*'soon' is not a date"),
        (["2023-02-28 10:00Z", "2023-02-28 11:00"], "row 3.*no time zone"),
    ],
)
def test_what_could_be_misread_is_refused_by_row(cells, message):
    with pytest.raises(jg.InputError, match=message):
        read(cells)


def test_the_user_can_say_how_to_read_them():
    cells = ["01/02/1970", "03/01/1970"]
    assert read(cells, dates="dmy").features.day.tolist() == [31, 2]
    assert read(cells, dates="mdy").features.day.tolist() == [1, 59]
    assert read(cells, dates="text").features.day.dtype == "category"
    with pytest.raises(jg.InputError, match="dayfirst"):
        estimators.Regressor().fit(pd.DataFrame({"day": cells}), [1.0, 2.5])


FRAMES = {
    "timestamps": DATES,
    "zoned": DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "objects": DATES.dt.date,
    "periods": DATES.dt.to_period("D"),
    "text": DATES.dt.strftime("%F"),
    "arrow": DATES.astype("timestamp[s][pyarrow]"),
}


@pytest.mark.parametrize("kind", [*FRAMES, "polars", "repeated"])
def test_rising_sales_are_forecast_to_rise(kind):
    frame, y = FRAMES.get(kind, DATES).to_frame(), SALES
    if kind == "polars":
        frame = pytest.importorskip("polars").DataFrame({"day": DATES.dt.date.tolist()})
    if kind == "repeated":
        frame, y = pd.concat([frame] * 5), np.tile(SALES, 5)
    model = estimators.Regressor().fit(frame, y)
    for later in ("2024-06-01", datetime.date(2024, 6, 1), pd.Timestamp("2024-06-01")):
        assert model.predict(pd.DataFrame({"day": [later]}))[0] == pytest.approx(5 + 0.1 * 512, abs=1)
    summary = model.summary()
    assert summary["mean"].tolist() == pytest.approx([5, 0.1], rel=0.05)
    assert summary.unit.tolist() == ["at day = 2023-01-06", "per day"]
    with pytest.raises(jg.InputError, match="held dates"):
        model.predict(pd.DataFrame({"day": [2024]}))


def test_durations_serve_as_inputs_targets_and_exposures():
    waits = pd.to_timedelta(DAYS - DAYS[0], "D")
    by_days = estimators.Regressor().fit(pd.DataFrame({"wait": waits}), pd.Series(pd.to_timedelta(SALES, "D")))
    assert by_days.summary().loc["wait", ["mean", "unit"]].tolist() == [pytest.approx(0.1, rel=0.05), "per day"]
    assert by_days.predict(pd.DataFrame({"wait": ["2400 hours"]}))[0] == pytest.approx(15, abs=0.5)
    wards = pd.DataFrame({"stay": pd.to_timedelta([48] * 20, "h")})
    rate = estimators.Regressor(exposure="stay", prior="wide").fit(wards, [10.0] * 20).summary()["mean"].intercept
    assert np.exp(rate) == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_files_give_what_frames_do(cli, suffix):
    frame = pd.DataFrame({"day": DATES.dt.strftime("%d/%m/%Y") if suffix == "csv" else DATES, "y": SALES})
    getattr(frame, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(f"t.{suffix}", index=False)
    assert "dates from 2023-01-06 to 2023-12-23" in " ".join(
        cli("fit", f"t.{suffix}", "--target=y", "--out=out").err.split()
    )
    model = estimators.Regressor().fit(DATES.to_frame(), SALES)
    pd.testing.assert_frame_equal(estimators.load("out").summary(), model.summary(), atol=1e-8)
    assert "day (per day)" in Path("out/report.html").read_text("utf-8")
    # The model's own table showed that the day comes first.
    Path("new.csv").write_text("day\n" + ("01/06/2024" if suffix == "csv" else "2024-06-01"))
    wanted = model.predict(pd.DataFrame({"day": ["2024-06-01"]}))
    np.testing.assert_allclose(printed_table(cli("predict", "out", "new.csv")).prediction, wanted)
