"""Whether a curve reads a group's other rows, and if so whether those are in order.

Nothing says which column is the time. So a table is refused only on evidence: some column rises in most groups but
not in all, or the curve fits far better with the rows sorted by one.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jgprior.data.dataset import Dataset, columns_of
from jgprior.errors import InputError
from jgprior.estimators.inputs.curves import check_whole
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.evidence.nonlinear import values_at
from jgprior.grouped.fitting.curve_start import best_order
from jgprior.grouped.posterior.curve_history import steps
from jgprior.models.curves import Curve
from jgprior.models.table import Table, ranks

_PROBED_GROUPS, _COMPARED_ROWS = 256, 1000
_SAME = 1e-3
"""Of the values' sd. An adaptive solver's steps depend on the rows, but only within its tolerance."""
_MOSTLY = 0.9
"""Of the steps from row to row."""
_WHY = "The curve depends on a group's other rows, so they must be in order."


def _reads_history(unfitted: Fitted, curve: Curve, table: Table) -> bool:
    """Whether its values change when it is given only the odd rows, or only the even ones."""
    some = table.every_nth_group(len(table.sizes) // _PROBED_GROUPS + 1)
    halves = some.with_groups(2 * some.groups + ranks(some.groups) % 2).renumbered()
    points = np.outer([0, 0.3], np.abs(curve.centre) + 0.1)
    values = [values_at(unfitted.likelihood, curve, each, points) for each in (some, halves)]
    whole, apart = np.nan_to_num(values, posinf=0, neginf=0)
    return bool((np.abs(whole - apart) > _SAME * whole.std(0) + 1e-9 * np.abs(whole)).any())


def _check_by_fit(
    unfitted: Fitted, curve: Curve, table: Table, columns: dict[str, np.ndarray], varying: np.ndarray
) -> None:
    rows = np.flatnonzero(table.groups % (len(table.y) // _COMPARED_ROWS + 1) == 0)
    orders = {name: np.argsort(values[rows], kind="stable") for name, values in columns.items()}
    name = best_order(unfitted.likelihood, curve, table.take(rows).renumbered(), orders, varying)
    if name is not None:
        raise InputError(f"{_WHY} They fit far better when sorted by {name!r}. Sort the table by it.")


def with_order(
    unfitted: Fitted, data: Dataset, table: Table, label: Callable[[int], str], varying: np.ndarray
) -> Curve:
    """The curve with what the rows show of its history and its clock.

    `label` names the group of a row, and `varying` marks the coefficients that vary.
    """
    curve = unfitted.curve
    assert curve is not None
    if not _reads_history(unfitted, curve, table):
        return curve
    check_whole(data)
    columns = data.arrays | ({} if data.ignored is None else columns_of(data.ignored))
    columns = {name: values for name, values in columns.items() if isinstance(values, np.ndarray)}
    changes = {name: steps(values, table.groups) for name, values in columns.items()}
    num_steps = len(table.y) - len(table.sizes)
    rises, falls = ({name: np.sum(sign * each > 0) for name, each in changes.items()} for sign in (1, -1))
    features = {name: first for name, first, _ in curve.columns}
    in_order = [name for name in columns if rises[name] > num_steps / 2 and not falls[name]]
    clocks = [name for name in in_order if name in features]
    if clocks:
        return dataclasses.replace(curve, reads_history=True, clock=features[max(clocks, key=rises.__getitem__)])
    for name in [name for name in features if name in columns and rises[name] >= _MOSTLY * num_steps]:
        row = int(np.argmax(changes[name] < 0))
        raise InputError(f"{_WHY} In {label(row)}, {name!r} goes back in {data.locate(row)}. Sort the table by it.")
    _check_by_fit(unfitted, curve, table, {name: values for name, values in columns.items() if falls[name]}, varying)
    return dataclasses.replace(curve, reads_history=True)
