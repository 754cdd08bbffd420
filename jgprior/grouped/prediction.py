"""What the groups' posteriors say about rows, and about each group's own coefficients.

Under one component and one level of noise, a linear function of a group's coefficients is normal:

    mean = xᵀ·(mean + root·E u),        variance = stretch·φᵀ·Cov u·φ + ‖xᵀ·doubt + φᵀ·sensitivity‖²,    φ = rootᵀ·x

Normal noise adds to that variance. Any other likelihood is averaged over nodes, as many as its sharpness needs.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jgprior.grouped import curve_draws, curved
from jgprior.grouped.parts import Part
from jgprior.grouped.posterior import OneFactor, Posterior
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Borrowed
from jgprior.grouped.states import States
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows, count_own
from jgprior.inference.predictive import Predictive
from jgprior.inference.quadrature import Rule, normal_rule
from jgprior.inference.updating import seen_by
from jgprior.models.likelihoods import KnownError, Likelihood
from jgprior.priors.features import NUM_FEATURES

_ENTRIES_AT_ONCE = 2**21
_GRIDS = {1.0: 16, 10.0: 128, np.inf: 1024}
"""The nodes for one output, by its sd in units of the likelihood's own width."""
_GRID_SDS = 6
_MULTIVARIATE_NODES = 128


class Moments(NamedTuple):
    """Of some linear functions, under each component of a part."""

    log_weights: Float[Any, "components levels n"]
    mean: Float[Any, "components n outputs"]
    own_covariance: Float[Any, "components n outputs outputs"]
    shared_covariance: Float[Any, "components n outputs outputs"]
    level: Float[Any, "components levels n"]
    stretch: Float[Any, "components levels n"]

    @classmethod
    def of(cls, part: Part, states: States, base: np.ndarray, loadings: np.ndarray, doubts: np.ndarray) -> "Moments":
        """The last three are x times the components' mean, root and doubt, as [components, n, outputs, ...]."""
        through = doubts + np.einsum("cnak,nckr->cnar", loadings, states.sensitivity)
        own = np.einsum("cnaj,cnbj->cnab", np.einsum("cnak,nckj->cnaj", loadings, states.covariance), loadings)
        log_weights = states.level_log_weights + (part.log_weights + states.log_evidence)[..., None]
        log_weights, level, stretch = (np.moveaxis(leaf, 0, -1) for leaf in (log_weights, states.level, states.stretch))
        mean = base + np.einsum("cnak,nck->cna", loadings, states.mean)
        return cls(log_weights, mean, own, np.einsum("cnar,cnbr->cnab", through, through), level, stretch)

    def take(self, rows: np.ndarray) -> "Moments":
        by_level = (leaf[..., rows] for leaf in (self.log_weights, self.level, self.stretch))
        return Moments(next(by_level), *(leaf[:, rows] for leaf in self[1:4]), *by_level)

    @property
    def variance(self) -> Float[Any, "components levels n"]:
        """Of the first output."""
        return self.stretch * self.own_covariance[:, None, :, 0, 0] + self.shared_covariance[:, None, :, 0, 0]

    def atoms(self, likelihood: Likelihood, own: dict[str, Any], rows: LinearRows, rule: Rule) -> Predictive:
        """One for each component, level and node."""
        if self.mean.shape[-1] == 1:
            spreads = np.sqrt(np.maximum(self.variance, 0))[:, :, None, :, None] * rule.nodes[:, None]
        else:
            roots = np.linalg.cholesky(
                self.own_covariance + self.shared_covariance + 1e-9 * np.eye(self.mean.shape[-1])
            )
            spreads = np.einsum("cnab,kb->ckna", roots, rule.nodes)[:, None]
        outputs = self.mean[:, None, None] + spreads
        shape = outputs.shape[:-1]
        flat = lambda leaf: np.broadcast_to(leaf, shape).reshape(-1, shape[-1])
        log_weights = flat(self.log_weights[:, :, None] + rule.log_weights[:, None])
        by_atom = {name: np.repeat(value, shape[1] * shape[2], axis=0) for name, value in own.items()}
        outputs = outputs.reshape(*log_weights.shape, *likelihood.output_shape)
        log_noise = flat(self.level[:, :, None] + rows.log_noise) if "log_scale" in own else 0.0
        mixture = Predictive.of(likelihood, log_weights[:, 0], outputs, by_atom, rows.column, log_noise)
        mixture = mixture._replace(log_weights=log_weights)
        return (
            mixture.widened(np.maximum(flat(self.variance[:, :, None]), 0), None) if likelihood.is_normal else mixture
        )


def _times(design: np.ndarray, coefficients: np.ndarray, num_outputs: int) -> Float[Any, "components n outputs width"]:
    """`coefficients` has the components first, and its width last."""
    count, width = len(coefficients), coefficients.shape[-1]
    products = design @ coefficients.reshape(count, design.shape[1], num_outputs * width)
    return products.reshape(count, len(design), num_outputs, width)


def _seen(part: Part, rows: LinearRows) -> tuple[LinearRows, np.ndarray]:
    seen = rows if part.member is None else seen_by(part.member, rows)
    return seen, np.column_stack([np.ones(len(seen.x)), seen.x])


def _moments(
    likelihood: Likelihood, part: Part, states: States, rows: LinearRows, doubt: np.ndarray, borrowed: Borrowed | None
) -> tuple[Moments, LinearRows]:
    (seen, design), num_outputs, populations = _seen(part, rows), count_own(likelihood)[0], part.populations
    coefficients = populations.mean[..., None], populations.root, part.doubts
    base, loadings, doubts = products = [_times(design, each, num_outputs) for each in coefficients]
    if borrowed is not None:
        seen, variance = borrowed.applied(likelihood, seen)
        doubt = doubt + variance
        for product, each in zip(products, coefficients, strict=True):
            product -= borrowed.taken @ each.reshape(len(each), 1, borrowed.taken.shape[-1], each.shape[-1])
    moments = Moments.of(part, states, base[..., 0] + seen.offset, loadings, doubts)
    shared = moments.shared_covariance + doubt[:, None, None] * np.eye(num_outputs)
    return moments._replace(shared_covariance=shared), seen


def _grid(count: int) -> Rule:
    """Gauss–Hermite nodes are too far apart for a sharp likelihood, so the larger rules are even grids."""
    if count == min(_GRIDS.values()):
        return normal_rule(count, 1)
    nodes = np.linspace(-_GRID_SDS, _GRID_SDS, count)
    return Rule(nodes[:, None], -(nodes**2) / 2 - np.logaddexp.reduce(-(nodes**2) / 2))


@jax.jit
def _information(mixture: Predictive, _: Any) -> Float[Any, "rows"]:
    """About the output: (d mean / d output)² over the variance, at the atom where that is most."""
    moments = lambda outputs: mixture._replace(outputs=outputs).each("moments")
    (_, variance), (slope, _) = jax.jvp(moments, (mixture.outputs,), (jnp.ones_like(mixture.outputs),))
    return jnp.nanmax(slope**2 / variance, axis=0)


def _rules(
    likelihood: Likelihood, part: Part, moments: Moments, rows: LinearRows, question: Any
) -> Iterator[tuple[np.ndarray, Rule]]:
    """Sets of rows, each with the nodes that it needs. A row's do not depend on the other rows."""
    everyone, num_outputs = np.arange(len(rows.x)), moments.mean.shape[-1]
    if likelihood.is_normal or num_outputs > 1 or question is predictive.mean_and_sd:
        count = 1 if likelihood.is_normal else _MULTIVARIATE_NODES if num_outputs > 1 else min(_GRIDS.values())
        yield everyone, normal_rule(count, num_outputs)
        return
    information = 0.25  # of a class's logit, at most
    if not likelihood.has_classes:
        above = moments.atoms(likelihood, part.populations.own, rows, Rule(np.ones((1, 1)), np.zeros(1)))
        information = np.nan_to_num(above.ask(_information))
    tiers = np.searchsorted(list(_GRIDS), np.sqrt(np.abs(moments.variance).max((0, 1)) * information))
    for tier, count in enumerate(_GRIDS.values()):
        if (tiers == tier).any():
            yield everyone[tiers == tier], _grid(count)


def _blocks(count: int, entries_a_row: int) -> Iterator[slice]:
    step = max(_ENTRIES_AT_ONCE // entries_a_row, 32)
    step = step // predictive.MANY_ROWS * predictive.MANY_ROWS or step
    return (slice(start, start + step) for start in range(0, count, step))


def _entries_a_row(posterior: Posterior) -> int:
    ranks = (part.populations.root.shape[-1] for part in posterior.parts)
    return sum(
        len(p.doubts) * (rank + 2) * (rank + p.doubts.shape[-1]) for p, rank in zip(posterior.parts, ranks, strict=True)
    )


def _under_curve(posterior: Posterior, rows: LinearRows, codes: np.ndarray) -> Iterator[tuple[np.ndarray, Predictive]]:
    """Blocks of whole groups: their rows' places, and their atoms. Each negative code is another unseen group."""
    (part,), likelihood, populations = posterior.parts, posterior.likelihood, posterior.parts[0].populations
    assert part.curve is not None and isinstance(posterior, OneFactor)
    own_normals, doubt_normals = curve_draws.normals(part)
    whole, asked = posterior.completed(rows.x, codes)
    distinct, groups = np.unique(whole.groups, return_inverse=True)
    table, answers = Table.to_predict(whole.x, groups), np.full(len(groups), -1)
    answers[asked] = np.arange(len(asked))
    for chosen, places, tiles in curved.in_blocks(table, own_normals[..., 0].size):
        (states,), coefficients = posterior.at(np.maximum(distinct[chosen, None], -1)), []
        for index, (root, doubt) in enumerate(zip(populations.root, part.doubts, strict=True)):
            u = curve_draws.effects(states.mode[:, index], states.covariance[:, index], own_normals[index])
            moved = doubt_normals[index] @ (doubt + root @ states.sensitivity[:, index]).mT
            coefficients.append(populations.mean[index] + u @ root.T + moved)
        outputs = curved.evaluated(likelihood, part.curve, np.hstack(coefficients), likelihood.parameters(), tiles)[0]
        is_real = tiles.weights > 0
        log_weights = (states.draw_log_weights + (part.log_weights + states.log_evidence)[..., None]).reshape(
            len(chosen), -1
        )
        own = {name: np.repeat(value, own_normals.shape[1], axis=0) for name, value in populations.own.items()}
        is_real[is_real] = answers[places] >= 0
        places = answers[places][answers[places] >= 0]
        by_row = log_weights[np.nonzero(is_real)[0]].T, outputs.swapaxes(1, 2)[is_real].T
        yield places, curve_draws.mixture(likelihood, *by_row, own, rows.column[places])


def _when_linear(
    posterior: Posterior, rows: LinearRows, codes: np.ndarray, question: Any, doubt: np.ndarray
) -> Iterator[tuple[np.ndarray, Predictive]]:
    """Blocks of rows: their places, and their atoms."""
    likelihood, parts, borrowed = posterior.likelihood, posterior.parts, posterior.borrowed(rows, codes)
    for block in _blocks(len(codes), _entries_a_row(posterior)):
        by_part = [
            _moments(likelihood, part, states, rows.take(block), doubt[block], own and own.take(block))
            for part, states, own in zip(parts, posterior.at(codes[block]), borrowed, strict=True)
        ]
        num_atoms = sum(moments.level[..., 0].size for moments, _ in by_part)
        for chosen, rule in _rules(likelihood, parts[0], *by_part[0], question):
            for some in (chosen[each] for each in _blocks(len(chosen), num_atoms * rule.nodes.size)):
                mixtures = [
                    moments.take(some)
                    .atoms(likelihood, part.populations.own, seen.take(some), rule)
                    .unwarped(part.box_cox)
                    for part, (moments, seen) in zip(parts, by_part, strict=True)
                ]
                yield block.start + some, mixtures[0] if len(mixtures) == 1 else Predictive.joined(mixtures)


def ask(
    posterior: Posterior,
    rows: LinearRows,
    codes: Int[Any, "rows factors"],
    question: Callable[[Predictive, Any], Any],
    values: np.ndarray | None = None,
    doubt: Any = 0.0,
) -> np.ndarray:
    """A question to each row's predictive distribution. `doubt` is a variance to add to its outputs."""
    if posterior.parts[0].curve is None:
        blocks = _when_linear(posterior, rows, codes, question, np.broadcast_to(doubt, len(codes)))
    else:
        blocks = _under_curve(posterior, rows, codes[:, 0])
    answered = [(places, atoms.ask(question, None if values is None else values[places])) for places, atoms in blocks]
    places, answers = map(np.concatenate, zip(*answered, strict=True))
    return answers[np.argsort(places, kind="stable")]


def mean_outputs(posterior: Posterior, rows: LinearRows, codes: Int[Any, "rows factors"]) -> Float[Any, "rows"]:
    """For one output, no process and no warp. It needs no covariance, and so is far quicker than `ask`."""
    means = np.zeros(len(codes))
    for block in _blocks(len(codes), _entries_a_row(posterior)):
        log_weights, outputs = [], []
        for part, (log_evidence, effects) in zip(posterior.parts, posterior.means(codes[block]), strict=True):
            seen, design = _seen(part, rows.take(block))
            own = np.einsum("cnk,nck->nc", design @ part.populations.root, effects)
            outputs.append(design @ part.populations.mean.T + seen.offset + own)
            log_weights.append(part.log_weights + log_evidence)
        weights = np.exp(np.hstack(log_weights) - np.hstack(log_weights).max(1, keepdims=True))
        means[block] = np.average(np.hstack(outputs), axis=1, weights=weights)
    return means


class Coefficients(NamedTuple):
    """With the axes [groups, terms]."""

    mean: np.ndarray
    mode: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _over_learned_inputs(part: Part, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same terms over the part's own coefficients, and what its network's mean adds. Both use average slopes."""
    if part.member is None or part.member.projection is None:
        return directions, np.zeros(len(directions))
    known = len(part.member.projection)
    learned = np.einsum("tia,il->tla", directions[:, :known], part.member.projection)
    whole = np.concatenate([directions[:, :known], learned[:, :NUM_FEATURES], directions[:, known:]], axis=1)
    return whole, np.einsum("taa->t", learned[:, NUM_FEATURES:])


def coefficients(
    posterior: Posterior,
    codes: Int[Any, "groups factors"],
    directions: Float[Any, "groups terms inputs outputs"],
    columns: slice,
    mass: float,
    is_shift: np.ndarray,
) -> Coefficients:
    """Linear functions of each group's coefficients: the population's, with the effects in these `columns` of its root.

    A term that `is_shift` is given without the doubt about the population's own value.
    """
    answers, num_terms = [], directions.shape[1]
    for block in _blocks(len(codes) * num_terms, _entries_a_row(posterior)):
        groups, terms = np.divmod(np.arange(len(codes) * num_terms)[block], num_terms)
        mixtures, modes = [], []
        for part, states in zip(posterior.parts, posterior.at(codes[groups]), strict=True):
            own, added = _over_learned_inputs(part, directions[groups, terms])
            own, count = own.reshape(len(terms), -1), len(part.doubts)
            root = part.populations.root.reshape(count, own.shape[1], -1)
            loadings = np.zeros((count, len(terms), root.shape[-1]))
            loadings[..., columns] = own @ root[..., columns]
            base = part.populations.mean.reshape(count, -1) @ own.T + added
            base, loadings, doubts = (
                leaf[:, :, None] for leaf in (base, loadings, own @ part.doubts * ~is_shift[terms, None])
            )
            moments = Moments.of(part, states, base, loadings, doubts)
            no_noise = LinearRows.of(np.zeros((len(terms), 0)), terms, np.full(len(terms), 1e-9))
            mixtures.append(moments.atoms(KnownError(), {}, no_noise, normal_rule(1, 1)))
            shift = np.einsum("cnk,nck->cn", loadings[:, :, 0], states.mode - states.mean)
            modes.append(mixtures[-1]._replace(outputs=mixtures[-1].outputs + shift.repeat(moments.level.shape[1], 0)))
        mixture = Predictive.joined(mixtures)
        mean, sd = mixture.ask(predictive.mean_and_sd).T
        ends = [mixture.ask(predictive.quantile, np.full(len(terms), (1 + side * mass) / 2)) for side in (-1, 1)]
        answers.append([mean, Predictive.joined(modes).ask(predictive.mean_and_sd)[:, 0], sd, *ends])
    return Coefficients._make(
        np.concatenate(leaves).reshape(len(codes), num_terms) for leaves in zip(*answers, strict=True)
    )
