"""What a prior file brings to a config: the base, and the encoding and model that it was learned with."""

import dataclasses
from typing import Any

from jgprior import _catalog as catalog
from jgprior import priors
from jgprior._core.types import Theta
from jgprior.data.dataset import Dataset
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.estimators.inputs.setting import fit_encoding
from jgprior.estimators.results.prior import FROM_ARRAYS, CarriedPrior, is_from_arrays
from jgprior.estimators.spec import Option, check_options
from jgprior.runner.config.schema import Model, Settings


def header(settings: Settings) -> CarriedPrior:
    """The file's prior without its base. With no file, one that says nothing."""
    return CarriedPrior.unloaded(settings.prior.file) if settings.prior.file else CarriedPrior(None, None)


def stored_encoding(settings: Settings) -> Encoding | None:
    encoding, asked = header(settings).encoding, settings.data.standardise
    if encoding is not None and asked is not None and asked == encoding.is_raw:
        scale = "in their own units" if encoding.is_raw else "standardised"
        raise InputError(f"{settings.prior.file} was learned on columns {scale}. Leave out data.standardise.")
    return encoding


def is_raw(settings: Settings) -> bool:
    """Where the file has no encoding: do the columns keep their own units?"""
    if settings.data.standardise is not None:
        return not settings.data.standardise
    return bool(settings.prior.file) and is_from_arrays(settings.prior.file or "")


def on_scale(settings: Settings) -> list[str]:
    """What was assumed of a file that does not say how its columns were encoded."""
    if (
        not (settings.prior.file and settings.data.is_table)
        or settings.data.standardise is not None
        or stored_encoding(settings)
    ):
        return []
    if is_raw(settings):
        return [FROM_ARRAYS]
    return [
        "Warning: the prior does not say what scale it is for, and the columns are standardised. If it is for their "
        "own units, set data.standardise=false."
    ]


def stored_model(settings: Settings) -> Model:
    """The file's model, unless the config names one."""
    if header(settings).record.curve is not None:
        check_options([Option.CURVE, Option.METHOD])
    return settings.model if settings.model != Model() else Model(**header(settings).described)


def likelihood_name(settings: Settings) -> str:
    return settings.likelihood if settings.likelihood != "auto" else header(settings).likelihood_name


def lam_and_tilt(settings: Settings) -> tuple[float, float]:
    """The config has them filled in from the file, but for a folder of version 1, where λ = 1 meant unset."""
    if settings.prior.file and settings.prior.name == "none" and priors.describe(settings.prior.file)["tilts"]:
        CarriedPrior.load(settings.prior.file)  # refuses it
    if settings.prior.tilt_weight is not None or settings.prior.name != "none":
        return settings.lam, settings.prior.tilt_weight or 0.0
    prior = header(settings)
    return prior.lam if settings.lam == 1 else settings.lam, prior.tilt_weight


def carried(settings: Settings, data: Dataset) -> CarriedPrior | None:
    """For a table under the file's own model."""
    if not settings.prior.file:
        return None
    encoding = stored_encoding(settings) or fit_encoding(data, settings.likelihood, is_raw=is_raw(settings))
    curve = catalog.resolve(settings.learn.curve) if settings.learn.curve else None
    if curve and header(settings).record.curve is None:
        raise InputError(f"{settings.prior.file} was not learned with a curve. Leave out --curve (learn.curve).")
    prior = CarriedPrior.load(settings.prior.file, curve, encoding, allow_code=settings.prior.allow_code)
    lam, tilt = lam_and_tilt(settings)
    if stored_encoding(settings) is None:
        prior = prior.with_record(likelihood=settings.likelihood)
    return dataclasses.replace(prior, lam=lam, tilt_weight=tilt).with_vague_component(settings.prior.vague)


def can_be_carried(settings: Settings) -> bool:
    """Are the file's encoding and model the ones in use, with no tilt of its own that needs a reference?"""
    is_its_model = (
        settings.prior.tilt_weight is not None and settings.model == Model() and stored_encoding(settings) is not None
    )
    return is_its_model and not priors.describe(settings.prior.file or "")["tilts"]


def load_base(settings: Settings, init: Theta) -> Any:
    path = settings.prior.file or ""
    if header(settings).record.method is not None:
        check_options(CarriedPrior.load(path).options, [Option.METHOD])
    try:
        return priors.load(path, like=init, base_only=True)
    except InputError as error:
        raise InputError(f"The prior {path} does not fit this model and these columns. {error}") from None
