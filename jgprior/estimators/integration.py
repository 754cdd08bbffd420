"""From few groups: the hyperpriors that suit a likelihood, and each group's likelihood to second order."""

from typing import Any

import jax
import numpy as np

from jgprior._core.checks import check_range
from jgprior.estimators.carried import CarriedPrior
from jgprior.estimators.fitted import Fitted
from jgprior.estimators.members import update
from jgprior.estimators.setting import linear_like
from jgprior.inference.linear import LinearRows, Site, count_own
from jgprior.learning.hierarchy import NUM_DRAWS, Hyperprior, integrate
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians

_ENOUGH_ROWS = 15
"""For each parameter. A group's likelihood is then close to its second-order form."""
_MAX_EXACT = 200
"""Groups times parameters."""


def hyperprior(
    blank: Fitted, intercept: float, unit: float, center_scale: float | None, spread_scale: float | None
) -> Hyperprior:
    """A logit's intercept is centred on 0; any other, unless a scale is given, loosely on the rows' own `intercept`."""
    likelihood, target = blank.likelihood, blank.encoding.target
    (outputs, own), is_logit = count_own(likelihood), likelihood.ratio == "odds_ratio"
    sizes = outputs, own, outputs * blank.encoding.num_features
    table = np.array(
        [
            [0 if is_logit else intercept, 0, 0],
            [2 if is_logit else 5 * unit, min(likelihood.prior_scale, 2), 1 * unit],
            [1 * unit, 0.3, 0.5 * unit],
        ],
        float,
    )
    for row, (name, scale) in enumerate({"center_scale": center_scale, "spread_scale": spread_scale}.items(), start=1):
        if scale is not None:
            check_range(name, scale, open_ends=True)
            table[row, ::2] = scale / target.scale
    table[0, 0] = table[0, 0] if center_scale is None else -target.mean / target.scale
    return Hyperprior(*np.repeat(table, sizes, axis=1))


def stacked(sites: Any) -> Site:
    return Site(*map(np.stack, zip(*sites, strict=True)))


def from_sites(
    blank: Fitted,
    settings: Hyperprior,
    sites: Site,
    seed: int,
    num_draws: int | None,
    *exact: Any,
    progress: Any = None,
) -> tuple[CarriedPrior, list[str]]:
    like = linear_like(blank.likelihood, blank.encoding.num_features)
    found = integrate(
        jax.random.key(seed),
        blank.likelihood,
        settings,
        sites,
        like,
        *exact,
        num_draws=num_draws or NUM_DRAWS,
        progress=progress,
    )
    spread = np.median(found.spreads[:, 0]) * blank.encoding.target.scale
    return CarriedPrior(
        found.prior, blank.encoding, source={"method": "integration", "spread": float(spread)}
    ), found.problems


def from_rows(
    blank: Fitted,
    rows: LinearRows,
    groups: np.ndarray,
    center_scale: float | None,
    spread_scale: float | None,
    seed: int,
    num_draws: int | None,
    progress: Any,
) -> tuple[CarriedPrior, list[str]]:
    likelihood, like = blank.likelihood, linear_like(blank.likelihood, rows.x.shape[1])
    is_estimate = likelihood.is_normal and likelihood.has_column
    # A few estimates can agree by chance, so their unit is never less than their errors.
    unit = float(np.sqrt(rows.y.var() + np.mean(rows.column**2))) if is_estimate else 1.0
    settings = hyperprior(
        blank, np.average(likelihood.link(rows.y, rows.column), weights=rows.weights), unit, center_scale, spread_scale
    )
    parts = [
        rows.take(part) for part in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    ]
    mean, scales = settings.centre, np.hypot(settings.center_scale, settings.spread_scale)
    for _ in range(
        1 if is_estimate else 3
    ):  # each pass expands the likelihoods nearer to where the groups turn out to be
        around = [Member(Gaussians.independent(mean, scales, like))]
        sites = stacked([update(likelihood, around, part).site for part in parts])
        mean, scales = settings.rough_fit(sites)
    is_small = np.bincount(groups, rows.weights).min() < _ENOUGH_ROWS * len(mean) or len(mean) == 1
    exact = (
        (rows, groups)
        if is_small and not is_estimate and sites.shift.size <= _MAX_EXACT and rows.x.size < 20_000
        else ()
    )
    return from_sites(blank, settings, sites, seed, num_draws, *exact, progress=progress)
