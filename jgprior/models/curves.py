"""A user's curve as the mean of a model: from one group's parameters and columns to its rows' outputs.

    terms = centre + basis·coefficients,        parameter = its term + Σ covariate·slope

The engine sees only the coefficients, which are on a scale of about 1. The curve sees only its own units.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgprior.errors import InputError
from jgprior.models.predictors import Predictor


class Curve(Predictor):
    function: Callable[..., Any] | None = eqx.field(static=True)
    """None where a file was opened without its code."""
    names: tuple[str, ...] = eqx.field(static=True)
    """Of the parameters. The slopes of any covariates follow them among the terms."""
    columns: tuple[tuple[str, int, int], ...] = eqx.field(static=True)
    """Each one that the function reads: its name, its first feature, and its number of levels, or 0 for a number."""
    links: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """For each slope, its parameter and its feature."""
    centre: Float[Any, "terms"]
    basis: Float[Any, "terms terms"]
    target: Float[Any, "2"]
    """The mean and the scale by which the outputs are standardised."""
    reads_history: bool = eqx.field(static=True, default=False)
    """A row's value depends on its group's other rows, as through a running sum."""
    clock: int | None = eqx.field(static=True, default=None)
    """If so, any feature that rose from row to row in every group."""

    def inputs(self, x: Float[Any, "rows features"]) -> dict[str, Any]:
        """A category is given as its index among the levels."""
        return {
            name: jnp.argmax(x[:, first : first + count], axis=1) if count else x[:, first]
            for name, first, count in self.columns
        }

    def parameters(self, coefficients: Any, x: Float[Any, "rows features"]) -> Float[Array, "parameters"]:
        terms = self.centre + jnp.sum(self.basis * coefficients, axis=-1)
        parameters = list(terms[: len(self.names)])
        for slope, (parameter, feature) in enumerate(self.links, len(self.names)):
            parameters[parameter] += terms[slope] * x[0, feature]
        return jnp.stack(parameters) if self.links else terms

    def __call__(self, coefficients: Any, x: Float[Any, "rows features"]) -> Float[Array, "rows"]:
        if self.function is None:
            raise InputError("The groups' own parameters need the curve. Add --allow-code, or --curve FILE:FUNCTION.")
        named = dict(zip(self.names, self.parameters(coefficients, x), strict=True))
        return (self.function(named, self.inputs(x)) - self.target[0]) / self.target[1]
