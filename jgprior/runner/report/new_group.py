"""The opening of a prior's page: old groups, what was learned, a new group, and every method on one axis."""

from collections.abc import Mapping
from typing import Any

from jgprior.runner.report.bands import BLACK, BLUE, GREY
from jgprior.runner.report.charts import Chart

_COLOURS = "#1f5fa6", "#d08a00", "#2e8b57", "#b5403a", "#7a5aa6", "#58626d"


def panels(example: Mapping[str, Any]) -> dict[str, list[tuple[str, Chart]]]:
    """All share their scales."""
    if not example:
        return {}
    learned, stages = example["learned"], example.get("stages", ())
    values = [
        *learned["lower"],
        *learned["upper"],
        *(y for _, ys in [*example["old"], example.get("new", ((), ()))] for y in ys),
    ]
    empty_chart = lambda: Chart.of(
        learned["x"], values, learned["input"], learned["outcome"], is_date=learned["is_date"]
    )

    def banded(curve: Mapping[str, Any]) -> Chart:
        chart, along = empty_chart(), lambda key: zip(curve["x"], curve[key], strict=True)
        chart.band(along("lower"), along("upper"), BLUE)
        chart.line(along("mean"), BLUE, 2)
        return chart

    old, arriving = empty_chart(), []
    for index, points in enumerate(example["old"]):
        old.dots(zip(*points, strict=True), _COLOURS[index % len(_COLOURS)], opacity=0.7)
    for stage in stages:
        chart, count, points = banded(stage), stage["count"], list(zip(*example["new"], strict=True))
        chart.dots(points[count:], GREY, opacity=0.6)
        chart.dots(points[:count], BLACK, 7)
        arriving.append((f"After {count} of its rows" if count else "Before any of its rows", chart))
    return {
        "lesson": [("Some old groups, by colour", old), ("What was learned", banded(learned))],
        "arriving": arriving,
    }
