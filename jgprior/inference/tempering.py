"""The check of a Gaussian approximation, and the way from it to the true distribution where it fails.

In the Gaussian's own coordinates the true energy is ‖z‖²/2 + excess(z). Draws of z weighted by exp(−excess) are
importance sampling, and how uneven those weights are is the check. Where they are too uneven, sequential Monte Carlo
follows ‖z‖²/2 + β·excess(z) from β = 0 to 1, with Hamiltonian moves (Del Moral, Doucet and Jasra 2006).

The steps are taken on the host, for all particles at once. They call a program that the fit has already compiled, and
so cost less than compiling any sampler would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

Target = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From each particle's z and label to its energy, which may be infinite, and the gradient."""

_KEPT_SHARE = 0.5
_MAX_STAGES = 30
_ACCEPTANCE = 0.75
_PATH_LENGTH = 1.4
"""In standard deviations. A quarter of an orbit, π/2, forgets the start."""
_FORGOTTEN, _SETTLED = 0.2, 0.05
"""A rank correlation, and a shift in standard deviations."""
_STUCK = 2
_DRAWS_A_DIMENSION, _MOST_STRETCH = 10, 3


def even_draws(count: int, size: int, rng: np.random.Generator) -> Float[Any, "count size"]:
    """Standard normal, in opposite pairs. If there are enough, their covariance is exactly the identity."""
    half = rng.normal(size=(count // 2, size))
    if len(half) >= size:
        half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
    return np.stack([half, -half], axis=1).reshape(-1, size)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_share(log_weights: np.ndarray) -> float:
    return float(1 / np.sum(normalised(log_weights) ** 2) / len(log_weights)) if log_weights.max() > -np.inf else 0.0


class Particles(NamedTuple):
    z: Float[Any, "particles d"]
    labels: Int[Any, "particles"]
    """Which of several Gaussians each is in the coordinates of."""
    excess: Float[Any, "particles"]
    gradient: Float[Any, "particles d"]
    """Of the excess."""

    @classmethod
    @np.errstate(all="ignore")
    def at(cls, target: Target, z: np.ndarray, labels: np.ndarray | None = None) -> "Particles":
        labels = np.zeros(len(z), int) if labels is None else labels
        energy, gradient = target(z, labels)
        excess = energy - np.sum(z**2, axis=1) / 2
        is_finite = np.isfinite(excess + gradient.sum(1))
        return cls(z, labels, np.where(is_finite, excess, np.inf), gradient - z)

    def take(self, chosen: Any) -> "Particles":
        return Particles._make(leaf[chosen] for leaf in self)


class Sample(NamedTuple):
    z: Float[Any, "draws d"]
    labels: Int[Any, "draws"]
    log_ratio: float
    """ln of the true normaliser over the Gaussian's."""
    has_settled: bool
    """The draws can be trusted."""
    was_gradual: bool
    """β reached 1 without a last leap, so `log_ratio` can be trusted."""
    gradients: Float[Any, "draws d"]
    """Of the true energy."""

    @property
    def converged(self) -> bool:
        return self.has_settled and self.was_gradual


def _next_power(excess: np.ndarray, power: float) -> float:
    """The largest step in β whose weights keep half of the particles with a finite energy."""
    excess = excess[np.isfinite(excess)]
    steps = (1 - power) * np.geomspace(1, 1e-12, 121)
    return power + next((step for step in steps if effective_share(-step * excess) >= _KEPT_SHARE), steps[-1])


def _resampled(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    points = (rng.random() + np.arange(len(weights))) / len(weights)
    return np.searchsorted(np.cumsum(weights), points * weights.sum())


def _covariance_root(z: np.ndarray) -> np.ndarray:
    """A root of the particles' covariance, shrunk to the Gaussian's own while they are few."""
    count, size = z.shape
    centred = z - z.mean(0)
    trust = count / (count + 4 * size)
    sds = (np.mean(centred**2, axis=0) + 1e-12) ** (count / (count + 40) / 2)
    standard = centred / (centred.std(0) + 1e-12)
    return sds[:, None] * np.linalg.cholesky(trust * standard.T @ standard / count + (1 - trust) * np.eye(size))


@np.errstate(all="ignore")
def _move(
    target: Target, old: Particles, power: float, step: float, root: np.ndarray, patience: int, rng: np.random.Generator
) -> tuple[Particles, float]:
    """One Hamiltonian move of every particle, under the inverse mass root·rootᵀ; and the step size for the next."""
    steps = step * rng.uniform(0.3, 1.3, (len(old.z), 1))  # short steps enter a funnel's neck, and long ones its mouth
    force = lambda particles: -(particles.z + power * particles.gradient) @ root
    total = lambda particles, momentum: np.sum(particles.z**2 + momentum**2, axis=1) / 2 + power * particles.excess
    momentum = rng.normal(size=old.z.shape)
    new, before = old, total(old, momentum)
    is_lost = np.zeros(len(old.z), bool)
    for _ in range(int(np.clip(round(_PATH_LENGTH / (0.8 * step)), 2, patience))):
        momentum = momentum + steps / 2 * force(new)
        # A path that has diverged will be refused. It waits at its start, where the energy is quick to find.
        is_lost |= ~(np.sum(momentum**2, axis=1) < 1e3 + 20 * old.z.shape[1])
        new = Particles.at(target, np.where(is_lost[:, None], old.z, new.z + steps * momentum @ root.T), old.labels)
        momentum = momentum + steps / 2 * force(new)
        is_lost |= np.isinf(new.excess)
    chances = np.where(is_lost, 0, np.exp(np.minimum(before - total(new, momentum), 0)))
    is_taken = rng.random(len(chances)) < chances
    chosen = Particles._make(np.where(is_taken, after.T, kept.T).T for after, kept in zip(new, old, strict=True))
    return chosen, step * np.exp(1.5 * (chances.mean() - _ACCEPTANCE))


def _unrest(first: np.ndarray, last: np.ndarray) -> float:
    """How far the particles' features are from having settled between two times. Below 1, they have.

    Each feature must have forgotten its rank, and kept its centre and its spread, up to what chance gives the worst.
    """
    count, size = first.shape
    chance = np.sqrt(2 * np.log(3 * size) / count)
    ranks = np.argsort(np.argsort(np.vstack([first, last]), axis=0), axis=0) / (2 * count - 1) - 0.5
    before, after = np.split(ranks * 12**0.5, 2)
    memory = np.mean(before * after, axis=0).max()
    drift = np.abs([np.mean(after - before, axis=0), np.mean(after**2 - before**2, axis=0)]).max()
    return float(max((memory - chance) / _FORGOTTEN, drift / (1.6 * chance + _SETTLED)))


def temper(
    target: Target,
    particles: Particles,
    rng: np.random.Generator,
    num_draws: int,
    patience: int,
    features: Callable[[Particles], np.ndarray] = lambda particles: particles.z,
) -> Sample:
    """At least `num_draws` draws, from particles that are equally weighted draws of the Gaussian.

    `patience` is the most leapfrog steps in a move, and the longest of the runs of warm-up, which double
    until the particles' `features` settle; once more if they are far from that.
    """
    power, log_ratio, step = 0.0, 0.0, particles.z.shape[1] ** -0.25
    if np.isinf(particles.excess).all():
        return Sample(particles.z, particles.labels, -np.inf, False, False, particles.z)
    for stage in range(_MAX_STAGES):
        following = _next_power(particles.excess, power) if stage < _MAX_STAGES - 1 else 1.0
        log_weights = -(following - power) * particles.excess
        log_ratio += np.logaddexp.reduce(log_weights) - np.log(len(log_weights))
        particles, power = particles.take(_resampled(normalised(log_weights), rng)), following
        if power > 1 - 1e-12:
            break
        particles, step = _move(target, particles, power, step, _covariance_root(particles.z), patience, rng)

    unrest, length = np.inf, 2
    while unrest > 1 and length <= patience * (2 if unrest > _STUCK else 1):
        first = features(particles)
        for _ in range(length):
            particles, step = _move(target, particles, 1.0, step, _covariance_root(particles.z), patience, rng)
        unrest, length = _unrest(first, features(particles)), 2 * length
    first = features(particles)
    kept, root = [], _covariance_root(particles.z)
    for _ in range(-(-num_draws // len(particles.z))):
        particles, step = _move(target, particles, 1.0, step, root, patience, rng)
        kept.append(particles)
    has_settled = min(unrest, _unrest(first, features(particles))) < _STUCK
    z, labels = np.vstack([each.z for each in kept]), np.hstack([each.labels for each in kept])
    gradients = z + np.vstack([each.gradient for each in kept])
    return Sample(z, labels, log_ratio, has_settled, stage < _MAX_STAGES - 1, gradients)


def steadied(draws: Float[Any, "draws d"], gradients: Float[Any, "draws d"]) -> Float[Any, "draws d"]:
    """The draws, moved and stretched to meet Stein's identities: E g = 0 and Cov(x, g) = I.

    That takes most of the Monte Carlo error out of their mean and covariance, and all of it for a Gaussian. Draws that
    are too few, or far from meeting the identities, are left as they are.
    """
    if len(draws) < _DRAWS_A_DIMENSION * draws.shape[1]:
        return draws
    centre = draws.mean(0)
    white, upper = np.linalg.qr((draws - centre) / len(draws) ** 0.5)
    white, gradients = white * len(draws) ** 0.5, gradients @ upper.T
    shift = gradients.mean(0) @ np.linalg.lstsq(gradients - gradients.mean(0), white)[0]
    products = white.T @ gradients / len(draws)
    values, vectors = np.linalg.eigh((products + products.T) / 2)
    if not (values[0] > 1 / _MOST_STRETCH and values[-1] < _MOST_STRETCH):
        return draws
    return centre + (white @ (vectors / np.sqrt(values)) @ vectors.T - shift) @ upper
