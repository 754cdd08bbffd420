"""The predictive distribution of each row by itself.

Normal noise adds to the variance of a row's outputs. Any other likelihood is averaged over nodes, as many as its
sharpness needs.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.posterior.effects import EffectMap
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.posterior.smoothing import Kriging, krige
from jgprior.grouped.posterior.states import States
from jgprior.grouped.predict import curves
from jgprior.grouped.predict.moments import Moments
from jgprior.inference import predictive
from jgprior.inference.predictive import Predictive, Question
from jgprior.inference.quadrature import Rule, normal_rule
from jgprior.models.layout import layout_of
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table, or_zero
from jgprior.priors.populations import Submodel

_ENTRIES_AT_ONCE = 2**21
_FEWEST_NODES = 16
_GRIDS = {1.0: _FEWEST_NODES, 10.0: 128, np.inf: 1024}
"""The nodes for one output, by its sd in units of the likelihood's width."""
_GRID_SDS = 6
_ROUGH_ROWS = 256
"""In a block. With so few atoms, the calls cost more than the rows."""
_MULTIVARIATE_NODES = 128


def blocks(count: int, entries_a_row: int) -> Iterator[slice]:
    step = max(_ENTRIES_AT_ONCE // entries_a_row, 32)
    step = step // predictive.MANY_ROWS * predictive.MANY_ROWS or step
    return (slice(start, start + step) for start in range(0, count, step))


def entries_a_row(posterior: GroupPosterior) -> int:
    return sum(
        len(each.centre) * (each.num_effects + 2) * (each.num_effects + each.num_shared + 1)
        for each in posterior.effects
    )


def _times(design: np.ndarray, coefficients: np.ndarray, num_outputs: int) -> Float[Any, "components n outputs width"]:
    """`coefficients` has the components first, and its width last."""
    count, width = len(coefficients), coefficients.shape[-1]
    products = design @ coefficients.reshape(count, design.shape[1], num_outputs * width)
    return products.reshape(count, len(design), num_outputs, width)


def _moments(
    likelihood: Likelihood, submodel: Submodel, effects: EffectMap, states: States, rows: Table, kriging: Kriging | None
) -> tuple[Moments, Table]:
    """And the rows as the submodel sees them."""
    rows, coefficients = submodel.predictor.prepare(rows), effects.of_coefficients()
    products = [_times(rows.x, each, layout_of(likelihood).outputs) for each in coefficients]
    variance = 0.0
    if kriging is not None:
        rows, variance = kriging.applied(likelihood, rows)
        products = [
            product - kriging.design @ each[:, None] for product, each in zip(products, coefficients, strict=True)
        ]
    base = products[0][..., 0] + or_zero(rows.offset)
    moments = Moments.of(submodel.log_weights, effects, states, base, *products[1:])
    return moments.widened(variance) if np.any(variance) else moments, rows


def _grid(count: int) -> Rule:
    """Gauss–Hermite nodes are too far apart for a sharp likelihood, so the larger rules are even grids."""
    if count == _FEWEST_NODES:
        return normal_rule(count, 1)
    nodes = np.linspace(-_GRID_SDS, _GRID_SDS, count)
    return Rule(nodes[:, None], -(nodes**2) / 2 - np.logaddexp.reduce(-(nodes**2) / 2))


@jax.jit
def _information(mixture: Predictive, _: Any) -> Float[Any, "rows"]:
    """About the output: (d mean / d output)² over the variance, at the atom where that is most."""
    moments = lambda outputs: mixture._replace(outputs=outputs).each("moments")
    (_, variance), (derivative, _) = jax.jvp(moments, (mixture.outputs,), (jnp.ones_like(mixture.outputs),))
    return jnp.nanmax(derivative**2 / variance, axis=0)


def _rules(
    likelihood: Likelihood, moments: Moments, rows: Table, *, is_rough: bool
) -> Iterator[tuple[np.ndarray, Rule]]:
    """Sets of rows, each with the nodes that it needs. A row's do not depend on the other rows."""
    everyone, num_outputs = np.arange(rows.num_rows), moments.mean.shape[-1]
    if likelihood.is_normal or not moments.covariance.any():
        yield everyone, normal_rule(1, num_outputs)
    elif is_rough or num_outputs > 1:
        yield everyone, normal_rule(_FEWEST_NODES if is_rough else _MULTIVARIATE_NODES, num_outputs)
    else:
        information = 0.25  # of a class's logit, at most
        if not likelihood.has_classes:
            one_sd_above = moments.atoms(likelihood, rows, Rule(np.ones((1, 1)), np.zeros(1)))
            information = np.nan_to_num(one_sd_above.ask(_information))
        tiers = np.searchsorted(list(_GRIDS), np.sqrt(moments.variance.max((0, 1)) * information))
        for tier, count in enumerate(_GRIDS.values()):
            if (tiers == tier).any():
                yield everyone[tiers == tier], _grid(count)


def _krigings(posterior: GroupPosterior, rows: Table) -> list[Kriging | None]:
    """For each submodel."""
    if not (isinstance(posterior, IndependentGroups) and posterior.has_process):
        return [None] * len(posterior.submodels)
    seen = posterior.rows_of(np.unique(rows.groups))
    return [
        krige(posterior.likelihood, each.likeliest, each.prepare(seen), each.prepare(rows))
        for each in posterior.submodels
    ]


def _linear_blocks(
    posterior: GroupPosterior, rows: Table, variance: np.ndarray, is_rough: bool
) -> Iterator[tuple[np.ndarray, Predictive]]:
    """Blocks of rows: their indices, and their atoms."""
    likelihood, submodels, krigings = posterior.likelihood, posterior.submodels, _krigings(posterior, rows)
    for block in blocks(rows.num_rows, entries_a_row(posterior)):
        some, pairs = rows.take(block), []
        for submodel, effects, states, kriging in zip(
            submodels, posterior.effects, posterior.at(some.codes), krigings, strict=True
        ):
            moments, prepared = _moments(likelihood, submodel, effects, states, some, kriging and kriging.take(block))
            pairs.append((moments.widened(variance[block]), prepared))
        num_atoms = sum(moments.log_weights[..., 0].size for moments, _ in pairs)
        for chosen, rule in _rules(likelihood, *pairs[0], is_rough=is_rough):
            for indices in (chosen[each] for each in blocks(len(chosen), num_atoms * rule.nodes.size)):
                mixtures = [
                    moments.take(indices).atoms(likelihood, prepared.take(indices), rule).unwarped(submodel.box_cox)
                    for submodel, (moments, prepared) in zip(submodels, pairs, strict=True)
                ]
                yield block.start + indices, Predictive.joined(mixtures)


def ask(
    posterior: GroupPosterior,
    rows: Table,
    question: Question,
    values: np.ndarray | None = None,
    variance: Any = 0.0,
    *,
    is_rough: bool = False,
) -> np.ndarray:
    """A question to each row's predictive distribution.

    Args:
        variance: To add to that of each row's outputs.
        is_rough: A few nodes will do, however sharp the likelihood is.
    """
    everyone, variance = np.arange(rows.num_rows), np.broadcast_to(variance, rows.num_rows)
    indices, answers = [], []
    for chosen, holder, codes in posterior.by_posterior(rows.codes):
        some = rows.take(chosen)._replace(codes=codes)
        if isinstance(holder, IndependentGroups) and not holder.is_linear:
            mixtures = curves.blocks(holder, some)
        else:
            mixtures = _linear_blocks(holder, some, variance[chosen], is_rough or question is predictive.mean_and_sd)
        for block, mixture in mixtures:
            indices.append(everyone[chosen][block])
            given = None if values is None else values[indices[-1]]
            answers.append(
                mixture.ask(question, given, least_rows=_ROUGH_ROWS) if is_rough else mixture.ask(question, given)
            )
    return np.concatenate(answers)[np.argsort(np.concatenate(indices), kind="stable")]


def mean_outputs(posterior: GroupPosterior, rows: Table) -> Float[Any, "rows"]:
    """For a linear predictor with one output, no process and no warp. It is far quicker than `ask`."""
    everyone, means = np.arange(rows.num_rows), np.zeros(rows.num_rows)
    for chosen, holder, codes in posterior.by_posterior(rows.codes):
        held = rows.take(chosen)
        for block in blocks(len(codes), entries_a_row(holder)):
            log_weights, outputs = [], []
            for submodel, effects, (log_evidence, u) in zip(
                holder.submodels, holder.effects, holder.means(codes[block]), strict=True
            ):
                some, (centre, root, _) = submodel.predictor.prepare(held.take(block)), effects.of_coefficients()
                outputs.append(
                    some.x @ centre[..., 0].T + or_zero(some.offset) + np.einsum("cnk,nck->nc", some.x @ root, u)
                )
                log_weights.append(submodel.log_weights + log_evidence)
            joint = np.hstack(log_weights)
            weights = np.exp(joint - joint.max(1, keepdims=True))
            means[everyone[chosen][block]] = np.average(np.hstack(outputs), axis=1, weights=weights)
    return means
