"""The evidence, or marginal likelihood, of grouped rows: the objective from which every population is learned."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgprior._core.checks import check_counts, is_concrete
from jgprior._core.precision import precisely
from jgprior._core.types import Scalar
from jgprior.errors import InputError
from jgprior.grouped.evidence import laplace, nonlinear, normal
from jgprior.grouped.evidence.fits import GroupFits
from jgprior.grouped.evidence.laplace import Nodes
from jgprior.grouped.evidence.temporal import Series
from jgprior.grouped.model.observation import Outputs, count_dispersion_effects, for_every_group, is_conjugate
from jgprior.grouped.model.rows import Rows, untiled
from jgprior.models.layout import has_noise
from jgprior.models.likelihoods import Likelihood
from jgprior.models.predictors import LINEAR, Predictor
from jgprior.priors.populations import NoiseLevels, Population

NUM_NODES = 64


def linear_fits(
    likelihood: Likelihood, outputs: Outputs, rows: Rows, start: Any = None, nodes: Nodes | None = None
) -> GroupFits:
    if likelihood.is_normal:
        return normal.fits(likelihood, outputs, rows)
    if outputs.process is not None:
        return Series(likelihood, outputs, rows).fits()
    return laplace.fits(likelihood, outputs, rows, start, nodes)


def group_fits(
    likelihood: Likelihood, predictor: Predictor, populations: Population, rows: Rows, start: Any, nodes: Nodes | None
) -> GroupFits:
    """Each group under its own entry of `populations`. The evidence is differentiable in those.

    It is exact if the model is conjugate. Otherwise it is Laplace's, from a search that begins at `start`, and is
    corrected at any `nodes`.
    """
    if predictor.is_linear:
        return linear_fits(likelihood, Outputs.of(populations, rows), rows, start, nodes)
    assert nodes is not None
    return nonlinear.fits(likelihood, predictor, populations, rows, start, nodes)


def count_effects(likelihood: Likelihood, predictor: Predictor, population: Population) -> int:
    """Of a group's posterior."""
    levels = None if is_conjugate(likelihood, predictor) else population.levels
    return np.shape(population.root)[-1] + count_dispersion_effects(likelihood, levels)


def has_quadrature(likelihood: Likelihood, predictor: Predictor, population: Population) -> bool:
    return not predictor.is_linear or not (likelihood.is_normal or population.process is not None)


def check_predictor(likelihood: Likelihood, predictor: Predictor, *, has_time: bool) -> None:
    if not isinstance(predictor, Predictor):
        raise InputError(
            f"`predictor` must be a jg.grouped.Predictor, not a {type(predictor).__name__}. Subclass that."
        )
    if not predictor.is_linear and likelihood.output_shape:
        raise InputError("A curve gives one value for each row, so it takes two classes, or ordered ones, but no more.")
    if not predictor.is_linear and has_time and not likelihood.is_normal:
        raise InputError(f"A curve goes with `time` only under normal noise, not {likelihood.name}. Leave out one.")


def _check(likelihood: Likelihood, predictor: Predictor, population: Population, rows: Rows) -> None:
    check_predictor(likelihood, predictor, has_time=population.process is not None)
    mean, root = np.shape(population.mean), np.shape(population.root)
    wanted = (rows.x.shape[-1], *likelihood.output_shape) if predictor.is_linear else mean[:1]
    if mean != wanted or root[:-1] != wanted or not root[-1]:
        raise InputError(
            f"For these rows `mean` must have shape {wanted}, and `root` one more axis for its effects, but they "
            f"have {mean} and {root}."
        )
    shapes = lambda dispersion: {name: np.shape(value) for name, value in dispersion.items()}
    if shapes(population.own) != shapes(likelihood.parameters()):
        raise InputError(f"`own` must have the shapes {shapes(likelihood.parameters())}, not {shapes(population.own)}.")
    levels = population.levels
    if levels is not None and not has_noise(likelihood):
        raise InputError(f"This {likelihood.name} likelihood has no noise scale to vary. Leave `levels` out.")
    if isinstance(levels, NoiseLevels) and levels.tie is not None and not is_conjugate(likelihood, predictor):
        raise InputError(
            "Effects can be tied to the noise only if that is normal, about a linear mean. Leave `tie` out."
        )
    if (population.process is None) != (rows.time is None):
        raise InputError("A population's `process` and the rows' `time` go together. Give both, or neither.")
    if population.process is not None and {np.shape(leaf) for leaf in population.process} != {(2,)}:
        raise InputError("A `process` has two log amplitudes and two log lengths, each as an array.")
    likelihood.check_labels(rows.y.ravel(), rows.column.ravel())


def _whole_groups(predictor: Predictor, rows: Rows, dtype: Any) -> Rows:
    if dtype != np.float64:
        raise InputError("A `predictor` needs float64. Give a float64 population, within `with jax.enable_x64(True):`.")
    if not is_concrete(rows):
        raise InputError("Under a `predictor` the rows cannot be traced. Close over them, rather than passing them.")
    return nonlinear.as_tiles(predictor.prepare(untiled(jax.device_get(rows))))


@precisely
def log_evidence(
    likelihood: Likelihood,
    population: Population,
    rows: Rows,
    *,
    num_nodes: int = NUM_NODES,
    predictor: Predictor | None = None,
) -> Scalar:
    """Σ over groups of ln ∫ Πᵢ p(yᵢ | xᵢᵀ(mean + root·u))^weightᵢ · N(u | 0, I) du, with all constants.

    It is a pure function with first and second derivatives in `population`, in whose float type it works. It is
    exact for normal noise about a linear mean. Otherwise it is Laplace's approximation, corrected by adaptive
    Gauss–Hermite quadrature for up to three effects, and by importance sampling for more. It is NaN if the search for
    any group's mode failed. A population's `process` is integrated out too.

    Args:
        rows: From `Rows.of`.
        num_nodes: For each group, in all. 1 is plain Laplace, as in lme4. A linear mean over time has no such rule.
        predictor: A mean in place of xᵀ·coefficients. It needs float64, and gives first derivatives only.

    >>> from jgprior.models.likelihoods import Normal
    >>> rows = Rows.of(np.ones((2, 1)), [1.0, -1.0], ["a", "b"])
    >>> population = Population(jnp.zeros(1), jnp.ones((1, 1)), {"log_scale": 0.0})
    >>> round(float(log_evidence(Normal(), population, rows)), 3)  # two draws of N(0, 2)
    -3.031
    """
    predictor = LINEAR if predictor is None else predictor
    check_counts(num_nodes=num_nodes)
    _check(likelihood, predictor, population, rows)
    dtype = jnp.result_type(float, *jax.tree.leaves(population))
    rows = rows if predictor.is_linear else _whole_groups(predictor, rows, dtype)
    as_float = lambda leaf: jnp.asarray(leaf, dtype)
    rows = jax.lax.stop_gradient(jax.tree.map(as_float, rows)._replace(group=rows.group))
    num_groups, num_effects = len(rows.counts), count_effects(likelihood, predictor, population)
    populations = for_every_group(jax.tree.map(as_float, population), num_groups)
    nodes = Nodes.of(num_nodes, num_effects)._replace(signs=laplace.random_signs(num_groups, num_effects))
    is_plain_laplace = num_nodes == 1 and predictor.is_linear
    start = jnp.zeros((num_groups, num_effects), dtype)
    groups = group_fits(
        likelihood, predictor, populations, rows, start, None if is_plain_laplace else jax.tree.map(jnp.asarray, nodes)
    )
    return jnp.sum(groups.log_evidence * jnp.where(groups.converged, 1, jnp.nan))
