"""`estimators.learn_prior` for plain arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.types import Progress
from jgprior.errors import InputError
from jgprior.grouped.convergence import Convergence
from jgprior.grouped.fitting import Fit
from jgprior.grouped.forecast import Forecast
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.new_group import with_doubt
from jgprior.grouped.rows import Table
from jgprior.grouped.trained import as_feature_prior
from jgprior.learning.candidates import Iterate
from jgprior.learning.from_groups import Options, learn_from_groups
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import FeaturePrior


class LearnedFeatures(NamedTuple):
    priors: tuple[FeaturePrior, ...]
    """A mixture: the linear prior first, then any flexible ones."""
    weights: np.ndarray
    tilt_weight: float
    held_out: dict[str, float]
    """Their mean loss under each candidate. Those groups made the choices too, so it is a little optimistic."""
    forecast: Forecast
    """Of the held-out groups, under the chosen mixture."""
    linear: Fit
    linear_state: Convergence


def learn_features(
    likelihood: Likelihood,
    data: Sequence[Any],
    groups: Any,
    n: int = defaults.Learn.task_rows,
    *,
    network: Any = "default",
    weights: Any = None,
    tilt_weights: Sequence[float] = Options.tilt_weights,
    num_steps: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    iterate: Iterate | None = None,
) -> LearnedFeatures:
    """Learn m and φ of a group's outputs m(x) + φ(x)ᵀθ: a converged linear prior, and flexible ones that start there.

    Args:
        data: `(x, y)`, with x on a scale of about 1. Any column of the likelihood comes last in x.
        n: The rows that a new group is expected to have.
        network: `"default"`; None for a linear prior; or your own Equinox or Flax module, or any callable pytree,
            from one row of x to an array of hidden units.
        tilt_weights: Candidates for the tilt exp(−w·n·J) under a new group's own rows. The prior is trained
            without it, and a tilt is chosen only if it gains more than two standard errors over the first.
        num_steps: The most steps of the linear fit, and of the descent, whose default grows with the rows from 500.
        iterate: Runs the descent's rounds, as `iterate(start, advance, total)`, and may save their state.
    """
    x, y = map(np.asarray, data)
    x, column = (x[:, :-1], x[:, -1]) if likelihood.has_column else (x, None)
    check_counts(n=n, num_steps=1 if num_steps is None else num_steps)
    check_range("tilt_weights", tilt_weights)
    table = Table.of(x, y, groups, column, weights)
    likelihood.check_labels(table.y, table.column)
    if len(table.sizes) < 2:
        raise InputError("`groups` must have at least two different labels.")
    hyperprior = Hyperprior.default(
        likelihood, np.average(likelihood.link(table.y, table.column), weights=table.weights)
    )
    options = Options(n, network, None, False, tilt_weights, num_steps, None, seed, False, progress, iterate)
    learned = learn_from_groups(likelihood, table, hyperprior, options)
    learned.solution.convergence.report()
    priors = [
        as_feature_prior(likelihood, learned.solution.population),
        *(result.prior for candidate in learned.candidates for result in candidate.results),
    ]
    return LearnedFeatures(
        tuple(with_doubt(prior, learned.solution, learned.doubt) for prior in priors[: len(learned.members)]),
        np.array([np.exp(member.gaussians.log_weights).sum() for member in learned.members]),
        learned.tilt_weight,
        learned.scores.by_name(),
        learned.forecast,
        Fit.of(learned.solution),
        learned.solution.convergence,
    )
