"""What `prior.base` and `prior.file` name: the density that a config's prior sits on."""

from typing import Any

import jax
import jax.numpy as jnp

from jgprior import _catalog as catalog
from jgprior import priors
from jgprior._core.trees import count_parameters, map_parameters
from jgprior._core.types import Theta
from jgprior.errors import InputError
from jgprior.learning.descent import make_learner
from jgprior.learning.informative import informative_prior
from jgprior.learning.learner import Learner
from jgprior.learning.solver import Solver
from jgprior.models import Model
from jgprior.models.base import trait
from jgprior.runner.config.schema import FAMILY_KEYS, Settings
from jgprior.runner.recipes import prior_files
from jgprior.runner.recipes.keys import trial_key

_MAX_FOR_FULL = 40


def make_learner_from(settings: Settings, model: Model, source: Any, n: int) -> Learner | Solver:
    options, init = settings.learn, model.init(trial_key(settings, "init"))
    family_key, key = jax.random.split(trial_key(settings, "learn"))
    name = options.family.name
    if name == "auto" and trait(model, "is_linear"):
        name = "full" if count_parameters(init) <= _MAX_FOR_FULL else "diagonal"
    elif name == "auto":
        name = "layerwise"
    family = catalog.call(catalog.resolve(name, catalog.FAMILIES), options.family.args, loc=init, key=family_key)
    if isinstance(family, priors.LastLayer):
        raise InputError("A config cannot learn a LastLayer. Call jg.learn_prior; for a table, use learn.flexible.")
    # A prior file holds no rows, so its tilt is chosen as it will be used: under each new task's own.
    own_rows = settings.task == "learn"
    return make_learner(
        key,
        model,
        family,
        source,
        n,
        settings.lam,
        own_rows=own_rows,
        **options.model_dump(include={*FAMILY_KEYS[1:], "num_steps"}),
        tilt_weight=None if options.tilt_weight == "search" else options.tilt_weight,
    )


def make_base(settings: Settings, model: Model, init: Theta, source: Any, n: int) -> Any:
    """`source` is the simulator or the pool, if there is one."""
    if settings.prior.file:
        return prior_files.load_base(settings, init)
    normal = priors.Normal(map_parameters(jnp.zeros_like, init), settings.prior.base_scale)
    if settings.prior.base == "normal":
        return normal
    if source is None:
        raise InputError(
            f"prior.base: {settings.prior.base} is learned from a simulator or a data.pool, but there is neither."
        )
    if settings.prior.base == "informative":
        return informative_prior(
            trial_key(settings, "learn"),
            model.loss,
            normal,
            source,
            n,
            settings.lam,
            num_datasets=settings.learn.num_tasks,
        )
    learner = make_learner_from(settings, model, source, n)
    assert isinstance(learner, Learner)  # only related tasks are solved
    return (
        learner.trained(learner.advance(learner.start(), jnp.asarray(0), jnp.asarray(learner.total_steps)))
        .reported()
        .base
    )
