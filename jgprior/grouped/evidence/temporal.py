"""The evidence of groups with a process in time, under any likelihood: Laplace's approximation.

A row's outputs are base + δ, where δ = Φ·u + f(t) is Gaussian. To second order about some δ₀, with the loss's gradient
g and Hessian B = VᵀV there, the row is an observation of V·δ with unit noise:

    ln p(y | δ) ≈ constant − ‖target − V·δ‖²/2,        target = V·δ₀ − V⁻ᵀg

Kalman's filter solves that Gaussian model, which is one step of Newton's method. At the mode, the Gaussian model's
evidence is Laplace's. The mode is found outside differentiation; one more step from it gives its derivative.

Where a row's likelihood levels off, as a class's does, Laplace's evidence would reward a huge and short-lived process:
it takes every row that agrees with the mean for certain. So each row adds ln E[p(y | δ)/its second-order form] under
its own Gaussian, by quadrature. That is exact if the rows are independent. The covariance is ∂ ln det/∂B.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.laplace import MAX_STEPS, TRUSTED_DECREMENT
from jgprior.grouped.model.observation import Observation, Outputs, count_dispersion_effects
from jgprior.grouped.model.rows import Rows, by_tile, sum_by_group
from jgprior.grouped.structure.blocks import Ridge
from jgprior.grouped.structure.kalman import Filter, Kernel
from jgprior.inference.elimination import Elimination, product, times
from jgprior.inference.newton import NewtonState, Step, newton
from jgprior.inference.quadrature import normal_rule
from jgprior.models.likelihoods import Likelihood

Deviations = Float[Any, "tiles tile outputs"]
Hessians = Float[Any, "tiles tile outputs outputs"]
_LEAST_CURVATURE = 1e-6
_TOLERANCE = 1e-10
_NODES = 16


class PseudoObservations(NamedTuple):
    """Rows as observations with unit noise."""

    directions: Hessians
    """V."""
    inverses: Hessians
    targets: Deviations
    constants: Float[Any, "tiles tile"]


class _Gaussian(NamedTuple):
    """The solution of the Gaussian model."""

    filter: Filter
    ridge: Ridge
    log_determinant: Float[Any, "groups"]

    def mean(self, observed: PseudoObservations) -> Float[Any, "2 tiles tile outputs"]:
        """δ, and its prior's precision times it."""
        weights = self.filter.weigh(self.ridge.residuals[..., None])[..., 0]
        return jnp.stack([times(observed.inverses, observed.targets - weights), times(observed.directions.mT, weights)])


def observed_design(directions: Any, x: Any) -> Float[Any, "... outputs coefficients"]:
    """What pseudo-observations see of the flattened coefficients of x. It works in NumPy or in JAX."""
    return (x[..., None, :, None] * directions[..., None, :]).reshape(*directions.shape[:-1], -1)


class Series(NamedTuple):
    """Every group's rows, in the order of time."""

    likelihood: Likelihood
    outputs: Outputs
    rows: Rows

    @property
    def _observation(self) -> Observation:
        return Observation(self.likelihood, by_tile(self.rows, self.outputs.dispersion), self.rows)

    def _arguments(self, deviations: Deviations) -> Deviations:
        return jnp.where(self.rows.weights[..., None] > 0, self.outputs.base + deviations, 0)

    def _losses(self, deviations: Deviations) -> Float[Any, "tiles tile"]:
        return self._observation.losses(self._arguments(deviations))

    def _gradients(self, deviations: Deviations) -> Deviations:
        return self._observation.gradients(self._arguments(deviations))

    def _hessians(self, deviations: Deviations) -> Hessians:
        return self._observation.hessians(self._arguments(deviations))

    def _steady_hessians(self, deviations: Deviations) -> Hessians:
        """Those of the posterior's Gaussian. They must be positive, and smooth in the parameters."""
        steady = self.likelihood.steady_curvature(self._observation.dispersion_at(deviations))
        return self._hessians(deviations) if steady is None else (self.rows.weights * steady)[..., None, None]

    def _observed(self, deviations: Deviations, hessians: Hessians, added_gradients: Any = 0.0) -> PseudoObservations:
        size = hessians.shape[-1]
        hessians = jnp.abs(hessians) if size == 1 else hessians
        hessians += _LEAST_CURVATURE * np.eye(size, dtype=hessians.dtype)
        inverses = Elimination.of(hessians).root * (self.rows.weights > 0)[..., None, None]
        directions = product(inverses.mT, hessians)
        whitened = times(inverses.mT, self._gradients(deviations) + added_gradients)
        constants = jnp.sum(whitened**2, axis=-1) / 2 - self._losses(deviations)
        return PseudoObservations(directions, inverses, times(directions, deviations) - whitened, constants)

    def _solved(self, observed: PseudoObservations) -> _Gaussian:
        assert self.outputs.process is not None
        kalman = Filter.of(Kernel.of(self.outputs.process, self.rows), observed.directions, self.rows)
        loadings = product(observed.directions, self.outputs.loadings)
        whitened = kalman.whiten(jnp.concatenate([loadings, observed.targets[..., None]], axis=-1))
        ridge = Ridge.of(self.rows, whitened[..., :-1], whitened[..., -1])
        return _Gaussian(kalman, ridge, ridge.factor.log_determinant + sum_by_group(self.rows, kalman.log_determinants))

    def _total(self, by_output: Deviations) -> Float[Any, "groups"]:
        return sum_by_group(self.rows, by_output.sum((1, 2)))

    def _mode(self) -> tuple[Deviations, Bool[Any, "groups"]]:
        """And whether each search converged. A point holds δ and K⁻¹δ, so the prior's covariance K is never formed."""

        def energy(point: Any) -> Any:
            return self._total(self._losses(point[0])[..., None]) + self._total(point[0] * point[1]) / 2

        def model(point: Any) -> Step:
            observed = self._observed(point[0], self._hessians(point[0]))
            change = self._solved(observed).mean(observed) - point
            decrement = self._total(times(observed.directions, change[0]) ** 2 + change[0] * change[1]) / 2
            return Step(energy(point), change, decrement, ())

        base = self.outputs.base
        last = newton(
            energy,
            NewtonState.at(jnp.zeros((2, *base.shape), base.dtype), (), self.rows.counts.shape),
            MAX_STEPS,
            model,
            tolerance=_TOLERANCE if base.dtype == jnp.float64 else None,
            trusted=TRUSTED_DECREMENT,
            broadcast=lambda by_group: by_tile(self.rows, by_group)[:, None, None],
        )
        return last.z[0], last.converged

    def _correction(self, mode: Deviations, hessians: Hessians) -> Float[Any, "groups"]:
        log_determinant = lambda hessians: self._solved(self._observed(mode, hessians)).log_determinant.sum()
        halves = jax.grad(log_determinant)(hessians) / 2
        covariances = halves + halves.mT + _LEAST_CURVATURE * np.eye(mode.shape[-1], dtype=mode.dtype)
        roots = product(covariances, Elimination.of(covariances).root)
        losses, gradients = self._losses(mode), self._gradients(mode)

        def log_ratio(node: Any) -> Any:
            move = times(roots, node)
            second_order = losses + jnp.sum((gradients + times(hessians, move) / 2) * move, axis=-1)
            return second_order - self._losses(mode + move)

        nodes, log_weights = normal_rule(_NODES, mode.shape[-1])
        ratios = jax.vmap(log_ratio, out_axes=-1)(nodes.astype(mode.dtype))
        return self._total(jax.nn.logsumexp(ratios + log_weights.astype(mode.dtype), axis=-1, keepdims=True))

    def fits(self) -> GroupFits:
        """The rows say nothing of a group's dispersion here, so any such effect keeps its prior."""
        fixed = jax.lax.stop_gradient(self)
        mode, converged = fixed._mode()
        observed = self._observed(mode, fixed._hessians(mode))
        mode = self._solved(observed).mean(observed)[0]

        hessians = self._steady_hessians(mode)
        observed = self._observed(mode, hessians)
        kalman, ridge, log_determinant = self._solved(observed)
        log_evidence = self._total(observed.constants[..., None]) - (ridge.misfit + ridge.penalty + log_determinant) / 2
        if self.likelihood.levels_off:
            log_evidence += self._correction(mode, hessians)

        rank, count = ridge.mode.shape[1], count_dispersion_effects(self.likelihood, self.outputs.levels)
        effects = jnp.pad(ridge.mode, ((0, 0), (0, count)))
        root = jnp.pad(ridge.factor.root, ((0, 0), (0, count), (0, count))) + np.diag(np.arange(rank + count) >= rank)
        design = kalman.whiten(observed_design(observed.directions, self.rows.x))
        design = design.reshape(len(design), -1, design.shape[-1])
        groups = GroupFits.of_one_level(log_evidence, effects, root)
        return groups._replace(converged=converged, design=design, hessians=jnp.ones((*design.shape[:2], 1, 1)))

    def observed_at_the_mean(self) -> tuple[PseudoObservations, Bool[Any, "groups"]]:
        """Those whose Gaussian has the posterior's mean rather than its mode; and whether each search converged.

        To first order, the skew adds the gradient of ½·ln det to each row's own.
        """

        def half_log_determinant(at: Any) -> Any:
            return self._solved(self._observed(at, self._steady_hessians(at))).log_determinant.sum() / 2

        mode, converged = self._mode()
        return self._observed(mode, self._steady_hessians(mode), jax.grad(half_log_determinant)(mode)), converged
