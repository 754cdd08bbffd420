"""`estimators.learn_prior` for plain arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior import _defaults as defaults
from jgprior._core.checks import check_counts, check_range
from jgprior._core.types import Progress
from jgprior.errors import InputError
from jgprior.grouped.fitting.arrays import Fit
from jgprior.grouped.fitting.features import Iterate
from jgprior.grouped.fitting.populations import Model, fit_populations
from jgprior.grouped.fitting.validation import Forecast
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.models.features import FeaturePredictor
from jgprior.models.layout import coefficient_indices
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.features import FeaturePrior
from jgprior.priors.gaussians import lower_root
from jgprior.priors.population_gaussians import effect_factor, gaussians_of
from jgprior.priors.populations import NoiseLevels, Submodel, stacked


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


def _as_function(likelihood: Likelihood, submodel: Submodel) -> FeaturePrior:
    """With its components merged."""
    gaussians, levels = gaussians_of(submodel), submodel.likeliest.levels
    indices = coefficient_indices(likelihood, len(gaussians.mean))
    root = lower_root(gaussians.covariance_root[indices.ravel()]).reshape(*indices.shape, -1)
    tie = levels.tie if isinstance(levels, NoiseLevels) else None
    if isinstance(levels, NoiseLevels):
        root = root / np.sqrt(effect_factor(stacked([levels])))
    return FeaturePrior(
        likelihood=jax.tree.map(float, likelihood),
        mean=gaussians.mean[indices],
        log_spread=np.full(indices.shape, math.log(1e-6 * max(np.abs(root).max(), 1e-3))),
        factor=root,
        own=submodel.likeliest.own,
        log_level=np.log(0.01 if levels is None else levels.sds.get("log_scale", 0.01)),
        warp=submodel.predictor.feature_map if isinstance(submodel.predictor, FeaturePredictor) else None,
        tie=tie,
    )


def learn_features(
    likelihood: Likelihood,
    data: Sequence[Any],
    groups: Any,
    n: int = defaults.Learn.task_rows,
    *,
    network: Any = "default",
    weights: Any = None,
    tilt_weights: Sequence[float] = (0.0,),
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
    table = Table.checked(x, y, groups, column, weights)
    likelihood.check_labels(table.y, table.column)
    if len(table.sizes) < 2:
        raise InputError("`groups` must have at least two different labels.")
    hyperprior = Hyperprior.default(
        likelihood, np.average(likelihood.link(table.y, table.column), weights=table.weights)
    )
    fit = fit_populations(
        Model(likelihood, network=network),
        table,
        hyperprior,
        n=n,
        tilt_weights=tilt_weights,
        num_steps=num_steps,
        seed=seed,
        progress=progress,
        iterate=iterate,
    )
    fit.convergence.report()
    assert fit.validation is not None
    return LearnedFeatures(
        priors=tuple(_as_function(likelihood, submodel) for submodel in fit.prior),
        weights=np.array([submodel.weight for submodel in fit.prior]),
        tilt_weight=fit.tilt_weight,
        held_out=fit.validation.scores,
        forecast=fit.validation.forecast,
        linear=Fit.of(fit.fitted.solution),
    )
