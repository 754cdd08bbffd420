"""MCLMC beside NUTS and a hand-written BlackJAX loop; and Laplace's approximation of a network of 100,000 weights.

The samplers run the default network on concrete's first standard split. NUTS's draws are set so that it runs as long
as MCLMC. The BlackJAX loop takes the same steps of Adam and of the kernel, with BlackJAX's own tuning. The large
network trains for 15 epochs on 10,000 images of Fashion-MNIST.
"""

from collections.abc import Iterator
from typing import Any

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import jgprior as jg
from experiments.benchmarks.common import Row, timed
from experiments.studies import regression, training
from jgprior import _defaults
from jgprior.estimators.fits import defaults


@eqx.filter_jit
def with_blackjax(key: Any, model: Any, posterior: jg.Posterior, thinning: int) -> Any:
    settings, (like, rest) = _defaults.MCLMC, eqx.partition(model.init(key), eqx.is_array)
    unravel, kernel = ravel_pytree(like)[1], blackjax.mcmc.mclmc.build_kernel()
    density = lambda z: posterior.log_density(eqx.combine(unravel(z), rest))
    adam = optax.adam(optax.cosine_decay_schedule(0.01, settings.descent_steps))

    def descend(_: Any, state: Any) -> Any:
        update, following = adam.update(-jax.grad(density)(state[0]), state[1])
        return state[0] + update, following

    def chain(key: Any) -> Any:
        keys = jax.random.split(key, 4)
        z = ravel_pytree(eqx.filter(model.init(keys[0]), eqx.is_array))[0]
        z = jax.lax.fori_loop(0, settings.descent_steps, descend, (z, adam.init(z)))[0]
        state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
            mclmc_kernel=kernel,
            logdensity_fn=density,
            num_steps=settings.num_warmup * thinning,
            state=blackjax.mcmc.mclmc.init(z, density, keys[1]),
            rng_key=keys[2],
            frac_tune1=0.4,
            frac_tune2=0.45,
            frac_tune3=0.0,
            desired_energy_var=settings.energy_error,
        )
        step = lambda state, key: (
            kernel(key, state, density, tuned.inverse_mass_matrix, tuned.L, tuned.step_size)[0],
            None,
        )
        draw = lambda state, keys: ((last := jax.lax.scan(step, state, keys)[0]), last.position)
        return jax.lax.scan(draw, state, jax.random.split(keys[3], (settings.num_samples, thinning)))[1]

    draws = jnp.concatenate(jax.vmap(chain)(jax.random.split(key, settings.num_chains)))
    return eqx.combine(jax.vmap(unravel)(draws), rest)


def samplers(quick: bool) -> Iterator[Row]:
    data, key, thinning = jg.data.load("diabetes" if quick else "concrete"), jax.random.key(0), 1 if quick else 32
    parts = regression.standard_splits(len(data), 1)[0]
    encoding = jg.data.Encoding.fit(data.take(parts[0]))
    train, test = (encoding.batch(data.take(rows), jnp.float32) for rows in parts)
    model = jg.models.MLP(encoding.num_features, **defaults.network_args(jg.models.likelihoods.Normal(), 1000, {}))
    init = model.init(key)
    posterior = jg.Posterior(model.loss, jg.priors.LayerScales(init, rate=defaults.LAYER_RATE), train)
    nuts = {"num_warmup": 70, "num_samples": 30, "max_tree_depth": 8, "whiten": False}
    methods = {
        "MCLMC": lambda: jg.sample_mclmc(key, posterior, init, thinning=thinning, make_init=model.init).thetas,
        "BlackJAX's loop": lambda: with_blackjax(key, model, posterior, thinning),
        "our NUTS": lambda: jg.sample_nuts(key, posterior, init, **nuts).thetas,
    }
    times, losses = {}, {}
    for name, method in list(methods.items())[: 1 if quick else None]:
        with timed() as times[name]:
            thetas = jax.block_until_ready(method())
        losses[name] = jg.evaluate(model, thetas, test).loss + jnp.log(encoding.target.scale)
    ours = times.pop("MCLMC")
    if quick:
        yield Row("MCLMC", ours)
    for name, timing in times.items():
        yield Row("MCLMC on concrete", ours, name, timing, f"loss {losses['MCLMC']:.2f} against {losses[name]:.2f}")


def laplace() -> Iterator[Row]:
    (x, y), test, key = training.images("fashion_mnist"), training.images("fashion_mnist_test"), jax.random.key(0)
    model, steps = jg.models.MLP(784, 10, width=128, activation="relu"), 15 * 10_000 // 64
    posterior = jg.Posterior(model.loss, jg.priors.Normal(0.0, 0.3), (x[:10_000], y[:10_000]))

    def scores(predictor: Any, thetas: Any) -> str:
        found = jg.evaluate(predictor, thetas, test)
        return f"loss {found.loss:.3f}, error {found.error:.1%}"

    with timed() as trained:
        optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, steps))
        mode = jg.fit_map(posterior, model.init(key), optimizer=optimizer, max_steps=steps, batch_size=64)
        jax.block_until_ready(mode.theta)
    yield Row("training 100,000 weights", trained, note=scores(model, mode.draws(key, 1)))
    for name, options in {"last-layer": {"last_layer": True}, "diagonal": {"diagonal": True, "max_steps": 1}}.items():
        with timed() as timing:
            fit = jax.block_until_ready(jg.fit_laplace(posterior, mode.theta, **options))
        yield Row(f"{name} Laplace", timing, "training", trained, scores(fit.linearised(model), fit.sample(key, 100)))


def measure(quick: bool) -> Iterator[Row]:
    yield from samplers(quick)
    if not quick:
        yield from laplace()
