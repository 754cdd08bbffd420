"""The page of a model of all groups."""

from collections.abc import Mapping
from typing import Any

from jgprior.estimators.records import on_widened
from jgprior.runner.report import single
from jgprior.runner.report.bands import panels
from jgprior.runner.report.charts import LEFT, RIGHT, Chart

_BLUE, _GREY, _BLACK = "#1f5fa6", "#aab2bb", "#1d232a"
_GROUP_COLOURS = "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00"
_MAX_NAMED, _EXTREMES = 300, 5


def _ranking(ranked: Mapping[str, Any], population: Mapping[str, Any] | None) -> dict[str, Any]:
    count, shown = ranked["count"], len(ranked["groups"])
    ranks = [1 + index * (count - 1) / max(shown - 1, 1) for index in range(shown)]
    chart = Chart.of(ranks, [*ranked["lower"], *ranked["upper"]], "rank", ranked["term"])
    chart.x_ticks = [(position, text) for position, text in chart.x_ticks if "." not in text and text != "0"]
    room = (RIGHT - LEFT) / shown
    chart.bars(zip(ranks, ranked["lower"], ranked["upper"], strict=True), _BLUE, min(0.7 * room, 2), 0.45)
    if population:
        chart.line([(1, population["mean"]), (count, population["mean"])], "#d08a00", dashes="5 4")
    if shown > _MAX_NAMED:
        chart.line(list(zip(ranks, ranked["mean"], strict=True))[:: shown // _MAX_NAMED], _BLACK)
    else:
        chart.dots(zip(ranks, ranked["mean"], strict=True), _BLACK, min(max(room, 2), 5))
    listed = range(shown) if shown <= _MAX_NAMED else [*range(_EXTREMES), *range(shown - _EXTREMES, shown)]
    rows = [
        single.line(
            ranked["groups"][index],
            {key: ranked[key][index] for key in ("mean", "lower", "upper")},
            None,
            (chart.y.low, chart.y.high),
        )
        for index in reversed(listed)
    ]
    return {
        "factor": ranked["factor"],
        "term": ranked["term"],
        "count": count,
        "shown": shown,
        "chart": chart,
        "rows": rows,
    }


def _curve(curve: Mapping[str, Any], outcome: str) -> Chart:
    population, groups = curve["population"], curve["groups"]
    xs = [x for each in (population, *groups) for x in each["x"]]
    ys = [*population["y"], *(y for each in groups for y in (*each["y"], *each["rows"][1]))]
    chart = Chart.of(xs, ys, curve["input"], outcome, curve["levels"], is_date=curve.get("is_date", False))
    for group, colour in zip(groups, _GROUP_COLOURS, strict=False):
        chart.dots(zip(*group["rows"], strict=True), colour, opacity=0.45)
        chart.line(zip(group["x"], group["y"], strict=True), colour)
    chart.line(zip(population["x"], population["y"], strict=True), _BLACK, 3)
    return chart


def _checks(checks: Mapping[str, Any], outcome: str) -> dict[str, Chart]:
    expected, seen = checks["quantiles"]
    quantiles = Chart.of(expected, [*expected, *seen], "expected residual", "residual")
    quantiles.line(zip(expected, expected, strict=True), _GREY, dashes="4 4")
    quantiles.dots(zip(expected, seen, strict=True), _BLUE)
    bars = [(fitted, float(mean) - float(sd), float(mean) + float(sd)) for fitted, mean, sd in checks["bins"]]
    binned = Chart.of(
        [bar[0] for bar in bars],
        [-1.5, 1.5, *(end for bar in bars for end in bar[1:])],
        f"fitted {outcome}",
        "residual",
    )
    for level in (-1, 0, 1):
        binned.line([(binned.x.low, level), (binned.x.high, level)], _GREY, 1, "4 4")
    binned.bars(bars, _BLUE, 2, 0.6)
    binned.dots([(fitted, mean) for fitted, mean, _ in checks["bins"]], _BLUE, 6)
    return {"quantiles": quantiles, "binned": binned}


def mixed_page(record: Mapping[str, Any], **common: Any) -> str:
    details = record["details"]
    report, curves = details["mixed_report"], details["mixed_report"]["curves"]
    return single.render(
        "mixed.html",
        target=details["encoding"]["target"]["name"],
        inputs=single.inputs_of(details["encoding"]),
        about=details["about"],
        widened=on_widened(details["about"].get("widened")),
        report=report,
        metrics=record["metrics"],
        warnings=record["warnings"],
        statements=details["statements"],
        rankings=[_ranking(each, report["effects"].get(each["term"])) for each in report["rankings"]],
        curves=[_curve(curve, report["outcome"]) for curve in curves],
        legend=[
            (group["label"], colour)
            for curve in curves[:1]
            for group, colour in zip(curve["groups"], _GROUP_COLOURS, strict=False)
        ],
        **panels(report),
        **_checks(report["checks"], report["outcome"]),
        **single.likelihood_words(report["likelihood"]),
        **single.coefficients(report["effects"], {}),
        **common,
    )
