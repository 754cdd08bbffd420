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

from jgprior.grouped.model import Outputs, Posteriors
from jgprior.grouped.rows import Rows
from jgprior.inference.elimination import Elimination, times
from jgprior.inference.newton import NewtonState, newton
from jgprior.inference.quadrature import normal_rule
from jgprior.models.likelihoods import Likelihood

_MAX_STEPS = 100
_TRUSTED_DECREMENT = 1e-3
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
    """Every group's E(u). A row's arguments are its outputs and then, if the noise varies, its `log_scale`."""

    likelihood: Likelihood
    base: Float[Any, "tiles tile arguments"]
    loadings: Float[Any, "tiles tile arguments effects"]
    own: dict[str, Any]
    """By tile: the parameters that are not among the arguments."""
    rows: Rows

    @classmethod
    def of(cls, likelihood: Likelihood, outputs: Outputs, rows: Rows) -> "Energy":
        base, loadings, own = outputs.base, outputs.loadings, dict(rows.spread(outputs.own))
        if outputs.levels is not None:
            log_scale = own.pop("log_scale")[:, None] + (0 if outputs.log_noise is None else outputs.log_noise)
            base = jnp.concatenate([base, jnp.broadcast_to(log_scale, base.shape[:2])[..., None]], axis=-1)
            loadings = jnp.pad(loadings, ((0, 0), (0, 0), (0, 1), (0, 1)))
            corner = np.zeros(loadings.shape[2:], loadings.dtype)
            corner[-1, -1] = 1
            loadings += rows.spread(outputs.levels.spread)[:, None, None, None] * corner
        return cls(likelihood, base, loadings, own, rows)

    def arguments(self, effects: Any) -> Any:
        return self.base + jnp.sum(self.loadings * self.rows.spread(effects)[:, None, None], axis=-1)

    def losses(self, arguments: Any) -> Any:
        own = {name: value[:, None] for name, value in self.own.items()}
        if "log_scale" in self.likelihood.parameters() and "log_scale" not in own:
            arguments, own["log_scale"] = arguments[..., :-1], arguments[..., -1]
        outputs = arguments.reshape(*self.rows.y.shape, *self.likelihood.output_shape)
        return self.rows.weights * self.likelihood.loss(own, outputs, self.rows.y, self.rows.column)

    def __call__(self, effects: Any) -> Any:
        return self.rows.total(self.losses(self.arguments(effects)).sum(1)) + jnp.sum(effects**2, axis=-1) / 2

    def _slopes(self, arguments: Any) -> Any:
        return jax.grad(lambda arguments: self.losses(arguments).sum())(arguments)

    def bends(self, effects: Any) -> Float[Any, "tiles tile arguments arguments"]:
        """Each row's weighted second derivatives in its arguments."""
        arguments = self.arguments(effects)
        along = lambda unit: jax.jvp(self._slopes, (arguments,), (jnp.broadcast_to(unit, arguments.shape),))[1]
        units = np.eye(arguments.shape[-1], dtype=arguments.dtype)
        return along(units[0])[..., None] if len(units) == 1 else jax.vmap(along, out_axes=-1)(units)

    def gradient(self, effects: Any) -> Any:
        slopes = self._slopes(self.arguments(effects))
        return self.rows.total(jnp.sum(self.loadings * slopes[..., None], axis=(1, 2))) + effects

    def hessian(self, effects: Any) -> Any:
        bent = jnp.sum(self.bends(effects)[..., None] * self.loadings[:, :, None], axis=3)
        by_tile = jnp.sum(self.loadings[..., None] * bent[..., None, :], axis=(1, 2))
        return self.rows.total(by_tile) + np.eye(effects.shape[-1], dtype=effects.dtype)


class Modes(NamedTuple):
    effects: Float[Any, "groups effects"]
    factor: Elimination
    shortfall: Float[Any, "groups"]
    """0 where Newton's method converged, and otherwise infinite."""


@jax.custom_jvp
def _modes(energy: Energy, start: Any) -> Modes:
    def model(effects: Any) -> Any:
        return energy(effects), energy.gradient(effects), Elimination.of(energy.hessian(effects), LEAST_PIVOT)

    zeros = jnp.zeros(len(start), start.dtype)
    first = NewtonState.at(start, Elimination(jnp.zeros((*start.shape, start.shape[-1]), start.dtype), zeros, zeros))
    tolerance = 1e-13 if start.dtype == jnp.float64 else 1e-7
    last = newton(energy.__call__, first, _MAX_STEPS, model, tolerance=tolerance, trusted=_TRUSTED_DECREMENT)
    return Modes(last.z, last.factor, jnp.where(last.converged, zeros, jnp.inf))


@_modes.defjvp
def _modes_jvp(primals: Any, tangents: Any) -> Any:
    energy, change = primals[0], tangents[0]
    modes = _modes(*primals)
    pull = jax.jvp(lambda energy: energy.gradient(modes.effects), (energy,), (change,))[1]
    movement = -modes.factor.solve(pull)
    bending = jax.jvp(Energy.hessian, (energy, modes.effects), (change, movement))[1]
    return modes, Modes(movement, modes.factor.tangent(bending), jnp.zeros_like(modes.shortfall))


class _Integrand(NamedTuple):
    """What the sum over the nodes depends on: the first three by tile, and the others by group."""

    base: Any
    loadings: Any
    own: dict[str, Any]
    mode: Any
    root: Any
    least: Any
    """E(û)."""

    def excess(self, energy: Energy, z: Any) -> Any:
        """E(û + Rz) − E(û), for z with the axes [nodes, groups, effects]."""
        moved = energy._replace(base=self.base, loadings=self.loadings, own=self.own)
        return jax.vmap(moved.__call__)(self.mode + times(self.root, z)) - self.least


def _over_nodes(integrand: _Integrand, energy: Energy, nodes: Nodes, *, with_slopes: bool) -> Any:
    def add(index: Any, sums: Any) -> Any:
        z = jnp.asarray(nodes.z, integrand.mode.dtype)[index, :, None]
        terms = jnp.exp(jnp.asarray(nodes.log_weights, z.dtype)[index, :, None] - integrand.excess(energy, z))
        if not with_slopes:
            return sums[0] + terms.sum(0), None
        # Where a far node's loss overflows, its term is zero but its slope would be NaN.
        safe = jnp.where(terms[..., None] > 0, z, 0)
        slopes = jax.vjp(lambda integrand: integrand.excess(energy, safe), integrand)[1](-terms)[0]
        return sums[0] + terms.sum(0), jax.tree.map(jnp.add, sums[1], slopes)

    first = jnp.zeros_like(integrand.least), jax.tree.map(jnp.zeros_like, integrand) if with_slopes else None
    return jax.lax.fori_loop(0, nodes.count, add, first)


@jax.custom_jvp
def _node_sums(integrand: _Integrand, energy: Energy, nodes: Nodes) -> Any:
    return _over_nodes(integrand, energy, nodes, with_slopes=False)[0]


@_node_sums.defjvp
def _node_sums_jvp(primals: Any, tangents: Any) -> Any:
    """The slopes are summed inside the loop, so that memory does not grow with the nodes."""
    sums, slopes = _over_nodes(*primals, with_slopes=True)
    changes = jax.tree.map(lambda slope, change: (slope * change).reshape(len(slope), -1).sum(1), slopes, tangents[0])
    by_tile, by_group = (sum(jax.tree.leaves(part)) for part in (changes[:3], changes[3:]))
    return sums, primals[1].rows.total(by_tile) + by_group


def posteriors(likelihood: Likelihood, outputs: Outputs, rows: Rows, start: Any, nodes: Nodes | None) -> Posteriors:
    """Newton's method begins at `start`, or at zero. With no `nodes` the evidence is Laplace's."""
    energy = Energy.of(likelihood, outputs, rows)
    zeros = jnp.zeros((len(rows.counts), energy.loadings.shape[-1]), energy.base.dtype)
    modes = _modes(energy, zeros if start is None else start)
    least = energy(modes.effects)
    log_evidence = -least - modes.factor.log_determinant / 2
    if nodes is not None:
        root = modes.factor.root * jnp.asarray(nodes.signs, least.dtype)[:, None]
        integrand = _Integrand(energy.base, energy.loadings, energy.own, modes.effects, root, least)
        sums = _node_sums(integrand, jax.lax.stop_gradient(energy), nodes)
        log_evidence += jnp.log(jnp.where(nodes.count > 0, sums, 1))
    count = outputs.base.shape[-1]
    bends = jax.lax.stop_gradient(energy).bends(jax.lax.stop_gradient(modes.effects))[..., :count, :count]
    groups = Posteriors.of_one_level(log_evidence, modes.effects, modes.factor.root)
    return groups._replace(converged=modes.shortfall == 0, bends=bends)
