"""A trial's random keys."""

from jgprior._core.keys import key_for
from jgprior._core.types import Key
from jgprior.runner.config.schema import Settings


def trial_key(settings: Settings, purpose: str) -> Key:
    return key_for(settings.seed, purpose)
