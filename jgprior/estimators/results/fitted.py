"""A fitted model: the one object behind every estimator, `jgprior predict` and `jgprior summary`."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior._core.gaussian import Gaussian
from jgprior._core.precision import in_float64
from jgprior._core.trees import from_named
from jgprior.certificates.randomised import randomised_probabilities
from jgprior.certificates.risks import floored
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.data.factors import Factor, columns_in
from jgprior.errors import InputError
from jgprior.estimators.inputs import clock
from jgprior.estimators.inputs.frames import seed_of
from jgprior.estimators.inputs.setting import build_model, likelihood_of
from jgprior.estimators.records import About, Grouping
from jgprior.estimators.results.extrapolation import extrapolation_variances, reach_by_group
from jgprior.estimators.results.terms import Terms, imputation_variances, readable_parameters, time_and_warp
from jgprior.estimators.results.thetas import Named, ThetaPosterior
from jgprior.grouped.posterior.conditioning import GroupPosterior
from jgprior.grouped.posterior.independent import IndependentGroups
from jgprior.grouped.predict import joint, marginal
from jgprior.grouped.predict.coefficients import gaussians_of_the_group
from jgprior.inference import predictive
from jgprior.inference.linear import Site
from jgprior.inference.predictive import Draws, Predictive, Question
from jgprior.models.base import Conditional, with_noise
from jgprior.models.curves import Curve
from jgprior.models.likelihoods import Likelihood
from jgprior.models.linearised import linearised
from jgprior.models.table import Table
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.populations import Submodel

if TYPE_CHECKING:
    from jgprior.estimators.results.prior import CarriedPrior

DEFAULT_MODEL: dict[str, Any] = {"name": "auto", "args": {}}
_NUMBERS_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """Under populations it predicts by its `groups`, which may be one. Otherwise it does by a posterior over θ."""

    encoding: Encoding
    likelihood_name: str
    """`auto` leaves the likelihood to the model."""
    described: dict[str, Any] = dataclasses.field(default_factory=DEFAULT_MODEL.copy)
    """The model's name and arguments."""
    curve: Curve | None = None
    """With one, θ is laid out as a linear model's, but holds the curve's coefficients."""
    about: About = dataclasses.field(default_factory=About)
    warnings: tuple[str, ...] = ()

    gaussians: Gaussians | None = None
    """Over a linear model's θ. In a model of all groups, they are the population's effects."""
    thetas: Named | None = None
    mode: Named | None = None
    """Under Laplace's approximation, the θ at which a network is linearised."""
    groups: GroupPosterior | None = None
    site: Site | None = None
    randomised: Gaussian | None = None
    """The posterior that a certificate covers."""
    reach: np.ndarray | None = None
    """Of one group under a network: the least and the greatest of its inputs, as [2, 1, features]."""

    factors: tuple[Factor, ...] = ()
    grouping: Grouping | None = None
    prior: "CarriedPrior | None" = None
    """These three are of a model of all groups. The prior is for a new group of the first factor."""

    def but(self, **changes: Any) -> "Fitted":
        changed = dataclasses.replace(self, **changes)
        # Building a model costs as much as predicting a fold, so it is shared.
        if "model" in vars(self) and not changes.keys() & {"encoding", "likelihood_name", "described", "curve", "mode"}:
            vars(changed)["model"] = self.model
        return changed

    @functools.cached_property
    def model(self) -> Any:
        encoding = self.encoding
        has_likelihood = self.described["name"] == "auto" or self.likelihood_name != "auto"
        likelihood = likelihood_of(self.likelihood_name, encoding) if has_likelihood else None
        num_weights = encoding.num_features if self.curve is None else len(self.curve.centre) - 1
        with in_float64():
            model = build_model(
                self.described, num_weights, len(encoding.classes) if encoding.classes else None, likelihood
            )
            model = with_noise(model, self.about.noise_scale)
            return linearised(model, from_named(self.mode, model.init(jax.random.key(0)))) if self.mode else model

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        if not isinstance(self.model, Conditional):
            raise InputError(
                f"This needs a built-in likelihood, which the model {self.described['name']} does not have."
            )
        return self.model.likelihood

    @functools.cached_property
    def over_theta(self) -> ThetaPosterior:
        return ThetaPosterior(self.model, self.gaussians, self.thetas)

    @property
    def submodels(self) -> tuple[Submodel, ...]:
        return () if self.groups is None else self.groups.submodels

    @property
    def is_linear(self) -> bool:
        return self.over_theta.is_linear

    @property
    def is_flexible(self) -> bool:
        return any(submodel.has_network for submodel in self.submodels)

    @property
    def is_warped(self) -> bool:
        return any(submodel.box_cox is not None for submodel in self.submodels)

    @property
    def has_draws(self) -> bool:
        return self.over_theta.has_draws

    @property
    def time_index(self) -> int | None:
        """Among the features."""
        return None if self.about.time is None else int(self.encoding.features_of([self.about.time]).argmax())

    @property
    def label_columns(self) -> list[str]:
        """Those that name each row's groups."""
        return columns_in([factor.columns for factor in self.factors])

    @property
    def of_one_group(self) -> "Fitted":
        """What predicts rows that name no group."""
        return self if self.prior is None else self.prior.without_rows()

    def codes(self, data: Dataset) -> np.ndarray:
        """Of each row's group in each factor. Every unseen group has a negative one of its own."""
        if not self.factors:
            return np.zeros((len(data), 1), int)
        return np.column_stack([factor.codes(data.factors, apart=True) for factor in self.factors])

    def counted(self, data: Dataset) -> Dataset:
        """With its times checked, and counted as the model counts them. An unknown group starts with these rows."""
        if self.about.time is not None:
            clock.check_times(data, self.about.time)
        name = self.encoding.relative
        if name is None or data.is_counted:
            return data
        groups = self.codes(data)[:, 0]
        if self.factors:  # the unseen groups follow the known ones
            groups = np.where(groups < 0, len(self.factors[0].labels) - 1 - groups, groups)
        return clock.counted_from(data, name, clock.first_times(data, name, groups, self.about.origins or ())[groups])

    def unknowns(self, data: Dataset) -> Iterator[tuple[np.ndarray, Any]]:
        """Variances of the outputs, each with labels for the rows that share it, or None.

        An unknown value could be any of the known ones; an unseen category, something beyond them too.
        """
        encoding, by_column = self.encoding, self.about.input_variances
        if (
            by_column
            and encoding.has_noisy_fills
            and any(pd.isna(data.arrays[name]).any() for name in encoding.imputed)
        ):
            yield imputation_variances(encoding, self.likelihood, self.of_one_group.coefficients, data.arrays), None
        for name, variance in by_column.items():
            column, values = encoding.by_name[name], data.arrays[name]
            is_missing = pd.isna(values)
            if encoding.adds_noise(column) and name not in encoding.imputed:
                yield variance * is_missing, None
            if column.levels is not None:
                count = max(len(column.levels), 2)
                is_unseen = (column.codes(values) < 0) & ~is_missing
                yield variance * (count + 1) / (count - 1) * is_unseen, values

    def _reach(self, groups: np.ndarray) -> np.ndarray:
        if self.reach is not None or self.groups is None:
            return np.full((2, 1, self.encoding.num_features), np.nan) if self.reach is None else self.reach
        distinct, indices = np.unique(groups, return_inverse=True)
        rows = self.groups.history.of_groups(distinct)
        return reach_by_group(rows.x, np.searchsorted(distinct, rows.groups), len(distinct))[:, indices]

    def extrapolation_variances(self, rows: Table) -> np.ndarray:
        """By row and numeric feature."""
        reach_of = lambda indices: self._reach(rows.groups[indices])
        return extrapolation_variances(self.likelihood, self.submodels, self.encoding, rows.x, reach_of)

    def _blocks(self, data: Dataset) -> Iterator[tuple[slice, Dataset]]:
        if not len(data):
            raise InputError("There are no rows to predict for.")
        size = 8 * predictive.MANY_ROWS
        if self.groups is not None:  # a curve's own blocks are of whole groups, wherever their rows lie
            size = len(data) if self.curve else _NUMBERS_AT_ONCE // (self.encoding.num_features + 1)
        data = self.counted(data)
        for start in range(0, len(data), size):
            rows = slice(start, start + size)
            yield rows, data if len(data) <= size else data.take(rows)

    def encoded(self, data: Dataset) -> Table:
        """Rows to predict, whose times are `counted`."""
        return Table.of(self.encoding.inputs(data.features), column=self.encoding.extras(data), codes=self.codes(data))

    @in_float64()
    def ask_encoded(
        self, rows: Table, question: Question, values: Any = None, variance: Any = 0.0, *, extrapolates: bool = True
    ) -> np.ndarray:
        """`variance` is added to that of each row's outputs."""
        if self.groups is not None:
            beyond = self.extrapolation_variances(rows).sum(1) if extrapolates else 0.0
            return marginal.ask(self.groups, rows, question, values, variance + beyond)
        variance, answers = np.broadcast_to(variance, rows.num_rows), []
        for start in range(0, rows.num_rows, predictive.MANY_ROWS):
            block = slice(start, start + predictive.MANY_ROWS)
            mixture = self.over_theta.predictive(rows.take(block), variance[block])
            answers.append(mixture.ask(question, None if values is None else values[block]))
        return np.concatenate(answers)

    def ask(self, data: Dataset, question: Question, values: Any = None, *, extrapolates: bool = True) -> np.ndarray:
        """A question to each row's predictive distribution, on the encoded scale."""
        answers = []
        for rows, block in self._blocks(data):
            given = None if values is None else np.asarray(values[rows], float)
            variance = sum((variances for variances, _ in self.unknowns(block)), np.zeros(len(block)))
            answers.append(self.ask_encoded(self.encoded(block), question, given, variance, extrapolates=extrapolates))
        return np.concatenate(answers)

    def joint(self, rows: Table, draws: Draws) -> Predictive:
        """Each atom is one draw of the whole posterior."""
        return self.over_theta.joint(rows, draws) if self.groups is None else joint.atoms(self.groups, rows, draws)

    @in_float64()
    def _by_users_model(self, data: Dataset) -> Any:
        from jgprior.inference import predict

        thetas = from_named(self.thetas or {}, self.over_theta.like, 1)
        predictions = [predict(self.model, thetas, self.encoding.rows(block)) for _, block in self._blocks(data)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *predictions)

    def floored(self, probabilities: np.ndarray) -> np.ndarray:
        return floored(probabilities, self.about.floor or 0.0, probabilities.shape[1])

    def probabilities(self, data: Dataset) -> np.ndarray:
        if not isinstance(self.model, Conditional):
            return self.floored(self._by_users_model(data).probabilities)
        return self.floored(self.ask(data, predictive.probabilities))

    @in_float64()
    def randomised_probabilities(self, data: Dataset, seed: int | None) -> np.ndarray:
        if self.randomised is None:
            raise InputError(
                "Only a model with a PAC-Bayes certificate has a randomised predictor. Fit with --certify."
            )
        key = jax.random.key(np.random.default_rng(None if seed is None else seed_of(seed)).integers(2**62))
        posterior = self.model, self.over_theta.like, self.randomised
        by_block = [
            randomised_probabilities(jax.random.fold_in(key, rows.start), *posterior, self.encoding.rows(block))
            for rows, block in self._blocks(data)
        ]
        return self.floored(np.concatenate(by_block))

    def _in_units(self, values: np.ndarray) -> np.ndarray:
        return values * self.encoding.target.scale + self.encoding.target.mean

    def mean_and_sd(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        is_built_in = isinstance(self.model, Conditional)
        mean, sd = self.ask(data, predictive.mean_and_sd).T if is_built_in else self._by_users_model(data)[1:]
        return self.mean(data) if self.is_flexible else self._in_units(mean), sd * self.encoding.target.scale

    @in_float64()
    def mean(self, data: Dataset) -> np.ndarray:
        """The uncertainty beyond a network's range is left out. On a logarithmic scale it would only raise the mean."""
        if not isinstance(self.model, Conditional):
            return self.mean_and_sd(data)[0]
        if self.groups is None or not self.likelihood.is_location or self.curve or self.about.time or self.is_warped:
            return self._in_units(self.ask(data, predictive.mean_and_sd, extrapolates=False)[:, 0])
        means = [marginal.mean_outputs(self.groups, self.encoded(block)) for _, block in self._blocks(data)]
        return self._in_units(np.concatenate(means))

    def interval(self, data: Dataset, mass: float) -> np.ndarray:
        """Central, from the predictive distribution's quantiles. For ordered classes, their indices."""
        check_range("mass", mass, 0, 1, open_ends=True)
        levels = (1 - mass) / 2, (1 + mass) / 2
        if self.likelihood.has_classes:
            if not self.likelihood.is_ordered:
                raise InputError("Classes without an order have no interval. Read their probabilities instead.")
            below = np.cumsum(self.probabilities(data), axis=1)[:, :-1]
            return np.column_stack([(below < level).sum(1) for level in levels])
        ends = [self.ask(data, predictive.quantile, np.full(len(data), level)) for level in levels]
        interval = self._in_units(np.column_stack(ends))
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

    @functools.cached_property
    def coefficients(self) -> Gaussians:
        if not self.is_linear:
            raise InputError(f"Only a linear model has coefficients, and this one is {self.described['name']}.")
        if self.gaussians is not None or not isinstance(self.groups, IndependentGroups):
            return self.over_theta.coefficients
        return self.of_one_group.coefficients if self.factors else gaussians_of_the_group(self.groups)

    @property
    def terms(self) -> Terms:
        if self.curve is not None:
            return Terms.of_curve(self.curve, self.encoding, self.likelihood)
        return Terms.of(self.encoding, self.likelihood)

    @property
    def parameters(self) -> dict[str, float]:
        """The noise, dispersion or shape, at the posterior's centre; and those of any process in time or warp."""
        if self.factors and self.is_flexible:
            return self.of_one_group.parameters
        centre = self.coefficients.mean
        others = time_and_warp(self.encoding, self.likelihood, self._weighted_submodels(), centre, self.about.time)
        return readable_parameters(self.encoding, self.likelihood, centre) | others

    def _weighted_submodels(self) -> list[Submodel]:
        """By one group's posterior, if the model has just that."""
        if self.factors or not isinstance(self.groups, IndependentGroups):
            return list(self.submodels)
        pairs = zip(self.submodels, self.groups.shares([0]), strict=True)
        return [submodel.weighted(max(shares.sum(), 1e-300)) for submodel, shares in pairs]

    def summary(self, mass: float) -> pd.DataFrame:
        if self.prior is not None:
            return self.prior.summary(mass, of="population")
        coefficients = self.coefficients
        draws = self.over_theta.flat if self.has_draws and not self.gaussians else None
        table = self.terms.summary(coefficients, mass, draws)
        table.attrs["widened"] = dict(self.about.widened or {})
        return table

    def generator(self, random_state: Any) -> np.random.Generator:
        """For draws. One seed gives independent streams under different posteriors, and None a fresh one."""
        if random_state is None:
            return np.random.default_rng()
        if not self.is_linear:
            return np.random.default_rng(seed_of(random_state))
        coefficients, target = self.coefficients, self.encoding.target
        # Rounded, so that the same rows give the same draws in any order.
        moments = np.round([coefficients.mean, coefficients.sds], 4) + 0.0
        units = f"{target.mean:.7g} {target.scale:.7g}".encode()
        return np.random.default_rng([seed_of(random_state), zlib.crc32(moments.tobytes() + units)])

    @property
    def has_only_thetas(self) -> bool:
        return self.gaussians is None and self.groups is None

    def draws(self, count: int, seed: Any = 0) -> np.ndarray:
        """Flattened θ of a linear model. A sampler's own come in random order, and may be fewer than `count`."""
        rng = self.generator(seed)
        return (
            rng.permutation(self.over_theta.flat)[:count]
            if self.has_only_thetas
            else self.coefficients.draws(count, rng)
        )
