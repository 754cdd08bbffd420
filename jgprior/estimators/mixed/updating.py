"""More rows for a model of all groups, and the notes that say when to learn its population again.

Drift is judged by the residuals z of rows under the model that has not yet seen them. Each group's means of z, of
(z² − 1)/√2 and of z times each input have expectation 0 and a variance of about 1 at most, however its rows correlate.
"""

import numpy as np

from jgprior._core.precision import in_float64
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.fits import incomplete
from jgprior.estimators.inputs import clock, readings
from jgprior.estimators.inputs.curves import check_covariates, check_order, check_whole
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.inputs.setting import check_rows, linear_rows
from jgprior.estimators.mixed.design import on_look_alikes, with_groups_of, with_weight
from jgprior.estimators.mixed.overlap import count_repeated
from jgprior.estimators.mixed.residuals import quantile_residuals
from jgprior.estimators.records import Drift
from jgprior.estimators.results.mixed import MixedFit
from jgprior.grouped.curve_history import Inputs
from jgprior.grouped.history import Batch

_ENOUGH = 0.5
"""New rows or groups, as a share of those that the population was learned from."""
_MAX_CHECKED_ROWS = 4000
_CLEAR, _LARGE = 4.0, 0.15
"""A drift in standard errors, and in residual sds."""
_AGAIN = "Fit all the rows again, to learn the population anew."


def _drift(fit: MixedFit, batch: Batch) -> Drift:
    stride = len(batch.y) // _MAX_CHECKED_ROWS + 1
    batch = batch.take(slice(None, None, stride) if fit.curve is None else batch.table.groups % stride == 0)
    known = np.array([len(factor.labels) for factor in fit.factors])
    unseen = -1 if fit.curve is None else -1 - batch.codes
    z = quantile_residuals(fit.posterior, batch._replace(codes=np.where(batch.codes < known, batch.codes, unseen)))
    scores = np.column_stack(
        [z, (np.minimum(z**2, 16) - 1) / 2**0.5, z[:, None] * np.clip(fit.encoding.standardised(batch.x), -2, 2)]
    )
    groups = batch.table.groups
    means = np.zeros((groups.max() + 1, scores.shape[1]))
    np.add.at(means, groups, scores / np.bincount(groups)[groups, None])
    old = fit.grouping.drift or Drift(count=0, sums=(0.0,), squares=(0.0,))
    sums, squares = means.sum(0) + old.sums, np.sum(means**2, axis=0) + old.squares
    return Drift(count=old.count + len(means), sums=tuple(sums.tolist()), squares=tuple(squares.tolist()))


def _on_drift(fit: MixedFit) -> list[str]:
    if (drift := fit.grouping.drift) is None:
        return []
    sums = np.array(drift.sums)
    bounds = np.where(np.arange(len(sums)) == 1, 4, 1)  # z² is skewed, so one large value says less
    errors = np.sqrt(np.minimum(drift.squares, drift.count * bounds)) + 1e-12
    sizes = np.abs(sums) / errors * (np.abs(sums) > _LARGE * drift.count)
    if sizes.max() < _CLEAR:
        return []
    worst = 0 if sizes[0] >= _CLEAR else int(sizes.argmax())
    directions = [("run higher than", "run lower than"), ("vary more than", "vary less than")]
    directions += [
        (f"rise more with {name!r} than", f"rise less with {name!r} than") for name in fit.encoding.feature_names
    ]
    return [
        f"The new rows have drifted: they {directions[worst][bool(sums[worst] < 0)]} the population predicts. Check "
        f"that they are coded as the old ones were. {_AGAIN}"
    ]


def _on_enough(fit: MixedFit) -> list[str]:
    first, num_groups = fit.history.first, len(fit.factors[0].labels)
    num_later, old_groups = sum(len(batch.y) for batch in fit.history.later), fit.overview.groups
    if not len(first.y):  # the prior is from other rows
        is_enough = old_groups is not None and num_groups >= old_groups
        return [
            f"The model has {num_groups:,} groups, and its prior was learned from {old_groups}. Learn it again "
            "from them all."
        ] * is_enough
    new_groups = num_groups - (old_groups or num_groups)
    is_enough = num_later >= _ENOUGH * len(first.y) or new_groups >= _ENOUGH * (old_groups or np.inf)
    return [
        f"Enough has arrived to learn again: {num_later:,} rows and {new_groups:,} new group(s), against the "
        f"{len(first.y):,} rows and {old_groups:,} groups that the population was learned from. {_AGAIN}"
    ] * is_enough


def _batch(fit: MixedFit, data: Dataset, codes: np.ndarray) -> Batch:
    """A row's noise follows from the population alone, so that it does not depend on how the rows are batched."""
    rows, likelihood = linear_rows(data, fit.encoding), fit.likelihood
    if fit.time_feature is not None and readings.applies(likelihood):
        own = Readings.of(rows, fit.time_feature, codes[:, 0])
        rows = own.counted_once(likelihood, rows, readings.typical_weight(fit.encoding, data))
    if incomplete.gaps(data, fit):
        rows = incomplete.discount(fit.of_one_group, data, rows).applied(rows)
    return Batch(*incomplete.without_log_noise(likelihood, rows)[:4], codes)


def _counted(fit: MixedFit, data: Dataset, groups: np.ndarray) -> tuple[Dataset, tuple[float, ...] | None]:
    """And every group's first time, if the time counts from that."""
    if fit.about.time is not None:
        clock.check_times(data, fit.about.time)
    if (name := fit.encoding.relative) is None:
        return data, None
    origins = clock.first_times(data, name, groups, fit.about.origins or ())
    if (is_early := data.arrays[name] < origins[groups]).any():
        raise InputError(
            f"In {data.place(is_early.argmax())}, {name!r} lies before its group's first row, from which the time "
            "counts. Correct it, or fit all the rows again."
        )
    return clock.counted_from(data, name, origins[groups]), tuple(origins.tolist())


@in_float64()
def updated(fit: MixedFit, data: Dataset, *, again: bool = False) -> MixedFit:
    """A new model with these rows too. Its advice is about this update; `fit` is left as it was.

    Rows that it clearly has already are refused, unless they are to count `again`.
    """
    data = with_weight(data)
    if not len(data):
        return fit
    check_rows(data, fit.likelihood)
    factors, codes = with_groups_of(fit.factors, data)
    data, origins = _counted(fit, data, codes[:, 0])
    surprises, far = fit.surprises(data)
    batch, old = _batch(fit, data, codes), fit.history.of_groups(np.unique(codes[:, 0]))
    if not again and (count := count_repeated(old, batch)):
        raise InputError(
            f"The model already has {count:,} of these {len(data):,} rows, as it would if they were an export that "
            "holds the earlier ones. It is left as it is. Give only the new rows; or, if these are new rows that "
            "happen to be the same, add --again (again=True)."
        )
    history = fit.history.extended(batch)
    if fit.curve is not None and fit.curve.reads_history:
        check_whole(data)
        both = Batch.joined(old, batch)
        check_order(fit.curve, Inputs(both.x, both.codes[:, 0]), lambda row: data.place(row - len(old.y)))
    if fit.curve is not None:
        touched = history.of_groups(np.unique(codes[:, 0]))
        label = lambda row: f"the group {factors[0].shown[touched.codes[row, 0]]!r}"
        check_covariates(fit.curve, fit.encoding, touched.x, touched.codes[:, 0], label)
    posterior = fit.posterior.updated(history, batch)

    log_unit = np.log(fit.encoding.target.scale)
    gained = posterior.log_evidence - fit.posterior.log_evidence - batch.weights.sum() * log_unit
    grouping = fit.grouping.but(log_evidence=float(fit.grouping.log_evidence + gained), drift=_drift(fit, batch))
    new = fit.but(factors=factors, history=history, posterior=posterior, grouping=grouping)

    wild = oddities.in_training(data, fit.encoding, not fit.likelihood.has_classes, fit.encoding)
    alike = on_look_alikes(factors, codes) if not fit.about.rows else []
    warnings = dict.fromkeys([*fit.warnings, *new.problems(), *wild, *alike])
    notes = (*surprises, *far, *_on_drift(new), *_on_enough(new))
    about = fit.about.but(rows=(fit.about.rows or 0) + len(data), weight=(fit.about.weight or 0) + data.total_weight)
    return new.but(about=about.but(advice=notes, origins=origins), warnings=tuple(warnings))
