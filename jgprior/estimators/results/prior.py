"""A prior carried from earlier data, with the encoding and the likelihood that it was learned for."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jgprior import _catalog as catalog
from jgprior import _defaults, priors
from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior._core.trees import named_parameters
from jgprior._files import write_arrays
from jgprior.data.dataset import Dataset, Format
from jgprior.data.encoding import MAX_LEVELS, Column, Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import announce
from jgprior.estimators.records import About, Overview, Provenance
from jgprior.estimators.results import draws
from jgprior.estimators.results.fitted import DEFAULT_MODEL, Fitted
from jgprior.estimators.results.marginal import marginal
from jgprior.estimators.results.overview import as_frame, overview_of_new_group
from jgprior.estimators.results.profiles import profile
from jgprior.estimators.results.stored_curves import WITHOUT_CODE, curve_of
from jgprior.estimators.results.terms import input_variances, with_mass
from jgprior.estimators.results.worth import effective_size, worth
from jgprior.estimators.spec import Option
from jgprior.grouped.fitting.convergence import Convergence
from jgprior.grouped.posterior.conditioning import condition
from jgprior.models.curves import Curve
from jgprior.models.layout import coefficient_indices, linear_like
from jgprior.models.table import Table
from jgprior.priors import files
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.population_gaussians import linear_gaussians, submodel_of
from jgprior.priors.populations import PopulationPosterior, Submodel, with_total_weight

VAGUE_SCALE = 3.0
"""On the link scale, per standard deviation of an input: for a vague component, or a column new to the prior."""
_VAGUE_FACTOR = 5
_MAX_STORED_INFORMATION = 64
"""Coefficients."""
_PLAIN_KINDS = "normal", "laplace", "multivariate_normal", "flat"
FROM_ARRAYS = (
    "The prior was learned from arrays, so the columns keep their own units and order. If those arrays were "
    "standardised, do the same to these columns (data.standardise=true)."
)
SUMMARIES = {
    "new group": "These are a new group's coefficients, so their intervals include the spread between groups.",
    "population": "These are the population's effects: the average over all groups, with its uncertainty.",
}
NO_OVERVIEW = (
    "This prior's file does not tell the uncertainty about the population from the variation between its groups, so it "
    "has no intervals for either. Learn it again with learn_prior to get them."
)


def _novelties(column: Column, values: Any) -> Column | None:
    """What a table has in this column that the prior's data lacked: new categories, or any variation."""
    if column.levels is not None:
        unseen = pd.Series(values[column.codes(values) < 0]).dropna().astype(str).value_counts().index[:MAX_LEVELS]
        return (
            Column(column.name, tuple(sorted(unseen)), (0.0,) * len(unseen), format=column.format)
            if len(unseen)
            else None
        )
    present = values[~np.isnan(values)]
    if column.scale or not len(present):
        return None
    varying = Column.fit(column.name, np.append(present, column.mean), True)
    return dataclasses.replace(varying, mean=column.mean, format=column.format) if varying.scale else None


def _typical_error(encoding: Encoding) -> float:
    """Of the old studies, as encoded. The mean is capped, so that one study that says nothing does not rule it."""
    if encoding.role != "stderr" or encoding.extra is None:
        return 0.0
    errors = encoding.extra
    return max(1.0, min(errors.mean, 10 * (errors.low or errors.mean)) / encoding.target.scale)


def _vague_beside(learned: Fitted) -> Gaussians:
    """Around its intercept and slopes of zero, and far wider than both it and a study's error."""
    prior = learned.coefficients
    centre, sds = prior.mean, prior.sds
    indices = coefficient_indices(learned.likelihood, len(centre))
    scales = np.maximum(1.0, sds)
    scales[indices] = np.maximum(
        VAGUE_SCALE, _VAGUE_FACTOR * np.maximum(sds[indices], _typical_error(learned.encoding))
    )
    centre[indices[1:]] = 0
    return Gaussians.independent(centre, scales, prior.like)


def _extended(submodel: Submodel, count: int) -> Submodel:
    """With `count` more inputs, about which it is vague."""
    mean, root = submodel.populations[:2]
    zeros = np.zeros((len(mean), count, *mean.shape[2:]))
    mean, size, added = np.concatenate([mean, zeros], axis=1), mean[0].size, zeros[0].size
    flat = np.pad(root.reshape(len(root), size, -1), ((0, 0), (0, added), (0, added)))
    flat[:, size:, root.shape[-1] :] = VAGUE_SCALE * np.eye(added)
    populations = submodel.populations._replace(mean=mean, root=flat.reshape(*mean.shape, -1))
    return submodel._replace(populations=populations, mean_roots=np.zeros((len(mean), size + added, 0)))


def is_from_arrays(path: files.PathLike) -> bool:
    """A trained family with no encoding met its columns as they were. A plain normal may be meant for standard ones."""
    header = priors.describe(path)
    return header["encoding"] is None and header["base"]["kind"] not in _PLAIN_KINDS


@dataclasses.dataclass(frozen=True, eq=False)
class CarriedPrior:
    """What `learn_prior` returns, and what a prior file holds. Give it to an estimator as `prior=`."""

    base: Any
    """Weighted populations, or else an ordinary prior over the encoded model's θ."""
    encoding: Encoding | None
    lam: float = 1.0
    tilt_weight: float = 0.0
    """The w of a tilt exp(−w·n·J) under a new group's own rows."""
    _: dataclasses.KW_ONLY
    checksums: tuple[str, ...] = ()
    record: Provenance = dataclasses.field(default_factory=Provenance)
    curve: Curve | None = None

    def __deepcopy__(self, memo: Any) -> "CarriedPrior":
        return self  # it is immutable, so scikit-learn's `clone` need not copy it

    def __repr__(self) -> str:
        return f"CarriedPrior({self.description!r})"

    def with_record(self, **changes: Any) -> "CarriedPrior":
        return dataclasses.replace(self, record=self.record.but(**changes))

    @property
    def description(self) -> str:
        return self.record.description or "a prior from a file"

    @property
    def method(self) -> str:
        """`integration` if the mean and the spread were sampled, or their hyperprior given; else `descent`."""
        return self.record.method or "descent"

    @property
    def convergence(self) -> Convergence | None:
        return self.record.convergence

    @property
    def converged(self) -> bool | None:
        """None if its file does not say."""
        return None if self.convergence is None else self.convergence.converged

    @property
    def log_evidence(self) -> float:
        """Of the old rows at the linear fit's optimum, in the target's units and without the hyperprior.

        It is NaN for fitted sites, whose rows are not at hand, and if its file does not say.
        """
        return np.nan if self.record.log_evidence is None else self.record.log_evidence

    @property
    def notes(self) -> list[str]:
        return list(self.record.notes or ())

    @property
    def likelihood_name(self) -> str:
        return self.record.likelihood or "auto"

    @property
    def described(self) -> dict[str, Any]:
        """The model that it is for. A file can name only a built-in."""
        stored = self.record.model or DEFAULT_MODEL
        if stored.get("name") not in ("auto", *catalog.MODELS):
            return DEFAULT_MODEL
        noise = {} if self.record.noise_scale is None else {"noise_scale": self.record.noise_scale}
        return {"name": stored["name"], "args": {**stored.get("args", {}), **noise}}

    @functools.cached_property
    def template(self) -> Fitted:
        """A model with nothing fitted, of the kind that this prior is for."""
        if self.encoding is None:
            raise InputError("This prior has no encoding of a table, so it can only be fitted. Use learn_prior's.")
        described = self.described
        if described["name"] == "auto" and described["args"] and self.likelihood_name == "auto":
            classes = len(self.encoding.classes or ())
            described = described | {"name": "softmax" if classes > 2 else "logistic" if classes else "linear"}
        about = About(time=self.record.time)
        return Fitted(self.encoding, self.likelihood_name, described=described, curve=self.curve, about=about)

    @functools.cached_property
    def submodels(self) -> tuple[Submodel, ...]:
        """Empty unless it is populations, or Gaussians over a linear model's θ."""
        if isinstance(self.base, PopulationPosterior):
            return self.base.submodels
        model = self.template.model
        if not (self.template.is_linear and model.intercept):
            return ()
        with in_float64():
            gaussians = Gaussians.of(self.base, linear_like(model.likelihood, model.num_features))
        if gaussians is None:
            return ()
        has_vague = bool(self.record.vague)
        pieces = (gaussians.take(slice(-1)), gaussians.take([-1])) if has_vague else (gaussians,)
        return with_total_weight([submodel_of(model.likelihood, piece) for piece in pieces], 1.0)

    @functools.cached_property
    def options(self) -> set[Option]:
        chosen = {
            Option.CURVE: self.record.curve is not None,
            Option.FLEXIBLE: isinstance(self.base, PopulationPosterior)
            and any(each.has_network for each in self.submodels),
            Option.TIME: self.record.time is not None,
            Option.WARP: self.is_warped,
        }
        return {option for option, is_chosen in chosen.items() if is_chosen}

    @functools.cached_property
    def density(self) -> Any:
        """Over the model's θ, for a prior that has no `options`."""
        return linear_gaussians(self.submodels) if isinstance(self.base, PopulationPosterior) else self.base

    def with_submodels(self, submodels: Sequence[Submodel], **changes: Any) -> "CarriedPrior":
        return dataclasses.replace(self, base=PopulationPosterior(tuple(submodels)), **changes)

    def without_vague_component(self) -> "CarriedPrior":
        """What was learned."""
        if not self.record.vague:
            return self
        record = self.record.but(vague=None, worth=None)
        if not self.submodels:
            return dataclasses.replace(self, base=self.base.components[0], record=record)
        return self.with_submodels(with_total_weight(self.submodels[:-1], 1.0), record=record)

    def with_vague_component(self, weight: float) -> "CarriedPrior":
        """Mixed with a wide normal, which takes over when a group conflicts with the rest. It replaces any other."""
        check_range("vague", weight, 0, 0.99)
        if not weight or weight == self.record.vague:
            return self
        learned = self.without_vague_component()
        record = learned.record.but(vague=weight, worth=None)
        if not learned.submodels:
            from jgprior.learning import with_vague_component

            return dataclasses.replace(learned, base=with_vague_component(learned.base, weight), record=record)
        first, new_group = learned.submodels[0], learned.without_rows()
        vague = submodel_of(new_group.likelihood, _vague_beside(new_group), is_linear=first.predictor.is_linear)
        vague = vague.with_process(first.likeliest.process, first.time_index)
        vague = vague._replace(predictor=first.predictor, box_cox=first.box_cox).weighted(weight)
        return learned.with_submodels([*with_total_weight(learned.submodels, 1 - weight), vague], record=record)

    def with_worth(self, information: np.ndarray) -> "CarriedPrior":
        """From one row's Fisher information, which is kept if it is small."""
        kept = tuple(information.tolist()) if len(information) <= _MAX_STORED_INFORMATION else None
        return self.with_record(worth=worth(self.without_rows(), information), information=kept)

    def for_table(self, data: Dataset) -> "CarriedPrior":
        """With the table's own name for the likelihood's column, and vague about whatever is new in it."""
        return self._with_column_of(data)._with_novelties(data)._with_support_for(data)

    @property
    def is_warped(self) -> bool:
        return isinstance(self.base, PopulationPosterior) and self.submodels[0].box_cox is not None

    def _with_support_for(self, data: Dataset) -> "CarriedPrior":
        """A target of zero or less rules the warp out, which leaves any submodels that were learned without it."""
        if not (self.is_warped and data.target.dtype.kind == "f" and (data.target <= 0).any()):
            return self
        kept = [each._replace(box_cox=None) for each in self.submodels if each.box_cox and each.box_cox.power == 1]
        return self.with_submodels(with_total_weight(kept, 1.0)) if kept else self

    def _with_column_of(self, data: Dataset) -> "CarriedPrior":
        encoding = self.encoding
        if not (encoding and encoding.extra and encoding.role == data.role) or encoding.extra.name == data.column.name:
            return self
        name = str(data.column.name)
        extra = dataclasses.replace(encoding.extra, name=name, format=data.formats.get(name, Format()))
        return dataclasses.replace(self, encoding=dataclasses.replace(encoding, extra=extra))

    def _with_novelties(self, data: Dataset) -> "CarriedPrior":
        if self.encoding is None or not self.submodels or self.encoding.is_raw:
            return self
        novelties = (_novelties(column, data.arrays[name]) for name, column in self.encoding.by_name.items())
        added = tuple(column for column in novelties if column)
        if not added:
            return self
        encoding = dataclasses.replace(self.encoding, columns=self.encoding.columns + added)
        count = encoding.num_features - self.encoding.num_features
        return self.with_submodels([_extended(each, count) for each in self.submodels], encoding=encoding)

    @functools.cached_property
    @in_float64()
    def _without_rows(self) -> Fitted:
        template = self.template
        if not self.submodels:
            return template.but(thetas=jax.device_get(named_parameters(self.base.sample(jax.random.key(0), 1000))))
        gaussians, no_rows = linear_gaussians(self.submodels), Table.of(np.zeros((0, template.encoding.num_features)))
        by_column = input_variances(template.encoding, template.likelihood, gaussians) if self.curve is None else {}
        about = About(input_variances=by_column, curve=self.record.curve, time=self.record.time).named_as(self.record)
        return template.but(
            gaussians=gaussians, groups=condition(template.likelihood, self.submodels, no_rows), about=about
        )

    def without_rows(self) -> Fitted:
        """The model of a new group of which nothing has been seen."""
        return self._without_rows

    @property
    def overview(self) -> Overview:
        return self.record.overview or overview_of_new_group(self.without_rows())

    def summary(self, mass: float = _defaults.MASS, *, of: str | None = None) -> pd.DataFrame:
        """Coefficients in the columns' own units. A flexible prior's are only average slopes: see `profile`.

        Args:
            of: `"new group"` gives the range of one new group's coefficients, which is mostly the spread between
                groups. `"population"` gives their average over all groups, with its uncertainty, as a mixed model
                reports its fixed effects. The default is the first, with a note that says so.
        """
        if of not in (None, *SUMMARIES):
            raise InputError(f"`of` must be 'new group' or 'population', but got {of!r:.60}.")
        if of == "population":
            table = with_mass(self.template.terms.with_ratios(as_frame(self.overview.effects, mass)), mass)
            table.attrs["widened"] = dict(self.record.widened or {})
            if self.record.overview is None:
                announce([], [NO_OVERVIEW])
        else:
            table = self.without_rows().summary(mass)
            pointer = 'For the population\'s effects, pass of="population"; of="new group" gives these with no note.'
            if Option.FLEXIBLE in self.options:
                pointer += " This prior is not linear, so read its curve with profile()."
            if of is None:
                announce([], [f"{SUMMARIES['new group']} {pointer}"])
        table.attrs["shows"] = SUMMARIES[of or "new group"]
        return table

    def profile(self, mass: float = _defaults.MASS) -> pd.DataFrame:
        """A new group's curve along each numeric input, which describes a flexible prior as slopes cannot.

        The other numbers are at their means, and the categories at their commonest. The columns are input, value, mean,
        lower and upper; the interval is that of a new row. For classes, the mean is the chance of the last.
        """
        return profile(self.without_rows(), mass)

    @property
    def parameters(self) -> dict[str, float]:
        """A typical group's noise, dispersion or shape; any process's sds and lengths; and any warp's power."""
        return self.without_rows().parameters

    def sample(self, num: int, random_state: int | None = 0) -> pd.DataFrame:
        """The coefficients of `num` new groups, with the terms of `summary` as columns."""
        return draws.coefficients(self.without_rows(), num, random_state)

    @property
    def worth(self) -> float:
        """In rows: in trials for the binomial, and in units of exposure for counts. NaN if its file does not say."""
        if self.record.worth is not None:
            return float(self.record.worth)
        if self.record.method is None or not self.submodels:
            return np.nan
        information = self.record.information
        return worth(self.without_rows(), None if information is None else np.array(information))

    def effective_size(self, sigma: float | None = None, *, at: Mapping[str, Any] | None = None) -> float:
        """ELIR, the measure that RBesT reports: in subjects, or in units of exposure. `worth` is by moments.

        Args:
            sigma: One subject's sd, for studies that were given by their standard errors.
            at: The values of any covariates.
        """
        return effective_size(marginal(self.without_rows(), at), sigma)

    def packed(self) -> dict[str, np.ndarray]:
        """The arrays of its file."""
        return files.packed(
            self.base,
            encoding=self.encoding and self.encoding.to_json(),
            source=self.record.to_json(),
            checksums=self.checksums,
            lam=float(self.lam),
            tilt_weight=float(self.tilt_weight),
            format_version=files.TABLE_VERSION,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a prior file, which holds no rows and no code."""
        write_arrays(Path(path), self.packed())

    @classmethod
    def unloaded(cls, path: files.PathLike | files.Archive) -> "CarriedPrior":
        """All but the base."""
        header = priors.describe(path)
        try:
            encoding = Encoding.from_json(header["encoding"]) if header["encoding"] else None
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"The encoding in {path} was not written by `jgprior learn-prior`, so it cannot be applied."
            ) from None
        try:
            record = Provenance.of_source(header["source"])
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Save or learn the prior again.") from None
        return cls(
            None, encoding, header["lam"], header["tilt_weight"], checksums=tuple(header["checksums"]), record=record
        )

    @classmethod
    @in_float64()
    def load(
        cls,
        path: files.PathLike | files.Archive,
        like: Any = None,
        encoding: Encoding | None = None,
        *,
        allow_code: bool = False,
    ) -> "CarriedPrior":
        """`encoding` serves a file that has none. `like` is your own network or curve, if it was learned with one."""
        prior = cls.unloaded(path)
        if priors.describe(path)["tilts"]:
            raise InputError(
                f"{path} has a tilt, which needs a reference. Name it in the config, as in prior=jensen_gap "
                "prior.reference=pool; prior.strength=0 with that leaves the base alone."
            )
        prior = dataclasses.replace(prior, encoding=prior.encoding or encoding)
        if prior.record.curve is not None and prior.encoding is not None:
            curve = curve_of(prior.record.curve, prior.encoding, prior.template.likelihood, path, like, allow_code)
            prior, like = dataclasses.replace(prior, curve=curve), None
        like = None if like is WITHOUT_CODE else like
        try:
            populations = files.load_populations(path, like)
            if populations is not None:
                submodels = populations.submodels
                return prior.with_submodels(
                    [each._replace(predictor=prior.curve or each.predictor) for each in submodels]
                )
            if like is None and prior.encoding is not None:
                model = prior.template.model
                is_plain = prior.template.is_linear and model.intercept
                like = linear_like(model.likelihood, model.num_features) if is_plain else model.init(jax.random.key(0))
            return dataclasses.replace(prior, base=priors.load(path, like=like, base_only=True))
        except InputError as error:
            raise InputError(f"The prior {path} does not fit this model and these columns. {error}") from None
