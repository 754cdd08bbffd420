"""A curve in a file: all but its code, and some of its values, by which the same code is known again."""

import dataclasses
from typing import Any

import numpy as np

from jgprior import _catalog as catalog
from jgprior._core.precision import in_float64
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.records import CurveRecord
from jgprior.grouped.evidence import nonlinear
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

_PROBED_ROWS, _PROBED_GROUPS, _PROBED_DRAWS = 16, 2, 3
_PROBED_SD = 0.1
WITHOUT_CODE = object()
"""As `like`: open a file for its summaries alone."""


@in_float64()
def _probed(curve: Curve, encoding: Encoding, likelihood: Likelihood) -> np.ndarray:
    """At made-up rows, which rise over each column's range, and at parameters near the centre."""
    shares = (np.arange(_PROBED_ROWS) / (_PROBED_ROWS - 1)) ** np.array([[1], [3]])
    x = np.zeros((_PROBED_GROUPS * _PROBED_ROWS, encoding.num_features))
    for column, span in encoding.spans():
        if column.levels is None:
            x[:, span.start] = (column.low or 0) + shares.ravel() * ((column.high or 0) - (column.low or 0))
        else:
            x[np.arange(len(x)), span.start + np.arange(len(x)) % len(column.levels)] = 1
    tiles = nonlinear.as_tiles(Table.of(x, codes=np.arange(_PROBED_GROUPS).repeat(_PROBED_ROWS)))
    shape = _PROBED_GROUPS, _PROBED_DRAWS, len(curve.centre)
    coefficients = _PROBED_SD * np.sin(1.0 + np.arange(np.prod(shape)) ** 2).reshape(shape)
    return nonlinear.evaluated(likelihood, curve, tiles, coefficients)[0].ravel()


def record_of(curve: Curve, encoding: Encoding, likelihood: Likelihood, source: str | None) -> CurveRecord:
    arrays = {"centre": curve.centre, "basis": curve.basis, "values": _probed(curve, encoding, likelihood)}
    plain: Any = {name: tuple(array.tolist()) for name, array in arrays.items()}
    plain |= {"reads_history": curve.reads_history or None, "clock": curve.clock}
    return CurveRecord(names=curve.names, columns=curve.columns, links=curve.links, source=source, **plain)


def _function_of(record: CurveRecord, path: object, like: Any, allow_code: bool) -> Any:
    if callable(like):
        return like
    if allow_code and record.source:
        return catalog.resolve(record.source)
    trusted = f"If you trust {record.source}, add --allow-code (allow_code=True). Or give" if record.source else "Give"
    raise InputError(
        f"{path} was learned with a curve of your own, which a file cannot hold. {trusted} the curve: load it with "
        "like=curve, or add --curve FILE.py:FUNCTION."
    )


def curve_of(
    record: CurveRecord, encoding: Encoding, likelihood: Likelihood, path: object, like: Any, allow_code: bool
) -> Curve:
    """`like` is the function."""
    target = np.array([encoding.target.mean, encoding.target.scale])
    centre, basis = np.array(record.centre, float), np.array(record.basis, float)
    codeless = Curve(
        None,
        record.names,
        record.columns,
        record.links,
        centre,
        basis,
        target,
        bool(record.reads_history),
        record.clock,
    )
    if like is WITHOUT_CODE:
        return codeless
    curve = dataclasses.replace(codeless, function=_function_of(record, path, like, allow_code))
    try:
        values, wanted = _probed(curve, encoding, likelihood), np.array(record.values, float)
        is_same = np.allclose(values, wanted, rtol=1e-6, atol=1e-6, equal_nan=True)
    except (KeyError, TypeError, ValueError):
        is_same = False
    if not is_same:
        raise InputError(
            f"This curve gives other values than the one that {path} was learned with, whose parameters are "
            f"{', '.join(record.names)}. Give that curve, or learn again with this one."
        )
    return curve
