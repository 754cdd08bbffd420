"""The parameters of a flexible prior as Adam sees them, their groups' evidence, and their hyperprior."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped import evidence
from jgprior.grouped.hyperprior import PROCESS_SCALE
from jgprior.grouped.model import NoiseLevels, Outputs, Population, Posteriors, for_every_group, has_noise, wander_of
from jgprior.grouped.rows import Rows, Table
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.likelihoods import Likelihood
from jgprior.models.process import Process
from jgprior.priors.features import FeaturePrior, Warp


class OneLevel(NamedTuple):
    """The groups' covariance if they all had one level of noise. It weighs them in the mean, and does nothing else."""

    root: Any
    own: dict[str, Any]


class Trained(NamedTuple):
    """What descends. The linear part is in whitened coordinates, and the learned inputs follow it."""

    mean: Any
    root: Any
    own: dict[str, Any]
    log_spread: Any
    """Of the noise levels."""
    tie: Any
    warp: Warp
    process: Any = None
    """ln of its amplitudes and of its lengths, as [2, 2]."""
    one_level: OneLevel | None = None
    power: Any = None
    """Of the target's warp."""

    def ravel(self) -> np.ndarray:
        leaves = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)


class Frame(NamedTuple):
    """What stays fixed."""

    likelihood: Likelihood
    mean_basis: Any
    effect_basis: Any
    like: Trained
    """Its arrays give the shapes, and its other leaves are the network's own."""
    num_intercepts: int
    clock: Any = None
    amounts: Amounts | None = None

    def unravel(self, position: Any) -> Trained:
        leaves, structure = jax.tree.flatten(eqx.filter(self.like, eqx.is_inexact_array))
        parts = position.__array_namespace__().split(position, np.cumsum([leaf.size for leaf in leaves])[:-1])
        shaped = [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]
        return eqx.combine(jax.tree.unflatten(structure, shaped), self.like)

    def population(self, trained: Trained) -> Population:
        """Over the coefficients of [1, x, learned inputs]."""
        shape = -1, math.prod(self.likelihood.output_shape)
        exp = trained.mean.__array_namespace__().exp
        levels = NoiseLevels(exp(trained.log_spread), trained.tie) if has_noise(self.likelihood) else None
        root = (self.effect_basis @ trained.root).reshape(*shape, trained.root.shape[1])
        process = None if trained.process is None else Process(trained.process[0], trained.process[1], self.clock)
        return Population((self.mean_basis @ trained.mean).reshape(shape), root, trained.own, levels, process)

    def box_cox(self, trained: Trained) -> BoxCox | None:
        return self.amounts and BoxCox(trained.power, self.amounts)

    def posteriors(self, trained: Trained, tiles: Table) -> Posteriors:
        """Their evidence is that of the targets as they are."""
        box_cox = self.box_cox(trained)
        y, log_slopes = (tiles.y, 0.0) if box_cox is None else box_cox(tiles.y)
        outputs, rows, design = outputs_of_tiles(
            self.likelihood, self.population(trained), trained.warp, tiles._replace(y=y)
        )
        if trained.one_level is None:
            groups = evidence.posteriors(self.likelihood, outputs, rows)
        else:
            groups = self._with_average_mean(trained.one_level, outputs, rows, design)
        log_evidence = groups.log_evidence + jnp.sum(tiles.weights * log_slopes, axis=1)
        return groups._replace(log_evidence=log_evidence, bends=None, design=None)

    def _with_average_mean(self, one_level: OneLevel, outputs: Outputs, rows: Rows, design: Any) -> Posteriors:
        """The evidence with levels, but with the gradient in the mean of that with one level. `levels` says why."""
        held, held_rows, design = jax.lax.stop_gradient((outputs, rows, design))
        groups = evidence.posteriors(self.likelihood, outputs._replace(base=held.base), rows)
        loadings = (design @ (self.effect_basis @ one_level.root))[:, :, None]
        own = for_every_group(one_level.own, len(design))
        pooled = held._replace(base=outputs.base, loadings=loadings, own=own, levels=None)
        of_mean = evidence.posteriors(self.likelihood, pooled, held_rows).log_evidence
        return groups._replace(log_evidence=groups.log_evidence + of_mean - jax.lax.stop_gradient(of_mean))


def outputs_of_tiles(
    likelihood: Likelihood, population: Population, warp: Warp | None, tiles: Table
) -> tuple[Outputs, Rows, Float[Any, "tiles tile inputs"]]:
    """Where each tile is a group, and `population` is over [1, x, any learned inputs]. Those inputs come last."""
    shape, dtype = tiles.y.shape, population.mean.dtype
    x, offset, log_noise, added = tiles.x.reshape(math.prod(shape), -1), 0.0, None, None
    if warp is not None:
        (inputs, offset, log_noise), added = warp.with_amplitudes(x.astype(warp.head.dtype))
        x, log_noise = jnp.hstack([x, inputs[:, x.shape[1] :]]), log_noise.reshape(shape).astype(dtype)
    design = jnp.hstack([jnp.ones((len(x), 1), dtype), x.astype(dtype)])
    base, loadings = design @ population.mean + offset, jnp.tensordot(design, population.root, 1)
    own, levels = for_every_group((population.own, population.levels), shape[0])
    log_noise = log_noise if has_noise(likelihood) else None
    outputs = Outputs(base.reshape(*shape, -1), loadings.reshape(*shape, *loadings.shape[1:]), own, levels, log_noise)
    if population.process is not None and added is not None:
        wander = wander_of(for_every_group(population.process, shape[0]), design.reshape(*shape, -1))
        outputs = outputs._replace(
            wander=wander._replace(log_amplitudes=wander.log_amplitudes + added.reshape(*shape, 2))
        )
    return outputs, Rows.of_tiles(tiles.x, tiles.y, tiles.column, tiles.weights), design.reshape(*shape, -1)


def penalties(frame: Frame, trained: Trained, start: Trained) -> tuple[Any, Any]:
    """−ln of a hyperprior on the population, and of one that pulls the network to its start and its head to nothing."""
    squares = lambda tree: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)))
    slopes = trained.mean[frame.num_intercepts :] - start.mean[frame.num_intercepts :]
    linear = squares(slopes) / 4 + 12 * squares(trained.root[frame.num_intercepts :]) + (trained.log_spread + 2) ** 2
    linear += 0 if trained.one_level is None else 12 * squares(trained.one_level.root[frame.num_intercepts :])
    linear += 0 if trained.tie is None else 4 * (trained.tie - 0.5) ** 2
    linear += 0 if trained.process is None else squares(trained.process - start.process) / PROCESS_SCALE**2
    linear += 0 if trained.power is None else (trained.power - 0.5) ** 2
    network = trained.warp.network
    moved = jax.tree.map(
        jnp.subtract, *(eqx.filter(each.warp.network, eqx.is_inexact_array) for each in (trained, start))
    )
    learned = 20 * squares((trained.warp.head, trained.warp.amplitudes))
    learned += network.penalty(moved) if hasattr(network, "penalty") else squares(moved)
    return linear / 2, learned / 2


def as_feature_prior(likelihood: Likelihood, population: Population, warp: Warp | None = None) -> FeaturePrior:
    mean = population.mean.reshape(len(population.mean), -1)
    root, levels = population.root.reshape(*mean.shape, -1), population.levels or NoiseLevels(0.01)
    log_spread = np.full(mean.shape, math.log(1e-6 * max(np.abs(root).max(), 1e-3)))
    static = jax.tree.map(float, likelihood)
    return FeaturePrior(static, mean, log_spread, root, population.own, np.log(levels.spread), warp, levels.tie)
