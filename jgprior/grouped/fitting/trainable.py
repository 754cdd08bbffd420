"""The parameters of a flexible prior as Adam sees them, their groups' evidence, and their hyperprior."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jgprior._core.types import Scalar
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.total import linear_fits
from jgprior.grouped.fitting.warp import POWER_CENTRE
from jgprior.grouped.model.hyperprior import PROCESS_SCALE
from jgprior.grouped.model.observation import Outputs, for_every_group
from jgprior.grouped.model.rows import Rows, one_tile_a_group
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.features import FeatureMap
from jgprior.models.layout import Dispersion, has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.models.table import Table
from jgprior.priors.populations import NoiseLevels, Population


class OneLevel(NamedTuple):
    """The groups' covariance if they all had one level of noise. It weighs them in the mean, and does nothing else."""

    root: Float[Any, "effects rank"]
    dispersion: Dispersion


class Trainable(NamedTuple):
    """The linear coefficients are whitened, and the learned inputs follow them. Checkpoints keep this order."""

    mean: Float[Any, "means"]
    root: Float[Any, "effects rank"]
    dispersion: Dispersion
    log_level_sd: Float[Any, ""]
    tie: Float[Any, ""] | None
    feature_map: FeatureMap
    process: Float[Any, "2 2"] | None = None
    """ln of its amplitudes and of its lengths."""
    one_level: OneLevel | None = None
    power: Float[Any, ""] | None = None
    """Of the target's warp."""


def _arrays(tree: Any) -> Any:
    return eqx.filter(tree, eqx.is_inexact_array)


def ravel(trainable: Trainable) -> Float[Any, "size"]:
    """On the host: any program would have to wait for the long compilations that run beside it."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(_arrays(trainable))])


class Frame(NamedTuple):
    """What stays fixed."""

    likelihood: Likelihood
    mean_basis: Float[Any, "coefficients means"]
    effect_basis: Float[Any, "coefficients effects"]
    like: Trainable
    """Its arrays give the shapes, and its other leaves are the network's own."""
    num_intercepts: int
    amounts: Amounts | None = None

    def unravel(self, position: Any) -> Trainable:
        return eqx.combine(ravel_pytree(_arrays(self.like))[1](position), self.like)

    def population(self, trainable: Trainable) -> Population:
        """Over the coefficients of [1, x, learned inputs]."""
        shape = -1, *self.likelihood.output_shape
        return Population(
            (self.mean_basis @ trainable.mean).reshape(shape),
            (self.effect_basis @ trainable.root).reshape(*shape, trainable.root.shape[1]),
            trainable.dispersion,
            NoiseLevels(jnp.exp(trainable.log_level_sd), trainable.tie) if has_noise(self.likelihood) else None,
            None if trainable.process is None else Process(*trainable.process),
        )

    def box_cox(self, trainable: Trainable) -> BoxCox | None:
        return self.amounts and BoxCox(trainable.power, self.amounts)

    def _with_features(self, feature_map: FeatureMap, tiles: Table) -> Rows:
        shape, dtype = tiles.y.shape, tiles.y.dtype
        x = tiles.x.reshape(math.prod(shape), -1)
        by_tile = lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]).astype(dtype)
        features = jax.tree.map(by_tile, feature_map(x.astype(feature_map.head.dtype)))
        design = jnp.concatenate([jnp.ones((*shape, 1), dtype), tiles.x.astype(dtype), features.inputs], axis=-1)
        log_noise = features.log_noise if has_noise(self.likelihood) else None
        added = {"offset": features.offset, "log_noise": log_noise, "log_amplitudes": features.log_amplitudes}
        return one_tile_a_group(tiles._replace(x=design, **added))

    def fits(self, trainable: Trainable, tiles: Table) -> GroupFits:
        """Each tile is a group. Their evidence is that of the targets as they are."""
        box_cox, population = self.box_cox(trainable), self.population(trainable)
        y, log_jacobians = (tiles.y, 0.0) if box_cox is None else box_cox(tiles.y)
        rows = self._with_features(trainable.feature_map, tiles._replace(y=y))
        mean = population.mean.reshape(len(population.mean), -1)
        loadings = jnp.tensordot(rows.x, population.root.reshape(*mean.shape, -1), 1)
        outputs = Outputs(rows.x @ mean + rows.offset, loadings, *for_every_group(population[2:], len(y)))
        if trainable.one_level is None:
            groups = linear_fits(self.likelihood, outputs, rows)
        else:
            groups = self._with_average_mean(trainable.one_level, outputs, rows)
        log_evidence = groups.log_evidence + jnp.sum(tiles.weights * log_jacobians, axis=1)
        return groups.by_group()._replace(log_evidence=log_evidence)

    def _with_average_mean(self, one_level: OneLevel, outputs: Outputs, rows: Rows) -> GroupFits:
        """The evidence with levels, but with the gradient in the mean of that with one level. `levels` says why."""
        held, held_rows = jax.lax.stop_gradient((outputs, rows))
        groups = linear_fits(self.likelihood, outputs._replace(base=held.base), rows)
        loadings = (held_rows.x @ (self.effect_basis @ one_level.root))[:, :, None]
        dispersion = for_every_group(one_level.dispersion, len(loadings))
        pooled = Outputs(outputs.base, loadings, dispersion, None, held.process)
        of_mean = linear_fits(self.likelihood, pooled, held_rows).log_evidence
        return groups._replace(log_evidence=groups.log_evidence + of_mean - jax.lax.stop_gradient(of_mean))


def _squares(tree: Any) -> Any:
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(_arrays(tree)))


def penalties(frame: Frame, now: Trainable, start: Trainable) -> tuple[Scalar, Scalar]:
    """−ln of a hyperprior on the population, and of one that holds the network to its start and its head to nothing."""
    slopes = slice(frame.num_intercepts, None)
    linear = _squares(now.mean[slopes] - start.mean[slopes]) / 4 + 12 * _squares(now.root[slopes])
    linear += (now.log_level_sd + 2) ** 2
    if now.one_level is not None:
        linear += 12 * _squares(now.one_level.root[slopes])
    if now.tie is not None:
        linear += 4 * (now.tie - 0.5) ** 2
    if now.process is not None:
        linear += _squares(now.process - start.process) / PROCESS_SCALE**2
    if now.power is not None:
        linear += (now.power - POWER_CENTRE) ** 2
    network = now.feature_map.network
    moved = jax.tree.map(jnp.subtract, _arrays(network), _arrays(start.feature_map.network))
    learned = 20 * _squares((now.feature_map.head, now.feature_map.amplitudes))
    learned += network.penalty(moved) if hasattr(network, "penalty") else _squares(moved)
    return linear / 2, learned / 2
