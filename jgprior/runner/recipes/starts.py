"""Where a trial's members or chains begin."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jgprior._core.threads import stack
from jgprior._core.trees import flatten, flatten_samples, ravel, split_parameters
from jgprior._core.types import Key, Theta
from jgprior.inference.starts import Given, MakeInit, check_apart, perturbed
from jgprior.runner.config.schema import Settings
from jgprior.runner.recipes.keys import trial_key
from jgprior.runner.recipes.problem import Batches, Problem, is_keyed, make_model

_SHARE_OF_GIVEN_WEIGHTS = 0.1
"""Small, since they may be pretrained."""


def _draw_init(model: Any, key: Key) -> Theta:
    return model.init(key)


def _near(init: Theta, key: Key) -> Theta:
    return ravel(init)[1](perturbed(init, key, _SHARE_OF_GIVEN_WEIGHTS))


def make_starts(settings: Settings, batches: Batches, problem: Problem) -> MakeInit:
    """From the model's function, if that takes a key; else from `init`, if that heeds one; else near its weights."""
    count = getattr(settings.inference, "num_members", getattr(settings.inference, "num_chains", None))
    if settings.inference.name not in ("ensemble", "mclmc") or count is None:
        return None
    keys = jax.random.split(trial_key(settings, "starts"), count)
    if is_keyed(settings):
        inits = (make_model(settings, batches.train, batches.num_classes, key).init(key) for key in keys)
        leaves = zip(*(jax.tree.leaves(split_parameters(init)[0]) for init in inits), strict=True)
        thetas = [stack(*arrays) for arrays in leaves]
        check_apart(np.asarray(flatten_samples(thetas)))
        return Given(thetas)
    is_fixed = np.array_equal(flatten(problem.model.init(keys[0])), flatten(problem.init))
    return eqx.Partial(_near, problem.init) if is_fixed else eqx.Partial(_draw_init, problem.model)
