"""What `inference.optimizer` and `inference.schedule` name."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jgprior import _catalog as catalog
from jgprior._core.checks import check_counts, check_range
from jgprior.errors import InputError, suggest
from jgprior.runner.config import schema

Schedule = Callable[[Any], Any]
Recipe = Callable[[Any], optax.GradientTransformation]
"""From the peak learning rate."""


def constant() -> Schedule:
    return optax.constant_schedule(1.0)


def cosine(num_steps: int, end_value: float = 0.0) -> Schedule:
    check_range("end_value", end_value, 0, 1)
    return optax.cosine_decay_schedule(1.0, num_steps, end_value)


def warmup_cosine(num_steps: int, warmup_steps: int, end_value: float = 0.0) -> Schedule:
    check_counts(0, warmup_steps=warmup_steps)
    check_range("end_value", end_value, 0, 1)
    if warmup_steps >= num_steps:
        raise InputError(f"warmup_steps is {warmup_steps}, but training has only {num_steps} steps. Lower it.")
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps, num_steps, end_value)


def linear(num_steps: int, end_value: float = 0.0) -> Schedule:
    check_range("end_value", end_value, 0, 1)
    return optax.linear_schedule(1.0, end_value, num_steps)


def exponential(
    num_steps: int, decay_rate: float, transition_steps: int | None = None, staircase: bool = False
) -> Schedule:
    """It falls by `decay_rate` in `transition_steps`, or else over the whole run."""
    check_range("decay_rate", decay_rate, 0, 1, open_ends=True)
    check_counts(transition_steps=num_steps if transition_steps is None else transition_steps)
    return optax.exponential_decay(1.0, transition_steps or num_steps, decay_rate, staircase=staircase)


_SCHEDULES: dict[str, Any] = {each.__name__: each for each in (constant, cosine, warmup_cosine, linear, exponential)}


def _optimizers() -> dict[str, Any]:
    functions = {
        name: each
        for module in (optax.contrib, optax)
        for name, each in vars(module).items()
        if inspect.isfunction(each)
    }
    return {name: each for name, each in functions.items() if "learning_rate" in catalog.parameters(each)}


def _function_and_arguments(role: str, given: Any, built_in: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    arguments = {"name": given} if isinstance(given, str) else dict(given)
    name = arguments.pop("name")
    if catalog.is_import_path(name):
        return catalog.resolve(name), arguments
    if name not in built_in:
        raise InputError(f"There is no {role} {name!r}. {suggest(name, built_in)}")
    return built_in[name], arguments


def _try_a_step(recipe: Recipe, described: Any) -> None:
    def step(parameters: Any) -> Any:
        optimizer = optax.with_extra_args_support(recipe(jnp.asarray(0.01)))
        extras = {"value": parameters.sum(), "grad": parameters, "value_fn": jnp.sum}
        return optimizer.update(parameters, optimizer.init(parameters), parameters, **extras)

    try:
        jax.eval_shape(step, jax.ShapeDtypeStruct((2, 2), jnp.float32))
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"The optimizer {described} cannot take a step: {error!s:.300}. Check its arguments."
        ) from None


@functools.cache  # an equal config must give the same object, or jit would compile again
def _recipe(described: str, num_steps: int) -> Recipe:
    optimizer, schedule = json.loads(described)
    function, arguments = _function_and_arguments("optimizer", optimizer, _optimizers())
    if "learning_rate" in arguments or "learning_rate" not in catalog.parameters(function):
        raise InputError(
            f"The optimizer {optimizer} must take `learning_rate`, and get it from inference.learning_rate."
        )
    share = catalog.call(*_function_and_arguments("schedule", schedule, _SCHEDULES), num_steps=num_steps)

    def recipe(peak: Any) -> optax.GradientTransformation:
        return catalog.call(function, arguments, learning_rate=lambda count: peak * share(count), num_steps=num_steps)

    if not catalog.is_import_path(optimizer if isinstance(optimizer, str) else optimizer["name"]):
        _try_a_step(recipe, optimizer)  # one's own may expect the model's parameters
    return recipe


def make_recipe(inference: schema.Trained, num_steps: int) -> Recipe:
    return _recipe(
        json.dumps([inference.optimizer or "adam", inference.schedule or "cosine"], sort_keys=True), num_steps
    )


def check_without_data(inference: Any) -> None:
    """The length of an epoch is not known yet, so under `epochs` a warm-up may still turn out too long."""
    num_steps = getattr(inference, "max_steps", None) or inference.num_steps
    make_recipe(inference, 2**30 if inference.epochs else num_steps)(0.01)
