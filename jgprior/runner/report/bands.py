"""Charts of a prediction with its interval: along an input, or along a group's time."""

from collections.abc import Mapping
from typing import Any

from jgprior.runner.report.charts import Chart

BLUE, ORANGE, GREY, BLACK = "#1f5fa6", "#d08a00", "#7d8791", "#1d232a"


def _chart(picture: Mapping[str, Any]) -> Chart:
    times, values = picture.get("rows", ((), ()))
    ys = [*picture["mean"], *picture.get("lower", ()), *picture.get("upper", ()), *values]
    chart = Chart.of(picture["x"], ys, picture["input"], picture["outcome"], is_date=picture["is_date"])
    last = float(picture.get("last", "inf"))
    for colour, is_drawn in ((BLUE, lambda x: x <= last), (ORANGE, lambda x: x >= last)):
        along = lambda key, keep=is_drawn: [
            pair for pair in zip(picture["x"], picture.get(key, ()), strict=False) if keep(pair[0])
        ]
        chart.band(along("lower"), along("upper"), colour)
        if len(along("mean")) > 1:
            chart.line(along("mean"), colour, 2)
    rows = list(zip(times, values, strict=True))
    chart.dots([row for row in rows if row[0] <= last], BLACK)
    chart.dots([row for row in rows if row[0] > last], GREY, opacity=0.7)
    return chart


def panels(report: Mapping[str, Any]) -> dict[str, list[tuple[str, Chart]]]:
    """For the macros `profiles` and `forecasts`. The report of an earlier release has neither."""
    return {
        key: [(picture.get("label", picture["input"]), _chart(picture)) for picture in report.get(key, ())]
        for key in ("profiles", "forecasts")
    }
