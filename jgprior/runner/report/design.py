"""The page of `jgprior design`."""

from typing import Any

import numpy as np

from jgprior.decisions.borrowing import Comparison
from jgprior.decisions.trial import TwoArmTrial
from jgprior.runner.report.charts import Chart, figure
from jgprior.runner.report.single import render

_STYLES = ("#1f5fa6", "none"), ("#d08a00", "7 3"), ("#58626d", "2 3")
_TITLES = {"type_1_error": "Type I error", "power": "Power"}


def rule_in_words(trial: TwoArmTrial, effect: float) -> str:
    margin = f" by {figure(trial.margin)}" if trial.margin else ""
    return (
        f"The arms' sizes are {trial.sizes[0]:g} (control) and {trial.sizes[1]:g} (treated). The trial succeeds if the "
        f"probability that the treated arm is {trial.better}{margin} ends above {trial.threshold:g}. Power is for a "
        f"true difference of {effect:g}."
    )


def overview(comparison: Comparison) -> list[dict[str, Any]]:
    """For each prior: its figures at the learned prior's median, and the worst over all the values that are drawn."""
    median, rows = comparison.trials["learned"].control_values(0.5), []
    for name, curve in comparison.curves.groupby("prior", sort=False):
        trial, worst = comparison.trials[name], curve.loc[curve.type_1_error.idxmax()]
        treated = np.clip(median + np.array([trial.sign * trial.margin, comparison.effect]), *trial.outcome.values)
        error, power = trial.success(median, treated)
        rows.append(
            {
                "prior": name,
                f"type I error at {figure(float(median))}": f"{error:.3f}",
                "power there": f"{power:.3f}",
                "greatest type I error": f"{worst.type_1_error:.3f} at {figure(worst.control)}",
            }
        )
    return rows


def _chart(comparison: Comparison, column: str) -> Chart:
    curves, learned = comparison.curves, comparison.trials["learned"]
    top = 1 if column == "power" else max(curves[column].max(), 1 - learned.threshold)
    unit = "rate" if learned.outcome.is_count else "mean"
    chart = Chart.of(curves.control, [0, top], f"true control {unit}", "chance of success")
    usual = learned.control_values([0.05, 0.95])
    chart.band([(value, 0) for value in usual], [(value, top) for value in usual], "#9db8d6")
    for (_, curve), (colour, dashes) in zip(curves.groupby("prior", sort=False), _STYLES, strict=False):
        chart.line(zip(curve.control, curve[column], strict=True), colour, 2, dashes)
    return chart


def design_page(trial: TwoArmTrial, comparison: Comparison) -> str:
    return render(
        "design.html",
        name="A two-arm trial",
        description=rule_in_words(trial, comparison.effect),
        charts=[(title, _chart(comparison, column)) for column, title in _TITLES.items()],
        legend=list(zip(comparison.trials, _STYLES, strict=False)),
        rows=overview(comparison),
    )
