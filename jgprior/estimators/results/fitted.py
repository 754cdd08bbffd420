"""A fitted model: the one object behind the estimators, `jgprior predict` and `jgprior summary`."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior._core.checks import check_range
from jgprior._core.compiling import quick_jit
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import in_float64
from jgprior._core.trees import from_named
from jgprior.certificates.randomised import randomised_probabilities
from jgprior.certificates.risks import floored
from jgprior.data import oddities
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.curves import check_history, check_known
from jgprior.estimators.inputs.frames import seed_of
from jgprior.estimators.inputs.setting import build_model, likelihood_of
from jgprior.estimators.records import About
from jgprior.estimators.results.beyond import doubt_beyond
from jgprior.estimators.results.stored_curves import WITHOUT_CODE, curve_of
from jgprior.estimators.results.terms import Terms, imputation_variances, readable_parameters, time_and_warp
from jgprior.grouped import curve_draws, series_update
from jgprior.grouped.curve_history import Inputs
from jgprior.grouped.series import Borrowed
from jgprior.inference import predictive
from jgprior.inference.linear import LinearRows, Site, linear_like
from jgprior.inference.predictive import Atoms, Draws, Predictive
from jgprior.inference.updating import linearised, seen_by
from jgprior.models.base import Conditional, with_noise
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.priors import members as packing
from jgprior.priors.features import Member
from jgprior.priors.gaussians import Gaussians
from jgprior.store.models import FORMAT_VERSION, RAW_VERSION, SETTINGS_VERSION, TIME_VERSION, StoredModel

LINEAR: dict[str, Any] = {"name": "auto", "args": {}}
WITHOUT_WARP = "If such values can occur, learn with warp=False (learn.warp=false)."
_ATOMS = 512
_WITHHELD = (
    "Some groups were kept apart though their labels differ only by case, spaces or a full stop. A saved model holds "
    "no labels; the fit's own warnings name them."
)


@quick_jit
def _network_outputs(model: Conditional, thetas: Any, x: Any) -> Any:
    arrays, rest = eqx.partition(thetas, eqx.is_inexact_array)
    return jax.lax.map(lambda each: model.outputs(eqx.combine(each, rest), x), arrays, batch_size=16)


def not_positive(data: Dataset) -> str:
    row = int(np.argmax(data.target <= 0))
    return (
        f"In {data.place(row)}, {data.target.name!r} is {data.target.iloc[row]:g}, but the old groups had only amounts "
        "above 0, for which the warp was learned."
    )


def _quoting(header: Mapping[str, Any]) -> list[str]:
    """Before format 5 nothing marked the lines that quote a table, so their openings are part of the stored format."""
    lines = [*header["warnings"], *header.get("about", {}).get("advice", ())]
    return [line for line in lines if re.match(r"These groups are kept apart|Column .* outside the training", line)]


def flat_draws(named: dict[str, np.ndarray]) -> np.ndarray:
    return np.hstack([np.asarray(named[name], float).reshape(len(named[name]), -1) for name in sorted(named)])


def named_draws(flat: np.ndarray, like: dict[str, Any]) -> dict[str, np.ndarray]:
    parts = np.split(flat, np.cumsum([np.size(like[name]) for name in sorted(like)])[:-1], axis=1)
    return {
        name: part.reshape(len(flat), *np.shape(like[name])) for name, part in zip(sorted(like), parts, strict=True)
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    encoding: Encoding
    likelihood_name: str
    """`auto` leaves the likelihood to the model."""
    members: tuple[Member, ...] = ()
    """The posterior of a linear model's coefficients."""
    thetas: dict[str, np.ndarray] | None = None
    """Draws or modes by name. Where there are any, predictions average over them and not over the members."""
    described: dict[str, Any] = dataclasses.field(default_factory=LINEAR.copy)
    """The model's name and arguments."""
    site: Site | None = None
    randomised: Gaussian | None = None
    """The posterior that a certificate covers."""
    about: About = dataclasses.field(default_factory=About)
    warnings: tuple[str, ...] = ()
    curve: Curve | None = None
    """With one, θ is laid out as a linear model's, but holds the curve's coefficients."""
    series: LinearRows | None = None
    """The rows, weighted by λ, if a process in time follows them or a curve reads their history."""
    reach: np.ndarray | None = None
    """Under a flexible prior, the least and the greatest of the rows' inputs, as [2, 1, features]."""

    @functools.cached_property
    def model(self) -> Any:
        encoding, is_default = self.encoding, self.described["name"] == "auto"
        likelihood = (
            likelihood_of(self.likelihood_name, encoding) if is_default or self.likelihood_name != "auto" else None
        )
        num_classes = len(encoding.classes) if encoding.classes else None
        with in_float64():
            model = build_model(self.described, self._num_weights, num_classes, likelihood)
            return with_noise(model, self.about.noise_scale)

    @property
    def _num_weights(self) -> int:
        return self.encoding.num_features if self.curve is None else len(self.curve.centre) - 1

    def with_results(self, **results: Any) -> "Fitted":
        """The same model, fitted otherwise. Building a model costs as much as predicting a fold, so it is shared."""
        found = dataclasses.replace(self, **results)
        found.__dict__["model"] = self.model
        return found

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        if not isinstance(self.model, Conditional):
            raise InputError(
                f"This needs a built-in likelihood, which the model {self.described['name']} does not have."
            )
        return self.model.likelihood

    @property
    def is_linear(self) -> bool:
        return getattr(self.model, "is_linear", False)

    @functools.cached_property
    def _like(self) -> Any:
        return self.model.init(jax.random.key(0))

    @functools.cached_property
    def flat_thetas(self) -> np.ndarray:
        thetas = self.thetas or {}
        bias = np.zeros((len(thetas["weight"]), *self.likelihood.output_shape))
        return flat_draws({"bias": bias, **thetas})

    def atoms(self, *, whole: bool = False, count: int = _ATOMS) -> list[tuple[Member | None, Atoms]]:
        if self.thetas is not None:
            return [(None, Atoms.of_draws(self.likelihood, self.flat_thetas))]
        whole = whole or self.curve is not None
        shares = np.array([np.exp(member.gaussians.log_weights / 2).sum() for member in self.members])
        counts = count * shares / shares.sum() / (2 if self.likelihood.is_normal and not whole else 1)
        return [
            (each, Atoms.of(self.likelihood, each.gaussians, n, whole=whole))
            for each, n in zip(self.members, counts, strict=True)
        ]

    @functools.cached_property
    def _atoms(self) -> list[tuple[Member | None, Atoms]]:
        return self.atoms()

    def _borrowed(self, rows: LinearRows, atoms: Any) -> list[Borrowed | None]:
        """For each member's atoms."""
        return [
            member and member.process and series_update.borrowed(self.likelihood, member, self.series, rows)
            for member, _ in atoms
        ]

    def predictive(self, rows: LinearRows, doubt: Any = 0.0, atoms: Any = None, borrowed: Any = None) -> Predictive:
        likelihood = self.likelihood
        if self.curve is not None:
            ((_, draws),) = atoms or self._atoms
            return curve_draws.of_one_group(likelihood, self.curve, draws.log_weights, draws.thetas, rows, self.series)
        if not self.is_linear:
            named = self.thetas or {}
            outputs = np.asarray(_network_outputs(self.model, from_named(named, self._like, 1), rows.x))
            own = {name: named[name] for name in likelihood.parameters()}
            return Predictive.of(likelihood, np.zeros(len(outputs)), outputs, own, rows.column)
        parts, atoms = [], atoms or self._atoms
        for (member, each), lent in zip(atoms, borrowed or self._borrowed(rows, atoms), strict=True):
            seen = rows if member is None else seen_by(member, rows)
            seen, variance = (seen, 0.0) if lent is None else lent.applied(likelihood, seen)
            part = each.predictive(
                likelihood, seen.x, seen.column, seen.offset, seen.log_noise, doubt + variance, lent and lent.taken
            )
            parts.append(part.unwarped(member and member.box_cox))
        return parts[0] if len(parts) == 1 else Predictive.joined(parts)

    def _joint_under(self, member: Member | None, thetas: np.ndarray, rows: LinearRows, draws: Draws) -> Predictive:
        likelihood, atoms = self.likelihood, [(member, Atoms(np.zeros(len(thetas)), thetas, None))]
        if member is None or member.process is None:
            return self.predictive(rows, atoms=atoms)
        lent = series_update.borrowed(likelihood, member, self.series, rows, draws)
        mixture = self.predictive(rows, atoms=atoms, borrowed=[lent._replace(variance=0 * lent.variance)])
        log_scale = thetas[:, 1:2] if likelihood.is_normal and likelihood.parameters() else 0.0
        return mixture.moved(lent.wandering(likelihood, log_scale))

    def joint(self, rows: LinearRows, codes: np.ndarray, draws: Draws) -> Predictive:
        """Each atom is one draw of the whole posterior."""
        if self.has_draws or not self.members:
            chosen = self.own_draws(draws)
            if not self.is_linear:
                return self.predictive(rows).of_atoms(chosen)
            return self._joint_under(None, self.flat_thetas[chosen], rows, draws)
        totals = [np.logaddexp.reduce(member.gaussians.log_weights) for member in self.members]
        counts = np.bincount(draws.choices(np.array([totals]))[0], minlength=len(totals))
        parts = [
            self._joint_under(member, member.gaussians.draws(count, draws.rng), rows, draws._replace(size=count))
            for member, count in zip(self.members, counts, strict=True)
            if count
        ]
        return Predictive.joined(parts).of_atoms(draws.rng.permutation(draws.size))

    def own_draws(self, draws: Draws) -> np.ndarray:
        """Places among a sampler's draws, in random order. None repeats until all have been used."""
        if not self.has_draws:
            raise InputError(
                "This fit kept only modes, so it has no posterior to draw from. Fit it with the default method."
            )
        return np.resize(draws.rng.permutation(len(next(iter((self.thetas or {}).values())))), draws.size)

    @property
    def draw_size(self) -> int:
        """The numbers that one joint draw takes, beside those of the rows that are asked about."""
        return len(self.series.y) if self.series else 0

    def unknowns(self, data: Dataset) -> Iterator[tuple[np.ndarray, Any]]:
        """Variances of the outputs, each with labels for the rows that share it, or None.

        An unknown value could be any of the known ones; an unseen category, something beyond them too.
        """
        encoding = self.encoding
        lacks_any = encoding.has_noisy_fills and any(pd.isna(data.arrays[name]).any() for name in encoding.imputed)
        if self.about.doubts and lacks_any:
            yield imputation_variances(encoding, self.likelihood, self.of_one_group.coefficients(), data.arrays), None
        for name, variance in self.about.doubts.items():
            column, values = encoding.by_name[name], data.arrays[name]
            is_missing = pd.isna(values)
            yield variance * is_missing * (encoding.adds_noise(column) and name not in encoding.imputed), None
            if column.levels is not None:
                count = max(len(column.levels), 2)
                yield variance * (count + 1) / (count - 1) * ((column.codes(values) < 0) & ~is_missing), values

    def _doubt(self, data: Dataset) -> np.ndarray:
        return sum((variances for variances, _ in self.unknowns(data)), np.zeros(len(data)))

    @property
    def mixture(self) -> tuple[Member, ...]:
        """The members whose form a prediction takes."""
        return self.members

    @property
    def time_feature(self) -> int | None:
        """The place of the time among the features."""
        return None if self.about.time is None else int(self.encoding.features_of([self.about.time]).argmax())

    @property
    def of_one_group(self) -> "Fitted":
        """What predicts rows that name no group."""
        return self

    @property
    def is_flexible(self) -> bool:
        return any(member.warp is not None for member in self.mixture)

    @property
    def is_warped(self) -> bool:
        return any(member.box_cox is not None for member in self.mixture)

    def doubt_beyond(self, x: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        """By row and numeric feature."""
        reach = np.full((2, 1, x.shape[1]), np.nan) if self.reach is None else self.reach
        return doubt_beyond(self.likelihood, self.mixture, self.encoding, x, lambda _: reach)

    def codes(self, data: Dataset) -> np.ndarray:
        """Of each row's group in each factor. Every unseen group has a negative one of its own."""
        return np.zeros((len(data), 1), int)

    def _group_numbers(self, data: Dataset) -> np.ndarray:
        """The known groups come first."""
        return np.zeros(len(data), int)

    def counted(self, data: Dataset) -> Dataset:
        """With its times checked, and counted as the model counts them. An unknown group starts with these rows."""
        if self.about.time is not None:
            clock.check_times(data, self.about.time)
        if (name := self.encoding.relative) is None or data.is_counted:
            return data
        groups = self._group_numbers(data)
        return clock.counted_from(data, name, clock.first_times(data, name, groups, self.about.origins or ())[groups])

    def _rows_at_once(self, count: int) -> int:
        return count if self.curve is not None and self.curve.reads_history else predictive.MANY_ROWS

    def _blocks(self, data: Dataset) -> Iterator[tuple[slice, Dataset]]:
        if not len(data):
            raise InputError("There are no rows to predict for.")
        # Each block costs a pass over any series, so it is at least as long.
        size = max(8 * self._rows_at_once(len(data)), len(self.series.y) if self.series else 0)
        data = self.counted(data)
        for start in range(0, len(data), size):
            yield (rows := slice(start, start + size)), data if len(data) <= size else data.take(rows)

    @in_float64()
    def ask_encoded(
        self, rows: LinearRows, question: Any, values: Any = None, doubt: Any = 0.0, *, doubts_beyond: bool = True
    ) -> np.ndarray:
        doubt = np.broadcast_to(doubt + (self.doubt_beyond(rows.x).sum(1) if doubts_beyond else 0), len(rows.x))
        answers, borrowed = [], self._borrowed(rows, self._atoms) if self.about.time else []
        for start in range(0, len(rows.x), size := self._rows_at_once(len(rows.x))):
            block = slice(start, start + size)
            mixture = self.predictive(
                rows.take(block), doubt[block], None, [own and own.take(block) for own in borrowed]
            )
            answers.append(mixture.ask(question, None if values is None else values[block]))
        return np.concatenate(answers)

    def ask(self, data: Dataset, question: Any, values: Any = None, *, doubts_beyond: bool = True) -> np.ndarray:
        """A question to each row's predictive distribution, in the model's own scale."""
        answers = []
        for rows, part in self._blocks(data):
            linear = LinearRows.of(self.encoding.inputs(part.features), np.zeros(len(part)), self.encoding.extras(part))
            given = None if values is None else np.asarray(values[rows], float)
            answers.append(self.ask_encoded(linear, question, given, self._doubt(part), doubts_beyond=doubts_beyond))
        return np.concatenate(answers)

    def _by_own_model(self, data: Dataset) -> Any:
        from jgprior.inference import predict

        with in_float64():
            thetas = from_named(self.thetas or {}, self._like, 1)
            found = [predict(self.model, thetas, self.encoding.rows(part)) for _, part in self._blocks(data)]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    def floored(self, probabilities: np.ndarray) -> np.ndarray:
        return floored(probabilities, self.about.floor or 0.0, probabilities.shape[1])

    def probabilities(self, data: Dataset) -> np.ndarray:
        if not isinstance(self.model, Conditional):
            return self.floored(self._by_own_model(data).probabilities)
        return self.floored(self.ask(data, predictive.probabilities))

    def randomised_probabilities(self, data: Dataset, seed: int | None) -> np.ndarray:
        if self.randomised is None:
            raise InputError(
                "Only a model with a PAC-Bayes certificate has a randomised predictor. Fit with --certify."
            )
        with in_float64():
            key = jax.random.key(np.random.default_rng(None if seed is None else seed_of(seed)).integers(2**62))
            found = [
                randomised_probabilities(
                    jax.random.fold_in(key, rows.start),
                    self.model,
                    self._like,
                    self.randomised,
                    self.encoding.rows(part),
                )
                for rows, part in self._blocks(data)
            ]
        return self.floored(np.concatenate(found))

    def mean_and_sd(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.model, Conditional):
            mean, sd = self._by_own_model(data)[1:]
            return mean * self.encoding.target.scale + self.encoding.target.mean, sd * self.encoding.target.scale
        mean, sd = self.ask(data, predictive.mean_and_sd).T * self.encoding.target.scale
        return self.mean(data) if self.is_flexible else mean + self.encoding.target.mean, sd

    def mean(self, data: Dataset) -> np.ndarray:
        """Doubt beyond a flexible model's range is left out. On a logarithmic scale it would only drag the mean up."""
        if not isinstance(self.model, Conditional):
            return self.mean_and_sd(data)[0]
        mean = self.ask(data, predictive.mean_and_sd, doubts_beyond=False)[:, 0]
        return mean * self.encoding.target.scale + self.encoding.target.mean

    def interval(self, data: Dataset, mass: float) -> np.ndarray:
        """Central, from the predictive distribution's own quantiles. For ordered classes, their places."""
        check_range("mass", mass, 0, 1, open_ends=True)
        levels, target = ((1 - mass) / 2, (1 + mass) / 2), self.encoding.target
        if self.likelihood.has_classes:
            if not self.likelihood.is_ordered:
                raise InputError("Classes without an order have no interval. Read their probabilities instead.")
            below = np.cumsum(self.probabilities(data), axis=1)[:, :-1]
            return np.column_stack([(below < level).sum(1) for level in levels])
        ends = [self.ask(data, predictive.quantile, np.full(len(data), level)) for level in levels]
        interval = np.column_stack(ends) * target.scale + target.mean
        return np.maximum(interval, np.finfo(float).tiny) if self.is_warped else interval  # but for rounding, it is

    def survival(self, data: Dataset, time: Any) -> np.ndarray:
        if not self.likelihood.is_censored:
            raise InputError(f"Survival is for the weibull likelihood, but this model has {self.likelihood.name}.")
        check_range("time", time)
        return np.clip(1 - self.ask(data, predictive.cdf, np.broadcast_to(time, len(data))), 0, 1)

    def losses(self, data: Dataset) -> np.ndarray:
        """−ln of each row's predictive density, in the target's own units."""
        labels = self.encoding.labels(data.target)
        if self.about.floor is not None or (self.encoding.classes and not isinstance(self.model, Conditional)):
            return -np.log(self.probabilities(data)[np.arange(len(data)), labels])
        return self.ask(data, predictive.losses, labels) + np.log(self.encoding.target.scale)

    def surprises(self, data: Dataset) -> tuple[list[str], list[str]]:
        """On these rows' missing and unseen values, and on those that lie far out."""
        if data.column is not None and not self.likelihood.is_censored:
            row = self.likelihood.first_invalid(np.zeros(len(data)), data.column.to_numpy(float))
            if row is not None:
                raise InputError(
                    f"In {data.place(row)}, the {data.role} {data.column.name!r} is {data.column.iloc[row]:g}. A "
                    "prediction needs one that is above 0."
                )
        if self.curve is not None:
            check_known(data, self.encoding)
        surprises = self.encoding.surprises(data.features)
        far = list(oddities.far_values(self.counted(data), self.encoding, is_flexible=self.is_flexible))
        if self.is_warped and data.target is not None and (data.target <= 0).any():
            line = (
                f"{not_positive(data)} It counts as a very small amount, and predictions stay above 0. {WITHOUT_WARP}"
            )
            (far if (data.target < 0).any() else surprises).append(line)
        return surprises, far

    def seen_inputs(self, codes: np.ndarray) -> Inputs:
        """The rows that it holds of these groups."""
        return Inputs.of_one_group(self.series.x if self.series else np.zeros((0, self.encoding.num_features)))

    def cautions(self, data: Dataset) -> tuple[list[str], list[str]]:
        """`surprises`, for rows that are to be predicted."""
        found = self.surprises(data)
        if self.curve is not None and self.curve.reads_history and len(data):
            asked = Inputs(self.encoding.inputs(data.features), self.codes(data)[:, 0])
            check_history(self.curve, self.seen_inputs(np.unique(asked.groups)), asked, data.place)
        return found

    def coefficients(self) -> Gaussians:
        if not self.is_linear:
            raise InputError(f"Only a linear model has coefficients, and this one is {self.described['name']}.")
        if self.members:
            return linearised(self.likelihood, self.members)
        flat, like = self.flat_thetas, linear_like(self.likelihood, self._num_weights)
        # Modes have no spread to report, and stand out by repeating each other.
        spread = (flat - flat.mean(0)).T / len(flat) ** 0.5 if self.has_draws else np.full((flat.shape[1], 1), np.nan)
        return Gaussians(np.zeros(1), flat.mean(0)[None], spread[None], like)

    @property
    def has_draws(self) -> bool:
        return self.thetas is not None and len(np.unique(flat_draws(self.thetas)[:, -8:], axis=0)) > 20

    @property
    def terms(self) -> Terms:
        if self.curve is not None:
            return Terms.of_curve(self.curve, self.encoding, self.likelihood)
        return Terms.of(self.encoding, self.likelihood)

    @property
    def parameters(self) -> dict[str, float]:
        """The noise, dispersion or shape, at the posterior's centre; and those of any process in time or warp."""
        own = readable_parameters(self.encoding, self.likelihood, self.coefficients().mean)
        return own | time_and_warp(self.encoding, self.likelihood, self.mixture, self.about.time)

    @property
    def label_columns(self) -> list[str]:
        """Those that name each row's groups."""
        return []

    def but(self, **changes: Any) -> "Fitted":
        return dataclasses.replace(self, **changes)

    def summary(self, mass: float) -> pd.DataFrame:
        found = self.coefficients()
        draws = self.flat_thetas if self.has_draws and not self.members else None
        return self.terms.summary(found, mass, draws)

    def generator(self, random_state: Any) -> np.random.Generator:
        """For draws. One seed gives independent streams under different posteriors, and None a fresh one."""
        if random_state is None:
            return np.random.default_rng()
        if not self.is_linear:
            return np.random.default_rng(seed_of(random_state))
        coefficients, target = self.coefficients(), self.encoding.target
        # Rounded, so that the same rows give the same draws in any order.
        moments = np.round([coefficients.mean, np.linalg.norm(coefficients.spreads, axis=1)], 4) + 0.0
        units = f"{target.mean:.7g} {target.scale:.7g}".encode()
        return np.random.default_rng([seed_of(random_state), zlib.crc32(moments.tobytes() + units)])

    def draws(self, count: int, seed: Any = 0) -> np.ndarray:
        """Flattened θ of a linear model. A sampler's own come in random order, and may be fewer than `count`."""
        rng = self.generator(seed)
        return self.coefficients().draws(count, rng) if self.members else rng.permutation(self.flat_thetas)[:count]

    @property
    def _format_version(self) -> int:
        if self.encoding.has_settings or (self.curve and self.curve.reads_history):
            return SETTINGS_VERSION
        if self.about.time is not None or self.is_warped or self.encoding.has_days:
            return TIME_VERSION
        return RAW_VERSION if self.encoding.is_raw or self.curve is not None else FORMAT_VERSION

    def shareable(self) -> "Fitted":
        """Without what was noted about its table's labels and cells. A model that holds its rows stays as it is."""
        if self.series is not None:
            return self
        about, private = self.about, {*self.about.notes, *(self.about.private or ())}
        warnings = dict.fromkeys(_WITHHELD if line in private else line for line in self.warnings)
        advice = tuple(line for line in about.advice if line not in private)
        return self.with_results(about=about.but(notes=(), advice=advice, private=()), warnings=tuple(warnings))

    def stored(self, prior_file: Mapping[str, Any] | None = None) -> StoredModel:
        """`prior_file` has the arrays of the carried prior that it was fitted under."""
        described, arrays = packing.pack(self.members)
        header = {
            "encoding": self.encoding.to_json(),
            "model": self.described,
            "likelihood": self.likelihood_name,
            "members": described,
            "by_thetas": self.thetas is not None,
            "about": self.about.to_json(),
            "warnings": self.warnings,
        } | ({"format_version": self._format_version} if self._format_version > FORMAT_VERSION else {})
        parts = {
            "member": arrays,
            "carried": prior_file or {},
            "theta": self.thetas or {},
            "series": self.series._asdict() if self.series else {},
            "rows": {} if self.reach is None else {"reach": self.reach},
            "site": self.site._asdict() if self.site else {},
            "randomised": {"centre": self.randomised.centre, "root": self.randomised.root} if self.randomised else {},
        }
        return StoredModel(
            header, {f"{part}/{name}": np.asarray(a) for part, each in parts.items() for name, a in each.items()}
        )

    @classmethod
    def from_stored(cls, stored: StoredModel, place: object, *, allow_code: bool, like: Any = None) -> "Fitted":
        header, under = stored.header, lambda prefix: packing.under(stored.arrays, prefix)
        try:
            if catalog.is_import_path(name := header["model"]["name"]) and not allow_code:
                raise InputError(
                    f"The model of {place} is the code {name}. If you trust it, add --allow-code (allow_code=True)."
                )
            found = cls(
                Encoding.from_json(header["encoding"]),
                header.get("likelihood", "auto"),
                packing.unpack(header.get("members", ()), under("member/"), None if like is WITHOUT_CODE else like),
                under("theta/") if header.get("by_thetas", True) else None,
                header["model"],
                Site(**under("site/")) if under("site/") else None,
                Gaussian(**under("randomised/")) if under("randomised/") else None,
                About.from_json({"private": _quoting(header)} | header.get("about", {})),
                tuple(header["warnings"]),
                series=LinearRows(**under("series/")) if under("series/") else None,
                reach=under("rows/").get("reach"),
            )
            if found.about.curve is not None:
                likelihood = likelihood_of(found.likelihood_name, found.encoding)
                found = found.but(
                    curve=curve_of(found.about.curve, found.encoding, likelihood, place, like, allow_code)
                )
            if found.thetas is not None and not (found.is_linear and found.described["name"] == "auto"):
                with in_float64():
                    from_named(found.thetas, found._like, 1)  # checks the shapes
            if not (found.thetas or found.members):
                raise ValueError("it has no parameters")
            return (
                found._with_version_1_certificate(under("posterior/"))
                if "about" not in header and under("posterior/")
                else found
            )
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(f"{place} is damaged ({error!r}). Fit the model again, into another place.") from None

    def _with_version_1_certificate(self, arrays: dict[str, np.ndarray]) -> "Fitted":
        from jgprior._core.trees import flatten

        with in_float64():
            flat = lambda part: np.asarray(flatten(from_named(packing.under(arrays, f"{part}."), self._like)))
            root = np.linalg.inv(arrays["root"]) if "root" in arrays else flat("scale")
            return dataclasses.replace(self, randomised=Gaussian(flat("loc"), root))  # type: ignore[arg-type]
