"""A fit that a study made with its own prior and method, as a model like the estimators' own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jgprior._core.precision import in_float64
from jgprior._core.trees import named_parameters, ravel
from jgprior._core.types import Theta, Thetas
from jgprior.data.dataset import Dataset
from jgprior.estimators.fits.fitting import TableFit, check_against_prior, described, on_gaps_taken_as_average
from jgprior.estimators.fits.general import with_thetas
from jgprior.estimators.inputs.setting import linear_rows
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.prior import CarriedPrior
from jgprior.inference import Posterior
from jgprior.inference.updating import update


class Folds(NamedTuple):
    labels: np.ndarray
    """Each row's fold."""
    thetas: Thetas
    """The modes that did not see each fold, which is their second axis."""


class StudyFit(NamedTuple):
    thetas: Thetas
    prior_name: str
    method_name: str
    at_mode: Posterior | None
    """If `thetas` are its modes."""
    by_fold: Callable[[], Folds] | None
    """None where refitting would be slow or would leak."""
    is_of_these_rows: bool
    """No row was set aside for a reference, and no pool was added."""


@in_float64()
def start_under(prior: CarriedPrior, data: Dataset, like: Theta) -> Theta:
    """A mixture may have several modes, so a search should start where its posterior is."""
    rows = linear_rows(data, prior.template.encoding)
    posterior = update(prior.template.likelihood, prior.density, rows, check=False)
    return ravel(like)[1](posterior.gaussians.mean)


def adopted(
    unfitted: Fitted, data: Dataset, study: StudyFit, prior: CarriedPrior | None, adapted: CarriedPrior | None
) -> TableFit:
    """`prior` is any carried one that the study's was built on, and `adapted` the same as it applies to these rows."""
    rows = linear_rows(data, unfitted.encoding)
    with in_float64():
        fitted = with_thetas(unfitted, study.thetas, rows, study.at_mode)
        warnings = check_against_prior(data, rows, prior, adapted) if prior and adapted else []
    warnings += on_gaps_taken_as_average(data, unfitted) if prior else []
    words = f"the prior {study.prior_name}" + (f", on {prior.description}" if prior else "")
    fitted = dataclasses.replace(fitted, warnings=tuple(warnings))
    fitted = described(fitted, data, words, study.method_name, known=prior.encoding if prior else None)
    fit = TableFit(
        fitted, data, rows, lambda: rows.weights[:, None], None, prior, is_of_these_rows=study.is_of_these_rows
    )
    by_fold = study.by_fold
    if by_fold is None or fitted.has_draws or not study.is_of_these_rows:
        return fit
    folds = functools.cache(lambda: jax.device_get(by_fold()))

    def without_fold(index: int) -> Fitted:
        named = named_parameters(folds().thetas)
        return unfitted.but(thetas={name: leaf[:, index] for name, leaf in named.items()})

    weights = lambda: rows.weights[:, None] * np.eye(folds().labels.max() + 1)[folds().labels]
    return fit._replace(folds=weights, without_fold=without_fold)
