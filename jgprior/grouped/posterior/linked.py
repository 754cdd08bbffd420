"""The joint posterior of the groups of several factors, which rows link together.

An update therefore fits them all again, and the components keep their weights.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from jgprior._core.precision import in_float64
from jgprior.grouped.evidence.crossed import Crossed
from jgprior.grouped.posterior.effects import EffectMap
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.independent import Codes
from jgprior.grouped.posterior.states import States
from jgprior.grouped.structure.sparse import Factor, Pattern
from jgprior.inference.predictive import Draws
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel, taken


class _Component(NamedTuple):
    """All the effects under one population. Each array ends with zeros, for unseen groups."""

    log_evidence: float
    converged: bool
    mean: Float[Any, "size"]
    mode: Float[Any, "size"]
    sensitivity: Float[Any, "size shared"]
    factor: Factor


def _ending_with_zeros(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, 0 * array[:1]])


@dataclasses.dataclass(frozen=True, eq=False)
class LinkedGroups:
    """It has the methods of `IndependentGroups` that predictions need."""

    likelihood: Likelihood
    submodels: tuple[Submodel]
    history: History
    blocks: tuple[int, ...]
    """The effects of a group, for each factor."""

    is_learned: ClassVar[bool] = True
    is_linear: ClassVar[bool] = True
    has_process: ClassVar[bool] = False
    num_rough: ClassVar[int] = 0

    @functools.cached_property
    def effects(self) -> tuple[EffectMap, ...]:
        return (EffectMap.of(self.likelihood, self.submodels[0]),)

    @functools.cached_property
    @in_float64()
    def _components(self) -> list[_Component]:
        (submodel,), components = self.submodels, []
        rows, log_jacobians = submodel.warped(self.history.rows)
        crossed = Crossed(self.likelihood, rows, self.blocks)
        for index, mean_root in enumerate(submodel.mean_roots):
            mode = crossed.mode(taken(submodel.populations, [index]))
            shift = 0 if self.likelihood.is_normal else crossed.skew(mode).shift[0]
            sensitivity = -mode.factor.solve((crossed.coupling(mode) @ mean_root)[None])[0]
            mean, at_mode, sensitivity = map(
                _ending_with_zeros, (mode.effects[0] - shift, mode.effects[0], sensitivity)
            )
            log_evidence = mode.log_evidence[0] + log_jacobians.sum()
            components.append(_Component(log_evidence, mode.converged[0], mean, at_mode, sensitivity, mode.factor))
        return components

    @property
    def _pattern(self) -> Pattern:
        return self._components[0].factor.pattern

    def updated(self, added: Table) -> "LinkedGroups":
        return dataclasses.replace(self, history=self.history.extended(added))

    def by_posterior(self, codes: Codes) -> Iterator[tuple[Any, "LinkedGroups", Codes]]:
        yield slice(None), self, codes

    @property
    def log_evidence(self) -> float:
        """Of all the rows, averaged over the components."""
        return float(np.exp(self.submodels[0].log_weights) @ [each.log_evidence for each in self._components])

    @property
    def num_failed(self) -> int:
        return 0 if all(each.converged for each in self._components) else int(self._pattern.counts[0])

    def deviations(self, codes: Codes, submodel: int, component: int, draws: Draws) -> Float[Any, "n draws effects"]:
        """Joint draws of u, about the states' means. Each negative code is another unseen group."""
        pattern = self._pattern
        indices = pattern.indices_of(codes)
        is_unseen = indices < 0
        labels = codes.T.repeat(pattern.blocks, axis=0) * len(indices) + np.arange(len(indices))[:, None]
        unseen, numbers = np.unique(labels[is_unseen], return_inverse=True)
        indices[is_unseen] = pattern.size + numbers
        normals = draws.rng.standard_normal((pattern.size + len(unseen), draws.size))
        normals[: pattern.size] = self._components[component].factor.colour(normals[None, : pattern.size])[0]
        return normals[indices.T].mT

    def _gathered(self, name: str, indices: np.ndarray) -> np.ndarray:
        return np.stack([getattr(each, name)[indices.T] for each in self._components], axis=1)

    def means(self, codes: Codes) -> list[tuple[np.ndarray, np.ndarray]]:
        mean = self._gathered("mean", self._pattern.indices_of(codes))
        return [(np.zeros(mean.shape[:2]), mean)]

    def at(self, codes: Codes) -> list[States]:
        indices = self._pattern.indices_of(codes)
        covariance = np.concatenate([each.factor.covariances(indices) for each in self._components])
        shape = len(codes), len(self._components)
        states = States(
            log_evidence=np.zeros(shape),
            converged=np.ones(shape, bool),
            mean=self._gathered("mean", indices),
            mode=self._gathered("mode", indices),
            covariance=np.moveaxis(covariance, -1, 0),
            sensitivity=self._gathered("sensitivity", indices),
            level_log_weights=np.zeros((*shape, 1)),
            level=np.zeros((*shape, 1)),
            stretch=np.ones((*shape, 1)),
            draw_log_weights=np.zeros((*shape, 0)),
        )
        return [states]
