"""What varies between groups.

    outputs of row i in group g = xᵢᵀ·(mean + root·u_g),        u_g ~ N(0, I)

A likelihood with a noise scale may also give each group a level of its own, ln σ_g = ln σ + level_g. Over time, each
group may add a Gaussian process of its own to its outputs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.kalman import Wander
from jgprior.grouped.rows import Rows
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process


class NoiseLevels(NamedTuple):
    """How the noise differs between groups.

    For normal noise, exp(2·level) is inverse-gamma with `freedom` degrees, and a group's effects are scaled by
    exp(tie·level). Under other likelihoods the level is normal, and `tie` must be None.
    """

    spread: Any
    """About the standard deviation of the level."""
    tie: Any = None
    """None is 1, where the evidence of normal rows is a multivariate Student t."""
    slopes: Any = None
    """Of ln σ in the inputs. Normal rows that are compressed cannot have any, and scale their `column` instead."""

    @property
    def freedom(self) -> Any:
        return 2 + 0.5 / self.spread**2


class Population(NamedTuple):
    """The distribution of a group's coefficients: N(mean, root·rootᵀ). It is a pytree, so it has a gradient."""

    mean: Float[Any, "inputs *outputs"]
    root: Float[Any, "inputs *outputs effects"]
    """A row of zeros makes a coefficient the same in every group."""
    own: dict[str, Any]
    """The likelihood's parameters, named as in its `parameters()`."""
    levels: NoiseLevels | None = None
    """None for one noise level."""
    process: Process | None = None
    """With one, each group's rows must be in the order of time."""


class Outputs(NamedTuple):
    """Each row's outputs, base + loadings·u, and each group's own parameters."""

    base: Float[Any, "tiles tile outputs"]
    loadings: Float[Any, "tiles tile outputs effects"]
    own: dict[str, Any]
    levels: NoiseLevels | None
    log_noise: Float[Any, "tiles tile"] | None = None
    """Added to `log_scale`."""
    wander: Wander | None = None

    @classmethod
    def of(cls, populations: Population, rows: Rows) -> "Outputs":
        """`populations` has one for each group."""
        (num_tiles, _, num_inputs), num_effects = rows.x.shape, populations.root.shape[-1]
        mean, root = rows.spread((populations.mean, populations.root))
        x = rows.x.astype(mean.dtype)
        base = jnp.sum(x[..., None] * mean.reshape(num_tiles, 1, num_inputs, -1), axis=2)
        loadings = jnp.sum(x[..., None, None] * root.reshape(num_tiles, 1, num_inputs, -1, num_effects), axis=2)
        slopes = populations.levels and populations.levels.slopes
        log_noise = None if slopes is None else jnp.sum(x * rows.spread(slopes)[:, None], axis=-1)
        wander = populations.process and wander_of(rows.spread(populations.process), x)
        return cls(base, loadings, populations.own, populations.levels, log_noise, wander)


def wander_of(processes: Process, x: Float[Any, "tiles tile inputs"]) -> Wander:
    """`processes` has one for each tile, and x its column of ones."""
    is_time = np.arange(x.shape[-1]) == jnp.round(processes.clock)[:, None, None]
    log_amplitudes = jnp.broadcast_to(processes.log_amplitudes[:, None], (*x.shape[:2], 2))
    if processes.slopes is not None:
        log_amplitudes += jnp.sum(x[..., None] * processes.slopes[:, None], axis=2)
    return Wander(jnp.sum(x * is_time, axis=-1), log_amplitudes, processes.log_lengths)


class Posteriors(NamedTuple):
    """Each group's evidence, and its effects as a mixture of Gaussians over its level of noise.

    Only normal noise has more than one level. Under other likelihoods, a varying level is the last effect.
    """

    log_evidence: Float[Any, "groups"]
    log_weights: Float[Any, "groups levels"]
    level: Float[Any, "groups levels"]
    mode: Float[Any, "groups levels effects"]
    root: Float[Any, "groups levels effects effects"]
    """Of the effects' covariance."""
    converged: Bool[Any, "groups"]
    bends: Float[Any, "tiles tile outputs outputs"] | None = None
    """The second derivatives of each row's weighted loss in its outputs, at the mode."""
    design: Float[Any, "tiles tile coefficients"] | None = None
    """Under a curve, the outputs' slopes in the coefficients there; over time, the whitened inputs. Else None."""

    @classmethod
    def of_one_level(cls, log_evidence: Any, mode: Any, root: Any) -> "Posteriors":
        zeros = jnp.zeros_like(log_evidence)[:, None]
        return cls(log_evidence, zeros, zeros, mode[:, None], root[:, None], jnp.isfinite(log_evidence))


def for_every_group(shared: Any, num_groups: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (num_groups, *np.shape(leaf))), shared)


def has_noise(likelihood: Likelihood) -> bool:
    return "log_scale" in likelihood.parameters()
