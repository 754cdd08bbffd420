"""What a user says about a curve, checked against a table."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jgprior.data.cells import tidy
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError, suggest
from jgprior.grouped.posterior.curve_history import starts_as_seen, steps
from jgprior.models.curves import Curve
from jgprior.models.table import Table

MAX_PARAMETERS = 12
_PROBED_ROWS = 7


class _Watched(dict[str, Any]):
    """It notes which keys are read, and names the one that it lacks."""

    def __init__(self, values: Mapping[str, Any], complaint: str) -> None:
        super().__init__(values)
        self.read, self._complaint = set[str](), complaint

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise InputError(f"{self._complaint.format(repr(key))} {suggest(str(key), self)}")
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - so that it is noted


def _as_list(given: Any) -> list[str]:
    return [tidy(str(name)) for name in ([given] if isinstance(given, str) else given)]


@dataclasses.dataclass(frozen=True)
class CurveSpec:
    function: Callable[..., Any]
    start: Mapping[str, float]
    covariates: Mapping[str, Sequence[str]]
    source: str | None
    """An import path of the function, if it has one."""

    @classmethod
    def of(cls, function: Any, start: Any, covariates: Any, source: str | None = None) -> "CurveSpec | None":
        if function is None:
            if start or covariates:
                raise InputError("`start` and `covariates` are for a curve's parameters. Give the `curve` too.")
            return None
        if not callable(function):
            raise InputError(f"`curve` must be a function of the parameters and the columns, but got {function!r:.60}.")
        if not isinstance(start, Mapping) or not 0 < len(start) <= MAX_PARAMETERS:
            raise InputError(
                f"A curve needs a `start`: a value by name for each of its 1 to {MAX_PARAMETERS} parameters."
            )
        for name, value in start.items():
            if not (
                isinstance(name, str)
                and np.ndim(value) == 0
                and isinstance(np.asarray(value).item(), numbers.Real)
                and math.isfinite(value)
            ):
                raise InputError(f"The start of {name!r} must be one finite number, but got {value!r:.60}.")
        covariates = covariates or {}
        if not isinstance(covariates, Mapping):
            raise InputError('`covariates` must list columns by parameter, as in {"log_clearance": ["weight"]}.')
        for name in covariates.keys() - start.keys():
            raise InputError(f"`covariates` names {name!r}, which is not in `start`. {suggest(str(name), start)}")
        module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "<")
        source = source or (None if module == "__main__" or "<" in name else f"{module}:{name}")
        starts = {name: float(value) for name, value in start.items()}
        return cls(function, starts, {name: _as_list(columns) for name, columns in covariates.items()}, source)

    def varying(self, asked: Any) -> tuple[str, ...]:
        names = list(self.start) if isinstance(asked, str) and asked == "auto" else _as_list(asked)
        for name in set(names) - self.start.keys():
            raise InputError(
                f"`varying` names {name!r}, which is not a parameter in `start`. {suggest(name, self.start)}"
            )
        return tuple(name for name in self.start if name in names)

    def columns_read(self, data: Dataset) -> list[str]:
        """By tracing the function once, which also checks its shape and that it reads every parameter."""
        kinds = {name: int if isinstance(values, pd.Categorical) else float for name, values in data.arrays.items()}
        watched = []

        def call(parameters: Any, columns: Any) -> Any:
            watched.append(_Watched(parameters, "The curve asks for the parameter {}, which is not in `start`."))
            watched.append(_Watched(columns, "The curve asks for the column {}, which the table does not have."))
            return self.function(*watched)

        try:
            values = jax.eval_shape(
                call, dict(self.start), {name: np.zeros(_PROBED_ROWS, kind) for name, kind in kinds.items()}
            )
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"The curve must be written in JAX: use jax.numpy, and jnp.where in place of `if`. "
                f"{str(error).splitlines()[0]}"
            ) from error
        if getattr(values, "shape", None) != (_PROBED_ROWS,):
            raise InputError(
                f"The curve must return one value for each row. For a group of {_PROBED_ROWS} rows it returned "
                f"{f'the shape {values.shape}' if hasattr(values, 'shape') else f'a {type(values).__name__}'}."
            )
        # A function that takes all the values at once reads none by name.
        for name in sorted(self.start.keys() - watched[0].read if watched[0].read else ()):
            raise InputError(f"The curve ignores the parameter {name!r}. Use it, or take it out of `start`.")
        return [name for name in kinds if name in watched[1].read or not watched[1].read]

    def covariate_columns(self, data: Dataset) -> list[str]:
        names = list(dict.fromkeys(name for columns in self.covariates.values() for name in columns))
        for name in set(names) - data.arrays.keys():
            raise InputError(
                f"`covariates` names the column {name!r}, which the table does not have. {suggest(name, data.arrays)}"
            )
        return names

    def curve(self, encoding: Encoding, read: Sequence[str]) -> Curve:
        """At the start, where a covariate has no effect. Its coefficients are per sd of a covariate, from its mean."""
        spans, names = {column.name: (column, span.start) for column, span in encoding.spans()}, tuple(self.start)
        slopes = []
        for parameter, columns in self.covariates.items():
            for column, first in map(spans.__getitem__, dict.fromkeys(columns)):
                if not (len(column.levels) > 1 if column.levels else column.scale):
                    raise InputError(f"The covariate {column.name!r} is the same in every group. Leave it out.")
                by_level = [
                    (first + index, share, 1.0)
                    for index, share in enumerate(column.shares)
                    if (column.levels or ())[index] != column.first
                ]
                slopes += [(names.index(parameter), *each) for each in by_level or [(first, column.mean, column.scale)]]
        basis = np.eye(len(names) + len(slopes))
        for index, (parameter_index, _, mean, scale) in enumerate(slopes, len(names)):
            basis[[parameter_index, index], index] = -mean / scale, 1 / scale
        return Curve(
            self.function,
            names,
            tuple((name, spans[name][1], len(spans[name][0].levels or ())) for name in read),
            tuple((parameter_index, feature) for parameter_index, feature, *_ in slopes),
            np.pad([*self.start.values()], (0, len(slopes))),
            basis,
            np.array([encoding.target.mean, encoding.target.scale]),
        )


def term_names(curve: Curve, encoding: Encoding) -> list[str]:
    """The parameters, and then a slope such as "log_clearance:weight" for each covariate."""
    features = [
        f"{each.name}[{level}]" if level else each.name for each in encoding.columns for level in each.levels or [None]
    ]
    return [*curve.names, *(f"{curve.names[parameter]}:{features[feature]}" for parameter, feature in curve.links)]


def check_known(data: Dataset, encoding: Encoding | None = None) -> None:
    """A curve cannot take a missing value, or an unseen category, as the average."""
    for name, values in data.arrays.items():
        column = encoding.by_name.get(name) if encoding else None
        is_unknown = column.codes(values) < 0 if column and column.levels is not None else pd.isna(values)
        if is_unknown.any():
            raise InputError(
                f"The curve needs the column {name!r}, which is missing or an unseen category in "
                f"{data.locate(is_unknown.argmax())}. Fill it in, or drop that row."
            )


def check_whole(data: Dataset) -> None:
    """For a curve that reads other rows."""
    if data.left_out:
        raise InputError(
            f"The curve depends on a group's other rows, but {data.left_out:,} row(s) would be left out, because they "
            "have no target, have no weight, or are held out. To keep a row such as a dose in the history without "
            "fitting it, give it any target and a weight of 1e-9."
        )


def check_order(curve: Curve, rows: Table, locate: Callable[[int], str]) -> None:
    """`place` names a row."""
    if curve.clock is not None and (goes_back := steps(rows.x[:, curve.clock], rows.groups) < 0).any():
        name = next(name for name, first, _ in curve.columns if first == curve.clock)
        raise InputError(
            f"The curve depends on a group's earlier rows, but in {locate(int(goes_back.argmax()))}, {name!r} is "
            "before that of an earlier row of the same group. Sort each group's rows by it; to add an earlier row to a "
            "model, fit all the rows again."
        )


def check_history(curve: Curve, seen: Table, asked: Table, locate: Callable[[int], str]) -> None:
    """That rows to predict have their places among those that were seen."""
    check_order(curve, asked, locate)
    if curve.clock is None and len(seen.x) and not (is_placed := starts_as_seen(seen, asked)).all():
        raise InputError(
            "The curve depends on a group's earlier rows, and reads no time by which to place "
            f"{locate(int(is_placed.argmin()))} among them. Give all of that group's rows from its first on."
        )


def check_covariates(curve: Curve, encoding: Encoding, rows: Table, label: Callable[[int], str]) -> None:
    """`label` names the group of a row."""
    _, first_rows, groups = np.unique(rows.groups, return_index=True, return_inverse=True)
    owners = [column.name for column in encoding.columns for _ in column.feature_names]
    for _, feature in curve.links:
        differs = rows.x[:, feature] != rows.x[first_rows[groups], feature]
        if differs.any():
            raise InputError(
                f"The covariate {owners[feature]!r} varies within {label(differs.argmax())}, but a covariate "
                "describes a whole group. Use one value for each group, or let the curve read the column itself."
            )
