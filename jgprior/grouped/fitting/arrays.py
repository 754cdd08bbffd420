"""A mixed model of plain arrays, fitted to convergence."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jgprior._core.checks import check_counts
from jgprior._core.precision import in_float64
from jgprior.errors import FitError, InputError
from jgprior.grouped.evidence.batching import MAX_NODES
from jgprior.grouped.evidence.total import check_predictor
from jgprior.grouped.fitting import optimum
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.fitting.curve_start import UNDEFINED_AT_START, pool_of
from jgprior.grouped.fitting.pooled import some_groups
from jgprior.grouped.fitting.setup import Setup
from jgprior.grouped.fitting.solution import Solution, solve
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.models.layout import has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.table import Table
from jgprior.priors.populations import Population


class Fit(NamedTuple):
    """A population at the optimum. Its coefficients are those of [1, x], or of the `predictor`."""

    population: Population
    log_evidence: float
    """Of the rows under that population, with all constants and without any hyperprior."""
    mean_covariance: Float[Any, "coefficients coefficients"]
    """Of the flattened mean, from the curvature in all the parameters."""
    convergence: Convergence

    @classmethod
    def of(cls, solution: Solution) -> "Fit":
        root = solution.mean_root
        return cls(solution.population, solution.log_evidence, root @ root.T, solution.convergence)

    @property
    def converged(self) -> bool:
        return self.convergence.converged

    @property
    def covariance(self) -> Float[Any, "coefficients coefficients"]:
        """Of the flattened coefficients, between groups at the population's own noise."""
        root = self.population.root.reshape(-1, self.population.root.shape[-1])
        return root @ root.T


def _checked_varying(varying: ArrayLike | None, count: int, what: str) -> np.ndarray | None:
    if varying is not None and (np.shape(varying), np.asarray(varying).dtype) != ((count,), bool):
        raise InputError(f"`varying` must hold True or False for each of {count} {what}.")
    return None if varying is None else np.asarray(varying)


def _of_predictor(
    likelihood: Likelihood,
    predictor: Predictor,
    table: Table,
    start: ArrayLike | None,
    varying: ArrayLike | None,
    noise_levels: bool,
) -> Setup:
    check_predictor(likelihood, predictor, has_time=table.time is not None)
    if start is None or np.ndim(start) != 1:
        raise InputError("A `predictor` needs a `start`: a first value for each of its coefficients.")
    start = np.asarray(start, float)
    is_varying = _checked_varying(np.ones(len(start), bool) if varying is None else varying, len(start), "coefficients")
    pooled = pool_of(likelihood, predictor, some_groups(table), is_varying, noise_levels).fit(start)
    if not np.isfinite(pooled.loss):
        raise FitError(UNDEFINED_AT_START)
    scale = max(pooled.noise, 1) if likelihood.is_location else 1  # the target is in its own units
    where = {"start": pooled.coefficients, "units": scale * pooled.units}
    return Setup.nonlinear(
        likelihood, predictor, table, is_varying, None, noise_levels=noise_levels, noise=pooled.noise, **where
    )


@in_float64()
def fit(
    likelihood: Likelihood,
    x: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    column: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    varying: ArrayLike | None = None,
    hyperprior: Hyperprior | None = None,
    noise_levels: bool = False,
    num_nodes: int | None = None,
    max_steps: int = optimum.MAX_STEPS,
    time: ArrayLike | None = None,
    predictor: Predictor | None = None,
    start: ArrayLike | None = None,
) -> Fit:
    """The population with the greatest `log_evidence`: by default, a mixed model by maximum likelihood.

    It works in float64, and raises a `FitWarning` unless it converged. `.convergence` has the details.

    Args:
        x: [rows, inputs], in any units. An intercept is added, and it always varies.
        groups, column, weights, time: As in `Rows.of`. With `time`, each group has a Gaussian process in it.
        varying: True for each input whose slope differs between groups. By default, those that vary within a group.
        hyperprior: With one, the result is the mode of the posterior.
        noise_levels: Give each group its own level of noise. Quiet groups then count more in the mean, so it is no
            average over groups. The estimators hold the mean at that of a fit without levels.
        num_nodes: Of the quadrature; 1 is Laplace's approximation. By default it rises until more change nothing.
        predictor, start: A mean of your own, and its first coefficients. It is given x as it is, and `varying` then
            marks its coefficients, by default all. It takes no `hyperprior`.

    >>> from jgprior.models.likelihoods import Normal
    >>> result = fit(Normal(), np.zeros((6, 0)), [1.0, 3, 11, 13, 21, 23], list("aabbcc"))
    >>> result.population.mean.round(2).tolist(), result.converged
    ([12.0], True)
    """
    table = Table.checked(x, y, groups, column, weights, time)
    likelihood.check_labels(table.y, table.column)
    check_counts(max_steps=max_steps, num_nodes=1 if num_nodes is None else num_nodes)
    if (num_nodes or 1) > MAX_NODES:
        raise InputError(f"`num_nodes` is limited to {MAX_NODES}, but got {num_nodes}.")
    if len(table.sizes) < 2:
        raise InputError("`groups` must have at least two different labels.")
    if noise_levels and not has_noise(likelihood):
        raise InputError(f"This {likelihood.name} likelihood has no noise scale to vary. Leave `noise_levels` out.")
    if noise_levels and table.time is not None and not likelihood.is_normal:
        raise InputError("Over time, only normal noise can have levels. Leave out `noise_levels`.")
    if (hyperprior if predictor is not None else start) is not None:
        raise InputError("`start` is for a `predictor`, and `hyperprior` for a linear mean. Leave out one of them.")
    if predictor is None:
        is_varying = _checked_varying(varying, table.x.shape[1], "inputs")
        setup = Setup.linear(likelihood, table, [is_varying], hyperprior, noise_levels=noise_levels)
    else:
        setup = _of_predictor(likelihood, predictor, table, start, varying, noise_levels)
    solution = solve(setup, table, num_nodes, max_steps)
    solution.convergence.report()
    return Fit.of(solution)
