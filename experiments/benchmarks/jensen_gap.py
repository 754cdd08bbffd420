"""Value and gradient of J for 1,024 θ on Adult, beside a hand-written vmap and the plain mean loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgprior as jg
from experiments.benchmarks.common import compile_all, interleaved, ratio, rows_of, working_memory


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
    arguments, (ours, floor, peer) = (thetas, batch, 1.0), passes
    compiled = compile_all({name: jax.jit(jax.value_and_grad(f)) for name, f in passes.items()}, *arguments)
    np.testing.assert_allclose(*(compiled[name](*arguments)[0] for name in (ours, peer)), rtol=1e-3)
    times = interleaved({name: lambda f=f: f(*arguments) for name, f in compiled.items()}, 2 if quick else 21)
    print("  " + "; ".join(f"{name}: {1e3 * np.median(each):.0f} ms" for name, each in times.items()))
    print(f"speed over the vmap: {ratio(times[peer], times[ours])}; the floor's is {ratio(times[peer], times[floor])}")
    print(f"time over the floor: {ratio(times[ours], times[floor])}")
    print(f"memory: 1/{working_memory(compiled[peer]) / working_memory(compiled[ours]):.1f} of the vmap's")
