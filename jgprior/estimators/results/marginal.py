"""What a prior says of one number: a new group's output at one row, on the link scale and in the target's units."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jgprior._core.checks import check_range
from jgprior._core.precision import in_float64
from jgprior.errors import InputError
from jgprior.estimators.inputs.frames import announce, new_data
from jgprior.estimators.results.cautions import cautions
from jgprior.estimators.results.fitted import Fitted
from jgprior.models.layout import coefficient_indices
from jgprior.models.table import Table, or_zero
from jgprior.priors.gaussians import mixture_quantiles
from jgprior.priors.population_gaussians import gaussians_of

FAMILIES = "binomial", "poisson", "normal"


class Marginal(NamedTuple):
    """Σₖ weightₖ·N(meanₖ, sdₖ²), for a logit, a log rate or a mean."""

    family: str
    log_weights: Float[np.ndarray, "components"]
    means: Float[np.ndarray, "components"]
    sds: Float[np.ndarray, "components"]
    noise: float | None
    """One row's sd, if the prior learned it."""

    def log_density(self, links: np.ndarray) -> np.ndarray:
        """But for a constant."""
        terms = (links - self.means.reshape(-1, *[1] * links.ndim)).T / self.sds
        terms = (self.log_weights - np.log(self.sds) - terms**2 / 2).T
        peak = terms.max(0)
        return peak + np.log(np.exp(np.maximum(terms - peak, -50)).sum(0))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return mixture_quantiles(np.exp(self.log_weights), self.means, self.sds, levels)


def _family(fitted: Fitted) -> str:
    name = fitted.likelihood.name
    if name == "classes" and not fitted.likelihood.output_shape:
        return "binomial"
    if name not in FAMILIES:
        raise InputError(f"This is for binomial, Poisson and normal outcomes, but the prior's likelihood is {name}.")
    if not fitted.submodels or fitted.curve or fitted.about.time or fitted.is_warped:
        raise InputError(
            "This needs a linear or flexible prior from estimators.learn_prior, with no curve, time or warp. Learn one "
            "on the outcome alone."
        )
    return name


def _row_at(fitted: Fitted, at: Mapping[str, Any] | None) -> np.ndarray:
    encoding, given = fitted.encoding, dict(at or {})
    absent = [name for name in encoding.by_name if name not in given]
    if absent:
        raise InputError(
            f"The prior depends on {', '.join(map(repr, absent[:10]))}. Give the new group's values, as in "
            f"at={{{absent[0]!r}: ...}} (--at {absent[0]}=...)."
        )
    unknown = [name for name in given if name not in encoding.by_name]
    if unknown:
        raise InputError(f"The prior has no column {unknown[0]!r}. Leave it out of `at`.")
    if any(np.ndim(value) or pd.isna(value) for value in given.values()):
        raise InputError(f"`at` needs one known value for each column, but got {given!r:.100}.")
    frame = pd.DataFrame(given | ({encoding.extra.name: 1.0} if encoding.extra else {}), index=[0])
    data = new_data(frame, encoding, (), "The prior")
    for name, column in encoding.by_name.items():
        if column.levels is not None and column.codes(data.arrays[name])[0] < 0:
            raise InputError(f"The prior's {name!r} is one of {list(column.levels)!r:.200}, not {given[name]!r}.")
    announce(cautions(fitted, data).warnings, [])
    return encoding.inputs(data.features)


@in_float64()
def marginal(before_any_rows: Fitted, at: Mapping[str, Any] | None) -> Marginal:
    """`at` has the values of the prior's covariates."""
    family, target = _family(before_any_rows), before_any_rows.encoding.target
    row, columns, likelihood = Table.of(_row_at(before_any_rows, at)), [], before_any_rows.likelihood
    for submodel in before_any_rows.submodels:
        prepared, gaussians = submodel.predictor.prepare(row), gaussians_of(submodel)
        indices = coefficient_indices(likelihood, gaussians.means.shape[1]).ravel()
        means = gaussians.means[:, indices] @ prepared.x[0] + np.ravel(or_zero(prepared.offset))
        sds = np.linalg.norm(prepared.x[0] @ gaussians.roots[:, indices], axis=1)
        log_noise = gaussians.means[:, 1] + or_zero(prepared.log_noise) if likelihood.parameters() else 0 * means
        columns.append([gaussians.log_weights, means, sds, log_noise])
    log_weights, means, sds, log_noise = np.hstack(columns).astype(float)
    log_weights -= np.logaddexp.reduce(log_weights)
    noise = float(np.exp(np.exp(log_weights) @ log_noise) * target.scale)
    has_noise = bool(before_any_rows.likelihood.parameters())
    return Marginal(
        family, log_weights, means * target.scale + target.mean, sds * target.scale, noise if has_noise else None
    )


def subject_sd(family: str, sigma: float | None, learned: float | None) -> float:
    """`sigma`, or else the noise that was learned. It is 1 where the outcome has none."""
    if family != "normal":
        if sigma is not None:
            raise InputError(f"`sigma` is for a normal outcome, and this one is {family}. Leave it out.")
        return 1.0
    chosen = learned if sigma is None else sigma
    if chosen is None:
        raise InputError("A normal outcome needs one subject's standard deviation. Give `sigma` (--sigma).")
    check_range("sigma", chosen, open_ends=True)
    return float(chosen)
