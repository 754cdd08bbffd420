"""What a prior file brings to a config: the base, and the encoding, model and λ that it was learned with."""

from typing import Any

from jgprior import _catalog as catalog
from jgprior import priors
from jgprior._core.types import Theta
from jgprior.data.encoding import Encoding
from jgprior.errors import InputError
from jgprior.runner.config.schema import Model, Settings


def _header(settings: Settings) -> dict[str, Any]:
    return (
        priors.describe(settings.prior.file) if settings.prior.file else {"encoding": None, "source": {}, "tilts": []}
    )


def stored_encoding(settings: Settings) -> Encoding | None:
    try:
        return Encoding.from_json(stored) if (stored := _header(settings)["encoding"]) else None
    except (KeyError, TypeError):
        raise InputError(
            f"The encoding in {settings.prior.file} was not written by `jgprior learn-prior`, so it cannot be applied."
        ) from None


def stored_model(settings: Settings) -> Model:
    """The file's model, unless the config names one. A file can name only a built-in."""
    source = _header(settings)["source"]
    stored = source.get("model") or {}
    if settings.model != Model() or stored.get("name") not in ("auto", *catalog.MODELS):
        return settings.model
    noise = {} if source.get("noise_scale") is None else {"noise_scale": source["noise_scale"]}
    return Model(name=stored["name"], args={**stored.get("args", {}), **noise})


def has_vague_component(settings: Settings) -> bool:
    return bool(_header(settings)["source"].get("vague"))


def stored_tilt(settings: Settings) -> tuple[float, float] | None:
    """The λ and the weight of J that learning chose. They apply while the config leaves the tilt alone."""
    header = _header(settings)
    if settings.prior.name != "none" or not settings.prior.file:
        return None
    if header["tilts"]:
        raise InputError(
            f"{settings.prior.file} has a tilt, which needs a reference. Name it in the config, as in "
            "prior=jensen_gap prior.reference=pool; prior.strength=0 with that leaves the base alone."
        )
    source = header["source"]
    return (
        (source["lam"] if settings.lam == 1 else settings.lam, source["tilt_weight"])
        if "tilt_weight" in source
        else None
    )


def load_base(settings: Settings, init: Theta) -> Any:
    try:
        return priors.load(settings.prior.file or "", like=init, base_only=True)
    except InputError as error:
        raise InputError(
            f"The prior {settings.prior.file} does not fit this model and these columns. {error}"
        ) from None
