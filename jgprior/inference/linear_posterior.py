"""The posterior of a linear model under a mixture of Gaussians: Laplace's, checked, and sampled where it fails.

Under one Gaussian, θ = mean + root·u with u ~ N(0, I), and the energy is

    E(u) = λ·Σ weight·ℓ(θ) + w·n·J(θ) + ‖u‖²/2,

where w is any tilt, with J taken under these rows. Laplace's approximation is N(û, H⁻¹) at the mode, and its evidence
is exp(−E(û))/√det H. It fails where the rows only bound a parameter: a level that nobody chose, or one event.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior._core.compiling import quick_jit
from jgprior._core.types import Scalar, Vector
from jgprior.inference.curvature import Spectrum
from jgprior.inference.linear import Design, padded_to
from jgprior.inference.newton import NewtonState, Step, newton
from jgprior.inference.tempering import Particles, even_draws, temper
from jgprior.priors.gaussians import Gaussians

_MAX_STEPS = 500
_BATCH_SIZES = ((4096, 128), (65_536, 32), (np.inf, 8))
"""By the capacity for rows: how many θ are evaluated at once. The check takes two such batches."""
_NUM_DRAWS = 4096
_PATIENCE = 64
_MAX_WORK = 1e9
"""Rows × parameters × particles, past which sampling would take minutes."""


def _at_mode(design: Design, mean: Vector, root: Any, lam: Scalar, tilt: Scalar | None) -> Any:
    weights, total = design.blocks.weights, jnp.maximum(design.blocks.weights.sum(), 1e-30)

    def energy(noise: Vector) -> tuple[Scalar, Any]:
        """And, under a tilt, n times each row's share of the likelihood."""
        losses = jnp.where(weights > 0, lam * design.losses(mean + root @ noise), 0)
        value = jnp.sum(weights * losses)
        if tilt is None:
            return value + noise @ noise / 2, None
        terms = jnp.log(weights / total + 1e-300) - losses
        gap = weights.sum() * jax.nn.logsumexp(terms) + value
        return value + tilt * gap + noise @ noise / 2, weights.sum() * jax.nn.softmax(terms)

    def quadratic(noise: Vector) -> Step:
        value, shares = energy(noise)
        if tilt is None:
            gradient, hessian, _ = design.curvature(mean + root @ noise, lam * weights)
        else:
            tilted = (lam * (weights + tilt * (weights - shares)) + 1e-300 * weights) * (weights > 0)
            gradient, hessian, centre = design.curvature(mean + root @ noise, tilted, tilt * lam**2 * shares)
            hessian -= jnp.outer(centre, centre) / (tilt * lam**2 * total)
        hessian = root.T @ hessian @ root + jnp.eye(len(noise), dtype=noise.dtype)
        return Step.of(noise, value, gradient @ root + noise, Spectrum.of(hessian))

    last = newton(lambda noise: energy(noise)[0], NewtonState.at(0 * mean), _MAX_STEPS, quadratic)
    log_volume = jnp.log(last.factor.scale).sum() - jnp.log(jnp.abs(last.factor.values)).sum() / 2
    return last.z, last.factor.inverse_root(), last.value, log_volume, last.converged & last.factor.is_positive_definite


def _of_rows(design: Design, thetas: Any, lam: Scalar, tilt: Scalar | None) -> Any:
    """The rows' part of the energy. Its gradient leaves the tilt out, which a Metropolis step then corrects."""
    losses, gradients, log_sums = jax.vmap(design.totals, (0, None))(thetas, None if tilt is None else lam)
    count = design.blocks.weights.sum()
    tilted = 0 if tilt is None else tilt * (count * (log_sums - jnp.log(count)) + lam * losses)
    return lam * losses + tilted, lam * gradients


_compiled_mode, _compiled_rows = (quick_jit(each, jax.jit, precise=True) for each in (_at_mode, _of_rows))


class Approximation(NamedTuple):
    gaussians: Gaussians
    """Their weights sum to the evidence."""
    centre: Float[Any, "d"]
    """Where the rows' likelihood is best expanded."""
    failed: float
    """The share of the weight whose mode was not found."""
    draws: Float[Any, "draws d"] | None = None
    """If it was sampled."""
    is_rough: bool = False
    """Laplace's approximation failed its check, and sampling did not mend that."""


class Modes(NamedTuple):
    """Under each of the prior's Gaussians, in its own u."""

    design: Design
    prior: Gaussians
    settings: tuple[float, float | None]
    """λ and any tilt."""
    modes: Float[Any, "components d"]
    roots: Float[Any, "components d d"]
    energies: Float[Any, "components"]
    log_volumes: Float[Any, "components"]
    converged: Bool[Any, "components"]

    def approximation(self) -> Approximation:
        log_weights = np.nan_to_num(
            self.prior.log_weights + self.log_volumes - self.energies, nan=-np.inf, posinf=-np.inf, neginf=-np.inf
        )
        means = self.prior.means + np.einsum("cij,cj->ci", self.prior.roots, self.modes)
        gaussians = Gaussians(log_weights, means, self.prior.roots @ self.roots, self.prior.like)
        is_finite = np.isfinite(log_weights)
        if not is_finite.any():
            return Approximation(gaussians, means[0], 1.0)
        return Approximation(gaussians, gaussians.take(is_finite).mean, float(gaussians.weights @ ~self.converged))

    def widened(self, factor: float) -> "Modes":
        """As if the rows had left `factor` times the sd in every direction, though never more than the prior's."""
        variances, vectors = np.linalg.eigh(np.nan_to_num(self.roots @ self.roots.mT))
        variances = np.clip(variances, 1e-300, 1)
        variances /= variances + (1 - variances) / factor**2
        roots = vectors * np.sqrt(variances)[:, None] @ vectors.mT
        return self._replace(roots=roots, log_volumes=np.log(variances).sum(1) / 2 + 0 * self.log_volumes)

    def particles(self, rng: np.random.Generator) -> Particles:
        """Draws of the approximation, in opposite pairs."""
        pairs, weights = _batch_size(self.design), self.approximation().gaussians.weights
        labels = np.searchsorted(np.cumsum(weights), (np.arange(pairs) + 0.5) / pairs).repeat(2)
        return Particles.at(self.energy, even_draws(2 * pairs, self.modes.shape[1], rng), labels)

    def effects_and_thetas(self, z: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        effects = self.modes[labels] + _by_label(self.roots, z, labels)
        return effects, self.prior.means[labels] + _by_label(self.prior.roots, effects, labels)

    def energy(self, z: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Above the mode's, in the coordinates of Laplace's approximation; and its gradient."""
        effects, thetas = self.effects_and_thetas(z, labels)
        padded = np.pad(thetas, ((0, 0), (0, self.design.size - z.shape[1])))
        batches = np.split(padded, len(z) // _batch_size(self.design))
        results = [_compiled_rows(self.design, batch, *self.settings) for batch in batches]
        values, gradients = (np.concatenate(parts) for parts in zip(*results, strict=True))
        in_effects = _by_label(self.prior.roots.mT, gradients[:, : z.shape[1]], labels) + effects
        return values + np.sum(effects**2, axis=1) / 2 - self.energies[labels], _by_label(
            self.roots.mT, in_effects, labels
        )


def _by_label(matrices: np.ndarray, vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    products = np.empty_like(vectors)
    for label in np.unique(labels):
        products[labels == label] = vectors[labels == label] @ matrices[label].T
    return products


def _batch_size(design: Design) -> int:
    return next(size for capacity, size in _BATCH_SIZES if design.blocks.y.size <= capacity)


def laplace(design: Design, prior: Gaussians, lam: float = 1.0, tilt: float = 0.0) -> Modes:
    size, settings = prior.means.shape[1], (float(lam), float(tilt) if tilt and lam and design.count else None)
    fits = [
        _compiled_mode(design, padded_to(mean, design.size), padded_to(root, design.size), *settings)
        for mean, root in zip(prior.means, prior.roots, strict=True)
    ]
    modes, roots, *others = (np.stack(arrays) for arrays in zip(*fits, strict=True))
    return Modes(design, prior, settings, modes[:, :size], roots[:, :size, :size], *others)


def checked(modes: Modes) -> Approximation:
    """Laplace's approximation if importance weights bear it out, and otherwise a mixture fitted to draws."""
    plain, rng = modes.approximation(), np.random.default_rng(0)
    if plain.failed == 1 or not modes.design.count:
        return plain
    particles = modes.particles(rng)
    count, size = particles.z.shape
    # The variance of the log weights is about twice the divergence. Each parameter may add a little to it.
    excess = np.minimum(particles.excess, 1e9)
    if np.var(np.clip(excess - np.median(excess), -4, 4)) < 0.35 + size / 30:
        return plain
    if count < 64 or modes.design.blocks.y.shape[1] * int(modes.design.count) * size * count > _MAX_WORK:
        return plain._replace(is_rough=True)
    reference = plain.gaussians.take(np.unique(particles.labels)).merged().roots[0]
    # Particles are quick to be drawn in from a wide start, but slow to spread into a long tail.
    wide = modes.widened(1 + 30 / max(size, 3))
    sample = temper(wide.energy, wide.particles(rng), rng, _NUM_DRAWS * count // 256, _PATIENCE)
    draws = wide.effects_and_thetas(sample.z, sample.labels)[1]
    mixture = Gaussians.of_draws(draws, modes.prior.like, reference)
    log_weights = (
        mixture.log_weights + np.logaddexp.reduce(wide.approximation().gaussians.log_weights) + sample.log_ratio
    )
    gaussians = Gaussians(log_weights, mixture.means, mixture.roots, mixture.like)
    return Approximation(gaussians, plain.centre, 0.0, draws, not sample.converged)
