"""The record and the warnings of any prior that the grouped engine has found."""

from collections.abc import Iterator, Sequence

import numpy as np

import jgprior
from jgprior.estimators.earlier.groups import Request
from jgprior.estimators.records import Provenance
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.overview import overview_of
from jgprior.estimators.results.stored_curves import record_of
from jgprior.grouped.doubt import Doubt
from jgprior.grouped.solution import Solution
from jgprior.priors.features import Member


def _conflicts(doubt: Doubt, unit: float) -> Iterator[str]:
    for conflict in doubt.conflicts:
        term = "a slope" if conflict.is_slope else "the intercept"
        setting, key = ("spread", "spread_scale") if conflict.is_spread else ("mean", "center_scale")
        yield (
            f"The data conflict with the hyperprior: the {setting} of {term} lies {conflict.sds:.1f} of its sds out, "
            f"so the prior is pulled away from the old groups. Widen it, with {key}={conflict.scale * unit:.2g} or "
            f"more (learn.{key} in a command)."
        )


def accounted(
    blank: Fitted,
    members: Sequence[Member],
    solution: Solution,
    doubt: Doubt,
    request: Request,
    origin: str,
    overflowed: bool = False,
) -> tuple[CarriedPrior, list[str]]:
    """The prior with what every kind has in its record, and its warnings."""
    is_flexible = any(member.warp for member in members)
    is_integrated = (doubt.is_sampled or request.has_scales) and request.network is None
    how = "integrating over their mean and spread" if is_integrated else "descent to the optimum of their evidence"
    how = "maximum likelihood" if solution.objective.density is None else how
    convergence = solution.convergence.with_later_steps(has_mixed=doubt.converged, overflowed=overflowed)
    kind = "curve's" if blank.curve else "flexible" if is_flexible else "linear"
    over_time = f"over time, {blank.about.time!r}, " * (blank.about.time is not None)
    source = request.curve.source if request.curve else None
    record = Provenance(
        description=f"a {kind} prior {over_time}learned from {origin}, by {how}",
        jgprior=jgprior.__version__,
        likelihood=blank.likelihood_name,
        method="integration" if is_integrated else "descent",
        convergence=convergence,
        spread=float(np.median(doubt.intercept_sds) * blank.encoding.target.scale),
        overview=overview_of(blank, solution, doubt),
        curve=record_of(blank.curve, blank.encoding, blank.likelihood, source) if blank.curve else None,
        time=blank.about.time,
        notes=(),
    )
    prior = CarriedPrior(None, blank.encoding, record=record, curve=blank.curve).with_members(members)
    conflicts = list(_conflicts(doubt, blank.encoding.target.scale))
    if blank.curve and conflicts:
        conflicts = ["The data conflict with the hyperprior on the curve's parameters. Check the fit with prior='ml'."]
    return prior, [*convergence.problems(), *conflicts]
