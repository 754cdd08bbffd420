"""From a table to a fitted model, under the default prior, a wide one, or one that was carried."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jgprior import _defaults
from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior.data import oddities
from jgprior.data.copies import fold_weights
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.diagnostics import estimability
from jgprior.estimators.diagnostics.conflict import conflicts, curve_conflicts
from jgprior.estimators.fits import defaults, incomplete, sandwich
from jgprior.estimators.fits.solvers import Solved, Task, as_one_group, solve
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.setting import (
    check_rows,
    check_weights,
    described_network,
    fit_encoding,
    likelihood_name,
    likelihood_of,
    linear_rows,
    with_ordered_classes,
)
from jgprior.estimators.records import About, PriorKind
from jgprior.estimators.results.cautions import WITHOUT_WARP, not_positive
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.estimators.results.terms import input_variances
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.predict.coefficients import gaussians_of_the_group, site_of_the_group
from jgprior.inference import predictive
from jgprior.models.table import Table
from jgprior.priors.population_gaussians import gaussians_of

_FEW_ROWS = 10
_PRIOR_WORDS = {
    "default": "the default prior, which shrinks the coefficients as far as the rows suggest",
    "wide": "a wide normal prior",
    "network": "a normal prior whose scale in each layer is learned",
}
_LONG_BEYOND = 100
"""Times the longest row."""


class TableFit(NamedTuple):
    fitted: Fitted
    data: Dataset
    rows: Table
    folds: Callable[[], np.ndarray]
    """Each row's weight in each fold."""
    without_fold: Callable[[int], Fitted] | None
    """None where refitting would be slow."""
    prior: CarriedPrior | None = None
    metrics: dict[str, float] = {}  # noqa: RUF012 - never changed
    is_of_these_rows: bool = True
    notes: tuple[str, ...] = ()


def _endless(fitted: Fitted, rows: Table) -> list[str]:
    """For censored times: a posterior whose tail, which no row speaks to, rules the mean."""
    events, longest = rows.weights @ rows.column, rows.y.max(initial=0)
    typical = Table.of(fitted.encoding.average[None])
    if not rows.num_rows or fitted.ask_encoded(typical, predictive.mean_and_sd)[0, 0] < _LONG_BEYOND * longest:
        return []
    return [
        f"With {f'only {events:g} event(s)' if events else 'no event'} seen, the rows say little of times past "
        f"{longest:g}, and a predicted mean time is ruled by the prior's tail. Use the chance of surviving to a time "
        "within that (predict_survival, or --survival), or a prior from earlier groups."
    ]


def _unidentified(fitted: Fitted) -> list[str]:
    """Under a wide prior: coefficients that the rows leave nearly as uncertain as they were."""
    terms = fitted.terms
    ratios = np.linalg.norm(terms.directions @ fitted.coefficients.covariance_root, axis=1) / np.linalg.norm(
        terms.directions, axis=1
    )
    loose = [name for name, ratio in zip(terms.names, ratios, strict=True) if ratio > defaults.WIDE_SCALE / 15]
    if not loose:
        return []
    return [
        f"The rows do not pin down {', '.join(map(repr, loose[:5]))}: the classes are separable, a level has no "
        "events, or columns repeat each other. Use the default prior, or drop a column."
    ]


def prepared(
    data: Dataset, likelihood: str, prior: CarriedPrior | None, levels: Any = ()
) -> tuple[Dataset, Fitted, CarriedPrior | None]:
    """The checked rows that have weight, a model with nothing fitted yet, and the prior as it applies to them."""
    check_weights(data)
    if prior is None:
        name = likelihood_name(likelihood, data.role, data.target.dtype.kind != "f")
        data = with_ordered_classes(data, name, levels)
        data = data.with_weight()
        unfitted = Fitted(fit_encoding(data, name), name)
        likelihood_of(name, unfitted.encoding)
    else:
        prior = prior.for_table(data)
        unfitted = prior.template
        if likelihood not in ("auto", unfitted.likelihood.name) or data.role != unfitted.encoding.role:
            column = f" with a column for the {unfitted.encoding.role}" if unfitted.encoding.role else ""
            raise InputError(
                f"The prior was learned for the likelihood {unfitted.likelihood.name}{column}. Ask for the same, or "
                "leave it to the prior."
            )
    check_rows(data, unfitted.likelihood)
    return data, unfitted, prior


def described(
    fitted: Fitted,
    data: Dataset,
    prior: str,
    method: str,
    *,
    with_variances: bool = True,
    known: Encoding | None = None,
) -> Fitted:
    """With an account of the fit, and the warnings that any table may deserve. `known` is a carried prior's."""
    about = fitted.about.but(rows=len(data), weight=data.total_weight, prior=prior, method=method, notes=data.notes)
    if with_variances and not fitted.has_only_thetas and fitted.curve is None:
        about = about.but(input_variances=input_variances(fitted.encoding, fitted.likelihood, fitted.coefficients))
    is_numeric = data.target.dtype.kind == "f"
    odd = list(oddities.in_training(data, fitted.encoding, is_numeric, known)) if len(data) else []
    about = about.but(private=(*(about.private or ()), *oddities.in_groups(data)))
    return fitted.but(about=about, warnings=(*fitted.warnings, *odd))


def check_against_prior(
    data: Dataset, rows: Table, prior: CarriedPrior, adapted: CarriedPrior, known: IndependentGroups | None = None
) -> list[str]:
    """Warnings of a shift in the inputs and of a conflict in the coefficients. `known` is the posterior, if at hand."""
    if prior.encoding is None or not len(data):
        return []
    warnings = [*oddities.shifts(data, prior.encoding), *on_lost_warp(data, prior, adapted)]
    for column in (adapted.encoding or prior.encoding).columns[len(prior.encoding.columns) :]:
        new = "was constant" if column.levels is None else f"never had {', '.join(map(repr, column.levels[:5]))}"
        warnings.append(
            f"In the prior's data, {column.name!r} {new}, so the prior is vague about that and these rows decide it."
        )
    learned, before = adapted.without_vague_component(), adapted.without_rows() if adapted.submodels else None
    if before is None:
        return warnings
    if before.curve is not None:
        assert known is not None
        return warnings + curve_conflicts(before.coefficients, gaussians_of_the_group(known), before.terms)
    if known is None or prior.record.vague or known.tilt or not known.history.num_rows:
        known = as_one_group(before, dataclasses.replace(learned, tilt_weight=0.0), rows, 1.0, check=False)
    submodel, site = site_of_the_group(known)
    return warnings + conflicts(
        gaussians_of(submodel), site, prior.encoding, before.likelihood, bool(prior.record.vague)
    )


def on_gaps_taken_as_average(data: Dataset, unfitted: Fitted) -> list[str]:
    """For a carried prior under a method or a model that cannot allow for them."""
    missing = {
        name: rows for name, rows in incomplete.gaps(data, unfitted).items() if name not in unfitted.encoding.imputed
    }
    if not missing:
        return []
    return [
        f"{incomplete.described(missing)} This fit takes them to be exactly the average, which misleads it. Drop those "
        "rows, or use a linear or flexible prior with the default method."
    ]


def _counted(data: Dataset, unfitted: Fitted) -> tuple[Dataset, tuple[float, ...] | None]:
    """And the group's first time, if its time counts from that."""
    counted, name = unfitted.counted(data), unfitted.encoding.relative
    weighty = data.with_weight()
    if name is None or not len(weighty):
        return counted, None
    origin = float(weighty.arrays[name].min())
    return clock.counted_from(data, name, origin), (origin,)


def on_lost_warp(data: Dataset, prior: CarriedPrior, adapted: CarriedPrior) -> list[str]:
    if not prior.is_warped or adapted.is_warped:
        return []
    return [f"{not_positive(data)} So only the prior's submodels that have no warp are used. {WITHOUT_WARP}"]


def _without_estimates(task: Task) -> list[str]:
    unfitted, data, rows = task.unfitted, task.data, task.rows
    return [*estimability.on_aliases(unfitted, rows), *estimability.on_separation(unfitted, data, rows)]


def _warnings(task: Task, solved: Solved, original: CarriedPrior | None) -> list[str]:
    fitted, carried, total = solved.fitted, task.carried, task.rows.weights.sum()
    warnings = list(fitted.warnings)
    if original and carried:
        warnings += check_against_prior(task.data, task.counted(task.rows), original, carried, solved.whole)
    if carried and not carried.submodels:
        warnings += on_gaps_taken_as_average(task.data, task.unfitted)
    if fitted.likelihood.is_censored and fitted.is_linear:
        warnings += _endless(fitted, task.rows)
    if original and original.converged is False:
        warnings.append("This prior did not converge when it was learned. Learn it again, and heed its warnings.")
    if task.is_wide and fitted.gaussians:
        warnings += _without_estimates(task) or _unidentified(fitted)
    if total < _FEW_ROWS and not carried:
        warnings.append(
            f"With only {total:g} rows, the prior decides most of this fit. A prior from earlier data would help."
        )
    return warnings


def _on_far_values(task: Task, fitted: Fitted, original: CarriedPrior | None) -> tuple[str, ...]:
    if not (fitted.is_flexible and original):
        return ()
    return tuple(oddities.far_values(task.data, original.template.encoding, is_flexible=True))


def _notes(task: Task, fitted: Fitted, original: CarriedPrior | None) -> Iterator[str]:
    by_name = fitted.encoding.by_name
    unexpected = {name: rows for name, rows in task.missing.items() if not by_name[name].missing_share}
    if unexpected:
        yield f"{incomplete.described(unexpected)} Those rows count for less."
    if not (task.carried or task.is_wide):  # the default prior gives them an estimate of its own
        yield from _without_estimates(task)
    yield from task.on_gaps
    yield from _on_far_values(task, fitted, original)


def _fit_network(
    data: Dataset, likelihood: str, described_as: dict[str, Any], lam: float, method: Any, levels: Any, seed: int
) -> TableFit:
    from jgprior.estimators.fits import general, network

    data, unfitted, _ = prepared(data, likelihood, None, levels)
    rows, key = linear_rows(data, unfitted.encoding), general.key_for_rows(jax.random.key(seed), data)
    fitted, name = network.fit_network(unfitted, described_as, rows, method, lam, key)
    fitted = fitted.but(about=About(lam=lam, prior_kind="default", levels=tuple(levels) or None))
    with in_float64():
        fitted = described(fitted, data, _PRIOR_WORDS["network"], name)
    notes = tuple(network.on_minibatches(rows.num_rows, method))
    return TableFit(fitted, data, rows, lambda: rows.weights[:, None], None, notes=notes)


def fit_table(
    data: Dataset,
    likelihood: str = "auto",
    prior: CarriedPrior | str | None = None,
    *,
    lam: float | None = None,
    vague: float = 0.0,
    method: Any = None,
    levels: Any = (),
    seed: int = 0,
    model: Any = "auto",
) -> TableFit:
    """`prior` is None for the default, `wide`, or a carried one, whose λ holds unless `lam` is given."""
    network = described_network(model)
    if network is not None:
        if prior is not None:
            raise InputError("The model mlp learns its own prior. Leave out `prior`; or learn one with flexible=True.")
        return _fit_network(data, likelihood, network, 1.0 if lam is None else lam, method, levels, seed)
    original = prior.with_vague_component(vague) if isinstance(prior, CarriedPrior) else None
    data, unfitted, carried = prepared(data, likelihood, original, levels)
    data, origins = _counted(data, unfitted)
    rows = linear_rows(data, unfitted.encoding, np.float64 if unfitted.curve or unfitted.about.time else None)
    strata = rows.y.astype(int) if unfitted.likelihood.has_classes else rows.y
    folds = functools.cache(lambda: fold_weights(data, strata, _defaults.NUM_FOLDS, seed))
    if lam is None:
        lam = carried.lam if carried else 1.0
    check_range("lam", lam)
    with in_float64():
        task = Task(unfitted, data, rows, folds, carried, prior == "wide", lam, method, seed).with_gaps_allowed_for()
        solved = solve(task)
        warnings, widened = _warnings(task, solved, original), None
        if not (carried or task.is_wide) and method is None:
            fitted, widened = sandwich.widened(solved.fitted, task.counted(task.rows), lam, data.groups)
            solved = solved._replace(fitted=fitted)

    kind: PriorKind = "carried" if original else "wide" if task.is_wide else "default"
    about = About(
        lam=lam,
        tilt_weight=task.tilt,
        prior_kind=kind,
        levels=tuple(levels) or None,
        curve=carried.record.curve if carried else None,
        time=unfitted.about.time,
        origins=origins,
        widened=widened or None,
        private=_on_far_values(task, solved.fitted, original),
    )
    fitted = solved.fitted.but(about=about, warnings=tuple(warnings))
    words = original.description if original else _PRIOR_WORDS[kind]
    fitted = described(fitted, data, words, solved.method, known=original.encoding if original else None)
    metrics = {} if solved.chosen_strength is None else {"chosen_strength": solved.chosen_strength}
    notes = tuple(_notes(task, fitted, original))
    rows = task.discount.widened(task.rows) if task.discount else task.rows
    return TableFit(fitted, data, rows, folds, solved.without_fold, original, metrics, notes=notes)
