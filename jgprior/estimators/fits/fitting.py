"""From a table to a fitted model, under the default prior, a wide one, or one that was carried."""

import dataclasses
import functools
from collections.abc import Callable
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
from jgprior.estimators.fits import defaults, incomplete
from jgprior.estimators.fits.conflict import conflicts
from jgprior.estimators.fits.curves import fit_under_curve
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.setting import (
    check_rows,
    check_weights,
    fit_encoding,
    likelihood_name,
    likelihood_of,
    linear_rows,
    with_ordered_classes,
)
from jgprior.estimators.records import PRIOR_WORDS, About, PriorKind
from jgprior.estimators.results.beyond import reach_by_group
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import WITHOUT_WARP, Fitted, named_draws, not_positive
from jgprior.estimators.results.terms import doubts
from jgprior.grouped.series_update import update
from jgprior.inference import predictive
from jgprior.inference.linear import Design, LinearRows, Site, count_own, linear_like, ridge_path
from jgprior.inference.updating import Update, centred_prior
from jgprior.models.likelihoods import Likelihood
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians

MAX_FOR_PATH = 1200
MAX_FOR_GRID = 500
"""Parameters. Past these, dense matrices cost more than the general methods do."""
_LONG_BEYOND = 100
"""Times the longest row."""


class TableFit(NamedTuple):
    fitted: Fitted
    data: Dataset
    rows: LinearRows
    folds: Callable[[], np.ndarray]
    """Each row's weight in each fold."""
    without_fold: Callable[[int], Fitted] | None
    """None where refitting would be slow."""
    prior: CarriedPrior | None = None
    metrics: dict[str, float] = {}  # noqa: RUF012 - never changed
    is_of_these_rows: bool = True
    notes: tuple[str, ...] = ()


def shared_scale_prior(likelihood: Likelihood, rows: LinearRows) -> Member:
    precisions, log_weights = defaults.shared_precisions(rows.weights.sum(), rows.x.shape[1] + 1)
    return centred_prior(likelihood, rows, precisions**-0.5, defaults.INTERCEPT_SCALE, log_weights)


def _averaged_modes(
    blank: Fitted, rows: LinearRows, folds: np.ndarray, lam: float
) -> tuple[Fitted, Callable[[int], Fitted], float]:
    """L2 fits, averaged by their cross-validated likelihood. On separable rows that beats any one Gaussian."""
    from jgprior.inference.selection import by_likelihood

    likelihood, like = blank.likelihood, linear_like(blank.likelihood, rows.x.shape[1])
    outputs, strengths = count_own(likelihood)[0], defaults.strengths(rows.weights.sum(), rows.x.shape[1] + 1)
    base, added = (
        defaults.CLASSIFIER_SCALE**-2,
        strengths[:, None] * (np.arange(outputs * (1 + rows.x.shape[1])) >= outputs),
    )
    path = ridge_path(
        Design.of(likelihood, rows._replace(weights=lam * folds)), base, added, len(defaults.STRENGTHS) + 1
    )
    chosen, best = by_likelihood(path.losses / lam), int(np.nanargmin(path.losses))
    precision = base + added[best]
    with_fit = lambda index: blank.with_results(thetas=named_draws(path.fits[chosen, index], like))
    root = np.linalg.inv(np.linalg.cholesky(path.hessian + np.diag(precision))).T
    posterior = Gaussians(np.zeros(1), path.fits[chosen, -1].mean(0)[None], root[None], like)
    site = Site.at(mode := path.fits[best, -1], -precision * mode / lam, path.hessian / lam)
    problems = ["Some fits did not converge in cross-validation. Look for wild values."] * (
        not path.converged[chosen].all()
    )
    found = with_fit(-1).with_results(members=(Member(posterior),), site=site, warnings=tuple(problems))
    return found, with_fit, float(strengths[best])


def _updated(blank: Fitted, posterior: Update, rows: LinearRows, lam: float) -> Fitted:
    if posterior.draws is None:
        series = rows._replace(weights=lam * rows.weights) if blank.about.time else None
        is_flexible, x = any(member.warp is not None for member in posterior.members), rows.x[rows.weights > 0]
        reach = reach_by_group(x, np.zeros(len(x), int), 1) if is_flexible else None
        return blank.with_results(members=posterior.members, series=series, reach=reach)
    some = posterior.draws[:: len(posterior.draws) // _defaults.NUM_AVERAGED + 1]
    fitted = blank.with_results(members=posterior.members)
    shuffled = fitted.generator(0).permutation(some)  # or else two fits' draws would rise and fall together
    return fitted.with_results(thetas=named_draws(shuffled, posterior.members[0].gaussians.like))


def _discount(
    prior: CarriedPrior, data: Dataset, rows: LinearRows, missing: dict[str, np.ndarray], lam: float
) -> incomplete.Discount:
    """By the prior's slopes and noise, and then by the group's own."""
    first = incomplete.discount(prior.without_rows(), data, rows, missing)
    posterior = update(prior.template.likelihood, prior.members, first.applied(rows), lam, check=False)
    return incomplete.discount(_updated(prior.template, posterior, rows.take(slice(0)), lam), data, rows, missing)


def _endless(fitted: Fitted, rows: LinearRows) -> list[str]:
    """For censored times: a posterior whose tail, which no row speaks to, rules the mean."""
    events, longest = rows.weights @ rows.column, rows.y.max(initial=0)
    typical = LinearRows.of(fitted.encoding.average[None], np.ones(1), np.ones(1))
    if not len(rows.y) or fitted.predictive(typical).ask(predictive.mean_and_sd)[0, 0] < _LONG_BEYOND * longest:
        return []
    return [
        f"With {f'only {events:g} event(s)' if events else 'no event'} seen, the rows say little of times past "
        f"{longest:g}, and a predicted mean time is ruled by the prior's tail. Use the chance of surviving to a time "
        "within that (predict_survival, or --survival), or a prior from earlier groups."
    ]


def _unidentified(found: Fitted) -> list[str]:
    """Under a wide prior: coefficients that the rows leave nearly as uncertain as they were."""
    terms = found.terms
    ratios = np.linalg.norm(terms.directions @ found.coefficients().spreads, axis=1) / np.linalg.norm(
        terms.directions, axis=1
    )
    loose = [name for name, ratio in zip(terms.names, ratios, strict=True) if ratio > defaults.WIDE_SCALE / 15]
    return [
        f"The rows do not pin down {', '.join(map(repr, loose[:5]))}: the classes are separable, a level has no "
        "events, or "
        "columns repeat each other. Use the default prior, or drop a column."
    ] * bool(loose)


def prepared(
    data: Dataset, likelihood: str, prior: CarriedPrior | None, levels: Any = ()
) -> tuple[Dataset, Fitted, CarriedPrior | None]:
    """The checked rows that have weight, a model with nothing fitted yet, and the prior as it applies to them."""
    check_weights(data)
    if prior is None:
        name = likelihood_name(likelihood, data.role, data.target.dtype.kind != "f")
        data = with_ordered_classes(data, name, levels)
        data = data if data.weights is None or data.weights.all() else data.take(data.weights > 0)
        blank = Fitted(fit_encoding(data, name), name)
        likelihood_of(name, blank.encoding)
    else:
        prior = prior.for_table(data)
        blank = prior.template
        if likelihood not in ("auto", blank.likelihood.name) or data.role != blank.encoding.role:
            column = f" with a column for the {blank.encoding.role}" if blank.encoding.role else ""
            raise InputError(
                f"The prior was learned for the likelihood {blank.likelihood.name}{column}. Ask for the same, or "
                "leave it to the prior."
            )
    check_rows(data, blank.likelihood)
    return data, blank, prior


def described(
    found: Fitted, data: Dataset, prior: str, method: str, *, with_doubts: bool = True, known: Encoding | None = None
) -> Fitted:
    """With an account of the fit, and the warnings that any table may deserve. `known` is a carried prior's."""
    about = found.about.but(rows=len(data), weight=data.total_weight, prior=prior, method=method, notes=data.notes)
    if with_doubts and found.members and found.curve is None:
        about = about.but(doubts=doubts(found.encoding, found.likelihood, found.coefficients()))
    is_numeric = data.target.dtype.kind == "f"
    odd = list(oddities.in_training(data, found.encoding, is_numeric, known)) if len(data) else []
    return dataclasses.replace(found, about=about, warnings=(*found.warnings, *odd))


def check_against_prior(
    data: Dataset, rows: LinearRows, prior: CarriedPrior, adapted: CarriedPrior, found: Any = None
) -> list[str]:
    """Warnings of a shift in the inputs and of a conflict in the coefficients. `found` is the update, if at hand."""
    if prior.encoding is None or not len(data):
        return []
    warnings = [*oddities.shifts(data, prior.encoding), *on_lost_warp(data, prior, adapted)]
    likelihood = adapted.template.likelihood
    for column in (adapted.encoding or prior.encoding).columns[len(prior.encoding.columns) :]:
        new = "was constant" if column.levels is None else f"never had {', '.join(map(repr, column.levels[:5]))}"
        warnings.append(
            f"In the prior's data, {column.name!r} {new}, so the prior is vague about that and these rows decide it."
        )
    members, has_vague = adapted.without_vague_component().members, bool(prior.record.vague)
    if members and prior.curve is None:
        found = (
            update(likelihood, members, rows, check=False) if found is None or has_vague or prior.tilt_weight else found
        )
        warnings += conflicts(members[found.best].gaussians, found.site, prior.encoding, likelihood, has_vague)
    return warnings


def on_gaps_taken_as_average(data: Dataset, blank: Fitted) -> list[str]:
    """For a carried prior under a method or a model that cannot allow for them."""
    missing = incomplete.gaps(data, blank)
    return [
        f"{incomplete.described(missing)} This fit takes them to be exactly the average, which misleads it. Drop those "
        "rows, or use a linear or flexible prior with the default method."
    ] * bool(missing)


def _counted(data: Dataset, blank: Fitted) -> tuple[Dataset, tuple[float, ...] | None]:
    """And the group's first time, if its time counts from that."""
    counted, name = blank.counted(data), blank.encoding.relative
    weighty = data if data.weights is None else data.take(data.weights > 0)
    if name is None or not len(weighty):
        return counted, None
    origin = float(weighty.arrays[name].min())
    return clock.counted_from(data, name, origin), (origin,)


def on_lost_warp(data: Dataset, prior: CarriedPrior, adapted: CarriedPrior) -> list[str]:
    if not prior.is_warped or adapted.is_warped:
        return []
    return [f"{not_positive(data)} So only the part of the prior that has no warp is used. {WITHOUT_WARP}"]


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
) -> TableFit:
    """`prior` is None for the default, `wide`, or a carried one, whose λ holds unless `lam` is given."""
    original = prior.with_vague_component(vague) if isinstance(prior, CarriedPrior) else None
    data, blank, carried = prepared(data, likelihood, original, levels)
    data, origins = _counted(data, blank)
    dtype = np.float64 if blank.curve or blank.about.time else None
    rows, family = linear_rows(data, blank.encoding, dtype), blank.likelihood
    folds = functools.cache(
        lambda: fold_weights(data, rows.y.astype(int) if family.has_classes else rows.y, _defaults.NUM_FOLDS, seed)
    )
    outputs, own = count_own(family)
    size, total = outputs * (1 + rows.x.shape[1]) + own, rows.weights.sum()
    lam, tilt = (carried.lam if carried else 1.0) if lam is None else lam, carried.tilt_weight if carried else 0.0
    check_range("lam", lam)
    is_ridge = prior is None and family.has_classes and family.is_convex and lam > 0
    kind: PriorKind = "carried" if original else "wide" if prior else "default"
    words = original.description if original else PRIOR_WORDS[kind]
    missing = incomplete.gaps(data, blank) if carried and carried.members and not carried.curve else {}
    # With few rows for each coefficient, a joint mode takes the noise for far less than it is.
    is_rough = not (carried or family.is_normal) and "log_scale" in family.parameters() and total < 4 * size
    metrics: dict[str, float] = {}
    without_fold: Callable[[int], Fitted] | None
    with in_float64():
        found: Any = None
        discount = _discount(carried, data, rows, missing, lam) if carried and missing else None
        counted = discount.applied if discount else lambda rows: rows
        if carried and carried.curve:
            if method is not None or tilt:
                raise InputError("A curve's prior has a sampler of its own. Leave out any method, inference and tilt.")
            fitted, how, without_fold = fit_under_curve(carried, data, rows, lam, seed), "sampling", None
        elif (
            method is not None
            or is_rough
            or (not carried.members if carried else size > (MAX_FOR_PATH if is_ridge else MAX_FOR_GRID))
        ):
            from jgprior.estimators.fits.general import fit_by_method, key_for_rows

            weighed = rows._replace(weights=rows.weights * discount.kept) if discount else rows
            key = key_for_rows(jax.random.key(seed), data)
            fitted, how = fit_by_method(blank, weighed, carried or prior, method, lam, folds if is_ridge else None, key)
            without_fold = None
        elif is_ridge:
            fitted, without_fold, metrics["chosen_strength"] = _averaged_modes(blank, rows, folds(), lam)
            how = "L2 fits at several strengths, averaged by their cross-validated likelihood"
        else:
            wide = lambda: centred_prior(family, rows, defaults.WIDE_SCALE, defaults.WIDE_SCALE)
            members = carried.members if carried else [wide() if prior else shared_scale_prior(family, rows)]
            found = update(family, members, counted(rows), lam, tilt)
            site = found.site if members[found.best].is_plain else None
            fitted = _updated(blank, found, counted(rows), lam).with_results(site=site, warnings=tuple(found.problems))
            is_sampled = found.draws is not None
            how = "the exact posterior" if family.is_normal and not tilt else "Laplace's approximation"
            how = "sampling, since Laplace's approximation failed its check" if is_sampled else how

            def refitted(index: int) -> Fitted:
                kept = counted(rows._replace(weights=rows.weights - folds()[:, index]))
                return _updated(blank, update(family, members, kept, lam, tilt, check=False), kept, lam)

            without_fold = None if is_sampled else refitted

        warnings = check_against_prior(data, counted(rows), original, carried, found) if original and carried else []
        warnings += on_gaps_taken_as_average(data, blank) if carried and not carried.members else []
        warnings += _endless(fitted, rows) if family.is_censored and fitted.is_linear else []
    if original and original.converged is False:
        warnings.append("This prior did not converge when it was learned. Learn it again, and heed its warnings.")
    warnings += _unidentified(fitted) if prior == "wide" and fitted.members else []
    if total < 10 and not carried:
        warnings.append(
            f"With only {total:g} rows, the prior decides most of this fit. A prior from earlier data would help."
        )
    about = About(lam=lam, tilt_weight=tilt, prior_kind=kind, levels=tuple(levels) or None, curve=fitted.about.curve)
    about = about.but(time=blank.about.time, origins=origins)
    fitted = dataclasses.replace(fitted, about=about, warnings=(*fitted.warnings, *warnings))
    fitted = described(fitted, data, words, how, known=original.encoding if original else None)
    notes = [f"{incomplete.described(missing)} Those rows count for less."] * bool(missing)
    if fitted.is_flexible and original:
        notes += oddities.far_values(data, original.template.encoding, is_flexible=True)
    return TableFit(fitted, data, rows, folds, without_fold, original, metrics, notes=tuple(notes))
