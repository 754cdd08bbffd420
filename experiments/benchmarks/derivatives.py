"""A fit's value with its gradient in the prior's scale, beside the value alone. Both start from zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import compile_all, interleaved, ratio


def _value(model: Any, what: str, scale: Any, data: Any) -> Any:
    posterior = jg.Posterior(model.loss, jg.priors.Normal(model.init(), scale), data)
    if what == "evidence":
        return jg.fit_laplace(posterior, model.init()).log_marginal
    return jnp.sum(jg.fit_map(posterior, model.init()).theta["weight"] ** 3)


def main(quick: bool = False) -> None:
    cases = [(what, jg.models.Logistic(size - 1)) for size in (10, 1000) for what in ("mode", "evidence")]
    for what, model in cases[:1] if quick else [*cases, ("mode", jg.models.Softmax(999, 100))]:
        rng, shape = np.random.default_rng(0), model.init()["weight"].shape
        x = rng.normal(size=(2000, shape[0])).astype(np.float32)
        outputs = x @ rng.normal(0, 2 / shape[0] ** 0.5, shape)
        noisy = outputs + (rng.gumbel if outputs.ndim == 2 else rng.logistic)(size=outputs.shape)
        data = jax.device_put((x, noisy.argmax(1) if outputs.ndim == 2 else 1 * (noisy > 0)))
        print(f"The {what}, with {np.prod(shape) + np.prod(shape[1:], dtype=int):,} parameters")
        value = functools.partial(_value, model, what)
        functions = {"value": jax.jit(value), "value and gradient": jax.jit(jax.value_and_grad(value))}
        compiled = compile_all(functions, 0.3, data)
        calls = {name: functools.partial(function, 0.3, data) for name, function in compiled.items()}
        times = interleaved(calls, 3 if quick or shape[0] > 10 else 200)
        gradient, cost = calls["value and gradient"]()[1], ratio(times["value and gradient"], times["value"])
        print(f"  {np.median(times['value']):.4f} s; with the gradient, which is {gradient:.4g}, {cost}", flush=True)
