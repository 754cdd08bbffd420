"""The posterior of every group of one factor. More rows change it, and leave the populations as they are.

Each group weighs the components by the evidence of those of its rows that the populations were not learned from. So a
group that arrives later is fitted as the prior for a new group would fit it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jgprior._core.precision import in_float64
from jgprior.errors import InputError
from jgprior.grouped.evidence.packing import MAX_BYTES
from jgprior.grouped.posterior import importance, sampling
from jgprior.grouped.posterior.effects import EffectMap, symmetric_root
from jgprior.grouped.posterior.history import History
from jgprior.grouped.posterior.sampling import Sampled
from jgprior.grouped.posterior.shocks import MAX_ROWS, Shocks
from jgprior.grouped.posterior.states import States, prior_states, states_of
from jgprior.inference.predictive import Draws
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.models.table import Table
from jgprior.priors.populations import Submodel

_FEW_DRAWS = 10
Codes = Int[Any, "n factors"]


def _check_memory(effects: Sequence[EffectMap], is_linear: bool, num_groups: int) -> None:
    others = 23 if is_linear else 256
    sizes = (
        len(each.centre) * (each.num_effects * (each.num_effects + each.num_shared + 2) + others) for each in effects
    )
    needed = 2 * 8 * num_groups * sum(sizes)
    if needed > MAX_BYTES:
        raise InputError(
            f"The posteriors of {num_groups:,} groups would take {needed / 1e9:.1f} GB, and the limit is "
            f"{MAX_BYTES / 1e9:g} GB. Use fewer columns, or fit the groups in several models under one prior."
        )


class Conditioned(NamedTuple):
    """With an entry for each submodel."""

    states: tuple[States, ...]
    """Their evidence is less that of `learned_from`. The last group is unseen, so its code is −1."""
    learned_from: tuple[np.ndarray, ...]
    """The ln evidence of the rows that the populations were learned from, for the groups that had any."""


@dataclasses.dataclass(frozen=True, eq=False)
class IndependentGroups:
    likelihood: Likelihood
    submodels: tuple[Submodel, ...]
    history: History
    lam: float = 1.0
    tilt: float = 0.0
    sampled: Mapping[int, Sampled] = dataclasses.field(default_factory=dict)
    """The groups whose states are not used. Only a prior that is held fixed has any."""
    known: Conditioned | None = None
    """Without it, the states are worked out from the history when they are first needed."""

    @classmethod
    def of_states(
        cls, likelihood: Likelihood, submodels: Sequence[Submodel], history: History, states: Sequence[States] = ()
    ) -> "IndependentGroups":
        """Without `states`, the submodels are the posterior of the group 0 already."""
        unseen = [prior_states(likelihood, submodel) for submodel in submodels]
        whole = tuple(map(States.joined, states or unseen, unseen))
        return cls(likelihood, tuple(submodels), history, known=Conditioned(whole, tuple(np.zeros(0) for _ in whole)))

    @functools.cached_property
    def effects(self) -> tuple[EffectMap, ...]:
        return tuple(EffectMap.of(self.likelihood, submodel) for submodel in self.submodels)

    @property
    def is_learned(self) -> bool:
        """The populations stand for the first rows already, and the groups share the uncertainty about their mean."""
        return bool(self.effects[0].num_shared)

    @property
    def is_linear(self) -> bool:
        return self.submodels[0].predictor.is_linear

    @property
    def has_process(self) -> bool:
        return self.submodels[0].populations.process is not None

    def rows_of(self, groups: np.ndarray) -> Table:
        """Weighted by λ."""
        rows = self.history.of_groups(groups)
        return rows._replace(weights=self.lam * rows.weights)

    def _of_first_rows(self) -> Conditioned:
        unseen = [prior_states(self.likelihood, *pair) for pair in zip(self.submodels, self.effects, strict=True)]
        nothing = tuple(np.zeros(0) for _ in unseen)
        if not self.history.first.num_rows:
            return Conditioned(tuple(unseen), nothing)
        _check_memory(self.effects, self.is_linear, len(self.history.first.sizes))
        fitted = [states_of(self.likelihood, submodel, self.history.first) for submodel in self.submodels]
        if not self.is_learned:
            return Conditioned(tuple(map(States.joined, fitted, unseen)), nothing)
        states = (each._replace(log_evidence=0 * each.log_evidence) for each in fitted)
        return Conditioned(tuple(map(States.joined, states, unseen)), tuple(each.log_evidence for each in fitted))

    def _refitted(self, old: Conditioned, groups: np.ndarray) -> Conditioned:
        num_known = len(old.states[0].mean) - 1
        num_groups = max(num_known, groups[-1] + 1)
        _check_memory(self.effects, self.is_linear, num_groups)
        table, kept = self.rows_of(groups).renumbered(), np.minimum(np.arange(num_groups + 1), num_known)
        states = tuple(each.take(kept) for each in old.states)
        for submodel, whole, learned_from in zip(self.submodels, states, old.learned_from, strict=True):
            for leaf, values in zip(whole, states_of(self.likelihood, submodel, table), strict=True):
                leaf[groups] = values
            first = groups[groups < len(learned_from)]
            if len(first):
                whole.log_evidence[first] -= learned_from[first]
        return old._replace(states=states)

    @functools.cached_property
    @in_float64()
    def _conditioned(self) -> Conditioned:
        if self.known is not None:
            return self.known
        first, later = self._of_first_rows(), self.history.later
        return self._refitted(first, np.unique(Table.joined(*later).groups)) if later else first

    @property
    def states(self) -> tuple[States, ...]:
        return self._conditioned.states

    def _joint_log_weights(self, groups: Any) -> list[Float[Any, "groups components"]]:
        pairs = zip(self.submodels, self.states, strict=True)
        return [submodel.log_weights + states.log_evidence[groups] for submodel, states in pairs]

    def group_log_evidence(self, groups: Any) -> Float[Any, "groups"]:
        return np.logaddexp.reduce(np.hstack(self._joint_log_weights(groups)), axis=1)

    def shares(self, groups: Any) -> list[Float[Any, "groups components"]]:
        """The posterior weights of each submodel's components."""
        total = self.group_log_evidence(groups)[:, None]
        return [np.exp(each - total) for each in self._joint_log_weights(groups)]

    def updated(self, added: Table, *, check: bool = True) -> "IndependentGroups":
        """Only the groups of these rows are fitted again. Without a `check`, only a tilt makes one be sampled."""
        if not added.num_rows:
            return self
        groups = np.unique(added.groups)
        new = dataclasses.replace(self, history=self.history.extended(added))
        new = dataclasses.replace(new, known=new._refitted(self._conditioned, groups))
        if self.history.first.num_rows or not (check or self.tilt):
            return new
        return dataclasses.replace(new, sampled=new._resampled(groups))

    def without_rows(self) -> "IndependentGroups":
        """It predicts the same, unless it `needs_rows`."""
        return dataclasses.replace(self, history=History.empty(self.history.first.x.shape[1]), known=self._conditioned)

    @property
    def needs_rows(self) -> bool:
        predictor = self.submodels[0].predictor
        return self.has_process or (isinstance(predictor, Curve) and predictor.reads_history)

    @np.errstate(all="ignore")
    def _resampled(self, groups: np.ndarray) -> dict[int, Sampled]:
        sampled = {
            group: self.sampled[group] for group in np.setdiff1d(list(self.sampled), groups).astype(int).tolist()
        }
        if not self.tilt:
            states = [each.take(groups) for each in self.states]
            groups = groups[sampling.is_suspect(self.likelihood, self.submodels, self.shares(groups), states)]
        for group in groups.tolist():
            rows = self.history.of_groups(np.array([group]))
            result = sampling.sample_group(self.likelihood, self.submodels, rows, self.lam, self.tilt)
            if result is not None:
                sampled[group] = result
        return sampled

    def by_posterior(self, codes: Codes) -> Iterator[tuple[Any, "IndependentGroups", Codes]]:
        """Sets of these entries, each with the posterior that holds it and its codes there."""
        is_sampled = np.isin(codes[:, 0], list(self.sampled))
        if not is_sampled.any():
            yield slice(None), self, codes
            return
        if not is_sampled.all():
            yield np.flatnonzero(~is_sampled), self, codes[~is_sampled]
        for group in np.unique(codes[is_sampled, 0]):
            indices = np.flatnonzero(codes[:, 0] == group)
            history = History.empty(self.history.first.x.shape[1]).extended(self.rows_of(group[None]).with_groups(0))
            yield indices, self.of_states(self.likelihood, self.sampled[group].submodels, history), 0 * codes[indices]

    @property
    def _unsampled(self) -> np.ndarray:
        return np.delete(np.arange(len(self.states[0].mean)), list(self.sampled))

    @property
    def log_evidence(self) -> float:
        """Of the rows that the populations were not learned from, given those that they were."""
        return float(self.group_log_evidence(slice(-1)).sum())

    @property
    def num_failed(self) -> int:
        return int(np.sum(~np.hstack([each.converged[self._unsampled] for each in self.states]).all(1)))

    @property
    def num_rough(self) -> int:
        """The groups of a curve whose weighted draws are worth too few."""
        if self.is_linear:
            return 0
        return int(
            np.sum(~(sampling.effective_draws(self.shares(slice(None)), self.states) > _FEW_DRAWS)[self._unsampled])
        )

    @functools.cached_property
    def shocks(self) -> list[Shocks | None]:
        """For each submodel. Only joint draws need them."""
        if not (self.has_process and self.history.num_rows):
            return [None] * len(self.submodels)
        rows = self.history.rows
        some = rows.take(rows.groups % (rows.num_rows // MAX_ROWS + 1) == 0)
        return [Shocks.of(self.likelihood, *pair, some) for pair in zip(self.submodels, self.states, strict=True)]

    def means(self, codes: Codes) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each submodel, just the `log_evidence` and the `mean` of `at`."""
        groups = np.maximum(codes[:, 0], -1)
        return [(each.log_evidence[groups], each.mean[groups]) for each in self.states]

    def at(self, codes: Codes) -> list[States]:
        """For each submodel."""
        return [each.take(np.maximum(codes[:, 0], -1)) for each in self.states]

    def deviations(self, codes: Codes, submodel: int, component: int, draws: Draws) -> Float[Any, "n draws effects"]:
        """Draws of u for distinct groups, about the states' means and before any stretch."""
        states, at = self.states[submodel], (np.maximum(codes[:, 0], -1), component)
        root = symmetric_root(states.covariance[at])
        if self.is_linear:
            return draws.rng.standard_normal((len(codes), draws.size, root.shape[-1])) @ root
        z = importance.normals(self.effects[submodel])[0][component, draws.choices(states.draw_log_weights[at])]
        return (states.mode[at] - states.mean[at])[:, None] + z @ root
