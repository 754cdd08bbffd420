"""Means and standard errors over seeds."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jgprior.runner.report.escaping import for_latex, for_markdown
from jgprior.runner.report.results import Run

_HEADLINE = (
    *("test_loss", "test_error", "test_rmse", "test_no_pooling_loss", "test_complete_pooling_loss"),
    *("worst_group_loss", "worst_group_error"),
    *("risk_bound", "plain_bound", "holdout_bound", "majority_error", "true_risk"),
    *("no_pooling_loss", "complete_pooling_loss", "tilt_weight", "worth"),
    *("neg_log_marginal", "overfitting_term", "expectation_bound", "bound_stderr", "true_loss", "failure_rate", "kind"),
    *("log_marginal", "log_marginal_elbo", "log_marginal_laplace", "validation_loss", "validation_error"),
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        line = lambda cells: "| " + " | ".join(map(for_markdown, cells)) + " |\n"
        return line(self.header) + "|" + " --- |" * len(self.header) + "\n" + "".join(map(line, self.rows))

    def latex(self) -> str:
        line = lambda cells: " & ".join(map(for_latex, cells)) + " \\\\\n"
        body = line(self.header) + "\\hline\n" + "".join(map(line, self.rows))
        return f"\\begin{{tabular}}{{{'l' * len(self.header)}}}\n{body}\\end{{tabular}}\n"


def headline(run: Run) -> list[str]:
    custom = [metric.name.rpartition(":")[2] for metric in run.config.trials[0].settings.metrics]
    names = [name for name in dict.fromkeys([*run.config.study.plot.y, *_HEADLINE, *custom]) if name in run.metrics]
    if "test_no_pooling_loss" in names:  # the figures from the old groups would be mistaken for rivals of these
        names = [name for name in names if name.startswith("test_") or name in (*run.config.study.plot.y, *custom)]
    return names or run.metrics[:3]


def groups(frame: pd.DataFrame, keys: list[str]) -> list[tuple[tuple[Any, ...], pd.DataFrame]]:
    return list(frame.groupby(keys, sort=False, dropna=False)) if keys else [((), frame)] if len(frame) else []


def cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)


def mean_and_error(values: pd.Series) -> str:
    values = values.dropna()
    if values.dtype.kind not in "fiu" or not len(values):
        counts = Counter(map(str, values))
        return ", ".join(f"{text} ({count})" if len(counts) > 1 else text for text, count in counts.items())
    mean = values.mean()
    if len(values) == 1 or not np.isfinite(mean) or values.nunique() == 1:
        # A bound is never shown below its value.
        return f"{round_up(mean) if str(values.name).endswith('_bound') else mean:.4g}"
    digits = int(np.clip(1 - np.floor(np.log10(values.sem())), 0, 6))
    return f"{mean:.{digits}f} ± {values.sem():.{digits}f}"


def round_up(value: float) -> float:
    """To four significant digits."""
    if not np.isfinite(value) or value == 0:
        return value
    unit = 10.0 ** (np.floor(np.log10(abs(value))) - 3)
    return float(np.ceil(value / unit) * unit)


def summary(run: Run, metrics: list[str], *, paired: bool = True) -> Table:
    """One row per arm and grid point. The paired column compares each seed with the first arm's same seed."""
    axes, done = run.axes, run.done
    paired = paired and "arm" in axes and done.arm.nunique() > 1 and "test_loss" in metrics
    others, baseline = [axis for axis in axes if axis != "arm"], run.config.trials[0].arm
    if paired:
        first = done[done.arm == baseline][[*others, "seed", "test_loss"]].drop_duplicates([*others, "seed"])
        matched = done[[*others, "seed"]].merge(first, how="left", on=[*others, "seed"])
        done = done.assign(difference=done.test_loss.to_numpy() - matched.test_loss.to_numpy())
    rows = []
    for _, at_point in groups(done, others):
        for _, group in groups(at_point, ["arm"] if "arm" in axes else []):
            row = [*(cell(group[axis].iloc[0]) for axis in axes), *(mean_and_error(group[name]) for name in metrics)]
            if paired:
                row.append("" if group.arm.iloc[0] == baseline else mean_and_error(group.difference))
            flagged = int((group.warnings != "").sum())
            rows.append([*row, f"{len(group)}" + (f" ({flagged} flagged)" if flagged else "")])
    return Table([*axes, *metrics, *[f"test_loss vs {baseline}"] * paired, "trials"], rows)


def notices(run: Run, limit: int = 10) -> list[str]:
    """Failed, missing and flagged trials, by name."""
    lines = []
    for title, chosen in (
        ("Failed", [(t, r["error"]) for t in run.config.trials if (r := run.records.get(t.id)) and r["error"]]),
        (
            "Missing",
            [(t, "not finished; `jgprior status` says more") for t in run.config.trials if t.id not in run.records],
        ),
        ("Warning", [(t, w) for t in run.config.trials for w in run.records.get(t.id, {}).get("warnings", ())]),
    ):
        name = lambda trial: f"{trial.label}: " if len(run.config.trials) > 1 else ""
        lines += [f"{title}: {name(trial)}{text}" for trial, text in chosen[:limit]]
        if len(chosen) > limit:
            lines.append(f"{title}: {len(chosen) - limit} more; see results.csv.")
    return lines


def advice(run: Run) -> list[str]:
    lines = (line for record in run.records.values() for line in record["details"].get("about", {}).get("advice", ()))
    return [f"Note: {line}" for line in dict.fromkeys(lines)][:10]


def statements(run: Run) -> list[str]:
    """What each bound does and does not promise. With many trials, only the sentences that hold no figures."""
    key = "statements" if len(run.records) <= 2 else "general_statements"
    details = [record["details"] for record in run.records.values()]
    return list(dict.fromkeys(line for each in details for line in each.get(key, each.get("general_statements", ()))))
