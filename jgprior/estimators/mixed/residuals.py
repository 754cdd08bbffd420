"""Quantile residuals, which are standard normal under the model whatever its likelihood (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import ndtri

from jgprior.grouped import prediction
from jgprior.grouped.history import Batch
from jgprior.grouped.posterior import Posterior
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows

_FARTHEST = 1e-9


def quantile_residuals(posterior: Posterior, rows: Batch) -> np.ndarray:
    """Where an outcome covers a range of the predictive cdf, as a count or a censored time does, a point is drawn."""
    likelihood = posterior.likelihood
    ask = lambda *question: prediction.ask(posterior, LinearRows.of(*rows[:3]), rows.codes, *question)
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
