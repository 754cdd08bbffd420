"""The evidence of grouped rows: the objective from which every prior for a new group is learned."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import check_counts
from jgprior._core.precision import precisely
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.grouped import laplace, normal, serial
from jgprior.grouped.laplace import Nodes
from jgprior.grouped.model import Outputs, Population, Posteriors, for_every_group, has_noise
from jgprior.grouped.rows import Rows
from jgprior.models.likelihoods import Likelihood

NUM_NODES = 64


def posteriors(
    likelihood: Likelihood, outputs: Outputs, rows: Rows, start: Any = None, nodes: Nodes | None = None
) -> Posteriors:
    """Exact for normal noise, and otherwise Laplace's, corrected at any `nodes` unless the groups wander in time."""
    if likelihood.is_normal:
        return normal.posteriors(likelihood, outputs, rows)
    if outputs.wander is not None:
        return serial.Problem(likelihood, outputs, rows).posteriors()
    return laplace.posteriors(likelihood, outputs, rows, start, nodes)


def count_effects(likelihood: Likelihood, population: Population) -> int:
    """Of a group's posterior."""
    return np.shape(population.root)[-1] + (population.levels is not None and not likelihood.is_normal)


def _check(likelihood: Likelihood, population: Population, rows: Rows) -> None:
    wanted = (rows.x.shape[-1], *likelihood.output_shape)
    mean, root = np.shape(population.mean), np.shape(population.root)
    if mean != wanted or root[:-1] != wanted or not root[-1]:
        raise InputError(
            f"For these rows `mean` must have shape {wanted}, and `root` one more axis for its effects, but they "
            f"have {mean} and {root}."
        )
    shapes = lambda own: {name: np.shape(value) for name, value in own.items()}
    if shapes(population.own) != shapes(likelihood.parameters()):
        raise InputError(f"`own` must have the shapes {shapes(likelihood.parameters())}, not {shapes(population.own)}.")
    if population.levels is not None and not has_noise(likelihood):
        raise InputError(f"This {likelihood.name} likelihood has no noise scale to vary. Leave `levels` out.")
    if population.levels is not None and population.levels.tie is not None and not likelihood.is_normal:
        raise InputError("Effects can be tied to the noise only if that is normal. Leave `tie` out.")
    if population.process is not None:
        raise InputError("`log_evidence` takes no process in time. Fit one with the estimators' `time`.")
    likelihood.check_labels(rows.y.ravel(), rows.column.ravel())


@precisely
def log_evidence(likelihood: Likelihood, population: Population, rows: Rows, *, num_nodes: int = NUM_NODES) -> Scalar:
    """Σ over groups of ln ∫ Πᵢ p(yᵢ | xᵢᵀ(mean + root·u))^weightᵢ · N(u | 0, I) du, with all constants.

    It is a pure function with first and second derivatives in `population`, in whose float type it works. It is
    exact for normal noise. Otherwise it is Laplace's approximation, corrected by adaptive Gauss–Hermite quadrature
    for up to three effects, and by importance sampling for more. It is NaN if any group's mode was not found.

    Args:
        rows: From `Rows.of`.
        num_nodes: For each group, in all. 1 is plain Laplace, as in lme4.

    >>> from jgprior.models.likelihoods import Normal
    >>> rows = Rows.of(np.ones((2, 1)), [1.0, -1.0], ["a", "b"])
    >>> population = Population(jnp.zeros(1), jnp.ones((1, 1)), {"log_scale": 0.0})
    >>> round(float(log_evidence(Normal(), population, rows)), 3)  # two draws of N(0, 2)
    -3.031
    """
    check_counts(num_nodes=num_nodes)
    _check(likelihood, population, rows)
    dtype = jnp.result_type(float, *jax.tree.leaves(population))
    as_float = lambda leaf: jnp.asarray(leaf, dtype)
    rows = jax.lax.stop_gradient(jax.tree.map(as_float, rows)._replace(group=rows.group))
    outputs = Outputs.of(for_every_group(jax.tree.map(as_float, population), len(rows.counts)), rows)
    num_effects = count_effects(likelihood, population)
    nodes = Nodes.of(num_nodes, num_effects)._replace(signs=laplace.random_signs(len(rows.counts), num_effects))
    groups = posteriors(likelihood, outputs, rows, None, nodes if num_nodes > 1 else None)
    return jnp.sum(groups.log_evidence * jnp.where(groups.converged, 1, jnp.nan))
