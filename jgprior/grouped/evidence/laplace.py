"""The evidence of groups under any likelihood: Laplace's approximation, corrected by quadrature.

    E(u) = Σ weight·loss(base + loadings·u) + ‖u‖²/2
    ln evidence = −E(û) − ½·ln det H + ln Σₖ weightₖ·exp(E(û) − E(û + R·zₖ) + ‖zₖ‖²/2)

û is the mode, H the Hessian there, RRᵀ = H⁻¹, and zₖ the nodes of a rule. The mode is found outside differentiation;
since ∇E(û) = 0, it moves by dû = −H⁻¹·d∇E. Every step has a derivative of its own, so Hessians are right too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.model.observation import Observation, Outputs, flattened
from jgprior.grouped.model.rows import Rows, by_tile, sum_by_group
from jgprior.grouped.structure import blocks
from jgprior.inference.elimination import Elimination, times
from jgprior.inference.newton import NewtonState, Step, newton
from jgprior.inference.quadrature import normal_rule
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods import Likelihood

Effects = Float[Any, "groups effects"]
MAX_STEPS = 100
TOLERANCE, TRUSTED_DECREMENT = 1e-13, 1e-3
LEAST_PIVOT = 0.05
"""H is at least I where the loss is convex. Elsewhere a flat direction must not make the evidence infinite."""
_NODES_AT_ONCE = 8


class Nodes(NamedTuple):
    """A rule in blocks. Only the first `count` are read, so a finer rule of one capacity compiles nothing."""

    z: Float[Any, "blocks block effects"]
    log_weights: Float[Any, "blocks block"]
    """With ‖z‖²/2 added."""
    count: Int[Any, ""]
    signs: Float[Any, "groups effects"] | None = None
    """Each group mirrors the nodes in its own way. A search would exploit an error that they all shared."""

    @classmethod
    def of(cls, num_nodes: int, num_effects: int, capacity: int = 0) -> "Nodes":
        nodes, log_weights = normal_rule(num_nodes, num_effects)
        count = -(-len(nodes) // _NODES_AT_ONCE)
        padding = max(count * _NODES_AT_ONCE, capacity) - len(nodes)
        log_weights = np.pad(log_weights + np.sum(nodes**2, axis=1) / 2, (0, padding), constant_values=-np.inf)
        return cls(
            np.pad(nodes, ((0, padding), (0, 0))).reshape(-1, _NODES_AT_ONCE, num_effects),
            log_weights.reshape(-1, _NODES_AT_ONCE),
            np.asarray(count if num_nodes > 1 else 0),
        )


def random_signs(num_groups: int, num_effects: int) -> Float[Any, "groups effects"]:
    return np.random.default_rng(0).choice([-1.0, 1.0], (num_groups, num_effects))


class Energy(NamedTuple):
    """Every group's E(u)."""

    observation: Observation
    base: Float[Any, "tiles tile arguments"]
    loadings: Float[Any, "tiles tile arguments effects"]

    @classmethod
    def of(cls, likelihood: Likelihood, outputs: Outputs, rows: Rows) -> "Energy":
        base, loadings = outputs.base, outputs.loadings
        sds = {} if outputs.levels is None else outputs.levels.sds
        shared = {name: value for name, value in outputs.dispersion.items() if name not in sds}
        if sds:
            centres, scales = by_tile(rows, (flattened(outputs.dispersion, sds), flattened(sds, sds)))
            count = scales.shape[1]
            base = jnp.concatenate([base, jnp.broadcast_to(centres[:, None], (*base.shape[:2], count))], axis=-1)
            corner = scales[:, None, None] * np.eye(count, dtype=scales.dtype)
            corner = jnp.pad(corner, ((0, 0), (0, 0), (loadings.shape[2], 0), (loadings.shape[3], 0)))
            loadings = jnp.pad(loadings, ((0, 0), (0, 0), (0, count), (0, count))) + corner
        return cls(Observation(likelihood, by_tile(rows, shared), rows), base, loadings)

    @property
    def rows(self) -> Rows:
        return self.observation.rows

    def arguments(self, effects: Effects) -> Float[Any, "tiles tile arguments"]:
        return self.base + blocks.predict(self.rows, self.loadings, effects)

    def __call__(self, effects: Effects) -> Float[Any, "groups"]:
        losses = self.observation.losses(self.arguments(effects))
        return sum_by_group(self.rows, losses.sum(1)) + jnp.sum(effects**2, axis=-1) / 2

    def gradient(self, effects: Effects) -> Effects:
        return blocks.project(self.rows, self.loadings, self.observation.gradients(self.arguments(effects))) + effects

    def hessian(self, effects: Effects) -> Float[Any, "groups effects effects"]:
        hessians = self.observation.hessians(self.arguments(effects))
        weighted = jnp.sum(hessians[..., None] * self.loadings[:, :, None], axis=3)
        return blocks.plus_identity(blocks.gram(self.rows, self.loadings, weighted))


class Modes(NamedTuple):
    effects: Effects
    factor: Elimination
    shortfall: Float[Any, "groups"]
    """0 where Newton's method converged, and otherwise infinite."""


def newton_start(effects: Effects) -> NewtonState:
    zeros = jnp.zeros(len(effects), effects.dtype)
    roots = jnp.zeros((*effects.shape, effects.shape[-1]), effects.dtype)
    return NewtonState.at(effects, Elimination(roots, zeros, zeros))


@jax.custom_jvp
def _modes(energy: Energy, start: Any) -> Modes:
    def model(effects: Any) -> Step:
        factor = Elimination.of(energy.hessian(effects), LEAST_PIVOT)
        return Step.of(effects, energy(effects), energy.gradient(effects), factor)

    tolerance = TOLERANCE if start.dtype == jnp.float64 else 1e-7
    last = newton(
        energy.__call__, newton_start(start), MAX_STEPS, model, tolerance=tolerance, trusted=TRUSTED_DECREMENT
    )
    return Modes(last.z, last.factor, jnp.where(last.converged, jnp.zeros_like(last.value), jnp.inf))


@_modes.defjvp
def _modes_jvp(primals: Any, tangents: Any) -> tuple[Modes, Modes]:
    energy, change = primals[0], tangents[0]
    modes = _modes(*primals)
    gradient_change = jax.jvp(lambda energy: energy.gradient(modes.effects), (energy,), (change,))[1]
    movement = -modes.factor.solve(gradient_change)
    hessian_change = jax.jvp(Energy.hessian, (energy, modes.effects), (change, movement))[1]
    return modes, Modes(movement, modes.factor.tangent(hessian_change), jnp.zeros_like(modes.shortfall))


class _Integrand(NamedTuple):
    """What the sum over the nodes depends on: the first four by tile, and the others by group."""

    base: Float[Any, "tiles tile arguments"]
    loadings: Float[Any, "tiles tile arguments effects"]
    dispersion: Dispersion
    log_noise: Float[Any, "tiles tile"] | None
    mode: Effects
    root: Float[Any, "groups effects effects"]
    least: Float[Any, "groups"]
    """E(û)."""

    def excess(self, energy: Energy, z: Any) -> Float[Any, "nodes groups"]:
        """E(û + Rz) − E(û), for z with the axes [nodes, groups, effects]."""
        rows = energy.rows._replace(log_noise=self.log_noise)
        moved = Energy(Observation(energy.observation.likelihood, self.dispersion, rows), self.base, self.loadings)
        return jax.vmap(moved.__call__)(self.mode + times(self.root, z)) - self.least


def _over_nodes(integrand: _Integrand, energy: Energy, nodes: Nodes, *, with_gradient: bool) -> Any:
    def add(index: Any, sums: Any) -> Any:
        z = jnp.asarray(nodes.z, integrand.mode.dtype)[index, :, None]
        terms = jnp.exp(jnp.asarray(nodes.log_weights, z.dtype)[index, :, None] - integrand.excess(energy, z))
        if not with_gradient:
            return sums[0] + terms.sum(0), None
        # Where a far node's loss overflows, its term is zero but its gradient would be NaN.
        safe = jnp.where(terms[..., None] > 0, z, 0)
        gradient = jax.vjp(lambda integrand: integrand.excess(energy, safe), integrand)[1](-terms)[0]
        return sums[0] + terms.sum(0), jax.tree.map(jnp.add, sums[1], gradient)

    no_gradient = jax.tree.map(jnp.zeros_like, integrand) if with_gradient else None
    return jax.lax.fori_loop(0, nodes.count, add, (jnp.zeros_like(integrand.least), no_gradient))


@jax.custom_jvp
def _node_sums(integrand: _Integrand, energy: Energy, nodes: Nodes) -> Any:
    return _over_nodes(integrand, energy, nodes, with_gradient=False)[0]


@_node_sums.defjvp
def _node_sums_jvp(primals: Any, tangents: Any) -> Any:
    """The gradient is summed inside the loop, so that memory does not grow with the nodes."""
    sums, gradient = _over_nodes(*primals, with_gradient=True)
    changes = jax.tree.map(lambda leaf, change: (leaf * change).reshape(len(leaf), -1).sum(1), gradient, tangents[0])
    of_tiles, of_groups = sum(jax.tree.leaves(changes[:4])), sum(jax.tree.leaves(changes[4:]))
    return sums, sum_by_group(primals[1].rows, of_tiles) + of_groups


def fits(likelihood: Likelihood, outputs: Outputs, rows: Rows, start: Any, nodes: Nodes | None) -> GroupFits:
    """Newton's method begins at `start`, or at zero. With no `nodes` the evidence is Laplace's."""
    energy = Energy.of(likelihood, outputs, rows)
    zeros = jnp.zeros((len(rows.counts), energy.loadings.shape[-1]), energy.base.dtype)
    modes = _modes(energy, zeros if start is None else start)
    least = energy(modes.effects)
    log_evidence = -least - modes.factor.log_determinant / 2
    fixed = jax.lax.stop_gradient(energy)
    if nodes is not None:
        root = modes.factor.root * jnp.asarray(nodes.signs, least.dtype)[:, None]
        dispersion = energy.observation.dispersion
        integrand = _Integrand(energy.base, energy.loadings, dispersion, rows.log_noise, modes.effects, root, least)
        log_evidence += jnp.log(jnp.where(nodes.count > 0, _node_sums(integrand, fixed, nodes), 1))
    num_outputs = outputs.base.shape[-1]
    hessians = fixed.observation.hessians(fixed.arguments(jax.lax.stop_gradient(modes.effects)))
    groups = GroupFits.of_one_level(log_evidence, modes.effects, modes.factor.root)
    return groups._replace(converged=modes.shortfall == 0, hessians=hessians[..., :num_outputs, :num_outputs])
