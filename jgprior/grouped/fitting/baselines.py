"""Held-out groups fitted one by one: under a tilt, and under the priors of no pooling and complete pooling.

These are done only when asked for, and on a few dozen groups however many there are.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jgprior.grouped.fitting import validation
from jgprior.grouped.fitting.validation import Forecast, Forecaster
from jgprior.grouped.fitting.windows import HeldOut
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.inference import predictive
from jgprior.inference.predictive import Atoms
from jgprior.inference.updating import centred_prior, update
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.populations import Submodel

_NO_POOLING_SCALES = (0.1, 0.3, 1.0, 3.0)
_SAMPLED_ROWS = 20_000
_ATOMS = 128


def _few(held: HeldOut) -> HeldOut:
    """As many groups of each fold as take a second or so."""
    return held.first(int(np.clip(4e6 // (held.shuffled.table.x.shape[1] + 1) ** 3, 1, 16)))


def _by_group(held: HeldOut, forecaster: Forecaster) -> np.ndarray:
    return held.by_group(validation.forecast(held, forecaster).losses)


def best_tilt(
    likelihood: Likelihood, held: HeldOut, priors: Sequence[Submodel], weights: Sequence[float]
) -> tuple[float, np.ndarray]:
    """The first weight, unless another gains over two standard errors on it; and each one's gain.

    `priors` were each learned without one fold.
    """

    def tilted(weight: float) -> Forecaster:
        def forecaster(fold: int, seen: Table, scored: Table) -> Forecast:
            _, seen, scored = validation.renumbered(seen, scored)
            # Even no tilt is given a trace of one, so that every weight has the same approximation.
            prior = IndependentGroups(
                likelihood, (priors[fold],), History.empty(seen.x.shape[1]), tilt=max(weight, 1e-9)
            )
            return validation.of_posterior(prior.updated(seen), scored)

        return forecaster

    losses = np.array([_by_group(_few(held), tilted(weight)) for weight in weights])
    gains = np.nan_to_num(losses[0] - losses, neginf=-1e9)
    is_clear = gains.mean(1) > 2 * gains.std(1) / gains.shape[1] ** 0.5
    return float(weights[int(np.argmax(np.where(is_clear, gains.mean(1), 0)))]), gains.mean(1)


def _losses(likelihood: Likelihood, prior: Gaussians, seen: Table, scored: Table) -> np.ndarray:
    posterior = update(likelihood, prior, seen, check=False).gaussians
    return Atoms.of(likelihood, posterior, _ATOMS).predictive(likelihood, scored).ask(predictive.losses, scored.y)


def pooling(likelihood: Likelihood, held: HeldOut, losses: np.ndarray) -> tuple[float, float]:
    """By how much no pooling, and complete pooling, exceed these `losses` of the held-out rows."""
    few, shuffled = _few(held), held.shuffled
    windows = np.concatenate([held.rows(fold)[1].groups for fold in range(shuffled.num_folds)])
    learned = few.by_group(losses[windows < few.seen.group.shape[1]])

    def other_folds(fold: int) -> Table:
        indices = np.flatnonzero(shuffled.folds[shuffled.table.groups] != fold)
        return shuffled.table.take(indices[:: len(indices) // _SAMPLED_ROWS + 1])

    def separate(fold: int, seen: Table, scored: Table) -> np.ndarray:
        weak = centred_prior(
            likelihood, other_folds(fold), _NO_POOLING_SCALES, 2.0, np.zeros(len(_NO_POOLING_SCALES)), 1.0
        )
        pairs = (
            (seen.take(seen.groups == window), scored.take(scored.groups == window))
            for window in np.unique(scored.groups)
        )
        return np.concatenate([_losses(likelihood, weak, *pair) for pair in pairs])

    def pooled(fold: int, seen: Table, scored: Table) -> np.ndarray:
        rows = other_folds(fold)
        return _losses(likelihood, centred_prior(likelihood, rows, 1.0, 10.0), rows, scored)

    def excess(losses_of: Callable[[int, Table, Table], np.ndarray]) -> float:
        forecaster = lambda *given: Forecast.of_losses(losses_of(*given))
        return float(np.mean(_by_group(few, forecaster) - learned))

    return excess(separate), excess(pooled)
