"""Coefficients in the columns' own units: the intercept, slopes, and contrasts with a first level."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jgprior._core.checks import check_range
from jgprior.data.encoding import Column, Encoding
from jgprior.estimators.inputs.curves import term_names
from jgprior.models.curves import Curve
from jgprior.models.layout import coefficient_indices, dispersion_by_name, has_normal_noise, layout_of
from jgprior.models.likelihoods import Likelihood, Normal
from jgprior.models.process import TERMS
from jgprior.models.table import Table, or_zero
from jgprior.priors.gaussians import Gaussians
from jgprior.priors.populations import Submodel


def with_mass(table: pd.DataFrame, mass: float) -> pd.DataFrame:
    """So that it prints with its intervals' mass in its header. An unlabelled 90% is read as 95%."""
    return table.rename_axis(columns=f"{100 * mass:g}% intervals")


def encoded(encoding: Encoding, name: str, values: Any) -> np.ndarray:
    """The features that these values of one column give; those of other columns are zero."""
    features = np.zeros((len(values), encoding.num_features))
    for column, span in encoding.spans():
        if column.name == name:
            column.fill(values, features[:, span])
    return features


def _zero_of(column: Column) -> float:
    """Where the intercept is taken. For a date that is the first day seen, and not 1970."""
    return np.floor(column.range[0]) if column.is_date else 0.0


def _units(encoding: Encoding) -> dict[str, str]:
    """Of the terms that involve dates or durations."""
    columns = [column for column in encoding.by_name.values() if column.format.days]
    starts = [f"{column.name} = {column.shown(_zero_of(column))}" for column in columns if column.is_date]
    if any(column.is_relative for column in columns):
        starts.append("the group's first row")
    return {column.name: "per day" for column in columns} | ({"intercept": f"at {', '.join(starts)}"} if starts else {})


def _contrasts(encoding: Encoding, column: Column) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The features at the column's zero or first level, and the change that each of its terms stands for."""
    if column.levels is None:
        step = column.scale or 1.0
        zero, middle, above, missing = encoded(
            encoding, column.name, np.array([_zero_of(column), column.mean, column.mean + step, np.nan])
        )
        # Nothing is known about a constant column, so its coefficient is not zero but absent.
        terms, start = {column.name: (above - middle) / step} if column.scale else {}, middle
    else:
        first = column.first or next(iter(column.levels), None)
        *levels, missing = encoded(encoding, column.name, pd.Categorical([*column.levels, None]))
        zero = start = levels[column.levels.index(first)] if first is not None else missing
        pairs = zip(column.levels, levels, strict=True)
        terms = {f"{column.name}[{level}]": each - zero for level, each in pairs if level != first}
    return zero, terms | ({f"{column.name}[missing]": missing - start} if column.missing_share else {})


def contrasts_of(encoding: Encoding) -> tuple[list[str], np.ndarray]:
    """The terms but the intercept, and the change in the features that each stands for."""
    terms = {
        name: each for column in encoding.by_name.values() for name, each in _contrasts(encoding, column)[1].items()
    }
    return list(terms), np.reshape(list(terms.values()), (len(terms), encoding.num_features))


class LinearTerms(NamedTuple):
    """Each is constant + direction·θ."""

    names: list[str]
    directions: np.ndarray
    constants: np.ndarray
    is_shift: np.ndarray
    """It has no value of its own, and is reported as a difference from the population's."""


class Terms(NamedTuple):
    """Each term is constant + direction·θ; an ordinal cut-point also adds the gaps below it."""

    names: list[str]
    directions: np.ndarray
    constants: np.ndarray
    gaps: np.ndarray
    """For each term, which entries of θ are the logarithms of gaps to add."""
    likelihood: Likelihood
    units: Mapping[str, str] = {}

    @classmethod
    def of(cls, encoding: Encoding, likelihood: Likelihood) -> "Terms":
        rows, intercept = dict[str, Any](), np.zeros(encoding.num_features)
        for column in encoding.by_name.values():
            zero, terms = _contrasts(encoding, column)
            intercept, rows = intercept + zero, rows | {name: np.r_[0, each] for name, each in terms.items()}
        names, design = ["intercept", *rows], np.array([np.r_[1, intercept], *rows.values()]) * encoding.target.scale
        layout, classes = layout_of(likelihood), encoding.classes or ()
        outputs, num_gaps, size = *layout, layout.size(encoding.num_features)
        indices = coefficient_indices(likelihood, size)
        directions = np.zeros((max(outputs - 1, 1), len(design), size))
        if outputs > 1:  # only differences between classes are identified
            names = [f"{each}: {name}" for each in classes[1:] for name in names]
            directions[..., indices[:, 0]] = -design
        for index, block in enumerate(directions):
            block[:, indices[:, index + (outputs > 1)]] = design
        flat, constants = directions.reshape(-1, size), encoding.target.mean * (np.arange(len(names)) == 0)
        gaps = np.zeros(flat.shape)
        if likelihood.is_ordered:
            names = [f"{low}|{high}" for low, high in itertools.pairwise(classes)] + names[1:]
            flat = np.vstack([np.tile(-flat[0], (num_gaps + 1, 1)), flat[1:]])
            gaps, constants = np.zeros(flat.shape), np.zeros(len(names))
            gaps[: num_gaps + 1, 1 : num_gaps + 1] = np.tri(num_gaps + 1, num_gaps, -1)
        return cls(names, flat, constants, gaps, likelihood, _units(encoding))

    @classmethod
    def of_curve(cls, curve: Curve, encoding: Encoding, likelihood: Likelihood) -> "Terms":
        """Its parameters, and the slopes of their covariates. They are in no link's units, so they have no ratios."""
        size = len(curve.centre) + layout_of(likelihood).dispersions
        directions = curve.basis @ np.eye(size)[coefficient_indices(likelihood, size).ravel()]
        return cls(term_names(curve, encoding), directions, curve.centre, 0 * directions, Normal())

    def values(self, thetas: np.ndarray) -> pd.DataFrame:
        used = self.gaps.any(0)
        return pd.DataFrame(
            self.constants + thetas @ self.directions.T + np.exp(thetas[:, used]) @ self.gaps[:, used].T,
            columns=self.names,
        )

    def named(self, theta: Any) -> dict[str, Any]:
        """The terms of one flattened θ, which may be traced."""
        xp, used = theta.__array_namespace__(), self.gaps.any(0)
        values = self.constants + theta @ self.directions.T + xp.exp(theta[used]) @ self.gaps[:, used].T
        return dict(zip(self.names, values, strict=True))

    def linear(self) -> "LinearTerms":
        """With an intercept in place of any cut-points, since a group shifts them all alike."""
        num_cuts = self._num_cuts
        if not num_cuts:
            return LinearTerms(self.names, self.directions, self.constants, np.zeros(len(self.names), bool))
        directions = np.vstack([-self.directions[0], self.directions[num_cuts:]])
        is_shift = np.arange(len(directions)) == 0
        return LinearTerms(["intercept", *self.names[num_cuts:]], directions, np.zeros(len(directions)), is_shift)

    @property
    def _num_cuts(self) -> int:
        return layout_of(self.likelihood).dispersions + 1 if self.likelihood.is_ordered else 0

    def gradients(self, theta: np.ndarray) -> np.ndarray:
        return self.directions + self.gaps * np.exp(np.where(self.gaps.any(0), theta, 0))

    def widened(self, before: Gaussians, after: Gaussians) -> dict[str, float]:
        """The ratio of sds, for the terms in which it shows."""
        old, new = (
            np.linalg.norm(self.gradients(before.mean) @ each.covariance_root, axis=1) for each in (before, after)
        )
        return {name: round(float(b / a), 2) for name, a, b in zip(self.names, old, new, strict=True) if b > 1.01 * a}

    def marginals(self, gaussians: Gaussians, levels: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, the sds, and the quantiles as [levels, terms], with cut-points linearised."""
        centre = gaussians.mean
        directions = self.gradients(centre)
        mean, sd = (
            self.values(centre[None]).to_numpy()[0],
            np.linalg.norm(directions @ gaussians.covariance_root, axis=1),
        )
        return mean, sd, gaussians.quantiles(directions, levels) + mean - directions @ centre

    def summary(self, posterior: Gaussians, mass: float, draws: np.ndarray | None = None) -> pd.DataFrame:
        """Intervals are central: those of `draws` if given, else of the Gaussians."""
        check_range("mass", mass, 0, 1, open_ends=True)
        levels = [(1 - mass) / 2, (1 + mass) / 2]
        mean, sd, ends = self.marginals(posterior, levels)
        lower, upper = ends if draws is None else np.quantile(self.values(draws), levels, axis=0)
        columns = {"mean": mean, "sd": sd, "lower": lower, "upper": upper}
        return with_mass(self.with_ratios(pd.DataFrame(columns, pd.Index(self.names, name="term"))), mass)

    def with_ratios(self, table: pd.DataFrame) -> pd.DataFrame:
        ratio = self.likelihood.ratio
        if ratio:
            is_slope = np.array([name.rpartition(": ")[2] != "intercept" for name in table.index])
            is_slope[: self._num_cuts] = False
            with np.errstate(over="ignore"):
                for suffix, column in {"": "mean", "_lower": "lower", "_upper": "upper"}.items():
                    table[ratio + suffix] = np.where(is_slope, np.exp(table[column].to_numpy()), np.nan)
        return self.with_units(table, table.index)

    def with_units(self, table: pd.DataFrame, names: Any) -> pd.DataFrame:
        """With a column `unit`, if any input is a date or a duration."""
        if self.units:
            table["unit"] = [self.units.get(name) or self.units.get(name.partition(": ")[2], "") for name in names]
        return table


def readable_parameters(encoding: Encoding, likelihood: Likelihood, theta: np.ndarray) -> dict[str, float]:
    """The dispersion, such as the noise, in the target's units."""
    dispersion = dispersion_by_name(likelihood, theta[layout_of(likelihood).dispersion_slice])
    if "log_scale" in dispersion:
        dispersion["log_scale"] = dispersion["log_scale"] + np.log(encoding.target.scale)
    return {name: float(value) for name, value in likelihood.readable(dispersion).items()}


def time_and_warp(
    encoding: Encoding, likelihood: Likelihood, submodels: Sequence[Submodel], theta: np.ndarray, time: str | None
) -> dict[str, float]:
    """The weightiest submodel's process, at the average row and at the noise of `theta`; and a warp's power."""
    parameters = {}
    if time is not None and submodels:
        submodel = max(submodels, key=lambda each: each.weight)
        process, average = submodel.likeliest.process, submodel.prepare(Table.of(encoding.average[None]))
        assert process is not None
        log_sds = process.log_amplitudes + np.ravel(or_zero(average.log_amplitudes))
        log_sds = log_sds + (theta[1] if has_normal_noise(likelihood) else 0)
        for term, log_sd, log_length in zip(TERMS, log_sds, process.log_lengths, strict=True):
            parameters[f"{term} process sd"] = float(np.exp(log_sd) * encoding.target.scale)
            parameters[f"{term} process length"] = float(
                np.exp(log_length) * (1 if encoding.is_raw else encoding.by_name[time].scale)
            )
    powers = [float(each.box_cox.power) for each in submodels if each.box_cox and each.box_cox.power != 1]
    return parameters | ({"warp power": float(np.mean(powers))} if powers else {})


def _slopes(likelihood: Likelihood, posterior: Gaussians) -> np.ndarray:
    """A root of each feature's second moment, as [features, outputs, columns]. Classes count by their differences."""
    indices = coefficient_indices(likelihood, posterior.means.shape[1])[1:]
    roots = np.column_stack([posterior.mean, posterior.covariance_root])[indices]
    return (roots - roots.mean(1, keepdims=True) if indices.shape[1] > 1 else roots) / indices.shape[1] ** 0.5


def input_variances(encoding: Encoding, likelihood: Likelihood, posterior: Gaussians) -> dict[str, float]:
    """For each column, the variance that not knowing its value adds to a row's output."""
    slopes, variances = _slopes(likelihood, posterior), dict[str, float]()
    for column, span in encoding.spans():
        of_column = slopes[span][: column.num_values]
        if column.levels is not None and any(column.shares):
            shares = np.array(column.shares)[:, None, None] / sum(column.shares)
            of_column = (of_column - (shares * of_column).sum(0)) * shares**0.5
        variances.setdefault(column.name, float(np.sum(of_column**2)))
    return variances


def imputation_variances(
    encoding: Encoding, likelihood: Likelihood, posterior: Gaussians, arrays: Mapping[str, Any]
) -> np.ndarray:
    """What the errors of each row's fills from its other inputs add to the variance of its output."""
    assert encoding.imputation is not None
    if not likelihood.is_location:
        # Where rows only bound a slope, as separable ones do, its Gaussian is far too wide on the side they rule out.
        posterior = Gaussians(np.zeros(1), posterior.mean[None], 0 * posterior.roots[:1], posterior.like)
    slopes = _slopes(likelihood, posterior)
    for column, span in encoding.spans():
        if column.levels is not None and any(column.shares):  # a shift of all its levels alike has no effect
            of_column = slopes[span][: column.num_values]
            of_column -= np.average(of_column, axis=0, weights=column.shares)
    slopes = slopes[list(encoding.imputation.features)]
    return encoding.imputation.variances(encoding.missing(arrays), np.tensordot(slopes, slopes, ((1, 2), (1, 2))))


def missing_variances(
    encoding: Encoding, likelihood: Likelihood, posterior: Gaussians, arrays: Mapping[str, Any]
) -> np.ndarray:
    """The same for all of a row's missing inputs, whether filled from the others or with their average."""
    total = imputation_variances(encoding, likelihood, posterior, arrays) if encoding.has_noisy_fills else 0.0
    for name, variance in input_variances(encoding, likelihood, posterior).items():
        if encoding.adds_noise(encoding.by_name[name]) and name not in encoding.imputed:
            total = total + variance * pd.isna(arrays[name])
    return np.asarray(total)
