"""The flexible prior, with a warp of the target or without, and the weights that held-out groups give each."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior.grouped.fitting.descent import NUM_ROUNDS, Descent, DescentState
from jgprior.grouped.fitting.hyperposterior import Hyperposterior
from jgprior.grouped.fitting.new_group import with_uncertainty
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.fitting.validation import Forecast, score
from jgprior.grouped.fitting.windows import HeldOut
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.features import FeaturePredictor
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel

Iterate = Callable[[Callable[[], Any], Callable[[Any, Any, Any], Any], int], Any]
"""Runs `advance(state, begin, end)` from `start()` for a number of steps."""

_LINEAR_SHARES = (0.1, 0.5, 0.9)
_SPLITS: dict[int, list[tuple[float, ...]]] = {1: [(1.0,)], 2: [(0.5, 0.5), (0.1, 0.9), (0.9, 0.1), (1.0, 0.0)]}
"""Of the rest, between the flexible prior and any with a warp."""
_SEEN_WEIGHT = 0.01
"""Of the seen rows' ln evidence. Those rows soon overrule any shares, so the later rows alone cannot choose them."""
_SAMPLED_ROWS = 20_000


class Candidate(NamedTuple):
    """With a submodel for each fold."""

    submodels: tuple[Submodel, ...]
    without_each_fold: tuple[Submodel, ...]
    """The same, before their last steps. These are what held-out groups score."""
    forecast: Forecast
    overflowed: bool

    @classmethod
    def of(cls, descent: Descent, iterate: Iterate, tick: Callable[[float], None]) -> "Candidate":
        def advance(state: DescentState, begin: Any, end: Any) -> DescentState:
            for index in range(int(begin), int(end)):
                state = descent.round(state, index)
                tick(1 / (NUM_ROUNDS - index + 1))
            return state

        state = jax.tree.map(np.asarray, iterate(descent.start, advance, NUM_ROUNDS))
        finished = descent.finished(state)
        is_finite = np.isfinite(finished).all()
        return cls(
            submodels=tuple(map(descent.submodel, finished if is_finite else state.best)),
            without_each_fold=tuple(map(descent.submodel, state.best)),
            forecast=descent.forecast(state.best),
            overflowed=bool(np.isinf(state.scores).any() or not is_finite),
        )

    def priors(self, share: float, solution: Solution, draws: Hyperposterior, table: Table) -> list[Submodel]:
        """Their weights sum to `share`."""
        stride = table.num_rows // _SAMPLED_ROWS + 1
        some_groups, priors = table.every_nth_group(stride), []
        for submodel in self.submodels:
            assert isinstance(submodel.predictor, FeaturePredictor)
            submodel = submodel._replace(
                predictor=FeaturePredictor.of(submodel.predictor.feature_map, table.x[::stride])
            )
            prior = with_uncertainty(submodel, solution, draws, some_groups, table.num_rows / some_groups.num_rows)
            priors.append(prior.weighted(share / len(self.submodels)))
        return priors


def mixture(linear: Submodel, flexible: Sequence[Submodel], amounts: Amounts | None) -> tuple[Submodel, ...]:
    """If any is warped, all are kept above zero. If none is, the target is left as it was."""
    is_warped = any(each.box_cox is not None and each.box_cox.power != 1 for each in flexible)
    if is_warped and amounts is not None:
        return linear._replace(box_cox=BoxCox(np.ones(()), amounts)), *flexible
    return linear, *(each._replace(box_cox=None) for each in flexible)


def best_shares(held: HeldOut, forecasts: Sequence[Forecast], *, is_flexible: bool) -> np.ndarray:
    """The linear prior's forecast comes first. With `is_flexible`, that cannot take all."""
    # If no old group is linear, the rule of succession gives the chance that the next one is.
    least = min(1 / (len(held.shuffled.sizes) + 2), _LINEAR_SHARES[0])
    linear_shares = (least, *_LINEAR_SHARES) if is_flexible else (least, *_LINEAR_SHARES, 1.0)
    pairs = itertools.product(linear_shares, _SPLITS[len(forecasts) - 1])
    options = [np.r_[share, (1 - share) * np.array(split)] for share, split in pairs]
    mixtures = (Forecast.mixed(forecasts, shares) for shares in options)
    return options[np.argmin([score(held, each) - _SEEN_WEIGHT * each.log_evidence.mean() for each in mixtures])]
