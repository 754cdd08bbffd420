"""The flat θ of a linear model, as `Linear` flattens it: the biases, the dispersion parameters, and the weights.

The dispersion parameters are the likelihood's: a noise scale, a tail's weight, or the gaps between ordered classes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jgprior.models.likelihoods import Likelihood

Dispersion = dict[str, Any]
"""Arrays by the names of a likelihood's `parameters()`, with any leading axes."""


class Layout(NamedTuple):
    outputs: int
    """Of a row."""
    dispersions: int

    @property
    def dispersion_slice(self) -> slice:
        return slice(self.outputs, self.outputs + self.dispersions)

    def size(self, num_inputs: int) -> int:
        return self.outputs * (1 + num_inputs) + self.dispersions

    def coefficient_indices(self, size: int) -> np.ndarray:
        return np.r_[: self.outputs, self.dispersion_slice.stop : size].reshape(-1, self.outputs)


def _dispersion_at_zero(likelihood: Likelihood) -> Dispersion:
    return type(likelihood).parameters(likelihood)  # Equinox takes 0.1 ms to bind a method


def layout_of(likelihood: Likelihood) -> Layout:
    dispersions = sum(value.size for value in _dispersion_at_zero(likelihood).values())
    return Layout(math.prod(likelihood.output_shape), dispersions)


def has_noise(likelihood: Likelihood) -> bool:
    return "log_scale" in _dispersion_at_zero(likelihood)


def has_normal_noise(likelihood: Likelihood) -> bool:
    """Of an unknown size."""
    return likelihood.is_normal and has_noise(likelihood)


def dispersion_by_name(likelihood: Likelihood, flat: Any) -> Dispersion:
    """From the last axis."""
    by_name, start = {}, 0
    for name, like in sorted(_dispersion_at_zero(likelihood).items()):
        by_name[name] = flat[..., start : start + like.size].reshape((*flat.shape[:-1], *like.shape))
        start += like.size
    return by_name


def flat_dispersion(dispersion: Dispersion, batch_size: int) -> np.ndarray:
    """The inverse of `dispersion_by_name`, on the host and for one leading axis."""
    columns = [np.reshape(dispersion[name], (batch_size, -1)) for name in sorted(dispersion)]
    return np.hstack([np.zeros((batch_size, 0)), *columns])


def linear_like(likelihood: Likelihood, num_inputs: int) -> dict[str, np.ndarray]:
    """`Linear.init`, without JAX."""
    shape = likelihood.output_shape
    return {"bias": np.zeros(shape), **_dispersion_at_zero(likelihood), "weight": np.zeros((num_inputs, *shape))}


def coefficient_indices(likelihood: Likelihood, size: int) -> np.ndarray:
    """Where θ has the coefficients of [1, x], as [coefficients, outputs]."""
    return layout_of(likelihood).coefficient_indices(size)
