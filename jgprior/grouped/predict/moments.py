"""Under one component and one level of noise, a linear function of a group's coefficients is normal:

    mean = xᵀ·(mean + root·E u),        variance = stretch·φᵀ·Cov u·φ + ‖xᵀ·mean_root + φᵀ·sensitivity‖²,    φ = rootᵀ·x

Where the dispersion has effects of its own, a few nodes in those take the role of the levels.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior.grouped.posterior.effects import EffectMap
from jgprior.grouped.posterior.states import States
from jgprior.inference.predictive import Predictive
from jgprior.inference.quadrature import Rule, normal_rule
from jgprior.models.layout import dispersion_by_name
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table, or_zero

_LEVEL_NODES = 3


def _dispersion_rule(size: int) -> Rule:
    """In several dimensions, two points on each axis."""
    if size == 1:
        return normal_rule(_LEVEL_NODES, 1)
    return Rule(size**0.5 * np.vstack([np.eye(size), -np.eye(size)]), np.full(2 * size, -np.log(2 * size)))


class Moments(NamedTuple):
    """Of n linear functions, each of its own group."""

    log_weights: Float[Any, "components levels n"]
    mean: Float[Any, "components levels n outputs"]
    covariance: Float[Any, "components levels n outputs outputs"]
    dispersion: Float[Any, "components levels n dispersions"]

    @classmethod
    def of(
        cls,
        log_weights: Float[Any, "components"],
        effects: EffectMap,
        states: States,
        base: Float[Any, "components n outputs"],
        loadings: Float[Any, "components n outputs effects"],
        shared_loadings: Float[Any, "components n outputs shared"],
    ) -> "Moments":
        """The last three are x times the components' centre and two roots."""
        states = States._make(leaf.swapaxes(0, 1) for leaf in states)
        through = shared_loadings + np.einsum("cnak,cnkr->cnar", loadings, states.sensitivity)
        shared = np.einsum("cnar,cnbr->cnab", through, through)
        cross = np.einsum("cnak,cnkj->cnaj", loadings, states.covariance)
        separate = np.einsum("cnaj,cnbj->cnab", cross, loadings)
        mean = base + np.einsum("cnak,cnk->cna", loadings, states.mean)
        log_weights = (log_weights[:, None] + states.log_evidence)[:, None]
        centre = effects.centre[:, None, None, effects.num_coefficients :]
        if effects.num_effects == effects.rank:
            level_log_weights, level, stretch = (
                leaf.mT for leaf in (states.level_log_weights, states.level, states.stretch)
            )
            covariance = stretch[..., None, None] * separate[:, None] + shared[:, None]
            means = np.broadcast_to(mean[:, None], covariance.shape[:-1])
            return cls(log_weights + level_log_weights, means, covariance, centre + level[..., None])

        last = slice(effects.rank, None)
        nodes, node_log_weights = _dispersion_rule(effects.num_effects - effects.rank)
        root = np.linalg.cholesky(states.covariance[..., last, last])
        regression = np.linalg.solve(root, cross[..., last].mT).mT
        means = mean[:, None] + np.einsum("cnam,lm->clna", regression, nodes)
        covariance = (separate + shared - regression @ regression.mT)[:, None].repeat(len(nodes), axis=1)
        at_nodes = states.mean[:, None, :, last] + np.einsum("cnjm,lm->clnj", root, nodes)
        dispersion = centre + at_nodes @ effects.root[:, None, effects.num_coefficients :, last].mT
        return cls(log_weights + node_log_weights[:, None], means, covariance, dispersion)

    def take(self, rows: Any) -> "Moments":
        return Moments._make(leaf[:, :, rows] for leaf in self)

    def widened(self, variance: Float[Any, "n"]) -> "Moments":
        return self._replace(covariance=self.covariance + variance[:, None, None] * np.eye(self.mean.shape[-1]))

    @property
    def variance(self) -> Float[Any, "components levels n"]:
        """Of the first output."""
        return np.maximum(self.covariance[..., 0, 0], 0)

    def atoms(self, likelihood: Likelihood, rows: Table, rule: Rule) -> Predictive:
        """One for each component, level and node. Normal noise takes in the variance, and so needs one node."""
        num_outputs = self.mean.shape[-1]
        if num_outputs == 1:
            moves = np.sqrt(self.variance)[:, :, None, :, None] * rule.nodes[:, None]
        else:
            roots = np.linalg.cholesky(self.covariance + 1e-9 * np.eye(num_outputs))
            moves = np.einsum("clnab,kb->clkna", roots, rule.nodes)
        outputs = self.mean[:, :, None] + moves
        shape = outputs[..., 0, 0].size, rows.num_rows

        def by_atom(leaf: np.ndarray) -> np.ndarray:
            return leaf.repeat(len(rule.nodes), axis=1).reshape(*shape, *leaf.shape[3:])

        dispersion = dispersion_by_name(likelihood, by_atom(self.dispersion))
        if "log_scale" in dispersion:
            dispersion["log_scale"] = dispersion["log_scale"] + or_zero(rows.log_noise)
        mixture = Predictive(
            likelihood,
            (self.log_weights[:, :, None] + rule.log_weights[:, None]).reshape(shape),
            outputs.reshape(*shape, *likelihood.output_shape),
            dispersion,
            np.broadcast_to(rows.column, shape),
        )
        return mixture.widened(by_atom(self.variance), None) if likelihood.is_normal else mixture
