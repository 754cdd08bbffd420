"""Held-out groups fitted one by one, as a new group would be: under a tilt, and under the baselines' priors.

Both are done only when asked for, and on a few dozen groups however many there are.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jgprior.grouped.windows import MAX_SEEN, HeldOut, Windows
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows, linear_like
from jgprior.inference.predictive import Atoms
from jgprior.inference.updating import centred_prior, seen_by, update
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import NUM_FEATURES, FeaturePrior, Member

_NO_POOLING_SCALES = (0.1, 0.3, 1.0, 3.0)
_SAMPLED_ROWS = 20_000
_ATOMS = 128


def _rows(held: HeldOut, places: np.ndarray) -> LinearRows:
    table = held.shuffled.table
    return LinearRows.of(table.x[places], table.y[places], table.column[places], table.weights[places])


def _first(held: HeldOut) -> HeldOut:
    """As many groups of each fold as take a second or so."""
    count = int(np.clip(4e6 // (held.shuffled.table.x.shape[1] + 1) ** 3, 1, 16))
    return HeldOut(held.shuffled, *(Windows._make(leaf[:, :count] for leaf in each) for each in held[1:]))


def _losses(likelihood: Likelihood, member: Member, rows: LinearRows) -> np.ndarray:
    rows, atoms = seen_by(member, rows), Atoms.of(likelihood, member.gaussians, _ATOMS)
    return atoms.predictive(likelihood, rows.x, rows.column, rows.offset, rows.log_noise).ask(predictive.losses, rows.y)


def _refitted(likelihood: Likelihood, held: HeldOut, prior_of: Callable[[int], Member], tilt: float = 0) -> np.ndarray:
    """Each group's mean loss, after its first rows have updated its fold's prior."""
    seen, is_real = held.shuffled.places(held.seen, MAX_SEEN)
    losses = []
    for fold in range(len(seen)):
        prior, (places, owners) = prior_of(fold), held.scored_rows(fold)
        for window in range(seen.shape[1]):
            rows = _rows(held, seen[fold, window][is_real[fold, window]])
            posterior = update(likelihood, [prior], rows, tilt=tilt, check=False).members[0]
            losses.append(_losses(likelihood, posterior, _rows(held, places[owners == window])))
    return held.by_group(np.concatenate(losses))


def best_tilt(held: HeldOut, priors: Sequence[FeaturePrior], weights: Sequence[float]) -> tuple[float, np.ndarray]:
    """The first weight, unless another gains over two standard errors on it; and each one's gain.

    `priors` were each learned without one fold.
    """
    likelihood, num_inputs = priors[0].likelihood, held.shuffled.table.x.shape[1]

    def prior_of(fold: int) -> Member:
        member = priors[fold].member(
            linear_like(likelihood, num_inputs + NUM_FEATURES * (priors[fold].warp is not None))
        )
        return dataclasses.replace(
            member, gaussians=member.gaussians.merged(), projection=np.zeros((1 + num_inputs, 0))
        )

    # Even no tilt is given a trace of one, so that every weight has the same approximation.
    losses = np.array([_refitted(likelihood, _first(held), prior_of, max(weight, 1e-9)) for weight in weights])
    gains = np.nan_to_num(losses[0] - losses, neginf=-1e9)
    is_clear = gains.mean(1) > 2 * gains.std(1) / gains.shape[1] ** 0.5
    return float(weights[int(np.argmax(np.where(is_clear, gains.mean(1), 0)))]), gains.mean(1)


def baselines(likelihood: Likelihood, held: HeldOut, losses: np.ndarray) -> tuple[float, float]:
    """By how much no pooling, and complete pooling, exceed these `losses` of the held-out rows."""
    few, shuffled = _first(held), held.shuffled
    is_among_few = [held.scored_rows(fold)[1] < few.seen.group.shape[1] for fold in range(shuffled.num_folds)]
    own = few.by_group(losses[np.concatenate(is_among_few)])

    def others(fold: int) -> LinearRows:
        places = np.flatnonzero(shuffled.folds[shuffled.table.groups] != fold)
        return _rows(held, places[:: len(places) // _SAMPLED_ROWS + 1])

    def weak(fold: int) -> Member:
        return centred_prior(likelihood, others(fold), _NO_POOLING_SCALES, 2.0, np.zeros(len(_NO_POOLING_SCALES)), 1.0)

    pooled = []
    for fold in range(shuffled.num_folds):
        posterior = update(likelihood, [centred_prior(likelihood, others(fold), 1.0, 10.0)], others(fold), check=False)
        pooled.append(_losses(likelihood, posterior.members[0], _rows(held, few.scored_rows(fold)[0])))
    return float(np.mean(_refitted(likelihood, few, weak) - own)), float(
        np.mean(few.by_group(np.concatenate(pooled)) - own)
    )
