"""A model of all groups as its report shows it, in plain JSON of a bounded size."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jgprior._core.precision import in_float64
from jgprior._defaults import MASS
from jgprior.data.encoding import Column
from jgprior.estimators.diagnostics.advice import curved_column
from jgprior.estimators.diagnostics.residuals import quantile_residuals, some_rows
from jgprior.estimators.results import groups as summaries
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.estimators.results.terms import encoded
from jgprior.grouped.posterior.history import History
from jgprior.inference import predictive
from jgprior.models.table import Table
from jgprior.runner.report.data import profiles

_MAX_TERMS, _MAX_RANKED = 4, 10_000
_MAX_INPUTS, _MAX_LEVELS, _STEPS = 4, 8, 25
_SHOWN_GROUPS, _SHOWN_ROWS = 5, 30
_BINS = 12


def _history(fit: Fitted) -> History:
    return all_groups(fit).posterior.history


def _rankings(table: pd.DataFrame) -> list[dict[str, Any]]:
    rankings = []
    for factor, of_factor in table.groupby("factor", sort=False):
        for term in pd.unique(of_factor.term)[:_MAX_TERMS]:
            ranked = of_factor[of_factor.term == term].sort_values("mean", kind="stable")
            shown = ranked.iloc[np.linspace(0, len(ranked) - 1, min(len(ranked), _MAX_RANKED)).round().astype(int)]
            columns = {name: shown[name].to_numpy() for name in ("mean", "lower", "upper")}
            rankings.append(
                {"factor": factor, "term": term, "count": len(ranked), "groups": list(map(str, shown.group))} | columns
            )
    return rankings


def _outcome_name(fit: Fitted) -> str:
    name, classes = fit.encoding.target.name, fit.encoding.classes
    if classes:
        return f"chance that {name} is {classes[-1]}"
    by_role = {"trials": f"{name} a trial", "exposure": f"{name} a unit of exposure"}
    return f"median {name}" if fit.likelihood.is_censored else by_role.get(fit.encoding.role or "", name)


def _outcomes(fit: Fitted, x: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """What `_outcome_name` says, for encoded rows."""
    ask = lambda *question: fit.ask_encoded(Table.of(x, codes=codes), *question, extrapolates=False)
    if fit.encoding.classes:
        return ask(predictive.probabilities)[:, -1]
    if fit.likelihood.is_censored:
        return ask(predictive.quantile, np.full(len(x), 0.5))
    return ask(predictive.mean_and_sd)[:, 0] * fit.encoding.target.scale + fit.encoding.target.mean


def _shown_groups(fit: Fitted) -> list[int]:
    """Some of the larger ones, from the lowest to the highest at the average row."""
    sizes = np.bincount(_history(fit).rows.codes[:, 0])
    larger = np.flatnonzero(sizes >= np.median(sizes))
    codes = np.full((len(larger), len(fit.factors)), -1)
    codes[:, 0] = larger
    ranked = larger[np.argsort(_outcomes(fit, np.tile(fit.encoding.average, (len(larger), 1)), codes))]
    return list(dict.fromkeys(ranked[(np.linspace(0.05, 0.95, _SHOWN_GROUPS) * len(ranked)).astype(int)].tolist()))


def _curve(fit: Fitted, column: Column, groups: dict[int, Table]) -> dict[str, Any]:
    """A group's line covers its own rows' range, with its other inputs at its own average."""
    is_column = fit.encoding.features_of([column.name])
    levels = [column.levels[k] for k in sorted(np.argsort(column.shares)[-_MAX_LEVELS:])] if column.levels else []

    def features(positions: np.ndarray) -> np.ndarray:
        values = pd.Categorical([levels[int(position)] for position in positions]) if levels else positions
        return encoded(fit.encoding, column.name, values)

    def line(positions: np.ndarray, typical: np.ndarray, group: int) -> dict[str, Any]:
        codes = np.full((len(positions), len(fit.factors)), -1)
        codes[:, 0] = group
        return {
            "x": positions,
            "y": _outcomes(fit, np.where(is_column, features(positions), typical), codes) if len(positions) else [],
        }

    def along_history(rows: Table, group: int) -> dict[str, Any]:
        return {"x": rows.x[:, is_column][:, 0], "y": _outcomes(fit, rows.x, np.full_like(rows.codes, group))}

    reads_history = fit.curve is not None and fit.curve.reads_history
    everywhere = np.arange(len(levels)) if levels else np.linspace(column.low or 0, column.high or 0, _STEPS)
    lines = []
    for group, rows in groups.items():
        if levels:
            matches = np.isclose(rows.x[:, None, is_column], features(everywhere)[:, is_column], atol=1e-5).all(-1)
            positions, seen_at = everywhere[matches.any(0)], np.where(matches.any(1), matches.argmax(1), np.nan)
        else:
            seen_at = fit.encoding.standardised(rows.x)[:, is_column][:, 0] * column.scale + column.mean
            positions = np.unique(np.linspace(seen_at.min(), seen_at.max(), _STEPS))
        is_drawn = np.isfinite(seen_at) & (np.arange(len(seen_at)) % (len(seen_at) // _SHOWN_ROWS + 1) == 0)
        is_drawn &= not (fit.encoding.classes or fit.likelihood.is_censored)
        target = rows.y * fit.encoding.target.scale + fit.encoding.target.mean
        seen = target / np.where(fit.likelihood.is_discrete & (rows.column > 0), rows.column, 1)
        points = {"label": fit.factors[0].shown[group], "rows": [seen_at[is_drawn], seen[is_drawn]]}
        lines.append((along_history(rows, group) if reads_history else line(positions, rows.x.mean(0), group)) | points)
    return {
        "input": column.name,
        "levels": levels,
        "is_date": column.is_date,
        "population": along_history(rows, -1) if reads_history else line(everywhere, fit.encoding.average, -1),
        "groups": lines,
    }


def _curves(fit: Fitted) -> list[dict[str, Any]]:
    usable = [each for each in fit.encoding.by_name.values() if (len(each.levels) > 1 if each.levels else each.scale)]
    if fit.curve is not None:  # a covariate cannot change along one group's line
        usable = [each for each in usable if each.name in [name for name, *_ in fit.curve.columns]]
        if fit.curve.reads_history:  # made-up rows would be a made-up history, so real ones are drawn, over time
            usable = [each for each, span in fit.encoding.spans() if span.start == fit.curve.clock]
    main = sorted(usable, key=lambda column: -fit.about.input_variances.get(column.name, 0))[:_MAX_INPUTS]
    groups = {group: _history(fit).of_groups(np.array([group])) for group in (_shown_groups(fit) if main else ())}
    return [_curve(fit, column, groups) for column in main]


def _forecasts(fit: Fitted) -> list[dict[str, Any]]:
    drawn = []
    for group in _shown_groups(fit) if profiles.has_series(fit) and len(fit.factors[0].labels) else ():
        rows = profiles.in_time_order(fit, _history(fit).of_groups(np.array([group])))
        drawn.append(profiles.of_series(fit, fit.factors[0].shown[group], rows))
    return drawn


def _checks(fit: Fitted) -> dict[str, Any]:
    rows = some_rows(fit)
    z, fitted = quantile_residuals(all_groups(fit).posterior, rows), _outcomes(fit, rows.x, rows.codes)
    count = min(len(z), 100)
    levels = (np.arange(count) + 0.5) / count
    bins = np.array_split(np.argsort(fitted), max(min(_BINS, len(z) // 10), 1))
    return {
        "rows": len(z),
        "quantiles": [ndtri(levels), np.quantile(z, levels, method="inverted_cdf")],
        "bins": [[fitted[each].mean(), z[each].mean(), z[each].std()] for each in bins],
        "inside": np.mean(np.abs(z) < ndtri((1 + MASS) / 2)),
        "curved": curved_column(fit.encoding, fit.encoding.standardised(rows.x), z),
    }


@in_float64()
def groups_report(fit: Fitted) -> dict[str, Any]:
    history, correlations = _history(fit), all_groups(fit).prior.overview.correlations
    has_correlations = correlations is not None and 1 < len(correlations) <= 8
    return {
        "likelihood": fit.likelihood.name,
        "factors": {factor.name: len(factor.labels) for factor in fit.factors},
        "later_rows": history.num_later if history.first.num_rows else 0,
        "is_flexible": fit.is_flexible,
        "has_curve": fit.curve is not None,
        "effects": fit.summary(MASS).to_dict("index"),
        "spread": summaries.spread(fit, MASS).to_dict("records"),
        "correlations": summaries.correlations(fit).to_dict("index") if has_correlations else {},
        "parameters": fit.parameters,
        "rankings": _rankings(summaries.group_summary(fit, MASS)),
        "outcome": _outcome_name(fit),
        "curves": _curves(fit),
        "profiles": profiles.of_network(fit.of_one_group),
        "forecasts": _forecasts(fit),
        "checks": _checks(fit),
    }
