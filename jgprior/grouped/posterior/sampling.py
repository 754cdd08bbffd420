"""One group at a time, where a Gaussian about its mode will not do.

That is so where its rows only bound a parameter, as no events do under a wide prior; where a curve is far from linear
across its posterior; and under a tilt, which ties its rows together. Each group's posterior becomes populations of its
own, which have nothing more to learn from those rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jgprior import _defaults
from jgprior._core.compiling import SHORT_AXES, quick_jit
from jgprior.errors import FitError
from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.model.rows import Rows, in_time_order
from jgprior.grouped.posterior.states import States
from jgprior.inference.tempering import Particles, even_draws, temper
from jgprior.inference.updating import update
from jgprior.models.layout import coefficient_indices, dispersion_by_name, layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.process import Process
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.population_gaussians import gaussians_of, point_masses, submodel_of
from jgprior.priors.populations import Submodel, taken

_PARTICLES, _DRAWS, _PATIENCE = 512, 2048, 16
_SKEWED, _SKEWED_AN_EFFECT = 0.15, 0.02
"""Squared sds between the mean and the mode."""
_LEAST_DRAWS = 50
"""Effective ones, under a nonlinear predictor."""
_UNSETTLED = "The draws of a group's parameters had not settled, so its intervals are rough."


class Sampled(NamedTuple):
    submodels: tuple[Submodel, ...]
    problems: tuple[str, ...] = ()


def effective_draws(shares: Sequence[np.ndarray], states: Sequence[States]) -> Float[Any, "groups"]:
    """Under a nonlinear predictor. `shares` are the components' posterior weights."""
    weights = np.hstack(shares)
    squares = np.hstack([np.exp(2 * each.draw_log_weights).sum(-1) for each in states])
    return 1 / np.sum(np.where(weights == 0, 0, weights**2 * squares), axis=1)


@np.errstate(all="ignore")
def is_suspect(
    likelihood: Likelihood, submodels: Sequence[Submodel], shares: Sequence[np.ndarray], states: Sequence[States]
) -> Bool[Any, "groups"]:
    """Whether each group's Gaussians need a closer look."""
    if not submodels[0].predictor.is_linear:
        return ~(effective_draws(shares, states) > _LEAST_DRAWS)
    if likelihood.is_normal or submodels[0].populations.process is not None:
        return np.zeros(len(shares[0]), bool)
    excess = np.zeros(len(shares[0]))
    for share, each in zip(shares, states, strict=True):
        gaps, size = each.mean - each.mode, each.mean.shape[-1]
        whitened = np.linalg.solve(each.covariance + 1e-200 * np.eye(size), gaps[..., None])[..., 0]
        skews = np.sum(gaps * whitened, axis=-1) - _SKEWED - _SKEWED_AN_EFFECT * size
        excess += np.sum(np.where(share == 0, 0, share * skews), axis=1)
    return ~(excess < 0)


def _as_submodel(old: Submodel, new: Submodel, log_weight: float) -> Submodel:
    new = new.with_process(taken(old.populations.process, 0), old.time_index)
    return new._replace(log_weights=new.log_weights + log_weight, predictor=old.predictor, box_cox=old.box_cox)


def _thinned(likelihood: Likelihood, draws: np.ndarray) -> Submodel:
    return point_masses(likelihood, np.random.default_rng(0).permutation(draws)[: _defaults.NUM_AVERAGED])


def _of_linear(
    likelihood: Likelihood, submodels: Sequence[Submodel], rows: Table, lam: float, tilt: float
) -> Sampled | None:
    """Laplace's approximation over θ is checked by importance weights. It is sampled only if that fails."""
    fitted, problems, is_needed = [], dict[str, None](), bool(tilt)
    for submodel in submodels:
        warped, log_jacobians = submodel.warped(rows)
        prepared = submodel.predictor.prepare(warped)
        fit = update(likelihood, gaussians_of(submodel), prepared._replace(x=prepared.x[:, 1:]), lam, tilt)
        posterior = submodel_of(likelihood, fit.gaussians) if fit.draws is None else _thinned(likelihood, fit.draws)
        fitted.append((_as_submodel(submodel, posterior, fit.log_evidence + lam * log_jacobians.sum()), fit))
    total = np.logaddexp.reduce(np.concatenate([submodel.log_weights for submodel, _ in fitted]))
    kept = []
    for submodel, fit in fitted:
        kept.append(submodel._replace(log_weights=submodel.log_weights - total))
        if kept[-1].weight > 0.01:
            problems |= dict.fromkeys(fit.problems)
            is_needed |= fit.draws is not None or bool(fit.problems)
    return Sampled(tuple(kept), tuple(problems)) if is_needed else None


@functools.partial(quick_jit, jit=jax.jit, options=SHORT_AXES)
def _losses(likelihood: Likelihood, predictor: Predictor, thetas: Any, process: Process | None, tiles: Rows) -> Any:
    tile = taken(tiles._replace(x=nonlinear.padded(tiles.x, tiles.weights > 0)), 0)

    def loss(theta: Any) -> Any:
        dispersion = dispersion_by_name(likelihood, theta[layout_of(likelihood).dispersion_slice])
        outputs = predictor(theta[coefficient_indices(likelihood, len(theta)).ravel()], tile.x)
        return nonlinear.group_loss(likelihood, outputs, dispersion, process, tile)

    return jax.vmap(jax.value_and_grad(loss))(thetas)


def _of_nonlinear(likelihood: Likelihood, submodels: Sequence[Submodel], rows: Table) -> Sampled:
    """Draws of the prior are tempered to the posterior."""
    first, rng = submodels[0], np.random.default_rng(0)
    prior = Gaussians.joined([gaussians_of(submodel) for submodel in submodels])
    tiles, process = nonlinear.as_tiles(in_time_order(first.prepare(rows))), taken(first.populations.process, 0)

    def thetas(z: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return prior.means[labels] + np.einsum("pij,pj->pi", prior.roots[labels], z)

    def target(z: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, gradients = map(np.asarray, _losses(likelihood, first.predictor, thetas(z, labels), process, tiles))
        return losses + np.sum(z**2, axis=1) / 2, z + np.einsum("pij,pi->pj", prior.roots[labels], gradients)

    labels = np.searchsorted(np.cumsum(prior.weights), (np.arange(_PARTICLES) + 0.5) / _PARTICLES)
    particles = Particles.at(target, even_draws(_PARTICLES, prior.means.shape[1], rng), labels)
    if np.isinf(particles.excess).all():
        raise FitError("The curve is NaN or infinite on these rows, for every draw of the prior. Look for wild values.")
    sample = temper(target, particles, rng, _DRAWS, _PATIENCE)
    posterior = _as_submodel(first, _thinned(likelihood, thetas(sample.z, sample.labels)), 0.0)
    return Sampled((posterior,), () if sample.has_settled else (_UNSETTLED,))


def sample_group(
    likelihood: Likelihood, submodels: Sequence[Submodel], rows: Table, lam: float, tilt: float
) -> Sampled | None:
    """None if the Gaussians stand after all."""
    rows = rows.with_groups(0)
    if submodels[0].predictor.is_linear:
        return _of_linear(likelihood, submodels, rows, lam, tilt)
    return _of_nonlinear(likelihood, submodels, rows._replace(weights=lam * rows.weights))
