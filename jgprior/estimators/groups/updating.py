"""More rows for a model of all groups, and the notes that say when to learn its population again.

Drift is judged by the residuals z of rows under the model that has not yet seen them. Each group's means of z, of
(z² − 1)/√2 and of z times each input have expectation 0 and a variance of about 1 at most, however its rows correlate.
"""

import numpy as np

from jgprior._core.precision import in_float64
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.errors import InputError
from jgprior.estimators.diagnostics.overlap import count_repeated
from jgprior.estimators.diagnostics.residuals import quantile_residuals
from jgprior.estimators.fits import incomplete
from jgprior.estimators.groups.factors import on_look_alikes, with_groups_of, with_weight
from jgprior.estimators.inputs import clock, readings
from jgprior.estimators.inputs.curves import check_covariates, check_order, check_whole
from jgprior.estimators.inputs.readings import Readings
from jgprior.estimators.inputs.setting import check_rows, linear_rows
from jgprior.estimators.records import Drift
from jgprior.estimators.results.cautions import on_values
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.groups import all_groups
from jgprior.grouped.posterior.conditioning import problems
from jgprior.models.table import Table

_ENOUGH = 0.5
"""New rows or groups, as a share of those that the population was learned from."""
_MAX_CHECKED_ROWS = 4000
_CLEAR, _LARGE = 4.0, 0.15
"""A drift in standard errors, and in residual sds."""
_AGAIN = "Fit all the rows again, to learn the population anew."


def _drift(fit: Fitted, batch: Table) -> Drift:
    stride = len(batch.y) // _MAX_CHECKED_ROWS + 1
    posterior, grouping, _ = all_groups(fit)
    batch = batch.take(slice(None, None, stride) if fit.curve is None else batch.renumbered().groups % stride == 0)
    known = np.array([len(factor.labels) for factor in fit.factors])
    unseen = -1 if fit.curve is None else -1 - batch.codes
    z = quantile_residuals(posterior, batch._replace(codes=np.where(batch.codes < known, batch.codes, unseen)))
    scores = np.column_stack(
        [z, (np.minimum(z**2, 16) - 1) / 2**0.5, z[:, None] * np.clip(fit.encoding.standardised(batch.x), -2, 2)]
    )
    groups = batch.renumbered().groups
    means = np.zeros((groups.max() + 1, scores.shape[1]))
    np.add.at(means, groups, scores / np.bincount(groups)[groups, None])
    old = grouping.drift or Drift(count=0, sums=(0.0,), squares=(0.0,))
    sums, squares = means.sum(0) + old.sums, np.sum(means**2, axis=0) + old.squares
    return Drift(count=old.count + len(means), sums=tuple(sums.tolist()), squares=tuple(squares.tolist()))


def _on_drift(fit: Fitted) -> list[str]:
    drift = all_groups(fit).grouping.drift
    if drift is None:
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


def _on_enough(fit: Fitted) -> list[str]:
    posterior, _, prior = all_groups(fit)
    num_first, num_later = posterior.history.first.num_rows, posterior.history.num_later
    num_groups, old_groups = len(fit.factors[0].labels), prior.overview.groups
    if not num_first:  # the prior is from other rows
        if old_groups is None or num_groups < old_groups:
            return []
        return [
            f"The model has {num_groups:,} groups, and its prior was learned from {old_groups}. Learn it again from "
            "them all."
        ]
    new_groups = num_groups - (old_groups or num_groups)
    if num_later < _ENOUGH * num_first and new_groups < _ENOUGH * (old_groups or np.inf):
        return []
    return [
        f"Enough has arrived to learn again: {num_later:,} rows and {new_groups:,} new group(s), against the "
        f"{num_first:,} rows and {old_groups:,} groups that the population was learned from. {_AGAIN}"
    ]


def _batch(fit: Fitted, data: Dataset, codes: np.ndarray) -> Table:
    """A row's noise follows from the population alone, so that it does not depend on how the rows are batched."""
    rows, likelihood = linear_rows(data, fit.encoding), fit.likelihood
    if fit.time_index is not None and readings.applies(likelihood):
        rows = Readings.of(rows, fit.time_index, codes[:, 0]).counted_once(
            likelihood, rows, readings.typical_weight(fit.encoding, data)
        )
    if incomplete.gaps(data, fit):
        rows = incomplete.discount(fit.of_one_group, data, rows).applied(rows)
    return incomplete.without_log_noise(likelihood, rows)._replace(codes=codes)


def _counted(fit: Fitted, data: Dataset, groups: np.ndarray) -> tuple[Dataset, tuple[float, ...] | None]:
    """And every group's first time, if the time counts from that."""
    if fit.about.time is not None:
        clock.check_times(data, fit.about.time)
    name = fit.encoding.relative
    if name is None:
        return data, None
    origins = clock.first_times(data, name, groups, fit.about.origins or ())
    is_early = data.arrays[name] < origins[groups]
    if is_early.any():
        raise InputError(
            f"In {data.locate(is_early.argmax())}, {name!r} lies before its group's first row, from which the time "
            "counts. Correct it, or fit all the rows again."
        )
    return clock.counted_from(data, name, origins[groups]), tuple(origins.tolist())


def _check_is_new(earlier: Table, batch: Table) -> None:
    count = count_repeated(earlier, batch)
    if count:
        raise InputError(
            f"The model already has {count:,} of these {batch.num_rows:,} rows, as it would if they were an export "
            "that holds the earlier ones. It is left as it is. Give only the new rows; or, if these are new rows that "
            "happen to be the same, add --again (again=True)."
        )


@in_float64()
def updated(fit: Fitted, data: Dataset, *, again: bool = False) -> Fitted:
    """A new model with these rows too. Its advice is about this update; `fit` is left as it was.

    Rows that it clearly has already are refused, unless they are to count `again`.
    """
    data = with_weight(data)
    if not len(data):
        return fit
    check_rows(data, fit.likelihood)
    factors, codes = with_groups_of(fit.factors, data)
    data, origins = _counted(fit, data, codes[:, 0])
    surprises, far = on_values(fit, data)
    old, grouping, _ = all_groups(fit)
    batch, earlier = _batch(fit, data, codes), old.history.of_groups(np.unique(codes[:, 0]))
    if not again:
        _check_is_new(earlier, batch)
    if fit.curve is not None:
        both = Table.joined(earlier, batch)
        if fit.curve.reads_history:
            check_whole(data)
            check_order(fit.curve, both, lambda row: data.locate(row - earlier.num_rows))
        check_covariates(fit.curve, fit.encoding, both, lambda row: f"the group {factors[0].shown[both.groups[row]]!r}")
    posterior = old.updated(batch)
    gained = posterior.log_evidence - old.log_evidence - batch.weights.sum() * np.log(fit.encoding.target.scale)
    grouping = grouping.but(log_evidence=float(grouping.log_evidence + gained), drift=_drift(fit, batch))
    new = fit.but(factors=factors, groups=posterior, grouping=grouping)

    wild = oddities.in_training(data, fit.encoding, not fit.likelihood.has_classes, fit.encoding)
    alike = () if fit.about.rows else on_look_alikes(factors, codes)
    about = fit.about.but(
        rows=(fit.about.rows or 0) + len(data),
        weight=(fit.about.weight or 0) + data.total_weight,
        advice=(*surprises, *far, *_on_drift(new), *_on_enough(new)),
        origins=origins,
    )
    return new.but(about=about, warnings=tuple(dict.fromkeys([*fit.warnings, *problems(posterior), *wild, *alike])))
