"""A mixed model of plain arrays, fitted to convergence."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior._core.checks import check_counts
from jgprior._core.precision import in_float64
from jgprior.errors import InputError
from jgprior.grouped import optimum
from jgprior.grouped.chunks import MAX_NODES
from jgprior.grouped.convergence import Convergence
from jgprior.grouped.hyperprior import Hyperprior
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model, Solution, solve
from jgprior.models.likelihoods import Likelihood


class Fit(NamedTuple):
    """A population at the optimum. Its coefficients are those of [1, x]."""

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


@in_float64()
def fit(
    likelihood: Likelihood,
    x: Any,
    y: Any,
    groups: Any,
    *,
    column: Any = None,
    weights: Any = None,
    varying: Any = None,
    hyperprior: Hyperprior | None = None,
    noise_levels: bool = False,
    num_nodes: int | None = None,
    max_steps: int = optimum.MAX_STEPS,
) -> Fit:
    """The population with the greatest `log_evidence`: by default, a mixed model by maximum likelihood.

    It works in float64, and raises a `FitWarning` unless it converged. `.convergence` has the details.

    Args:
        x: [rows, inputs], in any units. An intercept is added, and it always varies.
        groups, column, weights: As in `Rows.of`.
        varying: True for each input whose slope differs between groups. By default, those that vary within a group.
        hyperprior: With one, the result is the mode of the posterior.
        noise_levels: Give each group its own level of noise. Quiet groups then count more in the mean, so it is no
            average over groups. The estimators hold the mean at that of a fit without levels.
        num_nodes: Of the quadrature; 1 is Laplace's approximation. By default it rises until more change nothing.

    >>> from jgprior.models.likelihoods import Normal
    >>> result = fit(Normal(), np.zeros((6, 0)), [1.0, 3, 11, 13, 21, 23], list("aabbcc"))
    >>> result.population.mean.round(2).tolist(), result.converged
    ([12.0], True)
    """
    table = Table.of(x, y, groups, column, weights)
    likelihood.check_labels(table.y, table.column)
    check_counts(max_steps=max_steps, num_nodes=1 if num_nodes is None else num_nodes)
    if (num_nodes or 1) > MAX_NODES:
        raise InputError(f"`num_nodes` is limited to {MAX_NODES}, but got {num_nodes}.")
    if len(table.sizes) < 2:
        raise InputError("`groups` must have at least two different labels.")
    if varying is not None and ((varying := np.asarray(varying)).shape, varying.dtype) != (table.x.shape[1:], bool):
        raise InputError(f"`varying` must hold True or False for each of {table.x.shape[1]} inputs.")
    if noise_levels and not has_noise(likelihood):
        raise InputError(f"This {likelihood.name} likelihood has no noise scale to vary. Leave `noise_levels` out.")
    model = Model.of(likelihood, table, varying, hyperprior, noise_levels)
    solution = solve(model, table, num_nodes, max_steps, lambda: None)
    solution.convergence.report()
    return Fit.of(solution)
