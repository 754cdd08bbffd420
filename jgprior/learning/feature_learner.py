"""Learning `FeaturePrior`s by descent on the evidence of episodes, as a state that can be paused and resumed."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.sharding import shard
from jgprior._core.types import Scalar
from jgprior.learning.episode import Episode, Forecast, forecast, free_energy
from jgprior.learning.groups import Groups, Windows
from jgprior.priors.features import FeaturePrior, O

NUM_FOLDS = 4
NUM_ROUNDS = 10
_SCORED_ROWS = 32


class _Descent(NamedTuple):
    """Each has a leading axis of members."""

    prior: Any
    momentum: Any
    square: Any
    average: Any


def _penalty(prior: FeaturePrior, start: FeaturePrior) -> Scalar:
    """−ln of a hyperprior. It keeps spreads off zero, and pulls a network to its start and its head to nothing."""
    squares = lambda tree: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)))
    value = squares(prior.mean[1:]) / O.get("mean",4) + squares(prior.factor[1:]) * O.get("factor",4) + squares(prior.own) / 25 + (prior.log_level + 2) ** 2 / 2
    value += jnp.sum(O.get("spread",4)*jnp.exp(2 * prior.log_spread[1:])) - O.get("floor",0.5) * jnp.sum(prior.log_spread)
    if prior.warp is not None and start.warp is not None:
        moved = jax.tree.map(jnp.subtract, *(eqx.filter(each.warp.network, eqx.is_inexact_array) for each in (prior, start)))
        value += O.get("net",1) * squares(moved) + O.get("head",10) * squares(prior.warp.head)
    return value / 2


@eqx.filter_jit
def _descend(descent: _Descent, start: Any, rest: Any, gates: Any, rows: Episode, windows: Windows, rates: Any, penalty: Scalar, length: int) -> _Descent:
    def objective(arrays: Any, start: Any, windows: Windows) -> Scalar:
        prior = eqx.combine(arrays, rest)
        energies = jax.vmap(lambda each: free_energy(prior, each.of(rows, length)))(windows)
        return energies.mean() + penalty * _penalty(prior, eqx.combine(start, rest))

    def member(descent: _Descent, start: Any, gate: Scalar, windows: Windows, rate: Any) -> _Descent:
        slope = jax.grad(objective)(descent.prior, start, windows)
        if slope.warp is not None:  # a member whose network stays at its start, with a head of zero, is linear
            slope = dataclasses.replace(slope, warp=jax.tree.map(lambda leaf: gate * leaf, slope.warp))
        flat = jax.flatten_util.ravel_pytree(slope)[0]
        # Adam, on one vector. A step that overflowed is left out.
        flat = jnp.where(jnp.isfinite(flat).all(), flat, 0)
        momentum, square = 0.9 * descent.momentum + 0.1 * flat, 0.99 * descent.square + 0.01 * flat**2
        position, unravel = jax.flatten_util.ravel_pytree(descent.prior)
        position -= rate * momentum / (jnp.sqrt(square) + 1e-6)
        return _Descent(unravel(position), momentum, square, 0.95 * descent.average + 0.05 * position)

    step = lambda descent, now: (jax.vmap(member, (0, 0, 0, 0, None))(descent, start, gates, *now), None)
    return jax.lax.scan(step, descent, (windows, rates))[0]


@eqx.filter_jit
def _forecasts(members: Any, rest: Any, rows: Episode, seen: Windows, scored: Windows, tilt: Scalar, n: int) -> Forecast:
    def one(arrays: Any, seen: Windows, scored: Windows) -> Forecast:
        return forecast(eqx.combine(arrays, rest), seen.of(rows, n), scored.of(rows, _SCORED_ROWS), tilt)

    return jax.lax.map(lambda each: jax.vmap(one, (None, 0, 0))(*each), (members, seen, scored))
