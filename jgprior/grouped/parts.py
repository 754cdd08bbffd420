"""The populations under which every group is fitted: those of a fit's doubt, or those of a prior that is held fixed.

Component c says that a group's coefficients are mean_c + doubt_c·z + root_c·u. All groups share z, and each has its
own u; both are standard normal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jgprior.grouped.cells import Cell, cells_of, root_of
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.doubt import Doubt
from jgprior.grouped.model import NoiseLevels, Population, has_noise
from jgprior.grouped.solution import Solution
from jgprior.inference.linear import coefficient_places, count_own, own_parameters
from jgprior.models.box_cox import BoxCox
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians

_MILLISECONDS = 100
"""If a pass over the rows costs more, they leave little doubt about most spreads, and one component will do."""
_MANY_GROUPS = 1000
_LEAST_FREEDOM = 2.1


class Part(NamedTuple):
    """Components that read the same inputs."""

    log_weights: Float[Any, "components"]
    populations: Population
    """With a lane for each component."""
    doubts: Float[Any, "components coefficients doubts"]
    """Of the flattened mean."""
    member: Member | None = None
    """Where a network adds inputs, or the target is warped."""
    curve: Curve | None = None

    @property
    def box_cox(self) -> BoxCox | None:
        return None if self.member is None else self.member.box_cox

    def population(self, component: int) -> Population:
        """With one lane."""
        return jax.tree.map(lambda leaf: leaf[component : component + 1], self.populations)


def _stacked(populations: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *populations)


def _principal_root(covariance: np.ndarray, rank: int) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, :rank]


def _average(coordinates: Coordinates, cell: Cell) -> Population:
    """With the cell's mean covariance."""
    drawn, triangles = coordinates.populations(cell.vectors), coordinates.triangles(cell.vectors)
    roots = []
    for factor in range(len(coordinates.sizes)):
        own = triangles[:, coordinates.factor_of_effect == factor, coordinates.columns_of(factor)]
        root = _principal_root(np.tensordot(own, own, ((0, 2), (0, 2))) / len(own), own.shape[-1])
        roots.append(coordinates.effect_basis[:, coordinates.factor_of_effect == factor] @ root)
    average = jax.tree.map(lambda leaf: leaf.mean(0), drawn)
    if coordinates.likelihood.is_normal and drawn.own:  # the mean variance, which allows for the doubt about the noise
        average.own["log_scale"] += drawn.own["log_scale"].var()
    return average._replace(root=np.hstack(roots).reshape(average.root.shape))


def part_of_fit(solution: Solution, doubt: Doubt) -> Part:
    coordinates, evidence = solution.objective.coordinates, solution.objective.evidence
    is_whole = evidence.milliseconds(1) > _MILLISECONDS or min(evidence.counts) > _MANY_GROUPS
    cells = cells_of(solution, doubt, is_whole=is_whole)
    places = coefficient_places(coordinates.likelihood, len(cells[0].centre)).ravel()
    doubts = np.array([root_of(cell.covariance[np.ix_(places, places)]) for cell in cells])
    return Part(
        np.log([cell.share for cell in cells]), _stacked([_average(coordinates, cell) for cell in cells]), doubts
    )


def _one_population(likelihood: Likelihood, gaussians: Gaussians) -> Population:
    """Of Gaussians that differ only in their level of noise, and in how the coefficients' spread follows that."""
    (num_outputs, num_own), weights = count_own(likelihood), gaussians.weights
    places, centre = coefficient_places(likelihood, gaussians.means.shape[1]).ravel(), gaussians.mean
    roots, factors, levels = gaussians.roots[:, places], np.ones(len(weights)), None
    if has_noise(likelihood):
        offsets = gaussians.means[:, num_outputs] - centre[num_outputs]
        variance = weights @ (offsets**2 + np.sum(gaussians.roots[:, num_outputs] ** 2, axis=-1))
        levels = NoiseLevels(variance**0.5)
        if likelihood.is_normal:
            # An inverse-gamma level with f degrees has a variance of about 1/(2f − 2), and a mean of 1/(2f) + 1/(6f²).
            freedom = max(1 + 0.5 / max(variance, 1e-8), _LEAST_FREEDOM)
            mean_level = 1 / (2 * freedom) + 1 / (6 * freedom**2)
            log_sds = np.log(np.linalg.norm(roots[:, 0], axis=-1))
            tie = weights * offsets @ (log_sds - weights @ log_sds) / (weights @ offsets**2 + 1e-12)
            centre[num_outputs] -= mean_level
            levels, factors = NoiseLevels((2 * freedom - 4) ** -0.5, tie), np.exp(-2 * tie * (offsets + mean_level))
    covariance = np.tensordot(roots * (weights * factors)[:, None, None], roots, ((0, 2), (0, 2)))
    mean = centre[places].reshape(-1, *likelihood.output_shape)
    own = own_parameters(likelihood, centre[num_outputs : num_outputs + num_own])
    return Population(mean, _principal_root(covariance, len(places)).reshape(*mean.shape, -1), own, levels)


def parts_of_prior(likelihood: Likelihood, members: Sequence[Member], curve: Curve | None = None) -> tuple[Part, ...]:
    """Its doubt about the mean is in its spread, so the groups share nothing more."""
    parts = []
    for member in members:
        gaussians = member.gaussians
        places = coefficient_places(likelihood, gaussians.means.shape[1]).ravel()
        starts_anew = np.ones(len(gaussians.means) - 1, bool)
        if has_noise(likelihood):  # a grid of levels has one mean, and rises
            changes = np.diff(gaussians.means, axis=0)
            starts_anew = changes[:, places].any(1) | (changes[:, count_own(likelihood)[0]] <= 0)
        grids = np.split(np.arange(len(gaussians.means)), np.flatnonzero(starts_anew) + 1)
        log_weights = np.array([np.logaddexp.reduce(gaussians.log_weights[grid]) for grid in grids])
        populations = _stacked([_one_population(likelihood, gaussians.take(grid)) for grid in grids])
        populations = populations._replace(process=member.process and _stacked([member.process] * len(grids)))
        if curve is not None:  # its groups have one level of noise
            populations = populations._replace(levels=None)
        parts.append(
            Part(
                log_weights,
                populations,
                np.zeros((len(grids), len(places), 0)),
                None if member.is_plain else member,
                curve,
            )
        )
    return tuple(parts)
