"""The power of a Box–Cox warp under a linear mean, by its profile: the population is fitted anew at each power."""

from collections.abc import Callable

import numpy as np

from jgprior._core.resuming import uninterrupted
from jgprior.grouped.fitting.setup import Setup
from jgprior.grouped.fitting.solution import solve
from jgprior.models.box_cox import Amounts, BoxCox
from jgprior.models.table import Table

POWER_CENTRE = 0.5
"""Of its hyperprior, whose sd is 1."""
_POWERS = -2.0, 3.0
_ROWS, _GROUPS = 20_000, 200
"""Enough of each."""


def warped(table: Table, box_cox: BoxCox | None) -> tuple[Table, float]:
    """And the ln Jacobian, which makes the evidence that of the targets as they were."""
    if box_cox is None:
        return table, 0.0
    y, log_jacobians = box_cox(table.y)
    return table._replace(y=y), float(table.weights @ log_jacobians)


def best_warp(setup_of: Callable[[Table], Setup], table: Table, amounts: Amounts, tick: Callable[[], None]) -> BoxCox:
    from scipy.optimize import minimize_scalar

    if table.codes.shape[1] == 1:
        table = table.every_nth_group(min(table.num_rows // _ROWS, len(table.sizes) // _GROUPS))

    def energy(power: float) -> float:
        rows, log_jacobian = warped(table, BoxCox(np.asarray(power), amounts))
        setup = setup_of(rows)
        solution = solve(setup, rows, tick=tick)
        of_power = 0 if setup.density is None else (power - POWER_CENTRE) ** 2 / 2
        return solution.objective(solution.vector[None])[0][0] - log_jacobian + of_power

    with uninterrupted():
        result = minimize_scalar(energy, bounds=_POWERS, method="bounded", options={"xatol": 2e-3})
    return BoxCox(np.asarray(result.x), amounts)
