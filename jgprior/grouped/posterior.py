"""Every group's posterior, given the populations. More rows change it, and leave the populations as they are.

Under one factor, each group weighs the components by the evidence of those of its rows that the populations were not
learned from. So a group that arrives later is fitted as the prior for a new group would fit it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jgprior.errors import InputError
from jgprior.grouped import curve_draws, curve_history, series
from jgprior.grouped.chunks import MAX_BYTES
from jgprior.grouped.crossed import Crossed
from jgprior.grouped.curve_history import Inputs
from jgprior.grouped.factor import Factor
from jgprior.grouped.history import Batch, History
from jgprior.grouped.model import Population, has_noise
from jgprior.grouped.parts import Part
from jgprior.grouped.rows import Table
from jgprior.grouped.series import Borrowed, Series
from jgprior.grouped.shocks import MAX_ROWS, Shocks
from jgprior.grouped.states import States, states_of
from jgprior.inference.linear import LinearRows
from jgprior.inference.predictive import Draws
from jgprior.inference.updating import on_own_scale
from jgprior.models.likelihoods import Likelihood

_LEAST_DRAWS = 10


def _check_memory(parts: Sequence[Part], num_groups: int) -> None:
    ranks = [part.populations.root.shape[-1] for part in parts]
    by_group = sum(
        len(part.doubts) * (rank * (rank + part.doubts.shape[-1] + 2) + (23 if part.curve is None else 256))
        for part, rank in zip(parts, ranks, strict=True)
    )
    if (needed := 2 * 8 * num_groups * by_group) > MAX_BYTES:
        raise InputError(
            f"The posteriors of {num_groups:,} groups would take {needed / 1e9:.1f} GB, and the limit is "
            f"{MAX_BYTES / 1e9:g} GB. Use fewer columns, or fit the groups in several models under one prior."
        )


def _with_a_blank(table: Table) -> Table:
    """And a last group of no weight, which stands for any that is unseen."""
    blank: Any = np.zeros((1, table.x.shape[1]), table.x.dtype), [1.0], [1.0], [0.0], [table.groups.max(initial=-1) + 1]
    return Table._make(np.concatenate(pair) for pair in zip(table, blank, strict=True))


def _likeliest(part: Part) -> Population:
    return jax.tree.map(lambda leaf: leaf[part.log_weights.argmax()], part.populations)


def _series(part: Part, rows: LinearRows, codes: np.ndarray) -> Series:
    if (member := part.member) is None:
        return Series.of(rows, codes[:, 0], None, 0)
    return Series.of(on_own_scale(member, rows)[0], codes[:, 0], member.warp, member.num_known)


@dataclasses.dataclass(frozen=True, eq=False)
class OneFactor:
    likelihood: Likelihood
    parts: tuple[Part, ...]
    states: tuple[States, ...]
    """For each part, with the evidence less that of `learned_from`. The last group is unseen, so its code is −1."""
    learned_from: tuple[np.ndarray, ...]
    """For each part, the ln evidence of the groups' first rows, if the populations were learned from them."""
    history: History
    """A process in time is worked out from the rows, where a prediction needs it."""

    @classmethod
    def of(cls, likelihood: Likelihood, parts: Sequence[Part], history: History, *, is_learned: bool) -> "OneFactor":
        table = _with_a_blank(history.first.table)
        _check_memory(parts, len(table.sizes))
        states = [states_of(likelihood, part, table) for part in parts]
        learned_from = tuple(each.log_evidence[:-1] * is_learned for each in states)
        for each, own in zip(states, learned_from, strict=True):
            each.log_evidence[:-1] -= own
            each.log_evidence[-1] = 0
        first = cls(likelihood, tuple(parts), tuple(states), learned_from, history)
        return first.updated(history, Batch.joined(*history.later)) if history.later else first

    def updated(self, history: History, added: Batch) -> "OneFactor":
        """`history` has the `added` rows already. Only their groups are fitted again."""
        touched = np.unique(added.codes[:, 0])
        num_known = len(self.states[0].mean) - 1
        _check_memory(self.parts, num_groups := max(num_known, touched[-1] + 1))
        table, kept = history.of_groups(touched).table, np.minimum(np.arange(num_groups + 1), num_known)
        states = []
        for part, old, learned_from in zip(self.parts, self.states, self.learned_from, strict=True):
            fresh, first = states_of(self.likelihood, part, table), touched[touched < len(learned_from)]
            fresh.log_evidence[: len(first)] -= learned_from[first]
            states.append(States._make(leaf.take(kept, axis=0) for leaf in old))
            for leaf, values in zip(states[-1], fresh, strict=True):
                leaf[touched] = values
        return dataclasses.replace(self, states=tuple(states), history=history)

    @property
    def log_evidence(self) -> float:
        """Of the rows that the populations were not learned from, given those that they were."""
        joint = np.hstack(
            [part.log_weights + each.log_evidence for part, each in zip(self.parts, self.states, strict=True)]
        )
        peaks = joint.max(1)
        return float(np.sum(peaks + np.log(np.exp(joint - peaks[:, None]).sum(1))))

    @property
    def num_failed(self) -> int:
        return int(np.sum(~np.hstack([each.converged for each in self.states]).all(1)))

    @property
    def num_rough(self) -> int:
        """The groups of a curve whose weighted draws are worth too few."""
        if self.parts[0].curve is None:
            return 0
        states = self.states[0]
        shares = np.exp(self.parts[0].log_weights + states.log_evidence - states.log_evidence.max(1, keepdims=True))
        weights = np.exp(states.draw_log_weights) * (shares / shares.sum(1, keepdims=True))[..., None]
        return int(np.sum(~(np.sum(weights**2, axis=(1, 2)) < 1 / _LEAST_DRAWS)))

    def borrowed(
        self, rows: LinearRows, codes: Int[Any, "rows 1"], draws: Draws | None = None
    ) -> list[Borrowed | None]:
        """For each part that has a process."""
        if all(part.populations.process is None for part in self.parts):
            return [None] * len(self.parts)
        batch, borrowed = self.history.of_groups(np.unique(codes)), list[Borrowed | None]()
        seed = draws and draws.rng.integers(2**62)  # each group picks its own part, so the parts share their shocks
        for index, part in enumerate(self.parts):
            common_at = None
            if draws is not None and (shocks := self.shocks[index]) is not None:
                common_at = functools.partial(shocks.drawn, draws=draws._replace(rng=np.random.default_rng(seed)))
            seen, new = _series(part, LinearRows.of(*batch[:-1]), batch.codes), _series(part, rows, codes)
            borrowed.append(series.borrowed(self.likelihood, _likeliest(part), seen, new, draws, common_at))
        return borrowed

    def _shocks_under(self, part: Part, states: States, batch: Batch) -> Shocks | None:
        population, own = _likeliest(part), (batch.codes[:, 0], part.log_weights.argmax())
        log_scales = np.zeros(len(batch.y))
        if self.likelihood.is_normal and has_noise(self.likelihood):
            levels = np.sum(np.exp(states.level_log_weights[own]) * states.level[own], axis=1)
            log_scales = population.own["log_scale"] + levels
        rows = _series(part, LinearRows.of(*batch[:-1]), batch.codes)
        return Shocks.of(self.likelihood, population, rows, states.mean[own], np.exp(log_scales))

    @functools.cached_property
    def shocks(self) -> list[Shocks | None]:
        """For each part. Only joint draws need them."""
        rows = self.history.rows
        if self.parts[0].populations.process is None or not len(rows.y):
            return [None] * len(self.parts)
        some = rows.take(rows.codes[:, 0] % (len(rows.y) // MAX_ROWS + 1) == 0)
        return [self._shocks_under(*pair, some) for pair in zip(self.parts, self.states, strict=True)]

    def completed(self, x: Float[Any, "rows inputs"], groups: Int[Any, "rows"]) -> tuple[Inputs, Int[Any, "rows"]]:
        """Under a curve: these rows with whatever it needs of their groups' history, and their places among all."""
        curve = self.parts[0].curve
        assert curve is not None
        seen = self.history.of_groups(np.unique(groups if curve.reads_history else groups[:0]))
        return curve_history.completed(curve, Inputs(seen.x, seen.codes[:, 0]), Inputs(x, groups))

    def means(self, codes: Int[Any, "rows 1"]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each part, just the `log_evidence` and the `mean` of `at`."""
        return [(each.log_evidence[codes[:, 0]], each.mean[codes[:, 0]]) for each in self.states]

    def at(self, codes: Int[Any, "rows 1"]) -> list[States]:
        """For each part."""
        return [States._make(leaf.take(codes[:, 0], axis=0) for leaf in each) for each in self.states]

    def effects(self, codes: Int[Any, "n 1"], part: int, component: int, draws: Draws) -> Float[Any, "n draws effects"]:
        """Draws of u for distinct groups, about the states' means and before any stretch."""
        states, own = self.states[part], np.maximum(codes[:, 0], -1)
        mean, mode, covariance = (leaf[own, component] for leaf in (states.mean, states.mode, states.covariance))
        if self.parts[part].curve is None:
            normals = draws.rng.standard_normal((len(own), draws.size, mean.shape[1]))
            return curve_draws.effects(0 * mean, covariance, normals)
        chosen = draws.choices(states.draw_log_weights[own, component])
        return curve_draws.effects(mode - mean, covariance, curve_draws.normals(self.parts[part])[0][component, chosen])


class _Linked(NamedTuple):
    """All the effects under one component. Each array ends with zeros, for unseen groups."""

    log_evidence: float
    converged: bool
    mean: Float[Any, "size"]
    mode: Float[Any, "size"]
    sensitivity: Float[Any, "size doubts"]
    factor: Factor


@dataclasses.dataclass(frozen=True, eq=False)
class SeveralFactors:
    """Rows link the groups, so an update fits them all again, and the components keep their weights."""

    likelihood: Likelihood
    parts: tuple[Part, ...]
    blocks: tuple[int, ...]
    components: tuple[_Linked, ...]
    num_rough = 0
    shocks = (None,)

    @classmethod
    def of(cls, likelihood: Likelihood, part: Part, blocks: Sequence[int], history: History) -> "SeveralFactors":
        rows, components = history.rows, []
        crossed = Crossed(likelihood, rows.table, rows.codes, blocks)
        for component, doubt in enumerate(part.doubts):
            mode = crossed.mode(part.population(component))
            shift = 0 if likelihood.is_normal else crossed.skew(mode).shift[0]
            sensitivity = -mode.factor.solve((crossed.coupling(mode) @ doubt)[None])[0]
            mean, effects, sensitivity = (
                np.concatenate([leaf, 0 * leaf[:1]]) for leaf in (mode.effects[0] - shift, mode.effects[0], sensitivity)
            )
            components.append(_Linked(mode.log_evidence[0], mode.converged[0], mean, effects, sensitivity, mode.factor))
        return cls(likelihood, (part,), tuple(blocks), tuple(components))

    def updated(self, history: History, added: Batch) -> "SeveralFactors":
        return SeveralFactors.of(self.likelihood, self.parts[0], self.blocks, history)

    @property
    def log_evidence(self) -> float:
        """Of all the rows, averaged over the components."""
        return float(np.exp(self.parts[0].log_weights) @ [each.log_evidence for each in self.components])

    @property
    def num_failed(self) -> int:
        return (
            0 if all(each.converged for each in self.components) else int(self.components[0].factor.pattern.counts[0])
        )

    def borrowed(
        self, rows: LinearRows, codes: Int[Any, "rows factors"], draws: Draws | None = None
    ) -> list[Borrowed | None]:
        return [None]

    def effects(
        self, codes: Int[Any, "n factors"], part: int, component: int, draws: Draws
    ) -> Float[Any, "n draws effects"]:
        """Joint draws of u, about the states' means. Each negative code is another unseen group."""
        factor = self.components[component].factor
        pattern = factor.pattern
        places = pattern.places_of(codes)
        of_effect = codes.T.repeat(pattern.blocks, axis=0) * len(places) + np.arange(len(places))[:, None]
        unseen, places[places < 0] = np.unique(of_effect[places < 0], return_inverse=True)
        places += pattern.size * (of_effect < 0)
        normals = draws.rng.standard_normal((pattern.size + len(unseen), draws.size))
        normals[: pattern.size] = factor.colour(normals[None, : pattern.size])[0]
        return normals[places.T].mT

    def _gathered(self, name: str, places: np.ndarray) -> np.ndarray:
        return np.stack([getattr(each, name)[places.T] for each in self.components], axis=1)

    def means(self, codes: Int[Any, "rows factors"]) -> list[tuple[np.ndarray, np.ndarray]]:
        mean = self._gathered("mean", self.components[0].factor.pattern.places_of(codes))
        return [(np.zeros(mean.shape[:2]), mean)]

    def at(self, codes: Int[Any, "rows factors"]) -> list[States]:
        places = self.components[0].factor.pattern.places_of(codes)
        covariance = np.moveaxis(np.concatenate([each.factor.covariances(places) for each in self.components]), -1, 0)
        mean, mode, sensitivity = (self._gathered(name, places) for name in ("mean", "mode", "sensitivity"))
        zeros = np.zeros((*mean.shape[:2], 1))
        return [
            States(
                zeros[..., 0],
                zeros[..., 0] == 0,
                mean,
                mode,
                covariance,
                sensitivity,
                zeros,
                zeros,
                zeros + 1,
                zeros[..., :0],
            )
        ]


Posterior = OneFactor | SeveralFactors
