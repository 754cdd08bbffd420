"""A trial's random keys."""

import jax

from jgprior._core.types import Key
from jgprior.runner.config.schema import Settings

_PURPOSES = ("data", "init", "fit", "split", "learn", "reference")


def trial_key(settings: Settings, purpose: str) -> Key:
    """From the seed alone: it does not depend on the other trials, and arms with one seed are paired."""
    return jax.random.fold_in(jax.random.key(settings.seed), _PURPOSES.index(purpose))
