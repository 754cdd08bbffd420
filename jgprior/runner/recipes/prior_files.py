"""What a prior file brings to a config: the base, and the encoding and model that it was learned with."""

import dataclasses
from typing import Any

from jgprior import priors
from jgprior._core.types import Theta
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs.setting import fit_encoding
from jgprior.estimators.results.carried import CarriedPrior
from jgprior.runner.config.schema import Model, Settings


def header(settings: Settings) -> CarriedPrior:
    """The file's prior without its base. With no file, one that says nothing."""
    return CarriedPrior.unloaded(settings.prior.file) if settings.prior.file else CarriedPrior(None, None)


def stored_encoding(settings: Settings) -> Encoding | None:
    return header(settings).encoding


def stored_model(settings: Settings) -> Model:
    """The file's model, unless the config names one."""
    return settings.model if settings.model != Model() else Model(**header(settings).described)


def likelihood_name(settings: Settings) -> str:
    return settings.likelihood if settings.likelihood != "auto" else header(settings).likelihood_name


def lam_and_tilt(settings: Settings) -> tuple[float, float]:
    """The config has them filled in from the file, but for a folder of version 1, where λ = 1 meant unset."""
    if settings.prior.file and settings.prior.name == "none" and priors.describe(settings.prior.file)["tilts"]:
        CarriedPrior.load(settings.prior.file)  # refuses it
    if settings.prior.tilt_weight is not None or settings.prior.name != "none":
        return settings.lam, settings.prior.tilt_weight or 0.0
    found = header(settings)
    return found.lam if settings.lam == 1 else settings.lam, found.tilt_weight


def carried(settings: Settings, data: Dataset) -> CarriedPrior | None:
    """For a table under the file's own model."""
    if not settings.prior.file:
        return None
    encoding = stored_encoding(settings) or fit_encoding(data, settings.likelihood)
    found, (lam, tilt) = CarriedPrior.load(settings.prior.file, encoding=encoding), lam_and_tilt(settings)
    if stored_encoding(settings) is None:
        found = found.with_record(likelihood=settings.likelihood)
    return dataclasses.replace(found, lam=lam, tilt_weight=tilt).with_vague_component(settings.prior.vague)


def can_be_carried(settings: Settings) -> bool:
    """Are the file's encoding and model the ones in use, with no tilt of its own that needs a reference?"""
    is_own = (
        settings.prior.tilt_weight is not None and settings.model == Model() and stored_encoding(settings) is not None
    )
    return is_own and not priors.describe(settings.prior.file or "")["tilts"]


def load_base(settings: Settings, init: Theta) -> Any:
    if priors.describe(settings.prior.file or "")["base"]["kind"] == "flexible":
        raise InputError(
            f"{settings.prior.file} is a flexible prior, which has a solver of its own. Leave out the keys of model, "
            "prior and inference, or learn a linear prior."
        )
    try:
        return priors.load(settings.prior.file or "", like=init, base_only=True)
    except InputError as error:
        raise InputError(
            f"The prior {settings.prior.file} does not fit this model and these columns. {error}"
        ) from None
