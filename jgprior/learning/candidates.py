"""The flexible prior, with a warp of the target or without, and the weights that held-out groups give each."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior.grouped import flexible
from jgprior.grouped.doubt import Doubt
from jgprior.grouped.flexible import Descent, Finished
from jgprior.grouped.forecast import Forecast
from jgprior.grouped.new_group import doubt_about_the_mean, with_doubt
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Solution
from jgprior.inference.linear import LinearRows, linear_like
from jgprior.inference.updating import with_projection
from jgprior.priors.features import NUM_FEATURES, Member

Iterate = Callable[[Callable[[], Any], Callable[[Any, Any, Any], Any], int], Any]
"""Runs `advance(state, begin, end)` from `start()` for a number of steps."""

_LINEAR_SHARES = (0.1, 0.5, 0.9)
_SPLITS: dict[int, list[tuple[float, ...]]] = {1: [(1.0,)], 2: [(0.5, 0.5), (0.1, 0.9), (0.9, 0.1), (1.0, 0.0)]}
"""Of the rest, between the flexible prior and any with a warp."""
_SEEN_WEIGHT = 0.01
"""Of the seen rows' ln evidence. Those rows soon overrule any shares, so the later rows alone cannot choose them."""
_SAMPLED_ROWS = 20_000


class Candidate(NamedTuple):
    results: tuple[Finished, ...]
    without_each_fold: tuple[Finished, ...]
    """The same, before their last steps. These are what held-out groups score."""
    forecast: Forecast
    overflowed: bool

    @classmethod
    def of(cls, descent: Descent, iterate: Iterate, tick: Callable[[float], Any]) -> "Candidate":
        def advance(state: flexible.State, begin: Any, end: Any) -> flexible.State:
            for index in range(int(begin), int(end)):
                state = descent.round(state, index)
                tick(1 / (flexible.NUM_ROUNDS - index + 1))
            return state

        state = jax.tree.map(np.asarray, iterate(descent.start, advance, flexible.NUM_ROUNDS))
        finished = descent.finished(state)
        is_finite = np.isfinite(finished).all()
        results = tuple(map(descent.result, finished if is_finite else state.best))
        overflowed = bool(np.isinf(state.scores).any() or not is_finite)
        return cls(results, tuple(map(descent.result, state.best)), descent.forecast(state.best), overflowed)

    def members(self, share: float, solution: Solution, doubt: Doubt, table: Table) -> list[Member]:
        """Their weights sum to `share`."""
        some = slice(None, None, len(table.x) // _SAMPLED_ROWS + 1)
        rows, members = LinearRows.of(table.x[some], table.y[some], table.column[some]), []
        spaced = table.take(table.groups % (len(table.y) // _SAMPLED_ROWS + 1) == 0)
        basis, scale = solution.objective.coordinates.mean_basis, len(table.y) / len(spaced.y)
        for prior, process, box_cox in self.results:
            is_normal = prior.likelihood.is_normal
            mean_root = doubt_about_the_mean(prior, process, basis, spaced, scale) if is_normal else None
            like = linear_like(prior.likelihood, table.x.shape[1] + NUM_FEATURES)
            member = with_doubt(prior, solution, doubt, mean_root).member(like)
            gaussians = member.gaussians.weighted(share / len(self.results))
            member = dataclasses.replace(member, gaussians=gaussians, process=process, box_cox=box_cox)
            members.append(with_projection(member, rows))
        return members


def best_shares(
    forecasts: Sequence[Forecast], num_groups: int, score: Callable[[Forecast], float], *, is_flexible: bool
) -> np.ndarray:
    """The linear prior's forecast comes first. With `is_flexible`, that cannot take all."""
    # If no old group is linear, the rule of succession gives the chance that the next one is.
    linear_shares = min(1 / (num_groups + 2), _LINEAR_SHARES[0]), *_LINEAR_SHARES, *[1.0] * (not is_flexible)
    options = [
        np.r_[share, (1 - share) * np.array(split)]
        for share, split in itertools.product(linear_shares, _SPLITS[len(forecasts) - 1])
    ]
    mixtures = (Forecast.mixed(forecasts, shares) for shares in options)
    return options[np.argmin([score(each) - _SEEN_WEIGHT * each.log_evidence.mean() for each in mixtures])]
