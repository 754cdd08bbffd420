"""Several `FeaturePrior`s that descend the evidence of episodes together, each without its own fold of the groups."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jgprior._core.compiling import quick_jit
from jgprior._core.precision import precisely
from jgprior._core.sharding import shard
from jgprior._core.types import Scalar
from jgprior.learning.episode import Episode, Forecast, forecast, free_energy
from jgprior.learning.groups import Groups, Windows
from jgprior.priors.features import FeaturePrior

NUM_ROUNDS = 10
SCORED_ROWS = 32
_MAX_EPISODE = 32
_ROWS_PER_STEP = 256
_LEARNING_RATE = 0.03


class State(NamedTuple):
    """The arrays have a leading axis of members, and hold each member's parameters as one vector."""

    position: Any
    momentum: Any
    square: Any
    average: Any
    """Of the recent positions, which takes out the noise of the steps."""
    best: Any
    scores: Any
    """The held-out loss after each round."""


def _arrays(tree: Any) -> Any:
    return eqx.filter(tree, eqx.is_inexact_array)


def _prior(like: FeaturePrior, position: Any) -> FeaturePrior:
    return eqx.combine(ravel_pytree(_arrays(like))[1](position), like)


def _penalty(prior: FeaturePrior, start: FeaturePrior) -> Scalar:
    """−ln of a hyperprior. It keeps the spreads off zero, and pulls a network to its start and its head to nothing."""
    squares = lambda tree: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))
    value = squares(prior.mean[1:]) / 4 + squares(prior.own) / 25 + (prior.log_level + 2) ** 2
    value += 12 * squares((prior.factor[1:], jnp.exp(prior.log_spread[1:]))) - 0.3 * prior.log_spread.sum()
    if prior.warp is not None and start.warp is not None:
        network = prior.warp.network
        moved = jax.tree.map(jnp.subtract, _arrays(network), _arrays(start.warp.network))
        value += 20 * squares(prior.warp.head) + (
            network.penalty(moved) if hasattr(network, "penalty") else squares(moved)
        )
    return value / 2


@quick_jit
@precisely
def _descend(
    like: FeaturePrior, state: Any, starts: Any, rows: Episode, windows: Windows, rates: Any, share: Scalar, length: int
) -> Any:
    def objective(position: Any, start: Any, windows: Windows) -> Scalar:
        prior = _prior(like, position)
        energies = jax.vmap(lambda each: free_energy(prior, each.of(rows, length)))(windows)
        return energies.mean() + share * _penalty(prior, _prior(like, start))

    def step(index: Any, state: Any) -> Any:
        position, momentum, square, average = state
        slope = jax.vmap(jax.grad(objective))(position, starts, jax.tree.map(lambda leaf: leaf[:, :, index], windows))
        slope = jnp.where(jnp.isfinite(slope).all(1, keepdims=True), slope, 0)  # a step that overflowed is left out
        momentum, square = 0.9 * momentum + 0.1 * slope, 0.99 * square + 0.01 * slope**2
        position -= rates[index] * momentum / (jnp.sqrt(square) + 1e-6)
        return position, momentum, square, average + jnp.maximum(0.05, 3 / len(rates)) * (position - average)

    return jax.lax.fori_loop(0, len(rates), step, state)


@quick_jit
@precisely
def _forecasts(
    like: FeaturePrior, positions: Any, rows: Episode, seen: Windows, scored: Windows, tilt: Any, n: int
) -> Forecast:
    def one(position: Any, seen: Windows, scored: Windows) -> Forecast:
        return forecast(_prior(like, position), seen.of(rows, n), scored.of(rows, SCORED_ROWS), tilt)

    return jax.lax.map(lambda each: jax.vmap(one, (None, 0, 0))(*each), (positions, seen, scored))


def _stacked(trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def as_position(prior: FeaturePrior) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(_arrays(prior))], dtype=np.float32)


class HeldOutGroups(NamedTuple):
    """With the axes [folds, groups]."""

    seen: Windows
    scored: Windows
    groups: np.ndarray
    n: int

    @classmethod
    def of(cls, groups: Groups, n: int, rng: np.random.Generator) -> "HeldOutGroups":
        seen, scored, codes = _stacked([groups.held_out(fold, n, rng) for fold in range(groups.folds.max() + 1)])
        return cls(seen, scored, codes, n)

    @property
    def mask(self) -> np.ndarray:
        return np.arange(SCORED_ROWS) < self.scored.count[..., None]

    @property
    def places(self) -> np.ndarray:
        """Of the scored rows, among the groups' rows."""
        start, size, offset, _ = (each[..., None] for each in self.scored)
        return start + (offset + np.arange(SCORED_ROWS)) % size

    def by_group(self, losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each held-out group's mean, once, however often it was drawn."""
        weights, codes = self.mask * weights[self.places], np.unique(self.groups, return_inverse=True)[1].ravel()
        totals = np.bincount(codes, (np.where(weights > 0, losses, 0) * weights).sum(-1).ravel())
        return totals / np.maximum(np.bincount(codes, weights.sum(-1).ravel()), 1e-9)


@dataclasses.dataclass(frozen=True)
class Descent:
    """Member k leaves out fold k; any member beyond the folds learns from all the groups."""

    members: tuple[FeaturePrior, ...]
    groups: Groups
    held_out: HeldOutGroups
    num_steps: int
    seed: int

    @property
    def like(self) -> FeaturePrior:
        return jax.tree.map(
            lambda leaf: np.asarray(leaf, np.float32) if eqx.is_inexact_array(leaf) else leaf, self.members[0]
        )

    def start(self) -> State:
        position = np.stack(list(map(as_position, self.members)))
        return State(position, 0 * position, 0 * position, position, position, np.full(NUM_ROUNDS, np.inf))

    def forecasts(self, positions: Any, tilt: float = 0.0) -> Forecast:
        held = self.held_out
        with jax.enable_x64(False):
            found = _forecasts(
                self.like,
                np.asarray(positions[: len(held.groups)]),
                self.groups.rows,
                held.seen,
                held.scored,
                np.asarray(tilt, np.float32),
                held.n,
            )
        return jax.tree.map(lambda leaf: np.asarray(leaf, float), found)

    def score(self, found: Forecast) -> np.ndarray:
        return self.held_out.by_group(found.losses, np.asarray(self.groups.rows.weights))

    def round(self, state: State, index: int) -> State:
        """Its episodes depend on the seed and the round alone, so a resumed run repeats an unbroken one."""
        groups, rng, steps = self.groups, np.random.default_rng([self.seed, index]), -(-self.num_steps // NUM_ROUNDS)
        length = int(np.clip(2 ** np.ceil(np.log2(np.quantile(groups.sizes, 0.75))), 8, _MAX_EPISODE))
        shape = steps, _ROWS_PER_STEP // length
        windows = _stacked([groups.training(member, shape, length, rng) for member in range(len(self.members))])
        count = 1 + index * steps + np.arange(steps)
        decay = (1 + np.cos(np.pi * count / (steps * NUM_ROUNDS))) / 2
        rates = np.float32(_LEARNING_RATE * decay * np.sqrt(1 - 0.99**count) / (1 - 0.9**count))
        share = np.asarray(1 / np.maximum(groups.sizes / length, 1).sum(), np.float32)
        with jax.enable_x64(False):
            if jax.local_device_count() > 1 and shape[1] % jax.local_device_count() == 0:
                # Each device takes its share of every step's groups.
                by_episode = shard(jax.tree.map(lambda leaf: leaf.transpose(2, 0, 1), windows), jax.local_devices())
                windows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_episode)
            else:
                windows = jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), windows)
            moved = _descend(
                self.like,
                tuple(map(np.asarray, state[:4])),
                self.start().position,
                groups.rows,
                windows,
                rates,
                share,
                length,
            )
        moved, scores = tuple(map(np.asarray, moved)), np.array(state.scores)
        losses = self.score(self.forecasts(moved[3]))
        scores[index] = np.nan_to_num(losses.mean(), nan=np.inf)
        is_kept = scores[index] <= scores.min()
        if not is_kept and self.members[0].warp is None:
            # A linear prior has little to overfit, so noise in the held-out loss must not stop it short.
            excess = losses - self.score(self.forecasts(state.best))
            is_kept = scores[index] <= scores.min() + 2 * excess.std() / len(excess) ** 0.5
        best = moved[3] if is_kept else state.best
        return State(*moved, best, scores)  # type: ignore[call-arg]

    def trained(self, position: Any) -> FeaturePrior:
        leaves, structure = jax.tree.flatten(_arrays(self.like))
        parts = np.split(np.asarray(position), np.cumsum([leaf.size for leaf in leaves])[:-1])
        return eqx.combine(
            jax.tree.unflatten(structure, [p.reshape(leaf.shape) for p, leaf in zip(parts, leaves, strict=True)]),
            self.like,
        )
