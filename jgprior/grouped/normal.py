"""The evidence of groups with normal noise.

Divide each row by its noise. With residuals e from the population's mean, loadings Φ and n rows,

    −2·ln evidence = Q + ln det(I + ΦᵀΦ) + n·ln 2π + 2·Σ ln σᵢ,        Q = min_u ‖e − Φu‖² + ‖u‖².

If a group's noise and effects share an inverse-gamma factor with f degrees of freedom, the rows are a multivariate
Student t. If the effects take only the power `tie` of that factor, then at each level the formula above holds with a
ridge a = exp(2·(1 − tie)·level) in place of I, and Gauss–Hermite nodes integrate over the level.

A process in time is part of the noise. Kalman's filter whitens the rows, and gives that noise's determinant.
"""

import math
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
from jgprior.models.likelihoods.base import log_rising

NUM_LEVELS = 7
_LARGE_RIDGE = 10.0


def _level_nodes(squares: Any, freedom: Any) -> tuple[Any, Any]:
    """Levels about the mode of exp(−freedom·level − squares·exp(−2·level)/2), and the logarithms of their widths."""
    nodes, log_weights = normal_rule(NUM_LEVELS, 1)
    sd = jax.lax.rsqrt(2 * freedom - 2)[:, None]
    centre = jnp.log(squares / (freedom - 1))[:, None] / 2
    log_widths = log_weights + nodes[:, 0] ** 2 / 2 + math.log(2 * math.pi) / 2
    return centre + sd * nodes[:, 0].astype(sd.dtype), jnp.log(sd) + log_widths.astype(sd.dtype)


def _log_level_prior(level: Any, freedom: Any) -> Any:
    """exp(−2·level) is gamma with shape and rate f/2. This form keeps its digits when f is large."""
    shape = freedom / 2
    at_zero = jnp.log(2 * shape / math.pi) / 2 - _stirling_remainder(shape)
    return at_zero - shape * (2 * level + jnp.expm1(-2 * level))


def _stirling_remainder(x: Any) -> Any:
    """ln Γ(x) − (x − ½)·ln x + x − ½·ln 2π, to 1e-5 for x ≥ 1, by its continued fraction."""
    return (1 / 12) / (x + (1 / 30) / (x + (53 / 210) / (x + (195 / 371) / (x + (22999 / 22737) / (x + 1)))))


class _Solution(NamedTuple):
    """Of every group, at the population's own noise."""

    gram: Float[Any, "groups effects effects"]
    """ΦᵀΦ."""
    mode: Float[Any, "groups effects"]
    factor: Elimination
    misfit: Float[Any, "groups"]
    """‖e − Φu‖² at the mode."""
    counts: Float[Any, "groups"]

    @property
    def size(self) -> Any:
        return jnp.sum(self.mode**2, axis=-1)

    def at_one_level(self) -> Posteriors:
        log_evidence = -(self.misfit + self.size + self.factor.log_determinant) / 2
        return Posteriors.of_one_level(log_evidence, self.mode, self.factor.root)

    def over_tied_levels(self, freedom: Any) -> Posteriors:
        squares = self.misfit + self.size
        student = (freedom + self.counts) / 2 * jnp.log1p(squares / freedom) - log_rising(self.counts / 2, freedom / 2)
        level, log_widths = _level_nodes(freedom + squares, freedom + self.counts)
        energy = (freedom + self.counts)[:, None] * level + (freedom + squares)[:, None] * jnp.exp(-2 * level) / 2
        return Posteriors(
            -student - self.factor.log_determinant / 2,
            jax.nn.log_softmax(log_widths - energy),
            level,
            jnp.repeat(self.mode[:, None], NUM_LEVELS, axis=1),
            self.factor.root[:, None] * jnp.exp(level)[..., None, None],
            jnp.isfinite(squares),
        )

    def over_levels(self, freedom: Any, tie: Any) -> Posteriors:
        num_effects = self.mode.shape[-1]
        # To place the nodes: effects that are not tied to the noise use up rows, and say nothing about its level.
        untied = jax.nn.sigmoid(2 - 4 * tie)
        used = num_effects - jnp.sum(self.factor.root**2, axis=(-2, -1))
        left = jnp.maximum(self.counts - untied * used, 0)
        level, log_widths = _level_nodes(freedom + self.misfit + (1 - untied) * self.size, freedom + left)

        # Expanding Q about the first mode needs no second pass over the rows, and does not cancel.
        log_ridge = 2 * (1 - tie[:, None]) * level
        ridge = jnp.exp(log_ridge)
        # That shift would cancel the mode under a large ridge, so there the new mode is solved for instead.
        first, is_large = self.mode[:, None], ridge > _LARGE_RIDGE
        pull = jnp.where(
            is_large[..., None], times(self.gram, self.mode)[:, None] + first, (1 - ridge)[..., None] * first
        )
        ridges = ridge[..., None, None] * np.eye(num_effects, dtype=ridge.dtype)
        solution, factor = solved(self.gram[:, None] + ridges, pull)
        mode = jnp.where(is_large[..., None], solution, first + solution)
        squares = (self.misfit + self.size)[:, None] + (ridge - 1) * jnp.sum(first * mode, axis=-1)
        expanded = self.misfit[:, None] + ridge * self.size[:, None] - jnp.sum(pull * solution, axis=-1)
        squares = jnp.where(is_large, squares, expanded)
        log_determinant = factor.log_determinant - num_effects * log_ridge

        log_likelihood = -(squares * jnp.exp(-2 * level) + log_determinant) / 2 - self.counts[:, None] * level
        log_joint = log_likelihood + _log_level_prior(level, freedom[:, None]) + log_widths
        log_evidence = jax.nn.logsumexp(log_joint, axis=1)
        root = factor.root * jnp.exp(level)[..., None, None]
        log_weights = log_joint - log_evidence[:, None]
        return Posteriors(log_evidence, log_weights, level, mode, root, jnp.isfinite(log_evidence))


def posteriors(likelihood: Any, outputs: Outputs, rows: Rows) -> Posteriors:
    log_scale = likelihood.log_scale(outputs.own) + jnp.zeros_like(rows.counts)
    constant = rows.counts * (log_scale + math.log(2 * math.pi) / 2) + rows.log_columns
    log_noise = rows.spread(log_scale)[:, None]
    if outputs.log_noise is not None:
        log_noise += outputs.log_noise
        constant += rows.total(jnp.sum(rows.weights * outputs.log_noise, axis=1))
    scales = jnp.sqrt(rows.weights) * jnp.exp(-log_noise) / rows.column
    loadings = outputs.loadings[:, :, 0] * scales[..., None]
    residuals = (rows.y - outputs.base[..., 0]) * scales
    design = None
    if outputs.wander is not None:
        kalman = Filter.of(outputs.wander, (scales * jnp.exp(rows.spread(log_scale))[:, None])[..., None, None], rows)
        whitened = kalman.whiten(jnp.concatenate([loadings, residuals[..., None]], axis=-1)[:, :, None])[:, :, 0]
        loadings, residuals = whitened[..., :-1], whitened[..., -1]
        constant += rows.total(kalman.log_determinants) / 2
        design, scales = kalman.whiten((rows.x * scales[..., None])[:, :, None])[:, :, 0], jnp.ones_like(scales)

    gram = rows.total(jnp.sum(loadings[..., None] * loadings[..., None, :], axis=1))
    pull = rows.total(jnp.sum(loadings * residuals[..., None], axis=1))
    mode, factor = solved(gram + np.eye(gram.shape[-1], dtype=gram.dtype), pull)
    misfit = rows.total(jnp.sum((residuals - times(loadings, rows.spread(mode))) ** 2, axis=1))
    solution = _Solution(gram, mode, factor, misfit, rows.counts)
    if outputs.levels is None:
        groups = solution.at_one_level()
    elif outputs.levels.tie is None:
        groups = solution.over_tied_levels(outputs.levels.freedom)
    else:
        groups = solution.over_levels(outputs.levels.freedom, outputs.levels.tie)
    precision = jnp.sum(jnp.exp(groups.log_weights - 2 * groups.level), axis=1)
    bends = scales**2 * rows.spread(precision)[:, None]
    return groups._replace(log_evidence=groups.log_evidence - constant, bends=bends[..., None, None], design=design)
