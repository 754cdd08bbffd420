"""The record and the warnings of any prior that the grouped engine has learned."""

from collections.abc import Iterator, Sequence

import numpy as np

import jgprior
from jgprior.estimators.records import Provenance
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.overview import overview_of
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.stored_curves import record_of
from jgprior.estimators.spec import Spec
from jgprior.grouped.fitting.components import as_gaussians, components_of
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.fitting.hyperposterior import Hyperposterior
from jgprior.grouped.fitting.populations import Stage
from jgprior.priors.populations import PopulationPosterior, Submodel


def _conflicts(unfitted: Fitted, draws: Hyperposterior) -> Iterator[str]:
    if unfitted.curve and draws.conflicts:
        yield "The data conflict with the hyperprior on the curve's parameters. Check the fit with prior='ml'."
        return
    for conflict in draws.conflicts:
        term = "a slope" if conflict.is_slope else "the intercept"
        setting, key = ("spread", "spread_scale") if conflict.is_sd else ("mean", "center_scale")
        scale = conflict.scale * unfitted.encoding.target.scale
        yield (
            f"The data conflict with the hyperprior: the {setting} of {term} lies {conflict.sds:.1f} of its sds out, "
            f"so the prior is drawn away from the old groups. Widen it, with {key}={scale:.2g} or more (learn.{key} "
            "in a command)."
        )


def _widened(unfitted: Fitted, reported: Stage) -> dict[str, float] | None:
    solution, draws = reported
    if draws.added_root is None:
        return None
    both = (components_of(solution, each) for each in (draws._replace(added_root=None), draws))
    return unfitted.terms.widened(*(as_gaussians(unfitted.likelihood, components) for components in both))


def recorded(
    unfitted: Fitted, submodels: Sequence[Submodel], reported: Stage, convergence: Convergence, spec: Spec, origin: str
) -> tuple[CarriedPrior, list[str]]:
    """The prior with what every kind has in its record, and its warnings."""
    solution, draws = reported
    is_integrated = (draws.is_sampled or spec.has_scales) and spec.network is None
    how = "integrating over their mean and spread" if is_integrated else "descent to the optimum of their evidence"
    how = "maximum likelihood" if spec.is_ml else how
    kind = "curve's" if unfitted.curve else "flexible" if any(each.has_network for each in submodels) else "linear"
    over_time = "" if unfitted.about.time is None else f"over time, {unfitted.about.time!r}, "
    curve = None
    if unfitted.curve and spec.curve:
        curve = record_of(unfitted.curve, unfitted.encoding, unfitted.likelihood, spec.curve.source)
    record = Provenance(
        description=f"a {kind} prior {over_time}learned from {origin}, by {how}",
        jgprior=jgprior.__version__,
        likelihood=unfitted.likelihood_name,
        method="integration" if is_integrated else "descent",
        convergence=convergence,
        spread=float(np.median(draws.intercept_sds) * unfitted.encoding.target.scale),
        overview=overview_of(unfitted, solution, draws),
        widened=_widened(unfitted, reported),
        curve=curve,
        time=unfitted.about.time,
        notes=(),
    )
    prior = CarriedPrior(PopulationPosterior(tuple(submodels)), unfitted.encoding, record=record, curve=unfitted.curve)
    return prior, [*convergence.problems(), *_conflicts(unfitted, draws)]
