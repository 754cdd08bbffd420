"""Where the search for a curve's population starts, and on what scale.

Levenberg–Marquardt first fits one curve to all the rows, since a poor start would otherwise be taken for a wide spread.
A coefficient's unit is then the change in it that moves a typical row's output by 1, as a standardised slope's does.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jgprior.errors import FitError
from jgprior.grouped import curved
from jgprior.grouped.chunks import Chunks
from jgprior.grouped.coordinates import Coordinates
from jgprior.grouped.hyperprior import Density, Hyperprior
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.rows import Table
from jgprior.grouped.solution import Model
from jgprior.inference.linear import count_own, own_parameters
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood

_MAX_STEPS = 200
_MAX_ROWS = 5000
_START_SD = 0.25
_NUM_RESTARTS = 8
_SCALE_STEP = 4.0
_ORDERS_FITTED = 3
_FAR_BETTER = 10.0
"""Nats."""
_BETTER = 1.0
"""Nats, by which another pooled fit must beat the start's own. Mirror images of a curve tie, and the start decides."""


class Pooled(NamedTuple):
    """One curve for all the rows, under the likelihood's own parameters at zero."""

    coefficients: np.ndarray
    loss: float
    gradient: np.ndarray
    information: np.ndarray
    squares: np.ndarray
    """The mean square of each column of the Jacobian."""
    noise: float


def _pooled_at(chunks: Chunks, coefficients: np.ndarray, rank: int) -> Pooled:
    likelihood, size = chunks.likelihood, len(coefficients)
    own = own_parameters(likelihood, np.zeros((1, count_own(likelihood)[1])))
    loss, gradient, information, squares, noise, count = (
        0.0,
        np.zeros(size),
        np.zeros((size, size)),
        np.zeros(size),
        0.0,
        0,
    )
    for result in chunks.results(Population(coefficients[None], np.zeros((1, size, rank)), own)):
        design, bends = result.x.reshape(-1, size), np.abs(np.asarray(result.posteriors.bends)).ravel()
        loss, gradient = loss - result.posteriors.log_evidence.sum(), gradient - result.gradient.mean.sum(0)
        information, squares = information + design.T * bends @ design, squares + np.sum(design**2, axis=0)
        noise, count = noise + np.sum(result.gradient.own.get("log_scale", 0)), count + int(np.count_nonzero(bends))
    is_finite = np.isfinite([loss, gradient.sum(), information.sum()]).all()
    noise = np.sqrt(max(1 + noise / chunks.total_weight, 1e-12))  # for normal noise, the slope in ln σ is Σ z² − n
    return Pooled(coefficients, loss if is_finite else np.inf, gradient, information, squares / max(count, 1), noise)


@np.errstate(all="ignore")
def _pooled(chunks: Chunks, start: np.ndarray, rank: int) -> Pooled:
    best, damping = _pooled_at(chunks, start, rank), 1.0
    scales = np.zeros(len(start))
    for _ in range(_MAX_STEPS if np.isfinite(best.loss) else 0):
        scales = np.maximum(
            scales, np.diag(best.information) + 1e-300
        )  # as in MINPACK, so that a flat region cannot speed a step
        step = -np.linalg.solve(best.information + damping * np.diag(scales), best.gradient)
        tried = _pooled_at(chunks, best.coefficients + step, rank)
        gain = best.loss - tried.loss
        best, damping = (tried, max(damping / 3, 1e-10)) if gain > 0 else (best, damping * 4)
        if damping > 1e8 or (0 <= gain < 1e-4 * min(best.noise**2, 1) and damping < 1e-2):
            break
    return best


def _model(
    likelihood: Likelihood,
    curve: Curve,
    pooled: Pooled,
    varying: np.ndarray,
    num_groups: int,
    hyperprior: Hyperprior | None,
) -> Model:
    size, units = len(curve.centre), np.where(pooled.squares > 1e-200, pooled.squares, 1) ** -0.5
    scaled = dataclasses.replace(
        curve, centre=curve.centre + curve.basis @ pooled.coefficients, basis=curve.basis * units
    )
    own, is_noisy = np.zeros(count_own(likelihood)[1]), likelihood.is_location and has_noise(likelihood)
    own[: int(is_noisy)] = np.log(pooled.noise)
    coordinates = Coordinates(likelihood, np.eye(size), np.eye(size)[:, np.flatnonzero(varying)], num_groups)
    density = hyperprior and functools.partial(Density.of, hyperprior, num_intercepts=size)
    sds = np.full(varying.sum(), _START_SD * (min(pooled.noise, 1) if is_noisy else 1))
    return Model(coordinates, np.zeros(size), own, sds, density, intercept=False, curve=scaled)


def _chunks(likelihood: Likelihood, curve: Curve, table: Table, rank: int) -> Chunks:
    size, own = len(curve.centre), own_parameters(likelihood, np.zeros((1, count_own(likelihood)[1])))
    like = Population(np.zeros((1, size)), np.zeros((1, size, rank)), own)
    return Chunks(likelihood, table, like, intercept=False, curve=curve)


def _nats(chunks: Chunks, pooled: Pooled) -> float:
    """Its loss, with any noise at its best."""
    is_noisy = has_noise(chunks.likelihood) and not chunks.likelihood.is_discrete and np.isfinite(pooled.loss)
    return chunks.total_weight * float(np.log(pooled.noise)) if is_noisy else pooled.loss


def best_order(
    likelihood: Likelihood, curve: Curve, table: Table, orders: Mapping[str, np.ndarray], rank: int
) -> str | None:
    """The one of these orders of the rows under which one curve fits them far better than as they are, if any does."""
    start, given = np.zeros(len(curve.centre)), _chunks(likelihood, curve, table, rank)
    pooled = _pooled(given, start, rank)
    chunks = {name: _chunks(likelihood, curve, table.take(order), rank) for name, order in orders.items()}
    promising = sorted(chunks, key=lambda name: _pooled_at(chunks[name], pooled.coefficients, rank).loss)
    losses = {name: _nats(chunks[name], _pooled(chunks[name], start, rank)) for name in promising[:_ORDERS_FITTED]}
    best = min(losses, key=losses.__getitem__, default=None)
    return best if best is not None and losses[best] < _nats(given, pooled) - _FAR_BETTER else None


@np.errstate(all="ignore")
def _from_its_own_size(chunks: Chunks, curve: Curve, table: Table, rank: int) -> Pooled | None:
    """Where the curve starts far too large or too small, the targets are scaled to meet it, and then brought back.

    A direct search would flatten the curve by whichever parameter is quickest, and stay there.
    """
    likelihood, coefficients = chunks.likelihood, np.zeros(len(curve.centre))
    if not likelihood.is_location:
        return None
    values = curved.values_at(likelihood, curve, table, coefficients[None])[:, 0]
    sizes = [np.linalg.norm(each * curve.target[1] + curve.target[0]) for each in (values, table.y)]
    log_ratio = np.log(sizes[0] / sizes[1])
    if not np.log(_SCALE_STEP) < abs(log_ratio) < np.inf:
        return None
    for log_factor in np.linspace(log_ratio, 0, int(abs(log_ratio) / np.log(_SCALE_STEP)) + 2):
        chunks.curve = dataclasses.replace(curve, target=curve.target * np.exp(log_factor))
        coefficients = (pooled := _pooled(chunks, coefficients, rank)).coefficients
    return pooled


def models_of(
    likelihood: Likelihood, curve: Curve, table: Table, varying: Bool[Any, "parameters"], hyperprior: Hyperprior | None
) -> Iterator[Model]:
    """From the best pooled fit; and then, in case that does not converge, from the curve's own start."""
    sizes, size, rank = table.sizes, len(curve.centre), max(int(varying.sum()), 1)
    some = table.take(table.groups % (len(table.y) // _MAX_ROWS + 1) == 0) if len(sizes) > 100 else table
    chunks = _chunks(likelihood, curve, some, rank)
    at_start, best = _pooled_at(chunks, np.zeros(size), rank), _pooled(chunks, np.zeros(size), rank)
    if not np.isfinite(best.loss):
        raise FitError(
            "The rows' loss is NaN or infinite at the curve's start. Start nearer, and check the likelihood."
        )
    if (scaled := _from_its_own_size(chunks, curve, some, rank)) and scaled.loss < best.loss + _BETTER * best.noise**2:
        best = scaled  # it wins a tie, since it keeps to the shape of the start
    # Each restart moves every parameter by up to a factor of two. They run only if the fit explains little or is flat.
    spreads = np.sqrt(np.diag(best.information)) + 1e-300
    is_flat = (
        np.linalg.eigvalsh(best.information / np.outer(spreads, spreads))[0] < 1e-4
        or (best.squares < 1e-6 * at_start.squares).any()
    )
    for factors in 2 ** np.random.default_rng(0).uniform(
        -1, 1, (_NUM_RESTARTS * bool(is_flat or best.noise > 0.7), size)
    ):
        other = _pooled(chunks, np.linalg.solve(curve.basis, curve.centre * (factors - 1)), rank)
        best = other if other.loss < best.loss - _BETTER * min(best.noise**2, 1) else best
    for pooled in (best, at_start):
        yield _model(likelihood, curve, pooled, varying, len(sizes), hyperprior)
