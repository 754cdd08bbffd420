"""The evidence of some rows of one group under a `FeaturePrior`, for a training loop of your own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior._core.types import Scalar
from jgprior.grouped.evidence import posteriors
from jgprior.grouped.model import NoiseLevels, Population, has_noise
from jgprior.grouped.rows import Table
from jgprior.grouped.trained import outputs_of_tiles
from jgprior.priors.features import FeaturePrior


class Episode(NamedTuple):
    """Rows of one group. Padding has no weight."""

    x: Float[Any, "rows inputs"]
    y: Float[Any, "rows"]
    column: Float[Any, "rows"]
    weights: Float[Any, "rows"]


def free_energy(prior: FeaturePrior, rows: Episode) -> Scalar:
    """−ln of the rows' evidence, as in `jg.grouped.log_evidence` with one node."""
    dtype = jnp.result_type(float, prior.mean, rows.x)
    as_float = lambda tree: jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
    independent = jnp.exp(prior.log_spread)[..., None] * np.eye(prior.mean.size, dtype=dtype).reshape(
        *prior.mean.shape, -1
    )
    levels = NoiseLevels(jnp.exp(prior.log_level), prior.tie) if has_noise(prior.likelihood) else None
    population = Population(prior.mean, jnp.concatenate([independent, prior.factor], axis=-1), prior.own, levels)
    tiles = Table._make([*(leaf[None] for leaf in as_float(rows)), None])
    outputs, tiled, _ = outputs_of_tiles(prior.likelihood, as_float(population), prior.warp, tiles)
    groups = posteriors(prior.likelihood, outputs, tiled)
    return -groups.log_evidence[0] * jnp.where(groups.converged[0], 1, jnp.nan)
