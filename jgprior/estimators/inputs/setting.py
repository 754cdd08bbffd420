"""What a table asks for: its likelihood, its encoding, and its model by name."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior._core.keys import key_for
from jgprior._core.types import Key
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.models import Linear, Model, likelihoods
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table

ROLES = ("exposure", "trials", "event", "stderr")
MAX_CELLS_IN_FLOAT64 = 5_000_000


def likelihood_name(name: str, role: str | None, has_classes: bool) -> str:
    """With `auto` settled: by the column that is named, or else by the target."""
    if name != "auto":
        return likelihoods.family_named(name).name
    by_role = (family.name for family in likelihoods.FAMILIES.values() if role and family.role == role)
    return next(by_role, "classes" if has_classes else "normal")


def _as_numbers(levels: Sequence[str]) -> list[float] | None:
    return list(map(float, levels)) if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", level) for level in levels) else None


def with_ordered_classes(data: Dataset, name: str, levels: Sequence[str] = ()) -> Dataset:
    """Classes that are numbers go in numeric order. Ordinal ones follow `levels`, or their own declared order."""
    if data.target.dtype.kind == "f":
        return data
    present, is_ordinal = list(data.target.cat.categories), name != "auto" and likelihoods.family_named(name).is_ordered
    if levels and (unknown := set(data.target.dropna()) - set(levels)):
        raise InputError(f"The target has the level {min(unknown)!r}, which is not among the levels {list(levels)}.")
    if not levels and not (is_ordinal and data.target.cat.ordered):
        numbers = _as_numbers(present)
        if numbers is None and is_ordinal:
            raise InputError(
                f"The order of the levels {present[:10]} is not known. Make the target an ordered categorical, or list "
                "them from the lowest, as in data.levels=[low,medium,high]."
            )
        levels = sorted(present) if numbers is None else [present[index] for index in np.argsort(numbers)]
    return dataclasses.replace(data, target=data.target.cat.set_categories(list(levels or present), ordered=True))


def check_weights(data: Dataset) -> None:
    if data.weights is not None:
        bad = ~((data.weights >= 0) & (data.weights < np.inf))
        if bad.any():
            raise InputError(
                f"The weight in {data.locate(bad.argmax())} is {data.weights[bad][0]:g}, but weights must be finite "
                "and at least 0."
            )
        if len(data) and not data.weights.any():
            raise InputError("Every row's weight is zero. Give at least one a positive weight.")


def check_rows(data: Dataset, likelihood: Likelihood) -> None:
    """Refuse, with its row, a value outside the likelihood's range."""
    if likelihood.has_classes != (data.target.dtype.kind != "f"):
        wanted, other = ("classes", "category") if likelihood.has_classes else ("numbers", "number")
        raise InputError(
            f"The likelihood {likelihood.name} needs a target of {wanted}. Set data.types.{data.target.name}={other}."
        )
    column = 1.0 if data.column is None else data.column.to_numpy(float)
    if (
        not likelihood.has_classes
        and (row := likelihood.first_invalid(data.target.to_numpy(float), column)) is not None
    ):
        beside = "" if data.column is None else f" and {data.column.name!r} is {data.column.iloc[row]:g}"
        raise InputError(
            f"In {data.locate(row)}, {data.target.name!r} is {data.target.iloc[row]:g}{beside}, but the likelihood "
            f"{likelihood.name} takes {likelihood.wanted}. Correct it, or choose another likelihood."
        )


def likelihood_of(name: str, encoding: Encoding) -> Likelihood:
    name = likelihood_name(name, encoding.role, encoding.classes is not None)
    if likelihoods.family_named(name).has_classes != (encoding.classes is not None):
        kind = "numbers" if encoding.classes is None else "classes"
        raise InputError(f"The likelihood {name} does not suit the target {encoding.target.name!r}, which is {kind}.")
    return likelihoods.named(name, encoding.classes and len(encoding.classes), encoding.role)  # type: ignore[arg-type]


def fit_encoding(data: Dataset, name: str, inputs: pd.DataFrame | None = None, *, is_raw: bool = False) -> Encoding:
    name = likelihood_name(name, data.role, data.target.dtype.kind != "f")
    encoding = Encoding.fit(data, inputs=inputs, scale_target=likelihoods.family_named(name).is_location, is_raw=is_raw)
    return encoding.with_imputation(data, inputs)


def linear_rows(data: Dataset, encoding: Encoding, dtype: Any = np.float64) -> Table:
    """With no `dtype`, a large table's inputs are kept in float32."""
    dtype = dtype or (np.float32 if len(data) * encoding.num_features > MAX_CELLS_IN_FLOAT64 else np.float64)
    return Table.of(
        encoding.inputs(data.features, dtype), encoding.labels(data.target), encoding.extras(data), data.weights
    )


def takes_key(function: Any) -> bool:
    return "key" in catalog.parameters(function)


def build_model(
    described: Mapping[str, Any],
    num_features: int,
    num_classes: int | None,
    likelihood: Likelihood | None = None,
    key: Key | None = None,
) -> Model:
    """The model that a config or a file names. `likelihood` is None unless one was asked for.

    A function that takes a `key` gets this one, or else that of the described `seed`.
    """
    name, args = described["name"], described["args"]
    if name in ("logistic", "softmax") and num_classes is None:
        raise InputError(f"The model {name} is a classifier, but the target is a number. Use linear or mlp.")
    if name in ("auto", "linear") and likelihood is not None:
        return catalog.call(Linear, args, num_features=num_features, likelihood=likelihood)
    function = catalog.resolve(name, catalog.MODELS)
    if likelihood is not None and "likelihood" not in catalog.parameters(function):
        raise InputError(f"The model {name} cannot take the likelihood {likelihood.name}. Use auto, mlp or cnn.")
    offered = {"num_features": num_features, "num_classes": num_classes} | (
        {"likelihood": likelihood} if likelihood else {}
    )
    key = key_for(described.get("seed", 0), "model") if key is None else key
    model = catalog.call(function, args, **offered, **({"key": key} if takes_key(function) else {}))
    if not isinstance(model, Model):
        raise InputError(f"{name} must return an object with the methods init, loss and predict; see jg.models.wrap.")
    return model


def described_network(model: Any) -> dict[str, Any] | None:
    """An estimator's `model`, as a name and arguments; None for the linear one."""
    given = dict(model) if isinstance(model, Mapping) else {"name": model}
    if given == {"name": "auto"}:
        return None
    if given.get("name") != "mlp" or given.keys() - {"name", "args"}:
        raise InputError(f'`model` must be "auto", "mlp" or {{"name": "mlp", "args": {{...}}}}, but got {model!r:.80}.')
    return {"name": "mlp", "args": dict(given.get("args", {}))}
