"""The evidence of groups that wander in time, under any likelihood: Laplace's approximation.

A row's outputs are base + δ, where δ = Φ·u + f(t) is Gaussian. To second order about some δ₀, with the loss's slope g
and bend B = VᵀV there, the row is an observation of V·δ with unit noise:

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
from jaxtyping import Float

from jgprior.grouped.kalman import Filter
from jgprior.grouped.model import Outputs, Posteriors
from jgprior.grouped.rows import Rows
from jgprior.inference.elimination import Elimination, solved, times
from jgprior.inference.quadrature import normal_rule
from jgprior.models.likelihoods import Likelihood

Deviations = Float[Any, "tiles tile outputs"]

_LEAST_BEND = 1e-6
_MAX_STEPS = 100
_TOLERANCE = 1e-9
_NODES = 16
_FRACTIONS = 3.0 ** -np.arange(12)
"""Of a Newton step. Each group takes the one that leaves it the least energy."""


class Sites(NamedTuple):
    """Rows as observations with unit noise."""

    directions: Float[Any, "tiles tile outputs outputs"]
    """V."""
    inverses: Float[Any, "tiles tile outputs outputs"]
    targets: Deviations
    constants: Float[Any, "tiles tile"]


class _Solution(NamedTuple):
    """Of the Gaussian model."""

    filter: Filter
    mode: Float[Any, "groups effects"]
    factor: Elimination
    residuals: Deviations
    """Whitened."""
    log_determinant: Float[Any, "groups"]

    def moved(self, sites: Sites) -> tuple[Deviations, Deviations]:
        """δ, and its prior's precision times it."""
        weights = self.filter.weigh(self.residuals[..., None])[..., 0]
        return times(sites.inverses, sites.targets - weights), times(sites.directions.mT, weights)


class Problem(NamedTuple):
    likelihood: Likelihood
    outputs: Outputs
    rows: Rows

    @property
    def _own(self) -> dict[str, Any]:
        own = {name: value[:, None] for name, value in self.rows.spread(self.outputs.own).items()}
        return own if self.outputs.log_noise is None else own | {"log_scale": own["log_scale"] + self.outputs.log_noise}

    def _losses(self, deviations: Deviations) -> Float[Any, "tiles tile"]:
        rows, is_real = self.rows, self.rows.weights[..., None] > 0
        outputs = jnp.where(is_real, self.outputs.base + deviations, 0)
        outputs = outputs.reshape(*rows.y.shape, *self.likelihood.output_shape)
        return rows.weights * self.likelihood.loss(self._own, outputs, rows.y, rows.column)

    def _slopes(self, deviations: Deviations) -> Deviations:
        return jax.grad(lambda deviations: self._losses(deviations).sum())(deviations)

    def _bends(self, deviations: Deviations) -> Any:
        along = lambda unit: jax.jvp(self._slopes, (deviations,), (jnp.broadcast_to(unit, deviations.shape),))[1]
        return jax.vmap(along, out_axes=-1)(np.eye(deviations.shape[-1], dtype=deviations.dtype))

    def _steady_bends(self, deviations: Deviations) -> Any:
        """Those of the posterior's Gaussian. They must be positive, and smooth in the parameters."""
        steady = self.likelihood.steady_bend(self._own)
        return self._bends(deviations) if steady is None else (self.rows.weights * steady)[..., None, None]

    def _sites(self, deviations: Deviations, bends: Any, added_slopes: Any = 0.0) -> Sites:
        bends = jnp.abs(bends) if bends.shape[-1] == 1 else bends
        bends = bends + _LEAST_BEND * np.eye(bends.shape[-1], dtype=bends.dtype)
        inverses = Elimination.of(bends).root * (self.rows.weights > 0)[..., None, None]
        directions = jnp.sum(inverses[..., None] * bends[..., None, :], axis=-3)
        pulls = times(inverses.mT, self._slopes(deviations) + added_slopes)
        constants = jnp.sum(pulls**2, axis=-1) / 2 - self._losses(deviations)
        return Sites(directions, inverses, times(directions, deviations) - pulls, constants)

    def _solved(self, sites: Sites) -> _Solution:
        assert self.outputs.wander is not None
        rows, kalman = self.rows, Filter.of(self.outputs.wander, sites.directions, self.rows)
        observed = jnp.sum(sites.directions[..., None] * self.outputs.loadings[:, :, None], axis=3)
        whitened = kalman.whiten(jnp.concatenate([observed, sites.targets[..., None]], axis=-1))
        loadings, targets = whitened[..., :-1], whitened[..., -1]
        gram = rows.total(jnp.sum(loadings[..., None] * loadings[..., None, :], axis=(1, 2)))
        pull = rows.total(jnp.sum(loadings * targets[..., None], axis=(1, 2)))
        mode, factor = solved(gram + np.eye(gram.shape[-1], dtype=gram.dtype), pull)
        residuals = targets - times(loadings, rows.spread(mode)[:, None])
        return _Solution(kalman, mode, factor, residuals, factor.log_determinant + rows.total(kalman.log_determinants))

    def _energy(self, deviations: Deviations, pulls: Deviations) -> Float[Any, "groups"]:
        return self.rows.total(self._losses(deviations).sum(1) + jnp.sum(deviations * pulls, axis=(1, 2)) / 2)

    def _mode(self) -> tuple[Deviations, Any]:
        """And whether each group's was found."""

        def step(state: Any) -> Any:
            count, old, _ = state
            sites = self._sites(old[0], self._bends(old[0]))
            change = jnp.stack(self._solved(sites).moved(sites)) - old
            energies = jax.vmap(lambda fraction: self._energy(*(old + fraction * change)))(_FRACTIONS)
            size = self.rows.total(jnp.sum(times(sites.directions, change[0]) ** 2, axis=(1, 2)))
            # Near the mode the energies differ only by rounding, so there the whole step is trusted.
            best = jnp.where(size < 1e-4, 0, jnp.argmin(jnp.where(jnp.isnan(energies), jnp.inf, energies), axis=0))
            fractions = jnp.asarray(_FRACTIONS, old.dtype)[best]
            return count + 1, old + self.rows.spread(fractions)[:, None, None] * change, size

        is_open = lambda state: (state[0] < _MAX_STEPS) & jnp.any(state[2] > _TOLERANCE)
        zeros = jnp.zeros((2, *self.outputs.base.shape), self.outputs.base.dtype)
        _, (deviations, _), sizes = jax.lax.while_loop(is_open, step, (0, zeros, jnp.full_like(self.rows.counts, 1)))
        return deviations, sizes <= _TOLERANCE

    def _correction(self, mode: Deviations, bends: Any) -> Float[Any, "groups"]:
        log_determinant = lambda bends: self._solved(self._sites(mode, bends)).log_determinant.sum()
        halves = jax.grad(log_determinant)(bends) / 2
        covariances = halves + halves.mT + _LEAST_BEND * np.eye(mode.shape[-1], dtype=mode.dtype)
        roots = jnp.sum(covariances[..., None] * Elimination.of(covariances).root[..., None, :, :], axis=-2)
        losses, slopes = self._losses(mode), self._slopes(mode)

        def log_ratio(node: Any) -> Any:
            move = times(roots, node)
            return losses + jnp.sum((slopes + times(bends, move) / 2) * move, axis=-1) - self._losses(mode + move)

        nodes, log_weights = normal_rule(_NODES, mode.shape[-1])
        ratios = jax.vmap(log_ratio, out_axes=-1)(nodes.astype(mode.dtype))
        return self.rows.total(jax.nn.logsumexp(ratios + log_weights.astype(mode.dtype), axis=-1).sum(1))

    def posteriors(self) -> Posteriors:
        """The rows say nothing of a group's own level of noise, so any such effect keeps its prior."""
        fixed, rows = jax.lax.stop_gradient(self), self.rows
        mode, converged = fixed._mode()
        sites = self._sites(mode, fixed._bends(mode))
        mode = self._solved(sites).moved(sites)[0]
        bends = self._steady_bends(mode)
        sites = self._sites(mode, bends)
        solution = self._solved(sites)
        misfit = rows.total(jnp.sum(solution.residuals**2, axis=(1, 2))) + jnp.sum(solution.mode**2, axis=-1)
        log_evidence = rows.total(sites.constants.sum(1)) - (misfit + solution.log_determinant) / 2
        if self.likelihood.levels_off:
            log_evidence += self._correction(mode, bends)
        effects, root = solution.mode, solution.factor.root
        if self.outputs.levels is not None:
            effects, root = (
                jnp.pad(effects, ((0, 0), (0, 1))),
                jnp.pad(root, ((0, 0), (0, 1), (0, 1))).at[:, -1, -1].set(1),
            )
        design = solution.filter.whiten(observed_design(sites.directions, rows.x))
        design = design.reshape(len(design), -1, design.shape[-1])
        groups = Posteriors.of_one_level(log_evidence, effects, root)
        return groups._replace(converged=converged, design=design, bends=jnp.ones((*design.shape[:2], 1, 1)))

    def sites_for_the_mean(self) -> tuple[Sites, Any]:
        """Sites whose Gaussian has the posterior's mean rather than its mode; and whether each mode was found.

        To first order, the skew adds the slope of ½·ln det to each row's own.
        """
        mode, converged = self._mode()
        half_log_determinant = lambda at: (
            self._solved(self._sites(at, self._steady_bends(at))).log_determinant.sum() / 2
        )
        return self._sites(mode, self._steady_bends(mode), jax.grad(half_log_determinant)(mode)), converged


def observed_design(directions: Any, x: Any) -> Float[Any, "... outputs coefficients"]:
    """What the sites see of the flattened coefficients of x. It works in NumPy or in JAX."""
    return (x[..., None, :, None] * directions[..., None, :]).reshape(*directions.shape[:-1], -1)
