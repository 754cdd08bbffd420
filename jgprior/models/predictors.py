"""The mean of a grouped model: from one group's coefficients and inputs to its rows' outputs, on the link scale."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jgprior.models.table import Table


class Predictor(eqx.Module):
    """A kind of mean. To add one, subclass this and write `__call__` in JAX. Only its first derivatives are used.

    It is given one group at a time, with the rows in their order. The last row may be repeated as padding.
    """

    is_linear: ClassVar[bool] = False
    """In the coefficients, with the x of `prepare` as its design matrix."""

    @abc.abstractmethod
    def __call__(self, coefficients: Float[Any, "coefficients"], x: Float[Any, "rows inputs"]) -> Float[Array, "rows"]:
        """One output for each row."""

    def prepare(self, rows: Table) -> Table:
        """The rows with the x that `__call__` is to see. This runs once, row by row and on the host."""
        return rows


class LinearPredictor(Predictor):
    """outputs = [1, x]·coefficients."""

    has_intercept: bool = eqx.field(static=True, default=True, kw_only=True)

    is_linear: ClassVar[bool] = True

    def __call__(self, coefficients: Any, x: Any) -> Any:
        return x @ coefficients

    def prepare(self, rows: Table) -> Table:
        if not self.has_intercept:
            return rows
        return rows._replace(x=np.column_stack([np.ones(rows.num_rows, rows.x.dtype), rows.x]))


LINEAR = LinearPredictor()
