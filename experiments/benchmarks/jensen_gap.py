"""Value and gradient of J for 1,024 θ on Adult, beside a hand-written vmap and the plain mean loss."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import interleaved, rows_of


def main(quick: bool = False) -> None:
    batch = jax.device_put(rows_of("adult", 2000 if quick else None))
    model = jg.models.Logistic(batch[0].shape[1])
    thetas = jg.priors.Normal(model.init(), 0.3).sample(jax.random.key(0), 1024)

    def by_hand(theta: Any, batch: Any, lam: Any) -> Any:
        losses = model.loss(theta, batch)
        return jax.nn.logsumexp(-lam * losses) - jnp.log(len(losses)) + lam * losses.mean()

    passes = {
        "map_samples, J": lambda t, b, lam: jg.map_samples(jg.JensenGap(model.loss, b, lam), t).sum(),
        "map_samples, mean loss": lambda t, b, lam: jg.map_samples(lambda each: model.loss(each, b).mean(), t).sum(),
        "vmap of logsumexp": lambda t, b, lam: jax.vmap(by_hand, (0, None, None))(t, b, lam).sum(),
    }
    compiled, compiling = {}, {}
    for name, function in passes.items():
        began = time.perf_counter()
        compiled[name] = jax.jit(jax.value_and_grad(function)).lower(thetas, batch, 1.0).compile()
        compiling[name] = time.perf_counter() - began
    ours, floor, peer = passes
    np.testing.assert_allclose(*(compiled[name](thetas, batch, 1.0)[0] for name in (ours, peer)), rtol=1e-3)
    times = interleaved({name: lambda f=f: f(thetas, batch, 1.0) for name, f in compiled.items()}, 2 if quick else 21)
    memory = {name: f.memory_analysis().temp_size_in_bytes / 1e6 for name, f in compiled.items()}
    for name in passes:
        print(
            f"{name:24} {1e3 * np.median(times[name]):5.0f} ms {memory[name]:5.0f} MB   compile {compiling[name]:.1f} s"
        )
    ratio = lambda a, b: "{1:.2f}× (quartiles {0:.2f} to {2:.2f})".format(
        *np.percentile(times[a] / times[b], [25, 50, 75])
    )
    print(f"speed over the vmap: {ratio(peer, ours)}; time over the mean loss: {ratio(ours, floor)}")
    print(f"memory: 1/{memory[peer] / memory[ours]:.1f} of the vmap's")
