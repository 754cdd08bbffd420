"""Whatever has been saved, as the object that it was."""

import os
from typing import Any

from jgprior.errors import InputError
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.estimators.results.fitted import Fitted
from jgprior.estimators.results.mixed import MixedFit
from jgprior.priors.files import Archive
from jgprior.priors.members import under
from jgprior.store.models import read_model


def opened_with_prior(
    path: str | os.PathLike[str], *, like: Any = None, trial: str | None = None, allow_code: bool = False
) -> tuple[Fitted | CarriedPrior, Archive | None]:
    """As `opened`, and the file of any carried prior that a model holds."""
    if (stored := read_model(path, trial)) is None:
        return CarriedPrior.load(path, like, allow_code=allow_code), None
    arrays = under(stored.arrays, "carried/")
    fitted = (MixedFit if "grouping" in stored.header else Fitted).from_stored(
        stored, path, allow_code=allow_code, like=like
    )
    return fitted, Archive(arrays, f"in {path}") if arrays else None


def opened(
    path: str | os.PathLike[str], *, like: Any = None, trial: str | None = None, allow_code: bool = False
) -> Fitted | CarriedPrior:
    """A saved model, a trial of a run folder, or a prior file."""
    return opened_with_prior(path, like=like, trial=trial, allow_code=allow_code)[0]


def fitted_of(given: Any) -> Fitted:
    """Of a fitted estimator, or of the path of one."""
    fitted = opened(given) if isinstance(given, str | os.PathLike) else getattr(given, "fitted_", given)
    if not isinstance(fitted, Fitted):
        raise InputError(f"With no y, X must list fitted estimators or their paths, not a {type(fitted).__name__}.")
    return fitted
