"""Kalman's filter and smoother for the groups' processes in time, at a cost linear in the rows.

For each output, the state s is the rough process, the smooth one and its scaled slope; it has the covariance I. Over a
gap it moves as s ← A·s + noise. Each step observes c = hᵀs + N(0, 1), and a row of several outputs is several steps.
With D the covariance that earlier steps explain, and m the state's mean given them,

    gain k = (I − D)·h,    variance v = 1 + hᵀk,    innovation e = c − hᵀm,    m ← m + k·e/v,    D ← D + k·kᵀ/v

The map c ↦ e/√v is linear. It whitens the observations, and Σ ln v is ln det of their covariance. The smoother is that
of Durbin and Koopman, Time Series Analysis by State Space Methods.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped.model.rows import Rows, by_tile
from jgprior.models.process import Process
from jgprior.models.table import or_zero

Columns = Float[Any, "tiles tile outputs columns"]


class Kernel(NamedTuple):
    """The process at some rows, which are in the order of time within each group."""

    times: Float[Any, "tiles tile"]
    log_amplitudes: Float[Any, "tiles tile 2"]
    log_lengths: Float[Any, "tiles 2"]

    @classmethod
    def of(cls, processes: Process, rows: Rows) -> "Kernel":
        """`processes` has one for each group."""
        log_amplitudes, log_lengths = by_tile(rows, processes)
        log_amplitudes = jnp.broadcast_to(log_amplitudes[:, None], (*rows.y.shape, 2))
        return cls(rows.time, log_amplitudes + or_zero(rows.log_amplitudes), log_lengths)


def _scan(step: Any, first: Any, inputs: Any, *, reverse: bool = False) -> Any:
    """Its gradient works each step out again, which is quicker to run and to compile than storing its terms."""
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), first, inputs, reverse=reverse)


def _product(left: Any, right: Any) -> Any:
    """Of matrices whose last axis is the batch axis."""
    return jnp.sum(left[:, :, None] * right[None], axis=1)


def _between(transition: Any, symmetric: Any) -> Any:
    return _product(transition, _product(transition, symmetric).swapaxes(0, 1))


def _over_gaps(kernel: Kernel, rows: Rows) -> Float[Any, "tiles tile 3 3"]:
    """A, into each row, for one output. It is zero where a group begins."""
    times, (num_tiles, tile) = kernel.times, kernel.times.shape
    gaps = jnp.abs(times - jnp.roll(times.ravel(), 1).reshape(times.shape))
    goes_on = np.zeros(num_tiles, bool) if rows.group is None else jnp.diff(rows.group, prepend=-1) == 0
    goes_on = goes_on[:, None] | (np.arange(tile) > 0)
    rough = jnp.exp(-gaps * jnp.exp(-kernel.log_lengths[:, :1]))
    reach = math.sqrt(3) * gaps * jnp.exp(-kernel.log_lengths[:, 1:])
    decay, zero = jnp.exp(-reach), jnp.zeros_like(reach)
    entries = [rough, zero, zero, zero, decay * (1 + reach), decay * reach, zero, -decay * reach, decay * (1 - reach)]
    return jnp.stack(entries, axis=-1).reshape(num_tiles, tile, 3, 3) * goes_on[..., None, None]


def _transitions(kernel: Kernel, rows: Rows, num_outputs: int) -> Float[Any, "tiles tile outputs states states"]:
    """A, into each step."""
    of_one = _over_gaps(kernel, rows)[:, :, None]
    if num_outputs == 1:
        return of_one
    is_new_row = (np.arange(num_outputs) == 0)[:, None, None]
    return jnp.where(is_new_row, jnp.kron(jnp.eye(num_outputs), of_one), jnp.eye(3 * num_outputs))


def simulated(kernel: Kernel, rows: Rows, normals: Float[Any, "tiles tile 3 outputs columns"]) -> Columns:
    """Draws of the process before any row is seen. The noise over a gap has the covariance I − A·Aᵀ."""
    transitions = _over_gaps(kernel, rows).reshape(-1, 3, 3)
    noise, flat = np.eye(3) - transitions @ transitions.mT, normals.reshape(len(transitions), 3, -1)
    root = lambda variance: jnp.sqrt(jnp.maximum(variance, 1e-30))[:, None]
    # The slope's is factored first: over a short gap, the value's variance is lost to rounding.
    slope = root(noise[:, 2, 2])
    shared = jnp.where(slope > 1e-7, noise[:, 1, 2, None] / slope, 0)
    value = root(noise[:, 1, 1] - shared[:, 0] ** 2) * flat[:, 1] + shared * flat[:, 2]
    shocks = jnp.stack([root(noise[:, 0, 0]) * flat[:, 0], value, slope * flat[:, 2]], axis=1)

    def step(state: Any, inputs: Any) -> Any:
        transition, shock = inputs
        state = transition @ state + shock
        return state, state

    states = jax.lax.scan(step, jnp.zeros_like(shocks[0]), (transitions, shocks))[1].reshape(normals.shape)
    return jnp.sum(jnp.exp(kernel.log_amplitudes)[..., None, None] * states[:, :, :2], axis=2)


def _loadings(kernel: Kernel, directions: Any) -> Float[Any, "tiles tile outputs states"]:
    amplitudes = jnp.pad(jnp.exp(kernel.log_amplitudes), ((0, 0), (0, 0), (0, 1)))
    return (directions[..., None] * amplitudes[:, :, None, None]).reshape(*directions.shape[:3], -1)


class _Layout(NamedTuple):
    """Groups that are one tile each run side by side, as a batch. Otherwise all the rows are one series."""

    shape: tuple[int, ...]
    batch_size: int

    def by_step(self, by_row: Any) -> Any:
        return jnp.moveaxis(by_row.reshape(self.batch_size, -1, *by_row.shape[3:]), 0, -1)

    def by_row(self, by_step: Any) -> Any:
        return jnp.moveaxis(by_step, -1, 0).reshape(*self.shape, *by_step.shape[1:-1])


@dataclasses.dataclass(frozen=True)
class Filter:
    """All that does not depend on the observed values."""

    kernel: Kernel
    layout: _Layout
    transitions: Float[Any, "steps states states batch"]
    loadings: Float[Any, "steps states batch"]
    gains: Float[Any, "steps states batch"]
    variances: Float[Any, "steps batch"]
    explained: Float[Any, "steps states states batch"]

    @classmethod
    def of(cls, kernel: Kernel, directions: Float[Any, "tiles tile outputs outputs"], rows: Rows) -> "Filter":
        """Each row observes `directions` times its outputs, with unit noise. Zeros observe nothing."""
        layout = _Layout(directions.shape[:3], len(directions) if rows.group is None else 1)
        transitions = layout.by_step(_transitions(kernel, rows, directions.shape[-1]))
        loadings = layout.by_step(_loadings(kernel, directions))

        def step(explained: Any, inputs: Any) -> Any:
            transition, loading = inputs
            explained = _between(transition, explained)
            gain = loading - jnp.sum(explained * loading, axis=1)
            variance = 1 + jnp.sum(loading * gain, axis=0)
            return explained + gain[:, None] * gain / variance, (gain, variance, explained)

        by_step = _scan(step, jnp.zeros_like(transitions[0]), (transitions, loadings))[1]
        return cls(kernel, layout, transitions, loadings, *by_step)

    @property
    def log_determinants(self) -> Float[Any, "tiles"]:
        return self.layout.by_row(jnp.log(self.variances)).sum((1, 2))

    def _forward(self, columns: Columns) -> tuple[Any, Any]:
        """e and m."""

        def step(mean: Any, inputs: Any) -> Any:
            transition, loading, gain, observed = inputs
            mean = _product(transition, mean)
            innovation = observed - jnp.sum(loading[:, None] * mean, axis=0)
            return mean + gain[:, None] * innovation, (innovation, mean)

        observed = self.layout.by_step(columns)
        first = jnp.zeros((self.gains.shape[1], *observed.shape[1:]), observed.dtype)
        inputs = self.transitions, self.loadings, self.gains / self.variances[:, None], observed
        return _scan(step, first, inputs)[1]

    def _backward(self, innovations: Any) -> tuple[Any, Any]:
        """The observations times their inverse covariance, and the score r of this step and later ones in the state."""

        def step(score: Any, inputs: Any) -> Any:
            transition, loading, gain, variance, innovation = inputs
            weight = (innovation - jnp.sum(gain[:, None] * score, axis=0)) / variance
            score = score + loading[:, None] * weight
            return _product(transition.swapaxes(0, 1), score), (weight, score)

        last = jnp.zeros((self.gains.shape[1], *innovations.shape[1:]), innovations.dtype)
        inputs = self.transitions, self.loadings, self.gains, self.variances, innovations
        return _scan(step, last, inputs, reverse=True)[1]

    def _score_covariances(self) -> Any:
        """N, the covariance of r."""

        def step(covariance: Any, inputs: Any) -> Any:
            transition, loading, gain, variance = inputs
            kept = np.eye(len(gain))[..., None] - loading[:, None] * gain / variance
            covariance = _between(kept, covariance) + loading[:, None] * loading / variance
            return _between(transition.swapaxes(0, 1), covariance), covariance

        inputs = self.transitions, self.loadings, self.gains, self.variances
        return _scan(step, jnp.zeros_like(self.explained[0]), inputs, reverse=True)[1]

    def whiten(self, columns: Columns) -> Columns:
        return self.layout.by_row(self._forward(columns)[0] * jax.lax.rsqrt(self.variances)[:, None])

    def weigh(self, whitened: Columns) -> Columns:
        """The transpose of `whiten`. After it, that makes the inverse of the observations' covariance."""
        return self.layout.by_row(self._backward(self.layout.by_step(whitened) * jnp.sqrt(self.variances)[:, None])[0])

    def smooth(self, columns: Columns) -> tuple[Columns, Float[Any, "tiles tile outputs"]]:
        """The process at every row, given all its group's observations: the mean for each column, and the variance."""
        identity = jnp.broadcast_to(np.eye(self.layout.shape[-1]), (*self.layout.shape, self.layout.shape[-1]))
        loadings = self.layout.by_step(_loadings(self.kernel, identity))
        reach = loadings - jnp.sum(self.explained * loadings[:, None], axis=2)
        innovations, predicted = self._forward(columns)
        scores = self._backward(innovations)[1]
        means = jnp.sum(loadings[:, :, None] * predicted + reach[:, :, None] * scores, axis=1)
        later = jnp.sum(self._score_covariances() * reach[:, None], axis=2)
        return self.layout.by_row(means), self.layout.by_row(jnp.sum(reach * (loadings - later), axis=1))
