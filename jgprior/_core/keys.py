"""The random keys of one seed."""

import jax

from jgprior._core.types import Key

_PURPOSES = ("data", "init", "fit", "split", "learn", "reference", "model", "starts")


def key_for(seed: int, purpose: str) -> Key:
    """From the seed alone: it does not depend on the other trials, and arms with one seed are paired."""
    return jax.random.fold_in(jax.random.key(seed), _PURPOSES.index(purpose))
