"""Pilot fits, where the slopes and the noise that weigh an incomplete row are learned from those same rows.

They also test the fills. A gap may be structural: it means "does not apply", and hides no value. Its rows then follow
neither the fills nor their added noise, and the column keeps one constant for them. The evidence must clearly say so.
Quiet rows alone are not enough: the fills stay wherever they explain the targets better.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jgprior.data.dataset import Dataset
from jgprior.estimators.fits.incomplete import Discount, discount, gaps
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.terms import input_variances, missing_variances
from jgprior.inference import predictive
from jgprior.models.table import Table

_FIRST_SHARE = 0.02
"""Of an incomplete row's weight, in the first pilot. The complete rows then set the noise."""
_MAX_PILOTS, _SETTLED = 4, 0.1
_MAX_ROWS, _MAX_TESTS = 5000, 4
_CLEAR, _TIE = 4.0, 1.0
"""Nats."""


class Pilot(NamedTuple):
    fitted: Fitted
    log_evidence: float


Fit = Callable[[Fitted, Table], Pilot]


class Allowed(NamedTuple):
    """A table with its gaps allowed for."""

    unfitted: Fitted
    rows: Table
    discount: Discount | None = None
    """It is not yet applied to the rows."""
    notes: tuple[str, ...] = ()


def some_rows(data: Dataset) -> np.ndarray:
    """Chosen by their values, so that the order of the rows changes nothing."""
    return np.argsort(data.row_hashes, kind="stable")[:_MAX_ROWS]


def _settled(fit: Fit, unfitted: Fitted, data: Dataset, rows: Table) -> tuple[Pilot, Discount]:
    """The last pilot, and the discount that it ran under."""
    kept = np.where(np.any(list(gaps(data, unfitted).values()), axis=0), _FIRST_SHARE, 1) * np.ones(len(data))
    current = Discount(kept / kept.max(), np.zeros(len(kept)))
    pilot = fit(unfitted, current.applied(rows))
    for _ in range(_MAX_PILOTS - 1):
        previous, current = current, discount(pilot.fitted, data, rows)
        pilot = fit(unfitted, current.applied(rows))
        if np.abs(np.log(current.kept / previous.kept)).max() < _SETTLED:
            break
    return pilot, current


def _candidates(fitted: Fitted, data: Dataset) -> list[list[str]]:
    """The filled columns that matter most. Those that are missing together are tested together."""
    missing, by_pattern = gaps(data, fitted), dict[bytes, list[str]]()
    for name, rows in missing.items():
        if name in fitted.encoding.imputed:
            by_pattern.setdefault(rows.tobytes(), []).append(name)
    variances = input_variances(fitted.encoding, fitted.likelihood, fitted.coefficients)
    stake = lambda names: sum(variances[name] * missing[name].sum() for name in names)
    return sorted(by_pattern.values(), key=stake, reverse=True)[:_MAX_TESTS]


def _score(pilot: Pilot, data: Dataset, rows: Table) -> float:
    """Only normal noise is widened. Other rows are weighted, and evidence under unlike weights does not compare."""
    fitted, likelihood, coefficients = pilot.fitted, pilot.fitted.likelihood, pilot.fitted.coefficients
    if likelihood.is_normal:
        return pilot.log_evidence
    some = some_rows(data)
    rows = rows.take(some)
    variance = missing_variances(fitted.encoding, likelihood, coefficients, data.take(some).arrays)
    at_mean = predictive.Atoms.of_draws(likelihood, coefficients.mean[None])
    return -float(rows.weights @ at_mean.predictive(likelihood, rows, variance).ask(predictive.losses, rows.y))


def _fits_better(fit: Fit, other: Allowed, table: Allowed, data: Dataset, pilot: Pilot, used: Discount) -> bool:
    """Whether `other` does. `pilot` is of `table`, under the discount `used`."""
    unfilled = fit(other.unfitted, used.applied(other.rows))
    gain = unfilled.log_evidence - pilot.log_evidence
    if -_TIE < gain < _CLEAR:
        quiet = fit(other.unfitted, discount(unfilled.fitted, data, other.rows).applied(other.rows))
        gain = _score(quiet, data, other.rows) - _score(pilot, data, table.rows)
    return gain >= _CLEAR


def allowed_for_gaps(fit: Fit, unfitted: Fitted, data: Dataset, rows: Table) -> Allowed:
    table = Allowed(unfitted.but(encoding=unfitted.encoding.with_noisy_gaps()), rows)
    if not gaps(data, table.unfitted):
        return table
    pilot, used = _settled(fit, table.unfitted, data, rows)
    for names in _candidates(pilot.fitted, data):
        encoding = table.unfitted.encoding.with_structural_gaps(names)
        note = (
            f"The rows that lack {', '.join(map(repr, names))} behave as if that did not apply to them. So being "
            "missing has an effect of its own there, and nothing is filled in from the other inputs."
        )
        unfilled = rows._replace(x=encoding.inputs(data.features, rows.x.dtype))
        other = Allowed(unfitted.but(encoding=encoding), unfilled, notes=(*table.notes, note))
        if _fits_better(fit, other, table, data, pilot, used):
            table = other
            if not gaps(data, table.unfitted):
                return table
            pilot, used = _settled(fit, table.unfitted, data, table.rows)
    return table._replace(discount=used)
