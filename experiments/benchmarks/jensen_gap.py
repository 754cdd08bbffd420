"""Value and gradient of J for 1,024 θ on Adult, beside a hand-written vmap and the plain mean loss."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import Row, compile_and_time, rows_of


def measure(quick: bool) -> Iterator[Row]:
    batch = jax.device_put(rows_of("adult", 2000 if quick else None))
    model = jg.models.Logistic(batch[0].shape[1])
    thetas = jg.priors.Normal(model.init(), 0.3).sample(jax.random.key(0), 1024)

    def by_hand(theta: Any, batch: Any, lam: Any) -> Any:
        losses = model.loss(theta, batch)
        return jax.nn.logsumexp(-lam * losses) - jnp.log(len(losses)) + lam * losses.mean()

    passes = {
        "J": lambda t, b, lam: jg.map_samples(jg.JensenGap(model.loss, b, lam), t).sum(),
        "mean loss": lambda t, b, lam: jg.map_samples(lambda each: model.loss(each, b).mean(), t).sum(),
        "vmap": lambda t, b, lam: jax.vmap(by_hand, (0, None, None))(t, b, lam).sum(),
    }
    programs = {name: (jax.jit(jax.value_and_grad(each)), (thetas, batch, 1.0)) for name, each in passes.items()}
    times = compile_and_time(programs, 2 if quick else 21)
    ours, peers = (programs[name][0](thetas, batch, 1.0)[0] for name in ("J", "vmap"))
    np.testing.assert_allclose(ours, peers, rtol=1e-3)
    note = f"{times['J'].megabytes / times['vmap'].megabytes:.2f} of the memory"
    yield Row("J and its gradient for 1,024 θ on Adult", times["J"], "a hand-written `vmap`", times["vmap"], note)
    yield Row("the same", times["J"], "the mean loss alone", times["mean loss"])
