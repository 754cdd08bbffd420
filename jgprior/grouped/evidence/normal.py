"""The evidence of groups with normal noise about a linear mean.

Divide each row by its noise. With residuals e from the population's mean, loadings Φ and n rows,

    −2·ln evidence = Q + ln det(I + ΦᵀΦ) + n·ln 2π + 2·Σ ln σᵢ,        Q = min_u ‖e − Φu‖² + ‖u‖².

If a group's noise and effects share an inverse-gamma factor with f degrees of freedom, the rows are a multivariate
Student t. If the effects take only the power `tie` of that factor, then at each level the formula above holds with a
ridge a = exp(2·(1 − tie)·level) in place of I, and Gauss–Hermite nodes integrate over the level.

A process in time is part of the noise. Kalman's filter whitens the rows, and gives that noise's determinant.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.model.observation import Outputs
from jgprior.grouped.model.rows import Rows, by_tile, sum_by_group
from jgprior.grouped.structure.blocks import Ridge
from jgprior.grouped.structure.kalman import Columns, Filter, Kernel
from jgprior.inference.elimination import solved, times
from jgprior.inference.quadrature import normal_rule
from jgprior.models.layout import Dispersion
from jgprior.models.likelihoods.base import log_rising
from jgprior.models.process import Process
from jgprior.models.table import or_zero
from jgprior.priors.populations import NoiseLevels

NUM_LEVELS = 7
_LARGE_RIDGE = 10.0
ByGroup = Float[Any, "groups"]
ByLevel = Float[Any, "groups levels"]


class Noise(NamedTuple):
    """Normal noise at the population's level, with any process in time."""

    scales: Float[Any, "tiles tile"]
    """√weight over each row's sd."""
    decorrelate: Callable[[Columns], Columns]
    log_normaliser: ByGroup
    """Half the ln determinant of 2π times its covariance."""

    @classmethod
    def of(cls, likelihood: Any, dispersion: Dispersion, process: Process | None, rows: Rows) -> "Noise":
        log_scale = likelihood.log_scale(dispersion) + jnp.zeros_like(rows.counts)
        log_normaliser = rows.counts * (log_scale + math.log(2 * math.pi) / 2) + rows.log_columns
        if rows.log_noise is not None:
            log_normaliser += sum_by_group(rows, jnp.sum(rows.weights * rows.log_noise, axis=1))
        relative = jnp.sqrt(rows.weights) * jnp.exp(-or_zero(rows.log_noise)) / rows.column
        scales = relative * jnp.exp(-by_tile(rows, log_scale))[:, None]
        if process is None:
            return cls(scales, lambda columns: columns, log_normaliser)
        kalman = Filter.of(Kernel.of(process, rows), relative[..., None, None], rows)
        return cls(scales, kalman.whiten, log_normaliser + sum_by_group(rows, kalman.log_determinants) / 2)

    def whiten(self, columns: Columns) -> Columns:
        return self.decorrelate(columns * self.scales[..., None, None])


def level_nodes(squares: ByGroup, freedom: ByGroup) -> tuple[ByLevel, ByLevel]:
    """Levels about the mode of exp(−freedom·level − squares·exp(−2·level)/2), and ln of their widths.

    It works in NumPy or in JAX.
    """
    xp = squares.__array_namespace__()
    nodes, log_weights = normal_rule(NUM_LEVELS, 1)
    sd = (2 * freedom[:, None] - 2) ** -0.5
    centre = xp.log(squares / (freedom - 1))[:, None] / 2
    log_widths = log_weights + nodes[:, 0] ** 2 / 2 + math.log(2 * math.pi) / 2
    return centre + sd * nodes[:, 0].astype(sd.dtype), xp.log(sd) + log_widths.astype(sd.dtype)


def _stirling_remainder(x: Any) -> Any:
    """ln Γ(x) − (x − ½)·ln x + x − ½·ln 2π, to 1e-5 for x ≥ 1, by its continued fraction."""
    return (1 / 12) / (x + (1 / 30) / (x + (53 / 210) / (x + (195 / 371) / (x + (22999 / 22737) / (x + 1)))))


def _log_level_prior(level: ByLevel, freedom: ByGroup) -> ByLevel:
    """exp(−2·level) is gamma with shape and rate f/2. This form keeps its digits when f is large."""
    shape = freedom[:, None] / 2
    at_zero = jnp.log(2 * shape / math.pi) / 2 - _stirling_remainder(shape)
    return at_zero - shape * (2 * level + jnp.expm1(-2 * level))


def _at_one_level(ridge: Ridge) -> GroupFits:
    log_evidence = -(ridge.misfit + ridge.penalty + ridge.factor.log_determinant) / 2
    return GroupFits.of_one_level(log_evidence, ridge.mode, ridge.factor.root)


def _over_tied_levels(ridge: Ridge, counts: ByGroup, freedom: ByGroup) -> GroupFits:
    squares = ridge.misfit + ridge.penalty
    student = (freedom + counts) / 2 * jnp.log1p(squares / freedom) - log_rising(counts / 2, freedom / 2)
    level, log_widths = level_nodes(freedom + squares, freedom + counts)
    energy = (freedom + counts)[:, None] * level + (freedom + squares)[:, None] * jnp.exp(-2 * level) / 2
    return GroupFits(
        log_evidence=-student - ridge.factor.log_determinant / 2,
        log_weights=jax.nn.log_softmax(log_widths - energy),
        level=level,
        mode=jnp.repeat(ridge.mode[:, None], NUM_LEVELS, axis=1),
        root=ridge.factor.root[:, None] * jnp.exp(level)[..., None, None],
        converged=jnp.isfinite(squares),
    )


def _over_levels(ridge: Ridge, counts: ByGroup, freedom: ByGroup, tie: ByGroup) -> GroupFits:
    num_effects = ridge.mode.shape[-1]
    # To put the nodes: effects that are not tied to the noise use up rows, and say nothing about its level.
    untied = jax.nn.sigmoid(2 - 4 * tie)
    effective_parameters = num_effects - jnp.sum(ridge.factor.root**2, axis=(-2, -1))
    rows_left = jnp.maximum(counts - untied * effective_parameters, 0)
    level, log_widths = level_nodes(freedom + ridge.misfit + (1 - untied) * ridge.penalty, freedom + rows_left)

    # Expanding Q about the first mode needs no second pass over the rows, and does not cancel.
    log_strength = 2 * (1 - tie[:, None]) * level
    strength = jnp.exp(log_strength)
    # That shift would cancel the mode under a large ridge, so there the new mode is solved for instead.
    first, is_large = ridge.mode[:, None], strength > _LARGE_RIDGE
    for_mode = times(ridge.gram, ridge.mode)[:, None] + first
    for_shift = (1 - strength)[..., None] * first
    right_side = jnp.where(is_large[..., None], for_mode, for_shift)
    diagonals = strength[..., None, None] * np.eye(num_effects, dtype=strength.dtype)
    solution, factor = solved(ridge.gram[:, None] + diagonals, right_side)
    mode = jnp.where(is_large[..., None], solution, first + solution)
    direct = (ridge.misfit + ridge.penalty)[:, None] + (strength - 1) * jnp.sum(first * mode, axis=-1)
    expanded = ridge.misfit[:, None] + strength * ridge.penalty[:, None] - jnp.sum(right_side * solution, axis=-1)
    squares = jnp.where(is_large, direct, expanded)
    log_determinant = factor.log_determinant - num_effects * log_strength

    log_likelihood = -(squares * jnp.exp(-2 * level) + log_determinant) / 2 - counts[:, None] * level
    log_joint = log_likelihood + _log_level_prior(level, freedom) + log_widths
    log_evidence = jax.nn.logsumexp(log_joint, axis=1)
    root = factor.root * jnp.exp(level)[..., None, None]
    return GroupFits(log_evidence, log_joint - log_evidence[:, None], level, mode, root, jnp.isfinite(log_evidence))


def fits(likelihood: Any, outputs: Outputs, rows: Rows) -> GroupFits:
    noise, levels = Noise.of(likelihood, outputs.dispersion, outputs.process, rows), outputs.levels
    residuals = rows.y[..., None] - outputs.base
    if outputs.process is None:
        loadings, residuals = noise.whiten(outputs.loadings), residuals * noise.scales[..., None]
        design, precisions = None, noise.scales**2
    else:  # one pass of the filter whitens both
        both = noise.whiten(jnp.concatenate([outputs.loadings, residuals[..., None]], axis=-1))
        loadings, residuals = both[..., :-1], both[..., -1]
        design, precisions = noise.whiten(rows.x[:, :, None])[:, :, 0], jnp.ones_like(noise.scales)
    ridge = Ridge.of(rows, loadings, residuals)
    if not isinstance(levels, NoiseLevels):
        groups = _at_one_level(ridge)
    elif levels.tie is None:
        groups = _over_tied_levels(ridge, rows.counts, levels.freedom)
    else:
        groups = _over_levels(ridge, rows.counts, levels.freedom, levels.tie)
    group_precision = jnp.sum(jnp.exp(groups.log_weights - 2 * groups.level), axis=1)
    hessians = (precisions * by_tile(rows, group_precision)[:, None])[..., None, None]
    return groups._replace(log_evidence=groups.log_evidence - noise.log_normaliser, hessians=hessians, design=design)
