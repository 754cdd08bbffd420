"""A model of every group at once: the one object behind the grouped estimators and `jgprior fit --by`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior.data.dataset import Dataset
from jgprior.data.factors import Factor, columns_in
from jgprior.errors import FitError, InputError
from jgprior.estimators.inputs.frames import labels_of
from jgprior.estimators.records import Grouping, Overview
from jgprior.estimators.results.beyond import doubt_beyond, reach_by_group
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.overview import as_frame
from jgprior.estimators.results.terms import LinearTerms, with_mass
from jgprior.grouped import joint, prediction
from jgprior.grouped.curve_history import Inputs
from jgprior.grouped.history import Batch, History
from jgprior.grouped.model import NoiseLevels, Population
from jgprior.grouped.parts import Part, parts_of_prior
from jgprior.grouped.posterior import OneFactor, Posterior, SeveralFactors
from jgprior.inference.linear import LinearRows, coefficient_places
from jgprior.inference.predictive import Draws, Predictive
from jgprior.priors.features import Member
from jgprior.priors.files import Archive
from jgprior.priors.members import process_arrays, process_from, under
from jgprior.store.models import GROUPED_VERSION, StoredModel

_CELLS_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MixedFit(Fitted):
    """Its `members` are the population's effects, or those of a new group under a prior that is held fixed."""

    factors: tuple[Factor, ...]
    history: History
    prior: CarriedPrior
    """For a new group of the first factor."""
    part: Part | None
    """The linear populations that were learned from the first rows. Without it, the groups are fitted under `prior`."""
    grouping: Grouping

    @functools.cached_property
    @in_float64()
    def posterior(self) -> Posterior:
        """It follows from the rows and the populations, so a file need not hold it."""
        if self.curve is not None and self.curve.function is None:
            raise InputError("The groups' own parameters need the curve. Add --allow-code, or --curve FILE:FUNCTION.")
        if self.part is not None and len(self.factors) > 1:
            return SeveralFactors.of(self.likelihood, self.part, self.grouping.blocks, self.history)
        parts = (
            parts_of_prior(self.likelihood, self.prior.members, self.curve)
            if self.part is None
            else [self.part._replace(curve=self.curve)]
        )
        return OneFactor.of(self.likelihood, parts, self.history, is_learned=self.part is not None)

    def but(self, **changes: Any) -> "MixedFit":
        """With these fields changed, and the same posterior unless another is given."""
        posterior = changes.pop("posterior", None) or self.posterior
        changed = dataclasses.replace(self, **changes)
        vars(changed).update(posterior=posterior, model=self.model)
        return changed

    def problems(self) -> list[str]:
        """Of the groups' own fits."""
        if not np.isfinite(self.posterior.log_evidence):
            raise FitError(
                "The fit of a group met a NaN or an infinity. Look for wild values, and check the likelihood."
            )
        count = self.posterior.num_failed
        problem = f"In {count:,} group(s), the search for the group's own coefficients did not converge."
        problems = [f"{problem} Look for wild values, and check the likelihood."] * bool(count)
        if count := self.posterior.num_rough:
            problems.append(
                f"In {count:,} group(s), the posterior is far from a Gaussian, so their predictions are rough. Fit "
                "those with Regressor or Classifier under `prior_`, which sample it."
            )
        return problems

    @property
    def converged(self) -> bool:
        return self.prior.converged is not False and not self.posterior.num_failed

    @property
    def label_columns(self) -> list[str]:
        return columns_in([factor.columns for factor in self.factors])

    @property
    def mixture(self) -> tuple[Member, ...]:
        return self.prior.members

    @property
    def of_one_group(self) -> Fitted:
        return self.prior.without_rows()

    def seen_inputs(self, codes: np.ndarray) -> Inputs:
        rows = self.history.of_groups(codes)
        return Inputs(rows.x, rows.codes[:, 0])

    def _reach(self, codes: np.ndarray) -> np.ndarray:
        groups, places = np.unique(codes, return_inverse=True)
        rows = self.history.of_groups(groups)
        return reach_by_group(rows.x, np.searchsorted(groups, rows.codes[:, 0]), len(groups))[:, places]

    def doubt_beyond(self, x: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        assert codes is not None
        reach_of = lambda places: self._reach(np.maximum(codes[places, 0], -1))
        return doubt_beyond(self.likelihood, self.mixture, self.encoding, x, reach_of)

    def codes(self, data: Dataset) -> np.ndarray:
        return np.column_stack([factor.codes(data.factors, apart=True) for factor in self.factors])

    def joint(self, rows: LinearRows, codes: np.ndarray, draws: Draws) -> Predictive:
        return joint.atoms(self.posterior, rows, codes, draws, is_learned=self.part is not None)

    @property
    def draw_size(self) -> int:
        return len(self.history.rows.y) if self.about.time or len(self.factors) > 1 else 0

    def _group_numbers(self, data: Dataset) -> np.ndarray:
        codes = self.factors[0].codes(data.factors, apart=True)
        return np.where(codes < 0, len(self.factors[0].labels) - 1 - codes, codes)

    def _encoded(self, data: Dataset) -> Iterator[tuple[slice, LinearRows, np.ndarray, np.ndarray]]:
        """In blocks: their places, their rows, their groups' codes, and the doubt that unknown inputs add."""
        if not len(data):
            raise InputError("There are no rows to predict for.")
        data = self.counted(data)
        codes = self.codes(data) if self.curve is not None else np.maximum(self.codes(data), -1)
        # A curve's own blocks are of whole groups, wherever their rows lie.
        size = _CELLS_AT_ONCE // (self.encoding.num_features + 1) if self.curve is None else len(data)
        for start in range(0, len(data), size):
            part = data.take(rows := slice(start, start + size))
            x, column = self.encoding.inputs(part.features), self.encoding.extras(part)
            yield rows, LinearRows.of(x, np.zeros(len(part)), column), codes[rows], self._doubt(part)

    @in_float64()
    def ask_groups(
        self,
        codes: np.ndarray,
        rows: LinearRows,
        question: Any,
        values: Any,
        doubt: Any = 0.0,
        *,
        doubts_beyond: bool = True,
    ) -> np.ndarray:
        codes = np.broadcast_to(codes, (len(rows.x), len(self.factors)))
        if doubts_beyond:
            doubt = doubt + self.doubt_beyond(rows.x, codes).sum(1)
        return prediction.ask(self.posterior, rows, codes, question, values, doubt)

    def ask(self, data: Dataset, question: Any, values: Any = None, *, doubts_beyond: bool = True) -> np.ndarray:
        given = lambda rows: None if values is None else np.asarray(values[rows], float)
        return np.concatenate(
            [
                self.ask_groups(codes, linear, question, given(rows), doubt, doubts_beyond=doubts_beyond)
                for rows, linear, codes, doubt in self._encoded(data)
            ]
        )

    @in_float64()
    def mean(self, data: Dataset) -> np.ndarray:
        if not self.likelihood.is_location or self.curve is not None or self.about.time or self.is_warped:
            return super().mean(data)
        means = [prediction.mean_outputs(self.posterior, linear, codes) for _, linear, codes, _ in self._encoded(data)]
        return np.concatenate(means) * self.encoding.target.scale + self.encoding.target.mean

    def cautions(self, data: Dataset) -> tuple[list[str], list[str]]:
        surprises, far = super().cautions(data)
        return [*surprises, *(note for factor in self.factors for note in factor.on_unseen(data.factors))], far

    @property
    def parameters(self) -> dict[str, float]:
        return super().parameters if self.part is not None else self.prior.without_rows().parameters

    @functools.cached_property
    def overview(self) -> Overview:
        return self.prior.overview

    def summary(self, mass: float) -> pd.DataFrame:
        return self.prior.summary(mass, of="population")

    def spread(self, mass: float) -> pd.DataFrame:
        frames = [
            as_frame(spread, mass).drop(columns="sd").reset_index().assign(factor=factor.name)
            for factor, spread in zip(self.factors, self.overview.spreads, strict=False)
        ]
        table = pd.concat(frames, ignore_index=True).rename(columns={"mean": "sd"})
        table = table[["factor", "term", "sd", "lower", "upper"]].copy()
        return with_mass(self.terms.with_units(table, table.term), mass)

    def correlations(self) -> pd.DataFrame:
        names = pd.Index(self.overview.spreads[0].names, name="term")
        if self.overview.correlations is None:
            raise InputError(f"With {len(names)} varying terms, their correlations are not kept. Let fewer vary.")
        return pd.DataFrame(np.reshape(self.overview.correlations, (len(names),) * 2), names, names.rename(None), float)

    def _own_terms(self, linear: LinearTerms, chosen: np.ndarray, num_groups: int) -> tuple[np.ndarray, np.ndarray]:
        """Their directions and constants, with a leading axis of groups or of 1. A curve's follow their covariates."""
        weights = np.eye(len(chosen))[None]
        if self.curve is not None and self.curve.links:
            rows, weights = self.history.rows, weights.repeat(num_groups, axis=0)
            for slope, (parameter, feature) in enumerate(self.curve.links, len(self.curve.names)):
                weights[rows.codes[:, 0], parameter, slope] = rows.x[:, feature]
        return weights[:, chosen] @ linear.directions, weights[:, chosen] @ linear.constants

    def _own_coefficients(self, index: int, mass: float) -> pd.DataFrame:
        factor, linear, blocks = self.factors[index], self.terms.linear(), self.grouping.blocks
        chosen = np.isin(linear.names, self.overview.spreads[index].names or linear.names)
        directions, constants = self._own_terms(linear, chosen, len(factor.labels))
        directions = directions[..., coefficient_places(self.likelihood, directions.shape[-1])]
        directions = np.broadcast_to(directions, (len(factor.labels), *directions.shape[1:]))
        codes = np.full((len(factor.labels), len(self.factors)), -1)
        codes[:, index] = np.arange(len(codes))
        columns, is_shift = slice(sum(blocks[:index]), sum(blocks[: index + 1]) or None), linear.is_shift[chosen]
        own = prediction.coefficients(self.posterior, codes, directions, columns, mass, is_shift)
        constants = constants - is_shift * (linear.directions[chosen] @ self.coefficients().mean)
        # By maximum likelihood they are centred on the modes, as in lme4.
        constants = constants + (own.mode - own.mean) * (self.grouping.prior == "ml")
        labels = np.array(factor.shown, object) if factor.is_text else labels_of(factor.shown, {})
        keys = {
            "factor": factor.name,
            "group": labels.repeat(chosen.sum()),
            "term": np.tile(np.array(linear.names)[chosen], len(codes)),
        }
        mean, lower, upper = ((leaf + constants).ravel() for leaf in (own.mean, own.lower, own.upper))
        table = pd.DataFrame(keys | {"mean": mean, "sd": own.sd.ravel(), "lower": lower, "upper": upper})
        return table.sort_values("group", kind="stable")

    @in_float64()
    def group_summary(self, mass: float) -> pd.DataFrame:
        check_range("mass", mass, 0, 1, open_ends=True)
        if not len(self.factors[0].labels):
            return pd.DataFrame(columns=["factor", "group", "term", "mean", "sd", "lower", "upper"])
        table = pd.concat(
            [self._own_coefficients(index, mass) for index in range(len(self.factors))], ignore_index=True
        )
        return with_mass(self.terms.with_units(table, table.term), mass)

    def shareable(self) -> "MixedFit":
        return self

    def stored(self, prior_file: Mapping[str, Any] | None = None) -> StoredModel:
        header, arrays = super().stored(self.prior.packed())
        header |= {
            "format_version": header.get("format_version", GROUPED_VERSION),
            "grouping": self.grouping.to_json(),
            "factors": [factor.to_json() for factor in self.factors],
        }
        later = Batch.joined(*self.history.later) if self.history.later else self.history.first.take(slice(0))
        sections = {"first": self.history.first._asdict(), "later": later._asdict(), "part": _packed(self.part)}
        return StoredModel(
            header, arrays | {f"{key}/{name}": a for key, each in sections.items() for name, a in each.items()}
        )

    @classmethod
    def from_stored(cls, stored: StoredModel, place: object, *, allow_code: bool, like: Any = None) -> "MixedFit":
        plain = Fitted.from_stored(stored, place, allow_code=allow_code, like=like)
        prior = CarriedPrior.load(Archive(under(stored.arrays, "carried/"), f"in {place}"), like, allow_code=allow_code)
        try:
            first, later = (Batch(**under(stored.arrays, prefix)).by_group() for prefix in ("first/", "later/"))
            fit = cls.of(
                plain,
                factors=tuple(map(Factor.from_json, stored.header["factors"])),
                history=History(first, (later,) * bool(len(later.y))),
                prior=prior,
                part=_unpacked(under(stored.arrays, "part/")),
                grouping=Grouping.from_json(stored.header["grouping"]),
            )
            rows = fit.history.rows
            counts = [len(np.bincount(codes)) for codes in rows.codes.T]
            if counts != [len(factor.labels) for factor in fit.factors] or rows.x.shape[1] != fit.encoding.num_features:
                raise ValueError("its rows do not fit its groups and columns")
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(f"{place} is damaged ({error!r}). Fit the model again, into another place.") from None
        return fit

    @classmethod
    def of(cls, plain: Fitted, **own: Any) -> "MixedFit":
        return cls(**{field.name: getattr(plain, field.name) for field in dataclasses.fields(Fitted)}, **own)


def _packed(part: Part | None) -> dict[str, np.ndarray]:
    if part is None:
        return {}
    mean, root, own, levels, process = part.populations
    arrays = {"log_weights": part.log_weights, "doubts": part.doubts, "mean": mean, "root": root}
    arrays |= {f"own/{name}": value for name, value in own.items()} | process_arrays(process)
    return arrays | {f"levels/{name}": a for name, a in (levels._asdict() if levels else {}).items() if a is not None}


def _unpacked(arrays: Mapping[str, np.ndarray]) -> Part | None:
    if not arrays:
        return None
    levels = NoiseLevels(**under(arrays, "levels/")) if under(arrays, "levels/") else None
    part = Part(
        arrays["log_weights"],
        Population(arrays["mean"], arrays["root"], under(arrays, "own/"), levels, process_from(arrays)),
        arrays["doubts"],
    )
    if not all(len(leaf) == len(part.log_weights) and np.isfinite(leaf).all() for leaf in jax.tree.leaves(part)):
        raise ValueError("its populations are not whole")
    return part
