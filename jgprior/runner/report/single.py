"""The page of one fit, or of one prior. Its figures are inline SVG, which needs no plotting library."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jgprior.estimators.records import on_widened
from jgprior.runner.report import new_group
from jgprior.runner.report.bands import panels
from jgprior.runner.report.charts import figure
from jgprior.runner.report.escaping import printable

_MAX_TERMS = 100
_MAX_FORESTS = 4
_LIKELIHOODS = {
    "classes": ("a logistic likelihood", "On the scale of log-odds."),
    "ordinal": ("an ordinal likelihood", "On the scale of log-odds of a higher level; a|b is a cut-point."),
    "binomial": ("a binomial likelihood", "On the scale of log-odds."),
    "poisson": ("a Poisson likelihood", "On the scale of the log rate."),
    "negative_binomial": ("a negative binomial likelihood", "On the scale of the log rate."),
    "weibull": ("a Weibull likelihood", "On the scale of log time."),
    "lognormal": ("a lognormal likelihood", "On the scale of the logarithm of the median."),
    "gamma": ("a gamma likelihood", "On the scale of the logarithm of the mean."),
    "student_t": ("Student t noise", "In the target's units."),
    "normal": ("normal noise", "In the target's units."),
}
_METHODS = {
    "test_loss": "This prior, and the new group's rows",
    "test_linear_loss": "A linear mixed model",
    "test_no_pooling_loss": "A line through the new group's rows alone",
    "test_complete_pooling_loss": "One line through all the old groups",
}
Row = Mapping[str, Any]


def render(template: str, **values: Any) -> str:
    as_text = lambda value: printable(value) if type(value) is str and "\n" not in value else value
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, finalize=as_text)
    pages.filters["figure"] = figure
    return pages.get_template(template).render(**values)


def _ends(row: Row | None) -> list[float]:
    numbers = [float(row[key]) for key in ("lower", "mean", "upper")] if row else []
    return numbers if all(map(math.isfinite, numbers)) else []


def line(name: str, row: Row, other: Row | None, span: Sequence[float]) -> dict[str, Any]:
    low, high = min(span, default=0), max(span, default=0)
    percent = lambda value: round(4 + 92 * min(max((value - low) / ((high - low) or 1), -0.04), 1.04), 1)
    between = lambda each, key="": f"{figure(each[key + 'lower'])} to {figure(each[key + 'upper'])}"
    ratio = next((key for key in row if key.endswith("_ratio") and row[key] != "nan"), None)
    return {
        "name": f"{name} ({row['unit']})" if row.get("unit") else name,
        "mean": figure(row["mean"]),
        "interval": between(row),
        "ratio": f"{figure(row[ratio])} ({between(row, ratio + '_')})" if ratio else "",
        "beside": f"{figure(other['mean'])} ({between(other)})" if other else "",
        "marks": list(map(percent, _ends(row))),
        "other": list(map(percent, _ends(other))),
        "zero": percent(0) if low <= 0 <= high else None,
    }


def coefficients(rows: Mapping[str, Row], prior: Mapping[str, Row]) -> dict[str, Any]:
    shown = list(rows.items())[:_MAX_TERMS]
    lines = [line(name, row, prior.get(name), [0, *_ends(row), *_ends(prior.get(name))]) for name, row in shown]
    ratio = next((key.replace("_", " ") for _, row in shown[:1] for key in row if key.endswith("_ratio")), None)
    return {"coefficients": lines, "hidden": len(rows) - len(shown), "ratio": ratio}


def likelihood_words(name: str) -> dict[str, str]:
    return dict(
        zip(
            ("likelihood", "scale"),
            _LIKELIHOODS.get(name, (f"the likelihood {name}", "On the link scale.")),
            strict=True,
        )
    )


def inputs_of(encoding: Mapping[str, Any]) -> str:
    names = list(dict.fromkeys(column["name"] for column in encoding["columns"]))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more columns" if len(names) > 8 else "") or "no inputs"


def fit_page(record: Mapping[str, Any], **common: Any) -> str:
    details = record["details"]
    report, encoding = details["report"], details["encoding"]
    kind = (
        details["likelihood"]
        if details["likelihood"] != "auto"
        else "classes"
        if encoding["target"]["levels"]
        else "normal"
    )
    values = {
        **likelihood_words(kind),
        **panels(report),
        **coefficients(report.get("coefficients", {}), report.get("prior_coefficients", {})),
    }
    if "loss" in report:
        gain, error = map(float, report["gain"])
        verdict = f"{'better' if gain > 0 else 'worse'} by {figure(abs(gain))}"
        verdict = verdict if abs(gain) > 2 * error else f"no clear gain, at {figure(gain)}"
        check = list(zip(*(report["check"][key] for key in ("labels", "observed", "expected")), strict=True))
        check = [(label, float(observed), float(expected)) for label, observed, expected in check]
        values |= {
            "verdict": f"{verdict} ± {error:.2g}.",
            "calibration": [list(map(float, point)) for point in zip(*report["calibration"], strict=True)],
            "check": check,
            "tallest": max(max(row[1:]) for row in check),
        }
    return render(
        "fit.html",
        target=encoding["target"]["name"],
        inputs=inputs_of(encoding),
        about=details["about"],
        widened=on_widened(details["about"].get("widened")),
        report=report,
        warnings=record["warnings"],
        statements=details.get("statements", ()),
        **values,
        **common,
    )


def _rivals(losses: Mapping[str, Row]) -> list[dict[str, Any]]:
    span = [end for row in losses.values() for end in _ends(row)]
    lines = {key: line(words, losses[key], None, span) for key, words in _METHODS.items() if key in losses}
    return [each | {"is_prior": key == "test_loss"} for key, each in lines.items()]


def prior_page(report: Mapping[str, Any], warnings: Sequence[str], advice: Sequence[str], **common: Any) -> str:
    forests = []
    for term, row in list(report["coefficients"].items())[:_MAX_FORESTS] if report["groups"] else ():
        groups = {label: terms[term] for label, terms in report["groups"].items() if term in terms}
        ends, means = _ends(row), [float(each["mean"]) for each in groups.values()]
        # A group with few rows has an interval that would squeeze the others, so it may run off the edge.
        span = [*means, *(end + (end - ends[1]) / 2 for end in ends)]
        lines = [line(label, each, None, span) for label, each in groups.items()]
        forests.append((term, [*lines, line("a new group", row, None, span) | {"is_prior": True}]))
    units = {"trials": "trials", "exposure": "units of exposure"}.get(report["role"], "rows")
    values = likelihood_words(report["likelihood"]) | coefficients(report["coefficients"], {}) | panels(report)
    values |= new_group.panels(report.get("story", {})) | {
        "rivals": _rivals(report.get("rivals", {}).get("losses", {}))
    }
    return render(
        "prior.html", report=report, warnings=warnings, advice=advice, forests=forests, units=units, **values, **common
    )
