"""What is known about the effects u of some groups, under each component of a part.

Given the shared doubt z, u has the mean `mean + sensitivity·z`. With B = ΛᵀWX·doubt, that sensitivity is −H⁻¹·B. The
mean itself needs no sampling: by Stein's identity it is rootᵀ times the gradient of ln evidence in the population's
mean, and so is as exact as the evidence.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jgprior.grouped import curve_draws
from jgprior.grouped.chunks import Chunks
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.parts import Part
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Series
from jgprior.grouped.survey import Result
from jgprior.inference.linear import LinearRows, count_own
from jgprior.inference.quadrature import normal_rule
from jgprior.inference.updating import on_own_scale
from jgprior.models.likelihoods import Likelihood

_LEVEL_NODES = 3


class States(NamedTuple):
    """With an entry for each group, or for each row's groups."""

    log_evidence: Float[Any, "n components"]
    converged: Bool[Any, "n components"]
    mean: Float[Any, "n components effects"]
    mode: Float[Any, "n components effects"]
    covariance: Float[Any, "n components effects effects"]
    sensitivity: Float[Any, "n components effects doubts"]
    level_log_weights: Float[Any, "n components levels"]
    level: Float[Any, "n components levels"]
    """What is added to ln σ."""
    stretch: Float[Any, "n components levels"]
    """The factor on the covariance at each level."""
    draw_log_weights: Float[Any, "n components draws"]
    """Under a curve; see `curve_draws`."""

    @staticmethod
    def joined(states: "list[States]", axis: int) -> "States":
        return States._make(np.concatenate(leaves, axis) for leaves in zip(*states, strict=True))


def _of_result(
    likelihood: Likelihood, population: Population, doubt: np.ndarray, result: Result, is_exact: bool
) -> States:
    """`population` has no axis of lanes."""
    groups, levels, root = result.posteriors, population.levels, population.root.reshape(len(doubt), -1)
    count, rank, weights = len(result.groups), root.shape[1], np.exp(groups.log_weights)
    mode = np.einsum("gl,gle->ge", weights, groups.mode)
    deviations = groups.mode - mode[:, None]
    by_level = groups.root @ groups.root.mT + deviations[..., None] * deviations[..., None, :]
    covariance = np.einsum("gl,glij->gij", weights, by_level)
    traces = np.einsum("glii->gl", by_level)
    level_log_weights, level, stretch = groups.log_weights, groups.level, traces / np.sum(weights * traces, 1)[:, None]
    mean, prior_precision = mode, np.ones(count)
    if not is_exact:
        mean = result.gradient.mean.reshape(count, -1) @ root
        if levels is not None:  # the level is the last effect
            nodes, log_shares = normal_rule(_LEVEL_NODES, 1)
            centre = levels.spread * result.gradient.own["log_scale"]
            level = levels.spread * (centre[:, None] + np.sqrt(covariance[:, -1, -1:]) * nodes[:, 0])
            level_log_weights, stretch = np.broadcast_to(log_shares, level.shape), np.ones_like(level)
    elif levels is not None:
        prior_precision = np.sum(weights * np.exp(-2 * (1 if levels.tie is None else levels.tie) * level), axis=1)

    sensitivity = np.zeros((count, rank, doubt.shape[1]))
    if doubt.size:
        design, bent = result.bent_design()
        cross = result.total((design @ root).mT @ bent)
        values, vectors = np.linalg.eigh(cross @ root)
        sensitivity = -(vectors / (prior_precision[:, None] + np.abs(values))[:, None]) @ vectors.mT @ cross @ doubt
    effects = mean, mode[:, :rank], covariance[:, :rank, :rank], sensitivity
    leaves = groups.log_evidence, groups.converged, *effects, level_log_weights, level, stretch, np.zeros((count, 0))
    return States._make(leaf[:, None] for leaf in leaves)


def _with_learned_inputs(likelihood: Likelihood, part: Part, table: Table) -> tuple[Table, Population]:
    """A network's mean, noise and amplitudes become inputs too, whose coefficients are 1 in every group."""
    assert part.member is not None
    series = Series.of(LinearRows.of(*table[:-1]), table.groups, part.member.warp, part.member.num_known)
    seen, populations, process = series.rows, part.populations, part.populations.process
    num_outputs, num_components = count_own(likelihood)[0], len(part.log_weights)
    is_noise_an_input = has_noise(likelihood) and not likelihood.is_normal
    added = [
        seen.offset,
        *[series.log_amplitudes] * (process is not None),
        *[seen.log_noise[:, None]] * is_noise_an_input,
    ]
    x = np.hstack([seen.x, *added])
    fixed = np.eye(x.shape[1] - seen.x.shape[1], num_outputs).reshape(-1, *likelihood.output_shape)
    mean = np.concatenate([populations.mean, np.broadcast_to(fixed, (num_components, *fixed.shape))], axis=1)
    root = np.concatenate([populations.root, np.zeros((num_components, *fixed.shape, populations.root.shape[-1]))], 1)
    levels, column = populations.levels, table.column
    if levels is not None and is_noise_an_input:
        levels = levels._replace(slopes=np.tile(np.eye(mean.shape[1])[-1], (num_components, 1)))
    elif levels is not None:
        column = column * np.exp(seen.log_noise)
    if process is not None:
        slopes = np.eye(mean.shape[1], 2, -(1 + seen.x.shape[1] + num_outputs))
        process = process._replace(slopes=np.tile(slopes, (num_components, 1, 1)))
    return table._replace(x=x, column=column), Population(mean, root, populations.own, levels, process)


def states_of(likelihood: Likelihood, part: Part, table: Table) -> States:
    """Of each group of one factor. A group's does not depend on which others the table has."""
    log_slopes: np.ndarray = np.zeros(len(table.sizes))
    if part.member is not None:
        rows, by_row = on_own_scale(part.member, LinearRows.of(*table[:-1]))
        table, log_slopes = table._replace(y=rows.y), np.bincount(table.groups, by_row)
    if part.member is not None and part.member.warp is not None:
        table, populations = _with_learned_inputs(likelihood, part, table)
        part = Part(part.log_weights, populations, np.zeros((len(part.log_weights), populations.mean[0].size, 0)))
    chunks = Chunks(likelihood, table, part.population(0), intercept=part.curve is None, curve=part.curve)
    by_component = []
    for component, doubt in enumerate(part.doubts):
        chunks.forget_modes()
        lane = part.population(component)
        population = jax.tree.map(lambda leaf: leaf[0], lane)
        results = chunks.results(lane, chunks.first_rule)
        states = States.joined(
            [_of_result(likelihood, population, doubt, each, chunks.is_exact) for each in results], 0
        )
        if part.curve is not None:
            log_weights = curve_draws.log_weights(
                likelihood, part, component, table, states.mode[:, 0], states.covariance[:, 0]
            )
            states = states._replace(draw_log_weights=log_weights[:, None])
        by_component.append(states._replace(log_evidence=states.log_evidence + log_slopes[:, None]))
    return States.joined(by_component, 1)
