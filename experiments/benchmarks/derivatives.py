"""A fit's value with its gradient in the prior's scale, beside the value alone. Both start from zero."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, compile_and_time


def _value(model: Any, what: str, scale: Any, data: Any) -> Any:
    posterior = jg.Posterior(model.loss, jg.priors.Normal(model.init(), scale), data)
    if what == "evidence":
        return jg.fit_laplace(posterior, model.init()).log_marginal
    return jnp.sum(jg.fit_map(posterior, model.init()).theta["weight"] ** 3)


def measure(quick: bool) -> Iterator[Row]:
    cases = [(what, jg.models.Logistic(size - 1)) for size in (10, 1000) for what in ("mode", "evidence")]
    for what, model in cases[:1] if quick else [*cases, ("mode", jg.models.Softmax(999, 100))]:
        rng, shape = np.random.default_rng(0), model.init()["weight"].shape
        x = rng.normal(size=(2000, shape[0])).astype(np.float32)
        outputs = x @ rng.normal(0, 2 / shape[0] ** 0.5, shape)
        noisy = outputs + (rng.gumbel if outputs.ndim == 2 else rng.logistic)(size=outputs.shape)
        data = jax.device_put((x, noisy.argmax(1) if outputs.ndim == 2 else 1 * (noisy > 0)))
        size = np.prod(shape) + np.prod(shape[1:], dtype=int)
        value = functools.partial(_value, model, what)
        functions = {"value": jax.jit(value), "both": jax.jit(jax.value_and_grad(value))}
        programs = {name: (function, (0.3, data)) for name, function in functions.items()}
        times = compile_and_time(programs, 3 if quick or shape[0] > 10 else 200)
        yield Row(f"the {what} of {size:,} parameters, with its gradient", times["both"], "without", times["value"])
