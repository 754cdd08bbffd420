"""The uncertainty about a population: draws from its parameters' posterior, with every group integrated out.

The start is the Gaussian at the optimum. It stands if importance weights bear it out, and if groups are very many, for
then a new group hardly feels the uncertainty. Otherwise its draws are tempered to the true posterior. A table that is
costly to evaluate is sampled through the best affordable stand-in, given the true gradient at the optimum.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence.batching import Chunks
from jgprior.grouped.fitting import sites
from jgprior.grouped.fitting.curvature import MAX_PROBED
from jgprior.grouped.fitting.objective import Objective
from jgprior.grouped.fitting.optimum import coarser
from jgprior.grouped.fitting.setup import MAX_BATCH
from jgprior.grouped.fitting.solution import Solution
from jgprior.grouped.model.hyperprior import Conflict
from jgprior.inference.tempering import Particles, Sample, Target, effective_share, even_draws, steadied, temper
from jgprior.models.likelihoods import KnownError

Energy = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MANY_GROUPS = 100
"""For each varying coefficient. The uncertainty then adds about a hundredth to a new group's variance."""
_FEW_GROUPS = 15
"""With fewer, even weights can hide how the mean's uncertainty grows with the groups' sd, and draws cost little."""
_EVEN_WEIGHTS = 0.9
_LEAST_PARTICLES = 32
_SWEEPS = 8, 32
_CHECKED_DRAWS = 8
_MAX_SITE_ENTRIES = 10**7
_CALLS = 50
"""About as many evaluations of each particle make a run."""
_FEW_PARAMETERS = 40
_OPEN_SD = 5.0
"""Of some row's output, on the link scale. One event leaves about 1."""
_MILLISECONDS = 2500
"""What a run should cost, by `Chunks.milliseconds`."""


class Hyperposterior(NamedTuple):
    vectors: Float[Any, "draws size"]
    intercept_sds: Float[Any, "draws"]
    conflicts: list[Conflict]
    is_sampled: bool
    is_checked: bool
    """False where the Gaussian stands only because nothing else was affordable."""
    converged: bool
    added_root: Float[Any, "means widened"] | None = None
    """Of what `widened` adds to the covariance of the mean."""

    @classmethod
    def of(
        cls, solution: Solution, z: np.ndarray, *, is_sampled: bool, is_checked: bool = True, converged: bool = True
    ) -> "Hyperposterior":
        objective, vectors = solution.objective, solution.vector + solution.curvature.colour(z)
        assert objective.density is not None
        conflicts = objective.density.conflicts(vectors)
        return cls(vectors, _intercept_sds(solution, vectors), conflicts, is_sampled, is_checked, converged)


def _intercept_sds(solution: Solution, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(solution.objective.coordinates.triangles(vectors)[:, :1], axis=(1, 2))


def about_the_mean(solution: Solution, rng: np.random.Generator) -> Hyperposterior:
    """By maximum likelihood, where the covariance stays at its estimate. The mean's covariance is lme4's.

    That is the curvature's in the mean alone for normal noise, and otherwise that in all the parameters.
    """
    coordinates = solution.objective.coordinates
    root = solution.curvature.dense[: coordinates.slices.dispersion.stop]
    if coordinates.likelihood.is_normal:
        basis = coordinates.mean_basis
        root = np.linalg.inv(np.linalg.cholesky(basis.T @ solution.information.about_mean @ basis)).T
    offsets = even_draws(4 * root.shape[1], root.shape[1], rng) @ root.T
    vectors = solution.vector + np.pad(offsets, ((0, 0), (0, len(solution.vector) - len(root))))
    return Hyperposterior(
        vectors, _intercept_sds(solution, vectors), [], is_sampled=False, is_checked=True, converged=True
    )


def without_open_directions(solution: Solution, draws: Hyperposterior, x: Float[Any, "rows inputs"]) -> Hyperposterior:
    """With the mean held at its estimate wherever the rows only bound it, as in a level with no event.

    By maximum likelihood the Gaussian there is as wide on the side that the rows rule out, and would rule predictions.
    """
    coordinates = solution.objective.coordinates
    if not coordinates.likelihood.levels_off:
        return draws
    basis = coordinates.mean_basis
    information, directions = np.linalg.eigh(basis.T @ solution.information.of_rows @ basis)
    slopes = (basis @ directions).reshape(1 + x.shape[1], -1)
    blocks = np.array_split(x, x.size // 2**20 + 1)
    reach = np.max([np.abs(slopes[0] + block @ slopes[1:]).max(0) for block in blocks], axis=0)
    reach = reach.reshape(-1, len(information)).max(0)
    is_open = reach**2 > _OPEN_SD**2 * information
    vectors, mean = draws.vectors.copy(), coordinates.slices.mean
    vectors[:, mean] -= (vectors - solution.vector)[:, mean] @ directions[:, is_open] @ directions[:, is_open].T
    return draws._replace(vectors=vectors)


def _by_sites(solution: Solution) -> tuple[Energy, float]:
    """With each group's likelihood to second order, and the dispersion parameters as independent Gaussians."""
    objective, slices = solution.objective, solution.objective.coordinates.slices
    assert objective.density is not None
    density, index = objective.density, np.arange(len(solution.vector))
    of_noise = np.r_[index[slices.dispersion], index[slices.levels]]
    others = np.setdiff1d(index, of_noise)
    precisions = np.maximum(solution.curvature.standard_errors**-2 - density(solution.vector[None])[2][0], 0)[of_noise]
    coordinates = dataclasses.replace(objective.coordinates, likelihood=KnownError(), has_levels=False)
    at_optimum = sites.sites_at(
        objective.chunks, objective.coordinates.populations(solution.vector[None]), objective.num_nodes
    )
    like = coordinates.populations(solution.vector[None, others])
    chunks = Chunks(coordinates.likelihood, sites.PREDICTOR, sites.as_table(at_optimum), like, max_batch=MAX_BATCH)
    of_sites = Objective(chunks, coordinates, None, tick=objective.tick)

    def energy(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient, _ = density(vectors)
        site_value, site_gradient = of_sites(vectors[:, others])
        offsets = (vectors - solution.vector)[:, of_noise]
        gradient[:, others] += site_gradient
        gradient[:, of_noise] += precisions * offsets
        return value + site_value + offsets**2 @ precisions / 2, gradient

    return energy, chunks.milliseconds(1)


def _target(solution: Solution, energy: Energy) -> Target:
    """In the coordinates of the Gaussian at the optimum, where it is made to have no gradient."""
    (least,), (at_optimum,) = energy(solution.vector[None])

    def target(z: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        offsets = solution.curvature.colour(z)
        value, gradient = energy(solution.vector + offsets)
        return value - least - offsets @ at_optimum, solution.curvature.whiten(gradient - at_optimum)

    return target


def _affordable(solution: Solution, rng: np.random.Generator) -> tuple[Target, float]:
    """The objective if it is cheap, else the cheapest stand-in that agrees with it; and what one population costs."""
    ladder, allowed = coarser(solution.objective), _MILLISECONDS / (_CALLS * _LEAST_PARTICLES)
    evidence, size = solution.objective.evidence, len(solution.vector)
    candidates: list[tuple[Energy, float]] = [(each, evidence.milliseconds(each.num_nodes)) for each in ladder]
    if candidates[-1][1] <= allowed or not evidence.has_quadrature:
        return _target(solution, candidates[-1][0]), candidates[-1][1]
    # Sites need another program to be compiled, which pays only if much is saved.
    has_sites = evidence.predictor.is_linear
    if (
        has_sites
        and candidates[0][1] > 2 * allowed
        and evidence.num_groups * solution.population.mean.size**2 < _MAX_SITE_ENTRIES
    ):
        candidates.insert(0, _by_sites(solution))
    z = even_draws(_CHECKED_DRAWS, size, rng)
    truth = Particles.at(_target(solution, candidates[-1][0]), z).excess
    for energy, cost in candidates[:-1]:
        target = _target(solution, energy)
        if np.median(np.abs(Particles.at(target, z).excess - truth)) < _tolerance(size):
            return target, cost
    return _target(solution, candidates[-1][0]), candidates[-1][1]


def _tolerance(size: int) -> float:
    """In nats, at a typical draw: as if each parameter's variance were off by a tenth."""
    return 0.2 + size / 20


def gaussian_draws(solution: Solution, num_draws: int | None, rng: np.random.Generator) -> np.ndarray:
    """In the coordinates that the curvature whitens."""
    head, tail = len(solution.curvature.dense), len(solution.curvature.diagonal)
    z = even_draws(max(num_draws or 512, 2 * head), head, rng)
    return np.hstack([z, rng.normal(size=(len(z), tail))])


def _gaussian(
    solution: Solution, num_draws: int | None, rng: np.random.Generator, *, is_checked: bool = True
) -> Hyperposterior:
    return Hyperposterior.of(
        solution, gaussian_draws(solution, num_draws, rng), is_sampled=False, is_checked=is_checked
    )


def _with_steady_mean(solution: Solution, sample: Sample) -> np.ndarray:
    """The sample's z. The population's effects are reported to more digits than a few hundred draws would give."""
    root, mean = solution.curvature.dense, solution.objective.coordinates.slices.mean
    head, rest = np.split(sample.z, [len(root)], axis=1)
    inverse, offsets = np.linalg.inv(root), head @ root.T
    offsets[:, mean] = steadied(offsets[:, mean], sample.gradients[:, : len(root)] @ inverse[:, mean])
    return np.hstack([offsets @ inverse.T, rest])


def sample_hyperposterior(solution: Solution, rng: np.random.Generator, num_draws: int | None = None) -> Hyperposterior:
    """The fit must have a hyperprior. By default, the fewer the groups are, the more the draws."""
    objective, size = solution.objective, len(solution.vector)
    coordinates, counts = objective.coordinates, np.array(objective.evidence.counts)
    num_effects = coordinates.effect_basis.shape[1]
    is_settled = (counts >= _MANY_GROUPS * np.array(coordinates.sizes)).all()
    objective.evidence.forget_modes()
    if size > 2 * MAX_PROBED or not solution.convergence.converged:
        return _gaussian(solution, num_draws, rng, is_checked=False)
    if is_settled:
        excess = Particles.at(_target(solution, objective.with_nodes(1)), even_draws(_CHECKED_DRAWS, size, rng)).excess
        if np.median(np.abs(excess)) < (2 * _tolerance(size) if num_effects else 0.5):
            return _gaussian(solution, num_draws, rng)

    target, cost = _affordable(solution, rng)
    # Many parameters take many more calls to mix.
    if cost * _CALLS * _LEAST_PARTICLES > 8 * _MILLISECONDS * min(_FEW_PARAMETERS / size, 1) ** 2:
        return _gaussian(solution, num_draws, rng, is_checked=False)
    wanted = MAX_BATCH if not num_effects else 2560 // counts.min()
    count = 2 * (int(np.clip(min(wanted, _MILLISECONDS / (_CALLS * cost)), _LEAST_PARTICLES, MAX_BATCH)) // 2)
    particles = Particles.at(target, even_draws(count, size, rng))
    if effective_share(-particles.excess) > _EVEN_WEIGHTS and not (num_effects and counts.min() < _FEW_GROUPS):
        return _gaussian(solution, num_draws, rng)

    def features(particles: Particles) -> np.ndarray:
        """Without the signs of the sds, which mean nothing."""
        vectors = solution.vector + solution.curvature.colour(particles.z)
        sds = np.linalg.norm(coordinates.triangles(vectors), axis=-1)
        return np.hstack([vectors[:, : coordinates.slices.levels.stop], sds])

    sweeps = int(np.clip(_MILLISECONDS / (12 * cost * count), *_SWEEPS))
    sample = temper(target, particles, rng, num_draws or sweeps * count, sweeps, features)
    return Hyperposterior.of(
        solution, _with_steady_mean(solution, sample), is_sampled=True, converged=sample.has_settled
    )
