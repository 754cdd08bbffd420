"""Quantile residuals, which are standard normal under the model whatever its likelihood (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import ndtri

from jgprior.estimators.diagnostics.advice import LEAST_ROWS
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.predict import marginal
from jgprior.inference import predictive
from jgprior.models.layout import has_noise, has_normal_noise
from jgprior.models.table import Table

_FARTHEST = 1e-9
_MAX_CHECKED_ROWS = 4000


def quantile_residuals(posterior: GroupPosterior, rows: Table) -> np.ndarray:
    """Where an outcome covers a range of the predictive cdf, as a count or a censored time does, a point is drawn."""
    likelihood = posterior.likelihood
    ask = lambda *question: marginal.ask(posterior, rows, *question)
    if likelihood.has_classes:
        below = np.cumsum(np.pad(ask(predictive.probabilities), ((0, 0), (1, 0))), axis=1)
        lower, upper = np.take_along_axis(below, rows.y.astype(int)[:, None] + [0, 1], axis=1).T
    else:
        upper = ask(predictive.cdf, rows.y)
        lower = ask(predictive.cdf, rows.y - 1) if likelihood.is_discrete else upper
        upper = np.where(rows.column == 0, 1, upper) if likelihood.is_censored else upper
    # The rows seed it, so that rows which arrive one by one do not all get the same draw.
    rng = np.random.default_rng(np.frombuffer((upper[:4] + rows.codes[:4, 0]).tobytes(), np.uint32))
    return ndtri(np.clip(lower + rng.random(len(lower)) * (upper - lower), _FARTHEST, 1 - _FARTHEST))


def some_rows(fit: Fitted) -> Table:
    """A curve is given whole groups, in their order."""
    rows, rng = all_groups(fit).posterior.history.rows, np.random.default_rng(0)
    if fit.curve is None:
        return rows.take(rng.permutation(len(rows.y))[:_MAX_CHECKED_ROWS])
    ranks = rng.permutation(len(fit.factors[0].labels))[rows.codes[:, 0]]
    return rows.take(ranks <= np.sort(ranks)[:_MAX_CHECKED_ROWS].max(initial=0))


def on_residuals(fit: Fitted) -> list[str]:
    """Of the fit's own rows. Their residuals are a little too small, so these notes err on the quiet side."""
    rows, likelihood = some_rows(fit), fit.likelihood
    count = rows.num_rows
    if count < LEAST_ROWS or likelihood.has_classes:
        return []
    z = quantile_residuals(all_groups(fit).posterior, rows)
    variance = np.mean(z**2)
    if likelihood.is_discrete and not has_noise(likelihood) and variance > 1.1 + 4 * (2 / count) ** 0.5:
        way = "the likelihood negative_binomial, or " if likelihood.role == "exposure" else ""
        return [
            f"The counts vary {variance:.1f} times as much as the likelihood allows, so the intervals are too narrow. "
            f"Try {way}a further factor in `by` with a level for each row."
        ]
    is_heavy = np.mean(z**4) / variance**2 > 4 + 4 * (24 / count) ** 0.5
    if is_heavy and has_normal_noise(likelihood):
        return ["The residuals have heavy tails. Try the likelihood student_t."]
    return []
