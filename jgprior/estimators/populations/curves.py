"""A table's groups under a user's curve: its columns, and the checks at its start."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pandas as pd

from jgprior._core.compiling import quick_jit
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.curves import CurveSpec, check_known
from jgprior.estimators.results.fitted import Fitted
from jgprior.grouped.evidence import nonlinear
from jgprior.models.curves import Curve
from jgprior.models.table import Table

_NUDGE = 1e-3


def under_curve(data: Dataset, unfitted: Fitted, asked: CurveSpec, time: object) -> tuple[Dataset, Fitted]:
    """The columns that are used, and a model that takes them in their own units."""
    read = asked.columns_read(data)
    times = () if time is None else (clock.time_column(time, unfitted.encoding),)
    used = [name for name in data.arrays if name in (*read, *asked.covariate_columns(data), *times)]
    unused = [repr(name) for name in data.arrays if name not in used]
    notes = [f"The curve does not read the column(s) {', '.join(unused[:20])}, so they are ignored."] if unused else []
    ignored = pd.concat([data.ignored, data.features.drop(columns=used)], axis=1)  # one may still show the rows' order
    data = dataclasses.replace(data, features=data.features[used], notes=(*data.notes, *notes), ignored=ignored)
    check_known(data)
    encoding = dataclasses.replace(Encoding.fit(data, is_raw=True), target=unfitted.encoding.target)
    return data, Fitted(encoding, unfitted.likelihood_name, curve=asked.curve(encoding, read))


def _cells(data: Dataset, curve: Curve, row: int) -> str:
    return ", ".join(f"{name} = {data.arrays[name][row]}" for name, *_ in curve.columns[:6])


def check_derivative(unfitted: Fitted, data: Dataset, table: Table, label: Callable[[int], str]) -> None:
    """At the start. One NaN spoils a whole group's gradient, so each row is taken alone."""
    curve = unfitted.curve
    assert curve is not None
    gradient = jax.grad(lambda coefficients, row: curve(coefficients, row[None])[0])
    by_row = quick_jit(lambda x: jax.lax.map(lambda row: gradient(0 * curve.centre, row), x, batch_size=1024))
    is_undefined = ~np.isfinite(np.asarray(by_row(table.x))[:, : len(curve.names)])
    if is_undefined.any():
        row = int(is_undefined.any(1).argmax())
        raise InputError(
            f"The curve has a value but its derivative is NaN or infinite in {label(row)}, {data.locate(row)} "
            f"({_cells(data, curve, row)}). A division by 0, or a root or a power of 0, does that. Rewrite the curve "
            "without it, or make its input safe first: jnp.where(x > 0, f(jnp.where(x > 0, x, 1)), value_at_0)."
        )


def check_start(unfitted: Fitted, data: Dataset, table: Table, label: Callable[[int], str]) -> None:
    """`label` names the group of a row."""
    curve = unfitted.curve
    assert curve is not None
    size, start = len(curve.names), dict(zip(curve.names, curve.centre.tolist(), strict=False))
    moves = np.diag(np.abs(curve.centre) + 0.1)[:size]
    elsewhere = 0.3 * moves.sum(0)  # where a parameter that the start's zeros hide does show
    points = np.vstack([0 * elsewhere, elsewhere, _NUDGE * moves, elsewhere + moves / 2])
    values = nonlinear.values_at(unfitted.likelihood, curve, table, points)
    is_undefined = ~np.isfinite(values[:, 0])
    if is_undefined.any():
        row = int(is_undefined.argmax())
        mends = [name for name, moved in zip(curve.names, values[row, 2:], strict=False) if np.isfinite(moved)]
        cells = _cells(data, curve, row)
        way = f"Start {' or '.join(map(repr, mends))} elsewhere." if mends else "Check the start, and those values."
        raise InputError(
            f"At the start {start}, the curve is NaN or infinite in {label(row)}, {data.locate(row)} ({cells}). {way}"
        )
    for index, name in enumerate(curve.names):
        if all((values[:, 2 + at * size + index] == values[:, at]).all() for at in (0, 1)):
            raise InputError(
                f"The curve ignores the parameter {name!r}: near the start, moving it changes no row. Use it, start "
                "elsewhere, or take it out of `start`."
            )
    # The engine pads a group by repeating its last row.
    indices = np.flatnonzero(table.groups == np.argmin(table.sizes))
    unpadded = quick_jit(lambda x: curve(0 * elsewhere, x))(table.x[indices])
    if not np.allclose(unpadded, values[indices, 0], rtol=1e-6, atol=1e-9):
        raise InputError(
            "The curve's values change when a group's last row is repeated, as they would with a mean or a count of "
            "the rows. Work that out beforehand, as a column."
        )
