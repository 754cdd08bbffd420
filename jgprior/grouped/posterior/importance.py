"""Groups under a nonlinear predictor, as weighted draws: a curve distorts what is Gaussian in u.

Draw n of a group is u = mode + R·zₙ, with RRᵀ its Laplace covariance, and weighs exp(‖zₙ‖²/2 − E(u)). A second set of
normals moves it by the uncertainty about the population's mean.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.model.rows import in_time_order
from jgprior.grouped.posterior.effects import EffectMap, symmetric_root
from jgprior.inference.predictive import even_normals
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel, taken

_DRAWS = 256


def normals(effects: EffectMap) -> tuple[np.ndarray, np.ndarray]:
    """As [components, draws, ...]: for the groups' effects, and for what they share."""
    num_components, size = len(effects.centre), effects.num_effects + effects.num_shared
    both = np.zeros((num_components, 1, 0))
    if size:
        count = nonlinear.DRAWS_A_TILE * max(_DRAWS // nonlinear.DRAWS_A_TILE // num_components, 1)
        both = np.array([np.roll(even_normals(count, size), shift, 1) for shift in range(num_components)])
    return both[..., : effects.num_effects], both[..., effects.num_effects :]


@np.errstate(invalid="ignore")
def log_weights(
    likelihood: Likelihood,
    submodel: Submodel,
    table: Table,
    mode: Float[Any, "groups components effects"],
    covariance: Float[Any, "groups components effects effects"],
) -> Float[Any, "groups components draws"]:
    effects = EffectMap.of(likelihood, submodel)
    z = normals(effects)[0]
    energies = np.zeros((len(mode), *z.shape[:2]))
    for groups, _, tiles in nonlinear.in_blocks(in_time_order(table), z[..., 0].size):
        u = mode[groups, :, None] + z @ symmetric_root(covariance[groups])
        parameters = effects.centre[:, None] + u @ effects.root.mT
        coefficients, dispersions = effects.split(parameters.reshape(len(groups), -1, parameters.shape[-1]))
        process = taken(submodel.populations.process, 0)  # the components share it
        losses = nonlinear.evaluated(likelihood, submodel.predictor, tiles, coefficients, dispersions, process)[1]
        losses = np.where(np.isfinite(losses), losses, np.inf).reshape(u.shape[:3])
        energies[groups] = losses + np.sum(u**2 - z**2, axis=-1) / 2
    shifted = energies.min(-1, keepdims=True) - energies
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
