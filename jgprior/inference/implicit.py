"""The derivatives of what is defined by a posterior's energy U(θ, φ), in anything φ that it holds.

    the mode                 dθ̂ = −H⁻¹·d∇U,        d ln ρ(θ̂) = −dU                   H is the Hessian in θ
    Laplace's evidence       −dU − ½·tr(H⁻¹·dH)                                       dH follows the mode too
    the ELBO                 −E_q dU
    ln ∫ exp(−U)             −E_ρ dU
    an average under ρ       weigh each draw by exp(−U), and differentiate the weights

None depends on the start, or on the steps that were taken. See Blondel et al. (2022), Efficient and modular implicit
differentiation; and Giordano, Broderick and Jordan (2018), Covariances, robustness, and variational Bayes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jgprior._core.derivatives import Perturbed, only_if
from jgprior._core.gaussian import Gaussian
from jgprior._core.types import Key, Scalar, Vector
from jgprior.inference import curvature
from jgprior.inference.curvature import Function, Matrix, Spectrum
from jgprior.inference.quasi_newton import conjugate_gradients

Flag = Bool[Array, ""]
Product = Callable[[Vector], Vector]

_MAX_SOLVE_STEPS = 10_000
_PROBE_STEPS = 20
_DRAWS_AT_ONCE = 64
_ELBO_DRAWS = 512


def _is_smooth(f: Function, z: Vector, value: Scalar, gradient: Vector, product: Product) -> Flag:
    """At a kink the gradient is not zero, and a step that should cancel it turns it round instead."""
    along = gradient @ product(gradient)
    step = -gradient * jnp.where(along > 0, gradient @ gradient / jnp.where(along > 0, along, 1), 0)
    before, after = gradient @ step, jax.grad(f)(z + step) @ step
    return jnp.abs(after) <= jnp.abs(before) / 2 + curvature.resolution(1 + jnp.abs(value))


def _iterative_solve(product: Product, vector: Vector) -> Vector:
    """H⁻¹v; or NaN, unless H curves upward in every direction tried and the residual vanishes."""
    size = jnp.abs(vector).max()
    tolerance = 1e-8 if vector.dtype == jnp.float64 else 1e-4
    solve = conjugate_gradients(product, -vector / jnp.where(size > 0, size, 1), _MAX_SOLVE_STEPS, tolerance=tolerance)
    return jnp.where(solve.converged & solve.is_convex, size * solve.solution, jnp.nan)


def _move_of_mode(energy: Perturbed, z: Vector, is_convex: bool) -> tuple[Vector, Scalar, Flag]:
    """dθ̂, dU, and whether this is a smooth, strict minimum."""
    f = lambda z: energy(z)
    value_change, gradient_change = energy.change(lambda f: jax.value_and_grad(f)(z))
    (value, gradient), linear = jax.linearize(jax.value_and_grad(f), z)
    product = lambda direction: linear(direction)[1]
    if len(z) <= curvature.MAX_FOR_NEWTON:
        spectrum = Spectrum.of(jax.lax.stop_gradient(curvature.quadratic_model(f, z)[2]))
        root, is_strict = spectrum.inverse_root(), spectrum.is_positive_definite
        solve = lambda _, vector: root @ (vector @ root)
    else:
        solve, is_strict = _iterative_solve, jnp.asarray(True)
        if not is_convex:  # the way down from a saddle may be one that the solve never tries
            probe = jax.random.normal(jax.random.key(0), z.shape, z.dtype)
            is_strict = conjugate_gradients(product, probe, _PROBE_STEPS).is_convex
    move = jax.lax.custom_linear_solve(product, -gradient_change, solve, symmetric=True)
    return move, value_change, is_strict & _is_smooth(f, z, value, gradient, product)


def mode(energy: Perturbed, result: tuple[Vector, Scalar], converged: Flag, is_convex: bool) -> tuple[Vector, Scalar]:
    """Of the mode, and of the log density there."""
    move, value_change, exists = _move_of_mode(energy, result[0], is_convex)
    return only_if(converged & exists, (move, -value_change))


def _root_change(hessian: Matrix, change: Matrix) -> Matrix:
    """Of `Spectrum.inverse_root`, S·(SHS)^(−½), by Daleckii and Krein's formula. Eigenvalues may repeat."""
    spectrum = Spectrum.of(hessian)
    scale, vectors, roots = spectrum.scale, spectrum.vectors, jnp.sqrt(spectrum.values)
    log_scale_change = -jnp.diag(change) / jnp.diag(hessian) / 2
    scaled_change = scale[:, None] * (change + hessian * (log_scale_change[:, None] + log_scale_change)) * scale
    divided_differences = -1 / (roots[:, None] * roots * (roots[:, None] + roots))
    inner_change = vectors @ (divided_differences * (vectors.T @ scaled_change @ vectors)) @ vectors.T
    return log_scale_change[:, None] * spectrum.inverse_root() + scale[:, None] * inner_change


def laplace(energy: Perturbed, result: tuple[Vector, Matrix, Scalar], is_good: Flag) -> tuple[Vector, Matrix, Scalar]:
    """Of the mean, the root of the covariance, and the evidence."""
    z, root, log_evidence = result
    f = lambda z: energy(z)
    hessian_of = lambda f, z: curvature.quadratic_model(f, z)[2]
    value_change, gradient_change = energy.change(lambda f: jax.value_and_grad(f)(z))
    move = -root @ (gradient_change @ root)
    hessian_change = energy.change(hessian_of, (z, move))
    evidence_change = -value_change - jnp.vdot(root @ root.T, hessian_change) / 2

    value, gradient, hessian = curvature.quadratic_model(f, z)
    is_smooth = _is_smooth(f, z, value, gradient, lambda direction: curvature.hessian_product(f, z, direction))
    # Waiting for the evidence keeps its LAPACK call apart from the next one; see `elimination`.
    hessian = only_if(jnp.isfinite(log_evidence), hessian)
    return only_if(is_good & is_smooth, (move, _root_change(hessian, hessian_change), evidence_change))


def diagonal_laplace(
    energies: Perturbed, result: tuple[Vector, Vector, Scalar], is_good: Flag, is_convex: bool, diagonal_of: Any
) -> tuple[Vector, Vector, Scalar]:
    """Likewise. The first of `energies(z)` is the energy, and `diagonal_of(energies, z)` is the curvature."""
    z, scale, _ = result
    move, value_change, exists = _move_of_mode(energies.first(), z, is_convex)
    relative_change = -energies.change(diagonal_of, (z, move)) * scale**2 / 2
    return only_if(is_good & exists, (move, scale * relative_change, relative_change.sum() - value_change))


def energy_changes(energy: Perturbed, points: Float[Array, "draws d"]) -> Float[Array, "draws"]:
    """dU at each point, in the memory of a few."""
    return energy.change(lambda f: jax.lax.map(jax.checkpoint(f), points, batch_size=_DRAWS_AT_ONCE))


def log_weights(energy: Perturbed, result: Vector, points: Float[Array, "draws d"]) -> Vector:
    """Of the unnormalised log weights that keep fixed draws those of the posterior."""
    return -energy_changes(energy, points)


def elbo(energy: Perturbed, result: tuple[Vector, Any, Scalar], is_optimal: Flag, key: Key) -> tuple[Any, Any, Scalar]:
    """At its optimum q may be held fixed. Its own movement is not found, so it is NaN."""
    q = Gaussian(*result[:2])
    noise = jax.random.normal(key, (_ELBO_DRAWS // 2, len(q.centre)), q.centre.dtype)
    change = -energy_changes(energy, q.colour(jnp.vstack([noise, -noise]))).mean()
    unknown = lambda like: jnp.broadcast_to(change * jnp.nan, like.shape)
    return unknown(q.centre), unknown(q.root), only_if(is_optimal, change)


def log_integral(energy: Perturbed, result: tuple[Scalar, Vector], points: Any, is_good: Flag) -> tuple[Scalar, Vector]:
    """Of ln ∫ exp(−U), and of the normalised log weights of draws from exp(−U)."""
    changes = -energy_changes(energy, points)
    mean = jnp.exp(result[1]) @ changes
    return only_if(is_good, (mean, changes - mean))
