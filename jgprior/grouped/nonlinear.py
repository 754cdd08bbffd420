"""The evidence of groups under any smooth energy E(ψ, u), and its gradient in the parameters ψ.

    ln evidence = ln Σₖ weightₖ·exp(‖zₖ‖²/2 − E(ψ, û + R·zₖ)) − ½·ln det H

û is the mode in u, H the true Hessian there, RRᵀ = H⁻¹, and zₖ the nodes of a rule; one node at zero is Laplace's. Let
⟨·⟩ average over the nodes by their terms. Since dR = −R·Φ(RᵀdH·R), as in `inference.elimination`, the slope in H is
M = R·(Φ(Rᵀ⟨∇E·zᵀ⟩) − I/2)·Rᵀ. With T = tr(M·H), and dû = −H⁻¹·d∇E,

    gradient = −⟨∂E/∂ψ⟩ + ∂T/∂ψ − δᵀ·∂∇E/∂ψ,        δ = H⁻¹·(∂T/∂u − ⟨∇E⟩).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped.laplace import Nodes
from jgprior.inference.elimination import Elimination, times
from jgprior.inference.newton import NewtonState, newton

Energy = Callable[[Any, Any, Any], Any]
"""Of one group: from its ψ, its u and its rows."""

_MAX_STEPS = 200
_TOLERANCE, _TRUSTED_DECREMENT = 1e-13, 1e-3


class Integrals(NamedTuple):
    log_evidence: Float[Any, "groups"]
    gradient: Float[Any, "groups parameters"]
    mode: Float[Any, "groups effects"]
    root: Float[Any, "groups effects effects"]
    converged: Bool[Any, "groups"]
    """The search ended at a minimum."""


def _product(left: Any, right: Any) -> Any:
    return jnp.sum(left[..., None] * right[..., None, :, :], axis=-2)


def integrals(
    energy: Energy, parameters: Any, rows: Any, start: Float[Any, "groups effects"], nodes: Nodes, least_pivot: float
) -> Integrals:
    """Every array has a leading axis of groups. A pivot of H counts as at least `least_pivot`."""
    energy, (num_groups, size) = jax.jit(energy, inline=True), start.shape  # so that it is traced once

    def to_second_order(parameters: Any, u: Any, rows: Any) -> Any:
        def slope(u: Any) -> Any:
            value, gradient = jax.value_and_grad(energy, 1)(parameters, u, rows)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(u)
        return value, gradient, hessian

    second_order = jax.jit(jax.vmap(to_second_order), inline=True)

    def model(u: Any) -> Any:
        value, gradient, hessian = second_order(parameters, u, rows)
        return value, gradient, Elimination.of(hessian, least_pivot)

    zeros = jnp.zeros(num_groups, start.dtype)
    first = NewtonState.at(start, Elimination(jnp.zeros((num_groups, size, size), start.dtype), zeros, zeros))
    values = lambda u: jax.vmap(energy)(parameters, u, rows)
    last = newton(values, first, _MAX_STEPS, model, tolerance=_TOLERANCE, trusted=_TRUSTED_DECREMENT)
    mode, factor, least = last.z, last.factor, last.value

    def add(index: Any, sums: Any) -> Any:
        block, place = jnp.divmod(index, nodes.z.shape[1])
        z = nodes.z[block, place] * nodes.signs
        value, slopes = jax.vmap(jax.value_and_grad(energy, (0, 1)))(parameters, mode + times(factor.root, z), rows)
        term = jnp.exp(nodes.log_weights[block, place] + least - value)
        parts = jnp.hstack(
            [jnp.ones((num_groups, 1)), *slopes, (slopes[1][..., None] * z[:, None]).reshape(num_groups, -1)]
        )
        # Where the model is undefined, or overflows, the integrand is zero.
        return sums + jnp.where(jnp.isfinite(term * parts.sum(1))[:, None], term[:, None] * parts, 0)

    widths = np.cumsum([1, parameters.shape[1], size])
    count = jnp.maximum(nodes.count * nodes.z.shape[1], 1)
    sums = jax.lax.fori_loop(0, count, add, jnp.zeros((num_groups, widths[-1] + size**2)))
    _, in_parameters, in_mode, in_root = jnp.split(sums / sums[:, :1], widths, axis=1)

    upper = np.triu(np.ones((size, size))) - np.eye(size) / 2
    whitened = _product(factor.root.mT, in_root.reshape(num_groups, size, size)) * upper - np.eye(size) / 2
    in_hessian = _product(factor.root, _product(whitened, factor.root.mT))
    _, pull_back = jax.vjp(lambda parameters, u: second_order(parameters, u, rows)[2], parameters, mode)
    through_parameters, through_mode = pull_back(in_hessian)
    shift = factor.solve(through_mode - in_mode)
    moved = jax.jvp(lambda u: jax.vmap(jax.grad(energy))(parameters, u, rows), (mode,), (shift,))[1]

    log_evidence = jnp.log(sums[:, 0]) - least - factor.log_determinant / 2
    converged = last.converged & (factor.least_pivot > 0)
    return Integrals(log_evidence, through_parameters - in_parameters - moved, mode, factor.root, converged)
