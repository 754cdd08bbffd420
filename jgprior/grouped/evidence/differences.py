"""The evidence of groups under any smooth energy E(ψ, u), and its gradient in the parameters ψ.

    ln evidence = ln Σₖ weightₖ·exp(‖zₖ‖²/2 − E(ψ, û + R·zₖ)) − ½·ln det H

û is the mode in u, H the true Hessian there, RRᵀ = H⁻¹, and zₖ the nodes of a rule; one node at zero is Laplace's. Let
⟨·⟩ average over the nodes by their terms. Since dR = −R·Φ(RᵀdH·R), as in `inference.elimination`, the gradient in H is
M = R·(Φ(Rᵀ⟨∇E·zᵀ⟩) − I/2)·Rᵀ. With T = tr(M·H), and dû = −H⁻¹·d∇E,

    gradient = −⟨∂E/∂ψ⟩ + ∂T/∂ψ − δᵀ·∂∇E/∂ψ,        δ = H⁻¹·(∂T/∂u − ⟨∇E⟩).

Only E's first derivatives are compiled, and the others are central differences of those. That compiles in half the
time, and serves code with no higher derivatives, such as an ODE solver. It needs float64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.evidence.laplace import TOLERANCE, TRUSTED_DECREMENT, Nodes, newton_start
from jgprior.inference.elimination import Elimination, product, times
from jgprior.inference.newton import NewtonState, Step, newton

Energy = Callable[[Any, Any, Any], Any]
"""Of one group: from its ψ, its u and its rows."""

_MAX_STEPS = 200
RELATIVE_STEP = 1e-5
_STEP_IN_SDS = 0.02


class Integrals(NamedTuple):
    log_evidence: Float[Any, "groups"]
    gradient: Float[Any, "groups parameters"]
    mode: Float[Any, "groups effects"]
    root: Float[Any, "groups effects effects"]
    converged: Bool[Any, "groups"]
    """The search ended at a minimum."""


def _modes(energy: Energy, parameters: Any, rows: Any, start: Any, least_pivot: float) -> NewtonState:
    size = start.shape[1]
    directions = np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])[:, None]
    at_points = jax.vmap(jax.vmap(jax.value_and_grad(energy, 1)), (None, 0, None))

    def model(u: Any) -> Step:
        steps = RELATIVE_STEP * (jnp.abs(u) + 0.1)
        values, gradients = at_points(parameters, u + directions * steps, rows)
        hessian = (gradients[1 : size + 1] - gradients[size + 1 :]).swapaxes(0, 1) / (2 * steps[..., None])
        return Step.of(u, values[0], gradients[0], Elimination.of((hessian + hessian.mT) / 2, least_pivot))

    values = lambda u: jax.vmap(energy)(parameters, u, rows)
    return newton(values, newton_start(start), _MAX_STEPS, model, tolerance=TOLERANCE, trusted=TRUSTED_DECREMENT)


def _stencils(size: int) -> np.ndarray:
    """For ∂T with M = R·W·Rᵀ: each point's multiples of the unit vectors and of W's rows, and then its weight."""
    signs = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])  # aᵀHb is a sum over the four points ±a ± b
    units, rows = (np.kron(signs[:, [side]], np.eye(size)) for side in (0, 1))
    return np.column_stack([units, rows, signs.prod(1).repeat(size) / (4 * _STEP_IN_SDS**2)])


def integrals(
    energy: Energy, parameters: Any, rows: Any, start: Float[Any, "groups effects"], nodes: Nodes, least_pivot: float
) -> Integrals:
    """Every array has a leading axis of groups. A pivot of H counts as at least `least_pivot`."""
    energy = jax.jit(energy, inline=True)  # so that it is traced once
    num_groups, size = start.shape
    last = _modes(energy, parameters, rows, start, least_pivot)
    root, stencils = last.factor.root, _stencils(size)
    widths = np.cumsum([1, parameters.shape[1], size])
    upper = np.triu(np.ones((size, size))) - np.eye(size) / 2
    counts = jnp.array([jnp.maximum(nodes.count * nodes.z.shape[1], 1), len(stencils), 2])

    # The three sums, over the nodes, for ∂T and along δ, are one loop, so that the energy is compiled once for them.
    def sum_of(stage: Any, sums: Any) -> Any:
        _, _, in_mode, in_root = jnp.split(sums[0] / sums[0, :, :1], widths, axis=1)
        whitened = product(root.mT, in_root.reshape(num_groups, size, size)) * upper - np.eye(size) / 2
        shift = times(root.mT, sums[1, :, widths[1] : widths[2]] - in_mode)

        def add(index: Any, total: Any) -> Any:
            node = nodes.z.reshape(-1, size)[index] * nodes.signs
            stencil, sign = jnp.asarray(stencils).at[index].get(mode="clip"), 1 - 2 * index
            beside = jnp.where(stage == 1, stencil[:size] + times(whitened.mT, stencil[size:-1]), sign * shift)
            z = jnp.where(stage == 0, node, _STEP_IN_SDS * beside)
            value, gradients = jax.vmap(jax.value_and_grad(energy, (0, 1)))(parameters, last.z + times(root, z), rows)
            term = jnp.exp(nodes.log_weights.ravel()[index] + last.value - value)
            weight = jnp.where(stage == 0, term, jnp.where(stage == 1, stencil[-1], sign / (2 * _STEP_IN_SDS)))
            outer = (gradients[1][..., None] * z[:, None]).reshape(num_groups, -1)
            terms = weight[:, None] * jnp.hstack([jnp.ones((num_groups, 1)), *gradients, outer])
            # Where the model is undefined at a node, or overflows, the integrand is zero.
            return total + jnp.where((stage > 0) | jnp.isfinite(terms.sum(1, keepdims=True)), terms, 0)

        return sums.at[stage].set(jax.lax.fori_loop(0, counts[stage], add, jnp.zeros_like(sums[0])))

    sums = jax.lax.fori_loop(0, 3, sum_of, jnp.zeros((3, num_groups, widths[-1] + size**2)))
    total = sums[0, :, 0]
    over_nodes, through_hessian, through_mode = sums[..., 1 : widths[1]]
    log_evidence = jnp.log(total) - last.value - last.factor.log_determinant / 2
    gradient = through_hessian - over_nodes / total[:, None] - through_mode
    return Integrals(log_evidence, gradient, last.z, root, last.converged & (last.factor.least_pivot > 0))
