"""A warp z(y) of a positive target, under which its noise is normal: p(y) = N(z(y) | output, σ²)·z′(y).

    z(y) = g + g·((y/g)^power − 1)/power

g is the old rows' geometric mean, where z has the value and the slope of y, so coefficients keep their units there.
Below `low`, z goes on as a logarithm, which maps the positive numbers onto all reals whatever the power. Above `high`
it goes on as a line, so that a wide prediction has a tame mean. A power of 1 changes none of the old rows.

A later target may be zero or less. It is read along the tangent at `low`, so that it has a finite loss and can be
learned from. Predictions stay above zero.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.types import Key, Theta
from jgprior.models.likelihoods.base import Labels, Likelihood, Outputs, special

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
_MARGIN = 2.0
"""The factor by which `low` and `high` lie outside the old rows."""
_SMALL = 1e-6
_ROUNDING = 1e-9
"""Of `low`. An encoded zero may be off by as much."""


class Amounts(NamedTuple):
    """Where the old rows lie. An encoded target y is the amount y − zero."""

    zero: Any
    typical: Any
    """g."""
    low: Any
    high: Any

    @classmethod
    def of(cls, y: np.ndarray, weights: np.ndarray, zero: float) -> "Amounts":
        amounts = y - zero
        typical = np.exp(np.average(np.log(amounts), weights=weights))
        return cls._make(map(np.asarray, (zero, typical, amounts.min() / _MARGIN, amounts.max() * _MARGIN)))


class BoxCox(NamedTuple):
    """Its methods work in NumPy or in JAX, as their argument does."""

    power: Any
    amounts: Amounts

    def _power(self, xp: Any) -> Any:
        """Moved off zero by too little to matter, and with its derivative kept."""
        return self.power + xp.where(xp.abs(self.power) < _SMALL, 2 * _SMALL, 0)

    def _within(self, amount: Any, xp: Any) -> tuple[Any, Any]:
        """z and z′ between the knots."""
        (zero, typical, *_), power = self.amounts, self._power(xp)
        log_ratio = xp.log(amount / typical)
        return zero + typical + typical * xp.expm1(power * log_ratio) / power, xp.exp((power - 1) * log_ratio)

    def __call__(self, y: Any) -> tuple[Any, Any]:
        """z and ln z′."""
        xp, (zero, _, low, high) = y.__array_namespace__(), self.amounts
        amount, is_positive = y - zero, y - zero > _ROUNDING * low
        z, derivative = self._within(xp.clip(amount, low, high), xp)
        log_below = xp.log(xp.where(is_positive, xp.minimum(amount / low, 1), 1))
        beyond = xp.where(is_positive, low * log_below + xp.maximum(amount - high, 0), amount - low)
        return z + derivative * beyond, xp.log(derivative) - log_below

    def inverse(self, z: Any) -> Any:
        xp, (zero, typical, low, high) = z.__array_namespace__(), self.amounts
        (bottom, low_derivative), (top, high_derivative), power = (
            self._within(low, xp),
            self._within(high, xp),
            self._power(xp),
        )
        amount = typical * xp.exp(xp.log1p(power * ((xp.clip(z, bottom, top) - zero) / typical - 1)) / power)
        below = xp.exp(xp.minimum(z - bottom, 0) / (low_derivative * low))
        return zero + amount * below + xp.maximum(z - top, 0) / high_derivative


class WarpedNormal(Likelihood):
    """What predictions under a warp are made of. Its parameters are `log_scale` and `power`."""

    amounts: Amounts

    name: ClassVar[str] = "normal"
    wanted: ClassVar[str] = "amounts above 0"

    def is_valid(self, y: Any, column: Any) -> Any:
        return y - self.amounts.zero > _ROUNDING * self.amounts.low

    def loss(self, theta: Theta, outputs: Outputs, y: Labels, column: Any = 1.0) -> Outputs:
        z, log_jacobian = BoxCox(theta["power"], self.amounts)(y)
        log_scale = theta["log_scale"] + jnp.log(column)
        return ((z - outputs) * jnp.exp(-log_scale)) ** 2 / 2 + log_scale + math.log(2 * math.pi) / 2 - log_jacobian

    def distribution(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Any:
        raise NotImplementedError("NumPyro has no such distribution.")

    def draw(self, key: Key, theta: Theta, outputs: Outputs, column: Any = 1.0) -> Labels:
        noise = column * jnp.exp(theta["log_scale"]) * jax.random.normal(key, outputs.shape)
        return BoxCox(theta["power"], self.amounts).inverse(outputs + noise)

    def moments(self, theta: Theta, outputs: Outputs, column: Any = 1.0) -> tuple[Outputs, Outputs]:
        """Of one row."""
        y = BoxCox(theta["power"], self.amounts).inverse(outputs + column * jnp.exp(theta["log_scale"]) * _NODES)
        mean = jnp.average(y, weights=_WEIGHTS)
        return mean, jnp.average((y - mean) ** 2, weights=_WEIGHTS)

    def cdf(self, theta: Theta, outputs: Any, y: Any, column: Any = 1.0) -> np.ndarray:
        z = BoxCox(theta["power"], self.amounts)(np.asarray(y))[0]
        return self.is_valid(y, column) * special().ndtr((z - outputs) / (column * np.exp(theta["log_scale"])))
