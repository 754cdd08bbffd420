"""Where the search for a curve's population starts, and on what scale."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from jgprior.errors import FitError
from jgprior.grouped.evidence import nonlinear
from jgprior.grouped.fitting.pooled import Pool, Pooled, some_groups
from jgprior.grouped.fitting.setup import Setup, Varying
from jgprior.grouped.model.hyperprior import Hyperprior
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import Predictor
from jgprior.models.table import Table

_NUM_RESTARTS = 8
_SCALE_STEP = 4.0
_ORDERS_FITTED = 3
_FAR_BETTER = 10.0
"""Nats."""
_BETTER = 1.0
"""Nats, by which another pooled fit must beat the start's own. Mirror images of a curve tie, and the start decides."""
UNDEFINED_AT_START = "The rows' loss is NaN or infinite at the curve's start. Start nearer, and check the likelihood."


def pool_of(likelihood: Likelihood, predictor: Predictor, table: Table, varying: Varying, noise_levels: bool) -> Pool:
    ones = np.ones(len(varying))
    setup = Setup.nonlinear(
        likelihood, predictor, table, varying, None, noise_levels=noise_levels, start=ones, units=ones, noise=1
    )
    return Pool(likelihood, predictor, table, setup.start)


def best_order(
    likelihood: Likelihood, curve: Curve, table: Table, orders: Mapping[str, np.ndarray], varying: Varying
) -> str | None:
    """The one of these orders of the rows under which one curve fits them far better than as they are, if any does."""
    table, start = table._replace(time=None), np.zeros(len(curve.centre))
    given = pool_of(likelihood, curve, table, varying, False)
    pooled = given.fit(start)
    pools = {name: pool_of(likelihood, curve, table.take(order), varying, False) for name, order in orders.items()}
    promising = sorted(pools, key=lambda name: pools[name].at(pooled.coefficients).loss)
    losses = {name: pools[name].nats(pools[name].fit(start)) for name in promising[:_ORDERS_FITTED]}
    best = min(losses, key=losses.__getitem__, default=None)
    return best if best is not None and losses[best] < given.nats(pooled) - _FAR_BETTER else None


@np.errstate(all="ignore")
def _from_its_size(pool: Pool, curve: Curve, table: Table) -> Pooled | None:
    """Where the curve starts far too large or too small, the targets are scaled to meet it, and then brought back.

    A direct search would flatten the curve by whichever parameter is quickest, and stay there.
    """
    likelihood, coefficients = pool.chunks.likelihood, np.zeros(len(curve.centre))
    if not likelihood.is_location:
        return None
    values = nonlinear.values_at(likelihood, curve, table, coefficients[None])[:, 0]
    sizes = [np.linalg.norm(each * curve.target[1] + curve.target[0]) for each in (values, table.y)]
    log_ratio = np.log(sizes[0] / sizes[1])
    if not np.log(_SCALE_STEP) < abs(log_ratio) < np.inf:
        return None
    for log_factor in np.linspace(log_ratio, 0, int(abs(log_ratio) / np.log(_SCALE_STEP)) + 2):
        pool.chunks.predictor = dataclasses.replace(curve, target=curve.target * np.exp(log_factor))
        pooled = pool.fit(coefficients)
        coefficients = pooled.coefficients
    return pooled


def _is_poor(best: Pooled, at_start: Pooled) -> bool:
    """It explains little, or is flat in some direction."""
    scales = np.sqrt(np.diag(best.information)) + 1e-300
    is_singular = np.linalg.eigvalsh(best.information / np.outer(scales, scales))[0] < 1e-4
    return bool(is_singular or (best.squares < 1e-6 * at_start.squares).any() or best.noise > 0.7)


def curve_setups(
    likelihood: Likelihood,
    curve: Curve,
    table: Table,
    varying: Varying,
    hyperprior: Hyperprior | None,
    noise_levels: bool,
) -> Iterator[Setup]:
    """From the best pooled fit; and then, in case that does not converge, from the curve's own start."""
    some, zeros = some_groups(table), np.zeros(len(curve.centre))
    pool = pool_of(likelihood, curve, some, varying, noise_levels)
    at_start, best = pool.at(zeros), pool.fit(zeros)
    if not np.isfinite(best.loss):
        raise FitError(UNDEFINED_AT_START)
    scaled = _from_its_size(pool, curve, some)
    if scaled and scaled.loss < best.loss + _BETTER * best.noise**2:
        best = scaled  # it wins a tie, since it keeps to the shape of the start
    num_restarts = _NUM_RESTARTS if _is_poor(best, at_start) else 0
    for factors in 2 ** np.random.default_rng(0).uniform(-1, 1, (num_restarts, len(zeros))):
        other = pool.fit(np.linalg.solve(curve.basis, curve.centre * (factors - 1)))
        best = other if other.loss < best.loss - _BETTER * min(best.noise**2, 1) else best
    for pooled in (best, at_start):
        centre = curve.centre + curve.basis @ pooled.coefficients
        centred = dataclasses.replace(curve, centre=centre, basis=curve.basis * pooled.units)
        where = {"start": zeros, "units": zeros + 1}
        yield Setup.nonlinear(
            likelihood, centred, table, varying, hyperprior, noise_levels=noise_levels, noise=pooled.noise, **where
        )
