"""A run's figures. They use no global pyplot state, and read no text as mathematics."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from jgprior.runner.report.escaping import printable
from jgprior.runner.report.results import Run
from jgprior.runner.report.tables import cell, groups, headline

STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MAX_PANELS = 24
_MAX_TICKS = 6
_MARKERS = "osD^vP*X<>"


class Drawing(NamedTuple):
    name: str
    caption: str
    figure: Figure


def _label(text: Any) -> str:
    text = printable(str(text))
    return text if len(text) <= 48 else f"{text[:24]}…{text[-23:]}"


def _panels(count: int, columns: int, width: float = 4.0, height: float = 3.0) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns + 0.5, height * rows + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _log_scale(axis: Any) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    low, high = axis.get_view_interval()
    axis.set_major_formatter(plain)
    axis.set_minor_formatter(NullFormatter() if high > 8 * low else plain)


def _finite_stats(frame: pd.DataFrame, by: str, metric: str) -> pd.DataFrame:
    with np.errstate(invalid="ignore"):
        stats = frame.groupby(by, sort=by != "series")[metric].agg(["mean", "sem", "max"])
    return stats.assign(sem=stats["sem"].fillna(0), infinite=np.isinf(stats["max"]))


def _draw_metric(
    axes: Any, frame: pd.DataFrame, x: str | None, metric: str, colours: dict[str, int], log_y: bool
) -> None:
    if x is None or frame[x].nunique() == 1:
        stats = _finite_stats(frame, "series", metric)
        for rank, (series, row) in enumerate(stats.iterrows()):
            if row.infinite:
                axes.text(0.98, rank, "infinite", ha="right", va="center", transform=axes.get_yaxis_transform())
            else:
                axes.errorbar(row["mean"], rank, xerr=row["sem"], fmt="o", color=f"C{colours[str(series)]}")
        axes.set_yticks(range(len(stats)), [_label(series) for series in stats.index])
        axes.set(
            xlabel=_label(metric + (f" at {x} = {cell(frame[x].iloc[0])}" if x else "")), ylim=(len(stats) - 0.5, -0.5)
        )
    else:
        for (series,), group in groups(frame, ["series"]):
            stats, index = _finite_stats(group, x, metric), colours[series]
            finite, style = (
                stats[~stats.infinite],
                {"color": f"C{index}", "marker": _MARKERS[index % 10], "markersize": 4},
            )
            axes.errorbar(finite.index, finite["mean"], finite["sem"], capsize=2, label=" " + _label(series), **style)
            for position in stats.index[stats.infinite]:
                axes.text(
                    position, 0.97, "∞", color=f"C{index}", ha="center", va="top", transform=axes.get_xaxis_transform()
                )
        axes.update_datalim([(frame[x].min(), 1), (frame[x].max(), 1)], updatey=False)
        axes.autoscale_view()
        if frame[x].min() > 0 and frame[x].max() >= 10 * frame[x].min():
            _log_scale(axes.xaxis)
        if frame[x].nunique() <= _MAX_TICKS:
            positions = frame[x].dropna().unique()
            axes.set_xticks(positions, [f"{position:g}" for position in positions])
            axes.tick_params("x", which="minor", bottom=False, labelbottom=False)
        axes.set(xlabel=_label(x), ylabel=_label(metric))
    if log_y and (frame[metric].dropna() > 0).all():
        _log_scale(axes.xaxis if x is None or frame[x].nunique() == 1 else axes.yaxis)


def _results(run: Run) -> Iterator[Drawing]:
    done, plot = run.done, run.config.study.plot
    numeric = lambda name: name in done and done[name].dtype.kind in "fi"
    metrics = [name for name in plot.y or headline(run)[:2] if numeric(name)]
    varying = [axis for axis in run.axes if done[axis].nunique(dropna=False) > 1]
    x = plot.x if plot.x and numeric(plot.x) else next(filter(numeric, varying), None)
    panel_keys = [axis for axis in varying if axis in ("data.name", "inference.name") and len(varying) > 1]
    series_keys = [axis for axis in varying if axis != x and axis not in panel_keys]
    if not metrics or not varying:
        return
    name = lambda row: ", ".join(
        cell(row[k]) if k == "arm" or k.endswith(".name") else f"{k} = {cell(row[k])}" for k in series_keys
    )
    done = done.assign(series=[name(row) for _, row in done.iterrows()])
    colours = {series: index for index, series in enumerate(done.series.unique())}
    cells = [(title, frame, metric) for title, frame in groups(done, panel_keys) for metric in metrics][:_MAX_PANELS]
    figure, panels = _panels(len(cells), len(metrics) if 1 < len(metrics) <= 4 else 2)
    for axes, (title, frame, metric) in zip(panels, cells, strict=True):
        _draw_metric(axes, frame, x, metric, colours, plot.log_y)
        axes.set_title(_label(", ".join(map(cell, title))))
    handles = {
        label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if len(handles) > 1:
        figure.legend(
            handles.values(), handles.keys(), loc="outside upper center", ncols=min(3, len(panels) + 1), frameon=False
        )
    heading = "Learning curves" if x == "data.n" else "Results"
    yield Drawing(
        heading.lower().replace(" ", "_"), f"{heading}: the mean over seeds, with one standard error.", figure
    )


def _with_detail(run: Run, name: str) -> pd.DataFrame:
    return run.done[[bool(run.records[trial]["details"].get(name)) for trial in run.done.index]]


def _describe(run: Run, row: Any) -> str:
    return ", ".join(cell(row[k]) if k == "arm" or k.endswith(".name") else f"{k} = {cell(row[k])}" for k in run.axes)


def _history(run: Run) -> Iterator[Drawing]:
    history = run.history.replace([np.inf, -np.inf], np.nan)
    columns = [name for name in history.columns[2:] if history[name].notna().any()]
    if not columns:
        return
    figure, panels = _panels(len(columns), 3, 3.4)
    arms = groups(run.results[run.results.index.isin(history.trial)], run.axes)[:_MAX_PANELS]
    for index, (_, trials) in enumerate(arms):
        by_step = history[history.trial.isin(trials.index)].groupby("step")
        for axes, name in zip(panels, columns, strict=True):
            mean, error = by_step[name].mean(), by_step[name].sem().fillna(0)
            label = " " + _label(_describe(run, trials.iloc[0]))
            axes.plot(mean, color=f"C{index}", marker="o" if len(mean) == 1 else None, label=label)
            axes.fill_between(mean.index, mean - error, mean + error, color=f"C{index}", alpha=0.2, linewidth=0)
            axes.set(xlabel="step", ylabel=name)
    if len(arms) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    caption = "Training history: the mean over the seeds that were still training, with one standard error."
    yield Drawing("history", caption, figure)


def _calibration(run: Run) -> Iterator[Drawing]:
    frame = _with_detail(run, "reliability")
    if not len(frame):
        return
    others = [axis for axis in run.axes if axis != "arm"]
    points = groups(frame, others)
    points = [points[0], points[-1]] if len(points) > 1 else points
    figure, panels = _panels(len(points), 2, 4.0, 3.6)
    for axes, (values, at_point) in zip(panels, points, strict=True):
        axes.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        for arm, group in groups(at_point, ["arm"] if "arm" in run.axes else []):
            stated, observed, shares = np.array(
                [run.records[t]["details"]["reliability"] for t in group.index], float
            ).transpose(1, 0, 2)
            filled = shares.sum(0) > 0
            pooled = [(each * shares).sum(0)[filled] / shares.sum(0)[filled] for each in (stated, observed)]
            axes.plot(*pooled, marker="o", markersize=3, label=" " + _label("".join(arm)))
        axes.set(xlabel="stated probability", ylabel="observed frequency", title=_label(", ".join(map(cell, values))))
    if "arm" in run.axes:
        panels[0].legend(frameon=False, fontsize=7)
    rows = run.records[frame.index[0]]["details"].get("reliability_rows", "the test rows")
    caption = f"Calibration of the predicted class, or of the predicted deciles, on {rows}. The diagonal is perfect."
    yield Drawing("calibration", caption, figure)


def _coefficients(run: Run) -> Iterator[Drawing]:
    frame = _with_detail(run, "coefficients")
    if not len(frame):
        return
    by_trial = {trial: run.records[trial]["details"]["coefficients"] for trial in frame.index}
    with_intervals = [trial for trial, rows in by_trial.items() if rows[0][2] != rows[0][3]]
    trial = (with_intervals or list(by_trial))[-1]
    names, *columns = zip(*by_trial[trial], strict=True)
    mean, low, high = np.array(columns, float)
    figure, (axes,) = _panels(1, 1, 6.0, 0.6 + 0.19 * len(names))
    axes.axvline(0, color="0.7", linewidth=1)
    axes.hlines(range(len(names)), low, high)
    axes.plot(mean, range(len(names)), "o", markersize=4)
    axes.set_yticks(range(len(names)), map(_label, names))
    axes.set(xlabel="effect of one standard deviation, or of a category", ylim=(len(names) - 0.5, -0.5))
    intervals = (
        "with 90% posterior intervals (for a point fit, Laplace's)"
        if with_intervals
        else "at the mode (a point fit has no intervals)"
    )
    which = _describe(run, frame.loc[trial])
    yield Drawing("coefficients", f"The largest coefficients, {intervals}{f', for {which}' if which else ''}.", figure)


def _cov_yx(run: Run) -> Iterator[Drawing]:
    trials = {
        t.settings.data.name: t
        for t in reversed(run.config.trials)
        if t.settings.prior.name == "cov_yx" and t.id in run.done.index
    }
    matrices = {
        name: a["cov_yx"]
        for name, t in trials.items()
        if run.folder.arrays_path(t.id).is_file() and "cov_yx" in (a := run.arrays(t.id))
    }
    if not matrices:
        return
    figure, panels = _panels(len(matrices), 2, 4.2, 3.6)
    for axes, (name, matrix) in zip(panels, sorted(matrices.items()), strict=True):
        sd = np.sqrt(np.maximum(np.diag(matrix), 1e-12))
        image = axes.imshow(matrix / np.outer(sd, sd), cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
        axes.set(title=_label(name), xlabel="feature", ylabel="feature")
    figure.colorbar(image, ax=panels, shrink=0.8)
    yield Drawing("cov_yx", "Cov(yx) of the reference rows, scaled to a unit diagonal.", figure)


def _bound_terms(run: Run) -> Iterator[Drawing]:
    frame = _with_detail(run, "terms")
    if not len(frame):
        return
    arms = groups(frame, run.axes)[:40]
    figure, (axes,) = _panels(1, 1, 7.0, 1.0 + 0.25 * len(arms))
    colours: dict[str, str] = {}
    for index, (_, group) in enumerate(arms):
        terms = pd.DataFrame([run.records[trial]["details"]["terms"] for trial in group.index]).astype(float).mean()
        ends = {True: 0.0, False: 0.0}
        for name, value in terms.items():
            if not np.isfinite(value):
                axes.text(ends[True], index, f" {name} is {'infinite' if np.isinf(value) else 'unknown'}", va="center")
                continue
            label = None if name in colours else name
            axes.barh(
                index,
                value,
                left=ends[value >= 0],
                color=colours.setdefault(str(name), f"C{len(colours)}"),
                label=label,
            )
            ends[value >= 0] += value
    axes.set_yticks(range(len(arms)), [_label(_describe(run, group.iloc[0])) for _, group in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    if colours:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    yield Drawing("bound_terms", "The terms that add up to each bound.", figure)


def draw(run: Run) -> Iterator[Drawing]:
    """Every figure that the run has the numbers for. Use them inside `matplotlib.rc_context(STYLE)`."""
    for kind in (_results, _history, _bound_terms, _calibration, _coefficients, _cov_yx):
        if len(run.done) or kind is _history:
            yield from kind(run)
