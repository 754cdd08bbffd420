"""A prior for the next group: held-out groups choose when to stop, between linear and flexible, and the tilt."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.types import Progress
from jgprior.errors import FitError, InputError
from jgprior.learning.episode import Episode, Forecast
from jgprior.learning.feature_descent import NUM_ROUNDS, Descent, HeldOutGroups, State
from jgprior.learning.groups import Groups
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import FeatureNetwork, FeaturePrior

NUM_FOLDS = 4
_MAX_SEEN_ROWS = 64
_LINEAR_SHARES = (0.1, 0.5, 0.9, 1.0)
Iterate = Callable[[Callable[[], Any], Callable[[Any, Any, Any], Any], int], Any]
"""Runs `advance(state, begin, end)` from `start()` for a number of steps. The runner's also saves checkpoints."""


class LearnedFeatures(NamedTuple):
    priors: tuple[FeaturePrior, ...]
    """A mixture: the linear prior first, then any flexible ones."""
    weights: np.ndarray
    tilt_weight: float
    held_out: dict[str, float]
    """Their mean loss under each candidate. Those groups made the choices too, so it is a little optimistic."""
    forecast: Forecast
    """Of the held-out groups, under the chosen mixture."""
    linear: Descent
    linear_state: State


def _mixed(parts: Sequence[Forecast], shares: Sequence[float]) -> Forecast:
    """Each group's own rows reweigh the parts, as they will for a new group."""
    joint = np.array([np.log(share + 1e-300) + part.log_evidence for share, part in zip(shares, parts, strict=True)])
    log_weights = (joint - (total := np.logaddexp.reduce(joint)))[..., None]
    losses = -np.logaddexp.reduce(log_weights - np.array([part.losses for part in parts]))
    return Forecast(total, losses, np.sum(np.exp(log_weights) * np.array([part.residuals for part in parts]), 0))


def _plainly(progress: Progress | None) -> Iterate:
    def iterate(start: Any, advance: Any, total: int) -> Any:
        state = start()
        for index in range(total):
            state = advance(state, index, index + 1)
            if progress:
                progress(index + 1, total)
        return state

    return iterate


def learn_features(
    likelihood: Likelihood,
    data: Sequence[Any],
    groups: Any,
    n: int = defaults.Learn.task_rows,
    *,
    network: Any = "default",
    weights: Any = None,
    tilt_weights: Sequence[float] = defaults.Learn.tilt_weights,
    num_steps: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    iterate: Iterate | None = None,
) -> LearnedFeatures:
    """Learn m and φ of a group's outputs m(x) + φ(x)ᵀθ, by descent on the evidence of minibatches of groups.

    A step costs the same however many groups there are, and however unequal they are in size.

    Args:
        data: `(x, y)`, with x on a scale of about 1. Any column of the likelihood comes last in x.
        n: The rows that a new group is expected to have.
        network: `"default"`; None for a linear prior; or your own Equinox or Flax module, or any callable pytree,
            from one row of x to an array of hidden units.
        tilt_weights: Candidates for the tilt exp(−w·n·J) under a new group's own rows. The prior is trained
            without it, and a tilt is chosen only if it gains more than two standard errors over the first.
        num_steps: The default grows with the rows, from 500 to 4,000.
    """
    (x, y), rng = map(np.asarray, data), np.random.default_rng(seed)
    x, column = (x[:, :-1], x[:, -1]) if likelihood.has_column else (x, np.ones(len(x)))
    num_steps = int(np.clip(len(x) // 25_000 * 500, 500, 4000)) if num_steps is None else num_steps
    check_counts(n=n, num_steps=num_steps)
    check_range("tilt_weights", tilt_weights)
    likelihood.check_labels(y, column)
    if np.shape(groups) != (len(x),) or (count := len(np.unique(groups))) < 2:
        raise InputError(f"`groups` needs one label for each of {len(x)} rows, and at least two different ones.")
    weights = np.ones(len(x)) if weights is None else weights
    arranged = Groups.of(Episode(x, y, column, weights), groups, num_folds := min(NUM_FOLDS, count), rng)
    held_out = HeldOutGroups.of(arranged, min(n, _MAX_SEEN_ROWS), rng)
    intercept = float(np.average(likelihood.link(y, column), weights=weights))

    def descent(count: int, make: Callable[[Any], Any]) -> Descent:
        members = (
            FeaturePrior.start(likelihood, x.shape[1], make([seed, k]), intercept=intercept, seed=[seed, k])
            for k in range(count)
        )
        return Descent(tuple(members), arranged, held_out, num_steps, seed)

    descents = [descent(num_folds + 1, lambda seed: None)]
    if network is not None:
        is_default = isinstance(network, str)
        descents.append(
            descent(num_folds, lambda seed: FeatureNetwork(x.shape[1], seed=seed) if is_default else network)
        )

    def advance(states: Any, begin: Any, end: Any) -> Any:
        def rounds(descent: Descent, state: State) -> State:
            for index in range(int(begin), int(end)):
                state = descent.round(state, index)
            return state

        # Each descent keeps one core busy, compiling included. Devices that share their work cannot take turns.
        with ThreadPoolExecutor(len(descents) if jax.local_device_count() == 1 else 1) as pool:
            return list(pool.map(rounds, descents, states))

    states = (iterate or _plainly(progress))(lambda: [each.start() for each in descents], advance, NUM_ROUNDS)
    forecasts = lambda tilt: [each.forecasts(state.best, tilt) for each, state in zip(descents, states, strict=True)]
    score, plain = lambda found: np.nan_to_num(descents[0].score(found), nan=np.inf), forecasts(0.0)
    scores = {name: float(score(found).mean()) for name, found in zip(("linear", "flexible"), plain, strict=False)}
    candidates = [(1.0,)] if network is None else [(share, 1 - share) for share in _LINEAR_SHARES]
    shares = min(candidates, key=lambda shares: score(_mixed(plain, shares)).mean())
    tilted = [_mixed(forecasts(weight) if weight else plain, shares) for weight in tilt_weights]
    losses = np.array(list(map(score, tilted)))
    if not np.isfinite(losses[0]).all():
        raise FitError("Learning the prior met a NaN or an infinity. Look for wild values, and check the likelihood.")
    gains = np.nan_to_num(losses[0] - losses, neginf=-1e9)
    is_clear = gains.mean(1) > 2 * gains.std(1) / gains.shape[1] ** 0.5
    chosen = int(np.argmax(np.where(is_clear, gains.mean(1), 0)))
    scores |= {f"tilt {weight:g}": float(each.mean()) for weight, each in zip(tilt_weights, losses, strict=True)}
    priors = [descents[0].trained(states[0].best[-1])]
    priors += [descents[1].trained(position) for position in states[1].best] if shares[0] < 1 else []
    mixture = np.array([shares[0], *[(1 - shares[0]) / num_folds] * (len(priors) - 1)])
    scores["chosen"] = float(losses[chosen].mean())
    return LearnedFeatures(
        tuple(priors), mixture, float(tilt_weights[chosen]), scores, tilted[chosen], descents[0], states[0]
    )
